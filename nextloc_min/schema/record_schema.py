"""The recognized column names, and the record layout that a model stores to parse live input."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from nextloc_min import _kernel
from nextloc_min._ids import Location

# Space-separated normalized names, by role.
COLUMN_ALIASES = {
    "user": "user userid username uid imsi ue ueid msisdn supi subscriber subscriberid person "
    "personid device deviceid entityid agentid taxiid vehicleid",
    "time": "time timestamp datetime ts epoch unixtime utctime utctimestamp timeutc timestamputc "
    "timestampms timems eventtime localtime checkintime starttime startedat trackedat recordedat "
    "createdat",
    "day": "day d date startday",
    "slot": "slot t timeslot hour minute startmin",
    "location": "location locationid loc locid place placeid cell cellid eci ecgi nci ncgi cgi "
    "poi poiid venue venueid tower towerid station stationid basestation h3",
    "lat": "lat latitude",
    "lon": "lon lng long longitude",
    "x": "x",
    "y": "y",
}
# These apply only if no alias above matches the user or location: imsi takes precedence over imei.
FALLBACK_ALIASES = {
    "user": "gpsi imei imeisv pei client clientid clientmac",
    "location": "nrcellid nrcellidentity nrcgi eutracellid eutrancellid eutracellidentity eutracgi "
    "utracellid ltecellid cellidentity globalcellid cellglobalid "
    "ap apid apname apmac accesspoint bssid",
    "lat": "late7 latitudee7",
    "lon": "lone7 lnge7 longitudee7",
    "point": "geom geometry wkt thegeom geomwkt geometrywkt wktgeom",  # set by --location
}
_ROLE_BY_ALIAS = {
    name: role
    for role, names in (*COLUMN_ALIASES.items(), *FALLBACK_ALIASES.items())
    for name in names.split()
}
_UNIT_SUFFIX_REGEXES = {
    "milliseconds": "ms|msecs?|millis|milliseconds",
    "microseconds": "us|usecs?|micros|microseconds",
    "nanoseconds": "ns|nsecs?|nanos|nanoseconds",
}

# Android reports "no cell" as the maximum 32-bit or, for 5G, 64-bit integer.
_NO_CELL_IDS = (str(2**31 - 1), str(2**63 - 1))
PART_SEPARATOR = _kernel.PART_SEPARATOR  # joins the parts of a multi-column location id


def normalize_column_name(name: str) -> str:
    """Fold the case of `name`, and remove whitespace and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def split_column_name(name: str) -> list[str]:
    """Return the lower-case words and numbers of a snake_case or camelCase name."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+", name)]


def get_column_role(name: str) -> str | None:
    """Return None if `name` is not recognized."""
    return _ROLE_BY_ALIAS.get(normalize_column_name(name))


def get_time_unit_suffix(name: str) -> str | None:
    """Return the time unit that ends a column name, as in time_ms or elapsedRealtimeNanos."""
    words = [word for word in split_column_name(name) if not word.isdigit()] or [""]
    suffix = words[-1].removeprefix("timestamp").removeprefix("time")
    units = (unit for unit, regex in _UNIT_SUFFIX_REGEXES.items() if re.fullmatch(regex, suffix))
    return next(units, None)


def get_missing_ids(ids: Iterable[Location], extra_ids: Sequence[str] = ()) -> tuple[str, ...]:
    """Return the default missing-location sentinels for a vocabulary `ids`, then `extra_ids`.

    -1 is a sentinel only if no other id is negative.
    """
    has_negative_ids = any(
        text[0] == "-" and text != "-1" and text[1:].isdigit() for text in map(str, ids)
    )
    return tuple(dict.fromkeys([*_NO_CELL_IDS, *([] if has_negative_ids else ["-1"]), *extra_ids]))


@dataclass(frozen=True)
class RecordSchema:
    """The "conventions" object of a model header. Its field names and order are a file format."""

    # The column names of each role. Only "location" can have more than one.
    columns: dict[str, list[str]] = field(default_factory=dict)
    # Missing-location sentinels, besides words such as NA. They apply to each part of a location.
    missing: tuple[str, ...] = get_missing_ids(())
    # The format of the time (or day) column if a value alone does not determine it: a key of
    # MILLISECONDS_PER_UNIT, "slots", "excel", "digits" (as in 20170728) or a strptime pattern.
    time_format: str = ""
    # Seconds per unit of the slot column, or of the time column under "slots". 0 for clock times.
    slot_length: int = 0
    # A key of DIGIT_CLOCKS, if the slot column holds clock times without colons.
    clock_digits: str = ""

    @property
    def parts(self) -> int:
        """The number of columns in a location id."""
        return len(self.columns.get("location", ())) or 1

    @classmethod
    def from_header(cls, fields: dict[str, Any]) -> RecordSchema:
        time_fields = fields["time_format"], fields["slot_length"], fields["clock_digits"]
        return cls(fields["columns"], tuple(fields["missing"]), *time_fields)
