"""The stages of `train`: read, fit, calibrate, export and evaluate."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from nextloc_min import _modelfile
from nextloc_min._io import FilePath
from nextloc_min._modelfile import ModelData, check_model_path
from nextloc_min._train_options import TrainOptions
from nextloc_min.data.catalog import read_catalog
from nextloc_min.data.paths import Paths
from nextloc_min.data.reader import ReadOptions, read
from nextloc_min.data.split import Split, split_paths
from nextloc_min.data.windows import Windows
from nextloc_min.evaluation.baselines import Baselines
from nextloc_min.evaluation.outputs import ReportWriter
from nextloc_min.evaluation.report import Report
from nextloc_min.evaluation.scoring import check_time_given, score_model
from nextloc_min.model import Model
from nextloc_min.training import devices
from nextloc_min.training.calibration import calibrate_network
from nextloc_min.training.distillation import compute_training_minutes, find_narrowest_student
from nextloc_min.training.export import Exporter, check_model_size
from nextloc_min.training.job import TrainingJob, create_job
from nextloc_min.training.networks import CompactNetwork, Network
from nextloc_min.training.trainer import (
    Checkpoint,
    TrainingProgress,
    compute_fingerprint,
    fit_network,
)

logger = logging.getLogger(__name__)

_MAX_VALIDATION_TARGETS = 1_000_000  # for the accuracies in the model header


@dataclass(frozen=True)
class TrainResult:
    """The result of `train`.

    Attributes:
        model: The trained model, as written to the output file.
        report: Its evaluation on the test data, or on the validation data if there is none.
    """

    model: Model
    report: Report


def parse_options(options: dict[str, Any]) -> tuple[TrainOptions, ReadOptions]:
    """Validate keyword options, and separate those for training from those for reading."""
    train_names = {option.name for option in fields(TrainOptions)}
    read_names = {option.name for option in fields(ReadOptions)}
    if unknown := sorted(options.keys() - train_names - read_names):
        valid_names = ", ".join(sorted(train_names | read_names))
        raise ValueError(f"unknown option {unknown[0]!r}; the options are {valid_names}")
    return (
        TrainOptions(**{name: options[name] for name in train_names & options.keys()}),
        ReadOptions(**{name: options[name] for name in read_names & options.keys()}),
    )


def parse_study_options(options: dict[str, Any]) -> tuple[TrainOptions, ReadOptions]:
    """As `parse_options`, for the commands that report the trained network itself."""
    if options.get("distill"):
        raise ValueError("--distill applies only to train; omit it")
    return parse_options(options | {"distill": False})


def read_split(
    data: Any,
    valid: Any,
    options: TrainOptions,
    read_options: ReadOptions,
    places: Any = None,
    targets: str | None = None,
) -> Split:
    if places is not None and options.preset != "compact":
        raise ValueError(
            f"--places needs the compact preset; --preset {options.preset} does not use positions"
        )
    train_targets = targets if valid is None else None
    read_paths = partial(read, detailed=True, skip_missing=options.preset == "compact")
    paths, summary = read_paths(data, read_options, targets=train_targets)
    logger.info("%s", summary.format_brief())
    catalog = None if places is None else read_catalog(places, paths.dataset, read_options)
    valid_paths = None
    if valid is not None:
        rule, schema = paths.dataset.rule, paths.dataset.schema
        valid_paths, _ = read_paths(valid, read_options, rule, schema=schema, targets=targets)
    split = split_paths(paths, options.split, options.test_share, options.seed, valid_paths)
    for reason, count in split.excluded_counts.items():
        logger.info("Left out: %s %s.", f"{count:,}", reason)
    return replace(split, catalog=catalog)


def check_output(output: FilePath, options: TrainOptions) -> None:
    """Raise before training if the model could not be written after it."""
    if options.cell == "lstm" or (options.preset == "crivellari" and options.cell is None):
        raise ValueError(
            "an LSTM cannot be exported, because the kernel supports only --cell rnn; "
            "to train and evaluate one, use `nextloc-min sweep --cell lstm`"
        )
    check_model_path(Path(output))


def calibrate_and_export(
    network: Network,
    job: TrainingJob,
    progress: TrainingProgress,
    checkpoint: Checkpoint | None = None,
    show_progress: bool = False,
) -> ModelData:
    if isinstance(network, CompactNetwork):
        calibrate_network(network, job.collator, job.valid_windows)
    exporter, model_data, notes = Exporter(network, job), None, []
    if job.plan.options.should_distill and exporter.has_reference:
        model_data, widths = find_narrowest_student(
            network, job, progress, exporter.export_student, checkpoint, show_progress
        )
        outcome = f"tried the widths {widths}" if widths else "had too few units or too little time"
        notes.append(f"distillation {outcome}{'' if model_data else ', and kept the full width'}")
    model_data = model_data or devices.broadcast(exporter.export_full_width(progress.iteration))
    note = f"trained for {progress.iteration:,} iterations"
    if progress.early_stop_reason:
        note += f" (stopped early: {progress.early_stop_reason})"
    note += f"; the weights are from iteration {progress.best_iteration:,}"
    model_data.header["notes"][:0] = note, *notes
    return model_data


def evaluate_and_save(
    model_data: ModelData, job: TrainingJob, output: FilePath, time_given: bool = False
) -> TrainResult:
    """Evaluate the model with the kernel, and write it with its validation accuracies."""
    split, thread_count = job.data.split, torch.get_num_threads()
    baselines = Baselines(split.train, job.plan.config.window)
    # The stored accuracies always cover every target, without query times.
    model = Model(model_data, thread_count)
    report = score_model(model, split.valid, baselines, "validation", _MAX_VALIDATION_TARGETS)
    accuracies = model_data.header["validation"] = report.get_accuracies()
    if devices.get_rank() == 0:
        _modelfile.write_model(output, model_data)
    model = Model(model_data, thread_count)  # with the new header

    def score_paths(paths: Paths, title: str) -> Report:
        mask = paths.dataset.target_mask
        return score_model(model, paths, baselines, title, time_given=time_given, target_mask=mask)

    if split.test is not None and len(Windows(split.test, 1, job.plan.config.min_history)):
        report = score_paths(split.test, f"test, split by {split.method}")
    else:
        is_sampled = report.targets == _MAX_VALIDATION_TARGETS
        if time_given or split.valid.dataset.target_mask is not None or is_sampled:
            report = score_paths(split.valid, "validation")
        report = replace(report, chose_weights=True)
    report = replace(
        report, validation=accuracies, left_out=split.excluded_counts, of_training=True
    )
    return TrainResult(model, report)


def run_job(
    job: TrainingJob, output: FilePath, show_progress: bool = True, time_given: bool = False
) -> TrainResult:
    """Train, resuming from a checkpoint if there is one, and write the model to `output`."""
    check_model_size(job.plan)
    fingerprint = compute_fingerprint(job)
    checkpoint = Checkpoint(Path(f"{os.fspath(output)}.{fingerprint[:8]}.checkpoint"), fingerprint)
    minutes = compute_training_minutes(job.plan)
    network, progress = fit_network(job, checkpoint, show_progress, "training", minutes)
    model_data = calibrate_and_export(network, job, progress, checkpoint, show_progress)
    result = evaluate_and_save(model_data, job, output, time_given)
    if devices.get_rank() == 0:
        checkpoint.delete()
    return result


def train(
    data: Any,
    output: FilePath,
    *,
    valid: Any = None,
    places: Any = None,
    progress: bool = True,
    time_given: bool = False,
    targets: str | None = None,
    predictions: FilePath | None = None,
    plot: FilePath | None = None,
    **options: Any,
) -> TrainResult:
    """Train a model, write it to `output`, and evaluate it on held-out data.

    Repeating an interrupted call resumes it from its checkpoint. `time_given`, `targets`,
    `predictions` and `plot` affect only the report.

    Args:
        data: Files, a data frame, a 2-D array or a list of paths.
        output: The model file to write. It may replace a model, but no other kind of file.
        valid: Validation data in any form of `data`. All of `data` is then used for training.
        places: A file or data frame of location, lat and lon, to add to the vocabulary.
        progress: Whether to show a progress bar.
        time_given: Whether the evaluation passes each target's time to the model as `at`.
        targets: A column that marks the records to evaluate.
        predictions: A .csv or .parquet file to write, with one row per target.
        plot: A .png file to write.
        **options: The training and reading options of `nextloc-min train`, with underscores.

    Returns:
        The model and its evaluation report.

    Raises:
        DataError: The data is invalid or insufficient, or the network is too large.
        ValueError: An option is unknown or invalid, or training diverged.
        OSError: A file cannot be read or written, or an output would replace an unrelated file.
        MemoryError: The host or the GPU ran out of memory.
    """
    train_options, read_options = parse_options(options)
    check_output(output, train_options)
    for name, path in (("predictions", predictions), ("plot", plot)):
        if path and os.path.abspath(path) == os.path.abspath(output):
            raise ValueError(f"-o and --{name} are both {output}; use different paths")
    report_writer = ReportWriter(predictions, plot, [data, valid, places])
    device = devices.select_device(train_options.device)
    with devices.init_process_group(device), devices.translate_oom_errors():
        split = read_split(data, valid, train_options, read_options, places, targets)
        job = create_job(split, train_options)
        del split  # the job has a recoded copy of its steps
        if time_given:
            check_time_given(job.data.split.valid)
        result = run_job(job, output, progress, time_given)
        if devices.get_rank() == 0:
            report_writer.write(result.report)
    return result
