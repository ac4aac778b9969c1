"""Hourly paths in a simulated city, written in the Changchun layout. Distances are in km."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nextloc_min._io import FilePath, atomic_write
from nextloc_min._validation import validate_positive_integer
from nextloc_min.data.paths import MAX_STEPS, Mask, Paths

PAPER_LOCATION_COUNT = 2134
PAPER_PATH_COUNT = 197_415

_DAY_NUMBERS = range(3, 10)  # in the file names; the last two are the weekend
_HOUR_COUNT = 24  # starting at 2:00
_FIRST_ID = 10_000
_NEIGHBOUR_COUNT = 6
_DESTINATION_COUNT = 12  # workplaces, and shops, for each location
_MIN_LOCATIONS, _MAX_LOCATIONS = 10, 100_000
_MAX_PATHS = MAX_STEPS // _HOUR_COUNT // 10

type Integers = NDArray[np.intp]


def _normalize_weights(weights: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray(weights / weights.sum())


class _City:
    """Locations on a plane. Locations, workplaces and shops are densest in the centre."""

    def __init__(self, location_count: int, rng: np.random.Generator) -> None:
        self._rng = rng
        districts = rng.normal(0, 6, (12, 2))
        points = districts[rng.integers(12, size=location_count)]
        points += rng.normal(0, 2.5, points.shape)
        self.home_probabilities = _normalize_weights(rng.lognormal(0, 0.7, location_count))
        centrality = np.exp(-np.hypot(*points.T) / 8)
        work_weights, shop_weights = centrality * rng.lognormal(0, 1.2, (2, location_count))

        def sample_destinations(weights: NDArray[np.float64]) -> Integers:
            return rng.choice(location_count, _DESTINATION_COUNT, p=_normalize_weights(weights))

        self._neighbours = np.empty((location_count, _NEIGHBOUR_COUNT), np.intp)
        self._workplaces, self._shops = np.empty((2, location_count, _DESTINATION_COUNT), np.intp)
        for origin in range(location_count):
            distances = np.hypot(*(points - points[origin]).T)
            self._neighbours[origin] = np.argsort(distances)[1 : _NEIGHBOUR_COUNT + 1]
            # A gravity model: destinations with a high weight and a short distance are likeliest.
            self._workplaces[origin] = sample_destinations(work_weights * np.exp(-distances / 4))
            self._shops[origin] = sample_destinations(shop_weights * np.exp(-distances))
        self._shift_starts = rng.integers(5, 8, location_count)
        self._shift_lengths = rng.integers(7, 11, location_count)

    def _sample_from(self, candidates: Integers, origins: Integers) -> Integers:
        """Sample a column of each origin's row of `candidates`, from a geometric distribution."""
        columns = (self._rng.geometric(0.35, len(origins)) - 1) % candidates.shape[1]
        return np.asarray(candidates[origins, columns])

    def simulate_days(self, homes: Integers, is_weekend: Mask) -> Integers:
        """Return (people, 24) hourly locations."""
        rng, count = self._rng, len(homes)
        hours = np.arange(_HOUR_COUNT)
        days = np.repeat(homes[:, None], _HOUR_COUNT, axis=1)

        def add_visits(
            locations: Integers, starts: Integers, durations: Integers | int, probability: ArrayLike
        ) -> None:
            is_visitor = rng.random(count) < np.asarray(probability)
            in_visit = (hours >= starts[:, None]) & (hours < (starts + durations)[:, None])
            np.copyto(days, locations[:, None], where=is_visitor[:, None] & in_visit)

        workplaces = self._sample_from(self._workplaces, homes)
        is_working = rng.random(count) < np.where(is_weekend, 0.25, 0.8)
        starts = self._shift_starts[workplaces] + (rng.random(count) < 0.25)
        ends = starts + self._shift_lengths[workplaces] + rng.integers(0, 2, count)
        shops = self._sample_from(self._shops, homes)
        add_visits(shops, rng.integers(6, 16, count), rng.integers(1, 5, count), 0.85 * ~is_working)
        add_visits(workplaces, starts, ends - starts, is_working)
        commute_stops = self._sample_from(self._neighbours, workplaces)
        add_visits(commute_stops, starts - 1, 1, 0.2 * is_working)
        lunch_stops = self._sample_from(self._neighbours, workplaces)
        add_visits(lunch_stops, rng.integers(10, 12, count), 1, 0.25 * is_working)
        after_work_shops = self._sample_from(self._shops, workplaces)
        add_visits(after_work_shops, ends, rng.integers(1, 3, count), 0.25 * is_working)
        add_visits(shops, rng.integers(17, 20, count), rng.integers(1, 3, count), 0.2)
        # A neighbouring cell sometimes serves a stationary phone.
        is_reassigned = rng.random(days.shape) < 0.015
        days[is_reassigned] = self._sample_from(self._neighbours, days[is_reassigned])
        return days


def is_simulated(paths: Paths) -> bool:
    """Detect the simulated city by its consecutive location ids. Changchun's ids have gaps."""
    ids = paths.dataset.ids
    return list(ids) == list(range(_FIRST_ID, _FIRST_ID + len(ids)))


def simulate_city(
    output_directory: FilePath,
    location_count: int = PAPER_LOCATION_COUNT,
    path_count: int = PAPER_PATH_COUNT,
    seed: int = 0,
) -> list[Path]:
    """Write seven day files with exactly this many locations and distinct 24-hour paths."""
    location_count = validate_positive_integer(location_count, "--locations", _MAX_LOCATIONS)
    path_count = validate_positive_integer(path_count, "--paths", _MAX_PATHS)
    for option, value, minimum in (
        ("--locations", location_count, _MIN_LOCATIONS),
        ("--paths", path_count, location_count),
        ("--seed", seed, 0),
    ):
        if value < minimum:
            raise ValueError(f"{option} is {value}; expected at least {minimum}")
    files = [Path(output_directory, f"Day-{day}-mobility.txt") for day in _DAY_NUMBERS]
    marker = Path(output_directory, ".simulated")
    if not marker.exists() and any(file.exists() for file in files):
        raise FileExistsError(
            f"{output_directory} contains day files that may be real data; "
            "pass another directory to -o"
        )

    rng = np.random.default_rng(seed)
    city = _City(location_count, rng)
    distinct_paths: dict[bytes, list[int]] = {}  # the weekday and the person count of each
    homes = np.arange(location_count)  # so that every location occurs
    while len(distinct_paths) < path_count:
        weekdays = rng.integers(len(files), size=len(homes))
        days = city.simulate_days(homes, weekdays >= 5).astype(np.int32)
        days[:, 0] = homes
        for day, weekday in zip(days, weekdays.tolist(), strict=True):
            if len(distinct_paths) < path_count:
                distinct_paths.setdefault(day.tobytes(), [weekday, 0])[1] += 1
        homes = rng.choice(location_count, 20_000, p=city.home_probabilities)

    codes = np.frombuffer(b"".join(distinct_paths), np.int32).reshape(path_count, _HOUR_COUNT)
    weekdays, person_counts = np.array(list(distinct_paths.values())).T
    rows = np.column_stack([person_counts, _FIRST_ID + codes])
    os.makedirs(output_directory, exist_ok=True)
    with atomic_write(marker) as stream:
        stream.write(b"The day files here were made by nextloc-min simulate.\n")
    header = ",".join(["n", *(f"h{hour + 1:02}" for hour in range(_HOUR_COUNT))])
    for weekday, file in enumerate(files):
        with atomic_write(file) as stream:
            np.savetxt(stream, rows[weekdays == weekday], "%d", ",", header=header, comments="")
    return files
