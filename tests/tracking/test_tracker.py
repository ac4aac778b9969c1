"""The tracker, and the step rule that it shares with the reader. Needs only numpy."""

import re
from collections import OrderedDict
from contextlib import nullcontext
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pytest
from helpers import reference
from hypothesis import given, settings
from hypothesis import strategies as st

from nextloc_min import Model, Tracker
from nextloc_min.schema.step_rule import StepRule

HOUR = 3600


def create_tracker(rule=None, window=6, preset="compact", **options):
    return Tracker(Model(reference.create_model_data(preset, window=window, rule=rule)), **options)


def send_events(tracker, events, user="u"):
    for event in events:
        tracker.update(user, *(event if isinstance(event, tuple) else (event,)))
    return tracker


def test_without_times_every_event_is_a_step():
    for rule in (StepRule(), StepRule.from_options("1h")):
        with pytest.warns(match="have no times") if rule.slot else nullcontext():
            tracker = send_events(create_tracker(rule, window=4), [1, 2, 2, "gym", 3])
        assert tracker.window("u") == [2, 2, "gym", 3]
        assert tracker.predict("u") == tracker.model.predict([2, 2, "gym", 3])
        assert tracker.candidates("u", 0.6, 9, {2, "gym"}) == tracker.model.candidates(
            [2, 2, "gym", 3], 0.6, 9, {2, "gym"}
        )
        assert tracker.forecast("u", 2) == tracker.model.forecast([2, 2, "gym", 3], 2)


def test_moves_merge_repeats_and_skip_missing_locations():
    for locations, expected in ([1, 1, 2, 2, 1], [1, 2, 1]), ([1, 2, None, 2, 3], [1, 2, 3]):
        tracker = send_events(create_tracker(StepRule(moves=True)), locations)
        assert tracker.window("u") == expected
    with pytest.raises(ValueError, match="missing"):
        send_events(create_tracker(), [None]).predict("u")


def test_late_and_repeated_events_are_ignored_and_counted():
    tracker = create_tracker()
    events = [(1, 100), (2, 50), (1, 100), (3, 100), (3, 101)]
    assert [tracker.update("u", *event) for event in events] == [True, False, False, True, True]
    assert tracker.window("u") == [1, 3, 3]
    assert (tracker.stats()["late"], tracker.stats()["repeated"]) == (1, 1)


