"""Assigns roles to columns by name, for the reader and the service."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from nextloc_min import _kernel
from nextloc_min.errors import DataError
from nextloc_min.schema.options import ReadOptions
from nextloc_min.schema.record_schema import (
    COLUMN_ALIASES,
    FALLBACK_ALIASES,
    RecordSchema,
    get_column_role,
    get_time_unit_suffix,
    normalize_column_name,
    split_column_name,
)
from nextloc_min.schema.step_rule import StepRule, parse_duration
from nextloc_min.schema.time_format import TimeParser, is_day_or_slot_number
from nextloc_min.schema.time_table import DIGIT_CLOCKS

type ColumnRoles = dict[str, list[int]]  # the column indices of each role

DEFAULT_SLOT_SECONDS = 1800
_SLOT_SECONDS_BY_NAME = {"hour": 3600, "minute": 60, "startmin": 60, "t": DEFAULT_SLOT_SECONDS}
# The scopes within which a cell id can be unique: a network, an area or a node.
_AREA_REGEX = (
    r"(serving)?(nr|lte|eutra|cell)?(mcc|mnc|plmn|lac|tac|lactac|taclac|lai|tai"
    r"|(location|tracking)?area|rnc|bsc|bts|[eg]nb|[eg]?nodeb|node|site)(id|code|hex|name)?"
)
_HOUR_PATTERN = re.compile(r"h([0-9]{2})")
_FALLBACK_NAMES = set(" ".join(FALLBACK_ALIASES.values()).split())
_FLOW_TABLE_NAMES = {"origin", "destination", "weight"}  # Changchun's origin-destination files
# The role combinations that can define a location, in order of preference.
_LOCATION_ROLES = (("location",), ("lat", "lon"), ("x", "y"), ("point",))
# The options that select the user, the time and the location.
_OPTION_GROUPS = (
    ("user", "user_from"),
    ("time", "day", "slot"),
    ("location", "lat", "lon", "x", "y"),
)

_UNIX_SECONDS = re.compile(r"\d{1,11}(\.\d+)?")  # TimeParser reads this magnitude as seconds
_TIME_OF_DAY = re.compile(r"\d{1,2}:\d\d.*|\d{1,6}(\.\d+)?")


def is_e7(name: str) -> bool:
    """Return whether a column holds degrees times 10,000,000, as latitudeE7 does."""
    return normalize_column_name(name).endswith("e7")


def is_slot_column(name: str) -> bool:
    """Return whether the name implies slot numbers. A lone "t" can also count seconds."""
    return get_column_role(name) == "slot" and normalize_column_name(name) != "t"


def get_slot_seconds(name: str, options: ReadOptions) -> int:
    """Return the slot length from --slot-length or from the column name, or 0 if unknown."""
    if options.slot_length is not None:
        return parse_duration(options.slot_length, "--slot-length")
    return _SLOT_SECONDS_BY_NAME.get(normalize_column_name(name), 0)


def get_slot_unit(name: str, options: ReadOptions) -> int | str:
    """Return the unit of a time-of-day column: a key of DIGIT_CLOCKS, or `get_slot_seconds`."""
    if options.slot_length in DIGIT_CLOCKS:
        return str(options.slot_length)
    return get_slot_seconds(name, options)


def get_masked_cell(names: Sequence[str]) -> str | None:
    """Return the missing-location grid cell of YJMob, which is recognized by columns d and t."""
    return "x999y999" if {"d", "t"} <= set(map(normalize_column_name, names)) else None


def get_option_columns(options: ReadOptions, role: str, names: Sequence[str]) -> list[str]:
    """Return the columns that a role's option selects. Split --location unless it is in `names`."""
    value = getattr(options, role)
    if value is None:
        return []
    if not isinstance(value, str):
        return [str(name) for name in (value if isinstance(value, Iterable) else [value])]
    if role != "location" or value.strip().casefold() in (n.strip().casefold() for n in names):
        return [value]
    return [name.strip() for name in value.split(",")]


