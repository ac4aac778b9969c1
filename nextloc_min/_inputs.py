"""Converts callers' ids, windows, composite locations and GPS fixes to what the runtime reads."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import h3

from nextloc_min import _kernel
from nextloc_min._validation import truncate_to_last_steps
from nextloc_min.errors import format_value, require_extra
from nextloc_min.schema.record_schema import PART_SEPARATOR, RecordSchema, get_column_role

Degrees = tuple[float, float]  # (latitude, longitude)


class LocationEncoder:
    """The runtime's callbacks for the inputs that its fast paths do not handle."""

    def __init__(self, schema: RecordSchema, h3_resolution: int | None) -> None:
        self._schema, self._h3_resolution = schema, h3_resolution

    def convert_array(
        self, values: Any, dimension_count: int, max_length: int
    ) -> tuple[NDArray[Any], int]:
        """Return the last `max_length` ids of each row, converted, and the number skipped.

        For an H3 model, an (N, 2) array in place of a 1-D one holds N fixes.
        """
        if dimension_count == 2:
            return _convert_id_array(values[:, -max_length:]), max(values.shape[1] - max_length, 0)
        values, skipped_count = truncate_to_last_steps(values, max_length)
        if self._h3_resolution is not None and np.shape(values)[1:] == (2,):
            return np.fromiter(np.asarray(values).tolist(), object), skipped_count
        return _convert_id_array(values), skipped_count

    def encode_location(self, value: Any) -> Any:
        """Return the scalar id, None if it is missing, or `value` itself if it is not a location.

        For a GPS fix, return (H3 cell, cell centre, fix).
        """
        if not isinstance(value, tuple | list | np.ndarray) or _is_missing(value):
            return _convert_scalar_id(value)
        if len(value) == 2 and self._h3_resolution is not None:
            return _encode_fix(value[0], value[1], self._h3_resolution)
        if len(value) == 2 and "x" in self._schema.columns:
            return format_grid_cell(*value)
        if len(value) == self._schema.parts > 1:
            return join_location_parts(list(value), self._schema.missing)
        return value


def convert_to_array(values: Any) -> NDArray[Any]:
    """As `np.asanyarray`, but without rounding the integers of a nullable column or a frame."""
    if isinstance(values, np.ndarray):
        return values
    try:
        array: NDArray[Any] = np.asanyarray(values)
    except Exception:  # polars raises its own type for 128-bit integers
        if "Int128" not in str(getattr(values, "dtypes", getattr(values, "dtype", ""))):
            raise
        array = np.array([np.inf])  # selects the exact conversion below
    if array.dtype.kind in "iu":
        return array
    if hasattr(values, "columns"):
        return _stack_columns(values)
    to_list = getattr(values, "to_pylist", None) or getattr(values, "to_list", None)
    to_list = to_list or getattr(values, "tolist", None)
    if to_list and array.dtype == np.float64 and (abs(array) >= 2**53).any():
        return _convert_wide_numbers(np.array(to_list(), object))
    return array


def convert_to_rows(table: Any) -> list[list[Any]]:
    """Return the rows of a frame or a 2-D array. A narrow float keeps its type."""
    rows: list[list[Any]] = _convert_to_objects(convert_to_array(table)).tolist()
    return rows


def convert_windows(windows: Any) -> Any:
    """Return a 2-D array, or a list or tuple of windows."""
    if type(windows) is not np.ndarray:
        _reject_record_table(windows)
    if getattr(windows, "ndim", 0) == 3 and windows.shape[2] == 2 and windows.dtype.kind == "f":
        return list(windows)  # windows of fixes
    if hasattr(windows, "__array__"):
        array = convert_to_array(windows)
        is_ragged = array.ndim == 1 and (array.dtype == object or not len(array))
        if array.ndim == 2 or is_ragged:
            return list(array) if is_ragged else array
        raise ValueError(f"windows has shape {array.shape}; expected (windows, steps)")
    if isinstance(windows, str | bytes) or not isinstance(windows, Iterable):
        raise ValueError(
            f"windows is {format_value(windows)}; expected a 2-D array or a list of windows"
        )
    return windows if isinstance(windows, list | tuple) else list(windows)


