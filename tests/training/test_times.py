"""The `times` and `at` arguments of every prediction API."""

from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pytest
from helpers.traces import HOUR, START_SECONDS, create_records, generate_walks, train_model

import nextloc_min
from nextloc_min import Tracker

WINDOW = [1, 2, 10, 2, 1, 999, 1, 9]  # 999 is out of vocabulary
TIMES = [START_SECONDS + HOUR * hours for hours in (0, 1, 5, 6, 20, 21, 30, 33)]
QUERY_TIME = TIMES[-1] + 7 * HOUR


@pytest.fixture(scope="module")
def record_model(tmp_path_factory):
    return train_model(create_records(generate_walks()), tmp_path_factory.mktemp("timed")).model


@pytest.fixture(scope="module")
def slot_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("hourly")
    return train_model(
        create_records(generate_walks(steps=70)), directory, step="1h", max_gap="2000h"
    ).model


def create_tracker(model, window=WINDOW, times=TIMES, **options):
    tracker = Tracker(model, **options)
    for location, time in zip(window, times, strict=True):
        tracker.update("a", location, time)
    return tracker


def assert_predictions_close(predictions, expected):
    assert dict(predictions) == pytest.approx(dict(expected), abs=1e-6)


def get_batch_row(predictions, index=0):
    pairs = zip(*(column[index].tolist() for column in predictions), strict=True)
    return [pair for pair in pairs if pair[1]]  # without the padding


def test_times_and_at_each_change_the_predictions(record_model):
    option_sets = [
        {},
        {"times": TIMES},
        {"times": TIMES, "at": QUERY_TIME},
        {"times": TIMES, "at": QUERY_TIME + HOUR},
    ]
    assert len({tuple(record_model.predict(WINDOW, **options)) for options in option_sets}) == len(
        option_sets
    )


@pytest.mark.parametrize("query_gap", [None, 0, 600, HOUR, 7 * HOUR, 1000 * HOUR])
@pytest.mark.parametrize("fixture_name", ["record_model", "slot_model"])
def test_every_prediction_api_gives_the_same_result(fixture_name, query_gap, request):
    model = request.getfixturevalue(fixture_name)
    times = (
        TIMES
        if fixture_name == "record_model"
        else [START_SECONDS + 900 + HOUR * i for i in range(len(WINDOW))]
    )
    at = None if query_gap is None else times[-1] + query_gap
    expected = model.predict(WINDOW, times=times, at=at)
    assert_predictions_close(model.candidates(WINDOW, 0.999, 5, times=times, at=at), expected)
    assert_predictions_close(
        get_batch_row(model.predict_batch([[3], WINDOW], times=[[START_SECONDS], times], at=at), 1),
        expected,
    )
    batch = model.predict_batch(np.array([WINDOW]), times=np.array([times]), at=at and [at])
    assert_predictions_close(get_batch_row(batch), expected)

    batch_tracker = Tracker(model)
    batch_tracker.update_batch(["a"] * len(WINDOW), WINDOW, times)
    for tracker in create_tracker(model, times=times), batch_tracker:
        assert_predictions_close(tracker.predict("a", at=at), expected)
        assert_predictions_close(tracker.candidates("a", 0.999, 5, at=at), expected)
        assert_predictions_close(get_batch_row(tracker.predict_batch(["a"], at=at)), expected)


def test_model_and_tracker_agree_on_a_long_history_with_gaps_of_months(record_model):
    rng = np.random.default_rng(0)
    window = rng.integers(30, size=3 * record_model.window).tolist()
    times = (
        START_SECONDS + np.cumsum(rng.choice([1, 500, 9 * HOUR, 2000 * HOUR], len(window)))
    ).tolist()
    at = times[-1] + HOUR
    expected = record_model.predict(
        window[-record_model.window :], times=times[-record_model.window :], at=at
    )
    assert_predictions_close(record_model.predict(window, times=times, at=at), expected)
    assert_predictions_close(
        create_tracker(record_model, window, times).predict("a", at=at), expected
    )


def test_missing_location_is_skipped_with_its_time(record_model):
    window = [*WINDOW[:4], None, *WINDOW[5:]]
    times = [*TIMES[:4], *TIMES[5:]]
    expected = record_model.predict([*WINDOW[:4], *WINDOW[5:]], times=times, at=QUERY_TIME)
    assert_predictions_close(record_model.predict(window, times=TIMES, at=QUERY_TIME), expected)
    assert_predictions_close(
        create_tracker(record_model, window).predict("a", at=QUERY_TIME), expected
    )


