"""The history and Markov baselines. This module counts transitions, and the kernel ranks."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from nextloc_min import _kernel
from nextloc_min.data.paths import Codes, Mask, Paths, concatenate_chunks
from nextloc_min.data.split import assign_folds
from nextloc_min.data.windows import Batch, Windows
from nextloc_min.evaluation.metrics import is_in_top_k

BASELINE_NAMES = ("stay put", "most frequent", "Markov 1", "Markov 2")  # those shown in studies
_HISTORY_LABELS = ("stay put", "previous place", "most recent", "most frequent", "own Markov")
_MARKOV_LABELS = ("Markov 1", "Markov 2")
_SEEN_SUFFIX_LENGTH = 5  # a window is "seen" if a training window ends in the same 5 locations
_FOLD_COUNT = 5
_FIT_BATCH_SIZE = 1 << 21  # windows

type CountMatrix = Any  # scipy.sparse.csr_array of int64
type Entries = tuple[NDArray[Any], ...]  # each distinct pair and target, and its count
type BaselineResults = dict[str, BaselineResult]  # by label


class BaselineResult(NamedTuple):
    """The outcome of one baseline for each window."""

    ranks: NDArray[Any]  # of the target, from 1; 0 if it is not on the list
    list_lengths: NDArray[Any]


def _label_results(labels: tuple[str, ...], columns: Codes) -> BaselineResults:
    """`columns` has the ranks and the list lengths of each baseline."""
    pairs = columns.T.reshape(len(labels), 2, len(columns))
    return {label: BaselineResult(*pair) for label, pair in zip(labels, pairs, strict=True)}


def score_history_baselines(windows: Codes, targets: Codes, location_count: int) -> BaselineResults:
    columns = _kernel.rank_by_history(_kernel.CodedWindows(windows), targets, location_count)
    return _label_results(_HISTORY_LABELS, columns)


def _encode_last_pairs(windows: Codes) -> NDArray[np.int64]:
    """Pack each window's last two locations in one key, which is negative if there is only one."""
    previous = windows[:, -2] if windows.shape[1] > 1 else np.full(len(windows), -1)
    return previous.astype(np.int64) * 2**31 + windows[:, -1]


def _hash_suffixes(windows: Codes) -> NDArray[np.uint64]:
    hashes = np.zeros(len(windows), np.uint64)
    for column in windows[:, -_SEEN_SUFFIX_LENGTH:].T.astype(np.uint64):
        hashes = (hashes ^ hashes >> np.uint64(29) ^ column) * np.uint64(0x9E3779B97F4A7C15)
    return hashes


def _count_pair_transitions(
    pairs: NDArray[Any], targets: NDArray[Any], counts: NDArray[Any], location_count: int
) -> tuple[NDArray[np.int64], CountMatrix]:
    """Return the distinct pairs and a row of target counts for each, plus an empty last row."""
    distinct_pairs, rows = np.unique(pairs, return_inverse=True)
    shape = (len(distinct_pairs) + 1, location_count)
    return distinct_pairs, sparse.csr_array((counts, (rows, targets)), shape)


class _MarkovCounts:
    """The first- and second-order transition counts."""

    def __init__(self, entry_chunks: list[Entries], location_count: int) -> None:
        pairs, targets, counts = concatenate_chunks([(np.zeros(0, np.int64),) * 3, *entry_chunks])
        shape, is_pair = (location_count, location_count), pairs >= 0
        self.first_order = sparse.csr_array((counts, (pairs % 2**31, targets)), shape)
        pairs, self.second_order = _count_pair_transitions(
            pairs[is_pair], targets[is_pair], counts[is_pair], location_count
        )
        self._pairs = np.append(pairs, 2**63 - 1)  # a sentinel, for the empty row of unseen pairs
        self._first_arrays, self._second_arrays = (
            [array.astype(np.int64) for array in (matrix.indptr, matrix.indices, matrix.data)]
            for matrix in (self.first_order, self.second_order)
        )

    def find_pair_rows(self, windows: Codes) -> NDArray[np.intp]:
        pairs = _encode_last_pairs(windows)
        rows = np.searchsorted(self._pairs, pairs)
        return np.where(self._pairs[rows] == pairs, rows, len(self._pairs) - 1)

    def rank_targets(self, windows: Codes, targets: Codes) -> Codes:
        first_rows, second_rows = windows[:, -1], self.find_pair_rows(windows)
        arrays = first_rows, *self._first_arrays, second_rows, *self._second_arrays
        return _kernel.rank_by_markov(arrays, targets)


