"""The open time slot: queries inside it, and its dwell times at many locations."""

import json
import pickle
from collections import Counter

import numpy as np
import pytest
from helpers import reference

from nextloc_min import Model, Tracker, _modelfile
from nextloc_min.schema.step_rule import StepRule

START, HOUR = 1_700_006_400, 3600


def create_model_data(preset="compact", step="1h"):
    is_compact, rule = preset == "compact", StepRule.from_options(step)
    return reference.create_model_data(
        preset, window=2, rule=rule, times=is_compact, prior=is_compact
    )


@pytest.mark.parametrize("preset", ["compact", "paper"])
def test_at_in_the_open_slot_gives_that_slots_location(preset):
    model, times = Model(create_model_data(preset)), [START - HOUR, START + 60]
    tracker = Tracker(model)
    tracker.update_batch(["u", "u"], [1, 2], times)
    for at in (START, START + 60, START + HOUR - 1):
        assert model.predict([1, 2], times=times, at=at) == [(2, 1.0)]
        assert tracker.predict("u", at=at) == tracker.candidates("u", 1, at=at) == [(2, 1.0)]
        assert tracker.predict("u", allowed=[1], at=at) == []

    query_times = [START + 60, START + HOUR]
    next_location, next_probability = tracker.predict("u")[0]
    for batch in (
        model.predict_batch([[1, 2]] * 2, 1, [times] * 2, query_times),
        tracker.predict_batch(["u", "u"], 1, query_times),
    ):
        assert batch.locations.tolist() == [[2], [next_location]]
        assert batch.probabilities.tolist() == [[1], [next_probability]]


def test_at_in_an_earlier_slot_is_refused():
    tracker = Tracker(model := Model(create_model_data()))
    tracker.update("u", 1, START)
    with pytest.raises(ValueError, match="in an earlier time slot"):
        tracker.predict("u", at=START - 1)
    with pytest.raises(ValueError, match="in an earlier time slot"):
        model.predict([1], times=[START], at=START - 1)
    assert tracker.predict_batch(["u"], 1, START - 1).locations.tolist() == [[None]]


def test_service_answers_for_the_open_slot(command, tmp_path):
    _modelfile.write_model(tmp_path / "m.npz", create_model_data())
    request = json.dumps({"user": "u", "location": 7, "time": START, "at": START + 60})
    reply = json.loads(command("track", "--model", tmp_path / "m.npz", stdin=f"{request}\n").stdout)
    assert reply["predictions"] == [{"location": 7, "probability": 1}]


@pytest.mark.parametrize("location_count", [3, 17, 40, 400])
def test_dominant_location_matches_a_reference_for_any_list_length(location_count):
    tracker, rng = Tracker(Model(create_model_data(step="200s"))), np.random.default_rng(0)
    durations = Counter()  # in order of entry
    for second, index in enumerate(rng.integers(location_count, size=2000).tolist()):
        if second % 200 == 0:
            durations.clear()
        if second % 170 == 0:
            tracker = pickle.loads(pickle.dumps(tracker))
        tracker.update("u", location := f"cell{index}", START + second)
        totals = durations + Counter({location: 200 - second % 200})
        assert tracker.window("u")[-1] == max([location, *reversed(durations)], key=totals.get)
        durations[location] += 1
    tracker.forget("u")
    assert b"cell" not in tracker.__getstate__()[1]


def test_slot_with_many_locations_takes_linear_time():
    """At quadratic cost, the update and the restore would each visit 10^10 list nodes."""
    tracker, count = Tracker(Model(create_model_data())), 150_000
    times = np.datetime64(START, "s") + np.arange(count).astype("timedelta64[ms]")
    tracker.update_batch(np.zeros(count, int), 100 + np.arange(count), times)
    assert pickle.loads(pickle.dumps(tracker)).window(0) == [99 + count]
