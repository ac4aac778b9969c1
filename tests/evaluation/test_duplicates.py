"""Leakage that would inflate the metrics: duplicate traces, overlap, and whole-day paths."""

import numpy as np
import pandas as pd
import pytest
from helpers.evaluation_data import FAST_TRAIN_OPTIONS, MODEL

from nextloc_min import DataError
from nextloc_min.data.simulated_city import _City
from nextloc_min.evaluation import evaluate
from nextloc_min.training import train


def generate_traces(user_count=30, step_count=80, seed=0):
    """Each user visits 20 shared locations and a private home with an id of 1000 or more."""
    rng = np.random.default_rng(seed)
    traces = rng.integers(20, size=(user_count, step_count))
    homes = 1000 * (seed + 1) + np.arange(user_count)[:, None]
    return np.where(rng.random(traces.shape) < 0.3, homes, traces).tolist()


def create_frame(traces, user_prefix="u"):
    rows = [
        (f"{user_prefix}{user:03}", location)
        for user, trace in enumerate(traces)
        for location in trace
    ]
    return pd.DataFrame(rows, columns=["user", "location"])


def convert_traces(traces, input_format, directory):
    """Return the data in `input_format`, and the options that read it."""
    if input_format == "lines":
        path = directory / "paths.txt"
        path.write_text("\n".join(" ".join(map(str, trace)) for trace in traces))
        return path, {"path_per_line": True}
    return {"frame": create_frame, "array": np.array, "lists": list}[input_format](traces), {}


@pytest.fixture
def run_training(tmp_path):
    def run(data, **options):
        return train(data, tmp_path / "model.npz", **FAST_TRAIN_OPTIONS, **options)

    return run


@pytest.mark.parametrize("input_format", ["frame", "array", "lists", "lines"])
@pytest.mark.parametrize("split", [None, "time"])
def test_duplicate_traces_do_not_change_the_model(tmp_path, run_training, input_format, split):
    originals, outputs = generate_traces(), []
    for traces in (originals, originals * 2 + originals[:1] * 20):
        data, options = convert_traces(traces, input_format, tmp_path)
        result = run_training(data, split=split, **options)
        outputs.append(((tmp_path / "model.npz").read_bytes(), result.report.figures))
    assert outputs[0] == outputs[1] and max(result.model.locations) < 1000
    assert "Left out: 4,000 steps that repeat another user's" in str(result.report)


@pytest.mark.parametrize("span", [slice(40), slice(40, None), slice(20, 60)])
def test_partial_duplicate_is_merged_into_one_person(run_training, span):
    traces = generate_traces()
    duplicates = [trace[span] for trace in traces]
    result = run_training(create_frame(duplicates[:15] + traces + duplicates[15:]))
    assert max(result.model.locations) < 1000


def test_duplicates_do_not_increase_the_person_count(run_training):
    report = run_training(generate_traces(3, 400) * 5).report
    assert "by time" in report.title and report.targets == 3 * 80


def test_common_short_or_stationary_trace_is_not_a_duplicate(run_training):
    common_traces = [[501, 502], [503] * 30, [504, 505, 506, 504]] * 20
    duplicates = [[601, 602], [603] * 30] * 2
    traces = generate_traces() + common_traces + duplicates
    model = run_training(traces, valid=generate_traces(seed=1)).model
    assert [location for location in model.locations if location > 20] == list(range(501, 507))


@pytest.mark.parametrize("user_count", [3, 30])
def test_duplicates_do_not_change_accuracies_or_intervals(user_count):
    traces = generate_traces(user_count)
    expected, actual = evaluate(MODEL, traces).figures, evaluate(MODEL, traces * 3).figures
    for method, estimates in expected.items():
        assert actual[method]["accuracy_at_1"] == pytest.approx(estimates["accuracy_at_1"])


OVERLAP_GENERATORS = {
    "all traces": lambda traces: traces,
    "some users": lambda traces: traces[::-3],
    "spans": lambda traces: [trace[20:70] for trace in traces],
    "with later records": lambda traces: [
        trace + later[:20] for trace, later in zip(traces, generate_traces(seed=1), strict=True)
    ],
}


@pytest.mark.parametrize("kind", OVERLAP_GENERATORS)
def test_data_that_mostly_repeats_training_is_rejected(run_training, kind):
    data = create_frame(generate_traces())
    held_out = create_frame(OVERLAP_GENERATORS[kind](generate_traces()), "renamed")
    with pytest.raises(DataError, match="--valid data repeats the training data in"):
        run_training(data, valid=held_out)
    with pytest.raises(DataError, match="to evaluate repeats the training data in"):
        evaluate(MODEL, held_out, train=data)


