"""The search for the narrowest student, and what the model file records about it."""

import json
import signal
from dataclasses import replace

import numpy as np
import pytest
from helpers.training_runs import create_cpu_job, generate_ring_walks

from nextloc_min import Model, ModelFileError, _modelfile
from nextloc_min._train_options import TrainOptions
from nextloc_min.studies import reproduce, sweep, tune
from nextloc_min.training import distillation, pipeline, train
from nextloc_min.training.export import Exporter
from nextloc_min.training.step import TrainStep
from nextloc_min.training.trainer import TrainingProgress, fit_network

WALKS = generate_ring_walks(person_count=150)
OPTIONS = {
    "preset": "paper",
    "window": 2,
    "hidden": 48,
    "iterations": 60,
    "batch_size": 256,
    "learning_rate": 0.005,
    "distill": True,
}
TRAIN_OPTIONS = OPTIONS | {"progress": False, "device": "cpu"}


@pytest.fixture(autouse=True)
def short_schedule(monkeypatch):
    monkeypatch.setattr(distillation, "_PREFERRED_ITERATIONS", 400)


@pytest.fixture(scope="module")
def teacher():
    job = create_cpu_job(WALKS, **OPTIONS)
    return job, *fit_network(job)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"preset": "paper"}, True),
        ({"preset": "paper", "distill": False}, False),
        ({"preset": "paper", "hidden": 64}, False),
        ({"preset": "paper", "precision": "int8"}, False),
        ({"preset": "paper", "precision": "int8", "hidden": 64, "distill": True}, True),
        ({}, False),
    ],
)
def test_options_select_distillation(options, expected):
    assert TrainOptions(**options).should_distill is expected


def test_distill_is_rejected_where_it_cannot_apply(tmp_path):
    with pytest.raises(ValueError, match="--distill needs --preset paper"):
        train(WALKS, tmp_path / "model.npz", distill=True)
    for study in (reproduce, sweep, tune):
        with pytest.raises(ValueError, match="--distill applies only to train"):
            study(WALKS, tmp_path / "output", distill=True, hidden=[8, 9] if study is sweep else 8)


def test_report_and_info_show_both_networks(tmp_path, command):
    result = train(WALKS, tmp_path / "model.npz", **TRAIN_OPTIONS)
    info = result.model.info()
    trained, exported = info["distillation"]["trained"], info["distillation"]["exported"]
    assert (trained["hidden"], exported["hidden"], info["hidden"]) == (48, 16, 16)
    assert exported["accuracy"] == info["validation"]["model"] >= trained["accuracy"] - 0.003
    assert exported["parameters"] == info["parameters"] < trained["parameters"]
    for text in (str(result.report), command("info", tmp_path / "model.npz").stdout):
        rows = [line.split() for line in text.splitlines()]
        for name, network in info["distillation"].items():
            (row,) = (row for row in rows if row[:2] == [name, str(network["hidden"])])
            assert row[-1] == f"{network['accuracy']:.2%}"
    assert [path.name for path in tmp_path.glob("model*")] == ["model.npz"]

    model_data = _modelfile.read_model(tmp_path / "model.npz")
    del model_data.header["distillation"]["trained"]["accuracy"]
    with pytest.raises(ModelFileError, match="accuracy"):
        Model(model_data)


def test_no_distill_disables_the_search(tmp_path, command, city):
    path = tmp_path / "model.npz"
    arguments = "--preset paper --iterations 4 --batch-size 32 --device cpu"
    for flags in ([], ["--no-distill"]):
        assert command("train", city, "-o", path, *arguments.split(), *flags).returncode == 0
        notes = json.loads(command("info", path, "--json").stdout)["notes"]
        assert any(note.startswith("distillation") for note in notes) == (not flags)


