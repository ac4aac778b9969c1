"""Synthetic data and small models for the evaluation tests."""

import numpy as np
import pandas as pd

from helpers import reference
from helpers.directories import FIXTURES
from nextloc_min import Model

MODEL = Model(reference.create_model_data())
FIX_MODEL_PATH = FIXTURES / "timed" / "fixes-2.npz"
FAST_TRAIN_OPTIONS = {"iterations": 5, "batch_size": 64, "progress": False, "device": "cpu"}


def generate_paths(seed, location_count=24):
    """Return 30 paths of 1 to 30 visits."""
    rng = np.random.default_rng(seed)
    return [
        rng.integers(location_count, size=count).repeat(rng.geometric(0.6, count)).tolist()
        for count in range(1, 31)
    ]


def list_examples(paths, min_history):
    """Return MODEL's window and the target, for each step with enough history."""
    return [
        (path[max(index - MODEL.window, 0) : index], path[index])
        for path in paths
        for index in range(min_history, len(path))
    ]


def generate_records(user_count=12, step_count=40, seed=0):
    """Return user, time, location, and a random target mask named "scored"."""
    rng = np.random.default_rng(seed)
    gaps = np.ceil(rng.lognormal(8, 1.5, (user_count, step_count)))
    return pd.DataFrame(
        {
            "user": np.repeat([f"u{user:02}" for user in range(user_count)], step_count),
            "time": 1_700_000_000 + np.cumsum(gaps, axis=1).ravel().astype(int),
            "location": rng.geometric(0.15, gaps.size),
            "scored": rng.integers(2, size=gaps.size),
        }
    )


def generate_straight_trips():
    """Return fixes at a constant velocity of about one H3 cell per fix."""
    rng = np.random.default_rng(0)
    rows = [
        (user, 1_700_000_000 + 15 * step, 41.1 + step * north, -8.6 + step * east)
        for user, (north, east) in enumerate(rng.normal(0, 0.003, (12, 2)))
        for step in range(20)
    ]
    return pd.DataFrame(rows, columns=["user", "time", "lat", "lon"])
