"""Service replies, features and stored files give their recorded results."""

import json

import numpy as np
import pytest
from helpers import contract
from helpers.contract import GOLDEN_DIRECTORY
from helpers.directories import FIXTURES, ROOT

import nextloc_min

TRANSCRIPTS = json.loads((GOLDEN_DIRECTORY / "transcripts.json").read_text())


def approximate_floats(value):
    if isinstance(value, dict):
        return {key: approximate_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(approximate_floats, value))
    return pytest.approx(value, abs=1e-4) if isinstance(value, float) else value


@pytest.mark.parametrize("model_name", TRANSCRIPTS)
def test_service_replies_match_the_transcript(model_name):
    assert contract.run_service(model_name) == approximate_floats(TRANSCRIPTS[model_name])


def test_features_match_the_recorded_arrays():
    with np.load(GOLDEN_DIRECTORY / "features.npz") as expected:
        for name, array in contract.compute_feature_arrays().items():
            np.testing.assert_allclose(array, expected[name], atol=1e-5, err_msg=name, strict=True)


def test_snapshot_under_a_format_1_model_keeps_its_live_accuracy():
    # A snapshot stores the checksum of the migrated header. If that changed, accuracy would reset.
    model = nextloc_min.load(FIXTURES / "compact-1.npz")
    restored = nextloc_min.Tracker.restore(GOLDEN_DIRECTORY / "compact-1.state", model)
    expected = contract.create_scored_tracker()
    assert restored.stats() == expected.stats() and restored.stats()["accuracy"] > 0
    assert restored.predict("a") == expected.predict("a")


@pytest.mark.parametrize("name", ["phones", "taxis"])
def test_released_snapshots_give_their_recorded_answers(name):
    directory = ROOT.parent / "shared" / "released" / "format2"
    if not directory.is_dir():
        pytest.skip("the released models are not beside the checkout")
    model = nextloc_min.load(directory / f"{name}.npz")
    tracker = nextloc_min.Tracker.restore(directory / f"{name}.state", model)
    for row in json.loads((directory / "answers.json").read_text())[name]:
        predictions = tracker.predict(row["user"], len(row["predictions"]), at=row["at"])
        assert tracker.window(row["user"])[-len(row["window"]) :] == row["window"]
        assert dict(predictions) == pytest.approx(dict(row["predictions"]), abs=2e-3)
