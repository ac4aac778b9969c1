"""Times with UTC offsets give the same predictions as the same local times at one offset."""

import pickle
from datetime import UTC, datetime, timedelta, timezone
from itertools import compress, cycle
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import reference
from helpers.service_clients import SessionClient

from nextloc_min import Model, Tracker, default_model
from nextloc_min.data.reader import ReadOptions, read
from nextloc_min.data.windows import Windows
from nextloc_min.evaluation import evaluate
from nextloc_min.evaluation.scoring import score_batch
from nextloc_min.schema.step_rule import StepRule

NEW_YORK = ZoneInfo("America/New_York")
# A zone, and the third day before one of its clock changes.
CHANGES = {
    "autumn": (NEW_YORK, datetime(2024, 10, 31)),
    "spring": (NEW_YORK, datetime(2024, 3, 7)),
    "to offset 0": (ZoneInfo("Europe/London"), datetime(2024, 10, 24)),
    "from offset 0": (ZoneInfo("Europe/Lisbon"), datetime(2024, 3, 28)),
    "half an hour": (ZoneInfo("Australia/Lord_Howe"), datetime(2024, 4, 4)),
}
RULES = {"records": StepRule(), "slots": StepRule(slot=1800, max_gap=86_400)}
ROUTINE = {6: 0, 10: 1, 11: 2, 15: 3, 16: 4, 17: 5}  # the location at each hour


def create_model(rule=None, **options):
    return Model(reference.create_model_data(window=400, times=True, rule=rule, **options))


def create_routine(zone, start, day_count=5):
    """Return the locations and the times of ROUTINE."""
    times = [
        (start + timedelta(day, hours=hour)).replace(tzinfo=zone)
        for day in range(day_count)
        for hour in ROUTINE
    ]
    return [*ROUTINE.values()] * day_count, times


def fix_offset(times, offset_time):
    """Keep each local time, and give it the offset of `offset_time`."""
    return [time.replace(tzinfo=timezone(offset_time.utcoffset())) for time in times]


def create_tracker(model, locations, times):
    tracker = Tracker(model)
    assert tracker.update_batch(["a"] * len(locations), locations, times) == len(locations)
    return tracker


def test_builtin_model_keeps_a_routine():
    locations, times = create_routine(ZoneInfo("Europe/Berlin"), datetime(2025, 10, 6), 25)
    # With visits omitted at random, only the time of day identifies the next location.
    is_recorded = np.random.default_rng(0).random(len(times)) < 0.6
    locations, times = (list(compress(values, is_recorded)) for values in (locations, times))
    tracker = create_tracker(default_model(), locations[:-18], times[:-18])
    for location, time in zip(locations[-18:], times[-18:], strict=True):
        assert tracker.predict("a", 1, at=time)[0][0] == location
        tracker.update("a", location, time)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("change", CHANGES)
def test_tracker_follows_the_local_time(change, rule):
    model, (locations, times) = create_model(RULES[rule]), create_routine(*CHANGES[change])
    tracker = Tracker(model)
    for end in range(1, len(times)):
        tracker.update("a", locations[end - 1], times[end - 1])
        tracker = pickle.loads(pickle.dumps(tracker)) if end == 18 else tracker
        *fixed_times, query_time = fix_offset(times[: end + 1], times[end - 1])
        expected = create_tracker(model, locations[:end], fixed_times)
        assert tracker.predict("a") == expected.predict("a")
        assert tracker.predict("a", at=times[end]) == expected.predict("a", at=query_time)
        batches = (
            tracker.predict_batch(["a"], at=times[end]),
            expected.predict_batch(["a"], at=query_time),
        )
        assert np.array_equal(*batches)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("change", CHANGES)
