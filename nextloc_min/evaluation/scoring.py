"""Scores a model and the baselines on the same targets."""

from __future__ import annotations

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nextloc_min import _kernel
from nextloc_min.data.paths import Mask, Paths, concatenate_chunks
from nextloc_min.data.split import assign_folds
from nextloc_min.data.windows import Batch, Windows
from nextloc_min.errors import DataError
from nextloc_min.evaluation import metrics
from nextloc_min.evaluation.baselines import BaselineResults, Baselines, CrossFittedBaselines
from nextloc_min.evaluation.report import TOP_K_VALUES, ModelScores, PredictionTable, Report
from nextloc_min.evaluation.spatial_baselines import SpatialBaselines
from nextloc_min.model import Model

# With more people than this, several share a bootstrap group, which gives the same intervals.
_BOOTSTRAP_GROUP_COUNT = 2003
_BATCH_SIZE = 8192  # windows
_PAGING_SAMPLE_SIZE = 50_000  # targets
_MIN_PROBABILITY = 1e-9  # keeps the log loss finite for a target with probability 0
_GAP_UPPER_BOUNDS = {  # seconds
    "to 1 min": 60,
    "to 10 min": 600,
    "to 1 h": 3600,
    "to 6 h": 6 * 3600,
    "to 24 h": 24 * 3600,
    "longer": np.inf,
}
_RANK_METRICS = (*(f"accuracy_at_{k}" for k in TOP_K_VALUES), "mrr")


def _encode_batch(model: Model, batch: Batch, time_given: bool) -> _kernel.CodedWindows:
    if not time_given:
        batch = replace(batch, query_seconds=None)
    return batch.to_coded_windows(len(model.locations))


def score_batch(model: Model, batch: Batch, time_given: bool = False) -> ModelScores:
    """Run the kernel on `batch`, whose first codes must be the model's vocabulary."""
    windows = _encode_batch(model, batch, time_given)
    return ModelScores(*model._runtime.score_targets(windows, batch.targets))


def compute_top_probabilities(
    model: Model, batch: Batch, time_given: bool = False
) -> NDArray[np.float32]:
    """Return each window's top probabilities, descending; 0 if it is rejected."""
    windows = _encode_batch(model, batch, time_given)
    return model._runtime.compute_top_probabilities(windows, metrics.MAX_PAGED_CELLS)


def check_time_given(paths: Paths) -> None:
    if paths.dataset.seconds is None:
        raise DataError(
            "--time-given needs data with timestamps; name the column with --time, "
            "or omit --time-given"
        )


def score_model(
    model: Model,
    paths: Paths,
    baselines: Baselines | CrossFittedBaselines,
    title: str,
    max_windows: int | None = None,
    *,
    min_history: int | None = None,
    time_given: bool = False,
    target_mask: Mask | None = None,
) -> Report:
    """Score the targets of `paths`, whose first ids must be the model's vocabulary.

    `target_mask` has one entry per step of the data set, and restricts the targets.
    """
    if time_given:
        check_time_given(paths)
    spatial_baselines = SpatialBaselines(model, paths.dataset)
    windows = _select_windows(model, paths, min_history, target_mask)
    paths = windows.paths
    by_time = paths.has_few_people
    accumulator = _MetricAccumulator(len(paths.dataset.ids), by_time)
    paging_sample_rate = _PAGING_SAMPLE_SIZE / min(len(windows), max_windows or len(windows))
    rng = np.random.default_rng(0)
    prediction_chunks, paging_chunks = [], defaultdict(list)

    def score_baselines(batch: Batch) -> tuple[BaselineResults, Mask | None]:
        results, is_seen = baselines.score_batch(batch)
        return results | spatial_baselines.score_batch(batch), is_seen

    for batch in windows.iter_batches(_BATCH_SIZE, max_windows):
        with ThreadPoolExecutor(1) as executor:  # the kernel releases the GIL
            pending = executor.submit(score_baselines, batch)
            scores = score_batch(model, batch, time_given)
        results, is_seen = pending.result()
        accumulator.add(batch, scores, results, is_seen)
        prediction_chunks.append((batch.target_indices, *scores))
        is_sampled = rng.random(len(batch.targets)) < paging_sample_rate
        probabilities = compute_top_probabilities(model, batch.select(is_sampled), time_given)
        paging_chunks["model"].append((scores.ranks[is_sampled], probabilities))
        for label, (ranks, list_lengths) in results.items():
            paging_chunks[label].append((ranks[is_sampled], list_lengths[is_sampled]))

    target_indices, *score_columns = concatenate_chunks(prediction_chunks)
    model_chunks = paging_chunks.pop("model")
    curves = {"model": metrics.compute_probability_curve(*concatenate_chunks(model_chunks))}
    for label, chunks in paging_chunks.items():
        curves[label] = metrics.compute_length_curve(*concatenate_chunks(chunks))
    slices = accumulator.compute_slice_accuracies()
    return Report(
        title=title,
        locations_known=len(model.locations),
        locations_met=int(accumulator.is_target.sum()),
        met_and_known=int(accumulator.is_target[: len(model.locations)].sum()),
        targets=len(target_indices),
        history=windows.min_history,
        too_early=len(Windows(paths, 1, 0)) - len(windows),
        refused=accumulator.sums.get_count("rejected"),
        unnamed=accumulator.sums.get_count("unranked"),
        resampled="time block" if by_time else "user" if paths.has_person_ids else "path",
        markov_fitted_on=baselines.fitted_on,
        figures=accumulator.estimate_metrics(),
        slices={label: row for label, row in slices.items() if label not in _GAP_UPPER_BOUNDS},
        silences={label: row for label, row in slices.items() if label in _GAP_UPPER_BOUNDS},
        calibration=accumulator.compute_calibration_bins(),
        paging=curves,
        time_given=time_given,
        prediction_table=PredictionTable(paths, target_indices, ModelScores(*score_columns)),
        validation=model.info()["validation"],
        distillation=model.info().get("distillation", {}),
    )


