"""Infers a column's time format, and builds SQL that converts it to milliseconds since 1970 UTC."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

lazy import duckdb

from nextloc_min.data.ingest.database import Database, fetch_row
from nextloc_min.data.ingest.tables import Column, RowCheck
from nextloc_min.errors import DataError
from nextloc_min.schema.column_selection import ColumnRoles
from nextloc_min.schema.record_schema import get_time_unit_suffix
from nextloc_min.schema.time_table import (
    DATE_ORDERS,
    DAY_MS,
    END_TIME_MS,
    EXCEL_DAY_RANGE,
    EXCEL_EPOCH_MS,
    ISO,
    ISO_BASIC,
    MAX_PLAUSIBLE_TIME_MS,
    MILLISECONDS_PER_UNIT,
    MIN_PLAUSIBLE_TIME_MS,
    MIN_SUBSECOND_TIME_MS,
    MIN_TIME_MS,
    OFFSET_UNIT_MS,
    UNAMBIGUOUS_FORMATS,
    ZONE_REGEX,
    TextFormat,
    find_only_zone_name,
)

_YEAR_1900_MS = -25_567 * DAY_MS
_YEAR_1980_MS = 3652 * DAY_MS  # earlier than any trace, and later than seconds since midnight
_YEAR_2100_MS = 47_482 * DAY_MS
_SUBSECOND_UNITS = ("milliseconds", "microseconds", "nanoseconds")
_DIGIT_DATE = "year, month, day as digits"
_ISO_PREFIX_REGEX = "[12][0-9]{3}-[-0-9]{5}[T ][0-9]+:[0-9]+"
_OFFSET_REGEX = rf"(?i)(:[0-9]+|T[0-9]{{6}})(\.[0-9]*)? *([-+][0-9]|{ZONE_REGEX})"
# The hours and minutes of an offset anywhere in a value, but not the -07 of 2017-07-28.
_OFFSET_FIELDS_REGEX = (
    r"(?i)(?:^|[ :.(\[]|[0-9]T|[^/]GMT|UTC|[AP]M)[0-9]*"
    r"([-+][0-9]{1,2}?):?([0-9]{2})?(?:$|[^-0-9])"
)
_ZONE_NAME_REGEX = r"(?i)[A-Z]{2,}/[A-Z][-+/\w]*"
_ZONE_ABBREVIATION_REGEX = r"(?i):[0-9.]+ *[A-Z]{3,5}( [0-9]{4})?$"


@dataclass(frozen=True)
class TimeExpression:
    sql: str  # NULL if a value does not parse
    format_name: str  # for the summary and errors
    stored_format: str = ""  # RecordSchema.time_format
    has_date: bool = True  # False for day and slot numbers
    is_relative: bool = False  # the origin is not 1970, but midnight or a boot, for example
    has_offset: bool | None = None  # None if the format cannot have a UTC offset
    offset_sql: str = ""  # the UTC offset in quarter hours, if any. It may read the column `time`.
    slot_length: int = 0  # as in RecordSchema
    clock_digits: str = ""  # as in RecordSchema
    slot_format: str = ""  # the `format_name` of the time of day, if the time has two columns
    columns: ColumnRoles = field(default_factory=dict)  # "time", or "day" and "slot"
    checks: list[RowCheck] = field(default_factory=list)


def build_text_sql(value: str, text_format: TextFormat, pattern: str | None = None) -> str:
    """Return SQL that parses `value` with any pattern of `text_format`, or only with `pattern`."""
    if text_format.substitution:
        old, new = text_format.substitution
        value = f"replace({value}, '{old}', '{new}')"
    return _build_strptime_sql(value, repr(pattern or text_format.patterns))


def build_number_sql(value: str, unit_ms: float, start: float, end: float, origin: int = 0) -> str:
    """Return SQL for `origin` + `value` * `unit_ms`, if that product is in [start, end)."""
    # An exponent indicates that a spreadsheet has rounded the value.
    number = f"TRY_CAST({value} AS DOUBLE)"
    return f"""CASE WHEN {number} >= {start / unit_ms} AND {number} < {end / unit_ms}
        AND NOT contains({value}, 'E') THEN round({number} * {unit_ms})::BIGINT + {origin} END"""


def infer_formats(column: Column) -> dict[str, str]:
    """Return the name and SQL of the format that parses the most values, or of each if tied."""
    groups = _build_format_groups(column.text_sql)
    best_names = _find_best_formats(column.db, _merge_groups(groups), column.sample_sql)
    best_group = next(group for group in groups if best_names[0] in group)
    tied = {name: best_group[name] for name in best_names if name in best_group}
    if len(tied) > 1:
        return {name: tied[name] for name in _find_best_formats(column.db, tied, column.table.sql)}
    return tied


def resolve_timestamp(column: Column, date_format: str | None) -> TimeExpression:
    """Return the expression for `column`, in `date_format` or an inferred format."""
    if date_format:
        formats = {date_format: _build_explicit_sql(column, date_format)}
    else:
        formats = infer_formats(column)
    if len(formats) > 1:
        flags = " or ".join(f"--date-format {name}" for name in formats)
        raise DataError(
            f"{column.source}: times such as {column.values[0]!r} in {column.name!r} are "
            f"ambiguous; give {flags}"
        )
    ((name, sql),) = formats.items()
    if name == _DIGIT_DATE:
        return TimeExpression(sql, name, "digits")
    if name not in (*MILLISECONDS_PER_UNIT, "excel") and "%" not in name:
        return _resolve_text_timestamp(column, sql, name)

    (median_ms,) = fetch_row(column.db, f"SELECT median({sql}) FROM {column.sample_sql}")
    suffix_unit = get_time_unit_suffix(column.name) or name
    is_recent = _YEAR_1980_MS <= (median_ms or 0) < _YEAR_2100_MS
    # The column name or the year can contradict an inferred unit, as for time since boot.
    if not date_format and (suffix_unit != name or (name in _SUBSECOND_UNITS and not is_recent)):
        choices = f"{suffix_unit} or {name}" if suffix_unit != name else ", ".join(_SUBSECOND_UNITS)
        raise DataError(
            f"{column.source}: {column.name} {column.values[0]!r} is not a plausible time in "
            f"{suffix_unit} since 1970. Give its unit with --date-format: {choices}"
        )
    is_inferable = name in ("seconds", *_SUBSECOND_UNITS) and is_recent and suffix_unit == name
    return TimeExpression(
        sql,
        name,
        stored_format="" if is_inferable else name,
        is_relative=median_ms is not None and median_ms < _YEAR_1980_MS,
        offset_sql=_build_offset_sql(column, name) if "%z" in name.lower() else "",
        checks=[_build_zone_check(column)] if "%Z" in name else [],
    )


def _build_strptime_sql(value: str, patterns_sql: str, after_ms: int = _YEAR_1900_MS) -> str:
    # The lower bound is needed because %Y also matches the 17 of 28/07/17, as the year 17.
    parsed = f"epoch_ms(try_strptime({value}, {patterns_sql}))"
    return f"nullif(greatest({parsed}, {after_ms}), {after_ms})"


def _build_zone_rewrite_sql(value: str) -> str:
    """Return SQL that rewrites UTC+05:30, whose minutes DuckDB would drop, as GMT+05:30."""
    return rf"regexp_replace({value}, '(?i)UTC([-+])', 'GMT\1')"


def _build_format_groups(value: str) -> list[dict[str, str]]:
    """Return each format's SQL by name. An earlier group wins a tie; a tie in one is ambiguous."""
    # A cast replaces the ISO patterns. Alone, it would accept 17-07-28 and any zone name.
    iso_regex = f"(?i)[12][0-9]{{3}}[-/][-+/:.0-9 T]+({ZONE_REGEX}[-+:0-9]*)?"
    iso = f"""CASE WHEN regexp_full_match({value}, '{iso_regex}')
        THEN epoch_ms(TRY_CAST({_build_zone_rewrite_sql(value)} AS TIMESTAMPTZ)) END"""
    padded_digits = f"""CASE WHEN regexp_full_match({value}, '(19|20)([0-9][0-9]){{3,6}}')
        THEN rpad({value}, 14, '0') END"""
    excel_start, excel_end = (day * DAY_MS for day in EXCEL_DAY_RANGE)
    subsecond_range = MIN_SUBSECOND_TIME_MS, MAX_PLAUSIBLE_TIME_MS
    return [
        {ISO: iso},
        {ISO_BASIC: build_text_sql(value, UNAMBIGUOUS_FORMATS[ISO_BASIC])},
        {_DIGIT_DATE: _build_strptime_sql(padded_digits, "'%Y%m%d%H%M%S'")},
        {
            "seconds": build_number_sql(value, 1000, MIN_PLAUSIBLE_TIME_MS, MAX_PLAUSIBLE_TIME_MS),
            "excel": build_number_sql(value, DAY_MS, excel_start, excel_end, EXCEL_EPOCH_MS),
        },
        *(
            {unit: build_number_sql(value, MILLISECONDS_PER_UNIT[unit], *subsecond_range)}
            for unit in _SUBSECOND_UNITS
        ),
        {name: build_text_sql(value, date_order) for name, date_order in DATE_ORDERS.items()},
        *(
            {name: build_text_sql(value, text_format)}
            for name, text_format in UNAMBIGUOUS_FORMATS.items()
            if name not in (ISO, ISO_BASIC)
        ),
    ]


