"""Baselines that use positions: nearest neighbours, and straight-line extrapolation."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import h3
import numpy as np
from numpy.typing import NDArray
lazy from scipy.spatial import KDTree

from nextloc_min import _kernel
from nextloc_min.data.paths import Codes, Coordinates, Dataset, create_missing_positions
from nextloc_min.data.positions import decode_id_positions
from nextloc_min.data.windows import Batch
from nextloc_min.evaluation.baselines import BaselineResult
from nextloc_min.evaluation.metrics import MAX_PAGED_CELLS
from nextloc_min.model import Model

_UNVISITED_CODE = -1  # a cell that is paged but occurs in no record
_RING_COUNT = 2  # enough rings around a cell to contain MAX_PAGED_CELLS
_H3_DISK_SIZE = 19  # one cell and those rings
_RING_OFFSETS = range(-_RING_COUNT, _RING_COUNT + 1)
_GRID_OFFSETS = sorted(  # (dx, dy), nearest first
    ((dx, dy) for dx in _RING_OFFSETS for dy in _RING_OFFSETS),
    key=lambda offset: offset[0] ** 2 + offset[1] ** 2,
)

type NeighbourLookup = Callable[[int], list[int]]  # a code to itself and the nearest codes


class SpatialBaselines:
    """The baselines "neighbours" and "straight line".

    The candidates are all cells of a grid or of H3, or else the model's locations. Using the
    evaluated data's locations would leak the targets.
    """

    def __init__(self, model: Model, dataset: Dataset) -> None:
        self._ids, self._resolution = dataset.ids, dataset.rule.resolution
        self._find_neighbours: NeighbourLookup | None = None
        # By code, filled on demand. A length of 0 marks a list that is not yet computed.
        self._lists = np.full((len(self._ids), MAX_PAGED_CELLS), _UNVISITED_CODE, np.int32)
        self._list_lengths = np.zeros(len(self._ids), np.int32)
        geometry, positions = decode_id_positions(self._ids)
        if geometry == "degrees":
            self._find_neighbours = lambda code: self._encode_cells(_get_h3_disk(self._ids[code]))
        elif positions is not None:
            self._find_neighbours = _build_grid_lookup(positions)
        elif model.info()["geometry"] == "degrees":
            self._find_neighbours = _build_vocabulary_lookup(model, dataset)

    def score_batch(self, batch: Batch) -> dict[str, BaselineResult]:
        """Return the results of the baselines that apply to this data, by label."""
        results = {}
        if self._find_neighbours:
            results["neighbours"] = self._score_neighbours(batch, self._find_neighbours)
        if batch.fixes is not None:
            points = self._extrapolate_fixes(batch.fixes, batch.windows)
            results["straight line"] = self._score_nearest_cells(points, batch.targets)
        return results

    def _score_neighbours(self, batch: Batch, find_neighbours: NeighbourLookup) -> BaselineResult:
        codes, lengths = batch.windows[:, -1], self._list_lengths
        for code in np.unique(codes[lengths[codes] == 0]).tolist():
            neighbours = find_neighbours(code)[:MAX_PAGED_CELLS]
            self._lists[code, : len(neighbours)], lengths[code] = neighbours, len(neighbours)
        return BaselineResult(_find_ranks(self._lists[codes], batch.targets), lengths[codes])

    @cached_property
    def _code_by_cell(self) -> dict[str, int]:
        return {str(cell): code for code, cell in enumerate(self._ids.tolist())}

    def _encode_cells(self, cells: list[str]) -> list[int]:
        return [self._code_by_cell.get(cell, _UNVISITED_CODE) for cell in cells]

    def _extrapolate_fixes(self, fixes: NDArray[Any], windows: Codes) -> NDArray[Any]:
        """Repeat the last displacement, in degrees. Without a fix, use the last cell's centre."""
        latest, previous = fixes[:, 0], fixes[:, 1]
        has_fix = latest[:, 0] != _kernel.NO_POSITION
        has_previous = ((windows >= 0).sum(axis=1) > 1) & (previous[:, 0] != _kernel.NO_POSITION)
        origins = np.where(has_previous[:, None], previous, latest)
        points = (2.0 * latest - origins) / _kernel.UNITS_PER_DEGREE
        last_cells = self._ids[windows[~has_fix, -1]]
        points[~has_fix] = np.reshape([h3.cell_to_latlng(cell) for cell in last_cells], (-1, 2))
        return np.asarray(points)

    def _score_nearest_cells(self, points: NDArray[Any], targets: Codes) -> BaselineResult:
        """List each point's cell, then the surrounding cells by distance from the point."""
        cells = [h3.latlng_to_cell(*point, self._resolution) for point in points.tolist()]
        unique_cells, inverse = np.unique(cells, return_inverse=True)
        # A disk near an H3 pentagon is smaller, so pad it by repeating its last cells.
        disks = [
            (disk + disk[-3:])[:_H3_DISK_SIZE] for disk in map(_get_h3_disk, unique_cells.tolist())
        ]
        codes = np.array([self._encode_cells(disk) for disk in disks])
        centres = _to_unit_vectors(np.array([list(map(h3.cell_to_latlng, disk)) for disk in disks]))
        distances = ((centres[inverse] - _to_unit_vectors(points)[:, None]) ** 2).sum(axis=2)
        distances[:, 0] = 0  # the point's own cell comes first
        order = np.argsort(distances, kind="stable")[:, :MAX_PAGED_CELLS]
        ranks = _find_ranks(np.take_along_axis(codes[inverse], order, 1), targets)
        return BaselineResult(ranks, np.full(len(targets), MAX_PAGED_CELLS))


