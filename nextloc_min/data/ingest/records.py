"""Loads tables into the DuckDB table `records`, validates every row, and encodes the ids.

Encoding a column creates the table `<column>_codes`: raw_id, count, first_row and code.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from h3.api.basic_int import latlng_to_cell

from nextloc_min import _kernel
from nextloc_min.data.ingest.consistency import ConsistencyChecker
from nextloc_min.data.ingest.database import fetch_row
from nextloc_min.data.ingest.ids import (
    Locator,
    describe_ids,
    encode_location_ids,
    encode_user_ids,
)
from nextloc_min.data.ingest.layout import TableLayout, build_id_checks, build_location_expression
from nextloc_min.data.ingest.summary import Summary
from nextloc_min.data.ingest.tables import RowCheck, Table, build_present_sql
from nextloc_min.data.ingest.time_sql import TimeExpression
from nextloc_min.data.paths import MAX_STEPS, Codes
from nextloc_min.errors import DataError
from nextloc_min.schema.column_selection import find_columns, format_columns

_BATCH_ROWS = 1 << 21  # records per fetch, which bounds the memory
_MAX_QUOTED_CHARACTERS = 60  # of an invalid field
# The status of a row. If the check at index i failed, it is _FAILED + i.
VALID, _EMPTY, _HEADER, _FAILED = range(4)
_MAX_DEGREES = {"lat": 90, "lon": 180}
# Receivers report 0, 0 when they have no fix.
_IS_FIX_SQL = "abs(lat) <= {lat} AND abs(lon) <= {lon} AND (lat != 0 OR lon != 0)".format_map(
    _MAX_DEGREES
)
_TRUE_VALUES_SQL = "('1', '1.0', 'true', 'yes')"
_FALSE_VALUES_SQL = "('0', '0.0', 'false', 'no', '', 'nan', 'none', '<na>')"

# Up to this share, out-of-range coordinates are receiver errors rather than the wrong columns.
_MAX_OUT_OF_RANGE_SHARE = 0.01
# Up to this share, rows without a user are dropped. More suggest merged cells or the wrong column.
_MAX_MISSING_USER_SHARE = 0.05
_VALID_RECORDS_SQL = f"(SELECT *, rowid AS row_index FROM records WHERE status = {VALID})"


class Records:
    """The table `records`: file, status, user, time, and location or lat and lon. Ids are text.

    With `load_fixes`, it also has utc_offset, and any coordinates as fix_lat and fix_lon. The
    column named `target_column` is stored as is_target. `checker` adds the columns that it needs.
    """

    def __init__(
        self,
        layout: TableLayout,
        summary: Summary,
        load_fixes: bool,
        target_column: str | None,
        user_by_file: dict[str, str],
    ) -> None:
        """Load the first table. Its `layout` defines the schema, and later tables must match it."""
        self._user_by_file = user_by_file
        self.db, self.layout, self.summary = layout.table.db, layout, summary
        self.load_fixes, self.target_column = load_fixes, target_column
        self.checker = ConsistencyChecker(self.db, layout.options, self.locate_row)
        self.has_fixes = self.has_offsets = False
        self._tables: list[Table] = []
        self._row_offsets = [0]  # each table's first rowid, then the row count
        self._time_properties: dict[str, tuple[str, str]] = {}  # the first value and its source
        self.append_table(layout)

    def append_table(self, layout: TableLayout) -> None:
        self._check_compatibility(layout)
        if layout.hour_count:  # the Changchun layout has neither users nor times
            self._insert_rows(layout, [layout.location.sql], ["location"], [])
            return
        table, time, location = layout.table, layout.time, layout.location
        if time:
            self.summary.time_format = time.format_name
        time_sql = time.sql if time else "NULL::BIGINT"
        selections = [self._build_user_sql(layout), f"{time_sql} AS time", location.sql]
        names = ["user", "time", *(["lat", "lon"] if layout.has_coordinates else ["location"])]
        checks = (time.checks if time else []) + location.checks
        checks += build_id_checks(table, layout.columns.get("user", []))
        extra_columns = self.checker.register_columns(layout)
        position_columns = layout.position_columns
        if self.load_fixes and (position_columns or layout.has_coordinates):
            self.has_fixes = True
            if position_columns:
                selections.append(build_location_expression(table, position_columns).sql)
            for role in ("lat", "lon"):
                extra_columns[f"fix_{role}"] = "INTEGER", build_fix_sql(role)
        if self.target_column:
            is_target, target_check = _resolve_target_column(table, self.target_column)
            extra_columns["is_target"] = "BOOLEAN", is_target
            checks.append(target_check)
        for name, (sql_type, sql) in extra_columns.items():
            if self._tables:
                self.db.execute(f"ALTER TABLE records ADD COLUMN IF NOT EXISTS {name} {sql_type}")
            selections.append(f"({sql})::{sql_type} AS {name}")
            names.append(name)
        if self.load_fixes and time and time.offset_sql:
            self.has_offsets = True
            if self._tables:
                self.db.execute("ALTER TABLE records ADD COLUMN IF NOT EXISTS utc_offset TINYINT")
            # In `selections`, each use of `time` would parse it again.
            names.append(f"TRY_CAST({time.offset_sql} AS TINYINT) AS utc_offset")
        self._insert_rows(layout, selections, names, checks)

    def locate_row(self, row: int) -> str:
        """Format the file and line of the record with this rowid."""
        table_index = bisect_right(self._row_offsets, row) - 1
        file_index, first_row = fetch_row(
            self.db,
            f"""SELECT file, min(rowid) FROM records WHERE rowid >= {self._row_offsets[table_index]}
            AND file = (SELECT file FROM records WHERE rowid = {row}) GROUP BY file""",
        )
        row_index = (row - first_row) // (self.layout.hour_count or 1)
        return self._tables[table_index].locate_row(file_index, row_index)

    def iterate_batches(self) -> Iterator[str]:
        """Yield the FROM clause of each batch of records."""
        for start in range(0, self._row_offsets[-1], _BATCH_ROWS):
            yield f"records WHERE rowid >= {start} AND rowid < {start + _BATCH_ROWS}"

    def _check_compatibility(self, layout: TableLayout) -> None:
        """Tables may differ in column names and time formats, if their times are comparable."""
        source = layout.table.sources[0]
        for kind, value, hint in _list_time_properties(layout.time) if layout.time else ():
            first_value, first_source = self._time_properties.setdefault(kind, (value, source))
            if value != first_value:
                raise DataError(
                    f"{source} has {value}, but {first_source} has {first_value}; {hint}"
                )
        if layout.description != self.layout.description:
            raise DataError(
                f"{source} contains {layout.description}, but {self.layout.table.sources[0]} "
                f"contains {self.layout.description}; read files of one kind together"
            )

    def _build_user_sql(self, layout: TableLayout) -> str:
        if not layout.options.user_from:
            return f"c{layout.columns['user'][0]} AS user"
        if not self.summary.files:
            raise DataError("--user-from needs files; give the frame a user column")
        user_ids = [self._user_by_file[source] for source in layout.table.sources]
        self.db.execute("SET VARIABLE user_ids = ?", [user_ids])
        return "getvariable('user_ids')[file + 1] AS user"

    def _insert_rows(
        self, layout: TableLayout, selections: list[str], names: list[str], checks: list[RowCheck]
    ) -> None:
        """Evaluate `selections`, and store those in `names`. Raise for the first invalid row."""
        db, table = self.db, layout.table
        db.execute(
            f"""{"INSERT INTO records BY NAME" if self._tables else "CREATE TABLE records AS"}
            SELECT file, {_build_status_sql(layout, checks)} AS status, {", ".join(names)}
            FROM (SELECT *, {", ".join(selections)} FROM {table.sql})"""
        )
        table.check_rejects()
        start = self._row_offsets[-1]
        self._tables.append(table)
        self._row_offsets.append(fetch_row(db, "SELECT count(*) FROM records")[0])
        if self._row_offsets[-1] > MAX_STEPS:
            raise DataError(f"the data has over {MAX_STEPS:,} records; read fewer users or days")
        status_counts = db.execute(
            f"""SELECT status, count(*), min(rowid) FROM records WHERE rowid >= {start}
            GROUP BY status ORDER BY 3"""
        ).fetchall()
        for status, count, row in status_counts:
            row_count = count // (layout.hour_count or 1)
            if status == VALID:
                self.summary.records += row_count
            elif status < _FAILED:
                reason = "empty rows" if status == _EMPTY else "repeated headers"
                self.summary.left_out[reason] += row_count
            else:
                check = checks[status - _FAILED]
                _, *values = fetch_row(db, f"FROM {table.sql} LIMIT 1 OFFSET {row - start}")
                quoted = " with ".join(
                    f"{table.names[column]} {(values[column] or '')[:_MAX_QUOTED_CHARACTERS]!r}"
                    for column in check.columns
                )
                raise DataError(
                    f"{self.locate_row(row)}: {quoted} {check.message}{_format_similar_rows(count)}"
                )


def build_fix_sql(role: str) -> str:
    """Return SQL for the column lat or lon in 1e-7 degrees, or NULL if the two are not a fix."""
    return f"CASE WHEN {_IS_FIX_SQL} THEN round({role} * {_kernel.UNITS_PER_DEGREE}) END"


def _format_similar_rows(count: int) -> str:
    """Return the suffix for an error that quotes the first of `count` invalid rows."""
    return f" ({count - 1:,} more rows have this error)" if count > 1 else ""


def _list_time_properties(time: TimeExpression) -> Iterator[tuple[str, str, str]]:
    """Yield what all tables must agree on: its kind, its value and the hint for a mismatch."""
    if time.has_offset is not None:
        value = "times with an offset from UTC" if time.has_offset else "times without an offset"
        yield "offset", value, "give every time its offset, or write all in one zone"
    if time.slot_format and (time.slot_length or time.clock_digits):
        yield "slot unit", time.slot_format, "choose one with --slot-length"


def _build_status_sql(layout: TableLayout, checks: list[RowCheck]) -> str:
    table, db = layout.table, layout.table.db
    # Testing one used column first avoids concatenating the fields of most rows.
    column = next(iter(layout.used_columns.values()))[0]
    row_text = f"concat({table.columns_sql})"
    is_empty = f"(c{column} IS NULL OR c{column} < '!') AND trim({row_text}) = ''"
    if len(table.names) == 1:
        is_empty = "false"  # an empty line is then a missing location
    db.execute("SET VARIABLE header = ?", [table.names[column]])
    db.execute("SET VARIABLE names = ?", ["".join(table.names).replace(" ", "")])
    # A row without a user is dropped later, so its other fields need not be valid.
    has_user = build_present_sql(column) if "user" in layout.columns else "true"
    failures = " ".join(
        f"WHEN {check.failure_sql} THEN CASE WHEN {has_user} THEN {status} ELSE {VALID} END"
        for status, check in enumerate(checks, _FAILED)
    )
    return f"""CASE WHEN {is_empty} THEN {_EMPTY}
        WHEN c{column} = getvariable('header')
        AND replace({row_text}, ' ', '') = getvariable('names') THEN {_HEADER}
        {failures} ELSE {VALID} END::UTINYINT"""


def _resolve_target_column(table: Table, name: str) -> tuple[str, RowCheck]:
    matches = find_columns(table.names, name)
    if len(matches) != 1:
        raise DataError(
            f"{table.sources[0]} needs one column {name!r} for --targets; "
            f"{format_columns(table.names)}"
        )
    value = f"lower(trim(coalesce(c{matches[0]}, '')))"
    check = RowCheck(
        f"{value} NOT IN {_TRUE_VALUES_SQL} AND {value} NOT IN {_FALSE_VALUES_SQL}",
        matches,
        "is not a boolean for --targets; write 1 or true for a target, and 0, false or nothing "
        "otherwise",
    )
    return f"{value} IN {_TRUE_VALUES_SQL}", check


def convert_to_h3_cells(records: Records, resolution: int) -> None:
    """Replace the columns lat and lon with a location column of H3 cell ids."""
    _check_coordinate_ranges(records)
    db = records.db
    db.execute(
        "CREATE TABLE cells AS SELECT * EXCLUDE (lat, lon), '' AS location FROM records LIMIT 0"
    )
    for batch_sql in records.iterate_batches():
        columns = db.execute(
            f"""SELECT coalesce(lat, 'nan') AS lat, coalesce(lon, 'nan') AS lon,
            coalesce({_IS_FIX_SQL}, false) AS is_fix FROM {batch_sql}"""
        ).fetchnumpy()
        lat, lon, is_fix = map(np.asarray, columns.values())
        cells = np.zeros(len(lat), np.uint64)
        cells[is_fix] = np.fromiter(
            map(latlng_to_cell, lat[is_fix], lon[is_fix], repeat(resolution)), np.uint64
        )
        db.register("batch_cells", {"cell": cells})
        db.execute(
            f"""INSERT INTO cells SELECT r.*, lower(hex(nullif(cell, 0)))
            FROM (SELECT * EXCLUDE (lat, lon) FROM {batch_sql}) r POSITIONAL JOIN batch_cells"""
        )
    db.execute("DROP TABLE records; ALTER TABLE cells RENAME TO records")


def encode_users(records: Records) -> NDArray[Any]:
    """Create `user_codes`, and return the sorted user ids."""
    codes, ids = encode_user_ids(*_collect_raw_ids(records, "user"))
    _store_codes(records, "user", codes, ids)
    db, summary, missing_sql = records.db, records.summary, "FROM user_codes WHERE code < 0"
    count, row = fetch_row(db, f"SELECT sum(count), min(first_row) {missing_sql}")
    if count:
        if not len(ids) or count > max(1, _MAX_MISSING_USER_SHARE * summary.records):
            raise DataError(
                f"{records.locate_row(row)}: the user is missing{_format_similar_rows(count)}; "
                "fill in or remove such rows, or select another column with --user"
            )
        db.execute(
            f"""UPDATE records SET status = {_EMPTY}
            WHERE user IS NULL OR user IN (SELECT raw_id {missing_sql}); DELETE {missing_sql}"""
        )
        summary.records -= count
        summary.left_out["rows without a user"] += count
    records.checker.check_times(_VALID_RECORDS_SQL, records.layout.column_labels.get("time", ""))
    return ids


def encode_locations(
    records: Records, use_default_sentinels: bool
) -> tuple[NDArray[Any], tuple[str, ...]]:
    """Create `location_codes`. Return the sorted ids and the missing-location sentinels."""
    layout, checker = records.layout, records.checker
    raw_ids, locate = _collect_raw_ids(records, "location")
    missing_ids = [*layout.options.missing_ids, *checker.find_placeholder_ids(_VALID_RECORDS_SQL)]
    codes, ids, sentinels = encode_location_ids(
        raw_ids, locate, missing_ids, layout.schema.parts, use_default_sentinels
    )
    _store_codes(records, "location", codes, ids)
    id_name = layout.column_labels.get("location", "")
    records.summary.notes += checker.check_areas(_VALID_RECORDS_SQL, id_name)
    return ids, sentinels


def _collect_raw_ids(records: Records, column: str) -> tuple[list[str], Locator]:
    """Create the table `raw_ids` of a column's distinct values, in order of first occurrence."""
    records.db.execute(
        f"""CREATE OR REPLACE TEMP TABLE raw_ids AS
        SELECT {column} AS raw_id, count(*) AS count, min(row_index) AS first_row
        FROM {_VALID_RECORDS_SQL} GROUP BY ALL ORDER BY first_row"""
    )
    query = "SELECT coalesce(raw_id, '') AS raw_id, first_row FROM raw_ids"
    raw_ids, first_rows = records.db.execute(query).fetchnumpy().values()
    return raw_ids.tolist(), lambda index: records.locate_row(int(first_rows[index]))


