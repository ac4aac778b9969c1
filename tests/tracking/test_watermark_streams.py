"""Seeded streams in which a minority of the users have wrong timestamps. Needs only numpy."""

import pickle

import numpy as np
import pytest
from helpers import reference
from helpers.directories import FIXTURES
from hypothesis import given, settings
from hypothesis import strategies as st

from nextloc_min import Model, Tracker
from nextloc_min.schema.step_rule import StepRule

START, MINUTE, HOUR, DAY = 1_700_002_800, 60, 3600, 86_400  # START is a multiple of HOUR
YEAR, TIMEOUT = 365 * DAY, 210 * MINUTE
MODEL = Model(reference.create_model_data(rule=StepRule.from_options("1h", "210min")))
RECORD_MODEL = Model(reference.create_model_data())
SEEDS, IDLE_OPTIONS = st.integers(0, 10_000), st.sampled_from([None, TIMEOUT])


def create_round(rng, users, hour):
    """Return an event for each user, in time order, in the first minute of `hour`."""
    times = START + hour * HOUR + np.sort(rng.integers(MINUTE, size=len(users)))
    users = rng.permutation(users).tolist()
    return [(user, user % 9, time) for user, time in zip(users, times.tolist(), strict=True)]


def create_wrong_events(rng, users, time):
    """Return up to 300 events whose timestamps differ from `time` in one of several ways."""
    count = int(rng.integers(1, 300))
    scale = rng.choice([MINUTE, HOUR, DAY, YEAR])
    errors = (
        np.full(count, 10 * scale),
        np.full(count, -10 * scale),
        np.arange(count) * (scale // 10),  # a fast clock, which starts at the correct time
        rng.integers(-10 * scale, 10 * scale, count),
    )[rng.integers(4)]
    return [(str(rng.choice(users)), 1, time + int(error)) for error in errors]


def send_events(tracker, events):
    tracker.update_batch(*zip(*events, strict=True))


def assert_load_is_for_hour(tracker, hour):
    assert tracker.expected_load() == tracker.expected_load(START + hour * HOUR + MINUTE)


@settings(max_examples=60)
@given(SEEDS, st.sampled_from([7, 40, 200]), st.sampled_from([0, 0.1, 1]), IDLE_OPTIONS)
def test_wrong_minority_changes_no_other_user(seed, user_count, turnover, idle):
    rng = np.random.default_rng(seed)
    clean, faulty = Tracker(MODEL, idle=idle), Tracker(MODEL, idle=idle)
    wrong_users = [f"wrong {index}" for index in range(max(2, user_count * 9 // 100))]
    for hour in range(9):
        events = create_round(rng, int(turnover * user_count * hour) + np.arange(user_count), hour)
        send_events(clean, events)
        wrong_events = create_wrong_events(rng, wrong_users, START + hour * HOUR)
        if hour == 0 or rng.integers(2):
            events += wrong_events
        else:
            for event in wrong_events:
                events.insert(rng.integers(len(events)), event)
        send_events(faulty, events)
        users = [user for user in faulty if user not in wrong_users]
        assert users == list(clean)
        assert [faulty.window(user) for user in users] == [clean.window(user) for user in users]
        assert_load_is_for_hour(faulty, hour)
    first_active_user = int(turnover * user_count * (8 - TIMEOUT // HOUR))
    assert min(clean) == (first_active_user if idle else 0)


@settings(max_examples=20)
@given(SEEDS, IDLE_OPTIONS, st.sampled_from([240, 100_000]))
def test_watermark_follows_a_stream_of_new_users(seed, idle, capacity):
    """Each user sends one event, and 3% of them leave a wrong timestamp behind."""
    rng, tracker = np.random.default_rng(seed), Tracker(MODEL, capacity, idle)
    users = np.arange(60 * 60 + 45)  # one per minute
    is_wrong = (rng.random(len(users)) < 0.03) & (users > 10)
    times = START + MINUTE * users + is_wrong * rng.integers(DAY, YEAR, len(users))
    tracker.update_batch(users, users % 9, times)
    correct_users = users[~is_wrong]
    assert all(user in tracker for user in correct_users[correct_users >= users[-211]].tolist())
    assert not idle or min(tracker) > users[-280]
    tracker.expected_load(START + 60 * HOUR)
    with pytest.raises(ValueError, match="`now` is in a slot before"):
        tracker.expected_load(START + 59 * HOUR)


@pytest.mark.parametrize("idle", [None, TIMEOUT])
@pytest.mark.parametrize("error", [-YEAR, 9 * HOUR, YEAR])
@pytest.mark.parametrize("returning_count", [0, 100])
def test_wrong_watermark_recovers(idle, error, returning_count):
    """All 100 users send wrong times. Then they, or else 30 new users, send correct ones."""
    rng, tracker = np.random.default_rng(0), Tracker(MODEL, idle=idle)
    send_events(tracker, create_round(rng, range(100), 0))
    for hour in (1, 2):
        send_events(tracker, create_round(rng, range(100), hour + error // HOUR))
    users = range(returning_count) or range(100, 130)
    for hour in range(3, 45):
        send_events(tracker, create_round(rng, users[1:] if hour > 6 else users, hour))
    assert_load_is_for_hour(tracker, 44)
    assert not idle or sorted(tracker) == list(users[1:])
    assert all(tracker.predict(user, at=START + 45 * HOUR) for user in users[1:])


@settings(max_examples=20)
@given(SEEDS, st.sampled_from([1, 3, 20, 300]), st.sampled_from([5, 24 * 400]), IDLE_OPTIONS)
def test_watermark_follows_a_jump_by_every_user(seed, user_count, hour, idle):
    rng, tracker = np.random.default_rng(seed), Tracker(MODEL, idle=idle)
    send_events(tracker, create_round(rng, range(user_count + user_count // 2), 0))
    send_events(tracker, create_round(rng, range(user_count), hour))
    assert_load_is_for_hour(tracker, hour)
    assert not idle or sorted(tracker) == list(range(user_count))


@settings(max_examples=20)
@given(SEEDS, IDLE_OPTIONS)
def test_replay_by_user_keeps_every_history_that_reaches_the_end(seed, idle):
    rng, tracker = np.random.default_rng(seed), Tracker(RECORD_MODEL, idle=idle)
    slot_tracker = Tracker(MODEL, idle=idle)
    hour_counts = np.minimum(rng.integers(1, 80, 100), 40)
    for user, hour_count in enumerate(hour_counts):
        events = [(user, hour % 9, START + hour * HOUR) for hour in range(hour_count)]
        send_events(tracker, events)
        send_events(slot_tracker, events)
    expected_window = [hour % 9 for hour in range(40)][-RECORD_MODEL.window :]
    for user in np.flatnonzero(hour_counts == 40).tolist():
        assert tracker.window(user) == expected_window
    assert_load_is_for_hour(slot_tracker, 39)


@pytest.mark.parametrize("other_users", ["bc", "bcd"])
def test_one_wrong_timestamp_expires_nobody_among_few_users(other_users):
    tracker = Tracker(RECORD_MODEL, idle="1h")
    send_events(tracker, [("a", 1, START), *[(user, 1, START + 900) for user in other_users]])
    tracker.update("b", 1, START + 900 + 50 * MINUTE)
    assert "a" in tracker


@pytest.mark.parametrize("error", [-YEAR, None])
def test_user_without_a_usable_time_expires_only_after_falling_silent(error):
    rng, tracker = np.random.default_rng(0), Tracker(RECORD_MODEL, idle=TIMEOUT)
    for hour in range(14):
        send_events(tracker, create_round(rng, range(20), hour))
        if hour < 9:
            tracker.update("u", hour, error and START + hour * HOUR + error)
        assert hour > 11 or tracker.window("u")[-5:] == list(range(min(hour, 8) + 1))[-5:]
    assert "u" not in tracker


@settings(max_examples=40)
@given(SEEDS, st.sampled_from([MODEL, RECORD_MODEL]), st.sampled_from([3 * HOUR, 2 * DAY, YEAR]))
def test_users_recover_from_many_future_timestamps(seed, model, error):
    rng, tracker = np.random.default_rng(seed), Tracker(model)
    send_events(tracker, create_round(rng, range(60), 0))
    for user in range(4):
        times = START + HOUR + np.cumsum(rng.integers(error, 2 * error, rng.integers(1, 6)))
        send_events(tracker, [(user, 1, time) for time in times.tolist()])
    send_events(tracker, create_round(rng, range(4, 60), 1))
    for user in range(4):
        accepted = [tracker.update(user, 2, START + HOUR + index * MINUTE) for index in (1, 2, 3)]
        assert accepted == [False, True, True]


@settings(max_examples=40)
@given(SEEDS, st.sampled_from([1, 2, 30]), st.sampled_from([MODEL, RECORD_MODEL]))
def test_redelivered_stream_changes_no_history(seed, user_count, model):
    rng, tracker = np.random.default_rng(seed), Tracker(model)
    times = START + np.cumsum(rng.choice([1, 20, 900, DAY], 300, p=[0.4, 0.4, 0.18, 0.02]))
    events = [(int(rng.integers(user_count)), time % 9, time) for time in times.tolist()]
    send_events(tracker, events)
    assert not tracker.update_batch(*zip(*events[rng.integers(250) :], strict=True))


def test_delayed_events_do_not_rewind_a_user_whom_others_confirm():
    rng, tracker = np.random.default_rng(0), Tracker(MODEL)
    for hour in (0, 2):
        send_events(tracker, create_round(rng, range(20), hour))
    assert not tracker.update_batch([0] * 3, [1] * 3, START + HOUR + MINUTE * np.arange(3))


def test_restore_does_not_change_when_users_expire():
    rng, users = np.random.default_rng(0), np.arange(600)
    times = START + MINUTE * users + (rng.random(600) < 0.05) * YEAR
    uninterrupted, restored = Tracker(MODEL, idle=TIMEOUT), Tracker(MODEL, idle=TIMEOUT)
    for begin in range(0, 600, 25):
        restored = pickle.loads(pickle.dumps(restored))
        for tracker in (uninterrupted, restored):
            tracker.update_batch(users[begin:][:25], [1] * 25, times[begin:][:25])
        assert list(restored) == list(uninterrupted)
    assert restored.stats()["expired"] > 300


def test_wrong_watermark_in_a_format_1_snapshot_recovers():
    """Users x and y moved its watermark a year ahead. Users 0 to 29 then sent correct times."""
    tracker = Tracker.restore(FIXTURES / "timed" / "wrong-watermark-1.state", MODEL)
    assert sum(tracker.expected_load().values()) == pytest.approx(32)
    for hour in range(1, 5):
        send_events(tracker, create_round(np.random.default_rng(0), range(20), hour))
    assert set(tracker) - {"x", "y"} == set(range(20))


def test_format_1_snapshot_keeps_its_idle_times():
    """With idle="1h", ann and bob were last seen at START, and users 0 to 2 half an hour later."""
    tracker = Tracker.restore(FIXTURES / "timed" / "positions-1.state", RECORD_MODEL)
    for minutes, user_count in (31, 5), (55, 5), (65, 3):
        send_events(tracker, [(user, 1, START + minutes * MINUTE) for user in range(3)])
        assert len(tracker) == user_count