def _count_entries(batch: Batch, location_count: int) -> Entries:
    ones = np.ones(len(batch.targets), np.int64)
    pairs, counts = _count_pair_transitions(
        _encode_last_pairs(batch.windows), batch.targets, ones, location_count
    )
    entries = counts.tocoo()
    return pairs[entries.row], entries.col, entries.data


class Baselines:
    """Baselines fitted on training paths, limited to the model's window length."""

    fitted_on = "the training data"

    def __init__(self, train: Paths, window: int) -> None:
        self._location_count = len(train.dataset.ids)
        entry_chunks, hash_chunks = [], [np.zeros(0, np.uint64)]
        for batch in Windows(train, min(window, _SEEN_SUFFIX_LENGTH)).iter_batches(_FIT_BATCH_SIZE):
            hash_chunks.append(np.unique(_hash_suffixes(batch.windows)))
            entry_chunks.append(_count_entries(batch, self._location_count))
        self.markov = _MarkovCounts(entry_chunks, self._location_count)
        self._seen_hashes = np.unique(np.concatenate(hash_chunks))

    def score_windows(self, windows: Codes, targets: Codes) -> BaselineResults:
        results = score_history_baselines(windows, targets, self._location_count)
        return results | _label_results(_MARKOV_LABELS, self.markov.rank_targets(windows, targets))

    def score_batch(self, batch: Batch) -> tuple[BaselineResults, Mask | None]:
        """Return the baselines' results, and which windows occur in the training data."""
        hashes, seen = _hash_suffixes(batch.windows), self._seen_hashes
        is_seen = np.searchsorted(seen, hashes, "right") > np.searchsorted(seen, hashes)
        return self.score_windows(batch.windows, batch.targets), is_seen

    def compute_accuracies(self, windows: Windows) -> dict[str, float]:
        """Return the top-1 accuracy of each baseline in BASELINE_NAMES."""
        hit_counts = dict.fromkeys(BASELINE_NAMES, 0)
        for batch in windows.iter_batches():
            results = self.score_windows(batch.windows, batch.targets)
            for label in BASELINE_NAMES:
                hit_counts[label] += int(is_in_top_k(results[label].ranks, 1).sum())
        return {label: count / len(windows) for label, count in hit_counts.items()}


class CrossFittedBaselines:
    """Baselines without training data: each fold is scored by a fit to the other folds."""

    fitted_on = (
        f"the evaluated data by {_FOLD_COUNT}-fold cross-fitting "
        "(pass --train for stronger baselines)"
    )

    def __init__(self, paths: Paths, window: int) -> None:
        self._by_time, self._location_count = paths.has_few_people, len(paths.dataset.ids)
        entry_chunks = []
        for batch in Windows(paths, min(window, 2)).iter_batches(_FIT_BATCH_SIZE):
            folds = assign_folds(batch, _FOLD_COUNT, self._by_time)
            for fold in range(_FOLD_COUNT):
                entries = _count_entries(batch.select(folds == fold), self._location_count)
                entry_chunks.append((fold, entries))
        self._markov_by_fold = [
            _MarkovCounts([x for fold, x in entry_chunks if fold != held_out], self._location_count)
            for held_out in range(_FOLD_COUNT)
        ]

    def score_batch(self, batch: Batch) -> tuple[BaselineResults, Mask | None]:
        windows, targets = batch.windows, batch.targets
        columns = np.zeros((len(targets), 2 * len(_MARKOV_LABELS)), np.int32)
        folds = assign_folds(batch, _FOLD_COUNT, self._by_time)
        for fold, markov in enumerate(self._markov_by_fold):
            in_fold = folds == fold
            columns[in_fold] = markov.rank_targets(windows[in_fold, -2:], targets[in_fold])
        results = score_history_baselines(windows, targets, self._location_count)
        return results | _label_results(_MARKOV_LABELS, columns), None