def test_full_width_is_kept_if_no_student_is_acceptable(teacher, monkeypatch):
    monkeypatch.setattr(distillation, "_LEARNING_RATE", 1e-9)
    job, network, progress = teacher
    header = pipeline.calibrate_and_export(network, job, progress).header
    assert header["hidden"] == 48 and "distillation" not in header
    assert "distillation tried the widths [16, 32], and kept the full width" in header["notes"]


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("max_cached_floats", [0, 2**26])
def test_exported_student_agrees_with_pytorch(teacher, monkeypatch, precision, max_cached_floats):
    monkeypatch.setattr(distillation, "_MAX_CACHED_FLOATS", max_cached_floats)
    job, network, progress = teacher
    job = create_cpu_job(WALKS, **OPTIONS, precision=precision)
    exporter = Exporter(network, job)
    (student, model_data), _ = distillation.find_narrowest_student(
        network,
        job,
        progress,
        lambda student, _: (student, exporter.export_student(student, 1)),
    )
    assert (model_data.header["hidden"], model_data.header["precision"]) == (16, precision)
    batch = next(job.valid_windows.iter_batches(max_windows=200))
    expected = student.compute_outputs(job.collator.collate(batch)).softmax(1).detach().numpy()
    actual = Model(model_data).predict_proba(np.array(job.data.locations)[batch.windows])
    assert np.abs(actual - expected).max() < (1e-5 if precision == "float32" else 0.05)


def search_with_mock_training(monkeypatch, min_width, iterations, elapsed_seconds=60, **options):
    """Return the selected width, and each trial's job and time limit. A trial takes 10 s."""
    job, trials = create_cpu_job(WALKS, preset="paper", hidden=517, distill=True), []
    job = replace(job, plan=replace(job.plan, options=TrainOptions(preset="paper", **options)))

    def fit_student(job, checkpoint, show_progress, label, max_minutes):
        trials.append((job, max_minutes))
        return job.plan.config.hidden_size, TrainingProgress(elapsed_seconds=10)

    monkeypatch.setattr(distillation, "fit_network", fit_student)
    progress = TrainingProgress(iteration=iterations, elapsed_seconds=elapsed_seconds)
    selected, _ = distillation.find_narrowest_student(
        job.create_network(), job, progress, lambda width, _: width if width >= min_width else None
    )
    return selected, trials


@pytest.mark.parametrize(
    ("min_width", "expected"), [(1, 16), (49, 64), (96, 96), (200, 256), (384, 384), (400, None)]
)
def test_search_finds_the_narrowest_accepted_width(monkeypatch, min_width, expected):
    selected, trials = search_with_mock_training(monkeypatch, min_width, iterations=1000)
    assert selected == expected and len(trials) <= 4


def test_default_search_does_less_work_than_training(monkeypatch):
    def count_work(config, batch_size, iterations):
        return distillation._count_multiply_adds(config) * batch_size * iterations

    assert search_with_mock_training(monkeypatch, 1, iterations=2) == (None, [])
    _, trials = search_with_mock_training(monkeypatch, 400, iterations=100)
    plans = [job.plan for job, _ in trials]
    work = sum(count_work(x.config, x.schedule.batch_size, x.schedule.iterations) for x in plans)
    assert 0 < work < count_work(replace(plans[0].config, hidden_size=517), 2500, 100)


def test_search_counts_within_the_time_limit(monkeypatch):
    _, trials = search_with_mock_training(monkeypatch, 1, 5000, elapsed_seconds=45, minutes=1)
    assert [60 * minutes for _, minutes in trials] == pytest.approx([15, 5], abs=0.5)
    assert search_with_mock_training(monkeypatch, 1, 5000, minutes=1) == (None, [])
    plan = create_cpu_job(WALKS, **OPTIONS, minutes=3).plan
    assert distillation.compute_training_minutes(plan) == pytest.approx(2)


def test_resumed_search_equals_an_uninterrupted_one(tmp_path, monkeypatch):
    train(WALKS, tmp_path / "expected.npz", **TRAIN_OPTIONS)
    original_call, iterations = TrainStep.__call__, []

    def interrupt_student(step, iteration):
        iterations.append(iteration)
        if len(iterations) == OPTIONS["iterations"] + 50:
            signal.raise_signal(signal.SIGINT)
        return original_call(step, iteration)

    monkeypatch.setattr(TrainStep, "__call__", interrupt_student)
    with pytest.raises(KeyboardInterrupt):
        train(WALKS, tmp_path / "actual.npz", **TRAIN_OPTIONS)
    interrupted_count = len(iterations)
    train(WALKS, tmp_path / "actual.npz", **TRAIN_OPTIONS)
    assert iterations[interrupted_count] > 0 and iterations.count(0) == 2
    assert (tmp_path / "actual.npz").read_bytes() == (tmp_path / "expected.npz").read_bytes()
    assert not list(tmp_path.glob("*.checkpoint"))
