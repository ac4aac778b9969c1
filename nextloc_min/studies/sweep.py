"""Varies one option at a time, as in Figures 3 to 5 of the paper."""

from __future__ import annotations

import csv
import io
import logging
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from scipy import stats

from nextloc_min._io import (
    FilePath,
    atomic_write,
    check_output_directory,
    check_replaceable,
    format_table,
)
from nextloc_min._train_options import SWEEP_OPTIONS
from nextloc_min.evaluation.baselines import BASELINE_NAMES
from nextloc_min.evaluation.plots import create_figure, is_generated_plot, save_figure
from nextloc_min.studies.runs import RunResult, measure_run
from nextloc_min.training import devices
from nextloc_min.training.job import create_job, prepare_data
from nextloc_min.training.pipeline import parse_study_options, read_split

logger = logging.getLogger(__name__)

_ACCURACY_COLUMNS = ("accuracy", "targets", "test_accuracy")
_COST_COLUMNS = ("parameters", "size_mb", "iterations_run", "training_seconds", "peak_memory_mb")
_CSV_COLUMNS = {
    "results.csv": ("varied", *SWEEP_OPTIONS, *_ACCURACY_COLUMNS, *_COST_COLUMNS, *BASELINE_NAMES),
    "spearman.csv": ("setting", "rho"),
}


@dataclass(frozen=True)
class SweepResult:
    """The result of `sweep`. Its string is a table of the runs."""

    rows: list[dict[str, Any]]  # as in results.csv
    spearman: dict[str, float]  # the correlation of accuracy with each option, where it is defined
    output_directory: Path

    def __str__(self) -> str:
        table = [["option", "accuracy", "best baseline", "parameters", "seconds"]]
        for row in self.rows:
            best_baseline = max(row[name] for name in BASELINE_NAMES)
            accuracies = f"{row['accuracy']:.2%}", f"{best_baseline:.2%}"
            costs = f"{row['parameters']:,}", f"{row['training_seconds']:.0f}"
            table.append([f"{row['varied']} {row[row['varied']]}", *accuracies, *costs])
        lines = [f"Spearman's ρ for {name}: {rho:.3f}" for name, rho in self.spearman.items()]
        footer = f"Accuracy is on validation. Test accuracy and plots: {self.output_directory}"
        return "\n".join([format_table(table), *lines, footer])


def _create_row(varied_option: str, result: RunResult) -> dict[str, Any]:
    validation = result["valid"]
    return {
        "varied": varied_option,
        **{name: result[name] for name in SWEEP_OPTIONS},
        "accuracy": validation["model"],
        "targets": validation["targets"],
        "test_accuracy": result.get("test", {}).get("model"),
        **{name: result[name] for name in _COST_COLUMNS},
        **{name: validation[name] for name in BASELINE_NAMES},
    }


def _has_expected_header(path: Path) -> bool:
    """A table with an added column is user data, and must not be overwritten."""
    with open(path, "rb") as file:
        return file.readline(4096).rstrip() == ",".join(_CSV_COLUMNS[path.name]).encode()


def _write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    """No field comes from the input data, so none needs escaping against formula injection."""
    text = io.StringIO()
    writer = csv.DictWriter(text, _CSV_COLUMNS[path.name])
    writer.writeheader()
    writer.writerows(rows)
    with atomic_write(path) as file:
        file.write(text.getvalue().encode())


def _separate_axes(options: dict[str, Any]) -> tuple[dict[str, list[Any]], dict[str, Any]]:
    """Return the values of each varied option, and the options that all runs share."""
    lists = {
        name: list(values)
        for name, values in options.items()
        if name in SWEEP_OPTIONS and isinstance(values, list | tuple)
    }
    axes = {name: values for name, values in lists.items() if len(values) > 1} or lists
    if not axes or not all(lists.values()):
        raise ValueError("there is nothing to sweep; pass a list of values, such as --window 1,3,5")
    scalars = {name: values[0] if len(values) == 1 else None for name, values in lists.items()}
    return axes, {name: value for name, value in (options | scalars).items() if value is not None}


def _compute_spearman(rows: list[dict[str, Any]], option: str) -> float | None:
    values, accuracies = [row[option] for row in rows], [row["accuracy"] for row in rows]
    if isinstance(values[0], str) or len(set(values)) < 2 or len(set(accuracies)) < 2:
        return None
    return float(stats.spearmanr(values, accuracies).statistic)


