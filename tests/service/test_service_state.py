"""The lifecycle of `track`: snapshots, signals and logging."""

# ruff: noqa: F811

import json
import os
import shutil
import signal
import time

import pytest
from helpers.service_clients import (  # noqa: F401
    SLOT_MODEL_PATH,
    START_TIME,
    STATS_REQUEST,
    TIMEOUT_SECONDS,
    SessionClient,
    create_event_rows,
    exit_stack,
    extract_pairs,
    start_service,
    wait_until,
    write_model_file,
)

import nextloc_min
from nextloc_min import Tracker

EVENT_ROW = f"a,10001,{START_TIME}"

parametrize_transport = pytest.mark.parametrize("use_socket", [False, True])


def test_snapshot_preserves_users_between_runs(command, tmp_path):
    def run_track(lines, *options):
        return command("track", "--model", SLOT_MODEL_PATH, *options, stdin="\n".join(lines)).stdout

    rows, options = create_event_rows(40), ("--state", tmp_path / "state")
    assert run_track(rows[:23], *options) + run_track(rows[23:], *options) == run_track(rows)
    assert json.loads(run_track([STATS_REQUEST], *options, "--capacity", 2))["stats"]["users"] == 2


def test_invalid_snapshot_prevents_startup_and_is_not_modified(command, tmp_path):
    def run_track(model_path, snapshot_path, stdin="a,1"):
        result = command("track", "--model", model_path, "--state", snapshot_path, stdin=stdin)
        return result.returncode, result.stdout

    snapshot_path = tmp_path / "state"
    run_track(SLOT_MODEL_PATH, snapshot_path, "\n".join(create_event_rows(5)))
    valid_snapshot = snapshot_path.read_bytes()
    for model_path, data in [
        (write_model_file(tmp_path / "other_rule.npz"), valid_snapshot),
        (SLOT_MODEL_PATH, valid_snapshot[:-3]),
        (SLOT_MODEL_PATH, b"notes"),
        (SLOT_MODEL_PATH, b""),
    ]:
        snapshot_path.write_bytes(data)
        assert run_track(model_path, snapshot_path) == (1, "")
        assert snapshot_path.read_bytes() == data
    assert run_track(SLOT_MODEL_PATH, tmp_path / "absent" / "state") == (1, "")


@parametrize_transport
def test_restart_after_a_stop_signal_changes_no_reply(start_service, compact, use_socket):
    rows, replies = create_event_rows(30), []
    for run_rows, stop_signal, exit_status in [
        (rows[:17], signal.SIGTERM, 0),
        (rows[17:], signal.SIGINT, 130),
    ]:
        process, client = start_service("--state", "state", use_socket=use_socket)
        replies += map(client.send_request, run_rows)
        process.send_signal(stop_signal)
        assert process.wait(TIMEOUT_SECONDS) == exit_status and os.listdir() == ["state"]
    assert replies == list(map(SessionClient(Tracker(compact)).send_request, rows))
    assert Tracker.restore("state", compact).stats()["events"] == len(rows)


@parametrize_transport
def test_sighup_reloads_only_a_valid_model(start_service, tmp_path, use_socket):
    model_path = write_model_file(tmp_path / "model.npz", ids=[1, 2, 3])
    process, client = start_service(use_socket=use_socket, model_path=model_path)
    assert client.send_request("location;user\n1;a") and (expected := client.send_request("2;a"))
    for invalidate_model in (
        lambda: model_path.write_bytes(b"truncated"),
        lambda: shutil.copy(SLOT_MODEL_PATH, model_path),
        model_path.unlink,
    ):
        invalidate_model()
        process.send_signal(signal.SIGHUP)
        assert b"keeping the current model" in process.stderr.readline()
        assert client.send_request({"user": "a"}) == expected
    new_model = nextloc_min.load(write_model_file(model_path, ids=["2", "3", "4", "tower"]))
    process.send_signal(signal.SIGHUP)
    assert b"reloaded" in process.stderr.readline()
    expected = [(str(location), value) for location, value in new_model.predict([1, 2, 3])]
    assert extract_pairs(client.send_request("3;a")["predictions"]) == expected


def test_failed_save_is_logged_and_retried(start_service, compact):
    os.mkdir("data")
    process, client = start_service("--state", "data/state", "--save-every", "1s", use_socket=False)
    client.send_request(STATS_REQUEST)
    os.rename("data", "renamed")
    client.send_request(EVENT_ROW)
    assert b"could not save" in process.stderr.readline()
    os.rename("renamed", "data")
    wait_until(lambda: "a" in Tracker.restore("data/state", compact))
    assert client.send_request({"user": "a"})["predictions"]


def test_sigterm_saves_while_standard_output_is_blocked(start_service, compact):
    process, client = start_service("--state", "state", use_socket=False)
    client.send_request(EVENT_ROW)
    process.stdin.write(b'{"user": "a"}\n' * 4000)
    time.sleep(0.5)
    process.terminate()
    assert process.wait(TIMEOUT_SECONDS) == 0 and "a" in Tracker.restore("state", compact)


def test_closed_standard_error_does_not_stop_the_service(start_service, compact):
    process, client = start_service("--state", "state", "--stats", "1")
    process.stderr.close()
    process.send_signal(signal.SIGHUP)
    assert client.send_request(EVENT_ROW)["predictions"]
    assert client.send_request({"user": "a"})["predictions"]
    process.terminate()
    process.wait(TIMEOUT_SECONDS)
    assert "a" in Tracker.restore("state", compact)