def convert_allowed(allowed: Any) -> object:
    """Convert a set or another iterable to a sequence. The runtime rejects any other object."""
    if allowed is None or isinstance(allowed, Sequence) or hasattr(allowed, "__array__"):
        return allowed
    return list(allowed) if isinstance(allowed, Iterable) else allowed


def convert_position(position: Any, parse_values: bool = True) -> Degrees | None:
    """Check that `position` is a pair. Without `parse_values`, ignore it and return None."""
    if isinstance(position, str) or not isinstance(position, Collection) or len(position) != 2:
        if _is_missing(position):
            return None
        raise ValueError(f"position is {format_value(position)}; expected (lat, lon)")
    return parse_fix(*position) if parse_values else None


def convert_positions(positions: Any) -> NDArray[np.float64]:
    """Return an (N, 2) array of degrees, in which a missing position is a row of NaN."""
    if hasattr(positions, "__array__"):
        positions = convert_to_array(positions)
    if type(positions) is not np.ndarray or positions.dtype == object:
        fixes = (None if position is None else convert_position(position) for position in positions)
        positions = [fix or (np.nan, np.nan) for fix in fixes]
    pairs = np.array(positions, np.float64).reshape(len(positions), -1 if len(positions) else 2)
    if pairs.shape[1] != 2:
        raise ValueError(f"positions has shape {pairs.shape}; expected (lat, lon) for each event")
    pairs[np.isnan(pairs).any(axis=1)] = np.nan
    return pairs


def parse_fix(lat: Any, lon: Any) -> Degrees | None:
    """Return None if either coordinate is missing, or for 0, 0, which means "no fix"."""
    try:
        lat_degrees, lon_degrees = _parse_number(lat), _parse_number(lon)
        if lat_degrees is None or lon_degrees is None:
            return None
        return (lat_degrees, lon_degrees) if _kernel.is_fix(lat_degrees, lon_degrees) else None
    except TypeError, ValueError:
        raise ValueError(
            f"{format_value(lat)}, {format_value(lon)} is not a latitude and a longitude in degrees"
        ) from None


def format_grid_cell(x: Any, y: Any) -> str | None:
    """Return an id such as "x5y2", or None if either coordinate is missing."""
    try:
        column, row = _parse_number(x), _parse_number(y)
        if column is None or row is None:
            return None
        if column.is_integer() and row.is_integer():
            return f"x{int(column)}y{int(row)}"
    except TypeError, ValueError:
        pass
    raise ValueError(
        f"{format_value(x)}, {format_value(y)} is not a grid cell; expected two integers"
    )


def join_location_parts(parts: Sequence[Any], missing_ids: Sequence[str]) -> str | None:
    """Return the composite id, or None if any part is missing."""
    texts = [_kernel.normalize_id(_convert_scalar_id(part), True) for part in parts]
    present = [text for text in texts if text is not None and text not in missing_ids]
    return PART_SEPARATOR.join(present) if len(present) == len(parts) else None


def get_h3_centre(cell: str) -> Degrees | None:
    """Return None if `cell` is not an H3 index."""
    _require_h3()
    centre: Degrees | None = h3.cell_to_latlng(cell) if h3.is_valid_cell(cell) else None
    return centre


@cache
def _require_h3() -> None:
    require_extra("geo", "h3")


def _encode_fix(lat: Any, lon: Any, resolution: int) -> tuple[str, Degrees, Degrees] | None:
    _require_h3()
    if (fix := parse_fix(lat, lon)) is None:
        return None
    cell = h3.latlng_to_cell(*fix, resolution)
    return cell, h3.cell_to_latlng(cell), fix


