"""The result of an evaluation, as text and as JSON."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nextloc_min._io import format_table
from nextloc_min._modelfile.header import format_distillation
from nextloc_min.data.paths import Indices, Paths
from nextloc_min.evaluation.metrics import MAX_PAGED_CELLS, Estimate, PagingCurve

REFERENCE_BASELINE = "most recent"  # the paging strategy that mobile networks use
TOP_K_VALUES = (1, 5, 10)
_PAGING_BUDGETS = (2, 4, 8, MAX_PAGED_CELLS)  # mean list lengths shown in the text

# Plain values and None, or codes and the ids that they index. The code -1 is a null.
type EncodedColumn = tuple[NDArray[Any], list[Any] | None]


class ModelScores(NamedTuple):
    """One value per window. A rejected window has rank 0, top code -1 and probabilities 0."""

    ranks: NDArray[np.int32]
    target_probabilities: NDArray[np.float32]
    top_codes: NDArray[np.int32]
    top_probabilities: NDArray[np.float32]


class PredictionTable(NamedTuple):
    """Stores codes, at 24 bytes per target, and decodes them on demand."""

    paths: Paths
    target_indices: Indices  # into Dataset.steps
    scores: ModelScores

    def encode_columns(self) -> dict[str, EncodedColumn]:
        paths, indices, scores = self
        dataset = paths.dataset
        order = np.argsort(paths.begin, kind="stable")
        path_indices = order[np.searchsorted(paths.begin[order], indices, "right") - 1]
        columns: dict[str, EncodedColumn] = {"user": (paths.people[path_indices], None)}
        if dataset.user_ids is not None and paths.user_indices is not None:
            columns["user"] = paths.user_indices[path_indices], dataset.user_ids.tolist()
        if dataset.seconds is not None:
            columns["time"] = dataset.seconds[indices].astype("datetime64[s]"), None
        ids = dataset.ids.tolist()
        return columns | {
            "previous": (dataset.steps[indices - 1], ids),
            "target": (dataset.steps[indices], ids),
            "predicted": (scores.top_codes, ids),
            "probability": (scores.top_probabilities, None),
            "target_rank": (scores.ranks, None),
            # For an unranked target, the kernel returns the probability of any new location.
            "target_probability": (scores.target_probabilities * (scores.ranks > 0), None),
        }


@dataclass(frozen=True)
class Report:
    """The metrics of a model and the baselines. `str(report)` is the printed report.

    A method is "model" or a baseline's label. Accuracies are fractions from 0 to 1. The field
    names, except `prediction_table`, are also the JSON keys, so they cannot change.
    """

    title: str  # describes the evaluated data
    locations_known: int  # the vocabulary size
    locations_met: int  # distinct target locations
    met_and_known: int  # those of them that are in the vocabulary
    targets: int
    history: int  # the minimum number of steps before a target
    too_early: int  # steps with a shorter history, which are not scored
    refused: int  # windows that the model rejects; counted as misses
    unnamed: int  # targets in neither the vocabulary nor the window; counted as misses
    resampled: str  # the unit of the bootstrap
    markov_fitted_on: str
    figures: dict[str, dict[str, Estimate]]  # by method, then by metric
    slices: dict[str, dict[str, float]]  # "targets" and each method's top-1 accuracy, by slice
    silences: dict[str, dict[str, float]]  # the same, by the gap since the previous step
    # For each bin of top-1 probability: "targets", the mean ("said") and the accuracy ("right").
    calibration: list[dict[str, float]]
    paging: dict[str, PagingCurve]  # by method
    time_given: bool
    prediction_table: PredictionTable = field(repr=False, compare=False)
    validation: dict[str, float]  # top-1 accuracy by method, from the model file
    left_out: dict[str, int] = field(default_factory=dict)  # excluded steps, by reason
    of_training: bool = False  # produced by `train`, so `validation` is of the same data set
    chose_weights: bool = False  # the evaluated data is the validation data
    distillation: dict[str, dict[str, Any]] = field(default_factory=dict)  # from the model file

    def get_accuracies(self) -> dict[str, float]:
        """Return the top-1 accuracy by method."""
        return {method: metrics["accuracy_at_1"].value for method, metrics in self.figures.items()}

    def predictions(self) -> dict[str, NDArray[Any]]:
        """Return one row per target, as columns that `pandas.DataFrame` accepts.

        Returns:
            Arrays named user, time (if the data has times), previous, target, predicted,
            probability, target_rank and target_probability.
        """
        return {
            name: values if ids is None else np.array([*ids, None], object)[values]
            for name, (values, ids) in self.prediction_table.encode_columns().items()
        }

    def as_dict(self) -> dict[str, Any]:
        """Return the JSON-serializable report that `--json` prints.

        Returns:
            The attributes, the model's metrics, and the first two lines of the text as "verdict"
            and "paging_verdict".
        """
        return {
            "verdict": self._format_verdict(),
            "paging_verdict": format_paging_summary(self.paging),
            **{metric: estimate.value for metric, estimate in self.figures["model"].items()},
            **{name: value for name, value in vars(self).items() if name != "prediction_table"},
            "figures": {
                method: {metric: estimate._asdict() for metric, estimate in metrics.items()}
                for method, metrics in self.figures.items()
            },
            "paging": {method: curve._asdict() for method, curve in self.paging.items()},
        }

    def select_baselines(self) -> list[str]:
        """Return the baselines to display: the standard ones, and the best at each list length."""
        labels = [method for method in self.figures if method != "model"]
        standard = (REFERENCE_BASELINE, "own Markov", "neighbours")
        selected = [label for label in standard if label in labels]
        selected += [
            max(labels, key=lambda label: self.paging[label].get_hit_rate(budget))
            for budget in (1, *_PAGING_BUDGETS)
        ]
        return list(dict.fromkeys(selected))

    def __str__(self) -> str:
        footer = (
            f"Parentheses give 95% bootstrap confidence intervals, resampled by {self.resampled}. "
            f"Markov 1 and 2 are fitted on {self.markov_fitted_on}."
        )
        tables = [self._format_metrics(), self._format_paging(), self._format_slices()]
        if self.distillation:
            tables.append(format_distillation(self.distillation))
        return "\n\n".join([self._format_header(), *tables, footer])

    def _format_verdict(self) -> str:
        accuracies = self.get_accuracies()
        warning = _format_baseline_win(accuracies, "on this data")
        if self.of_training:
            warning = _format_baseline_win(self.validation, "on validation") or warning
        if warning:
            return warning
        model_accuracy = accuracies.pop("model")
        best = max(accuracies, key=accuracies.__getitem__)
        return (
            f"Top-1 accuracy: {model_accuracy:.2%} for the model, {accuracies[best]:.2%} for the "
            f"best baseline ({best})."
        )

    def _format_header(self) -> str:
        lines = [self._format_verdict(), format_paging_summary(self.paging), f"Data: {self.title}"]
        lines += [f"Left out: {count:,} {reason}." for reason, count in self.left_out.items()]
        if self.chose_weights:
            lines.append(
                "This validation data selected the weights, so the model's metrics are optimistic. "
                "For unbiased metrics, run `evaluate` on other data."
            )
        warning = _format_baseline_win(
            self.validation, "on the validation data of its training run"
        )
        if warning and not self.of_training:
            lines.append(warning)
        time_note = ", with target times given" if self.time_given else ""
        skipped_steps = "step" if self.history == 1 else f"{self.history} steps"
        lines += [
            f"Targets: {self.targets:,}{time_note}. Not scored: the first {skipped_steps} of each "
            f"path ({self.too_early:,} in total).",
            f"Locations: the model knows {self.locations_known:,}, including "
            f"{self.met_and_known:,} of the {self.locations_met:,} distinct target locations.",
            f"Counted as misses: {self.refused:,} windows that the model rejects, and "
            f"{self.unnamed:,} targets at locations that it cannot predict.",
        ]
        return "\n".join(lines)

    def _format_metrics(self) -> str:
        rows = [["method", *(f"top-{k}, %" for k in TOP_K_VALUES), "MRR"]]
        for method, metrics in self.figures.items():
            accuracies = [metrics[f"accuracy_at_{k}"] for k in TOP_K_VALUES]
            cells = [_format_estimate(accuracy, scale=100, decimals=1) for accuracy in accuracies]
            rows.append([method, *cells, _format_estimate(metrics["mrr"])])
        metrics = self.figures["model"]
        return (
            f"{format_table(rows)}\nModel: log loss {_format_estimate(metrics['log_loss'])}, "
            f"calibration error {_format_estimate(metrics['calibration_error'])}"
        )

    def _format_paging(self) -> str:
        rows = [["hit rate, %, by mean cells paged", *map(str, _PAGING_BUDGETS)]]
        for method in ("model", *self.select_baselines()):
            hit_rates = map(self.paging[method].get_hit_rate, _PAGING_BUDGETS)
            rows.append([method, *(f"{100 * hit_rate:.1f}" for hit_rate in hit_rates)])
        return format_table(rows)

    def _format_slices(self) -> str:
        columns = self.slices | self.silences
        rows = [
            ["top-1 accuracy, %", *columns],
            ["targets", *(f"{column['targets']:,}" for column in columns.values())],
        ]
        for method in ("model", *self.select_baselines()):
            rows.append([method, *(f"{100 * column[method]:.1f}" for column in columns.values())])
        note = "\nColumns named by a duration group the targets by the gap since the previous step."
        return format_table(rows) + (note if self.silences else "")


def format_paging_summary(curves: dict[str, PagingCurve]) -> str:
    reference = curves[REFERENCE_BASELINE]
    cell_count = curves["model"].get_cell_count(reference.hits[-1])
    comparison = f"The model needs {cell_count:.1f} cells on average for the same hit rate."
    if cell_count == np.inf:
        comparison = "The model does not reach that hit rate."
    return (
        f"Paging: a list of up to {MAX_PAGED_CELLS} most recent cells has a hit rate of "
        f"{reference.hits[-1]:.1%} with {reference.cells[-1]:.1f} cells on average. {comparison}"
    )


def _format_estimate(estimate: Estimate, scale: int = 1, decimals: int = 3) -> str:
    value, low, high = (f"{scale * number:.{decimals}f}" for number in estimate)
    return f"{value} ({low} to {high})"


def _format_baseline_win(accuracies: dict[str, float], context: str) -> str | None:
    best = max(accuracies, key=accuracies.__getitem__, default="")
    if not best or accuracies[best] <= accuracies.get("model", 1):
        return None
    return (
        f"A baseline beats this model {context}: {best} has a top-1 accuracy of "
        f"{accuracies[best]:.2%}, the model {accuracies['model']:.2%}."
    )