def _store_codes(records: Records, column: str, codes: Codes, ids: NDArray[Any]) -> None:
    records.summary.notes += (f"in the {column} column, {note}" for note in describe_ids(ids))
    records.db.register("codes", {"code": codes})
    records.db.execute(f"CREATE TEMP TABLE {column}_codes AS FROM raw_ids POSITIONAL JOIN codes")


def _check_coordinate_ranges(records: Records) -> None:
    labels = records.layout.column_labels
    for role, limit in _MAX_DEGREES.items():
        count, row, value = fetch_row(
            records.db,
            f"""SELECT count(*), min(rowid), arg_min({role}, rowid) FROM records
            WHERE abs({role}) > {limit} AND NOT isnan({role}) AND status = {VALID}
            AND {role} NOT IN (SELECT coalesce(TRY_CAST(unnest(?::VARCHAR[]) AS DOUBLE), 0))""",
            [list(records.layout.options.missing_ids)],
        )
        if not count:
            continue
        label = labels.get(role) or f"the {role} of {labels['point']}"
        message = (
            f"{records.locate_row(row)}: {label} '{value:.15g}' is not in degrees from -{limit} to "
            f"{limit}{_format_similar_rows(count)}"
        )
        if count > _MAX_OUT_OF_RANGE_SHARE * records.summary.records:
            raise DataError(
                f"{message}. Check --lat and --lon, and convert other units to degrees; a column "
                "of degrees times 10,000,000 needs a name such as latE7. If the value means no "
                "fix, give it to --missing"
            )
        records.summary.notes.append(f"{message}, and counts as a missing location")
