"""Hyperparameter search for the smallest model whose accuracy is close to the best one's."""

from __future__ import annotations

import hashlib
import json
import logging
import math
import os
import shutil
import statistics
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from nextloc_min import _kernel, _modelfile
from nextloc_min._io import (
    FilePath,
    atomic_write,
    check_replaceable,
    format_table,
    translate_write_errors,
)
from nextloc_min._modelfile import ModelData
from nextloc_min._train_options import TrainOptions
from nextloc_min.data.split import Split
from nextloc_min.errors import DataError
from nextloc_min.evaluation.metrics import compute_accuracy
from nextloc_min.evaluation.plots import create_figure, is_generated_plot, save_figure
from nextloc_min.training import devices, pipeline
from nextloc_min.training.config import CompactConfig
from nextloc_min.training.export import check_model_size, export_network, score_windows
from nextloc_min.training.job import TrainingJob, create_job
from nextloc_min.training.step import TrainStep
from nextloc_min.training.trainer import Checkpoint, compute_fingerprint, fit_network

logger = logging.getLogger(__name__)

# The option to scale and its factor, in descending order of expected gain.
_SEARCH_STEPS = (
    ("embedding", 0.5),
    ("hidden", 0.5),
    ("max_entries", 0.7),
    ("window", 1.5),
    ("iterations", 1.5),
    ("window", 0.5),
    ("hidden", 1.5),
    ("max_locations", 0.7),
)
_MIN_TRIAL_COUNT = 6  # on large data, the iterations are reduced so that this many trials fit
_MIN_TRIAL_ITERATIONS = 20  # after that reduction
_SHRINK_FACTOR = 0.7  # applied to every size until the first trial fits --max-size
_TIME_MARGIN = 1.25  # a trial starts only if this multiple of its expected duration remains
_MAX_SCORED_WINDOWS = 200_000
# The header still grows: by its notes and schema in training, and then by its accuracies.
_NOTES_BYTES = 1000
_ACCURACIES_BYTES = 300


@dataclass(frozen=True)
class TuneResult(pipeline.TrainResult):
    """The selected model and its report. `search` is a text table of all trials."""

    search: str


@dataclass(frozen=True)
class Trial:
    options: TrainOptions
    tunable_values: dict[str, int]
    model_data: ModelData
    size_bytes: int  # of the model file
    accuracy: float  # on validation
    seconds: float


class _TrialStore:
    """The state of a search: trials.json, one model per finished trial, and one checkpoint."""

    def __init__(self, directory: Path, start_time: float) -> None:
        """`start_time` is the time.monotonic() at which the current call of the search began."""
        self.directory, self._start_time = directory, start_time
        self._index_path = directory / "trials.json"
        self.checkpoint_path = directory / "trial.checkpoint"
        self.trials: list[Trial] = []
        self.unfinished_options: TrainOptions | None = None
        self.search_step_count = 0  # includes the steps that were skipped
        self._saved_model_count = 0
        self._seconds_before_trial = 0.0
        if self._index_path.exists():
            try:
                self._load()
            except OSError, ValueError, KeyError, TypeError:
                logger.warning("%s is corrupt; restarting the search", directory)

    def get_elapsed_seconds(self) -> float:
        """Include the time of earlier calls that were interrupted."""
        return time.monotonic() - self._start_time

    def begin_trial(self, options: TrainOptions) -> None:
        self.unfinished_options, self._seconds_before_trial = options, self.get_elapsed_seconds()
        self._save()

    def end_trial(self, trial: Trial) -> None:
        # The duration of a resumed trial includes time before the current call.
        uncounted_seconds = self._seconds_before_trial + trial.seconds - self.get_elapsed_seconds()
        self._start_time -= max(uncounted_seconds, 0)
        self.trials.append(trial)
        self.unfinished_options = None
        self._save()
        self.checkpoint_path.unlink(missing_ok=True)

    def _get_model_path(self, index: int) -> Path:
        return self.directory / f"{index + 1}.npz"

    def _load(self) -> None:
        state, trials = json.loads(self._index_path.read_text()), []
        for index, fields in enumerate(state["trials"]):
            fields["options"] = TrainOptions(**fields["options"])
            fields["model_data"] = _modelfile.read_model(self._get_model_path(index))
            trials.append(Trial(**fields))
        unfinished = state["unfinished_options"] and TrainOptions(**state["unfinished_options"])
        step_count, seconds = state["search_step_count"], state["elapsed_seconds"]
        self.trials, self._saved_model_count = trials, len(trials)
        self.unfinished_options, self.search_step_count = unfinished, step_count
        self._start_time -= seconds
        logger.warning("resuming the search at trial %d, after %.0f s", len(trials) + 1, seconds)

    def _save(self) -> None:
        state = {
            "trials": [
                vars(trial) | {"options": asdict(trial.options), "model_data": None}
                for trial in self.trials
            ],
            "unfinished_options": self.unfinished_options and asdict(self.unfinished_options),
            "search_step_count": self.search_step_count,
            "elapsed_seconds": self.get_elapsed_seconds(),
        }
        try:
            with translate_write_errors(self.directory):
                self.directory.mkdir(exist_ok=True)
            for index in range(self._saved_model_count, len(self.trials)):
                _modelfile.write_model(self._get_model_path(index), self.trials[index].model_data)
                self._saved_model_count += 1
            with atomic_write(self._index_path) as file:
                file.write(json.dumps(state).encode())
        except OSError as error:
            logger.warning("%s. The search continues without saving its state.", error)


