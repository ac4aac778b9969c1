"""Location positions: from a `--places` catalog, from coordinate columns, and from cell ids."""

import re
import sys

import h3
import numpy as np
import pandas as pd
import pytest
from helpers.directories import ROOT
from helpers.traces import (
    HOUR,
    START_SECONDS,
    create_records,
    generate_walks,
    get_position,
    train_model,
)

from nextloc_min import DataError, Tracker, _inputs

CATALOG = pd.DataFrame(
    [(cell, *get_position(cell)) for cell in range(48)], columns=["location", "lat", "lon"]
)
FIXES = [(50.0003, 8.0004), (50.0101, 8.0002), (50.0098, 8.0153)]
TIMES = [START_SECONDS, START_SECONDS + HOUR, START_SECONDS + 2 * HOUR]


def create_id_records():
    return create_records(generate_walks())[["user", "time", "location"]]


def create_gps_records():
    return create_records(generate_walks()).drop(columns="location")


@pytest.fixture(scope="module")
def catalog_model(tmp_path_factory):
    """The records cover the first three of the catalog's six rows of cells."""
    return train_model(
        create_id_records(), tmp_path_factory.mktemp("catalog"), places=CATALOG, iterations=80
    ).model


@pytest.fixture(scope="module")
def gps_model(tmp_path_factory):
    return train_model(create_gps_records(), tmp_path_factory.mktemp("gps")).model


def test_catalog_locations_are_in_the_vocabulary_with_their_positions(catalog_model):
    assert sorted(catalog_model.locations) == list(range(48))
    for cell in range(48):
        assert catalog_model.position(cell) == pytest.approx(get_position(cell))
    assert catalog_model.position(48) is catalog_model.position(None) is None


def test_unvisited_location_is_predicted_from_its_position(catalog_model):
    predictions = catalog_model.predict([35], 9)
    assert {27, 34, 36, 43} <= {location for location, _ in predictions}


def test_report_shows_the_vocabulary_size(tmp_path, command):
    create_id_records().to_csv(data := tmp_path / "data.csv", index=False)
    CATALOG.to_csv(places := tmp_path / "places.csv", index=False)
    result = command("train", data, "--places", places, "-o", tmp_path / "m.npz", "--iterations", 1)
    assert re.search(r"the model knows 48, including (\d+) of the \1 ", result.stdout)


def test_catalog_overrides_only_the_positions_that_it_lists(tmp_path):
    catalog = CATALOG[:5].assign(lat=50.005)
    model = train_model(
        create_records(generate_walks()), tmp_path, places=catalog, iterations=1
    ).model
    assert model.position(1) == pytest.approx((50.005, 8.015))
    assert model.position(9) == pytest.approx(get_position(9), abs=0.007)  # quantized and noisy


@pytest.mark.parametrize(
    ("places", "message"),
    [
        (CATALOG[["location", "lon"]], "--places .* no coordinates"),
        (CATALOG[["lat", "lon"]], "--places .* the columns location,lat,lon"),
        (CATALOG.replace({"lat": {50.01: 500.1}}), "no position for the location 8; give"),
        (CATALOG.replace({"lon": {8.015: "east"}}), "no position for the location 1; give"),
        (CATALOG[:0], "--places .* no records"),
        (pd.concat([CATALOG, CATALOG[7:8].assign(lat=51)]), "the location 7 two positions"),
        (CATALOG.assign(location=CATALOG.location + 100), "use the same id format in both"),
    ],
)
def test_invalid_catalog_is_rejected(places, message, tmp_path):
    places.to_csv(tmp_path / "places.csv", index=False)
    with pytest.raises(DataError, match=message):
        train_model(create_id_records(), tmp_path, places=tmp_path / "places.csv")


def test_catalog_is_rejected_for_the_paper_preset_and_for_gps_data(tmp_path):
    with pytest.raises(ValueError, match="--places needs the compact preset"):
        train_model(create_id_records(), tmp_path, places=CATALOG, preset="paper")
    with pytest.raises(DataError, match="omit --places"):
        train_model(create_gps_records(), tmp_path, places=CATALOG)


