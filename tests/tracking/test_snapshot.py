"""Saving, restoring, pickling and swapping models. Needs only numpy."""

import json
import os
import pickle
import signal
import stat
import struct
import time
import zlib

import numpy as np
import pytest
from helpers import reference
from helpers.directories import FIXTURES

import nextloc_min
from nextloc_min import Model, SnapshotError, Tracker
from nextloc_min.schema.step_rule import StepRule

RULES = {
    "records": StepRule(),
    "moves": StepRule(moves=True, max_gap=20_000),
    "slots": StepRule.from_options("1h", "6h"),
}
USERS = [0, -7, 2**64 - 1, "ann", "12", "a very long name, with é in it"]


def create_model(rule="records", ids=range(20), **options):
    groups = {"times": True, "geometry": "degrees", "fixes": rule != "slots", "window": 20}
    return Model(reference.create_model_data(ids=list(ids), rule=RULES[rule], **groups | options))


def generate_events(count=400, seed=0):
    """Yields events with a fix, including unknown and missing locations, late events and gaps."""
    rng = np.random.default_rng(seed)
    times = (
        1_700_000_000
        + rng.choice([-300, 1, 200, 900, 9000], count, p=[0.1, 0.3, 0.3, 0.28, 0.02]).cumsum()
    )
    for timestamp in times.tolist():
        location = int(rng.integers(40))
        position = (47 + location / 100, 8 + location % 7 / 100)
        yield USERS[rng.integers(len(USERS))], location or None, timestamp, position


def collect_results(tracker, stream):
    results = []
    for user, location, timestamp, position in stream:
        results.append(tracker.update(user, location, timestamp, position))
        try:
            results += [tracker.predict(user), tracker.predict(user, at=timestamp + 4000)]
        except ValueError as error:
            results.append(str(error))
    return [results, list(tracker), tracker.expected_load()]


def create_populated_tracker(model, count=400, **options):
    tracker = Tracker(model, **options)
    collect_results(tracker, generate_events(count))
    return tracker


@pytest.mark.parametrize("options", [{}, {"capacity": 4, "history": 7}, {"idle": "2h"}])
@pytest.mark.parametrize("rule", RULES)
def test_restored_tracker_matches_an_uninterrupted_one(tmp_path, rule, options):
    model, stream = create_model(rule), list(generate_events())
    uninterrupted, restored = Tracker(model, **options), Tracker(model, **options)
    for start in range(0, len(stream), 20):
        restored.save(tmp_path / "state")
        restored = pickle.loads(pickle.dumps(Tracker.restore(tmp_path / "state", model)))
        chunk = stream[start : start + 20]
        assert collect_results(restored, chunk) == collect_results(uninterrupted, chunk)
        assert restored.stats() == uninterrupted.stats()
    assert uninterrupted.stats()["scored"] > 10


@pytest.mark.parametrize("method", ["assign", "restore"])
@pytest.mark.parametrize("rule", RULES)
def test_model_swap_matches_a_replay_under_the_new_model(tmp_path, rule, method):
    new_model = create_model(rule, range(30, 10, -1), seed=1, window=12)
    swapped = create_populated_tracker(create_model(rule))
    expected = create_populated_tracker(new_model)
    if method == "assign":
        swapped.model = new_model
    else:
        swapped.save(tmp_path / "state")
        swapped = Tracker.restore(tmp_path / "state", new_model)
    assert swapped.model is new_model and swapped.stats()["scored"] == 0
    # A snapshot lists every referenced location, so a leaked reference would lengthen it.
    swapped.save(tmp_path / "state")
    shortened = Tracker.restore(tmp_path / "state", new_model, history=new_model.window)
    assert len(pickle.dumps(shortened)) == len(pickle.dumps(expected))
    later_events = [
        (user, location, timestamp + 130_000, fix)
        for user, location, timestamp, fix in generate_events(100, 1)
    ]
    assert [swapped.window(user) for user in swapped] == [
        expected.window(user) for user in expected
    ]
    assert np.array_equal(swapped.predict_batch(USERS), expected.predict_batch(USERS))
    assert collect_results(swapped, later_events) == collect_results(expected, later_events)


