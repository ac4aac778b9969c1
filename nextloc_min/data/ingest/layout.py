"""Resolves the layout of a table from its column names, its values and a model's schema."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

from nextloc_min.data.ingest.ids import RAW_PART_SEPARATOR
from nextloc_min.data.ingest.tables import FRAME_SOURCE, Column, RowCheck, Table, build_present_sql
from nextloc_min.data.ingest.time_layout import resolve_time
from nextloc_min.data.ingest.time_sql import TimeExpression
from nextloc_min.errors import DataError
from nextloc_min.schema.column_selection import (
    ColumnRoles,
    apply_model_schema,
    choose_columns,
    find_hour_columns,
    find_position_columns,
    get_masked_cell,
    is_e7,
)
from nextloc_min.schema.options import ReadOptions
from nextloc_min.schema.record_schema import (
    COLUMN_ALIASES,
    RecordSchema,
    get_column_role,
    normalize_column_name,
)
from nextloc_min.schema.step_rule import StepRule
from nextloc_min.schema.time_table import MILLISECONDS_PER_UNIT

_POINT_REGEX = (
    r"(?i)(?:SRID=[0-9]+;)? ?POINT ?Z?M? ?(?:\( *([^ ()]+) +([^ ()]+)(?: [^()]*)?\)|EMPTY)"
)
# Coordinates that would otherwise be read as one location id per fix: (regex, name).
_UNSUPPORTED_COORDINATES = (
    # The byte order, the type Point with any flags, an optional SRID, and two to four doubles.
    (r"(?i)(\\x|0x)?(01(01|e9|d1|b9)0.00.0|00.0000001)[0-9a-f]{32,72}", "WKB or EWKB"),
    (r"\\x01\\x01\\x00\\x00.{17,}", "WKB"),
    (r"(?s)\{.{0,40}coordinates.*", "GeoJSON"),
    (
        r"(?i)(geo:|[(\[{])? ?([NSEW]?[-+]?[0-9]++\.[0-9]++°?[NSEW]?([,;/| ]++|(?=[)\]}]|$))){2}"
        r"([-0-9.]*+ ?[)\]}]?)",
        "coordinate pairs",
    ),
)
# An index this large exceeds the Earth's circumference in grid cells, which count as 500 m.
_PROJECTED_REGEX = r"-?[1-9][0-9]{5,}([.,][0-9]*)?"
# By column type, the magnitude from which not every integer is representable.
_MIN_INEXACT_FLOATS = {"float": 2**24, "float32": 2**24, "float16": 2**11}
_BINARY_TYPES = ("blob", "binary", "large_binary")
_COORDINATES = "coordinates"
_HEMISPHERES = {"lat": "NS", "lon": "EW"}  # positive, then negative

_TIME_ROLES = ("time", "day", "slot")


@dataclass(frozen=True)
class LocationExpression:
    kind: str  # for the summary and errors; _COORDINATES if `sql` selects lat and lon
    sql: str
    checks: list[RowCheck] = field(default_factory=list)


def build_id_checks(table: Table, columns: list[int]) -> Iterator[RowCheck]:
    """Yield the checks for id columns whose type has no exact representation as text."""
    for column in columns:
        type_name = table.types[column] if column < len(table.types) else ""
        hint = "export the column again as text or 64-bit integers"
        if limit := _MIN_INEXACT_FLOATS.get(type_name):
            failure_sql = f"abs(nullif(TRY_CAST(c{column} AS DOUBLE), 'nan')) >= {limit}"
            yield RowCheck(failure_sql, [column], f"is a float that may have lost digits; {hint}")
        elif type_name in _BINARY_TYPES:
            yield RowCheck(rf"contains(c{column}, '\x')", [column], f"is binary; {hint}")


def build_location_expression(table: Table, columns: ColumnRoles) -> LocationExpression:
    if "location" in columns:
        parts = [f"c{column}" for column in columns["location"]]
        checks = list(build_id_checks(table, columns["location"]))
        if len(parts) == 1:
            return LocationExpression("location ids", f"{parts[0]} AS location", checks)
        arguments = f", '{RAW_PART_SEPARATOR}', ".join(parts)
        kind = f"location ids in {len(parts)} parts"
        return LocationExpression(kind, f"concat({arguments}) AS location", checks)
    if "point" in columns:
        return _build_point_expression(columns["point"][0])
    if "lat" in columns:
        return _build_degrees_expression(table, columns)
    return _build_grid_expression(table, columns)


def _build_degrees_expression(table: Table, columns: ColumnRoles) -> LocationExpression:
    selections, checks = [], []
    for role, hemispheres in _HEMISPHERES.items():
        (column,) = columns[role]
        text = f"replace(c{column}, ',', '.')"
        number = f"TRY_CAST({text} AS DOUBLE)"
        if is_e7(table.names[column]):
            sql = f"CASE WHEN {number} = floor({number}) THEN {number} / 1e7 END"
            message = "is not an integer in 1e-7 degrees; remove E7 from the column name"
        else:
            regex = f"(?i)[0-9.]+ ?°? ?[{hemispheres}]|[{hemispheres}] ?[0-9.]+ ?°?"
            sql = f"""coalesce({number}, CASE WHEN regexp_full_match(trim({text}), '{regex}')
                THEN TRY_CAST(regexp_extract({text}, '[0-9.]+') AS DOUBLE)
                * CASE WHEN contains(upper({text}), '{hemispheres[1]}') THEN -1 ELSE 1 END END)"""
            message = "is not in degrees, such as -20.1 or 20.1W; check --lat and --lon"
        selections.append(f"{sql} AS {role}")
        failure_sql = f"{role} IS NULL AND {build_present_sql(column)}"
        checks.append(RowCheck(failure_sql, [column], message))
    return LocationExpression(_COORDINATES, ", ".join(selections), checks)


def _build_point_expression(column: int) -> LocationExpression:
    text = f"trim(c{column})"
    cast_sql = "TRY_CAST(regexp_extract({}, '^{}$', {}) AS DOUBLE)"
    lon, lat = (cast_sql.format(text, _POINT_REGEX, group) for group in (1, 2))
    check = RowCheck(
        f"lat + lon IS NULL AND {build_present_sql(column)} AND {text} NOT ILIKE '%POINT%EMPTY'",
        [column],
        "is not a WKT point, such as POINT (20.1 10.1); fix the row, or select other columns with "
        "--location or with --lat and --lon",
    )
    return LocationExpression(_COORDINATES, f"{lat} AS lat, {lon} AS lon", [check])


def _build_grid_expression(table: Table, columns: ColumnRoles) -> LocationExpression:
    selections, checks = [], []
    for role in "xy":
        (column,) = columns[role]
        if (sample := Column(table, column)).majority_matches(_PROJECTED_REGEX):
            raise DataError(
                f"{sample.source}: {sample.name} is too large for a grid index, and appears to be "
                "a projected coordinate. Convert x and y to lat and lon in degrees, or divide "
                "metres by 500 and round down"
            )
        number = f"TRY_CAST(c{column} AS DOUBLE)"
        selections.append(f"TRY_CAST(nullif({number}, 'nan') AS BIGINT) AS {role}")
        failure_sql = f"NOT coalesce({role} = {number}, false) AND {build_present_sql(column)}"
        message = (
            "is not an integer grid index; select degrees with --lat and --lon, or divide metres "
            "by 500 and round down"
        )
        checks.append(RowCheck(failure_sql, [column], message))
    cell = "'x' || x || 'y' || y"
    if masked_cell := get_masked_cell(table.names):
        cell = f"nullif({cell}, '{masked_cell}')"
    return LocationExpression("grid cells", ", ".join([*selections, f"{cell} AS location"]), checks)


@dataclass(frozen=True)
class TableLayout:
    """How the rows of a table map to records."""

    table: Table
    options: ReadOptions  # with defaults from the model's schema
    columns: ColumnRoles  # has only the role "hours" in the Changchun layout
    location: LocationExpression
    time: TimeExpression | None = None
    position_columns: ColumnRoles = field(default_factory=dict)  # the coordinates beside an id

    @property
    def hour_count(self) -> int:
        """The records per row in the Changchun layout, or 0 in any other."""
        return len(self.columns.get("hours", ()))

    @property
    def has_coordinates(self) -> bool:
        return self.location.kind == _COORDINATES

    @property
    def description(self) -> str:
        if self.hour_count:
            return f"Changchun, {self.hour_count} hours a row"
        return f"records with {self.location.kind}" + (" and times" if self.time else "")

    @property
    def used_columns(self) -> ColumnRoles:
        """`columns` without a redundant day column, in the order user, time, location."""
        user = {"user": self.columns["user"]} if "user" in self.columns else {}
        others = {role: value for role, value in self.columns.items() if role not in _TIME_ROLES}
        return user | (self.time.columns if self.time else {}) | others

    @property
    def column_labels(self) -> dict[str, str]:
        """The column names of each role, for the summary and errors."""
        if hours := self.columns.get("hours"):
            return {"hours": f"{self.table.names[hours[0]]} to {self.table.names[hours[-1]]}"}
        return {role: ",".join(names) for role, names in self.schema.columns.items()}

    @property
    def schema(self) -> RecordSchema:
        """The schema with default `missing` ids, because the actual ones depend on all tables."""
        if self.hour_count:
            return RecordSchema()
        names = {
            role: [self.table.names[column] for column in columns]
            for role, columns in self.used_columns.items()
        }
        if not (time := self.time):
            return RecordSchema(names)
        return RecordSchema(
            names,
            time_format=time.stored_format,
            slot_length=time.slot_length,
            clock_digits=time.clock_digits,
        )


def resolve_layout(
    table: Table, options: ReadOptions, rule: StepRule, model_schema: RecordSchema
) -> TableLayout:
    options = apply_model_schema(model_schema, table.names, options)
    if _is_model_format_applicable(table, options, model_schema):
        options = replace(options, date_format=model_schema.time_format)
    if hours := find_hour_columns(table.names, table.sources[0]):
        return _resolve_hourly_layout(table, options, hours)
    columns = _choose_columns_by_content(table, options, rule)
    time = resolve_time(table, columns, options, rule)
    if rule.max_gap and not time:
        raise DataError(
            f"{table.sources[0]} has no time column, and the step rule ({rule}) needs one; select "
            "it with --time"
        )
    positions = find_position_columns(table.names, columns)
    for index in positions.get("point", ()):
        if not Column(table, index).majority_matches(_POINT_REGEX):
            positions = {}
    location = build_location_expression(table, columns)
    return TableLayout(table, options, columns, location, time, positions)


def _resolve_hourly_layout(table: Table, options: ReadOptions, hours: list[int]) -> TableLayout:
    flags = [f"--{role}" for role in COLUMN_ALIASES if getattr(options, role) not in (None, "none")]
    if flags:
        raise DataError(
            f"{table.sources[0]} has the Changchun layout, with one path per row; omit "
            f"{' and '.join(flags)}"
        )
    sql = f"unnest([{', '.join(f'c{column}' for column in hours)}]) AS location"
    return TableLayout(table, options, {"hours": hours}, LocationExpression("location ids", sql))


def _choose_columns_by_content(table: Table, options: ReadOptions, rule: StepRule) -> ColumnRoles:
    """Assign the roles by name, then correct the location's role from its values."""
    names, source = list(table.names), table.sources[0]
    columns = choose_columns(names, source, options, rule, is_file=source != FRAME_SOURCE)
    role = "point" if "point" in columns else "location"
    if len(columns.get(role, ())) != 1:
        return columns
    column = Column(table, columns[role][0])
    if column.majority_matches(_POINT_REGEX):
        columns["point"] = columns.pop(role)
        return columns
    formats = [name for regex, name in _UNSUPPORTED_COORDINATES if column.majority_matches(regex)]
    if options.location is not None:
        columns["location"] = columns.pop(role)
    elif role == "point" or formats or not column.values:
        names[column.index] = ""
        with suppress(DataError):  # without an alternative, this column's error is reported
            return choose_columns(names, source, options, rule)
    if formats:
        raise DataError(
            f"{source}: {column.name!r} contains {formats[0]}, not location ids. Export the "
            "coordinates as the columns lat and lon, or as WKT such as POINT (20.1 10.1)"
        )
    return columns


