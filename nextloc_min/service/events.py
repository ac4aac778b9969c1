"""Parsing rows and JSON objects into events, with the column roles of the training data."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from nextloc_min._inputs import Degrees, format_grid_cell, join_location_parts, parse_fix
from nextloc_min.errors import DataError, format_value
from nextloc_min.model import Model
from nextloc_min.schema.column_selection import (
    ColumnRoles,
    TimeColumns,
    apply_model_schema,
    choose_columns,
    count_known_names,
    find_area_columns,
    find_position_columns,
    get_masked_cell,
    get_option_columns,
    is_e7,
    parse_optional_time,
)
from nextloc_min.schema.options import ReadOptions
from nextloc_min.schema.record_schema import COLUMN_ALIASES, get_column_role, normalize_column_name
from nextloc_min.schema.time_format import TimeParser
from nextloc_min.service.codec import split_fields
from nextloc_min.tracker import Tracker

_HEADER_HINT = "send a header first, such as user,time,location"
_MAX_COLUMN_COUNT = 4096  # matching names takes up to 20 µs for each, and blocks other clients
_TWO_DIGITS = re.compile(r"\d\d")  # a cheap filter: typical of events, and absent from headers
_ISO_DATETIME = re.compile(r"\d{4}-\d\d-\d\d[T ]")
# A date, or a Unix time after 2001 in seconds or a finer unit.
_TIMESTAMP = re.compile(r"[12]\d{9}(\d{3})*(\.\d+)?|\d{4}-?\d\d-?\d\d.*")
_COORDINATE = re.compile(r"-?\d{1,3}\.0*[1-9]\d*")
# For is_record_table: a date, a coordinate, and a number as long as a Unix time.
_DATE = re.compile(r"((19|20)\d\d[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.](19|20)\d\d)([T ].*)?")
_DEGREES = re.compile(r"-?\d{1,3}\.(?!0+$)\d{2,}")
_LONG_NUMBER = re.compile(r"\d{10,13}(\.\d+)?")
_YEAR_MS = 365 * 86_400_000


def is_record_table(fields: Sequence[str], model: Model) -> bool:
    """Return whether `fields` are a header or a row of records, and not a window of locations."""
    # One letter, such as x or t, and a word such as "station" are plausible location ids.
    roles = [get_column_role(field) for field in fields if len(field) > 1]
    training_names = {name for names in model.schema.columns.values() for name in names}
    has_names = len(training_names & {*fields}) > 1 or (
        bool({*roles} & {"user", "time", "lat"}) and count_known_names(fields, ReadOptions()) > 1
    )

    def find_values(pattern: re.Pattern[str]) -> list[str]:
        """Return the matching fields, unless the model's own ids have that form."""
        matches = list(filter(pattern.fullmatch, fields))
        return [] if matches and any(map(pattern.fullmatch, map(str, model.locations))) else matches

    numbers = find_values(_LONG_NUMBER) if len(fields) > 2 else []
    return (
        (has_names and not any(field in model.locations for field in fields[:2]))
        or bool(find_values(_DATE))
        or len(find_values(_DEGREES)) > 1
        or (len(numbers) == 1 and numbers[0][0] == "1")
    )


class Event(NamedTuple):
    """The arguments of `Tracker.update_parsed`."""

    user: Any
    location: Any
    time_ms: int | None  # since 1970 UTC, with any offset packed into it
    position: Degrees | None