def _select_windows(
    model: Model, paths: Paths, min_history: int | None, target_mask: Mask | None
) -> Windows:
    if target_mask is not None:
        paths = paths.exclude_targets(~target_mask)
    if paths.dataset.geometry != model.info()["geometry"]:
        paths = replace(paths, dataset=replace(paths.dataset, positions=None))
    if "times" not in model.info()["uses"]:
        paths = replace(paths, dataset=replace(paths.dataset, utc_offsets=None))
    min_history = min_history or (model.window if model.preset == "paper" else 1)
    windows = Windows(paths, model.window, min_history, detailed=True)
    if not len(windows):
        reason = f"no path has more than {min_history} steps (--history)"
        if target_mask is not None:
            reason = f"--targets marks no record with at least {min_history} earlier steps"
        raise DataError(f"{reason}, so there is nothing to predict")
    return windows


def _compute_slice_masks(batch: Batch, is_seen: Mask | None) -> dict[str, Mask]:
    is_stay = batch.targets == batch.windows[:, -1]
    masks = {"stays": is_stay, "moves": ~is_stay}
    if is_seen is not None:
        masks |= {"seen": is_seen, "unseen": ~is_seen}
    if batch.seconds is not None and batch.query_seconds is not None:
        gaps = batch.query_seconds - batch.seconds[:, -1]
        bins = np.searchsorted(list(_GAP_UPPER_BOUNDS.values()), gaps)
        masks |= {label: bins == index for index, label in enumerate(_GAP_UPPER_BOUNDS)}
    return masks


class _MetricAccumulator:
    """Sums each method's outcomes by bootstrap group."""

    def __init__(self, location_count: int, by_time: bool) -> None:
        self.sums = metrics.BootstrapAccumulator(_BOOTSTRAP_GROUP_COUNT)
        self.is_target = np.zeros(location_count, bool)
        self._is_unranked_target = np.zeros(location_count, bool)
        self._by_time = by_time
        self._methods: list[str] = []
        self._slice_labels: list[str] = []

    def add(
        self, batch: Batch, scores: ModelScores, results: BaselineResults, is_seen: Mask | None
    ) -> None:
        ranks_by_method = {"model": scores.ranks}
        ranks_by_method |= {label: result.ranks for label, result in results.items()}
        slice_masks = _compute_slice_masks(batch, is_seen)
        self._methods, self._slice_labels = list(ranks_by_method), list(slice_masks)
        is_unranked = (scores.ranks == 0) & (scores.top_codes >= 0)
        self.is_target[batch.targets] = True
        self._is_unranked_target[batch.targets[is_unranked]] = True

        values: dict[Any, NDArray[Any]] = {
            "rejected": scores.top_codes < 0,
            "unranked": is_unranked,
            "new_location": is_unranked & (scores.target_probabilities > 0),
            "log_loss": -np.log(np.maximum(scores.target_probabilities, _MIN_PROBABILITY)),
            **slice_masks,
        }
        for method, ranks in ranks_by_method.items():
            for k in TOP_K_VALUES:
                values[method, f"accuracy_at_{k}"] = metrics.is_in_top_k(ranks, k)
            values[method, "mrr"] = (ranks > 0) / np.maximum(ranks, 1)
            for label, in_slice in slice_masks.items():
                values[method, label] = values[method, "accuracy_at_1"] & in_slice
        bins, residuals = metrics.compute_calibration_residuals(
            scores.top_probabilities, scores.ranks
        )
        for index in range(metrics.CALIBRATION_BIN_COUNT):
            in_bin = values["bin_size", index] = bins == index
            values["bin_hits", index] = values["model", "accuracy_at_1"] & in_bin
            values["bin_residual", index] = residuals * in_bin
        self.sums.add(assign_folds(batch, _BOOTSTRAP_GROUP_COUNT, self._by_time), values)

    def estimate_metrics(self) -> dict[str, dict[str, metrics.Estimate]]:
        sums = self.sums
        estimates = {
            method: {
                name: sums.estimate_mean(sums.resample((method, name))) for name in _RANK_METRICS
            }
            for method in self._methods
        }
        # The probability of "a new location" is divided equally among all such target locations.
        new_location_count = max(int(self._is_unranked_target.sum()), 1)
        penalty = sums.resample("new_location") * np.log(new_location_count)
        bin_indices = range(metrics.CALIBRATION_BIN_COUNT)
        residual_sums = np.array([sums.resample(("bin_residual", index)) for index in bin_indices])
        estimates["model"]["log_loss"] = sums.estimate_mean(sums.resample("log_loss") + penalty)
        estimates["model"]["calibration_error"] = sums.estimate_calibration_error(residual_sums)
        return estimates

    def compute_calibration_bins(self) -> list[dict[str, float]]:
        rows = []
        for index in range(metrics.CALIBRATION_BIN_COUNT):
            if size := self.sums.get_count(("bin_size", index)):
                accuracy = self.sums.get_count(("bin_hits", index)) / size
                mean_residual = float(self.sums.resample(("bin_residual", index))[0]) / size
                rows.append({"targets": size, "said": accuracy + mean_residual, "right": accuracy})
        return rows

    def compute_slice_accuracies(self) -> dict[str, dict[str, float]]:
        return {
            label: {"targets": size}
            | {method: self.sums.get_count((method, label)) / size for method in self._methods}
            for label in self._slice_labels
            if (size := self.sums.get_count(label))
        }
