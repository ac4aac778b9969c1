"""Sorts records by user and time, and segments them into steps according to the step rule."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nextloc_min import _kernel
from nextloc_min._memory import get_available_bytes
from nextloc_min.data.ingest.records import VALID, Records
from nextloc_min.data.ingest.summary import Summary
from nextloc_min.data.paths import MAX_STEPS, Codes, Coordinates, Dataset, Mask, Paths, number_slots
from nextloc_min.errors import DataError
from nextloc_min.schema.record_schema import RecordSchema
from nextloc_min.schema.step_rule import StepRule

_BYTES_PER_STEP = 16  # segmentation uses up to 10, and later stages copy the steps

_CHUNK_ROWS = 1 << 17  # small enough to sort in cache
_MAX_GAP_SAMPLES = 1 << 22  # with more records, the median gap is estimated from a sample


class RecordChunk(NamedTuple):
    """All records of some users, sorted by user and time."""

    users: Codes
    locations: Codes
    times: NDArray[np.int64] | None = None  # milliseconds since 1970
    fixes: Coordinates | None = None
    target_mask: Mask | None = None
    utc_offsets: NDArray[np.int8] | None = None  # in quarter hours


def build_paths(
    chunks: Iterable[RecordChunk],
    ids: NDArray[Any],
    rule: StepRule,
    schema: RecordSchema,
    summary: Summary,
    skip_missing: bool,
    keep_details: bool = False,
) -> Paths:
    """Segment `chunks`, and add the path, step and location counts to `summary`."""
    segments, step_count, stay_count = [], 0, 0
    is_used = np.zeros(len(ids), bool)
    step_seconds, step_fixes, step_targets, step_offsets = [], [], [], []
    chunks = _check_step_limits(chunks, rule, skip_missing)
    for users, locations, times, fixes, target_mask, utc_offsets in chunks:
        slot, max_gap = (0, 0) if times is None else (rule.slot, rule.max_gap)
        try:
            steps, begin, people, repeated_count, seconds, record_indices = _kernel.segment_records(
                users,
                locations,
                times,
                slot_seconds=slot,
                max_gap_seconds=max_gap,
                moves_only=rule.moves,
                skip_missing=skip_missing,
                max_step_count=MAX_STEPS - step_count,
                with_details=keep_details,
            )
        except _kernel.TooManySteps:
            raise _create_step_limit_error(MAX_STEPS) from None
        summary.left_out["records without a location"] += int((locations < 0).sum())
        summary.left_out["repeated records"] += repeated_count
        is_stay = steps[1:] == steps[:-1]
        stay_count += int(is_stay.sum() - is_stay[begin[1:] - 1].sum())
        is_used[steps] = True
        segments.append((steps, begin + step_count, people))
        step_count += len(steps)
        if keep_details and times is not None:
            step_seconds.append(seconds)
        if target_mask is not None:
            step_targets.append(target_mask[record_indices])
        if utc_offsets is not None:
            step_offsets.append(utc_offsets[record_indices])
        if fixes is not None:
            # A slot's location can differ from that of its last record.
            is_own_fix = (locations[record_indices] == steps)[:, None]
            step_fixes.append(np.where(is_own_fix, fixes[record_indices], _kernel.NO_POSITION))
    summary.rule = rule
    if not step_count:
        raise DataError(f"no path is left. {summary.format_brief()}")

    new_codes = (np.cumsum(is_used) - 1).astype(np.int32)  # drops the locations without a step
    for steps, _, _ in segments:
        steps[:] = new_codes[steps]
    steps, begin, people = map(np.concatenate, zip(*segments, strict=True))
    summary.paths, summary.steps, summary.locations = len(begin), step_count, int(is_used.sum())
    transition_count = step_count - len(begin)
    summary.stay_share = stay_count / transition_count if transition_count else None
    dataset = Dataset(
        steps=steps,
        ids=ids[is_used],
        rule=rule,
        schema=schema,
        seconds=np.concatenate(step_seconds) if step_seconds else None,
        fixes=np.concatenate(step_fixes) if step_fixes else None,
        target_mask=np.concatenate(step_targets) if step_targets else None,
        utc_offsets=np.concatenate(step_offsets) if any(map(np.any, step_offsets)) else None,
    )
    if skip_missing and rule.spans_gaps and dataset.seconds is not None:
        slot_numbers = number_slots(dataset.seconds, rule.slot, begin, people)
        dataset = replace(dataset, slot_numbers=slot_numbers)
    return Paths.from_offsets(dataset, begin, people)


def _check_step_limits(
    chunks: Iterable[RecordChunk], rule: StepRule, skip_missing: bool
) -> Iterator[RecordChunk]:
    """Yield `chunks`, but raise before segmentation if empty slots would add too many steps."""
    pending: list[RecordChunk] = []
    record_count = empty_slot_count = 0
    for chunk in chunks:
        pending.append(chunk)
        users, locations, times, *_ = chunk
        record_count += len(users)
        if rule.slot and times is not None:
            if skip_missing:
                rows = locations >= 0
                users, locations, times = users[rows], locations[rows], times[rows]
            is_continuous = (np.diff(users) == 0) & (np.diff(times) <= 1000 * rule.max_gap)
            slot_gaps = np.diff(times // (1000 * rule.slot))
            is_filled = is_continuous & (slot_gaps > 1) & (locations[:-1] >= 0)
            empty_slot_count += int((slot_gaps[is_filled] - 1).sum())
        if empty_slot_count > MAX_STEPS:
            raise _create_step_limit_error(MAX_STEPS)
        if empty_slot_count <= 3 * record_count:  # the steps need no more memory than the records
            yield from pending
            pending.clear()
    if pending and empty_slot_count > (max_steps := get_available_bytes() // _BYTES_PER_STEP):
        raise _create_step_limit_error(max_steps, ", the limit of the free memory")
    while pending:
        yield pending.pop(0)


def _create_step_limit_error(max_steps: int, reason: str = "") -> DataError:
    return DataError(
        f"the data has over {max_steps:,} steps{reason}; give a longer --step or a shorter "
        "--max-gap, or read fewer users"
    )


def sort_records(records: Records) -> Iterator[RecordChunk]:
    """Yield stably sorted chunks, drop `records`, and add the time statistics to its summary.

    A global sort would spill to disk. Instead, each batch of rows is partitioned into chunks of
    users, and then each chunk is gathered from all batches and sorted by time.
    """
    summary, time = records.summary, records.layout.time
    gap_samples, time_bounds = [], []
    for pieces in zip(*_partition_batches(records), strict=True):
        users, locations, times, *extras = map(np.concatenate, zip(*pieces, strict=True))
        order = np.lexsort((times, users))
        utc_offsets = extras.pop()[order] if records.has_offsets else None
        target_mask = extras.pop()[order] if records.target_column else None
        fixes = np.column_stack(extras)[order] if extras else None
        users, locations, times = users[order], locations[order], times[order]
        if time:
            gaps, is_same_user = np.diff(times), users[1:] == users[:-1]
            is_simultaneous = is_same_user & (gaps == 0) & (np.diff(locations) != 0)
            summary.simultaneous += int(is_simultaneous.sum())
            stride = 1 + summary.records // _MAX_GAP_SAMPLES
            gap_samples.append(gaps[is_same_user & (gaps > 0)][::stride].copy())
            time_bounds += [int(times.min()), int(times.max())]
        yield RecordChunk(
            users, locations, times if time else None, fixes, target_mask, utc_offsets
        )
    if time and time_bounds:
        summary.first_time = _format_time(min(time_bounds), time.has_date)
        summary.last_time = _format_time(max(time_bounds), time.has_date)
    if any(map(len, gap_samples)):
        median_gap_ms = np.quantile(np.hstack(gap_samples), 0.5, method="lower")
        summary.usual_gap_seconds = float(median_gap_ms) / 1000


def _partition_batches(records: Records) -> list[list[list[NDArray[Any]]]]:
    """Return arrays indexed by batch, chunk and column, in row order."""
    db = records.db
    count_query = "SELECT sum(count)::BIGINT AS total FROM user_codes GROUP BY code ORDER BY code"
    cumulative_counts = np.cumsum(db.execute(count_query).fetchnumpy()["total"])  # (users,)
    chunk_starts = np.arange(0, cumulative_counts[-1], _CHUNK_ROWS)
    first_users = np.unique(np.searchsorted(cumulative_counts, chunk_starts, side="right"))
    users = np.arange(len(cumulative_counts))
    chunk_by_user = (np.searchsorted(first_users, users, side="right") - 1).astype(np.uint16)

    selections = ["u.code AS user_code", "l.code AS location_code", "coalesce(time, 0) AS time"]
    for role in ("lat", "lon") if records.has_fixes else ():
        selections.append(f"coalesce(fix_{role}, {_kernel.NO_POSITION})::INTEGER AS {role}")
    if records.target_column:
        selections.append("is_target")
    if records.has_offsets:
        selections.append("coalesce(utc_offset, 0)::TINYINT AS utc_offset")
    batches = []
    for batch_sql in records.iterate_batches():
        result = db.execute(
            f"""SELECT {", ".join(selections)}, row_index
            FROM (SELECT *, rowid::INTEGER AS row_index FROM {batch_sql} AND status = {VALID}) r
            JOIN user_codes u ON r.user = u.raw_id
            JOIN location_codes l ON location IS NOT DISTINCT FROM l.raw_id"""
        ).fetchnumpy()
        *columns, row_indices = map(np.asarray, result.values())
        # Both sorts are linear: the join preserves long sorted runs, and chunks are 16-bit keys.
        order = np.argsort(row_indices, kind="stable")
        chunks = chunk_by_user[columns[0][order]]
        order = order[np.argsort(chunks, kind="stable")]
        columns = [column[order] for column in columns]
        offsets = [0, *np.cumsum(np.bincount(chunks, minlength=len(first_users)))]
        batches.append(
            [[array[start:end] for array in columns] for start, end in pairwise(offsets)]
        )
    db.execute("DROP TABLE records")
    return batches


def _format_time(time_ms: int, has_date: bool) -> str:
    elapsed = timedelta(milliseconds=time_ms)
    time = datetime(1970, 1, 1) + elapsed
    if has_date:
        return f"{time.isoformat(timespec='seconds')}Z"
    return f"day {elapsed.days} {time:%H:%M}"
