"""`track --socket`: concurrent clients, client failures and the socket file."""

# ruff: noqa: F811

import json
import os
import socket
import stat
from contextlib import suppress

from helpers.service_clients import (  # noqa: F401
    SLOT_MODEL_PATH,
    SOCKET_PATH,
    START_TIME,
    STATS_REQUEST,
    TIMEOUT_SECONDS,
    SocketClient,
    create_event_rows,
    exit_stack,
    start_service,
    wait_until,
)

from nextloc_min import Tracker
from nextloc_min.service.lifecycle import MAX_CLIENTS
from nextloc_min.service.server import MAX_SEND_BUFFER_BYTES


def test_clients_share_users_but_not_headers_or_errors(start_service, exit_stack):
    _, first = start_service()
    assert stat.S_IMODE(os.stat(SOCKET_PATH).st_mode) == 0o600
    second, third = SocketClient(exit_stack), SocketClient(exit_stack)
    first.send_line("time,location,user")
    assert first.send_request(f"{START_TIME},10001,a") == second.send_request({"user": "a"})
    assert second.send_request(f"b,10001,{START_TIME}")["user"] == "b"
    assert "maximum length" in second.send_request("x" * 3_000_000)["error"]
    assert "coordinates" in third.send_request("user,lat,lon\nc,41,8")["error"]
    assert not third.reader.read()
    assert second.send_request(STATS_REQUEST)["stats"]["users"] == 2


def test_only_complete_lines_of_a_disconnected_client_are_applied(start_service, exit_stack):
    _, client = start_service()
    disconnected = SocketClient(exit_stack)
    disconnected.socket.sendall("\n".join([*create_event_rows(2000), "truncated,100"]).encode())
    disconnected.close()
    wait_until(lambda: client.send_request(STATS_REQUEST)["stats"]["events"] >= 2000)
    half_closed = SocketClient(exit_stack)
    half_closed.socket.sendall(b"truncated,100")
    half_closed.socket.shutdown(socket.SHUT_WR)
    assert "may be truncated" in json.loads(half_closed.reader.read())["error"]
    assert client.send_request(STATS_REQUEST)["stats"]["users"] == 3


def test_backpressure_blocks_no_other_client_and_loses_no_reply(start_service, exit_stack, compact):
    process, client = start_service("--state", "state")
    slow_client, sent_count = SocketClient(exit_stack), 0
    slow_client.socket.settimeout(0.5)
    with suppress(TimeoutError):
        while sent_count < 200_000:
            slow_client.socket.sendall(f"a,10001,{START_TIME}\n".encode() * 100)
            sent_count += 100
    assert sent_count < 200_000 and client.send_request({"user": "a"})["predictions"]
    process.terminate()
    slow_client.socket.settimeout(TIMEOUT_SECONDS)
    replies = []
    with suppress(ConnectionResetError):
        replies.extend(slow_client.reader)
    assert MAX_SEND_BUFFER_BYTES <= sum(map(len, replies)) < 3 * MAX_SEND_BUFFER_BYTES
    assert process.wait(TIMEOUT_SECONDS) == 0
    assert Tracker.restore("state", compact).stats()["repeated"] + 1 == len(replies)


def test_client_over_the_limit_gets_an_error(start_service, exit_stack):
    _, first = start_service()
    clients = [SocketClient(exit_stack) for _ in range(MAX_CLIENTS)]
    assert f"limit of {MAX_CLIENTS} clients" in json.loads(clients[-1].reader.read())["error"]
    assert first.send_request(STATS_REQUEST) == clients[0].send_request(STATS_REQUEST)


def test_only_a_stale_socket_is_replaced(start_service, command, tmp_path):
    process, client = start_service()
    result = command("track", "--model", SLOT_MODEL_PATH, "--socket", SOCKET_PATH)
    assert result.returncode == 1 and "in use" in result.stderr
    assert client.send_request(STATS_REQUEST)
    process.kill()
    process.wait()
    assert os.path.exists(SOCKET_PATH) and start_service()[1].send_request(STATS_REQUEST)
    (tmp_path / "notes").write_text("unrelated")
    for path, message in [("notes", "not a socket"), ("", "empty"), ("absent/s", "cannot listen")]:
        assert message in command("track", "--model", SLOT_MODEL_PATH, "--socket", path).stderr
    assert (tmp_path / "notes").read_text() == "unrelated"
