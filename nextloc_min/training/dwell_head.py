"""Trains the dwell head, which predicts the time remaining at the current location.

It is a discrete-time hazard model: for each duration bin, it outputs the log odds that a user who
has not yet left leaves within that bin.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from nextloc_min import _kernel
from nextloc_min.data.paths import Indices, Mask, Paths
from nextloc_min.training.config import Arrays
from nextloc_min.training.dataset import CompactCollator
from nextloc_min.training.job import TrainingJob
from nextloc_min.training.step import AdamW, create_linear_scheduler

_MAX_WINDOWS = 60_000
_MAX_ITERATIONS = 1500
_BATCH_SIZE = 256
_LEARNING_RATE = 0.02
_WEIGHT_DECAY = 0.05


def compute_dwell_times(paths: Paths, step_indices: Indices) -> tuple[NDArray[np.int64], Mask]:
    """Return the seconds from each step to the next move, and whether that move is observed.

    If the path ends first, as at a gap, the duration is right-censored: it is a lower bound.
    """
    steps, seconds = paths.dataset.steps, paths.dataset.seconds
    assert seconds is not None
    moves = np.append(np.flatnonzero(steps[1:] != steps[:-1]) + 1, len(steps))
    next_moves = moves[np.searchsorted(moves, step_indices, "right")]
    sorted_ends = np.sort(paths.end)
    path_ends = sorted_ends[np.searchsorted(sorted_ends, step_indices, "right")]
    durations = seconds[np.minimum(next_moves, path_ends - 1)] - seconds[step_indices]
    return durations, next_moves < path_ends


def _extract_last_steps(job: TrainingJob) -> tuple[Tensor, Indices]:
    """Return the features and the index of each sampled window's last step."""
    assert isinstance(job.collator, CompactCollator)
    rng, features, step_indices = np.random.default_rng(job.plan.options.seed), [], []
    for batch in job.train_windows.iter_batches(1024, _MAX_WINDOWS):
        candidates = job.collator.collate(replace(batch, query_seconds=None), rng).candidates
        assert candidates is not None
        features.append(candidates.step_features[:, -1].cpu().clone())
        step_indices.append(batch.target_indices - 1)
    return torch.cat(features), np.concatenate(step_indices)


def _fit_hazard(features: Tensor, events: Tensor, risk_mask: Tensor, iterations: int) -> Arrays:
    # Standardize the features. The epsilon bounds the gain on a nearly constant one.
    mean, std = features.mean(0), features.std(0, correction=0) + 0.03
    features = (features - mean) / std
    hidden = nn.Linear(features.shape[1], _kernel.DWELL_HIDDEN_SIZE)
    hazard = nn.Linear(_kernel.DWELL_HIDDEN_SIZE, events.shape[1])
    with torch.no_grad():  # initialize to the marginal hazard
        hazard.weight.zero_()
        hazard.bias.copy_(((events.sum(0) + 0.01) / (risk_mask.sum(0) + 1)).logit())
    layers = nn.ModuleDict({"hidden": hidden, "hazard": hazard})
    optimizer = AdamW(layers.parameters(), _LEARNING_RATE, weight_decay=_WEIGHT_DECAY, fused=True)
    scheduler = create_linear_scheduler(optimizer, iterations)
    for _ in range(iterations):
        rows = torch.randint(len(features), (_BATCH_SIZE,))
        logits = hazard(hidden(features[rows]).relu())
        loss = functional.binary_cross_entropy_with_logits(logits, events[rows], risk_mask[rows])
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        scheduler.step()
    with torch.no_grad():  # fold the standardization into the first layer
        hidden.weight.div_(std)
        hidden.bias.sub_(hidden.weight @ mean)
    return {f"stay.{name}": weights.numpy() for name, weights in layers.state_dict().items()}


def fit_dwell_head(job: TrainingJob) -> Arrays:
    """Return the head's tensors, or none if the data has no times or no observed move."""
    if "times" not in job.plan.config.feature_groups:
        return {}
    features, step_indices = _extract_last_steps(job)
    durations, is_observed = compute_dwell_times(job.train_windows.paths, step_indices)
    if not is_observed.any():
        return {}
    # The edges are observed durations, so predictions can be exact for fixed-interval records.
    # The exponent allocates more bins to long durations than uniform quantiles would.
    quantiles = 1 - np.linspace(1, 0, _kernel.DWELL_BIN_COUNT + 2)[1:-1] ** 1.5
    edges = np.clip(np.quantile(durations[is_observed], quantiles, method="lower"), 0, 2**31 - 1)
    survived_bin_counts = np.where(
        is_observed, np.searchsorted(edges, durations), np.searchsorted(edges, durations, "right")
    )[:, None]
    bins = np.arange(len(edges))
    events = (bins == survived_bin_counts) & is_observed[:, None]
    risk_mask = (bins < survived_bin_counts) | events
    # Small data sets get fewer iterations, to limit overfitting.
    iterations = min(job.plan.schedule.iterations, _MAX_ITERATIONS, len(features) // 4)
    torch.manual_seed(job.plan.options.seed)
    tensors = _fit_hazard(
        features, torch.tensor(events).float(), torch.tensor(risk_mask).float(), iterations
    )
    return tensors | {"stay.seconds": edges}
