"""Resolves a table's time: one column, or a day column and a time-of-day column."""

from __future__ import annotations

import re
import shlex
from dataclasses import replace
from itertools import islice

from nextloc_min.data.ingest.database import fetch_row
from nextloc_min.data.ingest.tables import Column, RowCheck, Table
from nextloc_min.data.ingest.time_sql import (
    TimeExpression,
    build_number_sql,
    build_text_sql,
    resolve_timestamp,
)
from nextloc_min.errors import DataError
from nextloc_min.schema.column_selection import (
    DEFAULT_SLOT_SECONDS,
    ColumnRoles,
    check_day_numbers,
    get_slot_seconds,
    get_slot_unit,
    is_slot_column,
)
from nextloc_min.schema.options import ReadOptions
from nextloc_min.schema.record_schema import get_column_role
from nextloc_min.schema.step_rule import StepRule, format_duration
from nextloc_min.schema.time_format import DAY_OR_SLOT_REGEX
from nextloc_min.schema.time_table import (
    DATE_ORDERS,
    DAY_MS,
    DIGIT_CLOCKS,
    END_TIME_MS,
    EPOCH_DATE,
    MILLISECONDS_PER_UNIT,
    MIN_TIME_MS,
    TIME_OF_DAY_FORMAT,
    UNAMBIGUOUS_FORMATS,
    parse_with_pattern,
)

CLOCK_REGEX = r"[0-9]{1,2}:[0-9]{2}(:[0-9]{2}(\.[0-9]+)?)?( ?[AaPp][Mm])?"
_HHMMSS_REGEX = r"([01][0-9]|2[0-3])([0-5][0-9]){2}"
_NUMBER_REGEX = r"-?[0-9]+(\.[0-9]+)?"
_ZONE_ABBREVIATION_PATTERN = re.compile(r":[0-9.]+(?: [AP]M)? ?(?!UTC|GMT)([A-Z]{3,5})(?![\w/])")
IGNORE_DAY_HINT = "--day none --date-format seconds (or its unit)"
_HOUR_MS = DAY_MS // 24


def resolve_time(
    table: Table, columns: ColumnRoles, options: ReadOptions, rule: StepRule
) -> TimeExpression | None:
    """Return None if there is no time column. A day column is used only with a time of day."""
    if not (indices := columns.get("slot") or columns.get("time")):
        return None
    column = Column(table, indices[0])
    if "%" not in (options.date_format or ""):
        _reject_zone_abbreviation(column)
    if "day" in columns:
        time = _resolve_two_columns(columns["day"][0], column, options, rule)
    else:
        _reject_time_of_day(column, options)
        time = _resolve_single_column(column, options, rule)
    used = {"day": columns["day"], "slot": indices} if time.slot_format else {"time": indices}
    hint = "--date-format" + (" or --slot-length" if time.slot_format else "")
    parse_check = RowCheck(
        f"NOT coalesce(time BETWEEN {MIN_TIME_MS} AND {END_TIME_MS} - 1, false)",
        [index for (index,) in used.values()],
        f"is not a time (as {time.format_name}); fix the row or give {hint}",
    )
    return replace(time, columns=used, checks=[*time.checks, parse_check])


def advances_with_days(table: Table, time_sql: str, day_sql: str) -> bool:
    """Return whether a relative time increases at the rate of the days, and so needs no date."""
    query = f"""SELECT max(time) > {DAY_MS} AND max(day) > min(day)
        AND max(time - day) - min(time - day) <= {DAY_MS}
        FROM (SELECT {time_sql} AS time, {day_sql} AS day FROM {table.sql})"""
    return bool(fetch_row(table.db, query)[0])


def _reject_zone_abbreviation(column: Column) -> None:
    """If all sampled times have one abbreviation, name the patterns that match it literally."""
    match = _ZONE_ABBREVIATION_PATTERN.search(column.values[0]) if column.values else None
    if not match:
        return
    zone = match[1]
    patterns: list[str] = []
    for text_format in (*UNAMBIGUOUS_FORMATS.values(), *DATE_ORDERS.values()):
        candidates = (
            pattern.replace("%z", zone) if "%z" in pattern else f"{pattern} {zone}"
            for pattern in text_format.patterns
        )
        matches = (p for p in candidates if all(parse_with_pattern(v, p) for v in column.values))
        patterns += islice(matches, 1)
    if patterns:
        flags = " or ".join(f"--date-format '{pattern}'" for pattern in dict.fromkeys(patterns))
        raise DataError(
            f"{column.source}: {column.name} {column.values[0]!r} has an ambiguous time zone "
            "abbreviation. Write an offset such as +01:00 or a name such as Europe/London or, to "
            f"read every {zone} time as UTC, give {flags}"
        )


