"""Counts the transition tables with noise, omitting entries that too few people support."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from nextloc_min import _kernel
from nextloc_min.data.noise import perturb_visitor_counts, perturb_weights
from nextloc_min.data.paths import concatenate_chunks
from nextloc_min.data.split import assign_folds
from nextloc_min.data.windows import Windows
from nextloc_min.training.config import Arrays

# A training window uses tables that exclude its own fold, as the final tables exclude a new window.
# Otherwise the tables would contain every target, and the network would overfit to them.
# The fold index FOLD_COUNT excludes nothing.
FOLD_COUNT = 16

_MAX_SAMPLED_WINDOWS = 5_000_000  # bounds the memory
_MIN_VISITOR_COUNT = 8  # a lower noisy count is mostly noise, which its logarithm would amplify
_LOCATION_BITS = _kernel.LOCATION_BITS
_LOCATION_MASK = (1 << _LOCATION_BITS) - 1  # an entry's target, or a key's current location
# When the table is pruned, the priorities in a dwell row (keyed by the time spent at a location)
# are scaled by whether its most frequent target is a move. This adds about 0.3 points of accuracy
# on the simulated city.
_MOVE_PRIORITY_SCALE = 4
_STAY_PRIORITY_SCALE = 0.25


class TableBudget(NamedTuple):
    max_entries: int | None  # overrides max_bytes
    max_bytes: int
    bytes_per_entry: int
    bytes_per_row: int


def _find_second_largest(weights: NDArray[Any], items: NDArray[Any], count: int) -> NDArray[Any]:
    """Return each item's second largest weight, or 1 if it has only one. `items` is sorted."""
    order = np.lexsort((-weights, items))
    second_indices = np.flatnonzero(np.arange(len(items)) - np.searchsorted(items, items) == 1)
    second_largest = np.ones(count, weights.dtype)
    second_largest[items[second_indices]] = weights[order[second_indices]]
    return second_largest


class _FoldCounts:
    """Weighted item counts, from which one fold can be excluded.

    A contributor is a (person, fold) pair, encoded as person * FOLD_COUNT + fold. `cap_top_weight`
    caps an item's largest contribution at its second largest, which hides one person's frequency.
    """

    def __init__(
        self,
        items: NDArray[Any],
        contributors: NDArray[Any],
        item_count: int,
        cap_top_weight: bool = False,
    ) -> None:
        shape = item_count, int(contributors.max(initial=0)) + 1
        ones = np.ones(len(items), np.float32)
        counts = sparse.csr_array((ones, (items, contributors)), shape).tocoo()
        item, (person, fold) = counts.row, np.divmod(counts.col, FOLD_COUNT)
        is_first_of_person = (np.diff(item, prepend=-1) != 0) | (np.diff(person, prepend=-1) != 0)
        is_only_fold = is_first_of_person & np.append(is_first_of_person[1:], True)
        # The square root prevents one frequent contributor from outweighing many people.
        weights = np.sqrt(counts.data)
        if cap_top_weight:
            weights = np.minimum(weights, _find_second_largest(weights, item, item_count)[item])
        shape = item_count, FOLD_COUNT + 1
        self._fold_weights = sparse.csc_array((weights, (item, fold)), shape)
        self._single_fold_people = sparse.csc_array(
            (np.ones(is_only_fold.sum()), (item[is_only_fold], fold[is_only_fold])), shape
        )
        self._total_weights = self._fold_weights.sum(axis=1)
        self._total_people = np.bincount(item[is_first_of_person], minlength=item_count)

    def count_people(self, excluded_fold: int) -> NDArray[Any]:
        excluded = self._single_fold_people[:, [excluded_fold]].toarray().ravel()
        return np.asarray(self._total_people - excluded)

    def sum_weights(self, excluded_fold: int) -> NDArray[Any]:
        excluded = self._fold_weights[:, [excluded_fold]].toarray().ravel()
        return np.asarray(self._total_weights - excluded)


def _saturate_to_uint16(counts: NDArray[Any]) -> NDArray[np.uint16]:
    return np.asarray(np.minimum(np.rint(counts), 2**16 - 1), np.uint16)


