"""Collation, augmentation and sampling. A batch depends only on seed, rank and iteration."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nextloc_min import _kernel
from nextloc_min.data.paths import Codes, Coordinates, Mask
from nextloc_min.data.split import assign_folds
from nextloc_min.data.windows import Batch, Windows
from nextloc_min.schema.step_rule import StepRule
from nextloc_min.training.config import Arrays, MaskingRates, NetworkConfig
from nextloc_min.training.transitions import FOLD_COUNT

# A catalog becomes outdated, so each fold treats this fraction of its locations as unknown.
_CATALOG_DROPOUT = 0.05
_ATTENTION_ROWS_PER_MODE = sum(_kernel.ATTENTION_FACTORS.values())
_HANDOVER_VISIT_COUNT = 16  # the visits that a base station receives about a new user
_MAX_EVALUATION_LOGITS = 2**22  # per batch
_MAX_GPU_WORKER_COUNT = 4  # feature threads per process; a CPU needs only one


class Candidates(NamedTuple):
    """The kernel's features of B windows, which have C candidates in total.

    V candidates are visited: they occur in their window. The windows with times have S steps. A
    prior is a location's probability under the mixture component "any known location".
    """

    step_features: Tensor  # (B, steps, features)
    features: dict[str, Tensor]  # (C, features) by scorer input
    codes: Tensor  # (C,)
    embedding_indices: Tensor | None  # (C,)
    priors: Tensor  # (C,)
    window_indices: Tensor  # (C,)
    columns: Tensor  # (C,) index among the window's candidates
    max_per_window: int
    visited_indices: Tensor  # (V,) into the candidates
    ages: Tensor  # (V, ages) 1 at each age where the window has this location
    has_query_time: Tensor  # (V,)
    attention_rows: Tensor  # (S, factors)
    steps_by_row: tuple[Tensor, Tensor]  # the inverse: (S x factors,) steps, and each row's offset
    attention_candidates: Tensor  # (S,) into the visited candidates
    target_priors: Tensor  # (B,)
    max_prior: tuple[int, float]  # the code with the highest prior, and that prior


class Inputs(NamedTuple):
    embedding_indices: Tensor  # (B, steps)
    targets: Tensor  # (B,) location codes
    candidates: Candidates | None = None  # for the compact network
    window_indices: Tensor | None = None  # (B,) of the paper network's training windows


def _to_tensor(device: torch.device, array: NDArray[Any]) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def _mask_inputs(batch: Batch, rates: MaskingRates, rng: np.random.Generator) -> tuple[Batch, Mask]:
    """Return the masked batch, and which rows keep the positions of unknown locations.

    Masking lets one compact network serve callers with any subset of the inputs.
    """

    def sample_rows(probability: float) -> Mask:
        return rng.random(len(batch.targets)) < probability

    is_ids_only = sample_rows(rates.ids_only)
    if batch.seconds is not None and batch.query_seconds is not None:
        seconds = np.where(is_ids_only[:, None], _kernel.NO_TIME, batch.seconds)
        query_times = np.where(sample_rows(rates.query_time), _kernel.NO_TIME, batch.query_seconds)
        batch = replace(batch, seconds=seconds, query_seconds=query_times)
    if batch.fixes is not None:
        is_masked = (is_ids_only & ~sample_rows(rates.fixes)) | sample_rows(rates.fixes)
        fixes = np.where(is_masked[:, None, None], _kernel.NO_POSITION, batch.fixes)
        batch = replace(batch, fixes=fixes)
    return batch, ~(is_ids_only | sample_rows(rates.positions))


@dataclass
class PaperCollator:
    """Converts batches to the paper network's inputs."""

    config: NetworkConfig
    device: torch.device

    def collate(self, batch: Batch) -> Inputs:
        windows, targets = batch.windows.astype(np.int64), batch.targets.astype(np.int64)
        return Inputs(_to_tensor(self.device, windows), _to_tensor(self.device, targets))

    def iter_evaluation_batches(
        self, windows: Windows, max_windows: int | None, masked: bool = False
    ) -> Iterator[tuple[Inputs, int]]:
        """Yield each batch's inputs, and the number of its windows that the network rejects."""
        location_count = self.config.location_count
        batch_size = min(max(_MAX_EVALUATION_LOGITS // location_count, 16), 2048)
        for batch in windows.iter_batches(batch_size, max_windows):
            is_accepted = batch.is_fully_known(location_count)
            yield self.collate(batch.select(is_accepted)), int((~is_accepted).sum())


@dataclass
class CompactCollator:
    """Extracts features with the kernel, so that they are identical to those at inference."""

    config: NetworkConfig
    device: torch.device
    masking: MaskingRates
    fold_tables: list[Arrays]  # one that excludes each fold, then one of all the data
    positions: Coordinates
    catalog_codes: NDArray[np.intp]
    rule: StepRule
    folds_by_time: bool

    def __post_init__(self) -> None:
        self._folds = [self._load_fold(fold) for fold in range(len(self.fold_tables))]

    def _load_fold(self, fold: int) -> _kernel.FoldStatistics:
        tables, positions = self.fold_tables[fold], self.positions
        location_count, is_complete = self.config.location_count, fold == len(self.fold_tables) - 1
        # Exclude locations that occur only in the held-out fold, to prevent target leakage.
        is_eligible = np.full(location_count, is_complete)
        is_eligible[np.flatnonzero(tables["people"])] = True
        is_eligible[self.catalog_codes] = True
        if len(self.catalog_codes) and not is_complete:
            is_dropped = np.random.default_rng(fold + 1).random(location_count) < _CATALOG_DROPOUT
            is_eligible &= ~is_dropped
            positions = np.where(is_dropped[:, None], _kernel.NO_POSITION, positions)
        header = json.dumps(self.config.create_header(tables, self.rule, "float32"))
        entries = tables["keys"], tables["sizes"], tables["places"], tables["counts"]
        return _kernel.FoldStatistics(header, *entries, tables["people"], positions, is_eligible)

    def _truncate_windows(self, batch: Batch, rng: np.random.Generator) -> Batch:
        row_count, width = batch.windows.shape
        lengths = ((width + 1) ** rng.random(row_count)).astype(int)  # log-uniform in [1, width]
        padding = (width - lengths) * (rng.random(row_count) < self.masking.truncation)
        is_padding = np.arange(width) < padding[:, None]
        batch = replace(batch, windows=np.where(is_padding, -1, batch.windows))
        if "times" not in self.config.feature_groups or self.rule.slot:
            return batch
        is_handover = rng.random(row_count) < self.masking.handover
        return batch.truncate_to_visits(_HANDOVER_VISIT_COUNT, is_handover)

    def collate(
        self, batch: Batch, rng: np.random.Generator | None = None, training: bool = False
    ) -> Inputs:
        """With `rng`, mask optional inputs at random. `training` adds the other augmentations."""
        folds: Codes = np.full(len(batch.targets), len(self._folds) - 1, np.int32)
        has_positions, training_rng = None, rng if training else None
        if training_rng is not None:
            folds = assign_folds(batch, FOLD_COUNT, self.folds_by_time)
            batch = self._truncate_windows(batch, training_rng)
        if rng is not None:
            batch, has_positions = _mask_inputs(batch, self.masking, rng)
        coded_windows = batch.to_coded_windows(self.config.location_count, has_positions)
        features = _kernel.extract_features(self._folds, folds, coded_windows, batch.targets)
        candidates = self._collate_candidates(features, training_rng)
        rnn_codes = batch.windows[:, -self.config.rnn_step_count :]
        targets = _to_tensor(self.device, batch.targets.astype(np.int64))
        return Inputs(self._to_embedding_indices(rnn_codes, training_rng), targets, candidates)

    def _to_embedding_indices(self, codes: Codes, rng: np.random.Generator | None) -> Tensor:
        unknown_index = self.config.location_count
        is_unknown = (codes < 0) | (codes > unknown_index)
        if rng is not None:
            is_unknown |= rng.random(codes.shape, np.float32) < self.masking.embedding
        return _to_tensor(self.device, np.where(is_unknown, unknown_index, codes).astype(np.int64))

    def _collate_candidates(
        self, features: _kernel.TrainingBatch, rng: np.random.Generator | None
    ) -> Candidates:
        # The kernel concatenates the rows of all windows, and reports their counts per window.
        counts, batch_size = features.counts, len(features.counts)
        candidate_counts, visited_counts, step_counts = counts.T
        window_indices = np.repeat(np.arange(batch_size), candidate_counts)
        visited_windows = np.repeat(np.arange(batch_size), visited_counts)
        candidate_offsets, visited_offsets, step_offsets = (counts.cumsum(0) - counts).T
        candidate_count, visited_count = len(window_indices), len(visited_windows)
        # Each attended step has the index of its candidate, then one table row per factor.
        attention = features.attention_indices.reshape(-1, 1 + len(_kernel.ATTENTION_FACTORS))
        # A window with a query time uses the rows of the second attention mode.
        has_steps, has_query_time = step_counts > 0, np.zeros(batch_size, bool)
        first_rows = attention[step_offsets[has_steps], 1]
        has_query_time[has_steps] = first_rows >= _ATTENTION_ROWS_PER_MODE
        rows = attention[:, 1:].astype(np.uint16).ravel()  # numpy sorts 16 bits in linear time
        row_sizes = np.bincount(rows, minlength=2 * _ATTENTION_ROWS_PER_MODE)
        steps = np.argsort(rows, kind="stable") // len(_kernel.ATTENTION_FACTORS)
        embedding_indices = None
        if self.config.embedding_size:
            embedding_indices = self._to_embedding_indices(features.codes, rng)
        scorer_inputs = {
            "candidates": features.candidate_features,
            "geography": features.geography_features,
            "fixes": features.fix_features,
        }
        to_tensor = partial(_to_tensor, self.device)
        return Candidates(
            step_features=to_tensor(
                features.step_features.reshape(batch_size, self.config.rnn_step_count, -1)
            ),
            features={
                name: to_tensor(values.reshape(candidate_count, -1))
                for name, values in scorer_inputs.items()
                if len(values)
            },
            codes=to_tensor(features.codes.astype(np.int64)),
            embedding_indices=embedding_indices,
            priors=to_tensor(features.priors),
            window_indices=to_tensor(window_indices),
            columns=to_tensor(np.arange(candidate_count) - candidate_offsets[window_indices]),
            max_per_window=int(candidate_counts.max()),
            visited_indices=to_tensor(
                np.arange(visited_count) + (candidate_offsets - visited_offsets)[visited_windows]
            ),
            ages=to_tensor(features.ages.reshape(visited_count, -1)),
            has_query_time=to_tensor(has_query_time[visited_windows]),
            attention_rows=to_tensor(np.ascontiguousarray(attention[:, 1:])),
            steps_by_row=(to_tensor(steps), to_tensor(row_sizes.cumsum() - row_sizes)),
            attention_candidates=to_tensor(
                attention[:, 0] + np.repeat(visited_offsets, step_counts)
            ),
            target_priors=to_tensor(features.target_priors),
            max_prior=self._folds[-1].top_prior,
        )

    def iter_evaluation_batches(
        self, windows: Windows, max_windows: int | None, masked: bool = False
    ) -> Iterator[tuple[Inputs, int]]:
        """No window is rejected. The inputs have no query times, unless `masked` as in training."""
        rng = np.random.default_rng(0)
        for batch in windows.iter_batches(512, max_windows):
            if masked:
                yield self.collate(batch, rng), 0
            else:
                yield self.collate(replace(batch, query_seconds=None)), 0


type BatchCollator = PaperCollator | CompactCollator


@dataclass
class BatchSampler:
    """Shuffles the windows in each epoch, and shards each batch across the processes.

    The paper network's windows are gathered on the device, so a GPU never waits for the host.
    The compact network's features are built ahead by worker threads.
    """

    collator: BatchCollator
    windows: Windows
    batch_size: int
    seed: int
    rank: int = 0
    world_size: int = 1

    def __post_init__(self) -> None:
        self._epoch, self._permutation = -1, torch.empty(0)
        self._index_device = torch.device("cpu")
        if isinstance(self.collator, PaperCollator):
            device = self._index_device = self.collator.device
            self._steps = _to_tensor(device, self.windows.paths.dataset.steps)
            self._cumulative_counts = _to_tensor(device, self.windows.cumulative_counts)
            self._path_ends = _to_tensor(device, self.windows.paths.end)
            self._step_offsets = torch.arange(-self.windows.width, 1, device=device)
            return
        device, core_count = self.collator.device, (os.cpu_count() or 1) // self.world_size
        is_gpu = device.type == "cuda"
        self._worker_count = max(min(core_count - 1, _MAX_GPU_WORKER_COUNT), 1) if is_gpu else 1
        # Each thread has its own current GPU, on which pinning memory creates a context.
        initializer = partial(torch.cuda.set_device, device) if is_gpu else None
        self._executor = ThreadPoolExecutor(self._worker_count, initializer=initializer)
        self._prefetched: dict[int, Future[Inputs]] = {}

    def fetch_inputs(self, iteration: int) -> Inputs:
        """Return the inputs of `iteration`, and start to build those of the following ones."""
        if isinstance(self.collator, PaperCollator):
            return self.load_inputs(self.sample_indices(iteration), iteration)
        self._prefetched = {
            later: self._prefetched.get(later)
            or self._executor.submit(self.load_inputs, self.sample_indices(later), later)
            for later in range(iteration, iteration + self._worker_count + 2)
        }
        return self._prefetched.pop(iteration).result()

    def sample_indices(self, iteration: int) -> Tensor:
        """Return the indices of this process's windows in `iteration`."""
        window_count, shard_size = len(self.windows), max(self.batch_size // self.world_size, 2)
        epoch, batch_index = divmod(iteration, max(window_count // self.batch_size, 1))
        if epoch != self._epoch:
            permutation = np.arange(window_count, dtype=np.int32)
            np.random.default_rng([self.seed, 0, epoch]).shuffle(permutation)
            # Repeat the windows if there are too few to fill this process's shard.
            permutation = np.resize(permutation, max(window_count, (self.rank + 1) * shard_size))
            self._epoch, self._permutation = epoch, _to_tensor(self._index_device, permutation)
        start = batch_index * self.batch_size + self.rank * shard_size
        start = min(start, len(self._permutation) - shard_size)
        return self._permutation[start : start + shard_size]

    def load_inputs(self, indices: Tensor, iteration: int) -> Inputs:
        indices = indices.long()
        if isinstance(self.collator, CompactCollator):
            rng = np.random.default_rng([self.seed, 1 + self.rank, iteration])
            return self.collator.collate(self.windows.take(indices.numpy()), rng, training=True)
        # The same indexing as Windows.take.
        paths = torch.searchsorted(self._cumulative_counts, indices, right=True)
        target_indices = self._path_ends[paths] - self._cumulative_counts[paths] + indices
        codes = self._steps[target_indices[:, None] + self._step_offsets].long()
        return Inputs(codes[:, :-1], codes[:, -1], window_indices=indices)
