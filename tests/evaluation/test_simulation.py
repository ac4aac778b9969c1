"""Simulated records with timestamps, and the options of the simulate command."""

import numpy as np
import pytest

from nextloc_min.cli import main
from nextloc_min.data.reader import read
from nextloc_min.data.simulated_records import SIMULATION_KINDS, simulate_records, write_records


def compute_transitions(records):
    """Return the gap in seconds between a user's consecutive records, and whether it is a stay."""
    order = np.argsort(records.user, kind="stable")
    is_same_user = np.diff(records.user[order]) == 0
    gaps, is_stay = np.diff(records.time[order]), np.diff(records.location[order]) == 0
    return gaps[is_same_user], is_stay[is_same_user]


@pytest.mark.parametrize("kind", SIMULATION_KINDS)
def test_files_are_deterministic_and_readable_without_options(kind, tmp_path, capsys):
    def run_simulation(seed):
        options = ["--kind", kind, "--users", "4", "--days", "9", "--seed", str(seed)]
        main(["simulate", "-o", str(tmp_path), *options])
        return (tmp_path / "records.csv").read_text()

    assert run_simulation(0) != run_simulation(1) == run_simulation(1)
    assert "simulated" in capsys.readouterr().out
    records = simulate_records(kind, user_count=4, day_count=9, seed=1)
    assert (np.diff(records.time) >= 0).all() and np.ptp(records.time) < 9 * 86_400
    dataset = read(tmp_path / "records.csv", detailed=True)[0].dataset
    assert sorted(dataset.seconds) == records.time.tolist()
    catalog = np.loadtxt(tmp_path / "places.csv", delimiter=",", skiprows=1)
    assert set(dataset.ids) <= set(catalog[:, 0])
    assert np.allclose(catalog[:, 1:], records.positions)


def test_each_kind_has_its_characteristic_timing():
    phones = simulate_records("phones", 20, 7)
    counts_by_hour = np.bincount(phones.time // 3600 % 24)
    assert counts_by_hour[2:5].sum() < counts_by_hour[16:19].sum() / 2
    assert 0.2 < compute_transitions(phones)[1].mean() < 0.8
    gaps, is_stay = compute_transitions(simulate_records("checkins", 20))
    assert np.quantile(gaps, 0.1) < 3600 and gaps.max() > 14 * 86_400 and is_stay.mean() < 0.2
    gaps, _ = compute_transitions(simulate_records("vehicles", 10, 2))
    assert np.mean((gaps >= 4) & (gaps <= 61)) > 0.9


@pytest.mark.parametrize("kind", SIMULATION_KINDS)
def test_one_user_for_one_day(kind):
    for seed in range(20):
        records = simulate_records(kind, 1, 1, seed)
        assert len(records.user) == len(records.time) == len(records.location)


@pytest.mark.parametrize("name", ["records.csv", "places.csv"])
def test_unrelated_or_modified_file_is_not_overwritten(name, tmp_path):
    records = simulate_records("phones", 1, 1)
    write_records(tmp_path / "earlier", records)
    for directory in (tmp_path, tmp_path / "earlier"):
        (directory / name).write_text("user data")
        with pytest.raises(FileExistsError, match="another directory"):
            write_records(directory, records)
        assert (directory / name).read_text() == "user data"


@pytest.mark.parametrize(
    "options",
    [
        *("--users 3", "--locations 9", "--locations 20 --paths 19", "--seed -1"),
        *("--kind phones --paths 3", "--kind phones --days 0", "--kind phones --seed -1"),
    ],
)
def test_invalid_option_is_rejected(options, tmp_path, capsys):
    assert main(["simulate", "-o", str(tmp_path), *options.split()])
    assert options.split()[-2] in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