def count_known_names(cells: Sequence[str], options: ReadOptions) -> int:
    """Count the distinct `cells` that are recognized column names, to detect a header."""
    option_names = {
        normalize_column_name(name)
        for role in COLUMN_ALIASES
        for name in get_option_columns(options, role, cells)
    }
    known_names = (option_names - {""}) | _FLOW_TABLE_NAMES
    return sum(
        bool(get_column_role(key) or key in known_names or _HOUR_PATTERN.fullmatch(key))
        for key in set(map(normalize_column_name, cells))
    )


def find_columns(names: Sequence[str], name: str) -> list[int]:
    """Return the indices of the exact matches of `name`, or else of the normalized matches."""
    if name in names:
        return [index for index, candidate in enumerate(names) if candidate == name]
    key = normalize_column_name(name)
    return [index for index, other in enumerate(names) if normalize_column_name(other) == key]


def find_area_columns(names: Sequence[str], id_name: str = "") -> list[int]:
    """Return the columns, such as lac or enb_id, that a cell id may need in order to be unique.

    They may share words with the id column `id_name`, as lac_caller does with cell_id_caller.
    """
    id_words = set(split_column_name(id_name))

    def is_area(name: str) -> bool:
        own_words = "".join(word for word in split_column_name(name) if word not in id_words)
        keys = normalize_column_name(name), own_words
        return name != id_name and any(re.fullmatch(_AREA_REGEX, key) for key in keys)

    return [index for index, name in enumerate(names) if is_area(name)]


def find_unused_columns(names: Sequence[str], columns: ColumnRoles) -> list[int]:
    used = {index for indices in columns.values() for index in indices}
    return [index for index in range(len(names)) if index not in used]


def find_position_columns(names: Sequence[str], columns: ColumnRoles) -> ColumnRoles:
    """Return the unique lat and lon, or point, columns that accompany a location id, or {}."""
    unused = find_unused_columns(names, columns)
    for roles in (("lat", "lon"), ("point",)) if "location" in columns else ():
        matches = {role: [i for i in unused if get_column_role(names[i]) == role] for role in roles}
        if all(len(indices) == 1 for indices in matches.values()):
            return matches
    return {}


def find_hour_columns(names: Sequence[str], source: str) -> list[int]:
    """Return the Changchun layout's columns h01, h02, ... in hour order, or [] for other tables."""
    hour_columns = sorted(
        (int(match[1]), index)
        for index, name in enumerate(names)
        if (match := _HOUR_PATTERN.fullmatch(normalize_column_name(name)))
    )
    if len(hour_columns) < 2:
        return []
    hours = [hour for hour, _ in hour_columns]
    if hours != list(range(hours[0], hours[0] + len(hours))):
        raise DataError(f"{source}: the hour columns skip or repeat an hour: {', '.join(names)}")
    return [index for _, index in hour_columns]


def check_day_numbers(
    names: Sequence[str], day_index: int, source: str, options: ReadOptions
) -> None:
    """Reject an inferred column of day numbers if the table also has a month column."""
    if "month" in map(normalize_column_name, names) and options.day is None:
        raise DataError(
            f"{source}: {names[day_index]!r} may be a day of the month. Combine the date into one "
            "column or, if it is a running day number, select it with --day"
        )


def apply_model_schema(
    schema: RecordSchema, names: Sequence[str], options: ReadOptions
) -> ReadOptions:
    """Default the column options to the model's training columns, where `names` contains them."""
    model_columns = {
        "location" if role == "point" else role: value for role, value in schema.columns.items()
    }
    keys = set(map(normalize_column_name, names))
    updates: dict[str, Any] = {}
    for roles in _OPTION_GROUPS:
        stored = {role: model_columns[role] for role in roles if role in model_columns}
        explicit = {role: getattr(options, role) for role in roles if getattr(options, role)}
        is_consistent = all(
            normalize_column_name(str(value))
            == normalize_column_name("".join(stored.get(role, ())))
            for role, value in explicit.items()
        )
        stored_keys = {normalize_column_name(name) for value in stored.values() for name in value}
        if stored and is_consistent and stored_keys <= keys:
            updates |= {role: value if value[1:] else value[0] for role, value in stored.items()}
            updates |= explicit
    if (updates.get("day") or updates.get("time")) and options.slot_length is None:
        updates["slot_length"] = schema.slot_length or schema.clock_digits or None
    return replace(options, **updates)


