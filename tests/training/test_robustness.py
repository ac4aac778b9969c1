"""Training overwrites no unrelated file, and resumes after interruptions and write errors."""

import errno
import importlib
import io
import json
import os
import shutil
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers.directories import FIXTURES
from helpers.training_runs import (
    FAST_OPTIONS,
    create_cpu_job,
    generate_ring_walks,
    interrupt_before_export,
)
from matplotlib.figure import Figure

import nextloc_min
from nextloc_min import DataError, _io, _modelfile
from nextloc_min.cli import main
from nextloc_min.studies import reproduce, sweep, tune
from nextloc_min.training import train, trainer
from nextloc_min.training.step import TrainStep
from nextloc_min.training.trainer import fit_network

# With these, tune can change only max_locations, so it runs five trials: 6, 4, 3, 2 and 1.
RING_WALKS = generate_ring_walks(location_count=6)
TUNE_OPTIONS = {"window": 3, "hidden": 8, "max_entries": 50, "tolerance": 100, **FAST_OPTIONS}


@contextmanager
def inject_write_errors(monkeypatch, substring, error=None):
    """Writes beyond 200 bytes to a file with `substring` in its name raise `error` or ENOSPC."""

    class FailingFile(io.FileIO):
        def write(self, data):
            if substring in Path(self.name).name and self.tell() + len(data) > 200:
                raise error or OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return super().write(data)

    with monkeypatch.context() as patch:
        patch.setattr(_io, "open", FailingFile, raising=False)
        yield


def record_iterations(monkeypatch, interrupt_at=None):
    original_call, iterations = TrainStep.__call__, []

    def record_call(self, iteration):
        iterations.append(iteration)
        if len(iterations) == interrupt_at:
            raise KeyboardInterrupt
        return original_call(self, iteration)

    monkeypatch.setattr(TrainStep, "__call__", record_call)
    return iterations


def test_run_that_completes_its_schedule_is_not_stopped_early():
    job = create_cpu_job(generate_ring_walks(), iterations=12, learning_rate=1e-12)
    early = fit_network(job)[1]
    assert "plateau" in early.early_stop_reason and early.iteration < 12
    schedule = replace(job.plan.schedule, iterations=early.iteration)
    progress = fit_network(replace(job, plan=replace(job.plan, schedule=schedule)))[1]
    assert progress.checks_without_improvement == schedule.max_checks_without_improvement
    assert progress.early_stop_reason == ""
    timed_out_job = create_cpu_job(generate_ring_walks(), iterations=1, minutes=1e-9)
    assert fit_network(timed_out_job)[1].early_stop_reason == ""