def test_identical_set_of_short_paths_is_rejected(run_training):
    trips = np.random.default_rng(0).integers(4, size=(300, 3))
    with pytest.raises(DataError, match="in 900 of its 900 steps"):
        run_training(trips, valid=trips[::-1])


def test_training_users_are_excluded_and_counted(run_training):
    traces, disjoint_traces, outputs = generate_traces(), generate_traces(seed=1), []
    for held_out in (disjoint_traces, disjoint_traces + traces[:5]):
        result = run_training(traces, valid=held_out)
        report = evaluate(result.model, held_out, train=traces)
        outputs.append((result.model.info()["validation"], report.figures))
    assert outputs[0] == outputs[1]
    assert "Left out: 400 validation steps that repeat the training data." in str(result.report)
    assert report.as_dict()["left_out"] == {"steps that repeat the training data": 400}


def test_prefix_that_is_in_training_is_only_history():
    traces = generate_traces(step_count=200)
    report = evaluate(MODEL, traces, train=[trace[:60] for trace in traces])
    # A visit that spans the boundary is longer here than in training, so it does not match.
    assert report.targets == pytest.approx(30 * 140, abs=30) and report.too_early == 0


def test_long_overlaps_lower_the_threshold_for_short_ones():
    traces = generate_traces(step_count=200)
    prefixes = [trace[: 60 if user < 5 else 10] for user, trace in enumerate(traces)]
    excluded_counts = evaluate(MODEL, traces, train=prefixes).left_out
    assert sum(excluded_counts.values()) == pytest.approx(5 * 60 + 25 * 10, abs=30)


def test_coincidentally_shared_routes_are_scored():
    rng = np.random.default_rng(0)
    short_trips = rng.integers(4, size=(900, 4)).tolist()
    roads = [list(range(start, start + 40)) for start in rng.choice([0, 10, 30], 300)]
    road_trips = [[*rng.integers(100, 200, 2), *road, rng.integers(100, 200)] for road in roads]
    days = [[1000 + user % 30] * 14 + [user % 30] * 10 for user in range(60)]
    commutes = [day * (20 if user < 30 else 10) for user, day in enumerate(days)]
    for paths, train_count in ((short_trips, 700), (road_trips, 200), (commutes, 30)):
        report = evaluate(MODEL, paths[train_count:], train=paths[:train_count])
        assert report.targets == sum(len(path) - 1 for path in paths[train_count:])


def test_coincidentally_repeated_days_are_scored():
    rng = np.random.default_rng(0)
    days = _City(20, rng).simulate_days(rng.integers(20, size=6000), rng.random(6000) < 0.3)
    training_days = {day.tobytes() for day in days[:5000]}
    assert np.mean([day.tobytes() in training_days for day in days[5000:]]) > 0.3
    assert evaluate(MODEL, days[5000:], train=days[:5000]).targets > 0.95 * 1000 * 23


@pytest.mark.parametrize(("name", "target_count"), [("porto", 16_785), ("yjmob", 19_000)])
def test_real_held_out_data_keeps_every_target(real_data, name, target_count):
    test_file, train_file = real_data / name / "test.csv", real_data / name / "train.csv"
    assert evaluate(MODEL, test_file, train=train_file, history=5).targets == target_count
    with pytest.raises(DataError, match="repeats the training data"):
        evaluate(MODEL, pd.read_csv(train_file)[:5000], train=train_file)


@pytest.mark.parametrize(
    ("input_format", "step_count", "split", "expected_window"),
    [
        ("array", 24, None, 5),
        ("array", 24, "time", 5),
        ("lines", 48, None, 5),
        ("lists", 96, None, 5),
        ("array", 40, None, 39),
        ("frame", 48, None, 47),
    ],
)
def test_whole_day_paths_get_a_short_window(
    tmp_path, run_training, input_format, step_count, split, expected_window
):
    data, options = convert_traces(generate_traces(step_count=step_count), input_format, tmp_path)
    assert run_training(data, split=split, **options).model.window == expected_window


def test_whole_day_paths_are_detected_despite_a_few_missing_hours(run_training):
    days = generate_traces(step_count=24)
    days[0][7] = days[9][20] = None
    assert run_training(days).model.window == 5
