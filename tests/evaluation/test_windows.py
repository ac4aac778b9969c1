"""Windows extracted from paths are those that a tracker builds from the same records."""

import numpy as np
import pandas as pd
import pytest
from helpers import reference

from nextloc_min import Model, Tracker
from nextloc_min.data.reader import ReadOptions, read
from nextloc_min.data.windows import Windows
from nextloc_min.schema.step_rule import StepRule


@pytest.fixture(params=["synthetic", "real"])
def frame(request):
    if request.param == "real":
        file = request.getfixturevalue("real_data") / "raw" / "yjmob100k.csv.gz"
        raw = pd.read_csv(file).iloc[:15_000]
        times, locations = 86_400 * raw.d + 1800 * raw.t, 1000 * raw.x + raw.y
        return pd.DataFrame({"user": raw.uid, "time": times, "location": locations})
    rng = np.random.default_rng(0)
    gaps = np.ceil(rng.lognormal(8, 1.3, (30, 300)))  # from seconds to days
    times, locations = np.cumsum(gaps, axis=1).astype(int), rng.geometric(0.15, gaps.shape)
    users = np.repeat(range(30), 300)
    return pd.DataFrame({"user": users, "time": times.ravel(), "location": locations.ravel()})


@pytest.mark.parametrize(
    "rule", [StepRule(), StepRule(moves=True), StepRule.from_options("2h", "8h")]
)
def test_tracker_windows_match_training_windows(frame, rule):
    paths = read(frame, ReadOptions(date_format="seconds"), rule)[0]
    batch = Windows(paths, 7, min_history=0).take(np.arange(len(paths.dataset.steps)))
    rows, users = np.column_stack([batch.windows, batch.targets]), sorted(set(frame.user))
    expected = {
        (users[person], *paths.dataset.ids[row[row >= 0]])
        for person, row in zip(batch.people, rows, strict=True)
    }

    tracker, actual = Tracker(Model(reference.create_model_data(window=8, rule=rule))), set()
    frame["next_time"] = frame.groupby("user").time.shift(-1).fillna(10**9)
    for user, time, location, next_time in frame.sort_values("time").itertuples(index=False):
        tracker.update(user, location, time)
        if not rule.slot:
            actual.add((user, *tracker.window(user)))
            continue
        # Query each slot after its last event.
        first_slot = time // rule.slot
        is_continuous = next_time - time <= rule.max_gap
        end_slot = int(next_time) // rule.slot if is_continuous else first_slot + 1
        for slot in range(first_slot, end_slot):
            actual.add((user, *tracker.window(user, max(time, slot * rule.slot))))
    assert actual == expected and len(actual) > 3000
