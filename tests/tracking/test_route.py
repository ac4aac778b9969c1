"""Routes, remaining dwell times, the minimum probability `least`, and live accuracy."""

import itertools

import numpy as np
import pandas as pd
import pytest

from nextloc_min import Tracker
from nextloc_min.data.reader import ReadOptions, read
from nextloc_min.training import train
from nextloc_min.training.dwell_head import compute_dwell_times

START = 1_700_000_000 // 3600 * 3600
DWELL_MINUTES = {"home": 50, "bus": 10, "work": 120, "shop": 20}  # one cycle
SCHEDULE = [location for location, minutes in DWELL_MINUTES.items() for _ in range(minutes // 10)]


def create_cyclic_records():
    """Every user repeats SCHEDULE, with location ids that no other user has."""
    rows = [
        (user, START + 600 * (i + 77 * user), f"{SCHEDULE[(i + user) % len(SCHEDULE)]} {user}")
        for user in range(30)
        for i in range(130 + user)
    ]
    return pd.DataFrame(rows, columns=["user", "time", "location"])


@pytest.fixture(scope="module", params=[{}, {"step": "10min"}, {"moves": True}], ids=str)
def model(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("route") / "m.npz"
    return train(
        create_cyclic_records(), path, iterations=600, progress=False, **request.param
    ).model


def replay_schedule(model, step_count):
    tracker = Tracker(model)
    for i in range(step_count):
        tracker.update("u", SCHEDULE[i % len(SCHEDULE)], START + 600 * i)
    return tracker, START + 600 * (step_count - 1)


def test_route_returns_next_locations_and_remaining_dwell_times(model):
    tracker, latest_time = replay_schedule(model, 3 * len(SCHEDULE) + 1)  # the first step at home
    original_predictions = tracker.predict("u")
    route = tracker.route("u", 5)
    assert [location for location, _ in route] == ["home", "bus", "work", "shop", "home"]
    assert route[:2] == [("home", 3000), ("bus", 600)]
    assert tracker.route("u", 1, now=latest_time + 100) == [("home", 2900)]
    assert tracker.route("u", 1, now=latest_time + 4000)[0][1] > 0
    assert len(tracker.route("u")) == 16 and tracker.predict("u") == original_predictions
    assert replay_schedule(model, 3 * len(SCHEDULE) + 3)[0].route("u", 1) == [("home", 1800)]
    with pytest.raises(ValueError, match="before the user's latest event"):
        tracker.route("u", now=latest_time - 4000)


@pytest.mark.parametrize("name", ["compact", "paper"])
def test_route_has_no_dwell_times_without_time_features(name, request):
    model = request.getfixturevalue(name)
    tracker = Tracker(model)
    tracker.update_batch(["u"] * 5, model.locations[:5], START + 3600 * np.arange(5))
    locations, seconds = zip(*tracker.route("u", 30), strict=True)
    assert locations[0] == model.locations[4] and set(seconds) == {None} and len(locations) == 30
    assert all(a != b for a, b in itertools.pairwise(locations))
    with pytest.raises(ValueError, match="length is 0"):
        tracker.route("u", 0)


def test_dwell_time_is_censored_by_a_gap():
    times = START + np.array([0, 10, 30, 70, 9000, 9005])
    frame = pd.DataFrame({"user": "u", "time": times, "location": list("aabbcd")})
    paths = read(frame, ReadOptions(max_gap="1h"), detailed=True)[0]
    seconds, is_complete = compute_dwell_times(paths, np.arange(6))
    assert seconds.tolist() == [30, 20, 40, 0, 5, 0]
    assert is_complete.tolist() == [True, True, False, False, True, False]


@pytest.mark.parametrize("allowed", [None, range(10000, 10020)])
@pytest.mark.parametrize("least", [0, 0.001, 0.02, 1])
def test_least_only_truncates_the_candidates(compact, least, allowed):
    window, tracker = [10003, 10007, 10002], Tracker(compact)
    tracker.update_batch(["u"] * 3, window, START + 3600 * np.arange(3))
    for coverage, cap in (1, None), (0.9, 16), (1, 2):
        unfiltered = compact.candidates(window, coverage, cap, allowed)
        expected = [pair for pair in unfiltered if pair[1] >= least]
        assert compact.candidates(window, coverage, cap, allowed, least=least) == expected
        assert tracker.candidates("u", coverage, cap, allowed, least=least) == expected
    with pytest.raises(ValueError, match="least is 2"):
        compact.candidates(window, least=2)


def test_live_accuracy_scores_the_same_steps_as_validation(model):
    """Events are sent only when the location changes, so a slot model has empty slots."""
    tracker, step_count = Tracker(model), 5 * len(SCHEDULE) + 1
    for i in range(step_count):
        if SCHEDULE[i % len(SCHEDULE)] != SCHEDULE[(i - 1) % len(SCHEDULE)]:
            tracker.update("u", SCHEDULE[i % len(SCHEDULE)], START + 600 * i)
            tracker.predict("u", 1)
    window = tracker.window("u")
    if model.rule.slot:
        window = [SCHEDULE[i % len(SCHEDULE)] for i in range(step_count - 1)]
        times = [START + 600 * i for i in range(step_count)]
        top_locations = [
            model.predict(window[:i], 1, times=times[:i])[0][0] for i in range(1, len(window))
        ]
        assert tracker.stats()["accuracy"] == np.mean(np.array(top_locations) == window[1:])
    assert tracker.stats()["scored"] == len(window) - 1
    assert tracker.stats()["stay_put"] == np.mean(np.array(window[:-1]) == window[1:])