def _resolve_two_columns(
    day_index: int, column: Column, options: ReadOptions, rule: StepRule
) -> TimeExpression:
    table, source, name = column.table, column.source, column.name
    day_name = table.names[day_index]
    if time_of_day := _resolve_time_of_day(column, options, rule):
        days = _resolve_days(day_column := Column(table, day_index), options)
        if _has_time_of_day(day_column, days):
            raise DataError(
                f"{source}: {day_name!r} contains times of day, and so does {name!r}. Give "
                f"--time {shlex.quote(day_name)} to use it alone, or keep only dates in it"
            )
        return replace(
            days,
            sql=f"({days.sql} + {time_of_day.sql})",
            format_name=f"{days.format_name} and {time_of_day.format_name}",
            slot_length=time_of_day.slot_length,
            clock_digits=time_of_day.clock_digits,
            slot_format=time_of_day.format_name,
        )

    time = _resolve_single_column(column, options, rule)
    if not (options.day or options.slot):
        if not time.is_relative:
            return time
        # --date-format describes the time column here.
        days = _resolve_days(Column(table, day_index), replace(options, date_format=None))
        if advances_with_days(table, time.sql, days.sql):
            return time
    elif not time.is_relative:
        raise DataError(
            f"{source}: {name!r} contains no times of day, so {day_name!r} would not be used. If "
            f"it contains timestamps, give --time {shlex.quote(name)} without --day and --slot"
        )
    raise DataError(
        f"{source}: {name!r}, such as {column.values[0]!r}, does not order the days of "
        f"{day_name!r}. Write it as 08:15:00, or give its unit within a day, as in "
        "--slot-length 1s, 1min, hhmm or hhmmss. If it accumulates across days, give "
        f"{IGNORE_DAY_HINT}"
    )


