"""Adds small models of the current format to tests/fixtures, with their expected predictions.

python scripts/make_fixtures.py

Run it once for each new format. Files of earlier formats stay: every release must open them.
"""

import json
import tempfile
from pathlib import Path

import h3
import numpy as np
import pandas as pd

from nextloc_min import Tracker, load
from nextloc_min._kernel import MODEL_FORMAT, SNAPSHOT_FORMAT
from nextloc_min.data.simulated_city import simulate_city
from nextloc_min.data.simulated_records import simulate_records
from nextloc_min.training import train

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "tests" / "fixtures"
PAPER_OPTIONS = {"preset": "paper", "iterations": 600, "batch_size": 256, "learning_rate": 0.01}
OPTIONS_BY_MODEL = {
    "compact": {"window": 8, "hidden": 24, "embedding": 6, "precision": "int8"},
    "paper": PAPER_OPTIONS | {"precision": "float32"},
    "paper-int4": PAPER_OPTIONS | {"hidden": 37, "precision": "int4"},
}
WINDOWS = [[10001] * 5, [10003, 10003, 10007, 10007, 10002], [10020, 10011, 10020, 10011, 10020]]
COMPACT_ONLY_WINDOWS = [[10005], ["a", "b", 10005, "a", "a", "b", 10009, 10005, "a"]]


def write_timed_fixture(path):
    """Write a model of simulated GPS fixes, which uses every input, and a tracker's predictions."""
    records = simulate_records("vehicles", user_count=12, day_count=1)
    fixes = records.positions[records.location]
    fixes = (fixes + np.random.default_rng(0).normal(0, 2e-4, fixes.shape)).round(6)
    frame = pd.DataFrame({"user": records.user, "time": records.time})
    frame["lat"], frame["lon"] = fixes.T
    model = train(frame, path.with_suffix(".npz"), hidden=16, window=70, precision="float32").model
    tracker, steps = Tracker(model), []
    for _, time, *fix in frame[frame.user == frame.user[0]].head(80).itertuples(index=False):
        cell = h3.latlng_to_cell(*fix, model.rule.resolution)
        tracker.update("a", cell, time, fix)
        answers = [tracker.predict("a", 1, at=at)[0] for at in (None, time + 20)]
        steps.append([cell, time, fix, *answers])
    path.write_text(json.dumps(steps) + "\n")


def write_snapshot_fixture(path):
    """Write the snapshot of a tracker after half of the events of fixes-2.json."""
    tracker = Tracker(load(FIXTURE_DIRECTORY / "timed" / "fixes-2.npz"))
    tracker.update(7, "somewhere else")
    for cell, time, fix, *_ in json.loads(
        (FIXTURE_DIRECTORY / "timed" / "fixes-2.json").read_text()
    )[:40]:
        tracker.update("a", cell, time, fix)
    tracker.save(path)


def main():
    if not (path := FIXTURE_DIRECTORY / "timed" / f"fixes-{MODEL_FORMAT}.json").exists():
        path.parent.mkdir(exist_ok=True)
        write_timed_fixture(path)
    if not (path := FIXTURE_DIRECTORY / "timed" / f"tracker-{SNAPSHOT_FORMAT}.state").exists():
        write_snapshot_fixture(path)
    path = FIXTURE_DIRECTORY / "answers.json"
    answers = json.loads(path.read_text()) if path.exists() else {}
    with tempfile.TemporaryDirectory() as city:
        simulate_city(city, location_count=40, path_count=600)
        for kind, options in OPTIONS_BY_MODEL.items():
            name = f"{kind}-{MODEL_FORMAT}.npz"
            if name not in answers:
                model = train(city, FIXTURE_DIRECTORY / name, **options).model
                windows = WINDOWS + COMPACT_ONLY_WINDOWS if kind == "compact" else WINDOWS
                answers[name] = [[window, model.predict(window, 3)] for window in windows]
    path.write_text(json.dumps(answers) + "\n")


if __name__ == "__main__":
    main()
