"""Tests each supported instruction set against references and stored outputs. Needs only numpy.

By default the tests call the Python extension on the host CPU. If NEXTLOC_C_TARGET names
an emulated target of c_build.py, they call the C library on each of that target's CPUs.
"""

import json
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from helpers import reference
from helpers.c_build import TARGET
from helpers.directories import FIXTURES
from helpers.kernel_backends import DriverProcess, EmulatedBackend, NativeBackend
from hypothesis import given, settings
from hypothesis import strategies as st

from nextloc_min import _kernel, _modelfile, load

ISAS_BY_CPU = TARGET.isas_by_cpu or {"native": _kernel.get_supported_isas()}
CPU_ISA_PAIRS = [(cpu, isa) for cpu, isas in ISAS_BY_CPU.items() for isa in isas]


@pytest.fixture(params=CPU_ISA_PAIRS, ids="-".join)
def cpu_and_isa(request):
    return request.param


@pytest.fixture
def backend(cpu_and_isa):
    cpu, isa = cpu_and_isa
    if cpu == "native":
        yield NativeBackend(isa)
        return
    with closing(DriverProcess(cpu)) as driver:
        yield EmulatedBackend(isa, driver)


def detect_host_isas():
    """Uses /proc/cpuinfo, which is independent of the detection in dispatch.cpp."""
    cpuinfo = Path("/proc/cpuinfo")
    if not cpuinfo.exists():
        pytest.skip("only Linux lists the CPU's features")
    flags = set(cpuinfo.read_text().split())
    flags_by_isa = {
        "avx512vnni": {"avx512f", "avx512bw", "avx512_vnni"},
        "avxvnni": {"avx2", "fma", "avx_vnni"},
        "avx2": {"avx2", "fma"},
        "neondot": {"asimddp"},
        "neon": {"asimd"},
    }
    if sys.maxsize < 2**32:
        return ["portable"]
    return [isa for isa, required in flags_by_isa.items() if required <= flags] + ["portable"]


def test_expected_isas_are_detected(cpu_and_isa, backend):
    # Under an emulator /proc/cpuinfo describes the host, so c_build.py lists the expected ones.
    cpu, _ = cpu_and_isa
    assert backend.list_isas() == (TARGET.isas_by_cpu.get(cpu) or detect_host_isas())


WEIGHT_RANGES = {"int8": (-127, 127), "int4": (-8, 7)}


def assert_exact_sums(backend, precision, weights, rows):
    """With a scale of 127 and no bias, the output is the sum itself, rounded once to a float."""
    expected = rows.astype(np.int64) @ weights.astype(np.int64).T
    packed = _modelfile.pack_integer_weights(weights, precision).view(np.uint8)
    actual = backend.multiply_integers(precision, packed, rows.astype(np.int8))
    assert np.array_equal(actual[:, : len(weights)], expected.astype("f4"))


@pytest.mark.parametrize("precision", WEIGHT_RANGES)
@settings(max_examples=40)
@given(st.integers(1, 14), st.integers(1, 140), st.integers(1, 600), st.booleans())
def test_integer_sums_are_exact(backend, precision, row_count, output_size, input_size, is_extreme):
    rng = np.random.default_rng([row_count, output_size, input_size])

    def generate_matrix(low, high, count):
        return rng.choice([low, high] if is_extreme else range(low, high + 1), (count, input_size))

    weights = generate_matrix(*WEIGHT_RANGES[precision], output_size)
    assert_exact_sums(backend, precision, weights, generate_matrix(-127, 127, row_count))


@pytest.mark.parametrize("precision", WEIGHT_RANGES)
@pytest.mark.parametrize("depth", [533, _kernel.MAX_UNITS])
def test_integer_sums_do_not_saturate(backend, precision, depth):
    weights, rows = (
        np.repeat([bounds], depth, 0).T for bounds in (WEIGHT_RANGES[precision], (-127, 127))
    )
    assert_exact_sums(backend, precision, np.ascontiguousarray(weights), np.ascontiguousarray(rows))


