"""The models, windows, trackers and files on which calls.py times the public calls."""

import itertools
from functools import cache

import numpy as np
import pandas as pd

import nextloc_min
from nextloc_min import Tracker, _default, _modelfile
from nextloc_min.data.simulated_city import simulate_city

DEFAULT_LOCATION_COUNT = 1_500
WINDOW_COUNT, MAX_WINDOW_LENGTH = 64, 60
FIRST_LOCATION_ID, START_TIME = 10_000, 1_700_000_000


def create_synthetic_model(location_count):
    """Return the built-in model's weights with a vocabulary whose popularity follows Zipf's law."""
    header, _, arrays = _modelfile.read_model(_default.BUILTIN_MODEL_PATH)
    header |= {"locations": location_count, "visited": location_count}
    for name, (dtype, shape) in _modelfile.get_tensor_specs(header).items():
        if (arrays[name].dtype, arrays[name].shape) != (dtype, shape):
            arrays[name] = np.zeros(shape, dtype)
    arrays["tables.people"] = (2 + 10_000 // np.arange(1, location_count + 1)).astype(np.uint16)
    return _modelfile.ModelData(header, list(range(location_count)), arrays)


def load_real_windows(data_directory, vocabulary):
    """Return the ends of the test split's longest paths, as location indices."""
    import real_data

    indices = {location: index for index, location in enumerate(vocabulary)}
    records = real_data.load_records(data_directory.parent, data_directory.name, ["test"])
    paths = sorted(records.groupby("user").location.agg(list), key=len)[-WINDOW_COUNT:]
    return [
        [indices.setdefault(location, len(indices)) for location in path[-MAX_WINDOW_LENGTH:]]
        for path in paths
    ]


class Fixtures:
    """Benchmark inputs with one `id_type`, "integer" or "text". Each `get_` result is cached."""

    def __init__(self, model_path, data_directory, id_type, output_directory):
        self.model_path, self.data_directory = model_path, data_directory
        self.id_type, self.output_directory = id_type, output_directory
        for name in ("get_model_path", "get_model", "get_windows", "get_tracker", "get_records"):
            setattr(self, name, cache(getattr(self, name)))

    def to_ids(self, indices):
        numbers = FIRST_LOCATION_ID + np.asarray(indices)
        return numbers if self.id_type == "integer" else np.char.add("c", numbers.astype("U7"))

    def build_path(self, name):
        return str(self.output_directory / f"{self.id_type}-{name}")

    def get_model_path(self, location_count=DEFAULT_LOCATION_COUNT):
        if location_count == DEFAULT_LOCATION_COUNT and self.model_path:
            model_data = _modelfile.read_model(self.model_path)
        else:
            model_data = create_synthetic_model(location_count)
        ids = self.to_ids(range(len(model_data.locations))).tolist()
        path = self.build_path(f"{location_count}.npz")
        _modelfile.write_model(path, model_data._replace(locations=ids))
        return path

    def get_model(self, location_count=DEFAULT_LOCATION_COUNT):
        return nextloc_min.load(self.get_model_path(location_count))

    def get_windows(self, location_count=DEFAULT_LOCATION_COUNT):
        if location_count == DEFAULT_LOCATION_COUNT and self.data_directory:
            vocabulary = nextloc_min.load(self.model_path).locations
            indices = load_real_windows(self.data_directory, vocabulary)
        else:  # each window revisits a few locations
            rng = np.random.default_rng(0)
            offsets = rng.integers(location_count // 2, size=(WINDOW_COUNT, 1))
            indices = offsets + rng.geometric(0.12, (WINDOW_COUNT, MAX_WINDOW_LENGTH))
        return [self.to_ids(window).tolist() for window in indices]

    def generate_batch(self, window_count):
        """Return distinct windows, because a batch computes duplicates once."""
        steps, rng = np.concatenate(self.get_windows()), np.random.default_rng(0)
        return steps[rng.integers(len(steps), size=(window_count, MAX_WINDOW_LENGTH))]

    def generate_events(self, user_count):
        """Return (users, locations) with one event per user, in random order."""
        users = self.to_ids(np.random.default_rng().permutation(user_count))
        return users, np.resize(np.concatenate(self.get_windows()), user_count)

    def get_tracker(self, user_count):
        """Return a tracker with four steps per user."""
        tracker = Tracker(self.get_model())
        for step in range(4):
            times = np.full(user_count, START_TIME + 600 * step)
            tracker.update_batch(*self.generate_events(user_count), times)
        return tracker

    def get_records(self, user_count):
        """Return the path of a CSV file with 20 records per user."""
        windows = itertools.cycle(self.get_windows())
        rng, path = np.random.default_rng(0), self.build_path(f"{user_count}.csv")
        rows = [
            (user, location, START_TIME + 600 * step + user)
            for user in range(user_count)
            for step, location in enumerate(rng.choice(next(windows), 20))
        ]
        pd.DataFrame(rows, columns=["user", "location", "time"]).to_csv(path, index=False)
        return path

    def write_city(self, path_count):
        """Return a directory in the paper's layout, whose ids are always integers."""
        directory = self.build_path(f"city-{path_count}")
        simulate_city(directory, location_count=20, path_count=path_count)
        return directory