def _merge_groups(groups: list[dict[str, str]]) -> dict[str, str]:
    return {name: sql for group in groups for name, sql in group.items()}


def _find_best_formats(db: Database, sql_by_name: dict[str, str], rows_sql: str) -> list[str]:
    """Return the names of the expressions that are NULL for the fewest rows."""
    count_sql = ", ".join(f"count({sql})" for sql in sql_by_name.values())
    counts = fetch_row(db, f"SELECT {count_sql} FROM {rows_sql}")
    return [name for name, count in zip(sql_by_name, counts, strict=True) if count == max(counts)]


def _build_explicit_sql(column: Column, date_format: str) -> str:
    """Return SQL for --date-format. An explicit unit has no plausibility bounds."""
    db, value = column.db, column.text_sql
    if unit_ms := MILLISECONDS_PER_UNIT.get(date_format):
        return build_number_sql(value, unit_ms, MIN_TIME_MS, END_TIME_MS)
    if date_format == "excel":
        return build_number_sql(value, DAY_MS, 0, END_TIME_MS, EXCEL_EPOCH_MS)
    if sql := _merge_groups(_build_format_groups(value)).get(date_format):
        return sql
    db.execute("SET VARIABLE date_format = ?", [date_format])
    try:
        is_valid = "%" in date_format and db.execute("SELECT try_strptime('', ?)", [date_format])
    except duckdb.Error:
        is_valid = False
    if not is_valid:
        raise DataError(
            f"--date-format is {date_format!r}; give "
            f"{', '.join([*DATE_ORDERS, *MILLISECONDS_PER_UNIT])}, excel, "
            "or a pattern such as '%d/%m/%Y %H:%M'"
        )
    # DuckDB parses the words "epoch" and "infinity" under any pattern, so require a digit.
    required_regex = "[0-9]"
    if "%Z" in date_format:
        required_regex, value = rf"(?i)(^|[^a-z]){ZONE_REGEX}\b", _build_zone_rewrite_sql(value)
    value = f"CASE WHEN regexp_matches({value}, '{required_regex}') THEN {value} END"
    return _build_strptime_sql(value, "getvariable('date_format')", after_ms=_YEAR_1900_MS - 1)


