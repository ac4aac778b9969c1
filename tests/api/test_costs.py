"""A call's memory use depends only on what it reads and returns. Needs only numpy."""

import pickle
import tracemalloc
from collections import deque

import numpy as np
import pytest
from helpers import reference

from nextloc_min import Model, Tracker

WINDOW_SIZE, LARGE_COUNT = 6, 20_000
MAX_PEAK_BYTES = 30_000  # far less than a copy of LARGE_COUNT steps, or LARGE_COUNT objects
START_SECONDS = 1_700_000_000


@pytest.fixture(scope="module")
def timed_model():
    return Model(reference.create_model_data(window=WINDOW_SIZE, times=True))


@pytest.fixture(scope="module")
def large_model():
    return Model(reference.create_model_data(locations=LARGE_COUNT, prior=True))


def measure_peak_bytes(call):
    """Return the call's result, and the peak of Python's and numpy's allocations during it."""
    call()
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


WINDOW_CONVERTERS = {
    "int32": lambda a: a.astype("i4"),
    "uint8": lambda a: a.astype("u1"),
    "bytes": lambda a: a.astype(bytes),
    "big-endian": lambda a: a.astype(">i8"),
    "floats": lambda a: a.astype(float),
    "masked": np.ma.array,
    "deque": lambda a: deque(a.tolist()),
}


@pytest.mark.parametrize("form", WINDOW_CONVERTERS)
def test_only_the_suffix_of_a_long_window_is_converted(timed_model, form):
    steps = np.arange(LARGE_COUNT) % 7
    window = WINDOW_CONVERTERS[form](steps)
    batch = [window] if form == "deque" else window[None]
    calls = [
        lambda window, _: timed_model.predict(window),
        lambda window, _: timed_model.forecast(window, 2),
        lambda _, batch: timed_model.predict_batch(batch).probabilities.tolist(),
        lambda _, batch: timed_model.expected_load(batch),
    ]
    for call in calls:
        actual, peak = measure_peak_bytes(lambda: call(window, batch))  # noqa: B023
        assert actual == call(steps[-WINDOW_SIZE:], [steps[-WINDOW_SIZE:]])
        assert peak < MAX_PEAK_BYTES


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, lambda a: deque(a.tolist())])
def test_only_the_suffix_of_long_times_is_converted(timed_model, convert):
    steps, seconds = np.arange(LARGE_COUNT) % 7, START_SECONDS + 600 * np.arange(LARGE_COUNT)
    window, times = convert(steps), convert(seconds)
    expected = timed_model.predict(steps[-WINDOW_SIZE:], times=seconds[-WINDOW_SIZE:])
    actual, peak = measure_peak_bytes(lambda: timed_model.predict(window, times=times))
    assert actual == expected and peak < MAX_PEAK_BYTES
    for windows, rows in (([[1], window], [[START_SECONDS], times]), (steps[None], seconds[None])):
        actual, peak = measure_peak_bytes(lambda: timed_model.predict_batch(windows, times=rows))  # noqa: B023
        assert actual.probabilities[-1].tolist() == [p for _, p in expected]
        assert peak < MAX_PEAK_BYTES


def test_a_long_series_is_read_by_position(timed_model):
    pandas = pytest.importorskip("pandas")
    steps, seconds = np.arange(LARGE_COUNT) % 7, START_SECONDS + 600 * np.arange(LARGE_COUNT)
    window, times = (
        pandas.Series(a, np.arange(LARGE_COUNT)[::-1], "Int32") for a in (steps, seconds)
    )
    actual, peak = measure_peak_bytes(lambda: timed_model.predict(window, times=times))
    assert actual == timed_model.predict(steps, times=seconds) and peak < MAX_PEAK_BYTES


@pytest.mark.parametrize("convert", [list, deque, lambda steps: np.array(steps, float)])
@pytest.mark.parametrize("count", [WINDOW_SIZE, 49, 51])
def test_a_long_window_still_needs_a_time_for_each_step(timed_model, convert, count):
    window, times = convert([1] * 50), START_SECONDS + np.arange(count)
    with pytest.raises(ValueError, match="one time for each"):
        timed_model.predict(window, times=times)
    with pytest.raises(ValueError, match="one time for each"):
        timed_model.predict_batch([window], times=[times])


def test_an_invalid_time_is_reported_with_its_untruncated_index(timed_model):
    with pytest.raises(ValueError, match="step 49: 'soon'"):
        timed_model.predict([1] * 50, times=[START_SECONDS] * 49 + ["soon"])
    with pytest.raises(ValueError, match="window 2: step 49: 'soon'"):
        times = [[START_SECONDS] * 20, [START_SECONDS], [START_SECONDS] * 49 + ["soon"]]
        timed_model.predict_batch([[1] * len(row) for row in times], times=times)
    with pytest.raises(ValueError, match=f"window 1: step {50 - WINDOW_SIZE}: .*nan"):
        times = np.full((2, 50), float(START_SECONDS))
        times[1, -WINDOW_SIZE] = np.nan
        timed_model.predict_batch(np.ones((2, 50), int), times=times)


def test_bytes_are_read_as_utf8(timed_model):
    window = ["café", "3", "x" * 70]
    encoded = np.array([text.encode() for text in window])
    assert timed_model.predict(encoded) == timed_model.predict(window)
    with pytest.raises(ValueError, match=r"(?i)utf-8"):
        timed_model.predict(np.array([b"caf\xe9"]))


def test_expected_load_is_a_plain_dict_of_every_location(large_model):
    window, tracker = [1, "gym", 2], Tracker(large_model)
    tracker.update_batch(["a"] * 3, window)
    for load in (large_model.expected_load([window]), tracker.expected_load()):
        assert type(load) is dict and list(load) == [*large_model.locations, "gym", None]
        expected = large_model.predict_proba([window])[0]
        np.testing.assert_allclose(list(load.values())[:-2], expected, rtol=1e-4)


def test_a_narrow_beam_forecast_is_close_to_a_wide_beam_one(compact):
    window = compact.locations[:4] * 3
    narrow, wide = compact.forecast(window, 12), compact.forecast(window, 12, k=999)
    for narrow_step, wide_step in zip(narrow, map(dict, wide), strict=True):
        best_mass = sum(list(wide_step.values())[:5])
        assert sum(wide_step[location] for location, _ in narrow_step) > 0.9 * best_mass


def test_update_batch_with_prefetching_equals_sequential_updates(timed_model):
    rng, user_count = np.random.default_rng(0), 70_000  # enough for the batch to prefetch
    user_ids, location_ids = rng.integers(user_count, size=5000), rng.integers(30, size=5000)
    batched, sequential = Tracker(timed_model), Tracker(timed_model)
    for tracker in (batched, sequential):
        tracker.update_batch(np.arange(user_count), np.arange(user_count) % 9)
    batched.update_batch(user_ids + 100, location_ids)
    for user, location in zip(user_ids + 100, location_ids, strict=True):
        sequential.update(user, location)
    assert pickle.dumps(batched) == pickle.dumps(sequential)


def test_the_code_of_an_unreferenced_location_is_reused(timed_model):
    tracker = Tracker(timed_model)
    tracker.update_batch(["a", "b"], ["released", "retained"])
    tracker.forget("a")
    tracker.update("c", "new")
    assert list(tracker.expected_load())[-3:] == ["new", "retained", None]  # in code order
