"""Requests, clients and fixtures for the tests of `track`."""

import json
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from helpers import reference
from helpers.directories import FIXTURES
from nextloc_min._modelfile import serialize_model
from nextloc_min.schema.options import ReadOptions
from nextloc_min.service.protocol import PredictOptions, Session

SLOT_MODEL_PATH = FIXTURES / "compact-1.npz"
START_TIME = 1_700_000_000
STATS_REQUEST = '{"stats": true}'
SOCKET_PATH = "track.sock"  # relative, because a socket path is limited to about 100 bytes
TIMEOUT_SECONDS = 30


def write_model_file(path, **options):
    path.write_bytes(serialize_model(reference.create_model_data(**options)))
    return path


def extract_pairs(entries, value_key="probability"):
    """Return (location, approximate value) for each entry of a list in a reply."""
    return [(entry["location"], pytest.approx(entry[value_key])) for entry in entries]


def format_request(request):
    return request if isinstance(request, str) else json.dumps(request)


def create_event_rows(count):
    return [f"u{i % 3},{10001 + i * i % 7},{START_TIME + 1500 * i}" for i in range(count)]


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class SessionClient:
    """Calls a Session in this process."""

    def __init__(self, tracker, **read_options):
        self.session = Session(tracker, ReadOptions(**read_options), PredictOptions())

    def send_request(self, request):
        return json.loads(self.session.handle_line(format_request(request)))


class StreamClient:
    def __init__(self, write, reader):
        self.write, self.reader = write, reader

    def send_line(self, request):
        self.write(f"{format_request(request)}\n".encode())

    def send_request(self, request):
        """Send `request` and return its parsed reply."""
        self.send_line(request)
        return json.loads(self.reader.readline())


class SocketClient(StreamClient):
    def __init__(self, exit_stack):
        self.socket = exit_stack.enter_context(socket.socket(socket.AF_UNIX))
        self.socket.settimeout(TIMEOUT_SECONDS)
        self.socket.connect(SOCKET_PATH)
        super().__init__(self.socket.sendall, exit_stack.enter_context(self.socket.makefile("rb")))

    def close(self):
        self.reader.close()
        self.socket.close()


@pytest.fixture
def exit_stack(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start_service(exit_stack):
    """Return a function that starts `track`, and returns its process and a client."""

    def start_process(*options, use_socket=True, model_path=SLOT_MODEL_PATH):
        command = [sys.executable, "-m", "nextloc_min", "track", "--model", model_path, *options]
        command += ["--socket", SOCKET_PATH] if use_socket else []
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = exit_stack.enter_context(subprocess.Popen(command, bufsize=0, umask=0, **pipes))
        exit_stack.callback(process.kill)
        if not use_socket:
            return process, StreamClient(process.stdin.write, process.stdout)
        assert b"listening" in process.stderr.readline()
        return process, SocketClient(exit_stack)

    return start_process