@pytest.mark.parametrize("precision", WEIGHT_RANGES)
def test_integer_sums_are_exact_across_row_blocks(backend, precision):
    rng = np.random.default_rng(0)
    assert_exact_sums(
        backend, precision, rng.integers(-7, 8, (70, 20)), rng.integers(-127, 128, (251, 20))
    )


@pytest.mark.parametrize("lane_sum", [127, 128, 129, 131])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("lane_columns", [(16, 17, 20, 29), (18, 23, 26, 31), (32, 33, 36, 37)])
def test_int8_sums_are_exact_around_the_lane_bound(backend, lane_sum, sign, lane_columns):
    weights = np.zeros((20, 38), int)
    weights[17, lane_columns] = sign * np.array([lane_sum - 96, 32, 32, 32])
    assert_exact_sums(backend, "int8", weights, np.repeat([[127], [-127]], 38, 1))


SIZE_OPTIONS = st.fixed_dictionaries(
    {
        "preset": st.sampled_from(["paper", "compact"]),
        "locations": st.sampled_from([1, 2, 15, 16, 17, 70, 150]),
        "window": st.sampled_from([1, 2, 5, 9, 33]),
        "embedding": st.sampled_from([1, 10, 16, 17]),
        "hidden": st.sampled_from([1, 3, 16, 47, 65, 133]),
        "layers": st.integers(1, 3),
        "seed": st.integers(0, 1000),
    }
)
# Only for the compact preset. Geometry "grid" is excluded because its ids differ from the codes.
COMPACT_OPTIONS = st.fixed_dictionaries(
    {
        "prior": st.booleans(),
        "times": st.booleans(),
        "geometry": st.sampled_from(["none", "degrees"]),
        "catalog_only_count": st.sampled_from([0, 1, 9]),
        "ages": st.sampled_from([0, 3, 60]),
    },
    optional={"embedding": st.just(0)},
)
MODEL_OPTIONS = st.builds(
    lambda sizes, compact: sizes | compact if sizes["preset"] == "compact" else sizes,
    SIZE_OPTIONS,
    COMPACT_OPTIONS,
)
PRECISIONS = ["float32", "int8", "bounded int8", "int4"]


def create_model_with_precision(precision, options):
    """Returns a model and its options. int4 forces the paper preset and keeps only the sizes."""
    if precision == "bounded int8":  # as an export is, which selects another path on AVX2
        model_data = reference.create_model_data(precision="int8", **options)
        for name, array in model_data.arrays.items():
            if array.dtype == np.int8:
                array //= 8
            elif name.endswith("scale"):
                array *= 8
        return model_data, options
    if precision == "int4":
        size_names = ("locations", "window", "hidden", "layers", "seed")
        options = {"preset": "paper"} | {name: options[name] for name in size_names}
    return reference.create_model_data(precision=precision, **options), options


def generate_windows(options, count):
    """Locations repeat. For the compact preset, lengths vary and ids may be unknown."""
    rng = np.random.default_rng(options["seed"])
    is_compact = options["preset"] == "compact"
    locations = [*range(min(options["locations"], 4)), *[500, 501, 502] * is_compact]
    windows = []
    for _ in range(count):
        length = rng.integers(1, options["window"] + 3) if is_compact else options["window"]
        run_lengths = rng.geometric(0.6, length).astype(np.intp)
        windows.append(rng.choice(locations, length).repeat(run_lengths)[:length].tolist())
    return windows