def _resolve_text_timestamp(column: Column, sql: str, format_name: str) -> TimeExpression:
    """Require a UTC offset in all values or in none, because a mix would be sorted incorrectly."""
    value = column.text_sql
    offset_sql = f"regexp_matches({value}, '{_OFFSET_REGEX}')"
    majority_query = f"SELECT avg({offset_sql}::INTEGER) >= 0.5 FROM {column.sample_sql}"
    has_offset = bool(fetch_row(column.db, majority_query)[0])
    # Common ISO values need only one regex match. TIMESTAMP casts faster, but ignores an offset.
    offset_casts = {":[0-9.]+Z": "TIMESTAMP", ":[0-9.]+[-+][0-9:]+": "TIMESTAMPTZ"}
    casts = offset_casts if has_offset else {"[:0-9.]*": "TIMESTAMP"}
    fast_path = " ".join(
        f"""WHEN regexp_full_match({value}, '{_ISO_PREFIX_REGEX}{suffix_regex}')
        THEN epoch_ms(TRY_CAST({value} AS {sql_type}))"""
        for suffix_regex, sql_type in casts.items()
        if format_name == ISO
    )
    offset_check = RowCheck(
        f"CASE WHEN time IS NULL THEN {offset_sql} != {has_offset} AND {sql} IS NOT NULL END",
        [column.index],
        f"has {'no' if has_offset else 'an'} offset from UTC, but other times have "
        f"{'one' if has_offset else 'none'}; give every time its offset, or write all in one zone",
    )
    stored_format = ""
    if order := DATE_ORDERS.get(format_name):
        pattern_sql = {pattern: build_text_sql(value, order, pattern) for pattern in order.patterns}
        stored_format = _find_best_formats(column.db, pattern_sql, column.sample_sql)[0]
    return TimeExpression(
        f"CASE {fast_path} WHEN {offset_sql} = {has_offset} THEN {sql} END",
        format_name,
        stored_format,
        has_offset=has_offset if column.values else None,
        offset_sql=_build_offset_sql(column, format_name) if has_offset else "",
        checks=[_build_zone_check(column), offset_check],
    )