def test_history_grows_after_a_swap_to_a_longer_window():
    tracker = Tracker(create_model(window=3))
    tracker.update_batch(["u"] * 5, [1, 2, 3, 4, 5])
    tracker.model = create_model(window=20, times=False)
    tracker.update("u", 6)
    assert tracker.window("u") == [3, 4, 5, 6]


def test_step_rule_mismatch_leaves_the_tracker_unchanged(tmp_path):
    model = create_model()
    tracker = create_populated_tracker(model)
    tracker.save(tmp_path / "state")
    for other, message in (
        (create_model("slots"), "step rule mismatch"),
        ("model.npz", "nextloc_min.load"),
    ):
        with pytest.raises(ValueError, match=message):
            tracker.model = other
    with pytest.raises(SnapshotError, match=r"tracker has .*moves=false.*; model has .*moves=true"):
        Tracker.restore(tmp_path / "state", create_model("moves"))
    assert tracker.model is model and collect_results(tracker, []) == collect_results(
        create_populated_tracker(model), []
    )


def test_restore_keeps_lru_order_and_applies_a_new_capacity(tmp_path):
    tracker = Tracker(create_model())
    tracker.update_batch(USERS, [1] * len(USERS))
    assert list(tracker) == USERS
    tracker.save(tmp_path / "state")
    assert list(Tracker.restore(tmp_path / "state", tracker.model, capacity=2)) == USERS[-2:]


def test_snapshot_larger_than_the_io_buffer_round_trips():
    tracker, users = Tracker(create_model()), [f"user {i}" for i in range(10_000)]
    tracker.update_batch(users, np.arange(len(users)))
    restored = pickle.loads(pickle.dumps(tracker))
    assert list(restored) == users
    assert [restored.window(user) for user in users] == [[i] for i in range(len(users))]


