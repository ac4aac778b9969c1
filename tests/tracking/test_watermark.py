"""One wrong timestamp affects no other user, and its user recovers. Needs only numpy."""

import numpy as np
import pytest
from helpers import reference

from nextloc_min import Model, Tracker
from nextloc_min.schema.step_rule import StepRule

START, MINUTE, HOUR, DAY = 1_700_002_800, 60, 3600, 86_400  # START is a multiple of HOUR
SLOT_MODEL = Model(reference.create_model_data(rule=StepRule.from_options("1h")))
RECORD_MODEL = Model(reference.create_model_data())


def create_hourly_events(hour_count, user_count=100):
    """Each user sends one event per hour, and user n stops after n % 7 + 2 hours."""
    return [
        (user, (user + hour) % 9, START + hour * HOUR + 20 * user)
        for hour in range(hour_count)
        for user in range(user_count)
        if hour < user % 7 + 2
    ]


def replay_events(model, events, **options):
    tracker = Tracker(model, **options)
    for event in events:
        tracker.update(*event)
    return tracker


@pytest.mark.parametrize("model", [SLOT_MODEL, RECORD_MODEL])
@pytest.mark.parametrize("time_error", [3 * HOUR, 2 * DAY, 3650 * DAY, -2 * DAY])
@pytest.mark.parametrize("event_index", [0, 1, 150, -1, None])
@pytest.mark.parametrize("idle", [None, "2h"])
def test_wrong_timestamp_does_not_affect_other_users(model, time_error, event_index, idle):
    events = create_hourly_events(6)
    faulty_events = events.copy()
    index = len(events) if event_index is None else event_index
    faulty_events.insert(index, ("wrong", 1, events[min(index, len(events) - 1)][2] + time_error))
    clean_tracker = replay_events(model, events, idle=idle)
    faulty_tracker = replay_events(model, faulty_events, idle=idle)
    faulty_tracker.forget("wrong")
    tracked_users = [user for user in range(100) if user in clean_tracker]
    assert [user for user in range(100) if user in faulty_tracker] == tracked_users
    assert (len(tracked_users) < 100) == bool(idle)
    assert np.array_equal(
        faulty_tracker.predict_batch(tracked_users), clean_tracker.predict_batch(tracked_users)
    )
    assert faulty_tracker.expected_load() == clean_tracker.expected_load()


def test_future_timestamp_does_not_empty_the_expected_load():
    tracker = replay_events(SLOT_MODEL, [*create_hourly_events(2), (7, 1, START + 2 * DAY)])
    for now in (None, START + HOUR + 50 * MINUTE):
        assert sum(tracker.expected_load(now).values()) == pytest.approx(100)


@pytest.mark.parametrize("model", [SLOT_MODEL, RECORD_MODEL])
@pytest.mark.parametrize("other_user_count", [0, 100])
@pytest.mark.parametrize("time_error", [3 * HOUR, 2 * DAY, 3650 * DAY])
@pytest.mark.parametrize("earlier_event_count", [0, 5])
def test_user_recovers_from_a_future_timestamp(
    model, other_user_count, time_error, earlier_event_count
):
    earlier_events = [("u", 1, START + HOUR + 40 * MINUTE + i) for i in range(earlier_event_count)]
    tracker = replay_events(
        model,
        [
            *create_hourly_events(2, other_user_count),
            *earlier_events,
            ("u", 2, START + 2 * HOUR + time_error),
        ],
    )
    accepted = [tracker.update("u", 3, START + 2 * HOUR + i * MINUTE) for i in range(4)]
    assert accepted == [False, True, True, True] and tracker.window("u")[-1] == 3


def test_redelivered_events_do_not_rewind_the_user():
    events = [("u", hour, START + hour * HOUR) for hour in range(6)]
    tracker = replay_events(RECORD_MODEL, [*events, *events[:4]])
    assert tracker.window("u") == list(range(6)) and tracker.stats()["late"] == 4