def test_tracker_uses_the_position_of_an_unknown_location(catalog_model):
    tracker, batch_tracker = Tracker(catalog_model), Tracker(catalog_model)
    tracker.update("a", 500, position=(50.0401, 8.0451))  # adjacent to cell 35
    batch_tracker.update_batch(["a"], [500], positions=np.array([(50.0401, 8.0451)]))
    assert tracker.predict("a", 10) == batch_tracker.predict("a", 10)
    assert {27, 34, 36, 43} <= {location for location, _ in tracker.predict("a", 10)}


@pytest.mark.parametrize("position", [5, "50", (50,), (95, 8), ("north", "east")])
def test_invalid_position_is_rejected(catalog_model, position):
    tracker = Tracker(catalog_model)
    with pytest.raises(ValueError, match=r"expected \(lat, lon\)|not a latitude and a longitude"):
        tracker.update("a", 500, position=position)
    assert "a" not in tracker


def test_fix_is_accepted_as_a_location_by_every_api(gps_model):
    expected = gps_model.predict(FIXES, times=TIMES)
    tracker, batch_tracker = Tracker(gps_model), Tracker(gps_model)
    for fix, time in zip(FIXES, TIMES, strict=True):
        tracker.update("a", fix, time)
    batch_tracker.update_batch(["a"] * 3, np.array(FIXES), TIMES)
    assert tracker.predict("a") == batch_tracker.predict("a") == expected
    assert gps_model.predict_batch([FIXES], times=[TIMES]).locations.tolist() == [
        list(dict(expected))
    ]
    cells = [h3.latlng_to_cell(*fix, gps_model.rule.resolution) for fix in FIXES]
    assert tracker.window("a") == cells
    assert gps_model.predict(cells, times=TIMES) != expected  # the exact fixes are inputs too
    assert list(dict(gps_model.predict(FIXES, allowed=FIXES[:1]))) == cells[:1]


def test_h3_cell_position_is_its_center(gps_model):
    unknown_cell = h3.latlng_to_cell(-33.9, -70.6, gps_model.rule.resolution)
    for cell in gps_model.locations[0], unknown_cell:
        assert gps_model.position(cell) == pytest.approx(h3.cell_to_latlng(cell))
    assert gps_model.position((-33.9, -70.6)) == gps_model.position(unknown_cell)
    assert gps_model.position("home") is None


def test_grid_cell_position_is_its_x_and_y(tmp_path):
    data = create_id_records()
    data = data.assign(x=data.location % 8, y=data.location // 8).drop(columns="location")
    model = train_model(data, tmp_path, iterations=1).model
    assert model.position("x5y2") == model.position((5, 2)) == (5, 2)
    assert model.position((70, 90)) == (70, 90)
    assert model.predict([(5, 2), (6, 2)]) == model.predict(["x5y2", "x6y2"])


def test_without_h3_the_error_names_the_install_command(gps_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "h3", None)
    _inputs._require_h3.cache_clear()
    for call in (
        lambda: gps_model.predict(FIXES),
        lambda: Tracker(gps_model).update("a", FIXES[0]),
    ):
        with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[geo\]"'):
            call()
    assert gps_model.predict(gps_model.locations[:2])
    assert '\ngeo = ["h3' in (ROOT / "pyproject.toml").read_text()


def test_position_rejects_three_coordinates(gps_model):
    with pytest.raises(ValueError, match="is not an id"):
        gps_model.position((50.0, 8.0, 120.0))


def test_fixes_are_accepted_as_an_array_or_a_dataframe(gps_model):
    expected = gps_model.predict(FIXES, times=TIMES)
    for window in np.array(FIXES), pd.DataFrame(FIXES, columns=["lat", "lon"]):
        assert gps_model.predict(window, times=TIMES) == expected
        assert gps_model.predict(FIXES, allowed=window) == gps_model.predict(FIXES, allowed=FIXES)
    batch = gps_model.predict_batch(np.array([FIXES] * 2), times=[TIMES] * 2)
    assert batch.locations.tolist() == [list(dict(expected))] * 2


@pytest.mark.parametrize("sign", [1, -1])
def test_positions_are_averaged_correctly_across_the_antimeridian(sign, tmp_path):
    frame = create_records(generate_walks())
    frame["lon"] = sign * np.where(frame.index % 3, -179.998, 179.999)
    model = train_model(frame, tmp_path, iterations=1).model
    longitudes = np.array([model.position(location)[1] for location in model.locations])
    assert (abs(longitudes) <= 180).all() and (abs(longitudes) > 179.98).all()
