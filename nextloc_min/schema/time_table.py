"""The table of time formats, and a matcher with the semantics of the reader's SQL for them.

Timestamps and durations are in milliseconds. Timestamps count from 1970-01-01 UTC.
"""

from __future__ import annotations

import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cache
from typing import NamedTuple
lazy import zoneinfo

from nextloc_min.errors import format_value

DAY_MS = 86_400_000
OFFSET_UNIT_MS = 900_000  # UTC offsets are stored in quarter hours
MIN_TIME_MS = -62_135_596_800_000  # the year 1
END_TIME_MS = 253_402_300_800_000  # the year 10000, exclusive

# Numeric formats.
MILLISECONDS_PER_UNIT = {
    "seconds": 1000.0,
    "milliseconds": 1.0,
    "microseconds": 1e-3,
    "nanoseconds": 1e-6,
    "days": float(DAY_MS),
}
# An inferred unit is rejected if it gives a timestamp outside this range, the years 1653 to 2200.
MIN_PLAUSIBLE_TIME_MS, MAX_PLAUSIBLE_TIME_MS = -1e13, 7_258_118_400_000
# A unit finer than seconds is inferred only from this timestamp (1973) on.
MIN_SUBSECOND_TIME_MS = 1e11
EXCEL_EPOCH_MS = -25_569 * DAY_MS  # 1899-12-30, day 0 of spreadsheet serial dates
EXCEL_DAY_RANGE = (30_000, 60_000)  # the serial dates that are inferred as such: 1982 to 2064
# Clock times without colons, and the factor that converts each to hhmmss.
DIGIT_CLOCKS = {"hhmm": 100, "hhmmss": 1}

# Zone abbreviations are excluded as ambiguous: BST is used in both Britain and Bangladesh.
ZONE_REGEX = r"(?:Z|UTC|GMT|[A-Z]+/[A-Z][-+/\w]*)"
# A fixed offset written as a zone name, such as GMT+5:30. The groups are the sign and h, m, s.
_OFFSET_ZONE_REGEX = r"(?:UTC|GMT)([-+])([0-9]{1,2}?):?([0-9]{2})?(?::([0-9]{2}))?"

_MONTH_NAMES = (
    *("january", "february", "march", "april", "may", "june", "july"),
    *("august", "september", "october", "november", "december"),
)
_MONTH_NUMBERS = {name[:3]: number for number, name in enumerate(_MONTH_NAMES, 1)}
_FRACTION = "(?P<fraction>[0-9]+)"
_SHORT_MONTH_NAME = f"(?P<month_name>{'|'.join(_MONTH_NUMBERS)})"
# `datetime.strptime` is unsuitable: it depends on the locale, rejects zone names, numbers weeks
# differently and caches five patterns, whereas the table has over 200.
# Each directive matches atomically, because DuckDB does not backtrack, so matching is linear.
_DIRECTIVE_REGEXES = {
    "Y": "(?P<year>[0-9]{4})",
    "y": "(?P<short_year>[0-9]{1,2})",
    "m": "(?P<month>[0-9]{1,2})",
    "b": _SHORT_MONTH_NAME,
    "h": _SHORT_MONTH_NAME,
    "B": f"(?P<month_name>{'|'.join(_MONTH_NAMES)})",
    "d": "(?P<day>[0-9]{1,2})",
    "j": "(?P<day_of_year>[0-9]{1,3})",
    "U": "(?P<sunday_week>5[0-3]|[0-4]?[0-9])",
    "W": "(?P<monday_week>5[0-3]|[0-4]?[0-9])",
    "w": "(?P<weekday>[0-6])",
    "G": "(?P<iso_year>[0-9]{4})",
    "V": "(?P<iso_week>5[0-3]|[1-4][0-9]|0?[1-9])",
    "u": "(?P<iso_weekday>[1-7])",
    "a": "(?:mon|tue|wed|thu|fri|sat|sun)",
    "A": "(?:mon|tues|wednes|thurs|fri|satur|sun)day",
    "H": "(?P<hour>[0-9]{1,2})",
    "I": "(?P<hour>1[0-2]|0?[1-9])",
    "p": "(?P<meridiem>[ap])m",
    "M": "(?P<minute>[0-9]{1,2})",
    "S": "(?P<second>[0-9]{1,2})",
    "g": _FRACTION,
    "f": _FRACTION,
    "n": _FRACTION,
    "z": "(?P<offset>Z|[-+][0-9]{2}(?::?[0-9]{2}){0,2})",
    "Z": f"(?P<zone>{_OFFSET_ZONE_REGEX}(?![0-9])|{ZONE_REGEX}0?)",
    "%": "%",
}
_COMPOSITE_DIRECTIVES = {"c": "%Y-%m-%d %H:%M:%S", "x": "%Y-%m-%d", "X": "%H:%M:%S", "T": "%X"}
_GROUP_NAME_REGEX = r"\?P<\w+>"
_DEFAULT_YEAR = 1900  # for a pattern without a year, as in DuckDB
_FIRST_SHORT_YEAR = 69  # %y covers 1969 to 2068


