"""The options of the reader. The command line derives one flag from each field."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from nextloc_min.errors import DataError
from nextloc_min.schema.step_rule import StepRule, parse_duration

DEFAULT_RESOLUTION = 9  # hexagons about 350 m across


def _define_option(metavar: str | None, help_text: str, default: Any = None, **kwargs: Any) -> Any:
    """Return a field whose metadata is the keyword arguments of `add_argument`."""
    kwargs |= {"metavar": metavar} if metavar else {"action": "store_true"}
    return field(default=default, metadata={"help": help_text, **kwargs})


@dataclass(frozen=True)
class ReadOptions:
    """How to interpret input data. Unset options are inferred from column names and values.

    A duration is text such as "30min", or an integer number of seconds.

    Args:
        user: The user id column.
        time: The timestamp column, or "none" to keep the row order.
        day: The date or day number column of a two-column time, or "none".
        slot: The slot number or time-of-day column of a two-column time.
        location: The location id column, the columns of a composite id, or a WKT point column.
        lat: The latitude column, in degrees.
        lon: The longitude column, in degrees.
        x: The column of integer grid x indices.
        y: The column of integer grid y indices.
        missing: Additional ids that denote a missing location.
        columns: The column names of a file without a header.
        user_from: "file" or "folder", to take the user id from the file or directory name.
        path_per_line: Whether each line is one path of location ids.
        separator: The field delimiter: one character, "tab" or "space".
        encoding: The encoding of text files.
        skip: The number of lines to skip at the start of each file.
        date_format: "day-first", "month-first", "year-first", "excel", an epoch unit such as
            "nanoseconds", or a strptime pattern.
        slot_length: The duration of one unit of the slot column, or "hhmm" or "hhmmss".
        step: The duration of a time slot. If set, each slot is a step.
        max_gap: A longer gap between records breaks the path. The default is 24 slots with
            `step`, and otherwise no limit.
        moves: Whether a step is a change of location.
        resolution: The H3 resolution for coordinates, 0 to 15. The default is 9.

    Raises:
        DataError: Two options conflict, or `user_from`, `skip` or `separator` is invalid.
    """

    user: str | None = _define_option("COLUMN", "the user id")
    time: str | None = _define_option("COLUMN", "the timestamp; 'none' keeps the row order")
    day: str | None = _define_option(
        "COLUMN", "the date or day number of a two-column time; 'none' ignores it"
    )
    slot: str | None = _define_option("COLUMN", "the slot number or time of day within that day")
    location: str | Sequence[str] | None = _define_option(
        "COLUMN", "the location id, the parts of a composite id (as in lac,cell_id), or a WKT point"
    )
    lat: str | None = _define_option("COLUMN", "the latitude in degrees")
    lon: str | None = _define_option("COLUMN", "the longitude in degrees")
    x: str | None = _define_option("COLUMN", "the integer x index of a grid cell")
    y: str | None = _define_option("COLUMN", "the integer y index of a grid cell")
    missing: str | int | Sequence[str | int] | None = _define_option(
        "IDS", "additional ids that denote a missing location, such as 0,65535"
    )
    columns: str | Sequence[str] | None = _define_option(
        "NAMES", "column names for a file without a header, such as user,time,_,location"
    )
    user_from: str | None = _define_option(
        "file|folder", "take the user id from the name of each file or of its directory"
    )
    path_per_line: bool = _define_option(None, "each line is one path of location ids", False)
    separator: str | None = _define_option(
        "CHAR", "the field delimiter: a character, 'tab' or 'space'"
    )
    encoding: str = _define_option(
        "NAME", "the text encoding, such as latin-1 (default utf-8)", "utf-8"
    )
    skip: int = _define_option("N", "lines to skip at the start of each file", 0, type=int)
    date_format: str | None = _define_option(
        "FORMAT", "day-first, month-first, a unit such as nanoseconds, excel, or a strptime pattern"
    )
    slot_length: str | int | None = _define_option(
        "DURATION", "the unit of the slot column, such as 30min, or hhmm or hhmmss for clock digits"
    )
    step: str | int | None = _define_option(
        "DURATION", "make each step a time slot of this length, such as 1h"
    )
    max_gap: str | int | None = _define_option(
        "DURATION", "a longer gap between records clears the history (default: no limit)"
    )
    moves: bool = _define_option(None, "make each step a change of location", False)
    resolution: int | None = _define_option(
        "0-15", f"the H3 resolution for coordinates (default {DEFAULT_RESOLUTION})", type=int
    )

    def __post_init__(self) -> None:
        if self.user_from not in (None, "file", "folder"):
            raise DataError(f"--user-from is {self.user_from!r}; give file or folder")
        if self.user_from and self.user:
            raise DataError("--user and --user-from are mutually exclusive; choose one")
        if self.time not in (None, "none") and self.slot not in (None, "none"):
            raise DataError("--time and --slot are mutually exclusive; choose one")
        if self.skip < 0:
            raise DataError(f"--skip is {self.skip}; give a number of lines, 0 or more")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise DataError(f"--separator is {self.separator!r}; give one character, tab or space")

    @property
    def delimiter(self) -> str | None:
        """`separator` as a character."""
        return {"tab": "\t", "\\t": "\t", "space": " "}.get(self.separator or "", self.separator)

    @property
    def column_names(self) -> list[str]:
        """`columns` as a list."""
        names = self.columns.split(",") if isinstance(self.columns, str) else self.columns
        return [name.strip() for name in names or ()]

    @property
    def missing_ids(self) -> tuple[str, ...]:
        """`missing` as a tuple of strings."""
        ids: Any = () if self.missing is None else self.missing
        if isinstance(ids, str) or not isinstance(ids, Iterable):
            ids = str(ids).split(",")
        return tuple(filter(None, (str(missing_id).strip() for missing_id in ids)))

    def resolve_rule(self, model_rule: StepRule | None) -> StepRule:
        """Return `model_rule`, which these options must not contradict, or else their own rule."""
        if model_rule is None:
            return StepRule.from_options(self.step, self.max_gap, self.moves, self.resolution)
        conflicts = {
            "--step": self.step is not None
            and parse_duration(self.step, "--step") != model_rule.slot,
            "--max-gap": self.max_gap is not None
            and parse_duration(self.max_gap, "--max-gap") != model_rule.max_gap,
            "--moves": self.moves and not model_rule.moves,
            "--resolution": self.resolution not in (None, model_rule.resolution),
        }
        for option, has_conflict in conflicts.items():
            if has_conflict:
                raise DataError(
                    f"{option} contradicts the model's step rule ({model_rule}); omit the option"
                )
        return model_rule