def _find_ranks(lists: NDArray[Any], targets: Codes) -> NDArray[Any]:
    is_target = lists == targets[:, None]
    return np.asarray(is_target.any(axis=1) * (1 + is_target.argmax(axis=1)))


def _get_h3_disk(centre: str) -> list[str]:
    return [cell for ring in range(_RING_COUNT + 1) for cell in sorted(h3.grid_ring(centre, ring))]


def _to_unit_vectors(degrees: NDArray[Any]) -> NDArray[Any]:
    """Map (..., 2) to (..., 3), where Euclidean distance has the order of great-circle distance."""
    lat, lon = np.moveaxis(np.radians(degrees), -1, 0)
    return np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], axis=-1)


def _build_grid_lookup(positions: Coordinates) -> NeighbourLookup:
    cells = list(map(tuple, positions.tolist()))
    code_by_cell = {cell: code for code, cell in enumerate(cells)}

    def find_neighbours(code: int) -> list[int]:
        x, y = cells[code]
        return [code_by_cell.get((x + dx, y + dy), _UNVISITED_CODE) for dx, dy in _GRID_OFFSETS]

    return find_neighbours


def _build_vocabulary_lookup(model: Model, dataset: Dataset) -> NeighbourLookup | None:
    """Look up neighbours among the model's locations; None if none of them has a position."""
    positions = create_missing_positions(len(dataset.ids))
    if dataset.positions is not None:
        positions[:] = dataset.positions
    candidates = []
    for code, location in enumerate(model.locations):
        if position := model._runtime.get_position(location):
            positions[code] = position
            candidates.append(code)
    if not candidates:
        return None
    points = _to_unit_vectors(positions / _kernel.UNITS_PER_DEGREE)
    ranks = list(range(1, min(MAX_PAGED_CELLS, len(candidates)) + 1))
    nearest = np.array(candidates, np.int32)[KDTree(points[candidates]).query(points, ranks)[1]]
    has_position = positions[:, 0] != _kernel.NO_POSITION

    def find_neighbours(code: int) -> list[int]:
        neighbours = nearest[code].tolist() if has_position[code] else []
        return [code, *(neighbour for neighbour in neighbours if neighbour != code)]

    return find_neighbours