def choose_columns(
    names: Sequence[str], source: str, options: ReadOptions, rule: StepRule, is_file: bool = True
) -> ColumnRoles:
    """Assign the roles. Only "location" can have several columns. Errors name `source`.

    Without `is_file`, errors name only the options that `track` has.

    If both "time" and "day" are returned, the caller decides from the values whether to use "day".
    """
    keys = [normalize_column_name(name) for name in names]
    if set(keys) == _FLOW_TABLE_NAMES:
        raise DataError(
            f"{source} is an origin-destination table and contains no paths. Use the Changchun "
            "mobility files of the same names, whose header is n,h01,...,h24"
        )
    explicit = _resolve_column_options(names, source, options)
    unused = find_unused_columns(names, explicit)
    candidates: ColumnRoles = {}
    for role in COLUMN_ALIASES | FALLBACK_ALIASES:
        matches = [index for index in unused if get_column_role(keys[index]) == role]
        candidates[role] = [i for i in matches if keys[i] not in _FALLBACK_NAMES] or matches
    candidates |= explicit

    location_roles = _choose_location_roles(names, source, explicit, candidates, rule, is_file)
    time_roles = _choose_time_roles(explicit, candidates)
    if time_roles == ["slot"] and keys[candidates["slot"][0]] != "t":
        raise DataError(
            f"{source}: {names[candidates['slot'][0]]!r} appears to be a time of day, but there is "
            "no day column. Select one with --day, sort by this column with --time, or give "
            "--time none"
        )
    columns = {}
    for role in [*([] if options.user_from else ["user"]), *time_roles, *location_roles]:
        if not candidates[role]:
            alternative = ", or use --user-from file" if role == "user" else ""
            raise DataError(
                f"{source}: found no {role} column; {format_columns(names)}. Select it with "
                f"--{role}{alternative if is_file else f', or add a column named {role}'}"
            )
        indices = explicit.get(role) or _require_unique(candidates[role], role, names, source)
        columns["time" if time_roles == [role] else role] = indices
    return columns


def format_columns(names: Sequence[str]) -> str:
    return f"its columns are {', '.join(map(repr, names))}"


def _resolve_column_options(names: Sequence[str], source: str, options: ReadOptions) -> ColumnRoles:
    """Look up the columns that options select. The value "none" gives an empty list."""
    columns: ColumnRoles = {}
    for role in COLUMN_ALIASES:
        for name in get_option_columns(options, role, names):
            matches = find_columns(names, name)
            if not matches and name != "none":
                raise DataError(
                    f"{source} has no column {name!r} for --{role}; {format_columns(names)}"
                )
            columns.setdefault(role, []).extend(_require_unique(matches, role, names, source))
    if [get_column_role(names[index]) for index in columns.get("location", ())] == ["point"]:
        columns["point"], columns["location"] = columns["location"], []
    return columns


def _choose_location_roles(
    names: Sequence[str],
    source: str,
    explicit: ColumnRoles,
    candidates: ColumnRoles,
    rule: StepRule,
    is_file: bool,
) -> tuple[str, ...]:
    choices = [roles for roles in _LOCATION_ROLES if any(map(explicit.get, roles))]
    if len(choices) > 1:
        first, second = (_get_option_flag(roles[0]) for roles in choices[:2])
        raise DataError(f"{first} and {second} both select the location; choose one")
    choices = choices or sorted(
        (roles for roles in _LOCATION_ROLES if all(map(candidates.get, roles))),
        key=lambda roles: normalize_column_name(names[candidates[roles[0]][0]]) in _FALLBACK_NAMES,
    )
    if not choices:
        file_hint = (
            ". If the fields are split incorrectly, give --separator; if that row is not a header, "
            "give --columns"
        )
        raise DataError(
            f"{source}: found no location column; {format_columns(names)}. Select it with "
            f"--location, or with --lat and --lon{file_hint if is_file else ''}"
        )
    coordinates = [roles for roles in choices if roles[0] in ("lat", "point")]
    return (coordinates if rule.resolution is not None and coordinates else choices)[0]


