"""The history, Markov and spatial baselines."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from helpers.evaluation_data import (
    FAST_TRAIN_OPTIONS,
    FIX_MODEL_PATH,
    MODEL,
    generate_paths,
    generate_records,
    generate_straight_trips,
    list_examples,
)

from nextloc_min._default import BUILTIN_MODEL_PATH
from nextloc_min.data.reader import read
from nextloc_min.evaluation import evaluate
from nextloc_min.evaluation.baselines import Baselines
from nextloc_min.training import train


def count_hits(report, labels):
    return {label: round(report.get_accuracies()[label] * report.targets) for label in labels}


def test_markov_baselines_match_reference_counts():
    train_paths, test_paths = generate_paths(1, 8), generate_paths(2, 9)
    transitions, seen_suffixes = Counter(), set()
    for window, target in list_examples(train_paths, min_history=1):
        transitions.update({(tuple(window[-1:]), target), (tuple(window[-2:]), target)})
        seen_suffixes.add(tuple(window[-5:]))
    expected_hits, seen_count = Counter(), 0
    for window, target in list_examples(test_paths, min_history=2):
        first_order = {
            location: (transitions[tuple(window[-1:]), location], location == window[-1], -location)
            for location in range(9)
        }
        second_order = {
            location: (transitions[tuple(window[-2:]), location], first_order[location])
            for location in range(9)
        }
        expected_hits["stay put"] += target == window[-1]
        expected_hits["most frequent"] += target == max(reversed(window), key=window.count)
        expected_hits["Markov 1"] += target == max(first_order, key=first_order.get)
        expected_hits["Markov 2"] += target == max(second_order, key=second_order.get)
        seen_count += tuple(window[-5:]) in seen_suffixes
    report = evaluate(MODEL, test_paths, train=train_paths, history=2)
    assert count_hits(report, expected_hits) == expected_hits
    assert report.slices["seen"]["targets"] == seen_count > 0
    assert report.slices["stays"]["targets"] == expected_hits["stay put"]


@pytest.mark.parametrize("width", [1, 2, 7])
def test_ranks_and_list_lengths_match_sorted_lists(width):
    rng = np.random.default_rng(width)
    rows = rng.integers(9, size=(12, 9)).tolist()
    paths = read(rows)[0].recode(list(range(12)))
    counts = Counter()
    for row in rows:
        for index in range(1, len(row)):
            suffixes = {tuple(row[max(index - order, 0) : index]) for order in (1, min(2, width))}
            counts.update((suffix, row[index]) for suffix in suffixes)
    windows = rng.integers(10, size=(400, width), dtype=np.int32)
    windows[np.arange(width) < rng.integers(width, size=(400, 1))] = -1
    targets = rng.integers(12, size=400, dtype=np.int32)
    results = Baselines(paths, width).score_windows(windows, targets)
    for index, target in enumerate(targets):
        window = windows[index][windows[index] >= 0].tolist()
        recent, current = list(dict.fromkeys(reversed(window))), window[-1]
        successors = [after for before, after in pairwise(window) if before == current]
        frequent = sorted(recent, key=window.count, reverse=True)
        first = {code: counts[(current,), code] + (code == current) / 2 for code in range(12)}
        markov = sorted(filter(first.get, range(12)), key=first.get, reverse=True)
        second = {code: counts[tuple(window[-2:]), code] for code in range(12) if window[1:]}
        expected_lists = {
            "stay put": [current],
            "previous place": recent[1::-1] + recent[2:],
            "most recent": recent,
            "most frequent": frequent,
            "own Markov": sorted(frequent, key=successors.count, reverse=True),
            "Markov 1": markov,
            "Markov 2": sorted(markov, key=second.get, reverse=True) if window[1:] else markov,
        }
        assert {label: (x.ranks[index], x.list_lengths[index]) for label, x in results.items()} == {
            label: (codes.index(target) + 1 if target in codes else 0, len(codes))
            for label, codes in expected_lists.items()
        }


def test_cross_fitted_markov_baseline_has_no_target_leakage():
    disjoint_paths = [[2 * user, 2 * user + 1] * 20 for user in range(20)]
    report = evaluate(MODEL, disjoint_paths)
    assert report.get_accuracies()["Markov 2"] == 0 and "seen" not in report.slices


def test_history_baselines_match_reference_counts():
    paths = generate_records().groupby("user").location.agg(list).tolist()
    expected_hits, top_3_hits, top_3_cells = Counter(), 0, 0
    for window, target in list_examples(paths, min_history=1):
        by_recency = list(dict.fromkeys(reversed(window)))
        successors = [after for before, after in pairwise(window) if before == window[-1]]
        scores = {
            location: (successors.count(location), window.count(location))
            for location in by_recency
        }
        expected_hits["previous place"] += target == by_recency[:2][-1]
        expected_hits["own Markov"] += target == max(scores, key=scores.get)
        top_3_hits += target in by_recency[:3]
        top_3_cells += len(by_recency[:3])
    report = evaluate(MODEL, paths)
    assert count_hits(report, expected_hits) == expected_hits
    curve = report.paging["most recent"]
    assert curve.cells[2] * report.targets == pytest.approx(top_3_cells)
    assert curve.hits[2] * report.targets == pytest.approx(top_3_hits)


def test_grid_neighbours_include_unvisited_cells():
    rows = [(user, 10 * user + step, step) for user in range(12) for step in range(8)]
    report = evaluate(BUILTIN_MODEL_PATH, pd.DataFrame(rows, columns=["user", "x", "y"]))
    curve = report.paging["neighbours"]
    assert curve.cells == list(range(1, 17)) and curve.hits[4] == 0 and curve.hits[8] == 1


def test_neighbours_by_coordinates_are_the_nearest_vocabulary_locations(tmp_path):
    latitudes = 50 + 0.01 * np.arange(40) ** 1.1
    catalog = pd.DataFrame({"location": range(1, 41), "lat": latitudes, "lon": 8})
    rows = [(user, user + 20 - step) for user in range(12) for step in range(8)]
    frame = pd.DataFrame(rows, columns=["user", "location"])
    report = train(frame, tmp_path / "model.npz", places=catalog, **FAST_TRAIN_OPTIONS).report
    assert report.paging["neighbours"].hits[:2] == [0, 1]


def test_straight_line_repeats_the_last_displacement():
    accuracies = evaluate(FIX_MODEL_PATH, generate_straight_trips(), history=2).get_accuracies()
    assert accuracies["straight line"] > 0.99 > accuracies["neighbours"]


def test_straight_line_ranks_adjacent_cells_by_distance():
    frame = generate_straight_trips()
    frame[["lat", "lon"]] += np.random.default_rng(0).normal(0, 0.0001, (len(frame), 2))
    hit_rates = evaluate(FIX_MODEL_PATH, frame, history=2).paging["straight line"].hits
    assert hit_rates[0] < 0.95 and hit_rates[2] > 0.99


def test_straight_line_crosses_the_antimeridian():
    frame = generate_straight_trips()
    frame["lon"] = (frame["lon"] + 8.605 + 360) % 360 - 180
    assert evaluate(FIX_MODEL_PATH, frame, history=2).get_accuracies()["straight line"] > 0.99