def test_snapshot_has_mode_0600_and_omits_forgotten_users(tmp_path):
    tracker, path = create_populated_tracker(create_model()), tmp_path / "state"
    tracker.update("somebody who asks to be forgotten", "their secret location")
    path.touch(0o666)
    tracker.save(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert b"somebody" in path.read_bytes() and b"secret" in path.read_bytes()
    tracker.forget("somebody who asks to be forgotten")
    tracker.save(path)
    assert b"somebody" not in path.read_bytes() and b"secret" not in path.read_bytes()
    assert os.listdir(tmp_path) == ["state"]


def test_snapshot_bytes_do_not_depend_on_a_forgotten_id(tmp_path):
    for user in 1234, "zoe":
        tracker = create_populated_tracker(create_model(), 5)
        tracker.update(user, 1, 1_800_000_000)
        tracker.forget(user)
        tracker.save(tmp_path / str(user))
    assert (tmp_path / "1234").read_bytes() == (tmp_path / "zoe").read_bytes()


def test_errors_name_the_path_and_other_files_are_not_overwritten(tmp_path):
    tracker, other = Tracker(create_model()), tmp_path / "traces.csv"
    other.write_text("user,location\n")
    with pytest.raises(FileExistsError, match=r"traces\.csv exists"):
        tracker.save(other)
    assert other.read_text() == "user,location\n"
    with pytest.raises(SnapshotError, match="not a tracker snapshot"):
        Tracker.restore(other, tracker.model)
    with pytest.raises(FileNotFoundError, match=r"cannot write .*nonexistent"):
        tracker.save(tmp_path / "nonexistent" / "state")
    with pytest.raises(FileNotFoundError, match="nonexistent"):
        Tracker.restore(tmp_path / "nonexistent", tracker.model)


def corrupt_bytes(original, rng):
    data, offset = bytearray(original), int(rng.integers(len(original)))
    mutation = ("truncate", "insert", "replace", "flip")[rng.integers(4)]
    if mutation == "truncate":
        del data[offset:]
    elif mutation == "insert":
        data[offset:offset] = rng.bytes(1)
    elif mutation == "replace":
        data[offset : offset + 1] = rng.bytes(1)
    else:
        data[offset] ^= 1 << int(rng.integers(8))
    return data


@pytest.mark.parametrize("rule", ["records", "slots"])
def test_corrupt_snapshot_is_rejected_and_never_crashes_with_a_valid_checksum(tmp_path, rule):
    model, path, rng = create_model(rule), tmp_path / "state", np.random.default_rng(0)
    create_populated_tracker(model).save(path)
    original, restored_count = path.read_bytes(), 0
    for _ in range(1000):
        if (data := corrupt_bytes(original, rng)) == original:
            continue
        path.write_bytes(data)
        with pytest.raises(SnapshotError):
            Tracker.restore(path, model)
        path.write_bytes(data[:-4] + struct.pack("<I", zlib.crc32(data[:-4])))
        try:
            tracker = Tracker.restore(path, model)
        except SnapshotError:
            continue
        collect_results(tracker, generate_events(6))
        restored_count += 1
    assert 0 < restored_count < 900


def test_error_names_a_later_format(tmp_path):
    Tracker(model := create_model()).save(path := tmp_path / "state")
    data = path.read_bytes()[:16] + struct.pack("<I", 3) + path.read_bytes()[20:-4]
    path.write_bytes(data + struct.pack("<I", zlib.crc32(data)))
    with pytest.raises(SnapshotError, match="format 3; upgrade"):
        Tracker.restore(path, model)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_sigkill_during_save_leaves_a_restorable_snapshot(tmp_path):
    tracker, path, rng = Tracker(create_model()), tmp_path / "state", np.random.default_rng(0)
    tracker.update_batch(np.arange(100_000) % 5000, rng.integers(40, size=100_000))
    tracker.save(path)
    interrupted_count = 0
    for _ in range(100):
        if not (child_pid := os.fork()):
            try:
                while True:
                    tracker.save(path)
            finally:
                os._exit(1)
        time.sleep(rng.uniform(0.002, 0.02))
        os.kill(child_pid, signal.SIGKILL)
        assert os.waitpid(child_pid, 0)[1] == signal.SIGKILL
        interrupted_count += len(os.listdir(tmp_path)) > 1
        assert Tracker.restore(path, tracker.model).window(4999) == tracker.window(4999)
    tracker.save(path)
    assert interrupted_count and os.listdir(tmp_path) == ["state"]


@pytest.mark.parametrize("name", ["tracker-1.state", "tracker-2.state"])
def test_stored_snapshots_give_their_recorded_answers(name):
    path = FIXTURES / "timed" / name
    tracker = Tracker.restore(path, nextloc_min.load(FIXTURES / "timed" / "fixes-2.npz"))
    steps = json.loads((FIXTURES / "timed" / "fixes-2.json").read_text())
    assert list(tracker) == [7, "a"] and tracker.window(7) == ["somewhere else"]
    assert len(steps) > 40  # the snapshot holds the first 40
    for cell, timestamp, fix, (location, probability), _ in steps[40:]:
        tracker.update("a", cell, timestamp, fix)
        assert dict(tracker.predict("a"))[location] == pytest.approx(probability, abs=1e-4)


def test_save_through_a_symlink_replaces_its_target(compact, tmp_path):
    tracker, target, link = Tracker(compact), tmp_path / "target", tmp_path / "link"
    tracker.update("forgotten", 10001, 0)
    tracker.save(target)
    link.symlink_to(target)
    tracker.forget("forgotten")
    tracker.update("new", 10001, 0)
    tracker.save(link)
    assert list(Tracker.restore(target, compact)) == ["new"] and link.is_symlink()
