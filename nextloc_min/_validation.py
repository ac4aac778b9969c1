"""Checks of the arguments that public calls share. Each returns the value in the runtime's type."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from nextloc_min import _kernel
from nextloc_min.errors import format_value

MAX_RESULT_COUNT = _kernel.MAX_LOCATIONS + _kernel.MAX_WINDOW
_MAX_PATH_BYTES = 4096  # Linux's PATH_MAX
_REAL_TYPES = (float, int, Real)  # the check against Real alone takes 0.2 µs


def validate_positive_integer(value: Any, name: str, max_value: float = math.inf) -> int:
    is_integer = isinstance(value, (int, np.integer)) and not isinstance(value, bool)
    if not (is_integer and 0 < value <= max_value):
        bounds = ">= 1" if max_value == math.inf else f"from 1 to {max_value:,}"
        raise ValueError(f"{name} is {format_value(value)}; expected an integer {bounds}")
    return int(value)


def validate_result_count(k: Any, name: str = "k") -> int:
    if type(k) is int and 0 < k <= MAX_RESULT_COUNT:  # this fast path saves 0.1 µs
        return k
    return min(validate_positive_integer(k, name), MAX_RESULT_COUNT)


def validate_cap(cap: Any) -> int:
    return MAX_RESULT_COUNT if cap is None else validate_result_count(cap, "cap")


def validate_coverage(coverage: Any) -> float:
    if not (_is_real(coverage) and 0 < coverage <= 1):
        raise ValueError(
            f"coverage is {format_value(coverage)}; expected a probability above 0 and at most 1"
        )
    return float(coverage)


def validate_min_probability(min_probability: Any) -> float:
    if not (_is_real(min_probability) and 0 <= min_probability <= 1):
        raise ValueError(
            f"least is {format_value(min_probability)}; expected a probability from 0 to 1"
        )
    return float(min_probability)


def encode_path(path: Any) -> bytes:
    encoded = os.fsencode(path) if isinstance(path, str | os.PathLike) else None
    if encoded is None or b"\0" in encoded or len(encoded) > _MAX_PATH_BYTES:
        raise ValueError(
            f"path is {format_value(path)}; expected a file name, as a str or os.PathLike without "
            "null bytes. If this is a file's content, write it to a file first"
        )
    return encoded


def truncate_to_last_steps(values: Any, max_steps: int) -> tuple[Any, int]:
    """Return the last `max_steps` of a window's locations or times, and the number skipped.

    Skipped items are never read, so the cost does not depend on the window's length.
    """
    is_array = hasattr(values, "__array__") and hasattr(values, "__getitem__")
    if is_array:
        has_steps = getattr(values, "ndim", 1) > 0
    else:
        has_steps = isinstance(values, Sequence) and not isinstance(values, str | bytes)
    skipped_count = len(values) - max_steps if has_steps else 0
    if skipped_count <= 0:
        return values, 0
    if is_array:
        return getattr(values, "iloc", values)[skipped_count:], skipped_count
    # By index, because a deque does not support slicing.
    return [values[i] for i in range(skipped_count, len(values))], skipped_count


def _is_real(value: Any) -> bool:
    return isinstance(value, _REAL_TYPES) and not isinstance(value, bool)
