"""Synthetic records with times and coordinates, and small models trained on them."""

import numpy as np
import pandas as pd

from nextloc_min.training import train

START_SECONDS = 1_700_006_400  # a midnight, in Unix time
HOUR = 3600


def get_position(cell):
    """Return the (lat, lon) of a cell in a grid of eight columns, with a spacing of about 1 km."""
    return 50 + 0.01 * (cell // 8), 8 + 0.015 * (cell % 8)


def create_records(paths, gap=HOUR):
    """Return a frame of user, time, location, lat and lon. `paths` maps each user to cells."""
    rng = np.random.default_rng(0)
    rows = [
        (user, START_SECONDS + step * gap + int(rng.integers(gap // 2)), cell, *get_position(cell))
        for user, cells in paths.items()
        for step, cell in enumerate(cells)
    ]
    return pd.DataFrame(rows, columns=["user", "time", "location", "lat", "lon"])


def generate_walks(users=12, steps=60, cells=24, seed=0):
    """Return a random walk for each user. Each step moves to one of the four adjacent cells."""
    rng = np.random.default_rng(seed)
    paths = {}
    for user in range(users):
        path = [int(rng.integers(cells))]
        while len(path) < steps:
            cell = path[-1] + int(rng.choice([-8, -1, 1, 8]))
            if 0 <= cell < cells and (cell // 8 == path[-1] // 8 or cell % 8 == path[-1] % 8):
                path.append(cell)
        paths[f"u{user}"] = path
    return paths


def train_model(data, output_directory, **options):
    defaults = {"iterations": 10, "batch_size": 64, "precision": "float32", "device": "cpu"}
    return train(data, output_directory / "model.npz", progress=False, **(defaults | options))