def _plot_sweep(path: Path, option: str, rows: list[dict[str, Any]], rho: float | None) -> None:
    """Plot the accuracies and the parameter count against one option."""
    rows = sorted(rows, key=lambda row: row[option])
    values = [row[option] for row in rows]
    percents = {key: [100 * row[key] for row in rows] for key in ("accuracy", *BASELINE_NAMES)}
    figure = create_figure(9)
    accuracy_axes, size_axes = figure.subplots(1, 2, sharex=True, width_ratios=[3, 2])
    accuracy_axes.plot(values, percents["accuracy"], "o-k", label="model")
    for baseline in BASELINE_NAMES:
        accuracy_axes.plot(values, percents[baseline], "--", label=baseline)
    # The weak baselines may be clipped, so that small differences stay visible.
    min_percent = min(min(percents[key]) for key in ("accuracy", "stay put", "Markov 2"))
    accuracy_axes.set_ylim(min_percent - 1, max(map(max, percents.values())) + 1)
    accuracy_axes.set_ylabel("validation accuracy, %")
    accuracy_axes.set_title("" if rho is None else f"Spearman's ρ = {rho:.3f}")
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    size_axes.plot(values, [row["parameters"] / 1000 for row in rows], "s-k")
    size_axes.set(ylabel="parameters, thousands", ylim=(0, 1.1 * size_axes.get_ylim()[1]))
    if not isinstance(values[0], str):
        if 0 < 20 * values[0] < values[-1]:  # on a linear axis, the smallest ticks would overlap
            accuracy_axes.set_xscale("log")
            accuracy_axes.minorticks_off()
        accuracy_axes.set_xticks(values, [f"{value:g}" for value in values])
    for axes in (accuracy_axes, size_axes):
        axes.set_xlabel(option.replace("_", " "))
        axes.grid(alpha=0.3)
    save_figure(figure, path)


@devices.translate_oom_errors()
def sweep(
    data: Any,
    output_directory: FilePath,
    *,
    valid: Any = None,
    places: Any = None,
    own_targets: bool = False,
    progress: bool = True,
    **options: Any,
) -> SweepResult:
    """Train one network for each value of each option that is given as a list.

    Finished runs are cached, so repeating an interrupted call resumes it. `data`, `valid`,
    `places` and `progress` are as in `train`, and so are the other exceptions.

    Args:
        output_directory: Receives results.csv, spearman.csv and one plot per varied option.
        own_targets: Whether each run is evaluated on all targets that its window accepts, instead
            of those that every run accepts.
        **options: As in `train`. While one option varies, the other lists are at their defaults.

    Returns:
        One row per run, and each option's rank correlation with the validation accuracy.

    Raises:
        ValueError: No option is a list of values.
        FileExistsError: A table or plot would replace an unrelated file.
    """
    devices.require_single_process("sweep")
    axes, shared_options = _separate_axes(options)
    base, read_options = parse_study_options(shared_options)
    runs = [(name, replace(base, **{name: value})) for name in axes for value in axes[name]]
    check_output_directory(directory := Path(output_directory))
    for name in _CSV_COLUMNS:
        check_replaceable(directory / name, "a sweep's table", _has_expected_header)
    for name in axes:
        check_replaceable(directory / f"{name}.png", "a plot by nextloc-min", is_generated_plot)
    split = read_split(data, valid, base, read_options, places)

    # Only "share" affects the data. One entry, so that a run's peak memory excludes other runs.
    get_data = lru_cache(1)(lambda share: prepare_data(split, replace(base, share=share)))
    # Plan every run first, which also rejects an invalid one early.
    common_history = max(
        create_job(get_data(run_options.share), run_options).min_evaluation_history
        for _, run_options in runs
    )
    rows: list[dict[str, Any]] = []
    for name, run_options in runs:
        logger.info("run %d of %d: %s %s", len(rows) + 1, len(runs), name, vars(run_options)[name])
        min_history = None if own_targets else common_history
        job = create_job(get_data(run_options.share), run_options, min_history)
        rows.append(_create_row(name, measure_run(job, directory, progress)))
        _write_csv(directory / "results.csv", rows)

    spearman = {}
    for name in axes:
        axis_rows = [row for row in rows if row["varied"] == name]
        if (rho := _compute_spearman(axis_rows, name)) is not None:
            spearman[name] = rho
        _plot_sweep(directory / f"{name}.png", name, axis_rows, rho)
    spearman_rows = [{"setting": name, "rho": spearman.get(name)} for name in axes]
    _write_csv(directory / "spearman.csv", spearman_rows)
    return SweepResult(rows, spearman, directory)