def _find_column_zones(column: Column) -> list[str]:
    """Return the zone of a timestamp column in each source, or nothing for a column of text."""
    descriptions = column.table.types[column.index : column.index + 1]
    if not descriptions or not descriptions[0].startswith(("datetime", "timestamp")):
        return []
    if descriptions == ["timestamp with time zone"]:  # Parquet has a zone only in Arrow's schema
        rows = column.db.execute(
            """SELECT file_name, try(from_base64(decode(value)))
            FROM parquet_kv_metadata(getvariable('files')) WHERE key = 'ARROW:schema'"""
        ).fetchall()
        schemas = {path: schema.decode("latin-1") for path, schema in rows if schema}
        descriptions = [schemas.get(os.path.abspath(path), "") for path in column.table.sources]
    return [find_only_zone_name(description) or "UTC" for description in descriptions]


def _build_offset_sql(column: Column, format_name: str) -> str:
    def build_zone_sql(zone: str) -> str:
        return f"epoch_ms(timezone({zone}, make_timestamp_ms(time)::TIMESTAMPTZ)) - time"

    value = column.text_sql
    if zones := _find_column_zones(column):  # DuckDB formats such a column in UTC
        column.db.execute("SET VARIABLE zones = ?", [zones])
        sql = f"({build_zone_sql("getvariable('zones')[file + 1]")}) // {OFFSET_UNIT_MS}"
        return "" if set(zones) == {"UTC"} else sql
    fields = f"regexp_extract({value}, '{_OFFSET_FIELDS_REGEX}', ['hours', 'minutes'])"
    hhmm = "TRY_CAST(nullif(f.hours, '') || lpad(f.minutes, 2, '0') AS INTEGER)"
    offsets = [f"[60000 * ({hhmm} // 100 * 60 + {hhmm} % 100) FOR f IN [{fields}]][1]"]
    if format_name == ISO:  # a fast path: this cast ignores a numeric offset
        offsets.insert(0, f"epoch_ms(TRY_CAST({value} AS TIMESTAMP)) - time")
    if format_name == ISO or "%Z" in format_name:
        name = f"nullif(regexp_extract({value}, '{_ZONE_NAME_REGEX}'), '')"
        offsets.append(build_zone_sql(name))
    return f"""CASE WHEN time IS NOT NULL AND NOT ends_with({value}, 'Z')
        THEN coalesce({", ".join(offsets)}) // {OFFSET_UNIT_MS} END"""


def _build_zone_check(column: Column) -> RowCheck:
    return RowCheck(
        f"""CASE WHEN time IS NULL THEN regexp_matches({column.text_sql},
        '{_ZONE_ABBREVIATION_REGEX}') AND NOT regexp_matches({column.text_sql}, '(?i)UTC|GMT')
        END""",
        [column.index],
        "has an ambiguous time zone abbreviation; write Z, UTC, GMT, an offset such as +01:00, or "
        "a full name such as Europe/London",
    )