def test_query_does_not_modify_the_tracker(record_model):
    tracker = create_tracker(record_model)
    tracker.predict("a", at=QUERY_TIME + 100 * HOUR)
    assert tracker.update("a", 3, QUERY_TIME)
    assert_predictions_close(
        tracker.predict("a"), record_model.predict([*WINDOW, 3], times=[*TIMES, QUERY_TIME])
    )


def to_utc_datetime(seconds):
    return datetime.fromtimestamp(seconds, UTC)


TIME_CONVERTERS = {
    "float": float,
    "milliseconds": lambda seconds: 1000 * seconds,
    "nanoseconds": lambda seconds: 10**9 * seconds,
    "digits": str,
    "numpy integer": np.int64,
    "datetime": to_utc_datetime,
    "naive datetime": lambda seconds: to_utc_datetime(seconds).replace(tzinfo=None),
    "UTC-5": lambda seconds: to_utc_datetime(seconds).astimezone(timezone(timedelta(hours=-5))),
    "ISO 8601": lambda seconds: to_utc_datetime(seconds).strftime("%Y-%m-%dT%H:%M:%SZ"),
    "datetime64": lambda seconds: np.datetime64(seconds, "s"),
    "Timestamp": lambda seconds: pd.Timestamp(seconds, unit="s", tz="Asia/Tokyo"),
}


@pytest.mark.parametrize("time_type", TIME_CONVERTERS)
def test_every_time_type_gives_the_same_predictions(record_model, time_type):
    expected = record_model.predict(WINDOW, times=TIMES, at=QUERY_TIME)
    times, at = list(map(TIME_CONVERTERS[time_type], TIMES)), TIME_CONVERTERS[time_type](QUERY_TIME)
    for column in times, tuple(times), np.array(times), pd.Series(times, range(5, 13)):
        assert record_model.predict(WINDOW, times=column, at=at) == expected
        assert_predictions_close(
            get_batch_row(record_model.predict_batch([WINDOW], times=[column], at=[at])), expected
        )
    assert_predictions_close(
        create_tracker(record_model, times=times).predict("a", at=at), expected
    )


@pytest.mark.parametrize(
    ("times", "at", "message"),
    [
        (TIMES[1:], None, "one time for each location"),
        ([], None, "one time for each location"),
        (START_SECONDS, None, "one time for each step"),
        (TIMES[::-1], None, "out of order at index 1; expected the oldest step first"),
        ([*TIMES[:-1], None], None, "step 7: None is not a time"),
        ([np.nan, *TIMES[1:]], None, "step 0: nan is not a time"),
        (TIMES, START_SECONDS, "`at` is before the latest record"),
        (TIMES, "soon", "'soon' is not a time; give seconds"),
        (TIMES, True, "True is not a time"),
        (TIMES, np.inf, "inf is not a time"),
        (TIMES, timedelta(hours=1), "is not a time"),
        (TIMES, np.timedelta64(1, "h"), "is not a time"),
        (TIMES, np.timedelta64(10**18, "ns"), "is not a time"),
        (np.arange(8).astype("timedelta64[h]"), None, "step 0: .* is not a time"),
    ],
)
def test_invalid_times_are_rejected(record_model, times, at, message):
    for predict in record_model.predict, record_model.candidates:
        with pytest.raises(ValueError, match=message):
            predict(WINDOW, times=times, at=at)


@pytest.mark.parametrize(
    ("times", "at", "message"),
    [
        ([TIMES], None, "times has 1 rows, and there are 2 windows"),
        (TIMES, None, "a row of times for each window"),
        ([TIMES, TIMES[1:]], None, "window 1: .* one time for each location"),
        ([TIMES, TIMES[::-1]], None, "window 1: the times are out of order"),
        ([TIMES, TIMES], [QUERY_TIME] * 3, "at has 3 times; give one, or 2"),
        ([TIMES, TIMES], [QUERY_TIME, START_SECONDS], "window 1: `at` is before the latest record"),
    ],
)
def test_invalid_times_in_a_batch_are_rejected(record_model, times, at, message):
    with pytest.raises(ValueError, match=message):
        record_model.predict_batch([WINDOW, WINDOW], times=times, at=at)


def test_tracker_rejects_a_query_time_before_the_latest_record(record_model):
    tracker = create_tracker(record_model)
    tracker.update("b", 1, START_SECONDS)
    with pytest.raises(ValueError, match="`at` is before the latest record"):
        tracker.predict("a", at=START_SECONDS)
    top_locations = tracker.predict_batch(["a", "b"], 1, at=START_SECONDS).locations
    assert top_locations.tolist() == [[None], [tracker.predict("b", at=START_SECONDS)[0][0]]]


