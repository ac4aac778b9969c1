"""Presets, splits, transition tables, early stopping, resuming and distributed training."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest
import torch
from helpers import reference
from helpers.training_runs import (
    FAST_OPTIONS,
    create_cpu_job,
    generate_ring_walks,
    interrupt_before_export,
)

import nextloc_min
from nextloc_min import DataError, _modelfile
from nextloc_min._train_options import TrainOptions
from nextloc_min.data.reader import read
from nextloc_min.data.split import split_paths
from nextloc_min.data.windows import Windows
from nextloc_min.evaluation import evaluate
from nextloc_min.training import pipeline, train
from nextloc_min.training.config import create_plan
from nextloc_min.training.networks import count_parameters
from nextloc_min.training.trainer import evaluate_network, fit_network
from nextloc_min.training.transitions import FOLD_COUNT


def test_presets_match_the_paper():
    paths = read(generate_ring_walks(200))[0]
    plan = create_plan(TrainOptions("paper"), paths, 2134)
    config, schedule = plan.config, plan.schedule
    assert (config.window, config.embedding_size) == (5, 10)
    assert (config.hidden_size, config.layer_count) == (533, 2)
    assert (schedule.iterations, schedule.batch_size) == (200_000, 2500)
    assert schedule.learning_rate == 2.4e-4
    variants = (
        replace(config, layer_count=3),
        replace(config, cell="lstm"),
        create_plan(TrainOptions("crivellari"), paths, 2134).config,
    )
    counts = [count_parameters(variant) for variant in (config, *variants)]
    assert counts == [2_021_691, 2_021_691 + 569_244, 4_600_878, 202_423_534]


def test_default_window_depends_on_path_length(city):
    data_sets = [*(generate_ring_walks(step_count=count) for count in (40, 99, 250)), city]
    plans = [create_plan(TrainOptions(), read(data)[0], 9) for data in data_sets]
    assert [plan.config.window for plan in plans] == [39, 98, 192, 5]


def test_seed_determines_the_model_file(tmp_path):
    files = []
    for seed in (0, 0, 1):
        train(generate_ring_walks(), tmp_path / "m.npz", seed=seed, **FAST_OPTIONS)
        files.append((tmp_path / "m.npz").read_bytes())
    assert files[0] == files[1] != files[2]
    assert os.listdir(tmp_path) == ["m.npz"]


@pytest.mark.parametrize("preset", ["compact", "paper"])
@pytest.mark.parametrize("split_method", ["person", "time"])
def test_model_file_is_independent_of_test_data(tmp_path, split_method, preset):
    data = generate_ring_walks() + 3
    test = split_paths(read(data)[0], split_method, 0.2, 0).test
    changed = data.copy().ravel()
    for first, end in zip(test.first_target, test.end, strict=True):
        # Different transitions, and new locations.
        changed[first:end] = np.random.default_rng(first).integers(0, 50, end - first)
    reports = [
        train(paths, tmp_path / name, split=split_method, preset=preset, **FAST_OPTIONS).report
        for name, paths in (("a", data), ("b", changed.reshape(data.shape)))
    ]
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert reports[0].get_accuracies() != reports[1].get_accuracies()


@pytest.mark.parametrize("split_method", ["person", "time"])
def test_split_partitions_the_targets(split_method):
    paths = read([list(row[: 2 + i]) for i, row in enumerate(generate_ring_walks())])[0]
    split = split_paths(paths, split_method, 0.2, 0)
    complete, *batches = (
        next(Windows(subset, 3).iter_batches())
        for subset in (paths, split.train, split.valid, split.test)
    )
    target_indices = np.concatenate([batch.target_indices for batch in batches])
    assert sorted(target_indices) == list(complete.target_indices)
    if split_method == "person":
        assert [len(set(batch.people)) for batch in batches] == [43, 5, 12]
    else:
        first, second, third = (batch.target_indices[batch.people == 59] for batch in batches)
        assert first.max() < second.min() <= second.max() < third.min()


def get_table_entries(tables):
    keys = np.repeat(tables["keys"], tables["sizes"])
    return set(zip(keys.tolist(), tables["places"].tolist(), strict=True))


def compute_expected_entries(window, target):
    """Return the (key, location) entries that one step increments. Codes over 11 are unknown."""
    visits = [(location, len(list(run))) for location, run in groupby(window[window >= 0].tolist())]
    earlier, previous, current = ([99, 99] + [location for location, _ in visits])[-3:]
    rows = [(1, current), (3 + min(visits[-1][1], 4), previous, current)]
    neighbors = [location for location in (current, previous) if target not in (current, location)]
    if target != current:
        rows += [(2, previous, current), (3, earlier, previous, current)]
    entries = [(*row, target) for row in rows]
    entries += [
        entry for location in neighbors for entry in ((0, location, target), (0, target, location))
    ]
    return [
        (reference.encode_transition_key(*entry[:-1]), entry[-1])
        for entry in entries
        if max(entry[1:]) < 12
    ]


@pytest.mark.parametrize(
    ("split_method", "min_people"), [("person", None), ("time", None), ("time", 1)]
)
def test_tables_respect_min_people_and_exclude_their_fold(split_method, min_people):
    """Only --min-people 1 stores one person's transitions, and then folds follow the split."""
    rng = np.random.default_rng(0)
    locations = (rng.geometric(0.35, 9000) - 1) % 12  # so that every row kind has rare entries
    data = locations.repeat(rng.geometric(0.5, 9000))[:2700].reshape(30, 90)
    data[:, ::20] = 1000 + np.arange(30)[:, None]  # one private location per person
    data[:2, 1:13] = [range(12), range(11, -1, -1)]
    job = create_cpu_job(
        data,
        split=split_method,
        min_people=min_people,
        max_locations=min_people and 12,
    )
    assert job.data.locations == list(range(12))
    batch = next(job.train_windows.iter_batches())
    folds = (batch.target_indices // 64 if min_people else batch.people) % FOLD_COUNT
    for fold in (0, 5, FOLD_COUNT):
        people = defaultdict(set)
        for i in np.flatnonzero(folds != fold):
            for entry in compute_expected_entries(batch.windows[i], int(batch.targets[i])):
                people[entry].add(batch.people[i])
        shared = {entry for entry, visitors in people.items() if len(visitors) > 1}
        assert get_table_entries(job.fold_tables[fold]) == (people.keys() if min_people else shared)
        for entries in (shared, people.keys() - shared):
            assert {key >> 60 for key, _ in entries} == set(range(8))


def test_single_person_data_stores_no_location_by_default(tmp_path):
    trace = [["home", "bus", "work", "shop", "work", "gym", "bus"] * 150]
    options = FAST_OPTIONS | {"iterations": 200}
    private = train(trace, tmp_path / "m.npz", **options)
    assert private.model.locations == [] and private.model.info()["table_entries"] == 0
    assert private.report.get_accuracies()["model"] > 0.99 and "by time" in private.report.title
    personal = train(trace, tmp_path / "m.npz", min_people=1, **options).model
    assert personal.predict(["shop"])[0][0] == "work"


def test_default_model_approaches_the_entropy(tmp_path):
    report = train(
        generate_ring_walks(300), tmp_path / "m.npz", **FAST_OPTIONS | {"iterations": 250}
    ).report
    assert report.get_accuracies()["model"] == pytest.approx(0.7, abs=0.03)
    entropy = 0.611
    assert report.figures["model"]["log_loss"].value == pytest.approx(entropy, abs=0.04)


def test_report_starts_with_a_warning_if_a_baseline_wins(tmp_path):
    report = train(generate_ring_walks(), tmp_path / "m.npz", preset="paper", **FAST_OPTIONS).report
    assert str(report).startswith("A baseline beats this model on validation: Markov")


def test_early_stopping_restores_the_best_weights():
    noise = np.random.default_rng(0).integers(30, size=(40, 30))
    options = {
        "preset": "paper",
        "hidden": 40,
        "learning_rate": 0.02,
        "batch_size": 64,
        "iterations": 2000,
    }
    job = create_cpu_job(noise, **options)
    network, progress = fit_network(job)
    assert progress.best_iteration < progress.iteration < 2000
    assert "plateau" in progress.early_stop_reason
    accuracy = evaluate_network(network, job.collator, job.valid_windows).accuracy
    assert accuracy == progress.best_accuracy
    assert fit_network(create_cpu_job(noise, full_schedule=True, **options))[1].iteration == 2000


def test_paper_preset_trains_only_on_vocabulary_locations():
    job = create_cpu_job(generate_ring_walks(), preset="paper", max_locations=20)
    all_windows = Windows(job.data.split.train, 5, 5)
    batch = next(all_windows.iter_batches())
    expected = batch.target_indices[batch.is_fully_known(20) & (batch.targets < 20)]
    assert 0 < len(expected) < len(all_windows)
    assert np.array_equal(next(job.train_windows.iter_batches()).target_indices, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cell": "lstm"}, "cannot be exported"),
        ({"preset": "crivellari"}, "cannot be exported"),
        ({"window": 5000}, "--window is 5000"),
        ({"iterations": 0}, "--iterations is 0"),
        ({"windw": 3}, "unknown option 'windw'"),
        ({"device": "cuda:99"}, "--device"),
        ({"preset": "paper", "window": 50}, "no path of over 50 steps"),
        (
            {"preset": "paper", "hidden": 65_000, "layers": 16},
            "needs about .* GB.*--preset compact",
        ),
    ],
)
def test_invalid_options_are_rejected_before_training(tmp_path, monkeypatch, options, message):
    monkeypatch.setattr(pipeline, "fit_network", lambda *_: pytest.fail("training started"))
    with pytest.raises(ValueError, match=message):
        train(generate_ring_walks(), tmp_path / "m.npz", **options)


