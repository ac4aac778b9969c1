"""Extends the history of held-out users with their earlier records from the training data."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nextloc_min import _kernel
from nextloc_min.data.paths import (
    MAX_STEPS,
    Mask,
    Paths,
    concatenate_ranges,
    create_missing_positions,
    number_slots,
)

_TIMESTAMP_BITS = 40  # enough for seconds up to the year 9999

type RecordColumns = dict[str, NDArray[Any]]


def prepend_history(held_out: Paths, is_excluded: Mask, train: Paths) -> Paths:
    """Merge each user's steps in `train` into `held_out`, as history that is never a target.

    Steps in `is_excluded` become history too. Both inputs are as read, and the ids of one are a
    prefix of the other's. Without timestamps, the training data is assumed to be earlier.
    """
    dataset = held_out.dataset
    has_times = dataset.seconds is not None
    train_users = _map_user_indices(train, held_out)
    if (train_users < 0).all() or has_times != (train.dataset.seconds is not None):
        return held_out.exclude_targets(is_excluded)
    assert held_out.user_indices is not None and dataset.user_ids is not None

    rule = dataset.rule
    records = _merge_records(
        _convert_to_records(train, train_users, np.ones(len(train.dataset.steps), bool)),
        _convert_to_records(held_out, held_out.user_indices, is_excluded),
        drop_overlap=has_times and not rule.slot,
    )
    uses_times = has_times and bool(rule.max_gap)  # only gaps and slots depend on timestamps
    steps, begin, users, _, seconds, record_indices = _kernel.segment_records(
        records["user"],
        records["location"],
        _compute_milliseconds(records, make_distinct=not rule.slot) if uses_times else None,
        slot_seconds=rule.slot * uses_times,
        max_gap_seconds=rule.max_gap * uses_times,
        moves_only=rule.moves,
        skip_missing=False,  # the only missing records are the separators
        max_step_count=MAX_STEPS,
        with_details=True,
    )
    if not uses_times:
        seconds = records["second"][record_indices]
    utc_offsets = records["utc_offset"][record_indices]
    merged_dataset = replace(
        dataset.merge_locations(dataset, train.dataset),
        steps=steps,
        seconds=seconds if has_times else None,
        utc_offsets=utc_offsets if utc_offsets.any() else None,
        fixes=None if dataset.fixes is None else records["fix"][record_indices],
        target_mask=None if dataset.target_mask is None else records["is_target"][record_indices],
    )
    if dataset.slot_numbers is not None:
        slot_numbers = number_slots(seconds, rule.slot, begin, users)
        merged_dataset = replace(merged_dataset, slot_numbers=slot_numbers)
    person_by_user = np.zeros(len(dataset.user_ids), np.int32)
    person_by_user[held_out.user_indices] = held_out.people
    merged = Paths.from_offsets(merged_dataset, begin, person_by_user[users])
    merged = replace(merged, user_indices=users).select(np.argsort(merged.people, kind="stable"))
    return merged.exclude_targets(records["is_excluded"][record_indices])


def _map_user_indices(train: Paths, held_out: Paths) -> NDArray[Any]:
    """Return the index in `held_out` of each training path's user, or -1 if it is absent."""
    train_ids, held_out_ids = train.dataset.user_ids, held_out.dataset.user_ids
    if train_ids is None or held_out_ids is None:
        return np.full(len(train), -1)
    present_indices = np.unique(np.asarray(held_out.user_indices)).tolist()
    index_by_id = {str(held_out_ids[index]): index for index in present_indices}
    indices = np.array([index_by_id.get(str(user), -1) for user in train_ids.tolist()])
    return np.asarray(indices[train.user_indices])


def _convert_to_records(paths: Paths, users: NDArray[Any], is_excluded: Mask) -> RecordColumns:
    """Convert the steps of the paths whose entry in `users` is not -1 back to records."""
    dataset = paths.dataset
    selected = np.flatnonzero(users >= 0)
    selected = selected[np.argsort(paths.begin[selected])]
    users, begin, end = users[selected], paths.begin[selected], paths.end[selected]
    # A record with a missing location separates consecutive paths of one user.
    has_separator = np.append(False, users[1:] == users[:-1])
    if dataset.seconds is not None and dataset.rule.max_gap:
        # A long gap gets no separator, because the other data set may fill it. If that does not,
        # the step rule splits the path there again.
        gaps = dataset.seconds[begin[1:]] - dataset.seconds[end[:-1] - 1]
        has_separator[1:] &= gaps <= dataset.rule.max_gap
    lengths = end - begin + has_separator
    separators = (np.cumsum(lengths) - lengths)[has_separator]
    indices = concatenate_ranges(end - lengths, lengths)
    count = len(indices)
    locations = dataset.steps[indices]
    locations[separators] = _kernel.MISSING_CODE
    seconds = np.zeros(count, np.int64) if dataset.seconds is None else dataset.seconds[indices]
    seconds[separators] += dataset.rule.slot  # the separator closes the preceding slot
    target_mask, offsets = dataset.target_mask, dataset.utc_offsets
    return {
        "user": np.repeat(users, lengths).astype(np.int32),
        "location": locations,
        "second": seconds,
        "utc_offset": np.zeros(count, np.int8) if offsets is None else offsets[indices],
        "fix": create_missing_positions(count) if dataset.fixes is None else dataset.fixes[indices],
        "is_excluded": is_excluded[indices],
        "is_target": np.zeros(count, bool) if target_mask is None else target_mask[indices],
    }


def _merge_records(
    train: RecordColumns, held_out: RecordColumns, drop_overlap: bool
) -> RecordColumns:
    """Sort by user and time, with the training record first on a tie."""
    order = np.lexsort([np.append(train[name], held_out[name]) for name in ("second", "user")])
    records = {name: np.concatenate([train[name], held_out[name]])[order] for name in held_out}
    return _drop_overlap(records, order >= len(train["user"])) if drop_overlap else records


def _drop_overlap(records: RecordColumns, is_held_out: Mask) -> RecordColumns:
    """Drop training records that are also held out, to prevent target leakage."""
    keys = [records[name] for name in ("location", "second", "user")]
    order = np.lexsort([~is_held_out, *keys])
    starts_group = np.append(True, np.any([np.diff(key[order]) != 0 for key in keys], axis=0))
    is_retained = is_held_out.copy()
    is_retained[order] |= ~is_held_out[order][starts_group][np.cumsum(starts_group) - 1]
    return {name: values[is_retained] for name, values in records.items()}


def _compute_milliseconds(records: RecordColumns, make_distinct: bool) -> NDArray[np.int64]:
    milliseconds = 1000 * records["second"]
    if make_distinct:  # segmentation would drop equal records with equal timestamps as repeats
        keys = records["user"].astype(np.int64) * 2**_TIMESTAMP_BITS + records["second"]
        milliseconds += np.minimum(np.arange(len(keys)) - np.searchsorted(keys, keys), 999)
    return milliseconds