def test_clock_skew_across_a_slot_boundary_is_accepted():
    events = [(user, 1, START + HOUR + user % 3 - 1) for user in range(30)]
    tracker = replay_events(SLOT_MODEL, events)
    assert sum(tracker.expected_load(START + HOUR - 1).values()) == pytest.approx(30)
    assert tracker.window(2, now=START + HOUR - 1) == [1]


def test_replay_sorted_by_user_matches_time_order():
    events = create_hourly_events(8)
    time_ordered = replay_events(SLOT_MODEL, events)
    user_ordered = replay_events(SLOT_MODEL, sorted(events, key=lambda event: event[0]))
    for user in range(100):
        assert user_ordered.window(user) == time_ordered.window(user)
    assert user_ordered.expected_load() == time_ordered.expected_load()
    assert not user_ordered.stats()["late"]


@pytest.mark.parametrize("gap", [5 * HOUR, 9 * DAY])
def test_only_resumed_users_remain_after_a_stream_gap(gap):
    resumed_events = [(user, 1, START + gap + (7 * user) % 5) for user in range(10)]
    tracker = replay_events(RECORD_MODEL, [*create_hourly_events(1), *resumed_events], idle="2h")
    assert [user for user in range(100) if user in tracker] == list(range(10))


@pytest.mark.parametrize("event_index", [2, 3])
def test_wrong_timestamp_at_stream_start_expires_no_user(event_index):
    events = create_hourly_events(1)
    events.insert(event_index, ("wrong", 1, START + 20 * HOUR))  # within the model's max_gap
    assert replay_events(SLOT_MODEL, events, idle="2h").stats()["expired"] == 0


def test_past_timestamp_does_not_expire_the_first_resumed_user():
    resumed_events = [(user, 1, START + 5 * HOUR + user) for user in range(10)]
    resumed_events.insert(1, ("wrong", 1, START - 2 * DAY))
    tracker = replay_events(RECORD_MODEL, [*create_hourly_events(1), *resumed_events], idle="2h")
    assert [user for user in range(100) if user in tracker] == list(range(10))


def test_slot_user_keeps_their_history_after_a_small_clock_error():
    model = Model(reference.create_model_data(window=30, rule=StepRule.from_options("1h")))
    events = [("u", hour % 9, START + hour * HOUR) for hour in range(20)]
    correct_events = [("u", 1, START + 19 * HOUR + minute * MINUTE) for minute in (10, 11, 12)]
    tracker = replay_events(model, [*events, ("u", 2, START + 21 * HOUR), *correct_events])
    assert tracker.stats()["late"] == 1
    assert tracker.window("u") == [hour % 9 for hour in range(19)] + [1]


def test_late_events_without_a_location_do_not_rewind_the_user():
    events = [("u", 1, START), ("u", 2, START + 5 * HOUR)]
    late_events = [("u", None, START + HOUR + minute * MINUTE) for minute in range(3)]
    tracker = replay_events(SLOT_MODEL, [*events, *late_events])
    assert tracker.window("u") == replay_events(SLOT_MODEL, events).window("u")


def test_new_idle_timeout_counts_from_the_restore(tmp_path):
    events = [(0, 1, START), ("untimed", 1, None)]
    events += [(user, 1, START + minute * MINUTE) for minute in range(55) for user in range(6)]
    replay_events(RECORD_MODEL, events, idle="1h").save(tmp_path / "state")
    tracker = Tracker.restore(tmp_path / "state", RECORD_MODEL, idle="32d")
    for day in range(1, 20):
        tracker.update_batch(list(range(6)), [1] * 6, [START + day * DAY] * 6)
    assert "untimed" in tracker


def test_moves_do_not_repeat_across_a_stored_missing_location():
    rule = StepRule.from_options(moves=True)
    events = [("u", location) for location in (1, 2, None, 2, 3)]
    tracker = replay_events(Model(reference.create_model_data("paper", rule=rule)), events)
    tracker.model = Model(reference.create_model_data(rule=rule))
    assert tracker.window("u") == [1, 2, 3]