def _has_time_of_day(column: Column, days: TimeExpression) -> bool:
    """Return False if all sampled values are midnights of one zone, allowing for DST."""
    rows = column.db.execute(f"SELECT DISTINCT {days.sql} FROM {column.sample_sql}")
    offsets = {time % DAY_MS for (time,) in rows.fetchall() if time is not None}
    if any(offset % (_HOUR_MS // 4) for offset in offsets):
        return True
    is_dst_pair = any(offsets == {offset, (offset + _HOUR_MS) % DAY_MS} for offset in offsets)
    return len(offsets) > 1 and not is_dst_pair


def _reject_time_of_day(column: Column, options: ReadOptions) -> None:
    is_padded = any(value[0] == "0" for value in column.values) and all(
        re.fullmatch(_HHMMSS_REGEX, value) for value in column.values
    )
    is_clock = (is_padded and not options.slot_length) or column.majority_matches(CLOCK_REGEX)
    message = (
        f"{column.source}: {column.name!r} contains times of day without a date. Select the date "
        "column with --day, or give --time none"
    )
    if options.slot_length in DIGIT_CLOCKS:
        raise DataError(message)
    if is_clock and not options.date_format:
        value = column.values[0].upper()
        directives = iter(("%I" if value.endswith("M") else "%H", "%M", "%S", "%f"))
        pattern = re.sub("[AP]M", "%p", value)
        pattern = re.sub("[0-9]+", lambda _: next(directives, ""), pattern)
        raise DataError(
            f"{message}. If it is all one day, give --date-format "
            f"'{'%H%M%S' if is_padded else pattern}'"
        )


def _resolve_single_column(column: Column, options: ReadOptions, rule: StepRule) -> TimeExpression:
    if get_column_role(column.name) == "day":
        return _resolve_days(column, options)
    is_slot = options.slot_length or (is_slot_column(column.name) and not options.date_format)
    if is_slot and column.majority_matches(DAY_OR_SLOT_REGEX):
        seconds = get_slot_seconds(column.name, options) or _infer_slot_seconds(column, rule)
        return _build_slot_expression(column, seconds, 1e14)
    time = resolve_timestamp(column, options.date_format)
    is_inferred_unit = not options.date_format and time.stored_format != "digits"
    if is_inferred_unit and column.majority_matches(_NUMBER_REGEX):
        range_check = RowCheck(
            f"""CASE WHEN time IS NULL
            THEN regexp_full_match({column.text_sql}, '{_NUMBER_REGEX}') END""",
            [column.index],
            "is not a plausible time since 1970 in the unit of this column. Fix the row or, if it "
            "has another origin, give its unit with --date-format: "
            + ", ".join(MILLISECONDS_PER_UNIT),
        )
        return replace(time, checks=[range_check])
    return time


def _resolve_days(column: Column, options: ReadOptions) -> TimeExpression:
    if not options.date_format and column.majority_matches(DAY_OR_SLOT_REGEX):
        check_day_numbers(column.table.names, column.index, column.source, options)
        sql = build_number_sql(f"c{column.index}", DAY_MS, -1e5 * DAY_MS, 1e5 * DAY_MS)
        return TimeExpression(sql, "day numbers", "days", has_date=False)
    days = resolve_timestamp(column, options.date_format)
    if days.is_relative and not options.date_format:
        raise DataError(
            f"{column.source}: cannot infer the date format of {column.name} {column.values[0]!r}; "
            "give a pattern, as in --date-format '%y%m%d' or '%d%m%Y', or a unit, as in "
            "--date-format days"
        )
    return days


def _resolve_time_of_day(
    column: Column, options: ReadOptions, rule: StepRule
) -> TimeExpression | None:
    """Return an expression in milliseconds since midnight, or None for other values."""
    if column.majority_matches(CLOCK_REGEX):
        value = f"'{EPOCH_DATE} ' || nullif({column.text_sql}, '')"
        return TimeExpression(build_text_sql(value, TIME_OF_DAY_FORMAT), "clock times")
    is_small_number = column.majority_matches(r"-?[0-9]{1,6}(\.[0-9]+)?")
    if not is_small_number and options.slot_length not in DIGIT_CLOCKS:
        return None
    unit = get_slot_unit(column.name, options)
    if not unit and column.majority_matches(r"-?0?[0-9]{1,2}(\.[0-9]+)?"):
        unit = _infer_slot_seconds(column, rule)
    if not (unit := unit or _infer_digit_clock(column)):
        return None
    if isinstance(unit, int):
        return _build_slot_expression(column, unit, DAY_MS + 1000 * unit)
    sql = _build_digit_clock_sql(column, unit)
    return TimeExpression(sql, f"clock times as {unit}", clock_digits=unit)


def _build_slot_expression(column: Column, seconds: int, end_ms: float) -> TimeExpression:
    sql = build_number_sql(f"c{column.index}", 1000 * seconds, 0, end_ms)
    name = f"slots of {format_duration(seconds)}"
    return TimeExpression(sql, name, "slots", has_date=False, is_relative=True, slot_length=seconds)


def _build_digit_clock_sql(column: Column, digit_clock: str) -> str:
    """Return SQL that converts hhmm or hhmmss to milliseconds since midnight."""
    hhmmss = f"({column.number_sql} * {DIGIT_CLOCKS[digit_clock]})"
    hour = f"floor({hhmmss} / 1e4)"
    minute = f"floor({hhmmss} / 100) % 100"
    second = f"{hhmmss} % 100"
    is_valid_second = f"{second} = 0" if digit_clock == "hhmm" else f"{second} < 60"
    return f"""CASE WHEN {hhmmss} BETWEEN 0 AND 240000 AND {minute} < 60 AND {is_valid_second}
        THEN round(1000 * (3600 * {hour} + 60 * ({minute}) + {second}))::BIGINT END"""


def _infer_digit_clock(column: Column) -> str:
    """Return hhmm or hhmmss if all values are valid in it and cannot be counts, or else ""."""
    number, width = column.number_sql, f"length(split_part({column.text_sql}, '.', 1))"
    all_valid = (
        f"count({_build_digit_clock_sql(column, digit_clock)}) = count({number})"
        for digit_clock in DIGIT_CLOCKS
    )
    minimum, maximum, min_width, max_width, is_hhmm, is_hhmmss = fetch_row(
        column.db,
        f"""SELECT min({number}), max({number}), min({width}), max({width}), {", ".join(all_valid)}
        FROM {column.table.sql} WHERE {number} IS NOT NULL""",
    )
    if is_hhmmss and max_width == 6:  # seconds since midnight have at most five digits
        return "hhmmss"
    if is_hhmm and max_width == 4:
        is_zero_padded = min_width == 4 and minimum < 1000
        if maximum > 24 * 60 or is_zero_padded:
            return "hhmm"
    return ""


def _infer_slot_seconds(column: Column, rule: StepRule) -> int:
    """Return the default slot length, unless the column's maximum contradicts it."""
    # Any length that fits within a day sorts correctly; only gaps and slots need the exact one.
    (maximum,) = fetch_row(column.db, f"SELECT max({column.number_sql}) FROM {column.table.sql}")
    if (maximum or 0) > 48 or (rule.max_gap and maximum not in (47, 48)):
        raise DataError(
            f"{column.source}: {column.name!r} counts up to {maximum or 0:g} in a day; "
            "give its unit, as in --slot-length 15min, 1h, hhmm or hhmmss"
        )
    return DEFAULT_SLOT_SECONDS
