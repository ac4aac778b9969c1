"""Windows of consecutive steps and their targets, extracted from paths in batches."""

from __future__ import annotations

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nextloc_min import _kernel
from nextloc_min.data.paths import Codes, Coordinates, Indices, Mask, Paths

_FIX_COUNT = 3  # a model reads the fixes of this many latest steps


@dataclass(frozen=True)
class Batch:
    """N windows and their targets."""

    windows: Codes  # (N, width) oldest first, padded on the left with -1
    targets: Codes  # (N,)
    people: Codes  # (N,)
    target_indices: Indices  # (N,) into Dataset.steps
    # Set only in detailed batches, and only if the data has them.
    seconds: NDArray[np.int64] | None = None  # (N, width) on the last step's clock
    query_seconds: NDArray[np.int64] | None = None  # (N,) the targets' times
    fixes: NDArray[np.int32] | None = None  # (N, 3, 2) of the latest steps, newest first
    location_positions: Coordinates | None = None  # (locations, 2)

    def select(self, selector: NDArray[Any]) -> Batch:
        """Select rows by a mask or by indices."""
        columns = {
            name: values[selector]
            for name, values in vars(self).items()
            if values is not None and name != "location_positions"
        }
        return replace(self, **columns)

    def truncate_to_visits(self, max_visits: int, row_mask: Mask | bool = True) -> Batch:
        """Reduce the masked rows to the first step of their last `max_visits` visits, and no fixes.

        That is the history that a base station receives at a handover.
        """
        rows = np.flatnonzero(np.broadcast_to(row_mask, len(self.windows)))
        windows, seconds, fixes = copy(self.windows), copy(self.seconds), copy(self.fixes)
        starts_visit = (np.diff(windows[rows], prepend=-1) != 0) & (windows[rows] >= 0)
        remaining_visits = np.cumsum(starts_visit[:, ::-1], axis=1)[:, ::-1]
        is_retained = starts_visit & (remaining_visits <= max_visits)
        order = np.argsort(is_retained, axis=1, kind="stable")
        windows[rows] = np.take_along_axis(np.where(is_retained, windows[rows], -1), order, 1)
        if seconds is not None:
            seconds[rows] = np.take_along_axis(seconds[rows], order, 1)
        if fixes is not None:
            fixes[rows] = _kernel.NO_POSITION
        return replace(self, windows=windows, seconds=seconds, fixes=fixes)

    def to_coded_windows(
        self, vocabulary_size: int, position_mask: Mask | None = None
    ) -> _kernel.CodedWindows:
        """Convert for the kernel. Only rows in `position_mask` get unknown locations' positions."""
        positions = self.location_positions
        unknown_positions = None if positions is None else positions[vocabulary_size:]
        return _kernel.CodedWindows(
            self.windows,
            self.seconds,
            self.query_seconds,
            self.fixes,
            unknown_positions,
            position_mask,
        )

    def is_fully_known(self, vocabulary_size: int) -> Mask:
        """Return which windows have no padding and no location outside the vocabulary."""
        return np.asarray(((self.windows >= 0) & (self.windows < vocabulary_size)).all(axis=1))


class Windows:
    """The windows of all targets with at least `min_history` earlier steps, extracted on demand."""

    def __init__(
        self, paths: Paths, width: int, min_history: int = 1, detailed: bool = False
    ) -> None:
        """Batches have times, fixes and positions only if `detailed`."""
        self.paths, self.width = paths, width
        self.min_history, self.detailed = min_history, detailed
        first_targets = np.maximum(paths.first_target, paths.begin + min_history)
        self.cumulative_counts = np.cumsum(np.maximum(paths.end - first_targets, 0))  # (paths,)

    def __len__(self) -> int:
        return int(self.cumulative_counts[-1]) if len(self.cumulative_counts) else 0

    def take(self, window_indices: Indices) -> Batch:
        """Extract windows by index, counting from 0 across all paths."""
        paths, dataset = self.paths, self.paths.dataset
        path_indices = np.searchsorted(self.cumulative_counts, window_indices, side="right")
        indices = paths.end[path_indices] - (self.cumulative_counts[path_indices] - window_indices)
        begins = paths.begin[path_indices]
        if (slots := dataset.slot_numbers) is not None:
            # A window has the user's last `width` slots, which may include earlier paths.
            first_steps = np.searchsorted(slots, slots[indices - 1] - self.width, "right")
            begins = np.where(indices > begins, first_steps, begins)
        windows = _kernel.cut_windows(dataset.steps, begins, indices, self.width)
        batch = Batch(windows, dataset.steps[indices], paths.people[path_indices], indices)
        if not self.detailed:
            return batch
        # The times and fixes of padding columns are never read.
        if (seconds := dataset.seconds) is not None:
            # The kernel copies rows of int32, so each time is viewed as two.
            ranges = seconds.view(np.int32), 2 * begins, 2 * indices, 2 * self.width
            window_seconds = _kernel.cut_windows(*ranges).view(np.int64)
            query_seconds = seconds[indices]
            if (offsets := dataset.utc_offsets) is not None:
                offsets = offsets.take(indices[:, None] + np.arange(-self.width, 1), mode="clip")
                _kernel.align_windows(
                    windows, window_seconds, query_seconds, offsets, dataset.rule.slot
                )
            batch = replace(batch, seconds=window_seconds, query_seconds=query_seconds)
        if dataset.fixes is not None and dataset.has_exact_fixes:
            fix_indices = indices[:, None] - np.arange(1, _FIX_COUNT + 1)
            batch = replace(batch, fixes=dataset.fixes.take(fix_indices, axis=0, mode="clip"))
        return replace(batch, location_positions=dataset.positions)

    def iter_batches(
        self, batch_size: int = 32_768, max_windows: int | None = None
    ) -> Iterator[Batch]:
        """Yield all windows in order, or a deterministic stratified sample of `max_windows`."""
        count = min(len(self), max_windows or len(self))
        is_sample = count < len(self)
        rng = np.random.default_rng(0)
        for start in range(0, count, batch_size):
            bounds = np.arange(start, min(start + batch_size, count) + 1) * len(self) // count
            yield self.take(rng.integers(bounds[:-1], bounds[1:]) if is_sample else bounds[:-1])