# With integer weights, a state near a quantization boundary may round in either direction.
@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [("float32", 1e-5), ("int8", 2e-2), ("bounded int8", 2e-2), ("int4", 2e-2)],
)
@settings(max_examples=25)
@given(MODEL_OPTIONS)
def test_probabilities_match_the_reference(backend, precision, tolerance, options):
    model_data, options = create_model_with_precision(precision, options)
    model, windows = backend.create_model(model_data), generate_windows(options, 4)
    for window, dense in zip(windows, model.predict_proba(windows), strict=True):
        expected = reference.compute_probabilities(model_data, window)
        novel_probability = expected.pop(None, None)
        assert dict(model.predict(window, 1000)) == pytest.approx(expected, abs=tolerance)
        assert dense == pytest.approx([expected[i] for i in model.locations], abs=tolerance)
        assert model.expected_load([window]).get(None) == pytest.approx(
            novel_probability, abs=tolerance
        )


@settings(max_examples=25)
@given(MODEL_OPTIONS, st.sampled_from(PRECISIONS), st.sampled_from([1, 3, 5, 17, 64, 65, 200]))
def test_top_k_is_a_prefix_of_the_full_ranking_batched_or_not(backend, options, precision, k):
    model_data, options = create_model_with_precision(precision, options)
    model = backend.create_model(model_data)
    windows = generate_windows(options, 15)
    batch = model.predict_batch(windows, k)
    for window, locations, probabilities in zip(windows, *batch, strict=True):
        ranking = model.predict(window, 1000)
        values = [probability for _, probability in ranking]
        assert values == sorted(values, reverse=True)
        assert model.predict(window, k) == ranking[:k]
        padding = [(ranking[0][0], 0)] * (k - len(ranking))
        batch_row = list(zip(locations.tolist(), probabilities.tolist(), strict=True))
        assert batch_row == ranking[:k] + padding


@settings(max_examples=25)
@given(MODEL_OPTIONS)
def test_target_rank_matches_its_index_in_the_ranking(backend, options):
    model = backend.create_model(reference.create_model_data(**options))
    window = generate_windows(options, 1)[0][-model.window :]
    ranking = model.predict(window, 1000)
    targets = np.array([location for location, _ in ranking] + [999], np.int32)
    ranks, probabilities, top_codes = backend.score_targets(model, window, targets)
    assert ranks.tolist() == [*range(1, len(ranking) + 1), 0]
    assert probabilities[:-1].tolist() == [probability for _, probability in ranking]
    assert set(top_codes.tolist()) == {ranking[0][0]}


@pytest.mark.parametrize("k", [3, 20, 100])
def test_ties_are_broken_by_the_lower_code(backend, k):
    model_data = reference.create_model_data("paper", locations=150)
    model_data.arrays["head.weight"][:] = 0
    model_data.arrays["head.bias"][:] = 0
    ranking = backend.create_model(model_data).predict([0] * 6, k)
    assert [location for location, _ in ranking] == list(range(k))


@pytest.mark.parametrize("preset", ["paper", "compact"])
def test_maximum_weights_produce_valid_probabilities(backend, preset):
    model_data = reference.create_model_data(preset)
    for name, array in model_data.arrays.items():
        if array.dtype.kind == "f":
            model_data.arrays[name] = np.sign(array) * (6e4 if name == "embedding" else 1e6)
    model = backend.create_model(model_data)
    probabilities = model.predict_batch([[0, 1, 2, 3, 1, 1]], 50).probabilities
    assert (probabilities >= 0).all() and 0 < probabilities.sum() <= 1 + 1e-5


@pytest.mark.parametrize("preset", ["paper", "compact"])
def test_results_are_independent_of_thread_count(backend, preset):
    model_data = reference.create_model_data(preset, "int8", locations=300, hidden=150)
    windows = np.random.default_rng(0).integers(300, size=(500, 6))
    serial = backend.create_model(model_data)
    parallel = backend.create_model(model_data, threads=3)
    assert np.array_equal(serial.predict_batch(windows), parallel.predict_batch(windows))
    assert np.array_equal(serial.predict_proba(windows), parallel.predict_proba(windows))
    assert serial.expected_load(windows) == parallel.expected_load(windows)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_prefix_sharing_matches_unbatched_results(backend, precision):
    sizes = {"locations": 20, "window": 5, "hidden": 70, "layers": 2, "seed": 0}
    options = {"preset": "paper", **sizes}
    model = backend.create_model(create_model_with_precision(precision, options)[0])
    windows = np.random.default_rng(0).integers(3, size=(400, 5))  # at most 3**5 = 243 are distinct
    unbatched = [model.predict_proba([window])[0] for window in windows]
    assert np.array_equal(model.predict_proba(windows), unbatched)