def _get_tunable_values(job: TrainingJob) -> dict[str, int]:
    config = job.plan.config
    values = {"embedding": config.embedding_size, "hidden": config.hidden_size}
    if isinstance(config, CompactConfig):  # these change which windows a paper network accepts
        values["window"] = config.window
        values["max_entries"] = len(job.tables["places"])
        values["max_locations"] = config.location_count
    return values | {"iterations": job.plan.schedule.iterations}


def _estimate_file_bytes(job: TrainingJob) -> int:
    rule, precision = job.data.split.train.dataset.rule, job.plan.options.precision or "int8"
    model_data = export_network(
        job.create_network(), job.data.locations, job.tables, rule, precision, job.positions
    )
    return len(_modelfile.serialize_model(model_data)) + _NOTES_BYTES


def _measure_iteration_seconds(job: TrainingJob) -> float:
    step, durations = TrainStep(job.create_network(), job), []
    for iteration in range(10):
        start_time = time.monotonic()
        step(iteration).item()
        durations.append(time.monotonic() - start_time)
    return statistics.median(durations[4:])  # the first iterations are PyTorch's warm-up


def select_trial(trials: list[Trial], max_bytes: float, tolerance: float) -> tuple[int, float]:
    """Return the index of the smallest trial within tolerance, and the accuracy that it needed."""
    sizes = [trial.size_bytes for trial in trials]
    eligible = [index for index, size in enumerate(sizes) if size + _ACCURACIES_BYTES <= max_bytes]
    if not eligible:
        raise ValueError(f"the trained model is {sizes[0] / 1000:.0f} KB; raise --max-size")
    min_accuracy = max(trials[index].accuracy for index in eligible) - tolerance / 100
    accurate = (index for index in eligible if trials[index].accuracy >= min_accuracy)
    return min(accurate, key=sizes.__getitem__), min_accuracy


