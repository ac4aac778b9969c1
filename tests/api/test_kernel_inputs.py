"""Times, positions and fixes on every kernel path, against the slow reference. Needs only numpy."""

from itertools import product

import numpy as np
import pytest
from helpers import reference
from hypothesis import given, settings
from hypothesis import strategies as st

from nextloc_min import Model, Tracker, _kernel
from nextloc_min.schema.step_rule import StepRule

UNKNOWN_COUNT = 3  # locations outside the vocabulary

MODEL_SIZES = st.fixed_dictionaries(
    {
        "locations": st.sampled_from([0, 2, 19, 70, 200]),
        "catalog_only_count": st.sampled_from([0, 10]),
        "window": st.sampled_from([1, 2, 3, 9, 70]),
        "embedding": st.sampled_from([0, 4]),
        "seed": st.integers(0, 1000),
    }
)
FEATURE_OPTIONS = {
    "times": {"times": True},
    "slots": {"times": True, "rule": StepRule(slot=1800, max_gap=86_400)},
    "degrees": {"geometry": "degrees"},
    "grid": {"geometry": "grid", "times": True},
    "fixes": {"geometry": "degrees", "fixes": True},
    "all": reference.ALL_FEATURE_GROUPS,
}


def sample_window(rng, known_count, length):
    """Return a window with repeats and revisits of visited, unvisited and unknown locations."""
    locations = [
        *range(min(known_count, 3)),
        *range(max(known_count - 2, 0), known_count + UNKNOWN_COUNT),
    ]
    return rng.choice(locations, length).repeat(rng.geometric(0.6, length))[:length].tolist()


def to_position_list(positions):
    return [None if lat == _kernel.NO_POSITION else (lat, lon) for lat, lon in positions.tolist()]


def score_all_codes(model, window, seconds, at, positions, fixes):
    """Return the probability of each code, through the binding that evaluation uses."""
    targets = np.arange(len(model.locations) + UNKNOWN_COUNT, dtype=np.int32)

    def repeat_rows(values, dtype):
        return None if values is None else np.array([values] * len(targets), dtype)

    latest_fixes = None if fixes is None else np.resize(fixes[::-1], (3, 2))
    coded = _kernel.CodedWindows(
        codes=repeat_rows(window, "i4"),
        seconds=repeat_rows(seconds, "i8"),
        query_seconds=repeat_rows(at, "i8"),
        fixes=repeat_rows(latest_fixes, "i4"),
        unknown_positions=positions,
    )
    return model._runtime.score_targets(coded, targets).probabilities


@pytest.mark.parametrize("groups", FEATURE_OPTIONS)
@settings(max_examples=25)
@given(MODEL_SIZES)
def test_probabilities_match_the_reference_with_and_without_each_input(groups, sizes):
    data = reference.create_model_data(**sizes, **FEATURE_OPTIONS[groups])
    models = [Model(data, isa=isa) for isa in _kernel.get_supported_isas()]
    rng, known_count = np.random.default_rng(sizes["seed"]), sizes["locations"]
    timings = ["none", "times", "at"] if "times" in FEATURE_OPTIONS[groups] else ["at"]
    for timing, has_positions, has_fixes in product(timings, [False, True], [False, True]):
        window = sample_window(rng, known_count, rng.integers(1, sizes["window"] + 1))
        *seconds, at = reference.generate_times(rng, len(window) + 1)
        seconds, at = None if timing == "none" else seconds, at if timing == "at" else None
        positions = reference.generate_positions(rng, UNKNOWN_COUNT, data.header["geometry"])
        fixes = reference.generate_positions(rng, len(window))
        expected = reference.compute_probabilities(
            data,
            window,
            seconds,
            at,
            {
                code: p
                for code, p in enumerate(to_position_list(positions), known_count)
                if p and has_positions
            },
            to_position_list(fixes) if has_fixes else None,
        )
        expected_by_code = [
            expected.get(code, expected[None]) for code in range(known_count + UNKNOWN_COUNT)
        ]
        for model in models:
            geography = (positions if has_positions else None, fixes if has_fixes else None)
            actual = score_all_codes(model, window, seconds, at, *geography)
            assert actual == pytest.approx(expected_by_code, abs=1e-5)


@pytest.mark.parametrize("isa", _kernel.get_supported_isas())
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("int8", 2e-2)])
@settings(max_examples=15)
@given(MODEL_SIZES)
def test_model_and_tracker_pass_every_input_to_the_runtime(isa, precision, tolerance, sizes):
    data = reference.create_model_data(precision=precision, **sizes, **reference.ALL_FEATURE_GROUPS)
    model, rng = Model(data, isa=isa), np.random.default_rng(sizes["seed"])
    window = sample_window(rng, sizes["locations"], sizes["window"])
    *seconds, at = (1_700_000_000 + (10 ** rng.uniform(0, 7, len(window) + 1)).cumsum()).astype(int)
    fixes = to_position_list(reference.generate_positions(rng, len(window)))
    tracker, first_fixes = Tracker(model), {}
    for location, time, fix in zip(window, seconds, fixes, strict=True):
        assert tracker.update("ann", location, time, fix and (fix[0] / 1e7, fix[1] / 1e7))
        if fix and location >= sizes["locations"]:
            first_fixes.setdefault(location, fix)

    for query_time in (None, int(at)):
        for predictions, details in (
            (model.predict(window, 1000, times=seconds, at=query_time), ()),
            (tracker.predict("ann", 1000, at=query_time), (first_fixes, fixes)),
        ):
            expected = reference.compute_probabilities(data, window, seconds, query_time, *details)
            del expected[None]
            assert dict(predictions) == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("isa", _kernel.get_supported_isas())
@pytest.mark.parametrize("sign", [-1, 1])
def test_extreme_inputs_and_attention_weights_give_valid_probabilities(isa, sign):
    length = _kernel.MAX_WINDOW
    data = reference.create_model_data(window=length, **reference.ALL_FEATURE_GROUPS)
    for mode in _kernel.ATTENTION_MODES:
        data.arrays[f"attention.{mode}"][:] = sign * _kernel.MAX_ATTENTION_LOGIT
    *seconds, at = [step * (2**21 - 1) for step in range(length + 1)]
    corners = np.array([[9, 18], [-9, -18], [9, -18]], np.int32) * 10**8
    probabilities = score_all_codes(
        Model(data, isa=isa), [20, 21] * (length // 2), seconds, at, *[corners] * 2
    )
    assert (probabilities >= 0).all() and probabilities.sum() == pytest.approx(1, abs=1e-4)