def test_insufficient_data_and_invalid_outputs_are_rejected(tmp_path):
    with pytest.raises(DataError, match="longer paths"):
        train([[1]], tmp_path / "m.npz")
    with pytest.raises(OSError, match="cannot write"):
        train(generate_ring_walks(), tmp_path / "absent" / "m.npz")
    (tmp_path / "traces.csv").write_text("user,location\n")
    with pytest.raises(FileExistsError, match="not a model"):
        train(generate_ring_walks(), tmp_path / "traces.csv")


def test_only_a_checkpoint_of_the_same_run_is_resumed(tmp_path, monkeypatch, caplog):
    output = tmp_path / "m.npz"
    interrupt_before_export(monkeypatch, generate_ring_walks(), output, **FAST_OPTIONS)
    (checkpoint,) = tmp_path.iterdir()
    train(generate_ring_walks(seed=1), output, **FAST_OPTIONS)
    train(generate_ring_walks(), output, learning_rate=0.001, **FAST_OPTIONS)
    assert "resuming" not in caplog.text and checkpoint.exists()

    class ExecutingPickle:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    torch.save(ExecutingPickle(), checkpoint)
    train(generate_ring_walks(), output, **FAST_OPTIONS)
    assert "not a checkpoint of this run" in caplog.text and not (tmp_path / "executed").exists()