class _TransitionCounts:
    """The unpruned tables. An entry packs a row index and a target location into one integer."""

    def __init__(
        self,
        windows: Windows,
        ids: Sequence[Any],
        folds_by_time: bool,
        min_people: int,
        secret: bytes,
    ) -> None:
        location_count, transitions, visits = len(ids), [], []
        for batch in windows.iter_batches(max_windows=_MAX_SAMPLED_WINDOWS):
            folds = assign_folds(batch, FOLD_COUNT, folds_by_time)
            contributors = batch.people.astype(np.int64) * FOLD_COUNT + folds
            keys, targets = _kernel.compute_transition_updates(
                batch.to_coded_windows(location_count), batch.targets, location_count
            )
            has_key, is_known = keys != _kernel.NO_KEY, batch.targets < location_count
            key_contributors = np.repeat(contributors, has_key.sum(axis=1))
            transitions.append((keys[has_key], targets[has_key], key_contributors))
            visits.append((batch.targets[is_known], contributors[is_known]))
        keys, targets, contributors = concatenate_chunks(transitions)
        visited_locations, visitors = concatenate_chunks(visits)
        del transitions, visits
        self._min_people, self._secret = min_people, secret
        self._keys, rows = np.unique(keys, return_inverse=True)
        self._entries, items = np.unique(rows << _LOCATION_BITS | targets, return_inverse=True)
        self._entry_counts = _FoldCounts(items, contributors, len(self._entries), min_people > 1)
        visit_counts = _FoldCounts(visited_locations, visitors, location_count)
        counts = np.array([visit_counts.count_people(fold) for fold in range(FOLD_COUNT + 1)])
        is_known = counts >= min_people
        if min_people > 1:
            is_known[FOLD_COUNT] = True  # a stored 0 would be an exact count
            counts = np.maximum(perturb_visitor_counts(secret, counts, ids), _MIN_VISITOR_COUNT)
        self._visitor_counts = _saturate_to_uint16(counts * is_known)

    def _select_entries(self, fold: int, priority_threshold: float) -> tuple[NDArray[Any], ...]:
        """Return the entries, weights and priorities above the threshold, excluding `fold`."""
        weights = self._entry_counts.sum_weights(fold)
        people = self._entry_counts.count_people(fold)
        is_supported = (people >= self._min_people) & (weights > 0)
        entries, weights = self._entries[is_supported], weights[is_supported]
        if self._min_people > 1:  # before sorting and pruning, which would reveal exact weights
            weights = np.maximum(perturb_weights(self._secret, weights, people[is_supported]), 1)
        order = np.lexsort((-weights, entries >> _LOCATION_BITS))
        entries, weights = entries[order], weights[order]
        rows = entries >> _LOCATION_BITS
        keys, row_starts = self._keys[rows], np.searchsorted(rows, rows)
        top_is_move = (entries[row_starts] ^ keys.astype(np.int64)) & _LOCATION_MASK != 0
        dwell_scales = np.where(top_is_move, _MOVE_PRIORITY_SCALE, _STAY_PRIORITY_SCALE)
        priorities = weights * np.where(keys >= _kernel.FIRST_DWELL_KEY, dwell_scales, 1)
        # Break ties; otherwise every entry that equals the threshold would be pruned.
        priorities += 1e-9 * (rows % 1000)
        fits_row = np.arange(len(rows)) - row_starts < _kernel.MAX_ROW_ENTRIES
        is_selected = fits_row & (priorities > priority_threshold)
        return entries[is_selected], weights[is_selected], priorities[is_selected]

    def find_priority_threshold(self, budget: TableBudget) -> float:
        entries, _, priorities = self._select_entries(FOLD_COUNT, 0)
        order, max_entries = np.argsort(-priorities, kind="stable"), budget.max_entries
        if max_entries is None:
            byte_counts = np.full(len(entries), budget.bytes_per_entry)
            first_of_row = np.unique(entries[order] >> _LOCATION_BITS, return_index=True)[1]
            byte_counts[first_of_row] += budget.bytes_per_row
            max_entries = int(np.searchsorted(np.cumsum(byte_counts), budget.max_bytes, "right"))
        if not max_entries:
            return np.inf
        return float(priorities[order[max_entries]]) if len(priorities) > max_entries else 0

    def build_tables(self, fold: int, priority_threshold: float) -> Arrays:
        entries, weights, _ = self._select_entries(fold, priority_threshold)
        rows, row_sizes = np.unique(entries >> _LOCATION_BITS, return_counts=True)
        return {
            "keys": self._keys[rows],
            "sizes": row_sizes.astype(np.uint8),
            "places": (entries & _LOCATION_MASK).astype(np.int32),
            "counts": _saturate_to_uint16(weights),
            "people": self._visitor_counts[fold],
        }


def count_fold_tables(
    windows: Windows,
    ids: Sequence[Any],
    folds_by_time: bool,
    min_people: int,
    secret: bytes,
    budget: TableBudget,
) -> list[Arrays]:
    """Return the tables that exclude each fold, then those of all the data, pruned to `budget`.

    `ids` are the visited locations. Unless `min_people` is 1, every table has noise of the same
    scale, so the network trains on counts like those that it reads at inference.
    """
    counts = _TransitionCounts(windows, ids, folds_by_time, min_people, secret)
    priority_threshold = counts.find_priority_threshold(budget)
    return [counts.build_tables(fold, priority_threshold) for fold in range(FOLD_COUNT + 1)]
