"""Derives the vocabulary, positions and transition tables of a run, and binds them to a plan."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nextloc_min import _kernel, _modelfile
from nextloc_min._ids import Location
from nextloc_min._train_options import TrainOptions
from nextloc_min.data.catalog import LocationCatalog
from nextloc_min.data.noise import load_secret, perturb_visitor_counts
from nextloc_min.data.paths import Coordinates, Paths, concatenate_ranges, create_missing_positions
from nextloc_min.data.positions import compute_shared_positions, has_fine_cells
from nextloc_min.data.split import Split, sample_paths
from nextloc_min.data.windows import Windows
from nextloc_min.errors import DataError
from nextloc_min.training import devices
from nextloc_min.training.config import Arrays, CompactConfig, TrainingPlan, create_plan
from nextloc_min.training.dataset import BatchCollator, CompactCollator, PaperCollator
from nextloc_min.training.networks import Network, create_network
from nextloc_min.training.transitions import TableBudget, count_fold_tables

# By default, the transition tables fill the file up to the target size. A file exceeds it only
# through catalog locations, or if the visited locations alone nearly reach it.
_TARGET_FILE_BYTES = 400_000
_HEADER_BYTES = 8000
_MIN_TABLE_BYTES = 100_000
# The default threshold on the noisy visitor count of an H3 cell that is too small to hide a fix.
# A cell with two visitors reaches it with a probability of 1%.
_MIN_FINE_CELL_VISITORS = 34


@dataclass(frozen=True)
class TrainingData:
    """A split whose codes index the vocabulary. Networks of different sizes can share it."""

    split: Split
    locations: list[Location]  # the visited locations, then those only in the catalog
    visited_count: int
    min_people: int
    trainable_paths: Paths  # the spans of split.train that the network can learn from
    secret: bytes = field(repr=False)  # keys the noise

    @property
    def folds_by_time(self) -> bool:
        """Unless one person's transitions may be stored, a fold has all of a person's steps."""
        return self.split.method == "time" and self.min_people == 1

    @cached_property
    def catalog_codes(self) -> NDArray[np.intp]:
        codes = {str(location): code for code, location in enumerate(self.locations)}
        ids = [] if self.split.catalog is None else self.split.catalog.ids.tolist()
        return np.array([codes[str(location)] for location in ids], np.intp)


def prepare_data(split: Split, options: TrainOptions) -> TrainingData:
    """Subsample the training paths, and encode the split with their vocabulary."""
    is_compact = options.preset == "compact"
    paths = sample_paths(split.train, options.share, split.method, options.seed)
    split = replace(split, train=paths if is_compact else paths.drop_duplicates())
    min_people = options.min_people or (2 if is_compact else 1)
    needs_secret = (is_compact or min_people > 1) and devices.get_rank() == 0
    secret = devices.broadcast(load_secret() if needs_secret else b"")
    visited = _build_vocabulary(split.train, min_people, options, secret)
    locations = visited if split.catalog is None else _append_catalog(visited, split.catalog)
    split = split.recode(locations)
    paths = split.train if is_compact else _split_at_unknown_locations(split.train, len(locations))
    if not len(Windows(paths, 1)):
        raise DataError("the training data has no path of 2 or more steps; provide longer paths")
    return TrainingData(split, locations, len(visited), min_people, paths, secret)


def _build_vocabulary(
    paths: Paths, min_people: int, options: TrainOptions, secret: bytes
) -> list[Location]:
    """Select the locations with the most distinct visitors, and return them in order of id."""
    ids = paths.dataset.ids
    visitor_counts = np.zeros(len(ids), np.int64)
    last_visitor = np.full(len(ids), -1)  # sufficient, because people are in ascending order
    for batch in Windows(paths, 1, min_history=0).iter_batches(1 << 20):
        people, codes = np.divmod(np.unique(batch.people * np.int64(2**31) + batch.targets), 2**31)
        visitor_counts += np.bincount(codes[people > last_visitor[codes]], minlength=len(ids))
        np.maximum.at(last_visitor, codes, people)
    eligible = np.flatnonzero(visitor_counts >= min_people)
    counts: NDArray[Any] = visitor_counts[eligible]
    if min_people > 1:
        eligible_ids = ids[eligible].tolist()
        counts = perturb_visitor_counts(secret, counts, eligible_ids)
        if options.min_people is None and has_fine_cells(eligible_ids):
            is_popular = counts >= _MIN_FINE_CELL_VISITORS
            eligible, counts = eligible[is_popular], counts[is_popular]
    selected = eligible[np.argsort(-counts, kind="stable")[: options.max_locations]]
    if len(selected) > _kernel.MAX_LOCATIONS:
        raise DataError(
            f"the data has {len(selected):,} locations, and the maximum is "
            f"{_kernel.MAX_LOCATIONS:,}; use --max-locations or coarser cells"
        )
    return list(ids[np.sort(selected)].tolist())


def _append_catalog(visited: list[Location], catalog: LocationCatalog) -> list[Location]:
    """The resulting ids are either all integers or all strings."""
    visited_ids = set(map(str, visited))
    unvisited = [location for location in catalog.ids.tolist() if str(location) not in visited_ids]
    locations = [*visited, *unvisited]
    if len(locations) > _kernel.MAX_LOCATIONS:
        raise DataError(
            f"with --places there are {len(locations):,} locations, and the maximum is "
            f"{_kernel.MAX_LOCATIONS:,}; list only the locations in the service area"
        )
    has_mixed_types = len(set(map(type, locations))) > 1
    return [str(location) for location in locations] if has_mixed_types else locations


def _split_at_unknown_locations(paths: Paths, location_count: int) -> Paths:
    steps = paths.dataset.steps
    unknown_steps = np.flatnonzero(steps >= location_count)
    first_unknown = np.searchsorted(unknown_steps, paths.begin)
    segment_counts = np.searchsorted(unknown_steps, paths.end) - first_unknown + 1
    paths = paths.select(np.repeat(np.arange(len(paths)), segment_counts))
    boundaries = np.concatenate([[-1], unknown_steps, [len(steps)]])
    boundary_indices = concatenate_ranges(first_unknown, segment_counts)
    begin = np.maximum(paths.begin, boundaries[boundary_indices] + 1)
    end = np.minimum(paths.end, boundaries[boundary_indices + 1])
    return replace(paths, begin=begin, first_target=np.maximum(paths.first_target, begin), end=end)


def _compute_table_budget(data: TrainingData, plan: TrainingPlan) -> TableBudget:
    rule, precision = data.split.train.dataset.rule, plan.options.precision or "int8"
    header = plan.config.create_header({}, rule, precision)
    header["locations"] = header["visited"] = data.visited_count
    if "times" in plan.config.feature_groups:
        header["heads"].append("stay")
    specs = _modelfile.get_tensor_specs(header)
    item_bytes = {name: np.dtype(dtype).itemsize for name, (dtype, _) in specs.items()}
    tensor_bytes = sum(item_bytes[name] * math.prod(shape) for name, (_, shape) in specs.items())
    id_bytes = sum(
        8 if isinstance(location, int) else len(location.encode()) + 1
        for location in data.locations[: data.visited_count]
    )
    free_bytes = _TARGET_FILE_BYTES - _HEADER_BYTES - tensor_bytes - id_bytes
    return TableBudget(
        max_entries=plan.options.max_entries,
        max_bytes=max(free_bytes, _MIN_TABLE_BYTES),
        bytes_per_entry=item_bytes["tables.places"] + item_bytes["tables.counts"],
        bytes_per_row=item_bytes["tables.keys"] + item_bytes["tables.sizes"],
    )


@dataclass(frozen=True)
class TrainingJob:
    """The derived values are computed on first use, so that a study can plan many jobs."""

    data: TrainingData
    plan: TrainingPlan
    device: torch.device
    min_evaluation_history: int  # steps before each validation or test target

    def create_windows(self, paths: Paths, min_history: int) -> Windows:
        config = self.plan.config
        return Windows(paths, config.window, min_history, isinstance(config, CompactConfig))

    @cached_property
    def train_windows(self) -> Windows:
        return self.create_windows(self.data.trainable_paths, self.plan.config.min_history)

    @cached_property
    def valid_windows(self) -> Windows:
        return self.create_windows(self.data.split.valid, self.min_evaluation_history)

    @cached_property
    def positions(self) -> Coordinates:
        """The position of each vocabulary location, as the model file stores it."""
        data = self.data
        positions = create_missing_positions(len(data.locations))
        if self.plan.config.geometry != "none":
            positions[: data.visited_count] = compute_shared_positions(
                data.split.train, data.visited_count, data.min_people, data.secret
            )
        if data.split.catalog is not None:
            positions[data.catalog_codes] = data.split.catalog.positions
        return positions

    @cached_property
    def fold_tables(self) -> list[Arrays]:
        data, config = self.data, self.plan.config
        if "transitions" not in config.feature_groups:
            return []
        windows = Windows(data.split.train, config.window)
        ids, budget = data.locations[: data.visited_count], _compute_table_budget(data, self.plan)
        return count_fold_tables(
            windows, ids, data.folds_by_time, data.min_people, data.secret, budget
        )

    @property
    def tables(self) -> Arrays:
        """The transition tables that the model file stores."""
        return self.fold_tables[-1] if self.fold_tables else {}

    @cached_property
    def collator(self) -> BatchCollator:
        data, config = self.data, self.plan.config
        if not isinstance(config, CompactConfig):
            return PaperCollator(config, self.device)
        return CompactCollator(
            config,
            self.device,
            self.plan.masking,
            self.fold_tables,
            self.positions,
            data.catalog_codes,
            data.split.train.dataset.rule,
            data.folds_by_time,
        )

    def create_network(self) -> Network:
        return create_network(self.plan.config).to(self.device)


def create_job(
    data: Split | TrainingData, options: TrainOptions, min_evaluation_history: int | None = None
) -> TrainingJob:
    """Plan a run, and raise DataError if it lacks windows or memory."""
    if isinstance(data, Split):
        data = prepare_data(data, options)
    has_catalog = data.split.catalog is not None
    plan = create_plan(options, data.trainable_paths, len(data.locations), has_catalog)
    device = devices.select_device(options.device)
    job = TrainingJob(data, plan, device, min_evaluation_history or plan.config.min_history)
    for name, windows in (("training", job.train_windows), ("validation", job.valid_windows)):
        if not len(windows):
            raise DataError(
                f"the {name} data has no path of over {windows.min_history} steps; "
                "provide more data or longer paths, or reduce --window"
            )
    if plan.config.hidden_size > _kernel.MAX_UNITS:
        raise DataError(
            f"--hidden resolves to {plan.config.hidden_size:,} units, and the maximum is "
            f"{_kernel.MAX_UNITS:,}; {devices.REDUCE_SIZE_HINT}"
        )
    devices.check_memory(plan, device)
    return job
