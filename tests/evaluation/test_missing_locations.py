"""Records without a location, and gaps under time slots, do not discard the earlier steps."""

import json
import pickle
from collections import deque

import numpy as np
import pandas as pd
import pytest
from helpers import reference

from nextloc_min import Model, Tracker, _modelfile
from nextloc_min.data.reader import read
from nextloc_min.data.windows import Windows
from nextloc_min.evaluation import evaluate
from nextloc_min.schema.step_rule import StepRule
from nextloc_min.training.pipeline import parse_options, read_split

START, HOUR = 1_700_006_400, 3600
SLOT_RULE = StepRule.from_options("1h")
RULES = {"records": StepRule(), "moves": StepRule(moves=True), "slots": SLOT_RULE}


def create_model(rule, window=6, preset="compact"):
    is_compact = preset == "compact"
    return Model(reference.create_model_data(preset, window=window, rule=rule, times=is_compact))


def generate_records(missing_fraction, seed=0):
    """The gaps range from seconds to days."""
    rng, shape = np.random.default_rng(seed), (12, 80)
    times = START + np.ceil(rng.lognormal(8, 1.8, shape)).cumsum(axis=1).astype(int).ravel()
    locations = rng.integers(5, size=times.size).astype(object)
    locations[rng.random(times.size) < missing_fraction] = None
    return pd.DataFrame({"user": np.repeat(range(12), 80), "time": times, "location": locations})


def replay_events(model, locations, times):
    tracker = Tracker(model)
    tracker.update_batch(["u"] * len(locations), list(locations), list(times))
    return tracker


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_tracker_skips_records_without_a_location(rule):
    model = create_model(rule, window=100)
    actual, expected = Tracker(model), Tracker(model)
    for user, time, location in generate_records(0.3).itertuples(index=False):
        assert actual.update(user, location, time)
        if location is not None:
            expected.update(user, location, time)
        if user in expected:
            assert actual.predict(user) == expected.predict(user)


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_evaluation_skips_records_without_a_location(rule):
    model, records = create_model(rule, window=100), generate_records(0.3)

    def predict_held_out(frame):
        is_held_out = frame.index % 80 >= 50
        report = evaluate(model, frame[is_held_out], train=frame[~is_held_out], time_given=True)
        return pd.DataFrame(report.predictions())

    pd.testing.assert_frame_equal(predict_held_out(records), predict_held_out(records.dropna()))


@pytest.mark.parametrize("container", [list, deque, pd.Series, lambda ids: np.array(ids, float)])
@pytest.mark.parametrize("rule_name", ["records", "moves"])
def test_window_skips_missing_locations_as_a_tracker_does(rule_name, container):
    model = create_model(RULES[rule_name])
    locations = [9, 1, 2, None, 2, 3, 4, None, None, 5, 1, *[None] * 7]
    times = (START + HOUR * np.arange(len(locations)) ** 2).tolist()
    lengths = range(1, len(locations) + 1)
    windows, window_times = (
        [container(locations[:n]) for n in lengths],
        [times[:n] for n in lengths],
    )
    batch = model.predict_batch(windows, 1, window_times)
    for index, length in enumerate(lengths):
        tracker = replay_events(model, locations[:length], times[:length])
        assert model.predict(windows[index], times=times[:length]) == tracker.predict("u")
        assert batch.probabilities[index, 0] == tracker.predict("u")[0][1]
        assert model.predict(windows[index]) == model.predict(tracker.window("u"))


def test_array_of_windows_skips_missing_locations():
    model, windows = create_model(StepRule(), window=2), [[1, 2, 3, np.nan], [4, 5, np.nan, 6]]
    expected = model.predict_batch([[2, 3], [5, 6]])
    assert np.array_equal(model.predict_batch(np.array(windows)), expected)
    with pytest.raises(ValueError, match="missing"):
        model.predict([None, "NA"])


@pytest.mark.parametrize("missing_count", [1, 23, 24, 40])
def test_slot_window_matches_a_tracker(missing_count):
    model = create_model(SLOT_RULE, window=60)
    locations = [None, 1, 2, *[None] * missing_count, 3, None]
    times = [START + HOUR * index for index in range(len(locations))]
    tracker = replay_events(model, locations, times)
    filled_slots = [2] * missing_count * (missing_count < 24)
    assert tracker.window("u") == [1, 2, *filled_slots, 3]
    at = times[-1] + 3 * HOUR
    assert model.predict(locations, times=times, at=at) == tracker.predict("u", at=at)


