"""The noise in stored counts and positions, and the secret that keys it."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import h3
import numpy as np
import pandas as pd
import pytest
from helpers.training_runs import create_cpu_job, generate_ring_walks

from nextloc_min.data import noise
from nextloc_min.training import devices
from nextloc_min.training.job import create_job
from nextloc_min.training.trainer import compute_fingerprint

METERS_PER_DEGREE = 111_195
LOCATION_COUNT = 600


def set_secret(monkeypatch, index):
    monkeypatch.setenv("NEXTLOC_SECRET", f"{index:032}")


def create_paths(other_count):
    """The last person visits only the even locations, and the others visit all of them."""
    rng = np.random.default_rng(other_count)
    codes = [np.arange(LOCATION_COUNT)] * other_count + [np.arange(0, LOCATION_COUNT, 2)]
    return [[*rng.permutation(row), *rng.permutation(row)] for row in codes]


def create_time_split_job(data, **options):
    """All people are in the training data. The held-out steps are the last 10% of each."""
    return create_cpu_job(data, split="time", test_share=0, **options)


@pytest.mark.parametrize("other_count", [3, 6, 30])
def test_visitor_counts_and_pruning_do_not_identify_one_person(other_count):
    paths = create_paths(other_count)
    counts = create_time_split_job(paths, window=3).tables["people"].astype(int)
    assert abs(np.sign(counts[::2, None] - counts[1::2]).mean()) < 0.2  # 1 for exact counts
    selected = np.array(create_time_split_job(paths, max_locations=200).data.locations)
    assert np.mean(selected % 2 == 0) < 0.65


def test_every_fold_has_noise_of_the_same_scale():
    rng = np.random.default_rng(0)
    paths = [rng.permutation(np.arange(300).repeat(2)).tolist() for _ in range(64)]
    fold_tables = create_time_split_job(paths, window=3).fold_tables
    assert all(10 < tables["people"].std() < 14 for tables in fold_tables)


def test_transition_counts_their_order_and_their_pruning_depend_on_the_secret(monkeypatch):
    tables = []
    for index in (0, 0, 1):
        set_secret(monkeypatch, index)
        tables.append(create_cpu_job(generate_ring_walks(), max_entries=150).tables)
    for name in ("keys", "places", "counts", "people"):
        assert tables[0][name].tolist() == tables[1][name].tolist() != tables[2][name].tolist()


def test_transition_noise_is_proportional_to_the_mean_weight():
    people = np.full(20_000, 4)
    for mean_weight in (1, 10):
        errors = noise.perturb_weights(b"key", mean_weight * people, people) / mean_weight - people
        assert (errors.mean(), abs(errors).mean()) == pytest.approx((0, 0.5), abs=0.02)


def test_seed_and_table_size_do_not_give_new_noise():
    first, second = (
        create_time_split_job(generate_ring_walks(), **options).tables
        for options in ({}, {"seed": 1, "hidden": 8, "max_entries": 10_000})
    )
    assert all(np.array_equal(first[name], second[name]) for name in first)


def test_visitor_noise_survives_subtraction_and_averaging_of_models():
    counts = np.full((50, 500), 100)
    counts[:, 0] += np.arange(50)  # each model's data differs in one count
    errors = [noise.perturb_visitor_counts(b"key", row, range(500)) - row for row in counts]
    assert np.std(errors[0] - errors[1]) > 10 and np.mean(errors, axis=0).std() > 7


def test_checkpoint_of_another_secret_is_not_resumed(monkeypatch):
    fingerprint = compute_fingerprint(create_cpu_job(generate_ring_walks()))
    set_secret(monkeypatch, 1)
    assert compute_fingerprint(create_cpu_job(generate_ring_walks())) != fingerprint


def test_every_process_uses_the_secret_of_rank_0(monkeypatch):
    expected = create_cpu_job(generate_ring_walks())
    set_secret(monkeypatch, 1)
    monkeypatch.setattr(devices, "get_rank", lambda: 1)
    monkeypatch.setattr(devices, "broadcast", lambda _: expected.data.secret)
    job = create_job(expected.data.split, expected.plan.options)
    assert job.tables["people"].tolist() == expected.tables["people"].tolist()


def compute_stored_positions(fixes):
    """`fixes` is (people, locations, 2) degrees. Returns (locations, 2) degrees."""
    rng, rows = np.random.default_rng(0), []
    for user, user_fixes in enumerate(fixes):
        codes = np.concatenate([rng.permutation(len(user_fixes)) for _ in range(2)])
        lat, lon = user_fixes[codes].T
        rows.append(pd.DataFrame({"user": user, "location": codes + 1, "lat": lat, "lon": lon}))
    return create_time_split_job(pd.concat(rows)).positions / 1e7


def compute_distances(first, second):
    north, east = (first - second).T
    east = ((east + 180) % 360 - 180) * np.cos(np.radians(second[..., 0]))
    return METERS_PER_DEGREE * np.hypot(north, east)


@pytest.mark.parametrize("person_count", [2, 3, 20])
def test_fix_is_not_recoverable_from_the_position_and_all_other_fixes(person_count):
    rng = np.random.default_rng(0)
    centers = rng.uniform(-70, 70, (200, 2))
    fixes = centers + rng.normal(0, 0.003, (person_count, 200, 2))
    positions = compute_stored_positions(fixes)
    recovered = person_count * positions - fixes[1:].sum(axis=0)
    assert np.mean(compute_distances(recovered, fixes[0]) < 100) <= 0.015
    assert compute_distances(positions, fixes.mean(axis=0)).max() < 300 + 1500 / person_count


def test_position_depends_only_on_the_grid_cell_of_each_fix():
    """So neither many models nor one person under many user ids reveal more than that cell."""
    fixes = np.zeros((12, 30, 2))
    moved = fixes + np.random.default_rng(0).uniform(-1, 1, fixes.shape) * 190 / METERS_PER_DEGREE
    assert np.array_equal(compute_stored_positions(fixes + 1e-5), compute_stored_positions(moved))


@pytest.mark.parametrize("fix", [(90, 0), (-89.9999, 77), (0, 180), (-16.5, -180), (65, 179.9999)])
def test_position_is_valid_at_the_poles_and_the_antimeridian(fix):
    positions = compute_stored_positions(np.full((4, 30, 2), fix, float))
    assert (abs(positions) <= (90, 180)).all()
    assert compute_distances(positions, np.array(fix)).max() < 700


@pytest.mark.parametrize(
    ("resolution", "min_people", "stores_rare_cells"),
    [(9, None, True), (10, None, False), (13, None, False), (13, 2, True)],
)
def test_fine_h3_cell_needs_many_visitors(resolution, min_people, stores_rare_cells):
    cells = [h3.latlng_to_cell(50 + 0.01 * index, 8, resolution) for index in range(45)]
    rng = np.random.default_rng(0)
    paths = [rng.choice(cells[40:], 30).tolist() for _ in range(90)]
    paths[:2] = cells, cells[39::-1] + cells[40:]
    locations = set(create_time_split_job(paths, min_people=min_people).data.locations)
    rare_count = len(locations.intersection(cells[:40]))
    assert locations >= set(cells[40:])
    assert rare_count == 40 if stores_rare_cells else rare_count <= 2


@pytest.fixture
def secret_path(tmp_path, monkeypatch):
    monkeypatch.delenv("NEXTLOC_SECRET")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / "config" / "nextloc-min" / "secret"


def test_secret_file_is_created_once_and_is_private(secret_path):
    with ThreadPoolExecutor(8) as executor:
        (secret,) = set(executor.map(lambda _: noise.load_secret(), range(8)))
    assert secret == secret_path.read_bytes() and secret_path.stat().st_mode & 0o777 == 0o600
    assert os.listdir(secret_path.parent) == ["secret"]
    secret_path.unlink()
    assert noise.load_secret() != secret


@pytest.mark.parametrize(("content", "mode"), [(b"", 0o600), (64 * b"a", 0o644)])
def test_short_or_readable_secret_file_is_ignored(secret_path, caplog, content, mode):
    secret_path.parent.mkdir(parents=True)
    secret_path.write_bytes(content)
    secret_path.chmod(mode)
    assert noise.load_secret() != content and f"ignoring {secret_path}" in caplog.text


def test_secret_without_a_writable_directory(secret_path, tmp_path, monkeypatch, caplog):
    (tmp_path / "config").touch()
    assert noise.load_secret() == next(tmp_path.glob("*.secret")).read_bytes() and not caplog.text
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "config"))
    assert noise.load_secret() == noise.load_secret() and "set NEXTLOC_SECRET" in caplog.text


def test_short_secret_variable_is_rejected(monkeypatch):
    monkeypatch.setenv("NEXTLOC_SECRET", "1234")
    with pytest.raises(ValueError, match="NEXTLOC_SECRET has 4 characters; expected at least 32"):
        create_cpu_job(generate_ring_walks())