class TextFormat(NamedTuple):
    """Any of the strptime patterns in `dates`, followed by any of those in `clocks`."""

    dates: tuple[str, ...]
    clocks: tuple[str, ...] = (
        *(" %H:%M:%S", " %H:%M", "", " %I:%M:%S %p", " %I:%M %p"),
        *(" %H:%M:%S.%f", " %H:%M:%S%z", " %H:%M:%S %z"),
    )
    substitution: tuple[str, str] | None = (",", "")  # applied to the text before matching

    @property
    def patterns(self) -> list[str]:
        return [date + clock for date in self.dates for clock in self.clocks]


def _build_date_patterns(first: str, second: str) -> tuple[str, ...]:
    return tuple(
        delimiter.join((first, second, year)) for year in ("%y", "%Y") for delimiter in "./-"
    )


ISO, ISO_BASIC = "ISO 8601", "ISO 8601, basic"
_ISO_CLOCKS = tuple(
    delimiter + clock + zone
    for delimiter in " T"
    for zone in ("", " %Z", "%z")
    for clock in ("%H:%M:%S", "%H:%M", "%H:%M:%S.%f")
)
# One value can match several of these, so a model stores a pattern of the order that it resolved.
DATE_ORDERS = {
    "day-first": TextFormat(_build_date_patterns("%d", "%m")),
    "month-first": TextFormat(_build_date_patterns("%m", "%d")),
    "year-first": TextFormat(("%y-%m-%d", "%y/%m/%d", "%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d")),
}
# A value alone identifies each of these, so a model stores no format for them.
UNAMBIGUOUS_FORMATS = {
    ISO: TextFormat(("%Y-%m-%d", "%Y/%m/%d"), ("", *_ISO_CLOCKS), None),
    ISO_BASIC: TextFormat(("%Y%m%d",), ("T%H%M%S%z", "T%H%M%S"), ("Z", "+00")),
    "month names": TextFormat(
        ("%d %b %y", "%d-%b-%y", "%d %b %Y", "%d-%b-%Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
    ),
    "weekday and month names": TextFormat(("%a %b %d",), (" %H:%M:%S %z %Y",), None),
}
# A time-of-day column is parsed as a time on this date.
EPOCH_DATE, TIME_OF_DAY_FORMAT = "1970-01-01", TextFormat(("%Y-%m-%d",))


def parse_with_pattern(text: str, pattern: str) -> datetime | None:
    """Parse `text` with one strptime `pattern`, or return None."""
    match = _compile_pattern(pattern).fullmatch(text)
    return _build_datetime(match.groupdict()) if match else None


def parse_with_format(text: str, text_format: TextFormat) -> datetime | None:
    """Parse `text` with the first matching pattern of `text_format`, or return None."""
    if text_format.substitution:
        text = text.replace(*text_format.substitution)
    for date in text_format.dates:
        if date_match := _compile_pattern(date).match(text):
            for clock in text_format.clocks:
                if clock_match := _compile_pattern(clock).fullmatch(text, date_match.end()):
                    return _build_datetime(date_match.groupdict() | clock_match.groupdict())
    return None


def parse_with_table(text: str, stored_format: str) -> datetime | None:
    """Parse `text` in any format of the table, or return None.

    A pattern in `stored_format` fixes the date order. Without one, the value must determine it.
    """
    for text_format in UNAMBIGUOUS_FORMATS.values():
        if time := parse_with_format(text, text_format):
            return time
    if "%" in stored_format:
        order = _get_date_order(stored_format)
        return parse_with_format(text, order) if order else None
    times = {
        name: time
        for name, order in DATE_ORDERS.items()
        if (time := parse_with_format(text, order))
    }
    if len(set(times.values())) > 1:
        raise ValueError(
            f"{format_value(text)} is ambiguous: it can be {' or '.join(times)}, and the model "
            "stores no date order; give ISO 8601 text such as 2017-07-28T14:00:00Z"
        )
    return next(iter(times.values()), None)


@cache
def _get_date_order(pattern: str) -> TextFormat | None:
    return next((order for order in DATE_ORDERS.values() if pattern in order.patterns), None)


@cache
def _compile_pattern(pattern: str) -> re.Pattern[str]:
    # If a field occurs twice, only its last group is named.
    regex = _translate_pattern(pattern)
    last_starts = {match[0]: match.start() for match in re.finditer(_GROUP_NAME_REGEX, regex)}
    regex = re.sub(
        _GROUP_NAME_REGEX,
        lambda match: match[0] if match.start() == last_starts[match[0]] else "?:",
        regex,
    )
    return re.compile(regex, re.IGNORECASE | re.ASCII)


def _translate_pattern(pattern: str) -> str:
    def translate_token(token: re.Match[str]) -> str:
        if not (directive := token[1]):
            return r"\s++" if token[0].isspace() else re.escape(token[0])
        if directive in _COMPOSITE_DIRECTIVES:
            return _translate_pattern(_COMPOSITE_DIRECTIVES[directive])
        return f"(?>{_DIRECTIVE_REGEXES.get(directive, '(?!)')})"  # an unknown one never matches

    return re.sub(r"%-?(.)|\s+|.", translate_token, pattern)


def _build_datetime(fields: dict[str, str]) -> datetime | None:
    """Combine matched fields into an aware datetime, or return None if one is out of range."""
    hour, minute = int(fields.get("hour", 0)), int(fields.get("minute", 0))
    second = int(fields.get("second", 0))
    microsecond = int(fields.get("fraction", "")[:6].ljust(6, "0"))
    if meridiem := fields.get("meridiem"):
        if hour > 12:
            return None
        hour = hour % 12 + (12 if meridiem in "pP" else 0)
    try:
        time = _build_date(fields)
        if (hour, minute, second, microsecond) == (24, 0, 0, 0):
            time += timedelta(days=1)
        else:
            time = time.replace(hour=hour, minute=minute, second=second, microsecond=microsecond)
        if "zone" in fields and "offset" not in fields:
            # Like DuckDB, resolve a wall time that DST repeats or skips to the later instant.
            zone = find_zone(fields["zone"])
            instants = (time.replace(tzinfo=zone, fold=fold).astimezone(UTC) for fold in (0, 1))
            return max(instants).astimezone(zone)
        offset = fields.get("offset", "Z").upper()
        return time.replace(tzinfo=datetime.fromisoformat(f"1970-01-01T00:00{offset}").tzinfo)
    except KeyError, ValueError, OverflowError:
        return None


def _build_date(fields: dict[str, str]) -> datetime:
    """As in DuckDB, a month or day overrides the other fields, and a year overrides ISO weeks."""
    year = int(fields.get("year", _DEFAULT_YEAR))
    if short_year := fields.get("short_year"):
        year = int(short_year) + (1900 if int(short_year) >= _FIRST_SHORT_YEAR else 2000)
    month = _MONTH_NUMBERS.get(fields.get("month_name", "")[:3].lower(), fields.get("month", 1))
    date = datetime(year, int(month), int(fields.get("day", 1)))
    if "month" in fields or "day" in fields:
        return date
    if "day_of_year" in fields:
        if not 1 <= (day_of_year := int(fields["day_of_year"])) <= 366:
            raise ValueError(f"the day of the year is {day_of_year}")
        return datetime(year, 1, 1) + timedelta(day_of_year - 1)
    for name, first_weekday in (("sunday_week", 0), ("monday_week", 1)):
        if name in fields:
            first_week = 1 + (first_weekday - datetime(year, 1, 1).isoweekday()) % 7
            weekday = (int(fields.get("weekday", first_weekday)) - first_weekday) % 7
            return datetime(year, 1, first_week) + timedelta(weekday, weeks=int(fields[name]) - 1)
    if fields.keys() & {"iso_year", "iso_week"} and not fields.keys() & {"year", "short_year"}:
        week, weekday = int(fields.get("iso_week", 1)), int(fields.get("iso_weekday", 1))
        monday = datetime.fromisocalendar(int(fields.get("iso_year", year)), 1, 1)
        return monday + timedelta(weekday - 1, weeks=week - 1)
    return date


def find_zone(name: str) -> tzinfo:
    """Raise KeyError if `name` is unknown."""
    if name.upper() in ("Z", "UTC", "GMT", "GMT0"):
        return UTC
    if match := re.fullmatch(_OFFSET_ZONE_REGEX, name, re.IGNORECASE):
        hours, minutes, seconds = (int(match[1] + field) for field in match.groups("0")[1:])
        return timezone(timedelta(hours=hours, minutes=minutes, seconds=seconds))
    return zoneinfo.ZoneInfo(_load_zone_keys()[name.lower()])


def find_only_zone_name(description: str) -> str | None:
    """Return the IANA zone that a column's type or a schema names, if there is exactly one."""
    words = re.findall(r"(?a)[-+/\w]+", description.lower().replace("zoneinfo/", " "))
    names = set(map(_load_zone_keys().get, words)) - {None}
    return names.pop() if len(names) == 1 else None


@cache
def _load_zone_keys() -> dict[str, str]:
    """Map lower-case zone names to IANA keys, because DuckDB ignores case."""
    return {key.lower(): key for key in zoneinfo.available_timezones()}
