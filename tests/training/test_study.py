"""simulate, sweep, tune and reproduce."""

import csv
import importlib
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from nextloc_min.data.reader import read
from nextloc_min.data.simulated_city import simulate_city
from nextloc_min.studies import reproduce, runs, sweep, tune
from nextloc_min.studies.tune import select_trial

FAST_OPTIONS = {"iterations": 12, "batch_size": 64, "progress": False, "device": "cpu"}


def test_simulated_city_is_seeded_and_has_a_daily_cycle(city, tmp_path):
    for seed, is_equal in ((0, True), (1, False)):
        files = simulate_city(tmp_path, 40, 600, seed)
        assert all(
            (file.read_bytes() == (city / file.name).read_bytes()) == is_equal for file in files
        )
    paths = read(city)[0]
    assert (len(files), len(paths), len(paths.dataset.ids)) == (7, 600, 40)
    days = paths.dataset.steps.reshape(-1, 24)
    home_fraction = (days == days[:, :1]).mean(axis=0)
    assert home_fraction[10] < 0.6 and min(home_fraction[1], home_fraction[23]) > 0.9


def test_simulate_never_overwrites_real_files(tmp_path):
    (tmp_path / "Day-3-mobility.txt").write_text("real")
    with pytest.raises(FileExistsError, match="may be real"):
        simulate_city(tmp_path, 40, 600)


def test_sweep_scores_common_targets_and_resumes(city, tmp_path, monkeypatch):
    options = {
        "preset": "paper",
        "window": [1, 3, 6],
        "cell": ["rnn", "lstm"],
        "embedding": [0],
        "hidden": [0.5],
        **FAST_OPTIONS,
    }
    fit_network, calls = runs.fit_network, []

    def fit_or_interrupt(*arguments):
        calls.append(arguments)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return fit_network(*arguments)

    monkeypatch.setattr(runs, "fit_network", fit_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        sweep(city, tmp_path, **options)
    result = sweep(city, tmp_path, **options)
    assert len(calls) == 6  # five complete runs and the interrupted one
    with open(tmp_path / "results.csv") as file:
        rows = list(csv.DictReader(file))
    assert [(row["window"], row["cell"]) for row in rows] == [
        ("1", "rnn"),
        ("3", "rnn"),
        ("6", "rnn"),
        ("5", "rnn"),
        ("5", "lstm"),
    ]
    assert {(row["targets"], row["hidden"], row["embedding"]) for row in rows} == {
        (str(48 * 18), "20", "0")
    }
    accuracies = [float(row["accuracy"]) for row in rows[:3]]
    assert result.spearman == {"window": stats.spearmanr([1, 3, 6], accuracies).statistic}
    assert all(
        (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        for name in ("window", "cell")
    )


def test_own_targets_depend_on_the_window(city, tmp_path):
    options = {"preset": "paper", "optimizer": "sgd", "own_targets": True, **FAST_OPTIONS}
    rows = sweep(city, tmp_path, window=[2, 4], **options).rows
    assert [row["targets"] for row in rows] == [48 * 22, 48 * 20]


def test_share_does_not_change_the_validation_targets(city, tmp_path):
    small, full = sweep(city, tmp_path, share=[0.1, 1], **FAST_OPTIONS).rows
    assert small["targets"] == full["targets"] and small["parameters"] < full["parameters"]


def test_tune_selects_the_smallest_trial_within_tolerance_and_limit():
    pairs = [(9000, 0.6), (5000, 0.5995), (3000, 0.59), (1000, 0.5)]
    trials = [SimpleNamespace(size_bytes=size, accuracy=accuracy) for size, accuracy in pairs]
    limits = [(np.inf, 0), (np.inf, 0.1), (np.inf, 1.5), (4000, 0.1)]
    assert [select_trial(trials, *limit)[0] for limit in limits] == [0, 1, 2, 2]


def test_tune_respects_max_size(city, tmp_path):
    output = tmp_path / "m.npz"
    result = tune(city, output, minutes=0.1, max_size=24, window=5, **FAST_OPTIONS)
    assert output.stat().st_size <= 24_000 and result.model.window == 5
    assert (tmp_path / "m.npz.png").exists()
    with pytest.raises(ValueError, match="raise --max-size"):
        tune(city, output, max_size=1, **FAST_OPTIONS)


def test_reproduce_omits_published_accuracy_for_simulated_data(city, tmp_path, monkeypatch):
    text = reproduce(city, tmp_path, **FAST_OPTIONS)
    assert text.startswith("Simulated data") and "82.54" not in text
    assert f"the same {120 * 19:,} targets" in text and "Markov 2" in text and "not trained" in text
    module = importlib.import_module("nextloc_min.studies.reproduce")  # the function shadows it
    monkeypatch.setattr(module, "is_simulated", lambda _: False)
    assert "82.54" in reproduce(city, tmp_path, **FAST_OPTIONS)
    with pytest.raises(ValueError, match="needs the Changchun layout"):
        reproduce(np.arange(300).reshape(30, 10) % 7, tmp_path)