def test_windows_with_different_times_are_not_deduplicated(backend):
    model = backend.create_model(reference.create_model_data(**reference.ALL_FEATURE_GROUPS))
    rng = np.random.default_rng(0)
    windows = rng.integers(2, size=(300, 3))
    times = 1_700_000_000 + np.array([0, 9000, 20_000]) + 3600 * rng.integers(2, size=(300, 3))
    query_times = 1_700_030_000 + 40_000 * rng.integers(2, size=300)
    batch = model.predict_batch(windows, 3, times, query_times)
    for row, window in enumerate(windows):
        unbatched = model.predict(window, 3, times=times[row], at=query_times[row])
        assert batch.probabilities[row].tolist() == [probability for _, probability in unbatched]


def test_int4_is_rejected_for_the_compact_preset():
    with pytest.raises(ValueError, match="precision int4 is invalid for preset compact"):
        reference.create_model_data("compact", "int4")


def test_layer_wider_than_the_gemm_depth_block_matches_the_reference(backend):
    model_data = reference.create_model_data("paper", hidden=1030, window=2, layers=1)
    expected = list(reference.compute_probabilities(model_data, [3, 1]).values())
    actual = backend.create_model(model_data).predict_proba([[3, 1]])[0]
    assert actual == pytest.approx(expected, abs=1e-5)


def test_maximum_window_of_unknown_locations_is_fully_ranked(backend):
    model_data = reference.create_model_data(window=_kernel.MAX_WINDOW, locations=0)
    window = [f"location {i}" for i in range(_kernel.MAX_WINDOW)]
    ranking = backend.create_model(model_data).predict(window, 2000)
    assert {location for location, _ in ranking} == set(window)


@settings(max_examples=10)
@given(MODEL_OPTIONS, st.sampled_from(PRECISIONS))
def test_weight_packing_round_trips(backend, options, precision):
    model_data, _ = create_model_with_precision(precision, options)
    unpacked = backend.read_model_data(backend.create_model(model_data))
    assert unpacked.locations == model_data.locations
    assert unpacked.arrays.keys() == model_data.arrays.keys()
    for name, array in model_data.arrays.items():
        assert np.array_equal(unpacked.arrays[name], array), name


@pytest.mark.parametrize("name", ["compact-1", "compact-2", "paper-1", "paper-2", "paper-int4-2"])
def test_stored_models_reproduce_recorded_outputs(backend, name):
    path = FIXTURES / f"{name}.npz"
    model = backend.load_model(path)
    # Float rounding differs between CPUs, and that can change a quantized state by 1.
    tolerance = 1e-5 if model.precision == "float32" else 2e-3
    for window, expected in json.loads((FIXTURES / "answers.json").read_text())[path.name]:
        assert dict(model.predict(window, 3)) == pytest.approx(dict(expected), abs=tolerance)


@pytest.mark.parametrize("name", ["fixes-2"])
def test_stored_models_reproduce_recorded_outputs_with_times_and_fixes(backend, name):
    path = FIXTURES / "timed" / f"{name}.npz"
    assert load(path).info()["uses"] == ["locations", "times", "at", "positions", "fixes"]
    tracker = backend.create_tracker(backend.load_model(path))
    for cell, time, fix, *outputs in json.loads(path.with_suffix(".json").read_text()):
        tracker.update("a", cell, time, fix)
        for query_time, (location, expected) in zip((None, time + 20), outputs, strict=True):
            probabilities = dict(tracker.predict("a", at=query_time))
            assert probabilities[location] == pytest.approx(expected, abs=1e-4)