def _is_model_format_applicable(table: Table, options: ReadOptions, schema: RecordSchema) -> bool:
    """Return whether the table has the model's time column, in the model's time format."""
    model_name = (schema.columns.get("day") or schema.columns.get("time") or [""])[0]
    if schema.time_format == "days" and (options.day or get_column_role(model_name) == "day"):
        return False  # a day column is read as day numbers by default
    name, keys = options.day or options.time, list(map(normalize_column_name, table.names))
    if not name or options.date_format is not None:
        return False
    key = normalize_column_name(name)
    if key != normalize_column_name(model_name) or key not in keys:
        return False
    # A later export may use another format, so test the first value.
    if schema.time_format in (*MILLISECONDS_PER_UNIT, "excel"):
        parsed = "TRY_CAST(value AS DOUBLE)"
    elif "%" in schema.time_format:
        table.db.execute("SET VARIABLE time_format = ?", [schema.time_format])
        parsed = "try_strptime(value, getvariable('time_format'))"
    else:
        return False  # digit dates are inferred, and slots are selected by slot_length
    value = f"trim(c{keys.index(key)})"
    first_value = f"SELECT {value} AS value FROM {table.sql} WHERE {value} != '' LIMIT 1"
    return bool(table.db.execute(f"FROM ({first_value}) WHERE {parsed} IS NOT NULL").fetchall())
