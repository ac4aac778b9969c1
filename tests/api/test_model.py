"""The public calls of a loaded model. Needs only numpy."""

import copy
import itertools
import math
import os
import pickle
import signal
import sys
import threading
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import reference
from helpers.directories import FIXTURES

import nextloc_min
from nextloc_min import Model


def create_model(ids, preset="compact"):
    return Model(reference.create_model_data(preset, ids=ids, window=3))


def test_only_the_suffix_of_a_long_window_is_read(model, windows):
    window = windows[0].tolist()
    assert model.predict(["never read", *window]) == model.predict(window)


def test_an_integer_and_its_string_are_the_same_location():
    model = create_model(["0012", "12", "857", "东京", "a long id, past fifteen bytes", "-5"])
    assert model.predict([857, 12, -5]) == model.predict(["857", "12", "-5"])
    assert model.predict(["0012"]) != model.predict(["12"])
    assert {location for location, _ in model.predict([857], 99)} == set(model.locations)


@pytest.mark.parametrize(
    ("ids", "kind"),
    [([-(2**63), 2**63 - 1], "i"), ([2**64 - 1, 2**63], "u"), ([-1, 2**64 - 1], "O")],
)
def test_64_bit_ids_stay_exact(ids, kind):
    model = create_model(ids, "paper")
    window = [ids[0], ids[1], ids[0]]
    assert model.predict(window) == model.predict([str(location) for location in window])
    locations = model.predict_batch([window], 2).locations
    assert sorted(locations[0].tolist()) == sorted(ids) and locations.dtype.kind == kind


@pytest.mark.parametrize("unknown_id", [77, "77", "gym", 2**64 - 1, "x" * 100, "café"])
def test_an_unknown_location_is_returned_unchanged(unknown_id):
    model, window = create_model([1, 2]), [1, unknown_id, 2]
    expected = model.predict(window)
    assert {location for location, _ in expected} == {1, 2, unknown_id}
    for batch in ([window], np.array([window], object)):
        assert model.predict_batch(batch, 3).locations[0].tolist() == [p for p, _ in expected]
    assert set(model.expected_load([window, window])) == {1, 2, unknown_id, None}
    assert unknown_id in dict(model.forecast(window, 2)[1])


def test_long_string_ids_that_differ_in_one_character_are_distinct():
    ids = [
        f"{'a' * n}{c}{'a' * (40 - n)}"[:size]
        for n in range(14)
        for c in "bc"
        for size in (15, 16, 33)
    ]
    assert list(map(create_model(ids)._runtime.get_code, ids)) == list(range(len(ids)))