@dataclass
class _Search:
    split: Split
    store: _TrialStore
    tunable_options: list[str]  # those that the caller did not set
    budget_seconds: float
    max_bytes: float
    tolerance: float
    show_progress: bool

    def _get_remaining_seconds(self) -> float:
        return self.budget_seconds - self.store.get_elapsed_seconds()

    def fit_to_limits(self, job: TrainingJob) -> TrainingJob:
        """Reduce the sizes to fit `max_bytes`, and the iterations to fit the time budget."""
        remaining_seconds = self._get_remaining_seconds()
        while self.max_bytes < math.inf and (size := _estimate_file_bytes(job)) > self.max_bytes:
            values = _get_tunable_values(job)
            reduced: dict[str, Any] = {
                name: max(int(value * _SHRINK_FACTOR), 0 if name.startswith("max") else 2)
                for name, value in values.items()
                if name in self.tunable_options and name not in ("iterations", "window")
            }
            if all(value >= values[name] for name, value in reduced.items()):
                raise ValueError(
                    f"the smallest model is about {size / 1000:.0f} KB; raise --max-size"
                )
            job = create_job(self.split, replace(job.plan.options, **reduced))
        if "iterations" in self.tunable_options:
            iterations = int(remaining_seconds / _MIN_TRIAL_COUNT / _measure_iteration_seconds(job))
            iterations = max(iterations, _MIN_TRIAL_ITERATIONS)
            if iterations < job.plan.schedule.iterations:
                job = create_job(job.data, replace(job.plan.options, iterations=iterations))
        check_model_size(job.plan)
        return job

    def run_trial(self, job: TrainingJob) -> None:
        start_time = time.monotonic()
        self.store.begin_trial(job.plan.options)
        checkpoint = Checkpoint(self.store.checkpoint_path, compute_fingerprint(job))
        network, progress = fit_network(job, checkpoint, self.show_progress)
        start_time = min(start_time, time.monotonic() - progress.elapsed_seconds)  # if resumed
        model_data = pipeline.calibrate_and_export(network, job, progress)
        scores = score_windows(model_data, job.valid_windows, _MAX_SCORED_WINDOWS)
        accuracy, size = compute_accuracy(scores.ranks), len(_modelfile.serialize_model(model_data))
        logger.info("validation accuracy %.2f%% in %.0f KB", 100 * accuracy, size / 1000)
        options, values = replace(job.plan.options, minutes=None), _get_tunable_values(job)
        seconds = time.monotonic() - start_time
        self.store.end_trial(Trial(options, values, model_data, size, accuracy, seconds))

    def run_search_steps(self) -> None:
        """Apply each step in turn to the selected trial, until a full cycle runs no new trial."""
        store, skipped_count = self.store, 0
        tried_options = {trial.options for trial in store.trials}
        while skipped_count < len(_SEARCH_STEPS):
            name, factor = _SEARCH_STEPS[store.search_step_count % len(_SEARCH_STEPS)]
            store.search_step_count += 1
            if job := self._plan_search_step(name, factor, tried_options):
                self.run_trial(job)
            skipped_count = 0 if job else skipped_count + 1

    def _plan_search_step(
        self, name: str, factor: float, tried_options: set[TrainOptions]
    ) -> TrainingJob | None:
        base = self.store.trials[select_trial(self.store.trials, self.max_bytes, self.tolerance)[0]]
        base_value = base.tunable_values.get(name, 0)
        value, remaining_seconds = round(base_value * factor), self._get_remaining_seconds()
        exceeds_window = name == "window" and value > _kernel.MAX_WINDOW
        if name not in self.tunable_options or value in (0, base_value) or exceeds_window:
            return None
        change: dict[str, Any] = {name: value}
        options = replace(base.options, **change)
        required_seconds = _TIME_MARGIN * max(factor, 1) * base.seconds
        if options in tried_options or remaining_seconds < required_seconds:
            return None
        tried_options.add(options)
        try:
            job = create_job(self.split, replace(options, minutes=remaining_seconds / 60))
        except DataError as error:  # such as insufficient memory; the other trials remain valid
            logger.warning("skipping %s %d: %s", name, value, error)
            return None
        is_too_large = self.max_bytes < math.inf and _estimate_file_bytes(job) > self.max_bytes
        return None if is_too_large else job


def _format_trials(trials: list[Trial], selected_index: int) -> str:
    rows = [["trial", *trials[0].tunable_values, "KB", "validation"]]
    for index, trial in enumerate(trials):
        label = f"{index + 1} *" if index == selected_index else str(index + 1)
        results = f"{trial.size_bytes / 1000:.0f}", f"{trial.accuracy:.2%}"
        rows.append([label, *map(str, trial.tunable_values.values()), *results])
    return format_table(rows)


