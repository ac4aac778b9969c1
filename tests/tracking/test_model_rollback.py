"""A model swap or a restore keeps what the new model does not read. Needs only numpy."""

import json
import pickle

import numpy as np
import pytest
from helpers import reference
from helpers.directories import FIXTURES

import nextloc_min
from nextloc_min import Model, Tracker
from nextloc_min.schema.step_rule import StepRule

START, USERS = 1_700_002_800, range(4)
FULL_OPTIONS = {"window": 30, "times": True, "geometry": "degrees", "fixes": True}
REDUCED_OPTIONS = [
    FULL_OPTIONS | {"window": 7},
    FULL_OPTIONS | {"times": False},
    {"window": 30},
    {"window": 1},
    {"preset": "paper", "window": 3},
]


def send_events(trackers, begin, end, user_count=4):
    rng, indices = np.random.default_rng(begin), np.arange(begin, end)
    locations = rng.integers(21, size=len(indices))
    positions = np.stack([47 + locations / 100, 8 + locations % 7 / 100], axis=1)
    times = START + 700 * indices + rng.integers(600, size=len(indices))
    for tracker in trackers:
        tracker.update_batch(indices % user_count, locations, times, positions)


def assert_same_answers(tracker, expected):
    assert [tracker.window(user) for user in tracker] == [
        expected.window(user) for user in expected
    ]
    assert np.array_equal(tracker.predict_batch(USERS), expected.predict_batch(USERS))


@pytest.mark.parametrize("method", ["assign", "restore"])
@pytest.mark.parametrize("reduced_options", REDUCED_OPTIONS)
@pytest.mark.parametrize("rule", [StepRule(), StepRule.from_options("1h")])
def test_rollback_matches_a_tracker_that_never_swapped(tmp_path, rule, reduced_options, method):
    def swap_model(tracker, model):
        if method == "assign":
            tracker.model = model
            return tracker
        tracker.save(tmp_path / "state")
        return Tracker.restore(tmp_path / "state", model)

    overrides = {"fixes": False} if rule.slot else {}
    full_model, reduced_model = (
        Model(reference.create_model_data(rule=rule, **options | overrides))
        for options in (FULL_OPTIONS, reduced_options)
    )
    trackers = swapped, full, reduced = list(map(Tracker, [full_model, full_model, reduced_model]))
    send_events(trackers, 0, 150, user_count=3)
    swapped = swap_model(swapped, reduced_model)
    for begin in range(150, 290, 10):  # the ring buffers wrap, and one user is new
        send_events([swapped, full, reduced], begin, begin + 10)
        assert_same_answers(swapped, reduced)
    assert_same_answers(swap_model(pickle.loads(pickle.dumps(swapped)), full_model), full)


def test_rollback_keeps_an_id_that_the_other_model_treats_as_missing():
    model, data = Model(reference.create_model_data()), reference.create_model_data()
    data.header["conventions"]["missing"] = ["99"]
    tracker = Tracker(model)
    tracker.update_batch(["u"] * 4, [1, 99, 2, 99])
    tracker.model = Model(data)
    tracker.model = model
    assert tracker.window("u") == [1, 99, 2, 99]


def test_format_1_snapshot_survives_a_restore_under_a_reduced_model():
    path = FIXTURES / "timed" / "tracker-1.state"
    model = nextloc_min.load(FIXTURES / "timed" / "fixes-2.npz")
    tracker = Tracker.restore(path, Model(reference.create_model_data(window=2, rule=model.rule)))
    assert len(tracker.window("a")) == 2
    tracker.model = model
    _, _, _, (location, probability), _ = json.loads(path.with_name("fixes-2.json").read_text())[39]
    assert len(tracker.window("a")) == 40
    assert dict(tracker.predict("a"))[location] == pytest.approx(probability, abs=1e-4)
