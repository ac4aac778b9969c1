"""Parses live times into milliseconds since 1970 UTC, as the reader parses training data."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nextloc_min import _kernel
from nextloc_min._validation import truncate_to_last_steps
from nextloc_min.errors import format_value
from nextloc_min.schema.record_schema import RecordSchema
from nextloc_min.schema.time_table import (
    DAY_MS,
    DIGIT_CLOCKS,
    END_TIME_MS,
    EPOCH_DATE,
    EXCEL_DAY_RANGE,
    EXCEL_EPOCH_MS,
    MAX_PLAUSIBLE_TIME_MS,
    MILLISECONDS_PER_UNIT,
    MIN_PLAUSIBLE_TIME_MS,
    MIN_SUBSECOND_TIME_MS,
    MIN_TIME_MS,
    OFFSET_UNIT_MS,
    TIME_OF_DAY_FORMAT,
    find_zone,
    parse_with_format,
    parse_with_pattern,
    parse_with_table,
)

type Time = float | str | datetime | np.datetime64
type Int64Array = NDArray[np.int64]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND, _HALF_MILLISECOND = timedelta(milliseconds=1), timedelta(microseconds=500)
# An epoch count is in seconds until it is large enough to be a plausible count of milliseconds.
_END_SECONDS, _END_MILLISECONDS = MIN_SUBSECOND_TIME_MS, 1e3 * MIN_SUBSECOND_TIME_MS
# The exclusive upper bound of each unit's counts, and its length in milliseconds.
_EPOCH_UNITS = (
    (_END_SECONDS, 1000.0),
    (_END_MILLISECONDS, 1.0),
    (1e3 * _END_MILLISECONDS, 1e-3),
    (np.inf, 1e-6),
)
_MAX_MONTH_COUNT = 12 * 10_000
_MIN_SECONDS = MIN_PLAUSIBLE_TIME_MS / 1000
# Integers in these ranges can be digit dates from 1900 to 2099, such as 20170728 or 201707281405.
_DIGIT_DATE_RANGES = tuple((19 * 10**zeros, 21 * 10**zeros) for zeros in (6, 8, 10, 12))
# Numbers in this range are always epoch seconds.
_FAST_PATH_START, _FAST_PATH_END = _DIGIT_DATE_RANGES[0][1], _DIGIT_DATE_RANGES[1][0]

DAY_OR_SLOT_REGEX = r"-?[0-9]{1,5}(\.[0-9]+)?"
# An upper-case exponent is excluded: it indicates that a spreadsheet has rounded the value.
_NUMBER_REGEX = r"[-+]?[0-9]+(?:\.[0-9]*)?(?:e[-+]?[0-9]+)?"
_ISO_REGEX = r"[12][0-9]{3}-?[0-9]{2}-?[0-9]{2}(?:[T ][-+:.,0-9 Z]*(?: UTC)?)?"
_CLOCK_REGEX = r"([01]?[0-9]|2[0-3]):([0-5][0-9])(?::([0-5][0-9](?:\.[0-9]+)?))?"
_MIDNIGHT_REGEX = r"[T ](00?:00(:00(\.0+)?)?(?![:.0-9])|12:00(:00)? [Aa][Mm]|000000)"
_compile_regex = cache(re.compile)  # on first use, to keep the import fast

# The date ranges (EXCEL_DAY_RANGE, or one of _DIGIT_DATE_RANGES) that a value has ruled out.
type _Evidence = set[tuple[int, int]]


class _AmbiguousTimeError(ValueError):
    """A number has two meanings, and no other value has ruled one out yet."""


def is_day_or_slot_number(value: object) -> bool:
    """Return whether `value` is small enough to be the number of a day or of a slot."""
    return _compile_regex(DAY_OR_SLOT_REGEX).fullmatch(str(value)) is not None


class TimeParser:
    """Parses times according to a model's schema.

    Some numbers are ambiguous: 2017072814 is an hour in 2017 and a second in 2033. They are
    accepted only if another value is evidence of the meaning.
    By default only values in the same call count, so the parser is pure and can be shared. With
    `stateful`, values from earlier calls count too, so the parser must serve a single stream.

    With `with_offsets`, results are for the runtime only: each has its UTC offset packed into it.
    """

    def __init__(
        self, schema: RecordSchema, *, stateful: bool = False, with_offsets: bool = False
    ) -> None:
        self._with_offsets = with_offsets
        self._format, self._slot_seconds = schema.time_format, schema.slot_length
        # With a slot column, the stored format describes the day column, not a complete time.
        self._timestamp_format = "" if "slot" in schema.columns else self._format
        self._infers_unit = not self._timestamp_format
        # Day numbers count from 0, so they are not digit dates.
        self._initial_evidence = _DIGIT_DATE_RANGES[:1] if self._format == "days" else ()
        self._stream_evidence = set(self._initial_evidence) if stateful else None

    def parse(self, time: Any) -> int:
        """Parse one time. Raise ValueError if it is invalid or ambiguous."""
        is_number = type(time) in (int, float)
        if is_number and self._infers_unit and _FAST_PATH_START <= time < _FAST_PATH_END:
            return int(1000 * time + 0.5)  # this fast path saves a microsecond
        return self._parse_value(time, self._timestamp_format, None)

    def parse_array(
        self, times: Any, item_name: str = "event", format_index: Callable[[int], str] | None = None
    ) -> Int64Array:
        """Parse a 1-D sequence. Errors name index i as `format_index(i)`, or `item_name` and i."""
        array = np.asarray(times)
        if array.ndim != 1:
            raise ValueError(f"times has shape {array.shape}; give one time for each {item_name}")
        is_epoch = array.dtype.kind in "iuf" and len(array) and self._infers_unit
        if is_epoch and array.min() >= _FAST_PATH_START and array.max() < _FAST_PATH_END:
            return np.asarray(1000 * array.astype(np.float64) + 0.5, np.int64)
        evidence = self._get_evidence()
        if array.dtype.kind == "M":
            parsed: Int64Array = _convert_datetime64(array)
            is_parsed = (parsed >= MIN_TIME_MS) & (parsed < END_TIME_MS)
            if self._with_offsets and array is not times and is_parsed.all():
                parsed += _encode_column_offsets(times, parsed)
        elif is_epoch:
            parsed, is_parsed = _convert_epoch_array(array.astype(np.float64), evidence)
        else:
            parsed, is_parsed = np.zeros(len(array), np.int64), np.zeros(len(array), bool)
            if not hasattr(times, "__array__"):
                array = np.array(times, object)  # otherwise numpy casts mixed values to text
        indices = np.flatnonzero(~is_parsed).tolist()
        first_pass_length = len(indices)
        for attempt, index in enumerate(indices):
            try:
                parsed[index] = self._parse_value(array[index], self._timestamp_format, evidence)
            except ValueError as error:
                if isinstance(error, _AmbiguousTimeError) and attempt < first_pass_length:
                    indices.append(index)  # retry it with the evidence of the later values
                    continue
                label = format_index(index) if format_index else f"{item_name} {index}"
                raise ValueError(f"{label}: {error}") from None
        return parsed

    def parse_window(self, times: Any, max_steps: int) -> tuple[Int64Array, int]:
        """Return the last `max_steps` times of a window, and its untruncated length."""
        recent, skipped_count = truncate_to_last_steps(times, max_steps)
        parsed = self.parse_array(recent, "step", lambda index: f"step {skipped_count + index}")
        return parsed, skipped_count + len(parsed)

    def parse_windows(
        self, times: Any, window_count: int, max_steps: int
    ) -> tuple[Int64Array, Int64Array]:
        """Apply `parse_window` to each row. Return the concatenated times and the lengths."""
        if getattr(times, "ndim", 1) == 2:
            array = np.asarray(times)
            flattened: Any = array[:, -max_steps:].ravel()
            lengths = [array.shape[1]] * len(array)
        else:
            is_iterable = isinstance(times, Iterable)
            rows = [truncate_to_last_steps(row, max_steps) for row in times] if is_iterable else []
            if not is_iterable or any(np.ndim(recent) != 1 for recent, _ in rows):
                raise ValueError("times must have a row of times for each window")
            flattened = [time for recent, _ in rows for time in recent]
            lengths = [skipped_count + len(recent) for recent, skipped_count in rows]
        if len(lengths) != window_count:
            raise ValueError(
                f"times has {len(lengths):,} rows, and there are {window_count:,} windows; "
                "give one row for each"
            )

        def format_index(index: int) -> str:
            end_offsets = np.cumsum(np.minimum(lengths, max_steps))
            window = np.searchsorted(end_offsets, index, "right")
            return f"window {window}: step {lengths[window] - (end_offsets[window] - index)}"

        return self.parse_array(flattened, "time", format_index), np.array(lengths, np.int64)

    def parse_broadcast(self, query_times: Any, count: int) -> Int64Array:
        """Parse the `at` argument of a batch call: a scalar, or `count` times."""
        if not np.ndim(query_times):
            return np.full(count, self.parse(query_times))
        parsed = self.parse_array(query_times, "time")
        if len(parsed) != count:
            raise ValueError(f"at has {len(parsed):,} times; give one, or {count:,}")
        return parsed

    def parse_day(self, day: Any) -> int:
        """Parse a value of a day column: a date or a day number."""
        is_number = self._format in ("", "days") and is_day_or_slot_number(day)
        return self._parse_value(day, "days" if is_number else self._format or "digits", None)

    def parse_day_and_slot(self, day: Any, slot: Any, slot_unit: int | str) -> int:
        """Parse a day and a time of day.

        `slot_unit` is the slot length in seconds (0 if unknown) or a key of DIGIT_CLOCKS.
        """
        day_start = self.parse_day(day)
        if day_start % DAY_MS and not _compile_regex(_MIDNIGHT_REGEX).search(str(day)):
            raise ValueError(
                f"day {format_value(day)} has a time of day already; send a date only, or select "
                "that column with --time"
            )
        offset = _parse_time_of_day(str(slot).strip(), slot_unit)
        if offset is None:
            raise ValueError(
                f"{format_value(slot)} is not a time of day; write it as 08:15:00, or set its unit "
                "with --slot-length"
            )
        return day_start + offset

    def _get_evidence(self) -> _Evidence:
        evidence = self._stream_evidence
        return set(self._initial_evidence) if evidence is None else evidence

    def _parse_value(self, time: Any, time_format: str, evidence: _Evidence | None) -> int:
        value, number_format, parsed, offset = time, time_format, None, None
        if "%" in time_format:
            if isinstance(time, str | int | np.integer):
                value = parse_with_pattern(str(time).strip(), time_format) or time
            number_format = ""
        if isinstance(value, str):
            value = _parse_text(time.strip(), time_format)
        if isinstance(value, datetime):
            if value == value:  # NaT is a datetime
                parsed, offset = _convert_datetime(value), value.utcoffset()
        elif isinstance(value, (int, float, np.integer, np.floating)):
            evidence = self._get_evidence() if evidence is None else evidence
            if isinstance(time, str) and not number_format:
                _check_not_excel_date(float(value), evidence)
            # bool and timedelta64 are subclasses of the integer types.
            if not isinstance(value, (bool, np.timedelta64)) and -1e19 < value < 1e19:
                parsed = self._convert_number(float(value), number_format, evidence)
        elif isinstance(value, date):
            parsed = _convert_datetime(datetime(value.year, value.month, value.day))
        elif isinstance(value, np.datetime64):
            parsed = int(_convert_datetime64(value))
        if parsed is None or not MIN_TIME_MS <= parsed < END_TIME_MS:
            value = time.item() if isinstance(time, np.number | np.str_) else time
            raise ValueError(
                f"{format_value(value)} is not a time; give seconds or milliseconds since 1970, a "
                "datetime, or ISO 8601 text such as 2017-07-28T14:00:00Z"
            )
        return parsed + _encode_offset(offset) if offset and self._with_offsets else parsed

    def _convert_number(self, number: float, time_format: str, evidence: _Evidence) -> int | None:
        if time_format in MILLISECONDS_PER_UNIT:
            return _round_half_away(number * MILLISECONDS_PER_UNIT[time_format])
        if time_format == "slots":
            return _round_half_away(number * 1000 * self._slot_seconds)
        if time_format == "excel":
            return _round_half_away(number * DAY_MS) + EXCEL_EPOCH_MS
        for start, end in _DIGIT_DATE_RANGES:
            if start <= number < end:
                digit_date = _convert_digit_date(number)
                if time_format == "digits" or (digit_date is not None and number > _END_SECONDS):
                    return digit_date
                if digit_date is None:
                    evidence.add((start, end))
                elif (start, end) not in evidence:
                    raise _AmbiguousTimeError(
                        f"{number:.0f} is ambiguous: it can be a date or a count of seconds; give "
                        "a datetime, milliseconds since 1970 or ISO 8601 text"
                    )
        parsed = _round_half_away(number * next(unit for end, unit in _EPOCH_UNITS if number < end))
        return parsed if number >= _MIN_SECONDS and parsed < MAX_PLAUSIBLE_TIME_MS else None


def _round_half_away(milliseconds: float) -> int:
    """Round halves away from zero, as DuckDB does."""
    return int(milliseconds + (0.5 if milliseconds > 0 else -0.5))


def _convert_datetime(time: datetime) -> int:
    """A naive datetime is UTC."""
    aware = time if time.tzinfo else time.replace(tzinfo=UTC)
    return (aware - _EPOCH + _HALF_MILLISECOND) // _MILLISECOND


@lru_cache
def _encode_offset(offset: timedelta) -> int:
    """Return the term that packs `offset` into a time when it is added."""
    return _kernel.pack_local_time(0, int(offset.total_seconds()))


def _encode_column_offsets(column: Any, times: Int64Array) -> Int64Array | int:
    """Apply `_encode_offset` in the zone of a polars or Arrow column, which numpy discards."""
    column_type = getattr(column, "dtype", getattr(column, "type", None))
    name = getattr(column_type, "time_zone", None) or getattr(column_type, "tz", None)
    if not name or name == "UTC" or name[0] in "+-":  # the offset is constant
        return 0
    zone = find_zone(name)
    periods, inverse = np.unique(times // OFFSET_UNIT_MS * OFFSET_UNIT_MS, return_inverse=True)
    local_times = (datetime.fromtimestamp(start / 1000, zone) for start in periods.tolist())
    return np.array([_encode_offset(time.utcoffset()) for time in local_times], np.int64)[inverse]


def _convert_datetime64(times: Any) -> Any:
    """A value that numpy cannot convert gives a result outside the valid range, as NaT does."""
    is_calendar_unit = np.datetime_data(times.dtype)[0] in ("Y", "M")  # these overflow silently
    with suppress(OverflowError):
        if not (is_calendar_unit and np.any(abs(times.astype(np.int64)) > _MAX_MONTH_COUNT)):
            return (times + np.timedelta64(500, "us")).astype("datetime64[ms]").view(np.int64)
    return np.full(times.shape, END_TIME_MS)


def _convert_digit_date(number: float) -> int | None:
    """Convert a number in `_DIGIT_DATE_RANGES`, or return None if it is not a valid date."""
    if number % 1:
        return None
    digits = str(int(number)).ljust(14, "0")
    month, day, hour, minute, second = (int(digits[i : i + 2]) for i in range(4, 14, 2))
    try:
        return _convert_datetime(datetime(int(digits[:4]), month, day, hour, minute, second))
    except ValueError:
        return None


def _convert_epoch_array(
    numbers: NDArray[np.float64], evidence: _Evidence
) -> tuple[Int64Array, NDArray[np.bool_]]:
    """Vectorize `_convert_number` for seconds and milliseconds. Also return the valid mask."""
    is_valid = (numbers >= _MIN_SECONDS) & (numbers < _END_MILLISECONDS)
    minimum, maximum = np.nanmin(numbers, initial=np.inf), np.nanmax(numbers, initial=-np.inf)
    for start, end in _DIGIT_DATE_RANGES:
        if minimum < end and maximum >= start:
            in_range = (numbers >= start) & (numbers < end)
            if end < _END_SECONDS and None in map(_convert_digit_date, numbers[in_range]):
                evidence.add((start, end))
            if end > _END_SECONDS or (start, end) not in evidence:
                is_valid &= ~in_range
    parsed = np.where(is_valid, numbers, 0) * np.where(numbers < _END_SECONDS, 1000, 1)
    is_valid &= parsed < MAX_PLAUSIBLE_TIME_MS
    return (parsed + np.copysign(0.5, parsed)).astype(np.int64), is_valid


def _check_not_excel_date(number: float, evidence: _Evidence) -> None:
    if not EXCEL_DAY_RANGE[0] <= number < EXCEL_DAY_RANGE[1]:
        evidence.add(EXCEL_DAY_RANGE)
    elif number % 1 and EXCEL_DAY_RANGE not in evidence:
        raise _AmbiguousTimeError(
            f"{number} is ambiguous: it can be a spreadsheet's date or a count of seconds; give "
            "ISO 8601 text"
        )


def _parse_text(text: str, stored_format: str) -> float | datetime | None:
    """Try the fast paths for numbers and ISO 8601, then the table of formats."""
    if _compile_regex(_NUMBER_REGEX).fullmatch(text):
        return float(text)
    if _compile_regex(_ISO_REGEX).fullmatch(text):
        try:
            return datetime.fromisoformat(text.removesuffix(" UTC"))
        except ValueError:
            pass  # the table also accepts fields without zero padding
    return parse_with_table(text, stored_format)


def _parse_time_of_day(text: str, slot_unit: int | str) -> int | None:
    """Return milliseconds since midnight, or None."""
    if clock := _compile_regex(_CLOCK_REGEX).fullmatch(text):
        hours, minutes, seconds = (float(field or 0) for field in clock.groups())
        return round(1000 * (3600 * hours + 60 * minutes + seconds))
    if not _compile_regex(_NUMBER_REGEX).fullmatch(text):
        time = parse_with_format(f"{EPOCH_DATE} {text}", TIME_OF_DAY_FORMAT)
        return _convert_datetime(time) if time else None
    if isinstance(slot_unit, int) and slot_unit:
        offset = 1000 * slot_unit * float(text)
        return _round_half_away(offset) if 0 <= offset < DAY_MS + 1000 * slot_unit else None
    if not slot_unit and len(text.partition(".")[0]) != len("hhmmss"):
        return None
    hhmmss = float(text) * DIGIT_CLOCKS[slot_unit or "hhmmss"]
    hours, minutes, seconds = hhmmss // 10_000, hhmmss // 100 % 100, hhmmss % 100
    is_valid_second = seconds == 0 if slot_unit == "hhmm" else seconds < 60
    is_valid = 0 <= hhmmss <= 240_000 and minutes < 60 and is_valid_second
    return round(1000 * (3600 * hours + 60 * minutes + seconds)) if is_valid else None