ARRAY_VARIANTS = {
    "strided": lambda a: np.repeat(a, 2, axis=1)[:, ::2],
    "reversed": lambda a: a[::-1, ::-1].copy()[::-1, ::-1],
    "column-major": np.asfortranarray,
    "read-only": lambda a: np.frombuffer(a.tobytes(), a.dtype).reshape(a.shape),
    "unaligned": lambda a: np.frombuffer(b"." + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
    "big-endian": lambda a: a.astype(">i8"),
    "big-endian text": lambda a: a.astype(">U9"),
    "int16": lambda a: a.astype("i2"),
    "uint64": lambda a: a.astype("u8"),
    "float32": lambda a: a.astype("f4"),
    "text": lambda a: a.astype(str),
    "bytes": lambda a: a.astype(bytes),
    "objects": lambda a: a.astype(object),
    "masked": np.ma.array,
    "lists": lambda a: a.tolist(),
    "rows": list,
    "numpy scalars": lambda a: [tuple(row) for row in a],
    "floats": lambda a: a.astype(float).tolist(),
    "deques": lambda a: [deque(row) for row in a.tolist()],
}


@pytest.mark.parametrize("variant", ARRAY_VARIANTS)
def test_every_dtype_and_memory_layout_gives_the_same_predictions(model, windows, variant):
    converted = ARRAY_VARIANTS[variant](windows)
    assert np.array_equal(model.predict_batch(converted), model.predict_batch(windows))
    assert model.predict(converted[3]) == model.predict(windows[3])


@pytest.mark.parametrize("empty_batch", [[], np.zeros((0, 5), int), np.array([])])
def test_an_empty_batch_has_an_empty_result(model, empty_batch):
    assert model.predict_batch(empty_batch, 4).locations.shape == (0, 4)
    assert model.predict_proba(empty_batch).shape == (0, len(model.locations))
    assert sum(model.expected_load(empty_batch).values()) == 0


@pytest.mark.parametrize(
    ("window", "message"),
    [
        ([], "empty"),
        (np.array([]), "empty"),
        ("home", "list or an array"),
        (7, "list or an array"),
        ({1, 2}, "list or an array"),
        (np.zeros((2, 5), int), "1-D"),
        *(
            ([invalid_id] * 5, "not an id")
            for invalid_id in (1.5, True, 2**64, 2.0**53, [1], "\ud800")
        ),
        *(
            ([missing_id] * 5, "last location is missing")
            for missing_id in (None, math.nan, "", -1)
        ),
        (np.full(5, np.nan), "last location is missing"),
        (np.full(5, 1.5), "not an exact id"),
        (np.full(5, 2**24, "f4"), "not an exact id"),
        (np.ones(5, bool), "cannot hold ids"),
        (np.ma.array([10000] * 5, mask=True), "last location is missing"),
    ],
)
def test_an_invalid_window_is_rejected_with_its_index(model, window, message):
    with pytest.raises(ValueError, match=message):
        model.predict(window)
    with pytest.raises(ValueError, match=f"window 1: .*{message}"):
        model.predict_batch([model.locations[:5], window])


@pytest.mark.parametrize("batch", [None, "abc", np.arange(5), np.zeros((1, 2, 5), int), [1, 2]])
def test_an_invalid_batch_is_rejected(model, batch):
    with pytest.raises(ValueError, match="window"):
        model.predict_batch(batch)


@pytest.mark.parametrize("k", [0, -1, 2.5, "5", None, True])
def test_an_invalid_k_is_rejected(model, windows, k):
    for call, data in ((model.predict, windows[0]), (model.predict_batch, windows)):
        with pytest.raises(ValueError, match="k is"):
            call(data, k)


def test_the_paper_preset_rejects_short_windows_and_unknown_locations(paper):
    with pytest.raises(ValueError, match=r"has 2 locations.*needs 5"):
        paper.predict(paper.locations[:2])
    with pytest.raises(ValueError, match="location 'moon' is not in"):
        paper.predict([*paper.locations[:4], "moon"])


@pytest.mark.parametrize("coverage", [0.01, 0.5, 0.9, 0.995, 1])
def test_candidates_are_the_shortest_list_that_covers(model, windows, coverage):
    for window in windows[:30]:
        full = model.predict(window, 10**30)
        sums = itertools.accumulate(p for _, p in full)
        expected_length = 1 + sum(total < coverage for total in sums)
        assert model.candidates(window, coverage) == full[:expected_length]
        assert model.candidates(window, coverage, cap=3) == full[: min(expected_length, 3)]


def test_more_coverage_never_gives_a_shorter_list():
    model = Model(reference.create_model_data(locations=1500))
    lengths = [len(model.candidates([1, "gym", 2], c)) for c in np.linspace(0.01, 1, 100)]
    assert lengths == sorted(lengths) and lengths[-1] == 1501


@pytest.mark.parametrize("coverage", [0, 90, -1, math.nan, "0.9", None])
def test_an_invalid_coverage_is_rejected(compact, coverage):
    with pytest.raises(ValueError, match="coverage is"):
        compact.candidates([1], coverage)


def test_allowed_restricts_without_renormalising(model, windows):
    window = windows[0].tolist()
    if model.preset == "compact":
        window[-2:] = ["gym", "pub"]
    allowed = {"gym", "moon", *model.locations[::3]}
    expected = [pair for pair in model.predict(window, 999) if pair[0] in allowed]
    assert model.predict(window, 4, allowed) == expected[:4]
    assert model.candidates(window, 1, allowed=[*allowed, *allowed]) == expected
    assert model.predict(window, allowed=set()) == []


def test_a_forecast_sums_over_every_route_when_there_are_few():
    model, window = create_model([1, 2, 3, 4], "paper"), [1, 2, 3]
    routes = {tuple(window): 1.0}
    for actual in model.forecast(window, 4, k=4):
        routes = {
            (*r, next_location): w * p
            for r, w in routes.items()
            for next_location, p in model.predict(r, 4)
        }
        expected = Counter()
        for route, weight in routes.items():
            expected[route[-1]] += weight
        assert dict(actual) == pytest.approx(dict(expected), abs=1e-6)


def test_a_forecast_starts_as_predict_and_keeps_its_mass(model, windows):
    steps = model.forecast(windows[0], 30, k=999)
    assert steps[0] == model.predict(windows[0], 999)
    assert 0.9 < sum(p for _, p in steps[-1]) <= 1 + 1e-5


def test_a_forecast_preserves_mass_when_many_locations_are_likely():
    model = Model(reference.create_model_data("paper", locations=300, window=2))
    steps = model.forecast([0, 1], 4, k=300)
    assert [sum(p for _, p in step) for step in steps] == pytest.approx([1] * 4, abs=1e-5)
    first = model.predict_proba([[0, 1]])[0]
    exact = first @ model.predict_proba([[1, location] for location in range(300)])
    assert sum(abs(exact[location] - p) for location, p in steps[1]) < 0.05


def test_a_compact_forecast_is_close_to_the_sum_over_every_route():
    model, window = Model(reference.create_model_data(locations=200)), [1, "gym", 2]
    first = model.expected_load([window])
    exact = Counter()
    for location, probability in first.items():
        for next_location, p in model.predict(
            [*window, "new" if location is None else location], 999
        ):
            exact[next_location] += probability * p
    actual = dict(model.forecast(window, 2, k=999)[1])
    assert actual.keys() == exact.keys() - {"new"}
    assert sum(abs(exact[location] - p) for location, p in actual.items()) < 0.05


def test_a_forecast_does_not_overestimate_sampled_rare_locations():
    model, window = Model(reference.create_model_data(locations=3000, seed=12)), [1, 2]
    first = model.expected_load([window])
    extended_windows = [[*window, "new" if location is None else location] for location in first]
    exact = np.array(list(first.values())) @ model.predict_proba(extended_windows)
    for location, p in model.forecast(window, 2, k=20)[1]:
        assert p < 2 * exact[location]


def test_load_is_the_sum_of_the_probabilities(model, windows):
    load = model.expected_load(windows)
    expected = model.predict_proba(windows).sum(axis=0, dtype=float)
    assert [load[location] for location in model.locations] == pytest.approx(expected, abs=1e-4)
    assert sum(load.values()) == pytest.approx(len(windows), abs=1e-3)


def test_a_batch_of_several_chunks_keeps_its_order():
    model = Model(reference.create_model_data(window=1024))  # at most 2,048 windows per chunk
    windows = [[i % 7, f"new {i % 50}"] for i in range(5000)]
    full, prefix = model.predict_batch(windows), model.predict_batch(windows[:350])
    assert np.array_equal(full.locations, np.resize(prefix.locations, (5000, 5)))
    assert np.array_equal(full.probabilities, np.resize(prefix.probabilities, (5000, 5)))
    prefix_load = model.expected_load(windows[:350])
    assert model.expected_load(windows[:3500]) == pytest.approx(
        {k: 10 * v for k, v in prefix_load.items()}
    )


def test_a_model_pickles_without_its_file(model, windows):
    for clone in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert np.array_equal(clone.predict_batch(windows), model.predict_batch(windows))
        assert clone.info() == model.info()


def create_large_model(threads):
    data = reference.create_model_data("paper", "int8", locations=500, hidden=300)
    return Model(data, threads), np.random.default_rng(0).integers(500, size=(100, 6))


def test_threads_can_share_a_model():
    model, windows = create_large_model(2)

    def run_predictions(i):
        return model.predict(windows[i]), model.predict_batch(windows[i:]).probabilities.tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run_predictions, range(12))) == [run_predictions(i) for i in range(12)]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_predicts_after_threaded_use():
    model, windows = create_large_model(2)
    expected = model.predict_batch(windows)
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(not np.array_equal(model.predict_batch(windows), expected))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_sigint_interrupts_a_long_batch():
    model, windows = create_large_model(1)
    # Uninterrupted, this takes an hour, so SIGALRM would kill the child.
    huge_batch = np.broadcast_to(windows[0], (10**9 if sys.maxsize > 2**32 else 10**7, 6))
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            model.expected_load(huge_batch)
        except KeyboardInterrupt:
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("options", [{"threads": 0}, {"threads": 1.5}, {"isa": "z80"}])
def test_invalid_load_options_are_rejected(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        nextloc_min.load(FIXTURES / "paper-1.npz", **options)


def test_the_built_in_model_ranks_the_locations_in_the_window(monkeypatch):
    monkeypatch.delenv("NEXTLOC_MODEL", raising=False)
    ranked = nextloc_min.predict(["home", "home", "work", "gym", "work"])
    assert {location for location, _ in ranked} == {"home", "work", "gym"}
    assert 0.2 < sum(p for _, p in ranked) < 1
    model = nextloc_min.default_model()
    assert model.locations == [] and model.info()["table_entries"] == 0
    assert os.path.getsize(nextloc_min._default.BUILTIN_MODEL_PATH) < 100_000
    assert model.predict_batch(np.array([[4, 4, 4]]), 2).locations.tolist() == [[4, 4]]
    with pytest.raises(ValueError, match="vocabulary is empty"):
        model.predict_proba([["home"]])


def test_the_environment_variable_selects_the_default_model(monkeypatch, paper, tmp_path):
    monkeypatch.setenv("NEXTLOC_MODEL", str(FIXTURES / "paper-1.npz"))
    assert nextloc_min.predict(paper.locations[:5]) == paper.predict(paper.locations[:5])
    (tmp_path / "junk").write_text("junk")
    for invalid_path in ("", tmp_path, tmp_path / "absent", tmp_path / "junk"):
        monkeypatch.setenv("NEXTLOC_MODEL", str(invalid_path))
        with pytest.raises((OSError, ValueError), match="NEXTLOC_MODEL"):
            nextloc_min.predict(["home"])