def _stack_columns(frame: Any) -> NDArray[Any]:
    indexer, is_arrow = getattr(frame, "iloc", frame), hasattr(type(frame), "column")
    columns = [
        convert_to_array(frame.column(index) if is_arrow else indexer[:, index])
        for index in range(frame.shape[1])
    ]
    if len({column.dtype for column in columns}) > 1:
        columns = list(map(_convert_to_objects, columns))
    return np.stack(columns, axis=1) if columns else np.empty(frame.shape)


def _convert_to_objects(array: NDArray[Any]) -> NDArray[Any]:
    """A Python float would hide that a float32 id may have been rounded."""
    if array.dtype.kind == "f" and array.itemsize < 8:
        return np.fromiter(array.flat, object).reshape(array.shape)
    return array.astype(object)


def _convert_wide_number(value: Any) -> Any:
    """As in a file, a Decimal or a 128-bit integer is text unless it is a 64-bit integer."""
    if type(value).__name__ not in ("int", "Decimal"):
        return None if _is_missing(value) else value
    return int(text) if _kernel.is_integer_id(text := str(value)) else text


_convert_wide_numbers: Callable[[Any], NDArray[Any]] = np.frompyfunc(_convert_wide_number, 1, 1)


def _convert_id_array(values: Any) -> NDArray[Any]:
    """Convert an array-like to native-endian integers, strings, bytes or objects."""
    if hasattr(values, "filled"):  # a masked array
        return np.where(values.mask, np.array(None), _convert_id_array(values.filled(0)))
    array = np.asarray(convert_to_array(values))
    kind = array.dtype.kind
    if kind == "O":
        first_id = next((value for value in array.flat if value is not None), None)
        return _convert_wide_numbers(array) if type(first_id).__name__ == "Decimal" else array
    if kind in "iuSU":
        return array.astype(array.dtype.newbyteorder("="), copy=False)
    if kind == "f":
        return _convert_float_ids(array)
    if kind == "T":  # StringDType
        return array.astype(object)
    raise ValueError(f"an array of {array.dtype} cannot hold ids; expected integers or strings")


def _convert_float_ids(array: NDArray[Any]) -> NDArray[Any]:
    # Beyond the mantissa's range, a float may have been rounded to a different id.
    is_exact = (array == np.floor(array)) & (abs(array) < 2.0 ** (np.finfo(array.dtype).nmant + 1))
    if is_exact.all():
        return array.astype(np.int64)
    is_missing = np.isnan(array)
    if (is_valid := is_exact | is_missing).all():
        return np.where(is_missing, np.array(None), np.where(is_exact, array, 0).astype(np.int64))
    raise ValueError(
        f"{array[~is_valid][0]} in an array of {array.dtype} is not an exact id; "
        "expected integers or strings"
    )


def _convert_scalar_id(value: Any) -> Any:
    if _is_missing(value):
        return None
    if isinstance(value, bytes):
        return value.rstrip(b"\0").decode()  # numpy pads an array's bytes with zeros
    if type(value).__name__ == "Decimal":
        return _convert_wide_number(value)
    return _convert_id_array([value]).item() if isinstance(value, np.floating) else value


def _parse_number(value: Any) -> float | None:
    """Return None if `value` is missing. A string may have a decimal comma."""
    if isinstance(value, str):
        text = _kernel.normalize_id(value, False)
        return None if text is None else float(text.replace(",", "."))
    return None if _is_missing(value) else float(value)


def _is_missing(value: Any) -> bool:
    is_nan = isinstance(value, (float, np.floating)) and math.isnan(value)
    return value is None or is_nan or type(value).__name__ in ("NAType", "MaskedConstant")


def _reject_record_table(table: Any) -> None:
    for name in getattr(table, "columns", ()):
        if get_column_role(str(name)) in ("user", "time", "lat", "lon"):
            raise ValueError(
                f"windows has the column {format_value(name)}, so its rows are records and not "
                "windows; pass them to Tracker.update_batch, and then call Tracker.predict_batch"
            )