class RecordLayout:
    """The roles of the columns `names`. The constructor's errors refer to them as `source`.

    It holds no reference to the model, so an idle client does not retain a replaced one.
    """

    def __init__(
        self, names: Sequence[str], options: ReadOptions, model: Model, source: str
    ) -> None:
        self._roles = roles = choose_columns(names, source, options, model.rule, is_file=False)
        _check_location_columns(names, roles, model)
        (self._user_index,) = roles["user"]
        id_indices = roles.get("location", [])
        self._id_index = id_indices[0] if len(id_indices) == 1 else None
        self.has_time = has_time = "time" in roles or "slot" in roles
        self._time_columns = TimeColumns(names, roles, options, model.schema) if has_time else None
        position = find_position_columns(names, roles)
        self._position_indices = position["lat"] + position["lon"] if "lat" in position else None
        self._names = names
        self._missing_ids = model.schema.missing
        self._masked_cell = get_masked_cell(names)

    def check_cell_ids_are_unique(self) -> None:
        """Raise DataError if an area column, such as lac, may be part of the location id."""
        names, id_indices = self._names, self._roles.get("location")
        if id_indices and (area_indices := find_area_columns(names)):
            part_names = ",".join(names[index] for index in area_indices + id_indices)
            raise DataError(
                f"a cell id may be unique only within one {names[area_indices[0]]!r}; pass "
                f"--location {part_names}, or only the cell column if its ids are globally unique"
            )

    def parse_event(self, values: Sequence[Any], time_parser: TimeParser) -> Event:
        id_index, time_columns = self._id_index, self._time_columns
        return Event(
            values[self._user_index],
            self._combine_location_columns(values) if id_index is None else values[id_index],
            time_columns.parse_time(values, time_parser) if time_columns else None,
            _parse_position(values, *self._position_indices) if self._position_indices else None,
        )

    def _combine_location_columns(self, values: Sequence[Any]) -> Any:
        roles = self._roles
        if indices := roles.get("location"):
            return join_location_parts([values[index] for index in indices], self._missing_ids)
        if "x" in roles:
            cell = format_grid_cell(values[roles["x"][0]], values[roles["y"][0]])
            return None if cell == self._masked_cell else cell
        return values[roles["lat"][0]], values[roles["lon"][0]]


def _check_column_count(names: Sequence[str]) -> None:
    if len(names) > _MAX_COLUMN_COUNT:
        raise ValueError(
            f"the line has {len(names):,} fields; expected at most {_MAX_COLUMN_COUNT:,}. Send one "
            "request per line, without unused columns"
        )


def _check_location_columns(names: Sequence[str], roles: ColumnRoles, model: Model) -> None:
    if "location" in roles:
        part_count = len(roles["location"])
        if model.locations and part_count not in (1, model.schema.parts):
            raise DataError(
                f"--location has {part_count} columns, but the model's location ids have "
                f"{model.schema.parts}; omit --location"
            )
    elif "x" not in roles:
        if model.rule.resolution is None:
            raise DataError(
                "the input has coordinates, but the model was not trained on coordinates; send "
                "location ids, in a column such as location"
            )
        if "lat" not in roles or is_e7(names[roles["lat"][0]]):
            raise DataError("unsupported coordinate format; send lat and lon columns in degrees")


def _parse_position(values: Sequence[Any], lat_index: int, lon_index: int) -> Degrees | None:
    """As in training, invalid coordinates beside an id are ignored and raise no error."""
    try:
        return parse_fix(values[lat_index], values[lon_index])
    except ValueError:
        return None


class HeaderError(DataError):
    """A header is incompatible with the model, so the rows after it cannot be parsed."""