def test_windows_of_files_calls_and_trackers_agree(change, rule):
    """A record every half hour, so that some are in the repeated hour."""
    zone, start = CHANGES[change]
    start = start.replace(tzinfo=UTC) + timedelta(2)
    times = [(start + timedelta(minutes=30 * i)).astimezone(zone) for i in range(90)]
    locations = np.random.default_rng(0).integers(8, size=len(times)).tolist()
    model = create_model(RULES[rule])
    frame = pd.DataFrame({"user": "a", "time": map(str, times), "location": locations})
    paths = read(frame, ReadOptions(), model.rule, detailed=True)[0].recode(model.locations)
    (batch,) = Windows(paths, model.window, detailed=True).iter_batches()
    offline = score_batch(model, batch, time_given=True).top_probabilities

    ends, tracker = range(1, len(times)), Tracker(model)
    windows, window_times = [locations[:end] for end in ends], [times[:end] for end in ends]
    batched = model.predict_batch(windows, 1, window_times, times[1:]).probabilities[:, 0]
    for end in ends:
        tracker.update("a", locations[end - 1], times[end - 1])
        expected = tracker.predict("a", 1, at=times[end])
        assert model.predict(locations[:end], 1, times=times[:end], at=times[end]) == expected
        assert batched[end - 1] == expected[0][1]
        # Offline, a slot model's target is always the next slot in UTC.
        if rule != "slots" or times[end].utcoffset() == times[end - 1].utcoffset():
            assert offline[end - 1] == expected[0][1]
    assert tracker.stats()["late"] == 0
    assert (
        batched[-1]
        != model.predict(
            windows[-1],
            1,
            times=[time.timestamp() for time in times[:-1]],
            at=times[-1].timestamp(),
        )[0][1]
    )


@pytest.mark.parametrize("zone", ["America/New_York", "Europe/Paris", "Europe/London"])
@pytest.mark.parametrize("start", [datetime(2024, 1, 8), datetime(2024, 10, 24)])
@pytest.mark.parametrize("rule", RULES)
def test_times_in_utc_among_local_ones_change_nothing(zone, start, rule):
    model, (locations, times) = create_model(RULES[rule]), create_routine(ZoneInfo(zone), start, 6)
    mixed = [time.astimezone(target) for time, target in zip(times, cycle([ZoneInfo(zone), UTC]))]
    query_time = times[-1] + timedelta(hours=12)
    expected = create_tracker(model, locations, times).predict("a", at=query_time)
    assert (
        create_tracker(model, locations, mixed).predict("a", at=query_time.timestamp()) == expected
    )
    if rule == "records":
        assert model.predict(locations, times=mixed, at=query_time.astimezone(UTC)) == expected


def test_change_of_over_an_hour_shifts_nothing():
    model, (locations, times) = create_model(), create_routine(UTC, datetime(2024, 1, 8))
    zones = cycle(map(ZoneInfo, ["America/New_York", "Asia/Tokyo", "Pacific/Honolulu"]))
    local_times = [time.astimezone(zone) for time, zone in zip(times, zones, strict=False)]
    expected = model.predict(locations, times=times)
    assert model.predict(locations, times=local_times) == expected
    assert create_tracker(model, locations, local_times).predict("a") == expected


def test_change_at_a_record_that_is_no_step_shifts_the_history():
    model, (locations, times) = (
        create_model(StepRule(moves=True)),
        create_routine(*CHANGES["autumn"]),
    )
    locations[18] = locations[17]  # the first record after the change
    expected = create_tracker(model, locations, fix_offset(times, times[-1]))
    assert create_tracker(model, locations, times).predict("a") == expected.predict("a")


def test_model_without_times_keeps_every_slot():
    model = Model(reference.create_model_data(window=400, rule=RULES["slots"]))
    locations, times = create_routine(*CHANGES["autumn"])
    expected = create_tracker(model, locations, [time.timestamp() for time in times])
    assert create_tracker(model, locations, times).window("a") == expected.window("a")


