"""Detects duplicate records: under two user ids, or in both training and held-out data.

A trace is all steps of one user, and a visit is a run of steps at one location. Only locations
are compared, so a duplicate is detected whatever its user id and timestamps. Different people
also share routes, so a match counts only if its surprisal is too high for a coincidence.
Surprisal is in bits, estimated from how often each visit follows the two preceding visits.

All functions take paths as they were read, before any split.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from scipy.sparse import coo_array
lazy from scipy.sparse.csgraph import connected_components

from nextloc_min.data.paths import Codes, Indices, Mask, Paths
from nextloc_min.errors import DataError

# A short or stationary trace that this many users share is a common pattern, not a duplicate.
_MIN_COMMON_TRACE_USERS = 5
_MAX_SHORT_TRACE_STEPS = 5
# A held-out trace of this many visits that is also in training is a duplicate at any surprisal.
_MIN_LONG_TRACE_VISITS = 24
# Added to the count of each pair of visits. The next visit then has a surprisal of 3 bits if it
# is unique, and of 0 if it has followed the pair 8 times.
_PAIR_PSEUDOCOUNT = 7
# Bits that a duplicate needs above the expected maximum of a coincidental match. On taxi trips,
# where the longest coincidental match has 26 bits, a span needs 38.
_SPAN_MARGIN_BITS = 8
_TRACE_MARGIN_BITS = 3
# Above this fraction of held-out steps in duplicate spans, shorter matches count as duplicates.
_OVERLAP_THRESHOLD = 0.01
# Above this fraction of held-out steps, the rest probably contains undetected short duplicates.
_MAX_DUPLICATE_FRACTION = 0.5

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 divided by the golden ratio; odd

type Hashes = NDArray[np.uint64]


def _mix_hashes(values: NDArray[Any]) -> Hashes:
    hashes = values.astype(np.uint64)
    for _ in range(2):
        hashes *= _HASH_MULTIPLIER
        hashes ^= hashes >> np.uint64(32)
    return hashes


def _find_first_occurrences(keys: NDArray[Any]) -> NDArray[np.int32]:
    """Return, for each key, the index of the first equal key."""
    order = np.argsort(keys).astype(np.int32)
    keys = keys[order]
    starts_group = np.ones(len(keys), bool)
    starts_group[1:] = keys[1:] != keys[:-1]
    group_minima = np.minimum.reduceat(order, np.flatnonzero(starts_group))
    first_indices = np.empty_like(order)
    first_indices[order] = group_minima[np.cumsum(starts_group) - 1]
    return first_indices


def _count_occurrences(keys: Hashes, is_counted: Mask) -> NDArray[np.int32]:
    """Return, for each key, the number of counted keys that equal it, but at least 1."""
    first_indices = _find_first_occurrences(keys)
    counts = np.bincount(first_indices[is_counted], minlength=len(keys)).astype(np.int32)
    return np.maximum(counts[first_indices], 1)


def _get_trace_starts(paths: Paths) -> Indices:
    return np.asarray(paths.begin[np.diff(paths.people, prepend=-1) != 0])


class _TraceIndex:
    """Traces as sequences of visits, with a constant-time hash of any span of visits."""

    def __init__(self, steps: Codes, trace_starts: Indices) -> None:
        starts_visit = np.ones(len(steps) + 1, bool)
        starts_visit[1:-1] = steps[1:] != steps[:-1]
        starts_visit[trace_starts] = True
        # Visit v spans steps _step_offsets[v:v + 2]; trace t spans visits visit_offsets[t:t + 2].
        self._step_offsets = np.flatnonzero(starts_visit)
        trace_bounds = np.append(trace_starts, len(steps))
        self.visit_offsets = np.searchsorted(self._step_offsets, trace_bounds)
        self.step_counts = np.diff(trace_bounds)  # (traces,)
        self.visit_counts = np.diff(self.visit_offsets)  # (traces,)
        trace_indices = np.arange(len(trace_starts), dtype=np.int32)
        self._trace_of_visit = np.repeat(trace_indices, self.visit_counts)

        visits = _mix_hashes(np.diff(self._step_offsets) << 32 | steps[self._step_offsets[:-1]])
        # Hashes of the two preceding visits, and of those with the visit itself.
        self._pair_hashes = self._shift_visits(_mix_hashes(self._shift_visits(visits)) + visits)
        self._triple_hashes = _mix_hashes(_mix_hashes(self._pair_hashes) + visits)
        # A polynomial rolling hash, modulo 2**64.
        self._powers = np.cumprod(np.full(len(visits), _HASH_MULTIPLIER))
        terms = self._triple_hashes * self._powers
        self._prefix_hashes = np.cumulative_sum(terms, include_initial=True)
        self.trace_hashes = self._hash_spans(self.visit_offsets[:-1], self.visit_offsets[1:])
        # One specific span of `loose_threshold_bits` recurs about once by coincidence. No span
        # at all of `strict_threshold_bits` is expected to.
        self.loose_threshold_bits = int(np.log2(len(visits)))
        self.strict_threshold_bits = int(2 * np.log2(len(visits))) + _SPAN_MARGIN_BITS

    def _shift_visits(self, values: Hashes) -> Hashes:
        """Return the value of each preceding visit, or 0 at the start of a trace."""
        shifted = np.roll(values, 1)
        shifted[self.visit_offsets[:-1]] = 0
        return shifted

    def _hash_spans(self, begin: NDArray[Any], end: NDArray[Any]) -> Hashes:
        differences = self._prefix_hashes[end] - self._prefix_hashes[begin]
        return np.asarray(differences * self._powers[::-1][begin])

    def compute_cumulative_surprisal(self, is_reference_trace: Mask) -> Indices:
        """Return (visits + 1,) prefix sums of bits, with frequencies from the reference traces."""
        is_counted = is_reference_trace[self._trace_of_visit]
        odds = _count_occurrences(self._pair_hashes, is_counted) + _PAIR_PSEUDOCOUNT
        odds //= _count_occurrences(self._triple_hashes, is_counted)
        bits = np.log2(odds, dtype=np.float32).astype(np.int8)
        return np.cumulative_sum(bits, dtype=np.int64, include_initial=True)

    def find_repeated_spans(
        self, cumulative_bits: Indices, min_bits: int, source_count: int
    ) -> tuple[Mask, NDArray[np.int32]]:
        """Find spans of `min_bits` or more that repeat one of the first `source_count` traces.

        Returns a mask of their steps, and (N, 2) pairs of a trace and its earlier source trace.
        """
        # For each visit, the shortest span that ends there and reaches `min_bits`.
        begin = np.searchsorted(cumulative_bits, cumulative_bits[1:] - min_bits, "right") - 1
        last = np.flatnonzero(begin >= self.visit_offsets[self._trace_of_visit]).astype(np.int32)
        begin = begin[last].astype(np.int32)
        traces = self._trace_of_visit[last]
        sources = traces[_find_first_occurrences(self._hash_spans(begin, last + 1))]
        is_repeat = sources < np.minimum(traces, source_count)
        # A span's hash covers the two preceding visits, so they are repeated too.
        begin = np.maximum(begin[is_repeat] - 2, self.visit_offsets[traces[is_repeat]])
        coverage_changes = np.bincount(begin, minlength=len(self._step_offsets))
        coverage_changes -= np.bincount(last[is_repeat] + 1, minlength=len(self._step_offsets))
        step_mask = np.repeat(np.cumsum(coverage_changes[:-1]) > 0, np.diff(self._step_offsets))
        pairs = np.unique(traces[is_repeat].astype(np.int64) << 32 | sources[is_repeat])
        return step_mask, np.column_stack(np.divmod(pairs, 2**32)).astype(np.int32)


def _label_components(edges: NDArray[np.int32], node_count: int) -> NDArray[np.int32]:
    """Number the connected components from 0, in order of their first node."""
    graph = coo_array((np.ones(len(edges), bool), tuple(edges.T)), (node_count, node_count))
    labels = connected_components(graph, directed=False)[1]
    return np.unique(_find_first_occurrences(labels), return_inverse=True)[1].astype(np.int32)


def merge_duplicate_users(paths: Paths) -> tuple[Paths, Mask]:
    """Merge users who share records into one person. Also return the mask of duplicate steps."""
    index = _TraceIndex(paths.dataset.steps, _get_trace_starts(paths))
    trace_count = len(index.trace_hashes)
    traces = np.arange(trace_count, dtype=np.int32)
    originals = _find_first_occurrences(index.trace_hashes)
    is_trivial = (index.step_counts <= _MAX_SHORT_TRACE_STEPS) | (index.visit_counts == 1)
    is_common = np.bincount(originals)[originals] >= _MIN_COMMON_TRACE_USERS
    originals = np.where(is_trivial & is_common, traces, originals)
    is_duplicate, span_pairs = index.find_repeated_spans(
        index.compute_cumulative_surprisal(originals == traces),
        index.strict_threshold_bits,
        trace_count,
    )
    is_duplicate |= np.repeat(originals != traces, index.step_counts)
    if not is_duplicate.any():
        return paths, is_duplicate
    edges = np.vstack([np.column_stack([traces, originals]), span_pairs])
    people = _label_components(edges, trace_count)[np.unique(paths.people, return_inverse=True)[1]]
    return replace(paths, people=people).select(np.argsort(people, kind="stable")), is_duplicate


def find_training_overlap(train: Paths, held_out: Paths, data_name: str) -> Mask:
    """Return which steps of `held_out` repeat `train`. Both must use the same location codes."""
    train_starts, train_step_count = _get_trace_starts(train), len(train.dataset.steps)
    train_count = len(train_starts)
    index = _TraceIndex(
        np.concatenate([train.dataset.steps, held_out.dataset.steps]),
        np.append(train_starts, train_step_count + _get_trace_starts(held_out)),
    )
    hashes = index.trace_hashes
    cumulative_bits = index.compute_cumulative_surprisal(np.arange(len(hashes)) < train_count)

    def find_span_repeats(min_bits: int) -> Mask:
        step_mask, _ = index.find_repeated_spans(cumulative_bits, min_bits, train_count)
        return step_mask[train_step_count:]

    trace_bits = np.diff(cumulative_bits[index.visit_offsets])
    is_distinctive = trace_bits >= np.log2(train_count) + _TRACE_MARGIN_BITS
    is_distinctive |= index.visit_counts >= _MIN_LONG_TRACE_VISITS
    # Two identical sets of traces are no coincidence, however short the traces are.
    is_distinctive |= np.array_equal(np.sort(hashes[:train_count]), np.sort(hashes[train_count:]))
    is_repeated_trace = is_distinctive & (_find_first_occurrences(hashes) < train_count)
    in_repeated_trace = np.repeat(is_repeated_trace, index.step_counts)[train_step_count:]
    in_repeated_span = find_span_repeats(index.strict_threshold_bits)
    if np.mean(in_repeated_span & ~in_repeated_trace) > _OVERLAP_THRESHOLD:
        in_repeated_span = find_span_repeats(index.loose_threshold_bits)
    is_repeat = in_repeated_trace | in_repeated_span
    if is_repeat.mean() > _MAX_DUPLICATE_FRACTION:
        raise DataError(
            f"{data_name} repeats the training data in {is_repeat.sum():,} of its "
            f"{len(is_repeat):,} steps (the limit is {_MAX_DUPLICATE_FRACTION:.0%}), which would "
            "inflate the metrics; use held-out records, such as other users or a later period"
        )
    return np.asarray(is_repeat)