class EventParser:
    """The parser state of one client stream: its latest header and its time format."""

    def __init__(self, tracker: Tracker, options: ReadOptions) -> None:
        # The model is always read from the tracker, so an idle client retains no replaced model.
        self._tracker = tracker
        self._options = options
        self._schema = tracker.model.schema
        self.time_parser = TimeParser(self._schema, stateful=True, with_offsets=True)
        self._header_names: list[str] = []
        self._header_options = options
        self._header_layout: RecordLayout | None = None
        self._separator: str | None = None
        self._has_parsed_row = False
        self._has_later_time = False  # whether the previous row's time was after 1971

    def refresh_model(self) -> None:
        """Adopt the tracker's current model. The header's columns keep their roles."""
        if self._schema != self._tracker.model.schema:
            self._schema = self._tracker.model.schema
            self.time_parser = TimeParser(self._schema, stateful=True, with_offsets=True)
        self._header_layout = None

    def select_column_keys(self, keys: Sequence[str], reserved_keys: Collection[str]) -> list[str]:
        """Return the keys that are record columns. All others must be in `reserved_keys`."""
        _check_column_count(keys)
        column_names = self._get_configured_names(keys, COLUMN_ALIASES)
        for key in keys:
            is_column = get_column_role(key) or normalize_column_name(key) in column_names
            if not is_column and key not in reserved_keys:
                raise ValueError(
                    f"unknown key {format_value(key)}; omit it or, if it is part of the event, "
                    "name it with --user, --time or --location"
                )
        # A column may use a reserved name, such as "id", unless its role's own key is present.
        absent_roles = [role for role in COLUMN_ALIASES if role not in keys]
        overridden_keys = self._get_configured_names(keys, absent_roles)
        return [key for key in keys if key not in reserved_keys or key in overridden_keys]

    def is_user_key(self, key: str) -> bool:
        user_names = self._get_configured_names([key], ["user"])
        return get_column_role(key) == "user" or normalize_column_name(key) in user_names

    def create_object_layout(self, keys: Sequence[str]) -> RecordLayout:
        """Return the layout of a JSON object's values, in the order of `keys`."""
        options = apply_model_schema(self._schema, keys, self._options)
        configured_columns = {
            "user": options.user,
            "time": options.time or options.day or options.slot,
            "location": options.location or options.lat or options.x,
        }
        # The documented keys take precedence over aliases in the same object.
        documented_keys: dict[str, Any] = {
            role: role for role, column in configured_columns.items() if role in keys and not column
        }
        return self._create_layout(keys, replace(options, **documented_keys), "the event")

    def parse_row(self, line: str) -> Event | None:
        """Return the event in a delimited line, or None if the line is a header."""
        may_be_header = not (self._has_parsed_row and _TWO_DIGITS.search(line))
        if may_be_header and self._try_parse_header(line):
            return None
        fields, names = split_fields(line, self._separator)[0], self._header_names
        if not names:
            event = self._parse_headerless_row(fields)
        elif len(fields) < len(names) or any(fields[len(names) :]):
            raise ValueError(f"the row has {len(fields)} fields; expected {','.join(names)}")
        else:
            if self._header_layout is None:
                self._header_layout = self._create_layout(names, self._header_options)
            event = self._header_layout.parse_event(fields, self.time_parser)
            if event.time_ms is None and self._header_layout.has_time:
                raise ValueError("the row has no time; add one, or remove the row if it is a total")
        if (time_ms := event.time_ms) is not None:
            # As in "Total,,9151" after real dates, where the number is a count.
            if time_ms < _YEAR_MS and event.location == "" and self._has_later_time:
                raise ValueError("the row has no location and a time in 1970; fix or remove it")
            self._has_later_time = time_ms > 2 * _YEAR_MS
        self._has_parsed_row = True
        return event

    def _get_configured_names(self, keys: Sequence[str], roles: Iterable[str]) -> set[str]:
        """Return the normalized column names that the options or the model assign to `roles`."""
        options = apply_model_schema(self._schema, keys, self._options)
        names = (name for role in roles for name in get_option_columns(options, role, keys))
        return set(map(normalize_column_name, names))

    def _create_layout(
        self, names: Sequence[str], options: ReadOptions, source: str = "the header"
    ) -> RecordLayout:
        model = self._tracker.model
        layout = RecordLayout(names, options, model, source)
        # Only --location or the model's vocabulary can specify which columns form an id.
        if self._options.location is None and not model.locations:
            layout.check_cell_ids_are_unique()
        return layout

    def _try_parse_header(self, line: str) -> bool:
        names, separator = split_fields(line)
        _check_column_count(names)
        options = apply_model_schema(self._schema, names, self._options)
        # A line with one column name, such as "user,home", may be an event.
        if count_known_names(names, options) < 2:
            return False
        try:
            self._header_layout = self._create_layout(names, options)
        except ValueError as error:
            raise HeaderError(str(error)) from None
        self._header_names, self._separator, self._header_options = names, separator, options
        return True

    def _parse_headerless_row(self, fields: list[str]) -> Event:
        if len(fields) not in (2, 3):
            raise ValueError(
                f"the row has {len(fields)} fields; expected user,location[,time] or a JSON "
                f"object. For other columns, {_HEADER_HINT}"
            )
        user, location, time = fields if len(fields) == 3 else (*fields, "")
        if _ISO_DATETIME.match(location) or _ISO_DATETIME.match(user):
            raise ValueError(
                f"user {format_value(user)} or location {format_value(location)} is a date; "
                f"{_HEADER_HINT}"
            )
        if time and not _TIMESTAMP.fullmatch(time):
            is_suspect = _TIMESTAMP.fullmatch(location) or _COORDINATE.fullmatch(location)
            if is_suspect and not self._tracker.model.is_known_location(location):
                raise ValueError(
                    f"location {format_value(location)} looks like a time or a coordinate, but "
                    f"without a header the fields are user,location,time; {_HEADER_HINT}"
                )
        return Event(user, location, parse_optional_time(time, self.time_parser), None)
