"""A position is erased with the user who supplied it. Needs only numpy."""

import pickle
import struct

import numpy as np
import pytest
from helpers import reference
from helpers.directories import FIXTURES
from hypothesis import given, settings
from hypothesis import strategies as st

import nextloc_min
from nextloc_min import Model, Tracker
from nextloc_min.schema.step_rule import StepRule

START = 1_700_002_800
MODEL = Model(reference.create_model_data(times=True, geometry="degrees"))
SLOT_MODEL = Model(reference.create_model_data(rule=StepRule.from_options("1h")))
ANN_POSITION, BOB_POSITION = (48.1234567, 11.7654321), (48.13, 11.77)


def is_in_snapshot(tracker, position):
    _, snapshot = tracker.__getstate__()
    return struct.pack("<2i", *(round(degrees * 1e7) for degrees in position)) in snapshot


@settings(max_examples=30)
@given(st.integers(0, 10_000), st.sampled_from([MODEL, SLOT_MODEL]))
def test_snapshot_has_no_position_from_an_erased_user(seed, model):
    """Users are forgotten, evicted and expired, and locations leave their histories."""
    rng, tracker = np.random.default_rng(seed), Tracker(model, capacity=7, idle="5h")
    positions_by_user = {}
    for step, (user, location) in enumerate(rng.integers(9, size=(120, 2)).tolist()):
        if location == 0:
            tracker.forget(user)
        else:
            position = (40 + step / 7, 10 + user / 7)
            tracker.update(user, 4 * location, START + 900 * step, position)
            positions_by_user.setdefault(user, []).append(position)
        if step % 25 == 0:
            tracker = pickle.loads(pickle.dumps(tracker))
        for erased_user in positions_by_user.keys() - tracker:
            positions = positions_by_user.pop(erased_user)
            assert not any(is_in_snapshot(tracker, position) for position in positions)


def test_forgotten_position_no_longer_affects_predictions():
    tracker, expected = Tracker(MODEL), Tracker(MODEL)
    tracker.update("ann", "cell", START, ANN_POSITION)
    for each in (tracker, expected):
        each.update_batch(["bob"] * 2, [1, "cell"], [START, START + 60])
    assert tracker.predict("bob") != expected.predict("bob")
    tracker.forget("ann")
    assert tracker.predict("bob") == expected.predict("bob")
    for each in (tracker, expected):
        each.update("bob", "cell", START + 120, BOB_POSITION)
    assert tracker.predict("bob") == expected.predict("bob")


def test_position_that_a_later_user_also_supplied_is_erased_with_that_user():
    tracker = Tracker(SLOT_MODEL)
    for user, position in ("ann", ANN_POSITION), ("bob", ANN_POSITION), ("cy", None):
        tracker.update(user, "tower", START, position)
    assert tracker.forget("ann") and is_in_snapshot(tracker, ANN_POSITION)
    assert tracker.forget("bob") and not is_in_snapshot(tracker, ANN_POSITION)


def test_cell_center_outlasts_its_supplier():
    pytest.importorskip("h3")
    model = nextloc_min.load(FIXTURES / "timed" / "fixes-2.npz")
    tracker = Tracker(model)
    tracker.update_batch(["bob", "bob", "ann"], [BOB_POSITION, *[ANN_POSITION] * 2], [START] * 3)
    tracker, expected = pickle.loads(pickle.dumps(tracker)), tracker.predict("bob")
    assert tracker.forget("ann") and tracker.predict("bob") == expected


def test_forget_erases_a_format_1_position_in_the_users_history():
    """Ann supplied the position of a cell that bob visited too, and bob that of another."""
    tracker = Tracker.restore(FIXTURES / "timed" / "positions-1.state", MODEL)
    tracker = pickle.loads(pickle.dumps(tracker))
    tracker.update_batch(["bob"] * 3, [1, 2, 3])  # replaces his three stored fixes
    assert is_in_snapshot(tracker, ANN_POSITION)
    tracker.forget("ann")
    assert not is_in_snapshot(tracker, ANN_POSITION) and is_in_snapshot(tracker, (48.2, 11.8))
