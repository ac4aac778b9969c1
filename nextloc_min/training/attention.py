"""Attention over a user's history, weighted by each step's time relative to the query time.

The kernel's time features assign each step one table row per factor. A head's weight for the step
is the product of its entries in those rows, so the table stores log weights.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.linalg import block_diag
from torch import Tensor, nn
from torch.nn import functional

from nextloc_min import _kernel
from nextloc_min.training.config import SECONDS_PER_DAY
from nextloc_min.training.dataset import Candidates

HEAD_COUNT = _kernel.ATTENTION_HEAD_COUNT
_FACTOR_SIZES = _kernel.ATTENTION_FACTORS  # rows per factor
_MIN_INITIAL_LOG_WEIGHT = -5.0  # below this, gradients would be too small to learn from
_ATTENTION_LR_SCALE = 4  # the table must move further than the other weights
# A matching step has an initial weight of 4, so that a single one clearly affects log(1 + sum).
_MATCH_LOG_WEIGHT = np.log(4)

type LogWeights = NDArray[np.float64]
type HeadPrior = dict[str, LogWeights]  # by factor; an omitted factor has log weight 0


def _log_gaussian(distance: NDArray[np.floating], sigma: float) -> LogWeights:
    log_weights = np.maximum(-0.5 * (distance / sigma) ** 2, _MIN_INITIAL_LOG_WEIGHT)
    return np.asarray(log_weights, np.float64)


def _log_circular_gaussian(row_count: int, offset_hours: float, sigma: float) -> LogWeights:
    """Select steps whose time of day is about `offset_hours` after the query's."""
    hours = np.arange(row_count) * 24 / row_count
    return _log_gaussian((hours + offset_hours + 12) % 24 - 12, sigma)


def _create_decay_prior(time_constant_days: float) -> HeadPrior:
    seconds = 2 ** (np.arange(_FACTOR_SIZES["elapsed"]) / 2)  # rows are half an octave apart
    log_weights = -seconds / SECONDS_PER_DAY / time_constant_days
    return {"elapsed": np.maximum(log_weights, _MIN_INITIAL_LOG_WEIGHT)}


def _create_mask_prior(factor: str, row_mask: NDArray[np.bool_]) -> HeadPrior:
    return {factor: np.where(row_mask, 0, _MIN_INITIAL_LOG_WEIGHT / 2)}


def _create_head_priors(has_query_time: bool) -> list[HeadPrior]:
    """Initialize each head as a heuristic, such as "same time of day on the same weekday"."""
    day_rows = np.arange(_FACTOR_SIZES["day_of_week"])
    transition_rows = np.arange(_FACTOR_SIZES["transition_type"])
    predecessor_rows = np.arange(_FACTOR_SIZES["predecessor_time"])
    # A day_of_week row is the age in days modulo 7, plus 7 if both days are working days or both
    # are weekend days. Odd transition_type rows are steps that followed the current location.
    same_weekday = _create_mask_prior("day_of_week", day_rows % 7 == 0)
    same_day_type = _create_mask_prior("day_of_week", day_rows >= 7)
    after_current = _create_mask_prior("transition_type", transition_rows % 2 == 1)
    if has_query_time:
        time_priors = [(0, 0.5), (0, 1.5), (0, 3.5)]
        # Row 15 is a gap equal to the time from the last step to the query.
        predecessor_weights = _log_gaussian(predecessor_rows - 15.0, 2)
    else:
        time_priors = [(1, 1), (5, 2.5), (13, 4)]
        predecessor_weights = np.append(
            _log_circular_gaussian(len(predecessor_rows) - 1, 0, 1.5), _MIN_INITIAL_LOG_WEIGHT
        )
    narrow, medium, wide = (
        {"time_of_day": _log_circular_gaussian(_FACTOR_SIZES["time_of_day"], offset, sigma)}
        for offset, sigma in time_priors
    )
    predecessor_time = {"predecessor_time": predecessor_weights}
    return [
        narrow,
        medium,
        wide,
        medium | _create_decay_prior(7),
        narrow | same_weekday,
        wide | same_weekday,
        same_weekday,
        medium | same_day_type,
        same_day_type | _create_decay_prior(30),
        _create_decay_prior(0.25),
        _create_decay_prior(2),
        _create_decay_prior(14),
        after_current | medium,
        predecessor_time,
        after_current | predecessor_time,
        after_current | _create_decay_prior(14),
    ]


