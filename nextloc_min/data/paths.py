"""A data set in memory, and the paths of a subset of it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nextloc_min import _kernel
from nextloc_min.schema.record_schema import RecordSchema
from nextloc_min.schema.step_rule import StepRule

MAX_STEPS = 2**31 - 1  # in one data set
_MIN_PERSON_COUNT = 10  # with fewer, a split by person is too noisy

type Codes = NDArray[np.int32]  # encoded ids
type Indices = NDArray[np.int64]  # into an array, usually of steps
type Mask = NDArray[np.bool_]
type Coordinates = NDArray[np.int32]  # (N, 2) lat and lon in 1e-7 degrees, or a grid's x and y


def create_missing_positions(count: int) -> Coordinates:
    return np.full((count, 2), _kernel.NO_POSITION, np.int32)


@dataclass(frozen=True)
class Dataset:
    """The columns as they were read. All subsets of the data share them; see `Paths`."""

    steps: Codes  # (steps,) indices into ids
    ids: NDArray[Any]  # (locations,) int64, uint64, or objects (all int or all str)
    rule: StepRule
    schema: RecordSchema = field(default_factory=RecordSchema)
    user_ids: NDArray[Any] | None = None  # (users,)
    target_mask: Mask | None = None  # (steps,) the column that --targets names

    # Set only with detailed=True, if the data has them.
    seconds: NDArray[np.int64] | None = None  # (steps,) Unix time
    utc_offsets: NDArray[np.int8] | None = None  # (steps,) in quarter hours; None if all are 0
    fixes: Coordinates | None = None  # (steps, 2) from each step's record
    geometry: str = "none"  # or "degrees" or "grid"
    positions: Coordinates | None = None  # (locations, 2)
    slot_numbers: Indices | None = None  # (steps,) only if windows span gaps; see number_slots

    @property
    def has_exact_fixes(self) -> bool:
        """Whether fixes are model inputs. Next to a location id, they only give its position."""
        return self.fixes is not None and self.rule.resolution is not None and not self.rule.slot

    def merge_locations(self, held_out: Dataset, train: Dataset) -> Dataset:
        """Take the ids and positions of both, preferring the positions of `train`.

        The ids of one must be a prefix of the other's.
        """
        ids, positions = max(held_out.ids, train.ids, key=len), None
        if self.positions is not None:
            positions = create_missing_positions(len(ids))
            for known in (held_out.positions, train.positions):
                if known is not None:
                    np.copyto(positions[: len(known)], known, where=known != _kernel.NO_POSITION)
        return replace(self, ids=ids, positions=positions)


def number_slots(seconds: Indices, slot: int, begin: Indices, users: Codes) -> Indices:
    """Return ascending numbers that differ as the steps' slots do, or by a window between users.

    `begin` and `users` have the first step and the user of each path.
    """
    differences = np.diff(seconds, prepend=0) // slot
    differences[begin[np.diff(users, prepend=-1) != 0]] = _kernel.MAX_WINDOW
    return np.cumsum(differences)


def concatenate_chunks(chunks: Iterable[Sequence[NDArray[Any]]]) -> list[NDArray[Any]]:
    """Concatenate each column of `chunks`, which all have the same columns."""
    return [np.concatenate(column) for column in zip(*chunks, strict=True)]


def concatenate_ranges(starts: Indices, lengths: Indices) -> Indices:
    """Concatenate range(start, start + length) for each pair."""
    offsets = np.cumsum(lengths) - lengths
    return np.asarray(np.arange(lengths.sum()) + np.repeat(starts - offsets, lengths))


@dataclass(frozen=True)
class Paths:
    """Spans of `dataset.steps`. Each person's paths are adjacent and in time order.

    Steps from `begin` to `first_target` are history: windows include them, but they belong to
    another subset and are never targets.
    """

    dataset: Dataset
    begin: Indices  # (paths,)
    first_target: Indices  # (paths,)
    end: Indices  # (paths,)
    # Users who share records are one person. Without user ids, each path is a separate person.
    people: Codes  # (paths,) ascending
    full_length: int  # the maximum length as read, if most paths have it, else 0
    user_indices: Codes | None = None  # (paths,) into dataset.user_ids

    @classmethod
    def from_offsets(cls, dataset: Dataset, begin: Indices, people: Codes) -> Paths:
        """Create paths that cover all of `dataset`, each ending where the next begins."""
        end = np.append(begin[1:], len(dataset.steps))
        lengths = end - begin
        max_length = int(lengths.max(initial=0))
        is_majority = 2 * np.count_nonzero(lengths == max_length) > len(lengths)
        return cls(dataset, begin, begin, end, people, max_length if is_majority else 0)

    def __len__(self) -> int:
        return len(self.begin)

    @property
    def person_count(self) -> int:
        return int(np.count_nonzero(np.diff(self.people, prepend=-1)))

    @property
    def has_few_people(self) -> bool:
        """Whether splits, folds and bootstrap groups are by time instead of by person."""
        return self.person_count < _MIN_PERSON_COUNT

    @property
    def has_person_ids(self) -> bool:
        return self.user_indices is not None

    def attach_user_ids(self, user_ids: NDArray[Any]) -> Paths:
        """Set the ids that `people` indexes. Call this before any users are merged."""
        dataset = replace(self.dataset, user_ids=user_ids)
        return replace(self, dataset=dataset, user_indices=self.people)

    def recode(self, leading_ids: Sequence[Any]) -> Paths:
        """Renumber the locations so that `leading_ids` come first."""
        dataset = self.dataset
        code_by_id = {str(location): code for code, location in enumerate(leading_ids)}
        old_ids = dataset.ids.tolist()
        other_ids = [location for location in old_ids if str(location) not in code_by_id]
        new_codes = np.array(
            [code_by_id.setdefault(str(location), len(code_by_id)) for location in old_ids],
            np.int32,
        )
        ids, positions = np.array([*leading_ids, *other_ids], object), None
        if dataset.positions is not None:
            positions = create_missing_positions(len(ids))
            positions[new_codes] = dataset.positions
        dataset = replace(dataset, steps=new_codes[dataset.steps], ids=ids, positions=positions)
        return replace(self, dataset=dataset)

    def select(self, selector: NDArray[Any]) -> Paths:
        """Select paths by a mask or by indices."""
        arrays: Any = {k: x[selector] for k, x in vars(self).items() if isinstance(x, np.ndarray)}
        return replace(self, **arrays)

    def exclude_targets(self, is_excluded: Mask) -> Paths:
        """Turn the masked steps into history, which may split a path into several."""
        if not is_excluded.any():
            return self
        # Find the runs of remaining steps, and the range of runs that overlap each path.
        boundaries = np.flatnonzero(np.diff(is_excluded, prepend=True, append=True))
        run_starts, run_ends = boundaries.reshape(-1, 2).T
        first_runs = np.searchsorted(run_ends, self.first_target, "right")
        run_counts = np.searchsorted(run_starts, self.end) - first_runs
        runs = concatenate_ranges(first_runs, run_counts)
        segments = self.select(np.repeat(np.arange(len(self)), run_counts))
        return replace(
            segments,
            first_target=np.maximum(segments.first_target, run_starts[runs]),
            end=np.minimum(segments.end, run_ends[runs]),
        )

    def drop_duplicates(self) -> Paths:
        """Drop each path that equals an earlier one."""
        steps = self.dataset.steps
        first_indices: dict[bytes, int] = {}
        for index, (begin, end) in enumerate(zip(self.begin, self.end, strict=True)):
            first_indices.setdefault(steps[begin:end].tobytes(), index)
        return self.select(np.array(list(first_indices.values()), np.intp))
