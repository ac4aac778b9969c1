"""A model file reveals neither one person's route nor their coordinates."""

from itertools import pairwise

import h3
import numpy as np
import pytest
from helpers.traces import (
    HOUR,
    START_SECONDS,
    create_records,
    generate_walks,
    get_position,
    train_model,
)

LOOP = [3, 29, 12, 38, 7, 17, 34, 22]  # consecutive cells are never adjacent
COLUMNS = {
    "ids only": ["user", "location"],
    "times": ["user", "location", "time"],
    "times and coordinates": ["user", "location", "time", "lat", "lon"],
}


def count_recovered_transitions(model):
    """Return the highest number of the loop's transitions that any query strategy recovers."""
    counts = []
    for has_times in False, True:

        def predict_unvisited(window, has_times=has_times):
            times = [START_SECONDS + HOUR * i for i in range(len(window))] if has_times else None
            ranked = model.predict(window, 9, times=times, at=times and times[-1] + HOUR)
            return next(location for location, _ in ranked if location not in window)

        route = LOOP[:1]
        while len(route) < len(LOOP):
            route.append(predict_unvisited(route))
        counts.append(len(set(pairwise(route)) & set(pairwise(LOOP))))
        counts.append(
            sum(predict_unvisited([source]) == target for source, target in pairwise(LOOP))
        )
        counts.append(sum(predict_unvisited(LOOP[:i]) == LOOP[i] for i in range(1, len(LOOP))))
    return max(counts)


def create_records_with_loop(columns):
    paths = generate_walks(users=6, steps=300, cells=40) | {"looper": LOOP * 40}
    return create_records(paths)[COLUMNS[columns]]


@pytest.mark.parametrize("columns", COLUMNS)
def test_single_person_route_is_not_recoverable(columns, tmp_path):
    model = train_model(create_records_with_loop(columns), tmp_path, iterations=100).model
    assert set(LOOP) <= set(model.locations)
    assert count_recovered_transitions(model) <= 1


@pytest.mark.parametrize("columns", ["ids only", "times and coordinates"])
def test_route_is_recoverable_with_min_people_1(columns, tmp_path):
    model = train_model(
        create_records_with_loop(columns), tmp_path, iterations=100, min_people=1
    ).model
    assert count_recovered_transitions(model) >= 6


@pytest.mark.parametrize("min_people", [None, 1])
def test_stored_position_is_never_a_single_person_fix(min_people, tmp_path):
    data = create_records(generate_walks(users=4, steps=150))
    # Each person has a distinct offset within each cell.
    data["lat"] += data.user.map({"u0": 0.001, "u1": 0.002, "u2": 0.0045, "u3": -0.0032})
    data.loc[data.index[[5, 9, 13]], "location"] = 100  # visited only by u0
    data.loc[(data.location == 9) & (data.user != "u1"), ["lat", "lon"]] = np.nan
    model = train_model(data, tmp_path, iterations=1, min_people=min_people).model
    assert (100 in model.locations) == (min_people == 1)
    assert 9 in model.locations
    assert model.position(100) is model.position(9) is None
    assert model.position(10) == pytest.approx(get_position(10), abs=0.015)
    stored = np.array(list(filter(None, map(model.position, model.locations))))
    assert np.nanmin(abs(stored[:, None] - data[["lat", "lon"]].to_numpy()).max(axis=2)) > 1e-5


def test_model_of_fixes_stores_only_cell_centers(tmp_path):
    model = train_model(
        create_records(generate_walks()).drop(columns="location"), tmp_path, iterations=1
    ).model
    centers = [h3.cell_to_latlng(cell) for cell in model.locations]
    with np.load(tmp_path / "model.npz") as file:
        assert file["positions"] / 1e7 == pytest.approx(np.array(centers), abs=1e-7)