def _choose_time_roles(explicit: ColumnRoles, candidates: ColumnRoles) -> list[str]:
    if explicit.get("slot") or (explicit.get("day") and not candidates["time"]):
        return ["day", "slot"] if candidates["slot"] else ["day"]
    if candidates["time"]:
        return ["time", "day"] if candidates["day"] else ["time"]
    return [] if "time" in explicit else [role for role in ("day", "slot") if candidates[role]]


def _get_option_flag(role: str) -> str:
    return "--location" if role == "point" else f"--{role}"


def _require_unique(indices: list[int], role: str, names: Sequence[str], source: str) -> list[int]:
    if len(indices) > 1:
        matches = " and ".join(repr(names[index]) for index in indices)
        are_distinct = len({names[index] for index in indices}) == len(indices)
        hint = f"choose one with {_get_option_flag(role)}" if are_distinct else "rename all but one"
        raise DataError(f"{source}: the {role} column is ambiguous: {matches} match; {hint}")
    return indices


class TimeColumns:
    """Parses a live record's time from the columns in `roles`, which has "time" or "slot"."""

    def __init__(
        self, names: Sequence[str], roles: ColumnRoles, options: ReadOptions, schema: RecordSchema
    ) -> None:
        self._names, self._options = names, options
        self._index = (roles.get("slot") or roles["time"])[0]
        self._day_index: int | None = None
        self._slot_unit: int | str = 0  # seconds per slot, or a key of DIGIT_CLOCKS
        self._slot_parser: TimeParser | None = None
        self._unit_suffix: str | None = None
        name, is_digit_clock = names[self._index], options.slot_length in DIGIT_CLOCKS
        if "day" in roles:
            self._day_index = roles["day"][0]
            self._slot_unit = get_slot_unit(name, options)
        elif get_column_role(name) == "day":
            self._day_index = self._index
        elif (options.slot_length or is_slot_column(name)) and not is_digit_clock:
            slot_seconds = get_slot_seconds(name, options) or DEFAULT_SLOT_SECONDS
            slot_schema = RecordSchema(time_format="slots", slot_length=slot_seconds)
            self._slot_parser = TimeParser(slot_schema)
        elif not schema.time_format:
            self._unit_suffix = get_time_unit_suffix(name)

    def parse_time(self, values: Sequence[Any], parser: TimeParser) -> int | None:
        """Return milliseconds since 1970, or None. A full timestamp is valid in every layout."""
        value, day_index = values[self._index], self._day_index
        if day_index == self._index:
            if is_day_or_slot_number(value):
                return parser.parse_day(self._validate_day(value, day_index))
        elif day_index is not None:
            if _TIME_OF_DAY.fullmatch(str(value)):
                day = self._validate_day(values[day_index], day_index)
                return parser.parse_day_and_slot(day, value, self._slot_unit)
        elif self._slot_parser and is_day_or_slot_number(value):
            return self._slot_parser.parse(value)
        elif self._unit_suffix and _UNIX_SECONDS.fullmatch(str(value)):
            raise ValueError(
                f"{self._names[self._index]} is {value!r}, which is too small for a Unix time in "
                f"{self._unit_suffix}; if it counts seconds, name the column time"
            )
        return parse_optional_time(value, parser)

    def _validate_day(self, day: Any, day_index: int) -> Any:
        if is_day_or_slot_number(day):
            check_day_numbers(self._names, day_index, "the event", self._options)
        return day


def parse_optional_time(value: Any, parser: TimeParser) -> int | None:
    """Return None for a missing value, such as an empty field or NA."""
    is_missing = value is None or (isinstance(value, str) and value in _kernel.MISSING_TOKENS)
    return None if is_missing else parser.parse(value)
