"""Plots a report: paging, calibration, and accuracy by gap."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

lazy from matplotlib.figure import Figure

from nextloc_min._io import atomic_write
from nextloc_min.errors import require_extra
from nextloc_min.evaluation.metrics import MAX_PAGED_CELLS
from nextloc_min.evaluation.report import REFERENCE_BASELINE, Report

_SOFTWARE_TAG = "nextloc-min"

type LineStyles = dict[str, dict[str, Any]]  # matplotlib keywords by method


def is_generated_plot(path: Path) -> bool:
    with open(path, "rb") as file:  # a PNG's text chunks precede its pixel data
        return f"Software\0{_SOFTWARE_TAG}".encode() in file.read(256)


def save_figure(figure: Figure, path: Path) -> None:
    with atomic_write(path) as file:
        figure.savefig(file, format="png", metadata={"Software": _SOFTWARE_TAG})


def create_figure(width: float, height: float = 3.6) -> Figure:
    require_extra("train", "matplotlib")
    return Figure((width, height), dpi=100, layout="constrained")


def plot_report(report: Report, path: Path) -> None:
    figure = create_figure(11.5, 4.2)
    paging_axes, calibration_axes, gap_axes = figure.subplots(1, 3, width_ratios=[4, 3, 4])
    styles: LineStyles = {"model": {"color": "k", "linewidth": 2.2, "zorder": 3}}
    for index, baseline in enumerate(report.select_baselines()):
        styles[baseline] = {"color": f"C{index}", "linewidth": 1.3}
    if "neighbours" in styles:  # its top-1 accuracy coincides with that of "most recent"
        styles["neighbours"]["dashes"] = (4, 4)
    _plot_paging(paging_axes, report, styles)
    _plot_calibration(calibration_axes, report)
    _plot_accuracy_by_gap(gap_axes, report, styles)
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=len(styles), frameon=False)
    time_status = "given" if report.time_given else "not given"
    figure.suptitle(f"{report.targets:,} targets, target times {time_status}", fontsize="medium")
    save_figure(figure, path)


def _to_percentages(fractions: Iterable[float]) -> list[float]:
    return [100 * fraction for fraction in fractions]


def _plot_paging(axes: Any, report: Report, styles: LineStyles) -> None:
    for method, style in styles.items():
        curve = report.paging[method]
        axes.plot(curve.cells, _to_percentages(curve.hits), label=method, **style)
    reference, title = report.paging[REFERENCE_BASELINE], "Paging"
    hit_rate = reference.hits[-1]
    cell_count = report.paging["model"].get_cell_count(hit_rate)
    if cell_count <= MAX_PAGED_CELLS:
        axes.plot([cell_count, reference.cells[-1]], [100 * hit_rate] * 2, "o:k", markersize=4)
        title += f": {cell_count:.1f} cells for the\nhit rate of the {MAX_PAGED_CELLS} most recent"
    axes.set(xlabel="mean cells paged", ylabel="hit rate, %", title=title)
    axes.set_xticks([1, *range(4, MAX_PAGED_CELLS + 1, 4)])


def _plot_calibration(axes: Any, report: Report) -> None:
    confidences = _to_percentages(row["said"] for row in report.calibration)
    accuracies = _to_percentages(row["right"] for row in report.calibration)
    marker_areas = [8 + 300 * row["targets"] / report.targets for row in report.calibration]
    axes.plot([0, 100], [0, 100], "--", color="grey", linewidth=1)
    axes.scatter(confidences, accuracies, marker_areas, color="k", zorder=3)
    axes.set(xlabel="predicted top-1 probability, %", ylabel="observed accuracy, %")
    axes.set_title("Calibration")


def _plot_accuracy_by_gap(axes: Any, report: Report, styles: LineStyles) -> None:
    gap_slices = report.silences
    axes.set_title("Accuracy by gap")
    if not gap_slices:
        axes.text(0.5, 0.5, "the data has no timestamps", ha="center")
        axes.set(xticks=[], yticks=[])
        return
    labels = [f"{label}\n({row['targets']:,})" for label, row in gap_slices.items()]
    for method, style in styles.items():
        accuracies = _to_percentages(row[method] for row in gap_slices.values())
        axes.plot(labels, accuracies, marker="o", markersize=4, **style)
    axes.set(xlabel="gap since the previous step (target count)", ylabel="top-1 accuracy, %")
    axes.set_ylim(bottom=0)
    axes.tick_params("x", labelsize="small")