def test_paper_window_restarts_but_the_stored_history_stays():
    paper, compact = create_model(StepRule(), 4, "paper"), create_model(StepRule(), 4)
    tracker = replay_events(paper, [1, 2, None, None, 3], range(START, START + 5))
    assert tracker.window("u") == [3]
    for predict in (lambda: tracker.predict("u"), lambda: paper.predict([1, 2, 3, None, 4])):
        with pytest.raises(ValueError, match="paper-preset"):
            predict()
    tracker = pickle.loads(pickle.dumps(tracker))
    assert tracker.window("u") == [3]
    tracker.model = compact
    assert tracker.window("u") == [1, 2, 3]


def test_paper_is_evaluated_only_on_unbroken_windows():
    paths = [[1, 2, 3, None, 4, 5, 6]]
    assert evaluate(create_model(StepRule(), 2, "paper"), paths).targets == 2
    assert evaluate(create_model(StepRule(), 2), paths, history=2).targets == 4


@pytest.mark.parametrize(
    ("max_gap", "gap_hours", "expected"), [(None, 30, [1, 2, 3]), (None, 99, [3]), ("24h", 30, [3])]
)
def test_gap_keeps_the_slots_in_the_window_unless_max_gap_is_given(max_gap, gap_hours, expected):
    model = create_model(StepRule.from_options("1h", max_gap), window=48)
    tracker = replay_events(model, [1, 2, 3], [START - HOUR, START, START + gap_hours * HOUR])
    restored = pickle.loads(pickle.dumps(tracker))
    assert tracker.window("u") == restored.window("u") == expected
    assert tracker.forecast("u", 3) == restored.forecast("u", 3)


def test_evaluated_windows_span_gaps_as_a_trackers_do():
    model, records = create_model(SLOT_RULE, window=60), generate_records(0)
    records = records.assign(time=records.time // HOUR * HOUR).drop_duplicates(["user", "time"])
    paths = read(records, rule=SLOT_RULE, detailed=True, skip_missing=True)[0]
    batch = next(Windows(paths, 60, detailed=True).iter_batches())
    assert (np.diff(batch.seconds)[batch.windows[:, :-1] >= 0] > 24 * HOUR).any()

    is_held_out = records.index % 80 >= 40
    report = evaluate(model, records[is_held_out], train=records[~is_held_out])
    rows = pd.DataFrame(report.predictions())
    probabilities = rows.set_index(["user", rows.time.astype("int64")]).probability.to_dict()
    tracker, compared_count = Tracker(model), 0
    for user, time, location in records.itertuples(index=False):
        if (user, time) in probabilities:
            assert tracker.predict(user, at=time)[0][1] == pytest.approx(probabilities[user, time])
            compared_count += 1
        tracker.update(user, location, time)
    assert compared_count > 200


@pytest.mark.parametrize(("preset", "path_count"), [("compact", 12), ("paper", 24)])
def test_training_paths_follow_the_preset(preset, path_count):
    paths = np.random.default_rng(0).integers(9, size=(12, 40)).astype(object)
    paths[:, 20] = None
    split = read_split(paths, None, *parse_options({"preset": preset, "test_share": 0}))
    assert len(split.train) + len(split.valid) == path_count


def test_commands_skip_missing_locations(command, tmp_path):
    _modelfile.write_model(model_path := tmp_path / "m.npz", reference.create_model_data())
    lines = command("predict", "--model", model_path, stdin="1 2 NA 3\n1 2 3 NA\n1 2 3\n").stdout
    assert len(set(lines.splitlines())) == 1
    events = "a,1\na,2\na,NA\na,3\nb,1\nb,2\nb,3\n"
    replies = command("track", "--model", model_path, stdin=events).stdout.splitlines()
    predictions = [json.loads(reply)["predictions"] for reply in replies]
    assert predictions[1:4] == [predictions[5], predictions[5], predictions[6]]