@pytest.mark.parametrize(
    ("stop_signal", "options"),
    [
        (signal.SIGKILL, "--iterations 500"),
        (signal.SIGINT, "--iterations 2000 --preset paper --dropout 0.1"),
    ],
)
def test_resumed_run_equals_an_uninterrupted_run(city, tmp_path, cli, stop_signal, options):
    flags = f"--batch-size=64 --device=cpu --full-schedule {options}".split()
    arguments = ["train", city, *flags, "-o"]
    assert cli(*arguments, tmp_path / "uninterrupted.npz").returncode == 0
    command = [sys.executable, "-m", "nextloc_min", *map(str, arguments), tmp_path / "m.npz"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        save_times = set()
        # The first save is after one iteration.
        while len(save_times) < 2 and process.poll() is None:
            save_times |= {path.stat().st_mtime_ns for path in tmp_path.glob("*.checkpoint")}
            time.sleep(0.002)
        process.send_signal(stop_signal)
    assert "resuming from iteration" in cli(*arguments, tmp_path / "m.npz").stderr
    assert (tmp_path / "m.npz").read_bytes() == (tmp_path / "uninterrupted.npz").read_bytes()


def test_two_processes_match_a_single_process(city, tmp_path):
    options = {
        "preset": "paper",
        "norm": "none",
        "iterations": 20,
        "batch_size": 64,
        "precision": "float32",
        "device": "cpu",
    }
    train(city, tmp_path / "one.npz", progress=False, **options)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    torchrun = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    arguments = ["train", city, *flags, "-o", tmp_path / "two.npz"]
    completed = subprocess.run(
        [sys.executable, *torchrun.split(), "-m", "nextloc_min", *arguments],
        capture_output=True,
        text=True,
        timeout=200,
        env=os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)},
    )
    assert completed.returncode == 0 and completed.stdout.count("Wrote") == 1, completed.stderr
    single = _modelfile.read_model(tmp_path / "one.npz").arrays
    distributed = _modelfile.read_model(tmp_path / "two.npz").arrays
    for name in single:
        assert np.allclose(single[name], distributed[name], atol=1e-5), name


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")
@pytest.mark.parametrize("preset", ["paper", "compact"])
def test_gpu_accuracy_matches_cpu_accuracy(city, tmp_path, preset):
    options = {
        "preset": preset,
        "hidden": 64,
        "iterations": 400,
        "learning_rate": 0.005,
        "batch_size": 256,
    }
    accuracies = []
    for device_options in (
        {"device": "cpu"},
        {"device": "cuda"},
        {"device": "cuda", "plain": True},
    ):
        train(city, tmp_path / "m.npz", progress=False, **options, **device_options)
        accuracies.append(
            evaluate(nextloc_min.load(tmp_path / "m.npz"), city).get_accuracies()["model"]
        )
    assert max(accuracies) - min(accuracies) < 0.02


def test_default_model_beats_every_baseline_on_real_data(real_data, tmp_path):
    directory = real_data / "porto"
    options = {"valid": directory / "valid.csv", "iterations": 400, "progress": False}
    model = train(directory / "train.csv", tmp_path / "m.npz", **options).model
    report = evaluate(model, directory / "test.csv", train=directory / "train.csv", history=5)
    accuracies = report.get_accuracies()
    assert report.targets == 16_785
    assert [accuracies["stay put"], accuracies["Markov 1"]] == pytest.approx(
        [0.514, 0.561], abs=0.002
    )
    # 0.599 is plain back-off; this baseline also breaks ties by the first order.
    assert accuracies["Markov 2"] >= 0.599
    assert accuracies["model"] == max(accuracies.values())
