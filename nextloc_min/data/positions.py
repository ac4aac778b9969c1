"""Positions of locations: lat and lon in 1e-7 degrees, or a grid's x and y."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import h3
import numpy as np
from numpy.typing import NDArray

from nextloc_min import _kernel
from nextloc_min.data.noise import Floats, draw_uniform
from nextloc_min.data.paths import Coordinates, Paths, concatenate_chunks, create_missing_positions
from nextloc_min.data.windows import Windows

_H3_ID_LENGTH = 15
_MIN_FINE_RESOLUTION = 10  # its cells have a radius of about 75 m
# In radians, for an Earth radius of 6,371 km.
_GRID_SPACING = 400 / 6_371_000
_NOISE_RADII = 500 / 6_371_000, 1500 / 6_371_000  # of a ring; any 100 m disk covers at most 0.5%


def decode_id_positions(ids: Sequence[Any] | NDArray[Any]) -> tuple[str, Coordinates | None]:
    """Return the geometry and positions that grid or H3 ids encode, or ("none", None)."""
    if not len(ids) or not isinstance(ids[0], str):
        return "none", None
    if _kernel.parse_grid_cell(ids[0])[0] != _kernel.NO_POSITION:
        cells = np.array([_kernel.parse_grid_cell(str(cell)) for cell in ids], np.int32)
        if (cells != _kernel.NO_POSITION).all():
            return "grid", cells
    if all(len(str(cell)) == _H3_ID_LENGTH and h3.is_valid_cell(cell) for cell in ids):
        centres = np.array([h3.cell_to_latlng(cell) for cell in ids]) * _kernel.UNITS_PER_DEGREE
        return "degrees", np.trunc(centres + np.copysign(0.5, centres)).astype(np.int32)
    return "none", None


def attach_positions(paths: Paths) -> Paths:
    """Set each location's position from its id, or else from its earliest fix.

    A tracker also uses the earliest fix for a location outside the vocabulary.
    """
    dataset = paths.dataset
    geometry, positions = decode_id_positions(dataset.ids)
    if positions is None and dataset.fixes is not None:
        fix_indices = np.flatnonzero(dataset.fixes[:, 0] != _kernel.NO_POSITION)
        if dataset.seconds is not None:
            fix_indices = fix_indices[np.argsort(dataset.seconds[fix_indices], kind="stable")]
        codes, earliest = np.unique(dataset.steps[fix_indices], return_index=True)
        if len(codes):
            geometry, positions = "degrees", create_missing_positions(len(dataset.ids))
            positions[codes] = dataset.fixes[fix_indices[earliest]]
    return replace(paths, dataset=replace(dataset, geometry=geometry, positions=positions))


def has_fine_cells(ids: Sequence[Any]) -> bool:
    """Return whether `ids` are H3 cells of which some locate their visitors to within 100 m."""
    is_h3 = decode_id_positions(ids)[0] == "degrees"
    return is_h3 and max(map(h3.get_resolution, ids)) >= _MIN_FINE_RESOLUTION


def compute_shared_positions(
    train: Paths, location_count: int, min_people: int, secret: bytes
) -> Coordinates:
    """Return positions of the first `location_count` ids that are safe to store in a model file.

    A position from fixes is the noisy mean of several people's quantized means. The noise is on
    their sum, so it hides one person equally well among any number of known others.
    """
    dataset = train.dataset
    positions = decode_id_positions(dataset.ids[:location_count])[1]
    if positions is not None:
        return positions
    positions = create_missing_positions(location_count)
    if dataset.fixes is None:
        return positions
    batch_sums = []  # by person and location
    for batch in Windows(train, 1, min_history=0).iter_batches(1 << 20):
        fixes = dataset.fixes[batch.target_indices]
        is_usable = (batch.targets < location_count) & (fixes[:, 0] != _kernel.NO_POSITION)
        keys = batch.people.astype(np.int64) * location_count + batch.targets
        lat, lon = np.radians(fixes[is_usable].T / _kernel.UNITS_PER_DEGREE)
        batch_sums.append(_sum_by_key(keys[is_usable], _to_summands(lat, lon)))
    keys, sums = _sum_by_key(*concatenate_chunks(batch_sums))
    centers = _to_summands(*_quantize_positions(*_to_means(sums)))
    codes, sums = _sum_by_key(keys % max(location_count, 1), centers)
    is_shared = sums[:, 3] >= max(min_people, 2)
    codes, sums = codes[is_shared], sums[is_shared]

    area, turn = draw_uniform(secret, 2 * len(codes), codes, sums).reshape(2, -1)
    radii = np.sqrt(np.interp(area, (0, 1), np.square(_NOISE_RADII))) / sums[:, 3]
    offsets = radii * np.exp(2j * np.pi * turn)
    lat, lon = _to_means(sums)
    lon = (lon + offsets.imag / np.cos(lat) + np.pi) % (2 * np.pi) - np.pi
    degrees = np.degrees([np.clip(lat + offsets.real, -np.pi / 2, np.pi / 2), lon])
    positions[codes] = np.rint(degrees.T * _kernel.UNITS_PER_DEGREE)
    return positions


def _to_summands(lat: Floats, lon: Floats) -> Floats:
    """A longitude becomes a unit vector, so that means are correct across the antimeridian."""
    return np.column_stack([lat, np.sin(lon), np.cos(lon), np.ones(len(lat))])


def _to_means(sums: Floats) -> tuple[Floats, Floats]:
    return sums[:, 0] / sums[:, 3], np.arctan2(sums[:, 1], sums[:, 2])


def _quantize_positions(lat: Floats, lon: Floats) -> tuple[Floats, Floats]:
    """Round to a fixed grid of about square cells. Unlike noise, this cannot be averaged out."""
    lat = np.rint(lat / _GRID_SPACING) * _GRID_SPACING
    column_counts = np.maximum(2 * np.pi * np.cos(lat) // _GRID_SPACING, 1)
    columns = np.rint(lon / (2 * np.pi) * column_counts) % column_counts
    return lat, 2 * np.pi * columns / column_counts


def _sum_by_key(keys: NDArray[Any], rows: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    unique_keys, inverse = np.unique(keys, return_inverse=True)
    sums = [np.bincount(inverse, column, len(unique_keys)) for column in rows.T]
    return unique_keys, np.column_stack(sums)
