"""Predictions do not depend on the longitude, and distances are right at a pole."""

import numpy as np
import pytest
from helpers import reference

from nextloc_min import Model, Tracker, _kernel

LOCATION_COUNT = 300  # enough for a k-d tree of several levels
UNITS = _kernel.UNITS_PER_DEGREE


def wrap_longitudes(degrees):
    return (degrees + 180) % 360 - 180


def generate_area(lat, lon):
    """Return positions within about 5 km, in degrees. At a pole they surround it."""
    offsets = np.random.default_rng(0).integers(-500_000, 500_000, (LOCATION_COUNT, 2)) / UNITS
    if abs(lat) == 90:
        offsets = np.column_stack([-np.sign(lat) * abs(offsets[:, 0]), 3600 * offsets[:, 1]])
    return np.column_stack([lat + offsets[:, 0], wrap_longitudes(lon + offsets[:, 1])])


def create_model_data(degrees):
    data = reference.create_model_data(locations=LOCATION_COUNT, **reference.ALL_FEATURE_GROUPS)
    data.arrays["positions"][:] = np.rint(degrees * UNITS)
    return data


def predict_trace(lat, lon):
    """Return the ranking after each event of a trace with fixes, and known and unknown ids."""
    degrees = generate_area(lat, lon)
    tracker, rankings = Tracker(Model(create_model_data(degrees))), []
    for code in range(0, LOCATION_COUNT, 7):
        location = code if code % 3 else f"unknown {code}"
        tracker.update("a", location, 1_700_000_000 + code, tuple(degrees[code + 1]))
        rankings.append(tracker.predict("a", 40))
    return rankings


@pytest.mark.parametrize("lon", [180, 179.97, -179.99])
@pytest.mark.parametrize("lat", [-16.8, 66, 90])
def test_predictions_are_identical_at_every_longitude(lat, lon):
    for actual, expected in zip(predict_trace(lat, lon), predict_trace(lat, 20), strict=True):
        assert dict(actual) == (
            pytest.approx(dict(expected), abs=1e-5) if lat == 90 else dict(expected)
        )


@pytest.mark.parametrize("lat", [-90, -85, 0, 90])
def test_probabilities_match_the_exhaustive_reference(lat):
    data = create_model_data(generate_area(lat, 180))
    model = Model(data)
    for window in np.random.default_rng(0).integers(LOCATION_COUNT, size=(8, 4)).tolist():
        expected = reference.compute_probabilities(data, window)
        del expected[None]
        assert dict(model.predict(window, 1000)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("lat", [-90, 90])
def test_reference_distances_at_a_pole_are_great_circle_distances(lat):
    h3 = pytest.importorskip("h3")
    degrees = generate_area(lat, 0)
    points = reference.SpatialFeatures("degrees", dict(enumerate(degrees * UNITS)), [0]).points
    expected = [h3.great_circle_distance(degrees[0], position, "m") for position in degrees]
    assert [20 * abs(point) for point in points.values()] == pytest.approx(expected, rel=1e-4)
