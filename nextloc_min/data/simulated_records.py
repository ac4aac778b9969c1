"""Simulated timestamped records of phones, check-ins or vehicles, and their CSV files.

Distances are in km, and times in hours from midnight on a Monday. Each user has random
parameters, so that a model must infer the kind of trace from the trace itself. The order of the
random draws determines the output for a seed.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from nextloc_min._io import FilePath, atomic_write
from nextloc_min._validation import validate_positive_integer

_START_SECONDS = 1_704_067_200  # Monday, 1 January 2024, UTC
_CENTRE = (10.0, -30.0)  # in the Atlantic, so that it cannot be mistaken for a real town
_KM_PER_DEGREE = 111.2
_MAX_DAYS = 3650
_MAX_SCALE = 100  # users x days, relative to a kind's defaults; bounds the memory

type Floats = NDArray[np.float64]
type Trace = tuple[Floats, NDArray[Any]]  # ascending times, and location indices


def _sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())


def _sample_bursts(rng: Generator, starts: Floats, repeat_probability: float, gap: float) -> Floats:
    """Follow each start with a geometric number of further times, about `gap` apart."""
    sizes = rng.geometric(1 - repeat_probability, len(starts))
    elapsed = np.cumsum(gap * rng.lognormal(0, 1, sizes.sum()))
    return np.sort(elapsed + np.repeat(starts - elapsed[np.cumsum(sizes) - sizes], sizes))


class _Town:
    """Locations clustered in districts, with log-normal popularity."""

    def __init__(self, rng: Generator, location_count: int) -> None:
        self._rng = rng
        spread = rng.uniform(2.5, 6)
        districts = rng.normal(0, spread, (12, 2))
        self.points = districts[rng.integers(12, size=location_count)]
        self.points += rng.normal(0, spread / 3, self.points.shape)
        self._popularity = rng.lognormal(0, 1.2, location_count)

    def sample_near(self, origin: Floats, radius: float, count: int) -> NDArray[np.intp]:
        """Sample locations from a gravity model, which favours popular and near ones."""
        squared_distances = ((self.points - origin) ** 2).sum(axis=1)
        cumulative = np.cumsum(self._popularity / (1 + squared_distances / radius**2) ** 1.5)
        return np.asarray(np.searchsorted(cumulative, self._rng.random(count) * cumulative[-1]))


class _RoadNetwork:
    """Square cells over a grid of streets that is rotated against them."""

    GRID_SIZE = 60  # cells per side

    def __init__(self, rng: Generator) -> None:
        self.cell_size = _sample_log_uniform(rng, 0.18, 0.45)
        cells = np.indices((self.GRID_SIZE,) * 2).reshape(2, -1).T
        self.points = (cells - (self.GRID_SIZE - 1) / 2) * self.cell_size
        rng.lognormal(0, 2, len(cells))  # unused, but each seed's output depends on this draw
        angle, half_width = rng.uniform(0, np.pi / 2), self.GRID_SIZE * self.cell_size / 3
        rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        streets = np.sort(rng.uniform(-half_width, half_width, (2, 30)))
        intersections = np.stack(np.meshgrid(*streets, indexing="ij"), axis=2)
        self.intersections = rng.normal(intersections, 0.04) @ rotation  # (30, 30, 2)

    def find_cells(self, points: Floats) -> NDArray[np.intp]:
        size = self.GRID_SIZE
        cells = np.clip(points // self.cell_size + size // 2, 0, size - 1).astype(np.intp)
        return cells[:, 0] * size + cells[:, 1]


class _Trajectory:
    """A position that is piecewise linear in time."""

    def __init__(self, origin: Floats) -> None:
        self.times, self._waypoints = [0.0], [origin]

    def add_trip(self, departure: float, destination: Floats, speed: float) -> float:
        """Depart no earlier than the last arrival. Return the arrival time."""
        departure, origin = max(departure, self.times[-1]), self._waypoints[-1]
        self.times += [departure, departure + float(np.hypot(*(destination - origin))) / speed]
        self._waypoints += [origin, destination]
        return self.times[-1]

    def interpolate_points(self, times: Floats) -> Floats:
        axes = np.array(self._waypoints).T
        return np.column_stack([np.interp(times, self.times, axis) for axis in axes])


def _simulate_routine(rng: Generator, town: _Town, day_count: int, wake_hour: float) -> _Trajectory:
    """Simulate commutes between home and work, errands, and weekly appointments."""
    points = town.points
    home = points[rng.integers(len(points))]
    work = points[town.sample_near(home, _sample_log_uniform(rng, 1, 10), 1)[0]]
    favourites = points[town.sample_near(home, _sample_log_uniform(rng, 0.5, 4), 40)]
    restaurants = points[town.sample_near(work, 0.4, 3)]
    home, work = rng.normal(home, 0.15), rng.normal(work, 0.15)
    station = rng.normal((home + work) / 2, np.hypot(*(work - home)) / 5)
    work_probabilities = np.where(np.arange(7) < 5, 0.93, 0.08) * (rng.random() < 0.8)
    if rng.random() < 0.2:
        work_probabilities = rng.permutation(work_probabilities)
    start_hour, shift_length = wake_hour + rng.uniform(0.5, 2), rng.uniform(5, 10)
    jitter, speed = _sample_log_uniform(rng, 0.1, 1.2), _sample_log_uniform(rng, 12, 45)
    errand_rate, zipf_exponent = rng.uniform(0.1, 0.7), rng.uniform(1.3, 2.2)
    appointments = np.where(rng.random(7) < 0.3, rng.integers(len(favourites), size=7), -1)
    trajectory = _Trajectory(home)
    for day in range(day_count):
        if rng.random() < work_probabilities[day % 7]:
            trajectory.add_trip(24 * day + rng.normal(start_hour, jitter), station, speed)
            time = trajectory.add_trip(0, work, speed)
            if rng.random() < errand_rate:
                lunch_time = time + rng.normal(shift_length / 2, 0.3)
                lunch_time = trajectory.add_trip(lunch_time, rng.choice(restaurants), 5)
                trajectory.add_trip(lunch_time + 0.6, work, 5)
            time = trajectory.add_trip(time + rng.normal(shift_length, 2 * jitter), station, speed)
            errand_count = rng.poisson(errand_rate)
        else:
            time = 24 * day + wake_hour + rng.uniform(1, 7)
            errand_count = rng.poisson(1 + 3 * errand_rate)
        if appointments[day % 7] >= 0 and rng.random() < 0.8:
            time = trajectory.add_trip(time, favourites[appointments[day % 7]], speed) + 1.5
        for rank in rng.zipf(zipf_exponent, errand_count):
            is_new = rank > len(favourites)
            stop = points[town.sample_near(home, 5, 1)[0]] if is_new else favourites[rank - 1]
            time = trajectory.add_trip(time, stop, speed) + rng.lognormal(-0.3, 0.7)
        trajectory.add_trip(time, home, speed)
    return trajectory


def _simulate_phone(rng: Generator, town: _Town, day_count: int) -> Trace:
    wake_hour = rng.normal(6.8, 1) if rng.random() < 0.9 else rng.uniform(10, 20)
    trajectory = _simulate_routine(rng, town, day_count, wake_hour)
    burst_count = rng.poisson(day_count * _sample_log_uniform(rng, 6, 30))
    starts = rng.uniform(0, 24 * day_count, burst_count)
    is_active = (starts - wake_hour) % 24 < 16.5
    is_active |= rng.random(burst_count) < _sample_log_uniform(rng, 0.02, 0.4)
    repeat_probability, gap = rng.uniform(0.1, 0.5), _sample_log_uniform(rng, 0.02, 0.3)
    times = _sample_bursts(rng, starts[is_active], repeat_probability, gap)
    # Add records during trips. A network that logs handovers records every cell.
    logs_handovers = rng.random() < 0.2
    minutes = np.arange(0, 24 * day_count, 1 / 60)
    trip_times = minutes[1:][np.diff(trajectory.interpolate_points(minutes), axis=0).any(axis=1)]
    draws = rng.random(len(trip_times))
    trip_times = trip_times[draws < (1 if logs_handovers else _sample_log_uniform(rng, 0.01, 0.15))]
    times = np.sort(np.append(times, trip_times + rng.random(len(trip_times)) / 60))

    # Squared distances, minus a constant in each row.
    points = town.points
    distances = (points**2).sum(axis=1) - 2 * trajectory.interpolate_points(times) @ points.T
    nearest = np.argpartition(distances, (0, 1, 2))[:, :3]
    # Ping-pong handovers: the second or third nearest cell serves a few records at a time.
    ranks = np.minimum(rng.geometric(rng.uniform(0.65, 0.97), len(times) + 1) - 1, 2)
    cells = nearest[np.arange(len(times)), ranks[np.cumsum(rng.random(len(times)) < 0.6)]]
    is_logged = (np.diff(cells, prepend=-1) != 0) | (not logs_handovers)
    return times[is_logged], cells[is_logged]


def _sample_outings(rng: Generator, preferences: Floats, day_count: int) -> list[tuple[float, int]]:
    """Return the start time and the first venue of each outing, in time order."""
    count, days = len(preferences), np.arange(day_count)
    mean_hours = rng.normal(rng.choice([8, 9, 12.5, 15, 18.5, 21], count), 1.2) + rng.normal(0, 1)
    hour_spreads = np.minimum(_sample_log_uniform(rng, 0.4, 3) * rng.lognormal(0, 0.5, count), 6)
    weekly_profiles = np.array([[1] * 7, [1] * 5 + [0.1] * 2, [0.15] * 5 + [2] * 2])
    weekday_weights = weekly_profiles[rng.choice(3, count)]
    weekday_weights *= rng.lognormal(0, rng.uniform(0.2, 1.2), (count, 7))
    # Preferences drift: each venue has a season, which may be longer than the trace.
    peak_days, season_lengths = rng.uniform(0, day_count, count), rng.lognormal(4.5, 1, count)
    rates = np.exp(-(((days[:, None] - peak_days) / season_lengths) ** 2)) + 0.02  # (days, venues)
    rates *= preferences * weekday_weights.T[days % 7]
    activity_levels = rng.gamma(_sample_log_uniform(rng, 0.5, 5), size=day_count // 10 + 1)
    rates *= activity_levels[days // 10, None]
    counts = rng.poisson(rates * day_count * _sample_log_uniform(rng, 0.12, 2) / rates.sum())
    outing_days, venues = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), count)
    starts = 24 * outing_days + rng.normal(mean_hours[venues], hour_spreads[venues])
    return sorted(zip(starts.tolist(), venues.tolist(), strict=True))


def _simulate_checkins(rng: Generator, town: _Town, day_count: int) -> Trace:
    points = town.points
    sample_size, radius = int(_sample_log_uniform(rng, 4, 50)), _sample_log_uniform(rng, 0.3, 2)
    home = points[rng.integers(len(points))]
    anchors = home, points[town.sample_near(home, 5, 1)[0]]
    samples = [town.sample_near(anchor, radius, sample_size) for anchor in anchors]
    venues = rng.permutation(np.unique(samples))
    count = len(venues)
    preferences = np.arange(1, count + 1) ** -rng.uniform(0.7, 1.7)
    outings = _sample_outings(rng, preferences, day_count)

    # An outing continues to its venue's usual successor, or to a venue nearby.
    distances = np.linalg.norm(points[venues, None] - points[venues], axis=2)
    transition_weights = preferences**0.5 / (1 + distances / radius) * (1 - np.eye(count)) + 1e-9
    successors = np.argmax(transition_weights * rng.lognormal(0, 1, (count, count)), axis=1)
    successor_delays = rng.lognormal(-0.5, 1, count)
    continue_probability, successor_probability = rng.uniform(0.1, 0.6), rng.uniform(0.2, 0.9)
    explore_probability = _sample_log_uniform(rng, 0.05, 0.6)
    times: list[float] = []
    locations: list[Any] = []
    for time, venue in outings:
        for stop_index in range(rng.geometric(1 - continue_probability)):
            if stop_index and rng.random() < successor_probability:
                time += successor_delays[venue] * rng.lognormal(0, 0.3)
                venue = successors[venue]
            elif stop_index:
                time += rng.lognormal(-0.5, 1.2)
                venue = int(np.argmax(transition_weights[venue] / rng.exponential(size=count)))
            location, draw = venues[venue], rng.random() / explore_probability
            if locations and draw < 1:  # explore a new location
                origin = points[locations[-1] if stop_index else location]
                location = town.sample_near(origin, radius / 2, 1)[0]
            elif locations and draw < 1.4:  # return to a frequent or recent location
                location = locations[-int(_sample_log_uniform(rng, 1, len(locations) + 1))]
            is_repeat = locations and location == locations[-1] and time - times[-1] <= 8
            if not is_repeat or rng.random() < 0.1:
                times.append(time)
                locations.append(location)
    order = np.argsort(times)
    return np.array(times)[order], np.array(locations, np.intp)[order]


def _simulate_vehicle(rng: Generator, roads: _RoadNetwork, day_count: int) -> Trace:
    fix_interval = _sample_log_uniform(rng, 5, 60) / 3600
    base_speed = _sample_log_uniform(rng, 18, 50)
    stops = rng.integers(len(roads.intersections), size=(int(_sample_log_uniform(rng, 3, 40)), 2))
    start_hour, mean_trip_count = rng.normal(8, 1.5), rng.uniform(1, 3)
    red_light_probability = rng.uniform(0.05, 0.3)
    node = stops[0].copy()  # indices into roads.intersections
    trajectory, trip_times = _Trajectory(roads.intersections[tuple(node)]), [np.empty(0)]
    for day in range(day_count):
        time = max(24 * day + rng.normal(start_hour, 0.5), trajectory.times[-1] + 0.1)
        stop_indices = rng.zipf(1.4, 1 + rng.poisson(mean_trip_count - 1)) % len(stops)
        for destination in [*stops[stop_indices], stops[0]]:
            departure, axis = time, int(abs(destination - node).argmax())
            while (node != destination).any():
                # Every fifth street is a main road, which is faster and attracts optional turns.
                is_turning = rng.random() < (0.4 if node[axis] % 5 == 0 else 0.05)
                remaining = destination - node
                if not remaining[axis] or (is_turning and remaining[1 - axis]):
                    axis = 1 - axis
                node[axis] += np.sign(remaining[axis])
                speed = base_speed * (1.5 if node[1 - axis] % 5 == 0 else 1) * rng.lognormal(0, 0.2)
                delay = rng.exponential(0.01) * (rng.random() < red_light_probability)
                time = trajectory.add_trip(time + delay, roads.intersections[tuple(node)], speed)
            trip_times.append(np.arange(departure, time + fix_interval, fix_interval))
            time += 0.05 + rng.lognormal(0, 1)
    times = np.concatenate(trip_times)
    return times, roads.find_cells(rng.normal(trajectory.interpolate_points(times), 0.01))


@dataclass(frozen=True)
class SimulatedRecords:
    """Columns of records in time order, and the position of every location."""

    user: NDArray[np.int64]
    time: NDArray[np.int64]  # Unix seconds
    location: NDArray[np.int64]  # indices into positions
    positions: NDArray[np.float64]  # (locations, 2) lat and lon, including unvisited locations


# The area, the trace simulator, and default user and day counts that give about 100,000 records.
SIMULATION_KINDS: dict[str, tuple[Callable[[Generator], Any], Callable[..., Trace], int, int]] = {
    "phones": (partial(_Town, location_count=600), _simulate_phone, 200, 21),
    "checkins": (partial(_Town, location_count=4000), _simulate_checkins, 400, 240),
    "vehicles": (_RoadNetwork, _simulate_vehicle, 100, 5),
}


def simulate_records(
    kind: str, user_count: int | None = None, day_count: int | None = None, seed: int = 0
) -> SimulatedRecords:
    """Simulate one of SIMULATION_KINDS. A user with low activity may have no records."""
    if kind not in SIMULATION_KINDS:
        raise ValueError(f"--kind is {kind!r}; expected one of {', '.join(SIMULATION_KINDS)}")
    create_area, simulate_trace, default_user_count, default_day_count = SIMULATION_KINDS[kind]
    day_count = default_day_count if day_count is None else day_count
    day_count = validate_positive_integer(day_count, "--days", _MAX_DAYS)
    max_users = _MAX_SCALE * default_user_count * default_day_count // day_count
    user_count = default_user_count if user_count is None else user_count
    user_count = validate_positive_integer(user_count, "--users", max_users)
    if seed < 0:
        raise ValueError(f"--seed is {seed}; expected at least 0")

    rng = np.random.default_rng(seed)
    area = create_area(rng)
    traces = [simulate_trace(rng, area, day_count) for _ in range(user_count)]
    hours, locations = (np.concatenate(column) for column in zip(*traces, strict=True))
    users = np.repeat(np.arange(user_count), [len(times) for times, _ in traces])
    seconds = np.floor(3600 * hours).astype(np.int64)
    indices = np.flatnonzero((hours >= 0) & (hours < 24 * day_count))
    # Sort by time, and keep at most one record per user and second.
    indices = indices[np.unique((seconds * user_count + users)[indices], return_index=True)[1]]
    km_per_degree = _KM_PER_DEGREE * np.array([1, np.cos(np.radians(_CENTRE[0]))])
    positions = area.points / km_per_degree + _CENTRE
    return SimulatedRecords(
        users[indices], _START_SECONDS + seconds[indices], locations[indices], positions
    )


def write_records(output_directory: FilePath, records: SimulatedRecords) -> None:
    """Write records.csv and places.csv, replacing only unmodified output of this function."""
    times = np.datetime_as_string(records.time.astype("datetime64[s]"), timezone="UTC")
    rows = zip(records.user.tolist(), times.tolist(), records.location.tolist(), strict=True)
    record_lines = (f"{user},{time},{location}\n" for user, time, location in rows)
    position_lines = (
        f"{location},{lat:.6f},{lon:.6f}\n" for location, (lat, lon) in enumerate(records.positions)
    )
    contents = {
        "records.csv": "user,time,location\n" + "".join(record_lines),
        "places.csv": "location,lat,lon\n" + "".join(position_lines),
    }
    marker = Path(output_directory, ".simulated-records")  # the digests of the files written
    digests = marker.read_text().split() if marker.exists() else []
    for file in (Path(output_directory, name) for name in contents):
        if file.exists() and hashlib.sha256(file.read_bytes()).hexdigest() not in digests:
            raise FileExistsError(f"{file} may contain real data; pass another directory to -o")
    os.makedirs(output_directory, exist_ok=True)
    digests += [hashlib.sha256(text.encode()).hexdigest() for text in contents.values()]
    for name, text in {marker.name: "\n".join(digests) + "\n", **contents}.items():
        with atomic_write(Path(output_directory, name)) as stream:
            stream.write(text.encode())