def _plot_trials(path: Path, trials: list[Trial], selected_index: int, min_accuracy: float) -> None:
    figure = create_figure(6)
    axes = figure.subplots()
    sizes = [trial.size_bytes / 1000 for trial in trials]
    accuracies = [100 * trial.accuracy for trial in trials]
    axes.plot(sizes, accuracies, "o", color="grey", label="trials")
    axes.plot(sizes[0], accuracies[0], "sk", label="first trial")
    axes.plot(sizes[selected_index], accuracies[selected_index], "*r", ms=14, label="selected")
    axes.axhline(100 * min_accuracy, linestyle="--", label="within tolerance")
    axes.set(xlabel="model file, KB", ylabel="validation accuracy, %")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    save_figure(figure, path)


@devices.translate_oom_errors()
def tune(
    data: Any,
    output: FilePath,
    *,
    valid: Any = None,
    places: Any = None,
    minutes: float = 5,
    max_size: float | None = None,
    tolerance: float = 0.1,
    progress: bool = True,
    **options: Any,
) -> TuneResult:
    """Search for the smallest accurate model, and write it to `output` and a plot beside it.

    Repeating an interrupted call resumes it. `data`, `output`, `valid`, `places` and `progress`
    are as in `train`, and so are the exceptions.

    Args:
        minutes: The time budget of the whole search.
        max_size: The maximum size of the model file, in KB.
        tolerance: The accepted loss of validation accuracy, in percentage points below the best.
        **options: As in `train`. The search does not change the options that are given.

    Returns:
        The selected model, its evaluation report and a table of the trials.
    """
    devices.require_single_process("tune")
    start_time, budget_seconds = time.monotonic(), 60 * (TrainOptions(minutes=minutes).minutes or 0)
    train_options, read_options = pipeline.parse_study_options(options)
    if not tolerance >= 0:
        raise ValueError(f"--tolerance is {tolerance}; expected 0 or more")
    if max_size is not None and not max_size > 0:
        raise ValueError(f"--max-size is {max_size}; expected a number above 0")
    max_bytes = math.inf if max_size is None else 1000 * max_size
    if max_size is not None and train_options.preset != "compact" and not train_options.precision:
        train_options = replace(train_options, precision="int8")  # float32 is four times as large
    pipeline.check_output(output, train_options)
    plot_path = Path(f"{os.fspath(output)}.png")
    check_replaceable(plot_path, "a plot by nextloc-min", is_generated_plot)
    split = pipeline.read_split(data, valid, train_options, read_options, places)

    job = create_job(split, train_options)
    limits = float(budget_seconds), float(max_bytes), float(tolerance)
    identity = repr((compute_fingerprint(job), train_options.precision, limits))
    key = hashlib.sha256(identity.encode()).hexdigest()[:8]
    store = _TrialStore(Path(f"{os.fspath(output)}.{key}.trials"), start_time)
    tunable_options = [name for name, _ in _SEARCH_STEPS if getattr(train_options, name) is None]
    search = _Search(split, store, tunable_options, *limits, progress)
    if store.unfinished_options:
        search.run_trial(create_job(split, store.unfinished_options))
    elif not store.trials:
        search.run_trial(search.fit_to_limits(job))
    del job  # frees its transition tables
    search.run_search_steps()

    index, min_accuracy = select_trial(store.trials, max_bytes, tolerance)
    trial = store.trials[index]
    result = pipeline.evaluate_and_save(trial.model_data, create_job(split, trial.options), output)
    _plot_trials(plot_path, store.trials, index, min_accuracy)
    shutil.rmtree(store.directory, ignore_errors=True)
    legend = f"* the smallest within {tolerance:g} points of the best; see {plot_path}"
    table = f"{_format_trials(store.trials, index)}\n{legend}"
    return TuneResult(result.model, result.report, table)