def test_slot_model_predicts_the_slot_that_contains_at(slot_model):
    times = [START_SECONDS + HOUR * i for i in range(len(WINDOW) + 2)]
    next_slot = slot_model.predict(WINDOW, times=times[:-2])
    for at in times[-2], times[-1] - 1:
        assert slot_model.predict(WINDOW, times=times[:-2], at=at) == next_slot
    # Empty slots repeat the last location.
    after_gap = slot_model.predict([*WINDOW, 9, 9], times=times)
    assert slot_model.predict(WINDOW, times=times[:-2], at=times[-1] + HOUR) == after_gap
    with pytest.raises(ValueError, match="`at` needs the steps' times"):
        slot_model.predict(WINDOW, at=QUERY_TIME)


def test_slot_model_has_no_prediction_beyond_max_gap(slot_model):
    tracker, gap = Tracker(slot_model), slot_model.rule.max_gap
    tracker.update_batch(["a", "b"], [1, 1], [START_SECONDS, START_SECONDS + HOUR])
    assert tracker.predict("a", at=START_SECONDS + gap)
    with pytest.raises(ValueError, match="exceeds this slot model's max_gap"):
        tracker.predict("a", at=START_SECONDS + gap + 1)
    with pytest.raises(ValueError, match="exceeds this slot model's max_gap"):
        slot_model.predict([1], times=[START_SECONDS], at=START_SECONDS + gap + 1)
    top_locations = tracker.predict_batch(["a", "b"], 1, at=START_SECONDS + gap + 1).locations
    assert top_locations[0, 0] is None and top_locations[1, 0] is not None


def test_paper_and_format_1_models_use_times_only_to_choose_a_slot(model):
    window = model.locations[:5]
    assert model.info()["uses"] == ["locations"]
    for start in START_SECONDS, START_SECONDS + 13 * HOUR:
        times = [start + HOUR * i for i in range(5)]
        assert model.predict(window, times=times) == model.predict(window)
        assert model.predict(window, times=times, at=times[-1] + HOUR) == model.predict(window)
        after_gap = model.predict(window, times=times, at=times[-1] + 2 * HOUR)
        assert after_gap == model.predict([*window, window[-1]])


def test_paper_model_trained_on_timestamped_records_ignores_times(tmp_path):
    model = train_model(create_records(generate_walks()), tmp_path, preset="paper").model
    assert model.info()["uses"] == ["locations"]
    window = [1, 2, 10, 2, 1]
    assert model.predict(window, times=TIMES[:5], at=QUERY_TIME) == model.predict(window)


@pytest.mark.parametrize(
    ("columns", "uses"),
    [
        ("location", "locations"),
        ("location time", "locations, times, at"),
        ("location lat lon", "locations, positions"),
        ("time lat lon", "locations, times, at, positions, fixes"),
    ],
)
def test_info_lists_the_inputs_that_a_model_uses(columns, uses, tmp_path, command):
    model = train_model(
        create_records(generate_walks())[["user", *columns.split()]], tmp_path, iterations=1
    ).model
    assert model.info()["uses"] == uses.split(", ")
    assert f"Inputs: {uses}\n" in command("info", tmp_path / "model.npz").stdout
    assert model.predict(model.locations[:3], times=TIMES[:3], at=QUERY_TIME)


def test_default_model_accepts_times(tmp_path, monkeypatch):
    model = train_model(create_records(generate_walks()), tmp_path, iterations=1).model
    monkeypatch.setenv("NEXTLOC_MODEL", str(tmp_path / "model.npz"))
    options = {"times": TIMES, "at": QUERY_TIME}
    assert nextloc_min.predict(WINDOW, **options) == model.predict(WINDOW, **options)


@pytest.mark.parametrize("history", [1, 3, 10**6])
def test_history_limits_the_stored_step_count(record_model, history):
    tracker = create_tracker(record_model, history=history)
    assert tracker.window("a") == WINDOW[-history:]
    expected = record_model.predict(WINDOW[-history:], times=TIMES[-history:], at=QUERY_TIME)
    assert_predictions_close(tracker.predict("a", at=QUERY_TIME), expected)


@pytest.mark.parametrize("history", [0, -1, 1.5, True, "3"])
def test_invalid_history_is_rejected(record_model, history):
    with pytest.raises(ValueError, match=r"history is .*; expected an integer"):
        Tracker(record_model, history=history)


def test_paper_model_requires_a_history_of_at_least_its_window(paper):
    with pytest.raises(ValueError, match="expected at least the 5 steps"):
        Tracker(paper, history=4)
