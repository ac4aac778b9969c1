"""Training, validation and test splits, and cross-validation folds."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from nextloc_min.data.catalog import LocationCatalog
from nextloc_min.data.duplicates import find_training_overlap, merge_duplicate_users
from nextloc_min.data.history import prepend_history
from nextloc_min.data.paths import Mask, Paths
from nextloc_min.data.windows import Batch
from nextloc_min.errors import DataError

_VALIDATION_FRACTION = 0.1  # of the data outside the test set
_TIME_BLOCK_STEPS = 64  # consecutive steps that share a fold, if folds are by time

# These are also keys in a report's JSON.
_DUPLICATE_REASON = "steps that repeat another user's or path's"
_OVERLAP_REASON = "steps that repeat the training data"

type ExcludedCounts = dict[str, int]  # step counts by reason


@dataclass(frozen=True)
class Split:
    """Training, validation and test paths with the same location ids."""

    train: Paths
    valid: Paths
    test: Paths | None
    method: str  # "person", "path" or "time"
    excluded_counts: ExcludedCounts
    catalog: LocationCatalog | None = None

    def recode(self, leading_ids: list[int | str]) -> Split:
        """Renumber the locations so that `leading_ids` come first."""
        train = self.train.recode(leading_ids)

        def recode_subset(subset: Paths) -> Paths:
            if subset.dataset is self.train.dataset:
                return replace(subset, dataset=train.dataset)
            return subset.recode(train.dataset.ids.tolist())

        test = self.test and recode_subset(self.test)
        return replace(self, train=train, valid=recode_subset(self.valid), test=test)


def prepare_held_out(
    paths: Paths, train: Paths | None, data_name: str
) -> tuple[Paths, ExcludedCounts]:
    """Exclude duplicates that would inflate the metrics, and add users' history from `train`."""
    empty_mask = np.zeros(len(paths.dataset.steps), bool)
    in_training = empty_mask if train is None else find_training_overlap(train, paths, data_name)
    paths, is_duplicate = merge_duplicate_users(paths)
    # Folds by person keep duplicates together, so they can stay. With few people, folds are by
    # time and would separate them, so they are excluded.
    by_time = paths.exclude_targets(in_training).has_few_people
    is_duplicate = is_duplicate & ~in_training if by_time else empty_mask
    is_excluded = in_training | is_duplicate
    if train is None:
        paths = paths.exclude_targets(is_excluded)
    else:
        paths = prepend_history(paths, is_excluded, train)
    return paths, _count_excluded({_OVERLAP_REASON: in_training, _DUPLICATE_REASON: is_duplicate})


def _count_excluded(masks_by_reason: dict[str, Mask]) -> ExcludedCounts:
    return {reason: int(mask.sum()) for reason, mask in masks_by_reason.items() if mask.any()}


def split_paths(
    paths: Paths, method: str | None, test_fraction: float, seed: int, valid: Paths | None = None
) -> Split:
    """Split by person, or by time if there are few people. With `valid`, train on all `paths`."""
    excluded_counts = {}
    if valid is not None:
        valid = valid.recode(paths.dataset.ids.tolist())
        valid, counts = prepare_held_out(valid, paths, "the --valid data")
        excluded_counts = {f"validation {reason}": count for reason, count in counts.items()}
    paths, is_duplicate = merge_duplicate_users(paths)
    paths = paths.exclude_targets(is_duplicate)
    excluded_counts |= _count_excluded({_DUPLICATE_REASON: is_duplicate})
    if method is None:
        method = "time" if paths.has_few_people else "person"
    if method == "person" and not paths.has_person_ids:
        method = "path"
    if valid is not None:
        dataset = paths.dataset.merge_locations(valid.dataset, paths.dataset)
        return Split(replace(paths, dataset=dataset), valid, None, method, excluded_counts)
    test = None
    if test_fraction:
        paths, test = _hold_out(paths, test_fraction, method, seed)
    train, valid = _hold_out(paths, _VALIDATION_FRACTION, method, seed)
    return Split(train, valid, test, method, excluded_counts)


def sample_paths(paths: Paths, fraction: float, method: str, seed: int) -> Paths:
    """Return a fraction of `paths`, selected by the method that split the data."""
    return paths if fraction == 1 else _hold_out(paths, fraction, method, seed)[1]


def assign_folds(batch: Batch, fold_count: int, by_time: bool) -> NDArray[np.int32]:
    """Assign each window a fold, by person or by block of consecutive steps."""
    groups = batch.target_indices // _TIME_BLOCK_STEPS if by_time else batch.people
    return (groups % fold_count).astype(np.int32)


def _hold_out(paths: Paths, fraction: float, method: str, seed: int) -> tuple[Paths, Paths]:
    """Return the remaining paths and the held-out paths."""
    if method == "time":
        return _hold_out_latest_steps(paths, fraction)
    people = np.unique(paths.people)
    if len(people) < 2:
        raise DataError(
            f"too few people to split by person: found {len(people)}, need at least 2; "
            "use --split time"
        )
    count = min(max(round(fraction * len(people)), 1), len(people) - 1)
    is_held_out = np.isin(paths.people, np.random.default_rng(seed).permutation(people)[:count])
    return paths.select(~is_held_out), paths.select(is_held_out)


def _hold_out_latest_steps(paths: Paths, fraction: float) -> tuple[Paths, Paths]:
    """Hold out each person's latest steps. The earlier steps remain their history."""
    lengths = paths.end - paths.first_target
    person_indices = np.unique(paths.people, return_inverse=True)[1]
    step_counts = np.bincount(person_indices, lengths).astype(np.int64)
    cutoffs = np.cumsum(step_counts) - np.ceil(fraction * (step_counts - 1)).astype(np.int64)
    path_offsets = np.cumsum(lengths) - lengths
    boundaries = paths.first_target + np.clip(cutoffs[person_indices] - path_offsets, 0, lengths)
    return (
        replace(paths, end=boundaries).select(boundaries > paths.first_target),
        replace(paths, first_target=boundaries).select(boundaries < paths.end),
    )