@pytest.mark.parametrize(
    "create_file",
    [
        lambda path: np.savez(path, traces=generate_ring_walks()),
        lambda path: np.savez(path, header=np.arange(3)),
        lambda path: np.savez(path, header=np.frombuffer(b'{"format": 1}', np.uint8)),
        lambda path: path.write_text("user,location\n"),
        os.mkfifo,
    ],
)
@pytest.mark.parametrize("command", [train, tune])
def test_file_that_is_not_a_model_is_not_overwritten(tmp_path, command, create_file):
    create_file(path := tmp_path / "user.npz")
    before = path.stat()
    with pytest.raises(FileExistsError, match=r"user\.npz exists and is not a model"):
        command(generate_ring_walks(), path, **FAST_OPTIONS)
    assert (path.stat().st_ino, path.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


def test_model_of_any_format_or_empty_file_is_overwritten(tmp_path):
    header = _modelfile.read_model(FIXTURES / "paper-1.npz").header | {"format": 99}
    with open(tmp_path / "newer", "wb") as file:
        text = np.frombuffer(json.dumps(header).encode(), np.uint8)
        np.savez_compressed(file, new_tensor=np.arange(99), header=text)
    (tmp_path / "empty").touch()
    for name in ("newer", "empty"):
        train(generate_ring_walks(), tmp_path / name, **FAST_OPTIONS)
        nextloc_min.load(tmp_path / name)


@pytest.mark.parametrize("name", ["results.csv", "spearman.csv", "window.png", "m.npz.png"])
def test_study_does_not_overwrite_an_unrelated_table_or_plot(tmp_path, name):
    if name.endswith("png"):
        Figure().savefig(tmp_path / name)
    else:
        (tmp_path / name).write_text("setting,rho,my notes\n")
    before = (tmp_path / name).read_bytes()
    with pytest.raises(FileExistsError, match=f"{name} exists and is not"):
        if name == "m.npz.png":
            tune(RING_WALKS, tmp_path / "m.npz", **TUNE_OPTIONS)
        else:
            sweep(generate_ring_walks(), tmp_path, window=[1, 2], **FAST_OPTIONS)
    assert os.listdir(tmp_path) == [name] and (tmp_path / name).read_bytes() == before


def test_output_directory_is_checked_before_reading_data(tmp_path):
    (tmp_path / "file").touch()
    for command, options in ((sweep, {"window": [1, 2]}), (reproduce, {})):
        with pytest.raises(OSError, match="file is not a writable directory"):
            command(tmp_path / "absent.csv", tmp_path / "file" / "out", **options)


def test_checkpoint_write_error_does_not_stop_training(tmp_path, monkeypatch, caplog):
    with inject_write_errors(monkeypatch, "checkpoint"):
        train(generate_ring_walks(), tmp_path / "m.npz", **FAST_OPTIONS)
    assert os.listdir(tmp_path) == ["m.npz"]
    assert caplog.text.count(f"in {tmp_path}: No space left on device") == 1


def test_keyboard_interrupt_during_checkpoint_write_propagates(tmp_path, monkeypatch):
    with (
        inject_write_errors(monkeypatch, "checkpoint", KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        train(generate_ring_walks(), tmp_path / "m.npz", **FAST_OPTIONS)
    assert not os.listdir(tmp_path)


def test_model_write_error_does_not_repeat_training(city, tmp_path, monkeypatch, capsys):
    def fail_model_rename(source, target, rename=os.replace):
        if str(target).endswith(".npz"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        rename(source, target)

    command = ["train", str(city), "--iterations=9", "--device=cpu", f"-o{tmp_path / 'm.npz'}"]
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", fail_model_rename)
        assert main(command) == 1
    message = f"cannot write m.npz in {tmp_path}: No space left on device; free some space there"
    assert f"nextloc-min: {message}\n" in capsys.readouterr().err
    iterations = record_iterations(monkeypatch)
    assert main(command) == 0 and not iterations and os.listdir(tmp_path) == ["m.npz"]


def test_code_digest_covers_source_kernel_and_torch(tmp_path, monkeypatch):
    package, kernel = tmp_path / "package", tmp_path / "kernel.so"
    shutil.copytree(Path(nextloc_min.__file__).parent, package)
    shutil.copy(nextloc_min._kernel.__file__, kernel)
    digests = [trainer.compute_code_digest(package, kernel)]
    for file in (package / "training" / "networks.py", kernel):
        file.write_bytes(file.read_bytes() + b"\n")
        digests.append(trainer.compute_code_digest(package, kernel))
    monkeypatch.setattr(torch, "__version__", "99")
    assert len({*digests, trainer.compute_code_digest(package, kernel)}) == 4


def test_results_of_a_different_code_version_are_not_reused(tmp_path, monkeypatch):
    interrupt_before_export(monkeypatch, generate_ring_walks(), tmp_path / "m.npz", **FAST_OPTIONS)
    sweep(generate_ring_walks(), tmp_path, window=[2], **FAST_OPTIONS)
    iterations = record_iterations(monkeypatch)
    sweep(generate_ring_walks(), tmp_path, window=[2], **FAST_OPTIONS)
    assert not iterations
    monkeypatch.setattr(trainer, "CODE_DIGEST", "other")
    sweep(generate_ring_walks(), tmp_path, window=[2], **FAST_OPTIONS)
    train(generate_ring_walks(), tmp_path / "m.npz", **FAST_OPTIONS)
    assert iterations.count(0) == 2


def interrupt_tune(monkeypatch, output, step, **options):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        record_iterations(patch, step)
        tune(RING_WALKS, output, **TUNE_OPTIONS | options)


def test_resumed_tune_equals_an_uninterrupted_tune(tmp_path, monkeypatch):
    output = tmp_path / "m.npz"
    uninterrupted, expected_bytes = tune(RING_WALKS, output, **TUNE_OPTIONS), output.read_bytes()
    output.unlink()
    interrupt_tune(monkeypatch, output, 2 * FAST_OPTIONS["iterations"] + 5)  # in trial 3 of 5
    iterations = record_iterations(monkeypatch)
    assert tune(RING_WALKS, output, **TUNE_OPTIONS).search == uninterrupted.search
    assert iterations.count(0) == 2 and iterations[0] > 0 and output.read_bytes() == expected_bytes
    assert sorted(os.listdir(tmp_path)) == ["m.npz", "m.npz.png"]


def test_tune_keeps_its_trials_after_a_model_write_error(tmp_path, monkeypatch):
    output = tmp_path / "m.npz"
    tune(RING_WALKS, tmp_path / "uninterrupted.npz", **TUNE_OPTIONS)
    with inject_write_errors(monkeypatch, "m.npz"), pytest.raises(OSError, match="No space"):
        tune(RING_WALKS, output, **TUNE_OPTIONS)
    iterations = record_iterations(monkeypatch)
    tune(RING_WALKS, output, **TUNE_OPTIONS)
    assert not iterations and output.read_bytes() == (tmp_path / "uninterrupted.npz").read_bytes()


def test_time_before_an_interruption_counts_toward_the_budget(tmp_path, monkeypatch):
    """On the mock clock a trial takes one minute, so three trials fit in 3.5 minutes."""
    original_call, now = TrainStep.__call__, [0.0]

    def advance_clock(self, iteration):
        now[0] += 60 / FAST_OPTIONS["iterations"]
        return original_call(self, iteration)

    monkeypatch.setattr(TrainStep, "__call__", advance_clock)
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    uninterrupted = tune(RING_WALKS, tmp_path / "m.npz", minutes=3.5, **TUNE_OPTIONS).search
    assert len(uninterrupted.splitlines()) == 1 + 3 + 1
    interrupt_tune(monkeypatch, tmp_path / "m.npz", 2 * FAST_OPTIONS["iterations"] - 1, minutes=3.5)
    now[0] += 10_000
    iterations = record_iterations(monkeypatch)
    assert tune(RING_WALKS, tmp_path / "m.npz", minutes=3.5, **TUNE_OPTIONS).search == uninterrupted
    assert iterations.count(0) == 1


@pytest.mark.parametrize("change", ["corruption", "code", "precision"])
def test_only_intact_trials_of_the_same_search_are_resumed(tmp_path, monkeypatch, change):
    interrupt_tune(monkeypatch, tmp_path / "m.npz", FAST_OPTIONS["iterations"] + 1)
    if change == "corruption":
        next(tmp_path.glob("*.trials/1.npz")).write_bytes(b"PK")
    if change == "code":
        monkeypatch.setattr(trainer, "CODE_DIGEST", "other")
    iterations = record_iterations(monkeypatch)
    tune(
        RING_WALKS,
        tmp_path / "m.npz",
        precision="int8" if change == "precision" else None,
        **TUNE_OPTIONS,
    )
    assert iterations.count(0) == 5


def test_tune_continues_after_a_save_or_planning_error(tmp_path, monkeypatch, caplog):
    module = importlib.import_module("nextloc_min.studies.tune")  # the function shadows it
    create_job = module.create_job

    def create_job_or_fail(data, options):
        if options.max_locations == 3:
            raise DataError("insufficient memory")
        return create_job(data, options)

    monkeypatch.setattr(module, "create_job", create_job_or_fail)
    with inject_write_errors(monkeypatch, "1.npz"):
        assert tune(RING_WALKS, tmp_path / "m.npz", **TUNE_OPTIONS).model.info()["locations"] == 4
    assert "The search continues" in caplog.text and "skipping max_locations 3" in caplog.text