def _create_initial_table() -> LogWeights:
    """Return (modes x rows, heads) log weights."""
    blocks = []
    for has_query_time in (False, True):
        priors = _create_head_priors(has_query_time)
        for factor, row_count in _FACTOR_SIZES.items():
            block = np.column_stack([prior.get(factor, np.zeros(row_count)) for prior in priors])
            blocks.append(block + _MATCH_LOG_WEIGHT * (factor == "transition_type"))
    return np.concatenate(blocks)


def _create_smoothing_matrix() -> NDArray[np.float64]:
    """Share updates between adjacent rows of each continuous factor, within one mode."""
    blocks = []
    for factor, row_count in _FACTOR_SIZES.items():
        distance = abs(np.subtract.outer(np.arange(row_count), np.arange(row_count)))
        if factor == "time_of_day":
            distance = np.minimum(distance, row_count - distance)
        is_categorical = factor in ("day_of_week", "transition_type")
        block = np.eye(row_count) if is_categorical else np.exp(-distance / 2)
        blocks.append(block / block.sum(axis=1, keepdims=True))
    return np.asarray(block_diag(*blocks))


def _approx_log2p1(sums: Tensor) -> Tensor:
    """Approximate log2(1 + sums) / 3, exactly as the kernel does."""
    shifted = 1 + sums
    exponent = shifted.detach().log2().floor()
    return (exponent + shifted * torch.exp2(-exponent) - 1) / 3


class _SumTableRows(torch.autograd.Function):
    """`embedding_bag`, with the inverse indices given. That saves a sixth of a training step."""

    @staticmethod
    def forward(context: Any, table: Tensor, candidates: Candidates) -> Tensor:
        context.steps_by_row = candidates.steps_by_row
        return functional.embedding_bag(candidates.attention_rows, table, mode="sum")

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        steps, offsets = context.steps_by_row
        return functional.embedding_bag(steps, gradient, offsets, mode="sum"), None


class Attention(nn.Module):
    initial_table: Tensor
    smoothing: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("initial_table", torch.tensor(_create_initial_table()).float())
        smoothing = torch.tensor(_create_smoothing_matrix()).float()
        self.register_buffer("smoothing", smoothing, persistent=False)
        self.delta = nn.Parameter(torch.zeros_like(self.initial_table))

    def compute_table(self) -> Tensor:
        limit = _kernel.MAX_ATTENTION_LOGIT
        deltas = self.smoothing @ self.delta.view(-1, len(self.smoothing), HEAD_COUNT)
        table = self.initial_table + _ATTENTION_LR_SCALE * deltas.flatten(0, 1)
        return table.clamp(-limit, limit)

    @torch.no_grad()
    def round_to_float16(self) -> None:
        """Round the table to the precision of the model file."""
        self.initial_table.copy_(self.compute_table().half())
        self.delta.zero_()

    def forward(self, candidates: Candidates, batch_size: int) -> Tensor:
        """Return (V, 2 x heads) features of the V visited candidates."""
        window_indices = candidates.window_indices[candidates.visited_indices]
        weights = _SumTableRows.apply(self.compute_table(), candidates).exp()
        sums = weights.new_zeros(len(window_indices), HEAD_COUNT)
        sums.index_add_(0, candidates.attention_candidates, weights)
        # The epsilon prevents division by zero for a window without times.
        totals = weights.new_full((batch_size, HEAD_COUNT), 1e-6)
        totals.index_add_(0, window_indices, sums)
        return torch.cat([_approx_log2p1(sums), sums / totals.index_select(0, window_indices)], 1)