@settings(max_examples=150)
@given(st.integers(-40, 40), st.lists(st.tuples(st.integers(1, 34), st.integers(0, 3)), min_size=1))
def test_slots_match_a_per_second_reference(start, gaps):
    times = (start + np.cumsum([gap for gap, _ in gaps])).tolist()
    events = [(location, time) for (_, location), time in zip(gaps, times, strict=True)]
    window = send_events(create_tracker(StepRule(10, 30), window=200), events).window("u")
    first_index = max([0] + [i for i, (gap, _) in enumerate(gaps) if gap > 30])
    slots = range(times[first_index] // 10, times[-1] // 10 + 1)
    assert len(window[-200:]) == min(len(slots), 200)
    for slot, location in zip(reversed(slots), reversed(window), strict=False):
        seconds = range(max(10 * slot, times[first_index]), 10 * slot + 10)
        occupied = [[code for code, time in events if time <= second][-1] for second in seconds]
        assert occupied.count(location) == max(map(occupied.count, occupied))


def test_all_time_formats_parse_to_the_same_instant():
    noon = datetime(2024, 5, 1, 12, tzinfo=UTC)
    time_formats = [
        noon.replace(tzinfo=None),
        noon.astimezone(timezone(timedelta(hours=8))),
        int(noon.timestamp()),
        1000 * int(noon.timestamp()),
        str(noon.timestamp()),
        "2024-05-01T12:00:00Z",
        np.datetime64("2024-05-01T12:00"),
    ]
    tracker = send_events(create_tracker(), [(1, noon)])
    for formatted_time in time_formats:  # counted as a repeat only if it parses to the same instant
        tracker.update("u", 1, formatted_time)
        tracker.update_batch(["u"], [1], [formatted_time])
    assert tracker.stats()["repeated"] == 2 * len(time_formats)


@pytest.mark.parametrize(
    "time", ["soon", float("nan"), 5e13, 1e19, True, np.datetime64("NaT", "s"), [1]]
)
def test_invalid_time_is_rejected(time):
    with pytest.raises(ValueError, match="not a time"):
        create_tracker().update("u", 1, time)


def test_invalid_batch_leaves_the_tracker_unchanged():
    tracker = create_tracker()
    with pytest.raises(ValueError, match=r"event 2: 1\.5 is not an id"):
        tracker.update_batch([1, 2, 3], [1, 2, 1.5])
    with pytest.raises(ValueError, match="expected equal lengths"):
        tracker.update_batch([1, 2, 3], [1, 2, 3], [1, 2])
    assert len(tracker) == 0


@settings(max_examples=40)
@given(st.integers(1, 40), st.integers(0, 100))
def test_eviction_and_forget_match_a_reference_lru(capacity, seed):
    tracker, expected = create_tracker(capacity=capacity), OrderedDict()
    for user, location in np.random.default_rng(seed).integers(60, size=(400, 2)).tolist():
        if location < 6:
            assert tracker.forget(user) == (expected.pop(user, None) is not None)
            continue
        tracker.update(str(user), location)
        expected[user] = [*expected.pop(user, []), location][-6:]
        if len(expected) > capacity:
            expected.popitem(last=False)
    assert {user: tracker.window(user) for user in range(60) if user in tracker} == expected
    assert len(tracker) == len(expected)
    batch = tracker.predict_batch(list(expected))
    assert np.array_equal(batch, tracker.model.predict_batch(list(expected.values())))
    assert tracker.expected_load() == pytest.approx(
        tracker.model.expected_load(list(expected.values()))
    )


def test_idle_users_expire():
    tracker = create_tracker(idle="1h")
    tracker.update_batch(list("abcde"), [1] * 5, [0, 600, *[HOUR + 300] * 3])
    assert ("a" in tracker, "b" in tracker, tracker.stats()["expired"]) == (False, True, 1)
    with pytest.raises(ValueError, match="holds no user 'a'"):
        tracker.predict("a")


@pytest.mark.parametrize(
    "rule", [StepRule(), StepRule(moves=True), StepRule.from_options("1h", "3h")]
)
@settings(max_examples=30)
@given(st.integers(0, 1000))
def test_unknown_location_is_kept_only_while_referenced(rule, seed):
    tracker, rng = create_tracker(rule, window=3, capacity=5), np.random.default_rng(seed)
    times = np.cumsum(rng.integers(0, 900, 300)).tolist()
    for time, (user, location) in zip(times, rng.integers(12, size=(300, 2)).tolist(), strict=True):
        if location == 0:
            tracker.forget(user % 7)
        else:
            tracker.update(user % 7, None if location == 1 else f"{user % 7}: {location}", time)
        for tracked_user in filter(tracker.__contains__, range(7)):
            assert all(
                location.startswith(f"{tracked_user}: ")
                for location in tracker.window(tracked_user)
            )
    for user in range(7):
        tracker.forget(user)
    _, snapshot = tracker.__getstate__()  # it has the id of every referenced location
    assert not re.search(rb"\d: \d", snapshot)


def test_history_widens_for_codes_above_16_bits():
    tracker, users = create_tracker(window=2), np.arange(70_000)
    tracker.update_batch(users, users + 100)
    tracker.update_batch(users, users[::-1] + 100)
    assert [tracker.window(user) for user in (0, 69_999)] == [[100, 70_099], [70_099, 100]]


def test_live_accuracy_scores_each_prediction_once():
    tracker, is_correct, is_stay = Tracker(Model(reference.create_model_data(prior=True))), [], []
    path = np.random.default_rng(0).integers(3, size=60).tolist()
    for step, location in enumerate(path[:-1]):
        tracker.update("u", location)
        if step % 3:
            top_location = (
                tracker.predict("u")[0][0] if step % 2 else tracker.predict_batch(["u"])[0][0, 0]
            )
            is_correct.append(top_location == path[step + 1])
            is_stay.append(location == path[step + 1])
    tracker.update("u", path[-1])
    tracker.update("v", "unknown")
    stats = tracker.stats()
    assert stats["scored"] == len(is_correct) and 0 < np.mean(is_correct) != np.mean(is_stay)
    assert (stats["accuracy"], stats["stay_put"]) == (np.mean(is_correct), np.mean(is_stay))
    assert stats["unknown_share"] == 1 / 61


def test_slot_prediction_is_scored_when_the_next_slot_closes():
    tracker = create_tracker(StepRule.from_options("1h"))
    first_location = next(
        location for location in range(20) if tracker.model.predict([location])[0][0] != location
    )
    top_location = send_events(tracker, [(first_location, 0)]).predict("u")[0][0]
    tracker.update("u", top_location, HOUR)
    assert tracker.stats()["scored"] == 0
    tracker.update("u", 2, 2 * HOUR)
    assert [tracker.stats()[name] for name in ("scored", "accuracy", "stay_put")] == [1, 1, 0]


def test_allowed_does_not_change_the_scored_prediction():
    tracker = send_events(create_tracker(), [1, 2])
    top_location, second_location = (location for location, _ in tracker.predict("u", 2))
    assert tracker.predict("u", allowed=[second_location])[0][0] == second_location
    tracker.update("u", top_location)
    assert (tracker.stats()["scored"], tracker.stats()["accuracy"]) == (1, 1)


def test_unanswerable_user_does_not_fail_a_batch():
    tracker = send_events(send_events(create_tracker(), [1, 2]), [None], "missing")
    locations, probabilities = tracker.predict_batch(["untracked", "u", "missing"], 2)
    row = list(zip(locations[1], probabilities[1].tolist(), strict=True))
    assert row == tracker.predict("u", 2)
    assert locations[[0, 2]].tolist() == [[None, None]] * 2 and not probabilities[[0, 2]].any()


def test_untimed_event_inherits_the_latest_time_under_slots():
    tracker = send_events(
        create_tracker(StepRule.from_options("1h")), [(1, 0), (2, HOUR), 3, (4, 4 * HOUR)]
    )
    assert tracker.window("u") == [1, 3, 3, 3, 4]


def test_expected_load_aligns_all_users_to_one_slot():
    tracker = create_tracker(StepRule.from_options("1h", "3h"))
    users = ["expired", "early", "late", "late 2", "late 3"]
    tracker.update_batch(users, [9, 1, 2, 2, 2], [0, 2 * HOUR, *[4 * HOUR] * 3])
    model = tracker.model
    assert tracker.expected_load() == model.expected_load([[1, 1, 1], *[[2]] * 3])
    assert tracker.expected_load(5 * HOUR) == model.expected_load([[1, 1, 1, 1], *[[2, 2]] * 3])
    assert tracker.forecast("late", 2, now=6 * HOUR) == model.forecast([2, 2, 2], 2)
    assert tracker.window("early") == [1]
    with pytest.raises(ValueError, match="before a user's latest event"):
        tracker.expected_load(HOUR)


def test_now_is_rejected_without_time_slots():
    tracker = send_events(create_tracker(), [(1, 0)])
    for call in (lambda: tracker.expected_load(HOUR), lambda: tracker.forecast("u", 1, now=HOUR)):
        with pytest.raises(ValueError, match="`now` needs a model with time slots"):
            call()


def test_paper_preset_reports_unanswerable_users():
    tracker = send_events(create_tracker(preset="paper", window=2), [1, 2])
    tracker.update("short", 1)
    assert tracker.expected_load() == {**tracker.model.expected_load([[1, 2]]), None: 1}
    with pytest.raises(ValueError, match="'short' has no full window"):
        tracker.predict("short")
