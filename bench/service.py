"""Throughput, latency, memory and restart consistency of `track --socket`. Linux only.

python bench/service.py MODEL [--only throughput,latency,life] [--requests N] [--life N]
python bench/service.py MODEL --replay DATA_DIR/phones

Requests are simulated random walks over the model's locations, with three events per query.
--replay sends that directory's test.csv with and without a SIGTERM restart, and compares replies.
"""

import argparse
import json
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from selectors import EVENT_READ, EVENT_WRITE, DefaultSelector

import numpy as np
from scale import read_memory_mb

import nextloc_min

CLIENT_COUNT = 4
USER_COUNT = 2_000  # small, so that a short run fills every history
REQUESTS_PER_ROUND = 100_000  # the clients reconnect after each round
INVALID_LINES = ("nonsense", '{"user": "a", "loction": 1}', "{broken", '{"user": "a", "k": 0}')


@contextmanager
def start_service(model_path, directory, *options):
    """Yield the process and its socket path."""
    socket_path = f"{directory}/socket"
    command = [sys.executable, "-m", "nextloc_min", "track", "--model", model_path]
    command += ["--socket", socket_path, *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log_line = process.stderr.readline()
            assert "listening" in log_line, log_line
            yield process, socket_path
        finally:
            process.terminate()
    assert process.returncode == 0


def connect_client(socket_path):
    client = socket.socket(socket.AF_UNIX)
    client.connect(socket_path)
    return client


def send_streams(socket_path, streams, on_first_megabyte=None):
    """Pipeline each stream of lines through a new client, and return each stream's replies.

    `on_first_megabyte` is called once, when the first client has received 1 MB.
    """
    replies = [bytearray() for _ in streams]
    unsent = [memoryview("".join(f"{line}\n" for line in lines).encode()) for lines in streams]
    with DefaultSelector() as selector:
        for index in range(len(streams)):
            client = connect_client(socket_path)
            client.setblocking(False)
            selector.register(client, EVENT_READ | EVENT_WRITE, index)
        while selector.get_map():
            for (client, _, _, index), events in selector.select():
                if events & EVENT_WRITE:
                    try:
                        unsent[index] = unsent[index][client.send(unsent[index]) :]
                    except BrokenPipeError:
                        unsent[index] = b""
                    if not unsent[index]:
                        client.shutdown(socket.SHUT_WR)
                        selector.modify(client, EVENT_READ, index)
                if events & EVENT_READ:
                    chunk = b""
                    with suppress(ConnectionResetError):
                        chunk = client.recv(1 << 18)
                    replies[index] += chunk
                    if not chunk:
                        selector.unregister(client)
                        client.close()
            if on_first_megabyte and len(replies[0]) > 1e6:
                on_first_megabyte()
                on_first_megabyte = None
    return replies


def generate_requests(model, first_id, count, turnover=False):
    """Yield (user, line). With `turnover`, new users replace old ones, and 1% are invalid lines."""
    vocabulary, request_ids = np.array(model.locations), np.arange(first_id, first_id + count)
    rng = np.random.default_rng(first_id)
    users = rng.integers(USER_COUNT // 2 if turnover else USER_COUNT, size=count)
    users += request_ids // 200 if turnover else 0
    locations = vocabulary[(users + rng.geometric(0.3, count)) % len(vocabulary)]
    times = 1_700_000_000 + request_ids * (model.rule.slot or 600) // USER_COUNT
    columns = (column.tolist() for column in (request_ids, users, locations, times))
    for request_id, user, location, seconds in zip(*columns, strict=True):
        if turnover and request_id % 100 == 1:
            yield user, INVALID_LINES[request_id // 100 % len(INVALID_LINES)]
        else:
            fields = {"location": location, "time": seconds} if request_id % 4 else {"at": seconds}
            yield user, json.dumps({"id": request_id, "user": f"u{user}", **fields})


def partition_by_client(requests):
    """Assign each user to one client, which preserves the order of that user's requests."""
    streams = [[] for _ in range(CLIENT_COUNT)]
    for user, line in requests:
        streams[user % CLIENT_COUNT].append(line)
    return streams


def measure_throughput(args, model, directory):
    streams = partition_by_client(generate_requests(model, 0, args.requests))
    with start_service(args.model, directory) as (_, socket_path):
        start_time = time.perf_counter()
        replies = b"".join(send_streams(socket_path, streams))
        seconds = time.perf_counter() - start_time
    assert replies.count(b"\n") == args.requests and b'"error"' not in replies
    print(f"{CLIENT_COUNT} clients: {args.requests / seconds:,.0f} requests per second")


def measure_latency(args, model, directory):
    history_streams = partition_by_client(generate_requests(model, 0, args.requests))
    lines = [f"{line}\n".encode() for _, line in generate_requests(model, args.requests, 20_000)]
    with start_service(args.model, directory) as (_, path), connect_client(path) as client:
        send_streams(path, history_streams)
        reader, latencies = client.makefile("rb"), []
        for line in lines:
            start_time = time.perf_counter()
            client.sendall(line)
            reader.readline()
            latencies.append(time.perf_counter() - start_time)
    median, p99 = 1e6 * np.percentile(latencies, [50, 99])
    print(f"one synchronous client: median {median:.0f} µs, p99 {p99:.0f} µs")


def measure_memory(args, model, directory):
    options = ("--capacity", str(USER_COUNT), "--state", f"{directory}/state", "--save-every", "5s")
    round_count, samples = max(args.life // REQUESTS_PER_ROUND, 1), []
    with start_service(args.model, directory, *options) as (process, socket_path):
        for round_index in range(round_count):
            first_id = round_index * REQUESTS_PER_ROUND
            requests = generate_requests(model, first_id, REQUESTS_PER_ROUND, turnover=True)
            streams = partition_by_client(requests)
            with connect_client(socket_path) as disconnecting_client:
                disconnecting_client.sendall(b'{"stats": true}\n' * 1000 + b'{"user": "truncated')
            replies = send_streams(socket_path, streams, lambda: process.send_signal(signal.SIGHUP))
            assert sum(reply.count(b"\n") for reply in replies) == REQUESTS_PER_ROUND
            while "reloaded" not in (log_line := process.stderr.readline()):
                assert "--capacity" in log_line, log_line
            # Sample after each tenth of the run.
            if (round_index + 1) * 10 // round_count > round_index * 10 // round_count:
                samples.append(f"{read_memory_mb(pid=process.pid):.1f}")
    request_count = round_count * REQUESTS_PER_ROUND
    print(f"MB over {request_count:,} requests and {round_count} reloads: {' '.join(samples)}")


def check_restart(args, directory):
    header, *rows = Path(args.replay, "test.csv").read_text().splitlines()
    with start_service(args.model, directory) as (_, socket_path):
        (expected,) = send_streams(socket_path, [[header, *rows]])
    options = ("--state", f"{directory}/state")
    with start_service(args.model, directory, *options) as (process, socket_path):
        (first_replies,) = send_streams(socket_path, [[header, *rows]], process.terminate)
        process.wait()
    reply_count = first_replies.count(b"\n")
    with start_service(args.model, directory, *options) as (_, socket_path):
        (remaining_replies,) = send_streams(socket_path, [[header, *rows[reply_count:]]])
    assert expected.count(b"\n") == len(rows) > reply_count and b'"error"' not in expected
    assert first_replies + remaining_replies == expected, "the restart changed a reply"
    print(f"SIGTERM after {reply_count:,} of {len(rows):,} events: every reply is identical")


BENCHMARKS = {"throughput": measure_throughput, "latency": measure_latency, "life": measure_memory}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--only", default=",".join(BENCHMARKS))
    parser.add_argument("--requests", type=int, default=400_000, help="request count for timings")
    parser.add_argument("--life", type=int, default=1_000_000, help="request count for memory")
    parser.add_argument("--replay", metavar="DIR")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if args.replay:
            return check_restart(args, directory)
        for name in args.only.split(","):
            BENCHMARKS[name](args, nextloc_min.load(args.model), directory)


if __name__ == "__main__":
    main()