@pytest.mark.parametrize(
    "convert",
    [
        lambda times: [time.isoformat() for time in times],
        lambda times: [f"{time:%Y-%m-%d %H:%M} America/New_York" for time in times],
        pd.Series,
        pl.Series,
    ],
    ids=["offsets", "names", "pandas", "polars"],
)
def test_live_offsets_are_read_from_every_type(convert):
    model, (locations, times) = create_model(), create_routine(*CHANGES["autumn"])
    expected = model.predict(locations, times=fix_offset(times, times[-1]))
    assert model.predict(locations, times=convert(times)) == expected
    assert create_tracker(model, locations, convert(times)).predict("a") == expected


def test_service_reads_offsets():
    model, (locations, times) = create_model(RULES["slots"]), create_routine(*CHANGES["spring"])
    replies = []
    for stream in (times, fix_offset(times, times[-1])):
        client = SessionClient(Tracker(model))
        for location, time in zip(locations, stream, strict=True):
            client.send_request(f"a,{location},{time.isoformat()}")
        time = (stream[-1] + timedelta(hours=2)).isoformat()
        requests = (
            {"user": "a", "at": time},
            {"load": True, "now": time},
            {"user": "a", "route": 2, "now": time},
        )
        replies.append(list(map(client.send_request, requests)))
    assert replies[0] == replies[1] and not any(
        {"error", "reason"} & {*reply} for reply in replies[0]
    )


def read_offset_hours(data, **options):
    offsets = read(data, ReadOptions(**options), detailed=True)[0].dataset.utc_offsets
    return None if offsets is None else (offsets / 4).tolist()


ZONED_TIMES = [
    datetime(2024, month, 20, 9, tzinfo=ZoneInfo("America/St_Johns")) for month in (1, 10)
]


@pytest.mark.parametrize(
    ("pattern", "is_inferred"),
    [
        ("%Y-%m-%dT%H:%M:%S%:z", True),
        ("%Y-%m-%d %H:%M:%S GMT%:z", True),
        ("%Y-%m-%d %H:%M america/st_johns", True),
        ("%Y%m%dT%H%M%S%z", True),
        ("%d-%m-%Y %H:%M:%S %z", True),
        ("%a %b %d %H:%M:%S %z %Y", True),
        ("%d/%b/%Y:%H:%M:%S %z", False),
        ("America/St_Johns %d-%b-%Y %H:%M", False),
    ],
)
def test_reader_keeps_the_offsets_of_text(pattern, is_inferred):
    texts = [time.strftime(pattern) for time in ZONED_TIMES]
    date_format = None if is_inferred else pattern.replace("America/St_Johns", "%Z")
    frame = pd.DataFrame({"user": "a", "time": texts, "location": [1, 2]})
    assert read_offset_hours(frame, date_format=date_format) == [-3.5, -2.5]


def test_reader_keeps_the_zone_of_frames_and_parquet_files(tmp_path):
    columns = {"user": ["a", "a"], "time": ZONED_TIMES, "location": [1, 2]}
    pl.DataFrame(columns).write_parquet(tmp_path / "a.parquet")
    for data in (
        pa.table(columns),
        pd.DataFrame(columns),
        pl.DataFrame(columns),
        tmp_path / "a.parquet",
    ):
        assert read_offset_hours(data) == [-3.5, -2.5]
    utc_frame = pd.DataFrame(columns | {"time": pd.to_datetime(ZONED_TIMES, utc=True)})
    assert read_offset_hours(utc_frame) is None


def test_evaluation_follows_the_local_time_across_training_and_test_files():
    model, (locations, times) = create_model(), create_routine(*CHANGES["autumn"])
    results = []
    for stream in (times, fix_offset(times, times[-1])):
        frame = pd.DataFrame({"user": "a", "time": map(str, stream), "location": locations})
        results.append(evaluate(model, frame[19:], train=frame[:19], time_given=True).predictions())
    assert np.array_equal(results[0]["probability"], results[1]["probability"])
