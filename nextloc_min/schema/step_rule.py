"""The rule that segments records into steps, in training data and in the tracker."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from nextloc_min import _kernel
from nextloc_min.errors import format_value

_SECONDS_PER_UNIT = {"d": 86_400, "h": 3600, "min": 60, "m": 60, "s": 1}
_DEFAULT_MAX_GAP_SLOTS = 24


def parse_duration(duration: str | int, option: str) -> int:
    """Convert text such as "30min", or integer seconds, to seconds. Errors name `option`."""
    text = f"{duration}s" if isinstance(duration, int) else str(duration)
    match = re.fullmatch(r"\s*(\d+)\s*(d|h|min|m|s)\s*", text.lower())
    if not match or not int(match[1]):
        raise ValueError(
            f"{option} is {format_value(duration)}; give a duration such as 15s, 30min, 1h or 2d"
        )
    return int(match[1]) * _SECONDS_PER_UNIT[match[2]]


def format_duration(seconds: float) -> str:
    """Format `seconds` in the largest unit that divides it."""
    divisors = (unit for unit, size in _SECONDS_PER_UNIT.items() if seconds and seconds % size == 0)
    unit = next(divisors, "s")
    return f"{seconds / _SECONDS_PER_UNIT[unit]:g}{unit}"


@dataclass(frozen=True)
class StepRule:
    """How records are segmented into steps. By default, each record is a step.

    Attributes:
        slot: The length of a time slot in seconds, or 0 for no slots.
        max_gap: A longer gap between records, in seconds, breaks the path. 0 disables this.
        moves: Whether a step is a change of location.
        resolution: The H3 resolution, if locations are derived from coordinates.
        spans_gaps: Whether a window keeps the time slots before a gap over `max_gap`. This is true
            unless `max_gap` was given explicitly.
    """

    slot: int = 0
    max_gap: int = 0
    moves: bool = False
    resolution: int | None = None
    spans_gaps: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        if self.slot and self.moves:
            raise ValueError("--step and --moves are mutually exclusive; choose one")
        if not 0 <= self.slot <= _kernel.MAX_SLOT_SECONDS:
            raise ValueError(f"--step is {format_duration(self.slot)}; the maximum is 31d")
        if not self.slot <= self.max_gap <= _kernel.MAX_GAP_SECONDS:
            raise ValueError(
                f"--max-gap is {format_duration(self.max_gap)}; it must be at least --step "
                f"({format_duration(self.slot)}) and under 300 years"
            )
        if self.resolution is not None and self.resolution not in range(16):
            raise ValueError(f"--resolution is {self.resolution}; H3 has resolutions 0 to 15")

    @classmethod
    def from_options(
        cls,
        step: str | int | None = None,
        max_gap: str | int | None = None,
        moves: bool = False,
        resolution: int | None = None,
    ) -> StepRule:
        """Build a rule from the `ReadOptions` fields of the same names."""
        slot = 0 if step is None else parse_duration(step, "--step")
        if max_gap is None:
            return cls(slot, _DEFAULT_MAX_GAP_SLOTS * slot, moves, resolution, slot > 0)
        return cls(slot, parse_duration(max_gap, "--max-gap"), moves, resolution)

    @classmethod
    def from_header(cls, fields: dict[str, Any]) -> StepRule:
        values = fields["slot"], fields["max_gap"], fields["moves"], fields["resolution"]
        return cls(*values, fields.get("spans_gaps", False))

    def __str__(self) -> str:
        unslotted = "the next different location" if self.moves else "each record"
        clauses = [f"slots of {format_duration(self.slot)}" if self.slot else unslotted]
        if self.max_gap:
            effect = "leaves its slots empty" if self.spans_gaps else "breaks the path"
            clauses.append(f"a gap over {format_duration(self.max_gap)} {effect}")
        if self.resolution is not None:
            clauses.append(f"H3 cells at resolution {self.resolution}")
        return "; ".join(clauses)
