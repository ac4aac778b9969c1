"""The report of how the reader interpreted the data."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from nextloc_min.schema.step_rule import StepRule, format_duration


@dataclass
class Summary:
    """The field names, and the reasons in `left_out`, are the keys of `inspect --json`."""

    layout: str = ""
    files: int = 0
    columns: dict[str, str] = field(default_factory=dict)  # names by role
    unused_columns: list[str] = field(default_factory=list)
    time_format: str | None = None
    rule: StepRule = field(default_factory=StepRule)
    records: int = 0  # table rows or list items, including those in `left_out`
    users: int | None = None
    paths: int = 0
    steps: int = 0
    locations: int = 0
    first_time: str | None = None
    last_time: str | None = None
    usual_gap_seconds: float | None = None  # the median gap between one user's records
    simultaneous: int = 0  # records with the previous record's time but another location
    stay_share: float | None = None  # of the steps that have a predecessor
    left_out: Counter[str] = field(default_factory=Counter)  # by reason
    notes: list[str] = field(default_factory=list)  # possible errors in the data

    def as_dict(self) -> dict[str, Any]:
        return {**vars(self), "rule": dict(vars(self.rule)), "left_out": dict(+self.left_out)}

    def format_brief(self) -> str:
        users = "" if self.users is None else f" of {self.users:,} users"
        columns = f" ({self._format_columns()})" if self.columns else ""
        left_out = f" Left out: {self._format_left_out()}." if +self.left_out else ""
        notes = "".join(f" Note: {note}." for note in self.notes)
        return (
            f"Read {self.records:,} records{users}{columns}: {self.paths:,} paths, "
            f"{self.locations:,} locations.\nSteps: {self.rule}.{left_out}{notes}"
        )

    def __str__(self) -> str:
        gap, stay_share = self.usual_gap_seconds, self.stay_share
        rows = {
            "layout": self.layout,
            "files": self.files or None,
            "columns": self._format_columns() or None,
            "not used": ", ".join(self.unused_columns) or None,
            "times": self.time_format or "none; taken in the order given",
            "step": self.rule,
            "records": self.records,
            "users": self.users,
            "paths": self.paths,
            "steps": self.steps,
            "locations": self.locations,
            "time span": self.first_time and f"{self.first_time} to {self.last_time}",
            "usual gap": gap and format_duration(gap),
            "same time": f"{self.simultaneous:,} records, kept in file order"
            if self.simultaneous
            else None,
            "stays": None if stay_share is None else f"{stay_share:.1%} of steps",
            "left out": self._format_left_out() or "nothing",
            "note": "; ".join(self.notes) or None,
        }
        return "\n".join(
            f"{name:<11}{format(value, ',' if isinstance(value, int) else '')}"
            for name, value in rows.items()
            if value is not None
        )

    def _format_columns(self) -> str:
        return ", ".join(f"{role}: {name}" for role, name in self.columns.items())

    def _format_left_out(self) -> str:
        return "; ".join(f"{reason}: {count:,}" for reason, count in (+self.left_out).items())
