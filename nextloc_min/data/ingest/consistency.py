"""Checks the chosen columns against unused ones, such as a second time column or an area code.

The unused columns are loaded with the records and checked afterwards, so files are scanned once.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Sequence

import numpy as np

from nextloc_min.data.ingest.database import Database, fetch_row
from nextloc_min.data.ingest.ids import Locator, encode_location_ids
from nextloc_min.data.ingest.layout import TableLayout
from nextloc_min.data.ingest.tables import Column, Table, build_present_sql
from nextloc_min.data.ingest.time_layout import CLOCK_REGEX, IGNORE_DAY_HINT, advances_with_days
from nextloc_min.data.ingest.time_sql import infer_formats
from nextloc_min.errors import DataError
from nextloc_min.schema.column_selection import find_area_columns, find_unused_columns
from nextloc_min.schema.options import ReadOptions
from nextloc_min.schema.record_schema import get_column_role
from nextloc_min.schema.time_table import DAY_MS, MILLISECONDS_PER_UNIT

_PREFILTER_ROWS = 100  # a column is sampled only if one of these rows matches _TIME_LIKE_PATTERN
_TIME_LIKE_PATTERN = re.compile(r"^[0-9]{8}|:[0-9]{2}|[0-9][-/. ]\w+[-/. ][0-9]|[0-9], [0-9]{4}")
_DATETIME_REGEX = r".{4,40}[0-9][ T][0-9]{1,2}:[0-9]{2}.{0,40}"  # including unsupported formats
_YEAR_1990_MS, _DECADE_MS = 7305 * DAY_MS, 3652 * DAY_MS
_ALL_ZERO_REGEX = r"0[-0]*(\.0+)?"

type ExtraColumns = dict[str, tuple[str, str]]  # optional columns of `records`: SQL type and value


class ConsistencyChecker:
    """In its methods, `records_sql` selects the valid records with their `row_index`."""

    def __init__(self, db: Database, options: ReadOptions, locate_row: Locator) -> None:
        self._db, self._options, self._locate_row = db, options, locate_row
        # For each kind of unused column, a map from its name in the data to its name in `records`.
        self._aliases: dict[str, dict[str, str]] = {"other_time": {}, "other_date": {}, "area": {}}
        self._has_coordinates = False
        self._source_without_unit: str | None = None  # a table whose times have no known unit

    def register_columns(self, layout: TableLayout) -> ExtraColumns:
        """Return the unused columns that must be loaded from a table."""
        table, columns, time, options = layout.table, layout.columns, layout.time, self._options
        unused = [i for i in find_unused_columns(table.names, columns) if table.names[i] != "_"]
        extra_columns: ExtraColumns = {}

        def add_column(kind: str, column: int, sql_type: str, sql: str) -> None:
            aliases = self._aliases[kind]
            alias = aliases.setdefault(table.names[column], f"{kind}{len(aliases)}")
            extra_columns.setdefault(alias, (sql_type, sql))

        # Row order matters if there is no time, and within each day if the time is only a date.
        is_date = "time" in columns and get_column_role(table.names[columns["time"][0]]) == "day"
        if (time is None or is_date) and options.time is None and not options.day:
            regex = f"{_DATETIME_REGEX}|{CLOCK_REGEX}" if is_date else _DATETIME_REGEX
            for column in _sample_time_like_columns(table, unused):
                if column.majority_matches(regex) or _infer_timestamp_sql(column):
                    is_present = build_present_sql(column.index)
                    sql = f"CASE WHEN {is_present} THEN hash({column.text_sql}) END"
                    add_column("other_time", column.index, "UBIGINT", sql)
        elif time and time.is_relative and "day" not in columns and not options.day:
            for column in _sample_time_like_columns(table, unused):
                sql = _infer_timestamp_sql(column)
                if sql and not advances_with_days(table, time.sql, sql):
                    add_column("other_date", column.index, "BIGINT", f"({sql}) // {DAY_MS}")
        # A day column confirms the unit of a relative time. Its magnitude does not.
        has_unit = layout.options.date_format or "day" in columns
        if time and time.is_relative and time.format_name == "seconds" and not has_unit:
            self._source_without_unit = table.sources[0]
        if len(columns.get("location", ())) == 1:
            for index in find_area_columns(table.names, table.names[columns["location"][0]]):
                add_column("area", index, "VARCHAR", f"c{index}")
            sql_by_role = {get_column_role(table.names[index]): f"c{index}" for index in unused}
            if "lat" in sql_by_role and "lon" in sql_by_role:
                self._has_coordinates = True
                sql = _build_at_origin_sql(sql_by_role["lat"], sql_by_role["lon"])
                extra_columns["at_origin"] = "BOOLEAN", sql
        return extra_columns

    def check_times(self, records_sql: str, time_name: str) -> None:
        """Reject unused times that vary within a user, and an unknown unit. Needs `user_codes`."""
        records_sql = f"(FROM {records_sql} AS r JOIN user_codes ON r.user = raw_id)"
        for name, alias in self._aliases["other_time"].items():
            (row,) = fetch_row(
                self._db,
                f"""SELECT min(last_row) FROM (SELECT max(row_index) AS last_row FROM {records_sql}
                GROUP BY code, time HAVING min({alias}) < max({alias}))""",
            )
            if row is not None:
                raise DataError(
                    f"{self._locate_row(row)}: {name!r} contains times, but is not a recognized "
                    f"time column. Give --time {shlex.quote(name)} to use it, or --time none to "
                    "keep the row order without times"
                )
        for name, alias in self._aliases["other_date"].items():
            query = f"SELECT 1 FROM {records_sql} GROUP BY code HAVING min({alias}) < max({alias})"
            if self._db.execute(f"{query} LIMIT 1").fetchall():
                raise DataError(
                    f"{time_name!r} does not order the days of {name!r}. Give --day "
                    f"{shlex.quote(name)} to use both, or {IGNORE_DAY_HINT} to ignore the dates"
                )
        if self._source_without_unit:
            raise DataError(
                f"{self._source_without_unit}: {time_name!r} is too small for a Unix time after "
                f"1980. Give its unit with --date-format: {', '.join(MILLISECONDS_PER_UNIT)}. If "
                "it only numbers the rows, give --time none"
            )

    def check_areas(self, records_sql: str, id_name: str) -> Iterator[str]:
        """Reject an id in several areas, or yield a note if --location selected the id column.

        Needs `location_codes`.
        """
        conflicts = {
            name: conflict
            for name, alias in self._aliases["area"].items()
            if (conflict := self._find_area_conflict(records_sql, alias))
        }
        if conflicts:
            area_name, (row, location, area) = next(iter(conflicts.items()))
            message = (
                f"{self._locate_row(row)}: {id_name} {location!r} has {area_name} {area!r} here "
                f"and another {area_name} in an earlier row, so it is not unique. Give --location "
                f"{shlex.quote(','.join([*conflicts, id_name]))} to combine the columns"
            )
            if self._options.location is None:
                raise DataError(
                    f"{message}, or --location {shlex.quote(id_name)} if it does identify one "
                    "location"
                )
            yield message

    def find_placeholder_ids(self, records_sql: str) -> list[str]:
        """Return the all-zero ids that are mostly at 0, 0, if any record is elsewhere.

        Check-in data uses such ids for a missing location. Needs `raw_ids`.
        """
        db, any_at_origin = self._db, "SELECT 1 FROM records WHERE at_origin LIMIT 1"
        if not (self._has_coordinates and db.execute(any_at_origin).fetchall()):
            return []
        rows = db.execute(
            f"""SELECT trim(raw_id) FROM raw_ids
            WHERE regexp_full_match(trim(raw_id), '{_ALL_ZERO_REGEX}')"""
        ).fetchall()
        if not rows:
            return []
        rows = db.execute(
            f"""SELECT trim(location) AS id FROM {records_sql}
            WHERE list_contains(?, trim(location))
            AND EXISTS (FROM {records_sql} WHERE NOT at_origin)
            GROUP BY id HAVING avg(at_origin::INTEGER) > 0.5 ORDER BY id""",
            [[raw_id for (raw_id,) in rows]],
        ).fetchall()
        return [raw_id for (raw_id,) in rows]

    def _find_area_conflict(self, records_sql: str, alias: str) -> tuple[int, str, str] | None:
        """Return the row, id and area of a record whose id occurred earlier in another area."""
        pairs = self._db.execute(
            f"""SELECT code, row_index, location, coalesce(area, '') AS area FROM (
            SELECT location, {alias} AS area, min(row_index) AS row_index
            FROM {records_sql} GROUP BY ALL)
            JOIN location_codes ON location = raw_id WHERE code >= 0
            QUALIFY count(*) OVER (PARTITION BY code) > 1 ORDER BY code, row_index"""
        ).fetchnumpy()
        area_codes, _, _ = encode_location_ids(
            pairs["area"].tolist(),
            lambda index: self._locate_row(int(pairs["row_index"][index])),
            self._options.missing_ids,
        )
        with_area = np.flatnonzero(area_codes >= 0)
        is_same_id = np.diff(np.asarray(pairs["code"])[with_area]) == 0
        conflicts = with_area[1:][is_same_id & (np.diff(area_codes[with_area]) != 0)]
        if not len(conflicts):
            return None
        index = conflicts[0]
        row, location, area = (pairs[key][index] for key in ("row_index", "location", "area"))
        return int(row), str(location), str(area)


def _sample_time_like_columns(table: Table, indices: Sequence[int]) -> Iterator[Column]:
    if not indices:
        return
    selection = ", ".join(f"trim(c{index})" for index in indices)
    query = f"SELECT {selection} FROM {table.sql} LIMIT {_PREFILTER_ROWS}"
    columns = zip(*table.db.execute(query).fetchall(), strict=True)
    for index, values in zip(indices, columns, strict=False):
        if any(_TIME_LIKE_PATTERN.search(value or "") for value in values):
            yield Column(table, index)


def _infer_timestamp_sql(column: Column) -> str:
    """Return the SQL of the column's timestamps, or "" if it contains other values."""
    sql = next(iter(infer_formats(column).values()))
    # Large ids also parse as times, but rarely as times within one recent decade.
    (is_time,) = fetch_row(
        column.db,
        f"""SELECT count(t) > count(*) / 2 AND median(t) > {_YEAR_1990_MS}
        AND quantile_disc(t, 0.9) - quantile_disc(t, 0.1) < {_DECADE_MS}
        FROM (SELECT {sql} AS t FROM {column.sample_sql})""",
    )
    return sql if is_time else ""


def _build_at_origin_sql(lat: str, lon: str) -> str:
    # The first character shows that most latitudes are not 0, which saves two casts.
    return f"""CASE WHEN {lat} >= '1' AND {lat} < ':' OR {lat} >= '-1' AND {lat} < '-:' THEN false
        ELSE TRY_CAST({lat} AS DOUBLE) = 0 AND TRY_CAST({lon} AS DOUBLE) = 0 END"""
