"""Accuracy, calibration error, bootstrap confidence intervals and paging curves.

A rank counts from 1. Rank 0 means that the target is not among the predictions.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

CALIBRATION_BIN_COUNT = 10
MAX_PAGED_CELLS = 16  # the maximum that a paging message may recommend
_RESAMPLE_COUNT = 1000
_PROBABILITY_THRESHOLDS = np.geomspace(1, 1e-4, 161)  # one per point of a model's curve


class Estimate(NamedTuple):
    """A metric's value and its 95% confidence interval."""

    value: float
    low: float
    high: float


def is_in_top_k(ranks: NDArray[Any], k: int | NDArray[Any]) -> NDArray[np.bool_]:
    """Return whether each target is among the first `k` predictions."""
    return np.asarray((ranks > 0) & (ranks <= k))


def compute_accuracy(ranks: NDArray[Any], k: int | NDArray[Any] = 1) -> float:
    """Return the top-k accuracy, from 0 to 1. `k` may differ for each target."""
    return float(np.mean(is_in_top_k(ranks, k)))


def compute_calibration_residuals(
    confidences: NDArray[Any], ranks: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return each top-1 probability's bin, and that probability minus the outcome (0 or 1)."""
    bins = np.minimum(confidences * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1).astype(int)
    return bins, confidences - (ranks == 1)


def compute_calibration_error(confidences: NDArray[Any], ranks: NDArray[Any]) -> float:
    """Return the expected calibration error of the top-1 probabilities `confidences`."""
    bins, residuals = compute_calibration_residuals(confidences, ranks)
    return float(np.abs(np.bincount(bins, residuals)).sum() / len(ranks))


def bootstrap_mean(values: NDArray[Any], groups: NDArray[Any]) -> Estimate:
    """Return the mean of `values`, resampling whole `groups` (integers from 0, such as users)."""
    accumulator = BootstrapAccumulator(int(groups.max()) + 1)
    accumulator.add(groups, {"values": values})
    return accumulator.estimate_mean(accumulator.resample("values"))


class BootstrapAccumulator:
    """Sums per-target values by group, batch by batch, for a bootstrap over the groups.

    Add all batches before the first call to `resample`.
    """

    def __init__(self, group_count: int) -> None:
        self._group_sizes = np.zeros(group_count)
        self._group_sums: dict[Hashable, NDArray[Any]] = {}
        self._weights: NDArray[np.float64] | None = None

    def add(self, groups: NDArray[Any], values_by_key: dict[Any, NDArray[Any]]) -> None:
        group_count = len(self._group_sizes)
        self._group_sizes += np.bincount(groups, minlength=group_count)
        for key, values in values_by_key.items():
            sums = np.bincount(groups, values, group_count)
            self._group_sums[key] = self._group_sums.get(key, 0) + sums

    def get_count(self, key: Hashable) -> int:
        """Return the number of true values added under `key`."""
        return round(float(self._group_sums[key].sum()))

    def resample(self, key: Hashable) -> NDArray[np.float64]:
        """Return the observed sum for `key`, followed by its sum in each resample."""
        return self._resample_groups(self._group_sums[key])

    def estimate_mean(self, sums: NDArray[np.float64]) -> Estimate:
        """Return the mean per target with its percentile interval. `sums` is from `resample`."""
        means = sums / self._resample_groups(self._group_sizes)
        low, high = np.percentile(means[1:], [2.5, 97.5])
        # With very few groups, both percentiles can be on one side of the observed mean.
        return Estimate(float(means[0]), float(min(low, means[0])), float(max(high, means[0])))

    def estimate_calibration_error(self, residual_sums: NDArray[np.float64]) -> Estimate:
        """Return the calibration error. `residual_sums` has a row from `resample` for each bin.

        Noise biases a sum of absolute values upwards, so a percentile interval would be too high.
        The margin is instead the bins' total absolute deviation, which bounds the sum's error.
        """
        means = residual_sums / self._resample_groups(self._group_sizes)
        error = float(np.abs(means[:, 0]).sum())
        margin = float(np.percentile(np.abs(means[:, 1:] - means[:, :1]).sum(axis=0), 95))
        return Estimate(error, max(error - margin, 0), min(error + margin, 1))

    def _resample_groups(self, group_sums: NDArray[Any]) -> NDArray[np.float64]:
        is_present = self._group_sizes > 0
        if self._weights is None:
            count = int(is_present.sum())
            rng = np.random.default_rng(0)
            draws = rng.multinomial(count, [1 / count] * count, _RESAMPLE_COUNT)
            self._weights = np.vstack([np.ones(count), draws])
        return np.asarray(self._weights @ group_sums[is_present])


class PagingCurve(NamedTuple):
    """The hit rate against the mean cells paged, for each list cutoff. Both ascend."""

    cells: list[float]  # mean list length
    hits: list[float]  # fraction of targets that are on their list

    def get_hit_rate(self, cell_count: float) -> float:
        return float(np.interp(cell_count, self.cells, self.hits))

    def get_cell_count(self, hit_rate: float) -> float:
        """Return the mean list length that reaches `hit_rate`, or infinity if none does."""
        is_increase = np.diff(self.hits, prepend=-1) > 0
        cell_counts, hit_rates = np.array(self.cells)[is_increase], np.array(self.hits)[is_increase]
        return float(np.interp(hit_rate, hit_rates, cell_counts, right=np.inf))


def _build_curve(ranks: NDArray[Any], lengths_by_cutoff: Iterable[NDArray[Any]]) -> PagingCurve:
    points = [(np.mean(lengths), compute_accuracy(ranks, lengths)) for lengths in lengths_by_cutoff]
    return PagingCurve(*np.transpose(points).tolist())


def compute_probability_curve(ranks: NDArray[Any], probabilities: NDArray[Any]) -> PagingCurve:
    """Page the top cell, and every other cell whose probability reaches a threshold.

    `probabilities` is (targets, MAX_PAGED_CELLS), descending in each row and padded with 0.
    """
    has_prediction = probabilities[:, 0] > 0
    lengths_by_cutoff = (
        has_prediction + (probabilities[:, 1:] >= threshold).sum(axis=1)
        for threshold in _PROBABILITY_THRESHOLDS
    )
    return _build_curve(ranks, lengths_by_cutoff)


def compute_length_curve(ranks: NDArray[Any], list_lengths: NDArray[Any]) -> PagingCurve:
    """Page the first 1 to MAX_PAGED_CELLS cells of a baseline's list."""
    cutoffs = range(1, MAX_PAGED_CELLS + 1)
    return _build_curve(ranks, (np.minimum(list_lengths, cutoff) for cutoff in cutoffs))
