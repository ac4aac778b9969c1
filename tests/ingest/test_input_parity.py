"""The reader, the Python calls, `predict` and `track` parse the same input identically."""

import json
from datetime import datetime

import h3
import numpy as np
import pandas as pd
import pytest
from helpers import reference

import nextloc_min
from nextloc_min import Model, Tracker, _kernel, _modelfile
from nextloc_min.data.reader import ReadOptions, read
from nextloc_min.schema.step_rule import StepRule
from nextloc_min.schema.time_format import TimeParser
from nextloc_min.service.events import EventParser
from nextloc_min.training import train

# A raw id in a column of integers, and its location. None is a missing location.
LOCATIONS = {
    **dict.fromkeys(["3", " 3 ", "3.0", "3.000", "3e+00", "\u00a03\u3000"], 3),
    **{"0": 0, "1e+05": 100_000, "1.2E+1": 12, "77": 77, "77.0": 77, "003": "003"},
    **dict.fromkeys(["", "-", "NA", "n/a", "NaN", "null", "None", "\\N", "#N/A", "<NA>"]),
    **dict.fromkeys(["-1", "-1.0", "2147483647", "9223372036854775807"]),
}
# Representations of 2017-07-28T14:05:00Z.
TIMES = [
    *("2017-07-28T14:05:00Z", "2017-07-28 14:05", "2017-07-28T22:05+08:00"),
    *("1501250700", "1501250700.0", "1501250700000", "1501250700000000"),
    *("1501250700000000000", "20170728140500", "201707281405"),
    *("2017-07-28 14:05:00 UTC", " 2017-07-28T14:04:59.999700Z ", "2017-07-28 14:05:00 GMT"),
    *("20170728T140500Z", "28.07.2017 14:05", "7/28/2017 2:05 PM", "28 Jul 2017 14:05"),
    *("Fri Jul 28 15:05:00 +0100 2017", "2017-07-28 16:05:00 Europe/Paris", "2017/07/28 14:05:00"),
]
EXPECTED_TIME = datetime(2017, 7, 28, 14, 5)


def write_test_model(directory, **options):
    _modelfile.write_model(directory / "m.npz", reference.create_model_data(**options))
    return directory / "m.npz"


def parse_predictions(line):
    reply = json.loads(line)
    entries = reply.get("predictions", []) if isinstance(reply, dict) else reply
    return [(str(entry["location"]), pytest.approx(entry["probability"])) for entry in entries]


def stringify_locations(predictions):
    return [(str(location), probability) for location, probability in predictions]


def read_last_path(text, directory, **options):
    (directory / "data.csv").write_text(text)
    paths, _ = read(directory / "data.csv", ReadOptions(**options), skip_missing=True)
    return paths.dataset.ids[paths.dataset.steps[paths.begin[-1] :]].tolist()


@pytest.mark.parametrize(("text", "location"), LOCATIONS.items())
def test_location_id_is_normalized_identically_everywhere(tmp_path, command, text, location):
    model_path = write_test_model(tmp_path)
    model, window = nextloc_min.load(model_path), [1, *[location] * (location is not None), 2]
    expected = stringify_locations(model.predict(window, 30))
    records = f"user,location\na,1\na,{text}\na,2\n"
    assert list(map(str, read_last_path(records, tmp_path))) == list(map(str, window))

    assert stringify_locations(model.predict([1, text, 2], 30)) == expected
    batch = model.predict_batch(np.array([["1", text, "2"]]), len(expected))
    assert list(map(str, batch.locations[0])) == [location for location, _ in expected]
    tracker = Tracker(model)
    tracker.update_batch(["a"] * 3, [1, text, 2])
    assert stringify_locations(tracker.predict("a", 30)) == expected
    options = ("--model", model_path, "-k", 30)
    assert (
        parse_predictions(command("predict", *options, "--json", stdin=f"1,{text},2").stdout)
        == expected
    )
    assert (
        parse_predictions(command("track", *options, stdin=records).stdout.splitlines()[-1])
        == expected
    )


def test_rounded_id_is_rejected_everywhere(tmp_path, command):
    model_path, records = write_test_model(tmp_path), "user,location\na,1.37E+18\n"
    with pytest.raises(ValueError, match="lost digits"):
        read_last_path(records, tmp_path)
    with pytest.raises(ValueError, match="lost digits"):
        nextloc_min.load(model_path).predict(["1.37E+18"])
    assert "lost digits" in command("predict", "--model", model_path, "1.37E+18").stderr
    assert "lost digits" in command("track", "--model", model_path, stdin=records).stderr


def test_decimal_among_text_ids_stays_text(tmp_path):
    ids = ["1.0", "1", "1.10", "mast"]
    assert read_last_path("user,location\n" + "".join(f"a,{i}\n" for i in ids), tmp_path) == ids
    tracker = Tracker(Model(reference.create_model_data(ids=["1", "mast"])))
    tracker.update_batch(["a"] * 4, ids)
    assert tracker.window("a") == ids


def test_minus_one_is_a_location_if_other_ids_are_negative(tmp_path):
    assert read_last_path("user,location\na,-2\na,-1\n", tmp_path) == [-2, -1]
    tracker = Tracker(Model(reference.create_model_data(ids=[-2, 5])))
    tracker.update_batch(["a", "a"], [-2, -1])
    assert tracker.window("a") == [-2, -1]


def test_user_ids_and_nullable_columns_are_normalized():
    tracker = Tracker(Model(reference.create_model_data()))
    tracker.update_batch(["7.0", " 7", 7, 7.0], pd.Series([1, np.nan, 3, 4]))
    tracker.update_batch([8] * 3, pd.array([1, pd.NA, 2], "Int64"))
    assert (len(tracker), tracker.window(7), tracker.window("8")) == (2, [1, 3, 4], [1, 2])
    with pytest.raises(ValueError, match="user is missing"):
        tracker.update("NA", 1)


def test_frame_of_records_is_rejected_as_a_batch_of_windows(compact):
    frame = pd.DataFrame({"user_id": [1, 2], "location_id": [10001, 10002]})
    with pytest.raises(ValueError, match=r"Tracker\.update_batch"):
        compact.predict_batch(frame)
    frame.columns = ["before", "now"]
    assert np.array_equal(compact.predict_batch(frame), compact.predict_batch(frame.to_numpy()))


@pytest.mark.parametrize("text", TIMES)
def test_time_gives_the_same_instant_everywhere(tmp_path, command, text):
    (tmp_path / "data.csv").write_text(f"user;time;location\na;{text};1\n")
    assert read(tmp_path / "data.csv")[1].first_time == "2017-07-28T14:05:00Z"
    # An event counts as repeated only if its time is identical.
    tracker, model_path = Tracker(Model(reference.create_model_data())), write_test_model(tmp_path)
    tracker.update("a", 1, EXPECTED_TIME)
    result = command("track", "--model", model_path, "--stats", 3,
                   stdin=f"user;time;location\na;{EXPECTED_TIME};1\na;{text};1\n")  # fmt: skip
    values = [text, *([int(text)] if text.isdigit() else [])]
    for value in values:
        tracker.update("a", 1, value)
        tracker.update_batch(["a"], [1], np.array([value]))
    assert tracker.stats()["repeated"] == 2 * len(values)
    assert json.loads(result.stderr)["repeated"] == 1


def test_time_pattern_without_a_year_gives_the_same_instant_live(tmp_path):
    (tmp_path / "data.csv").write_text("user,time,location\na,28/07 14:05,1\n")
    paths, _ = read(tmp_path / "data.csv", ReadOptions(date_format="%d/%m %H:%M"), detailed=True)
    assert TimeParser(paths.dataset.schema).parse("28/07 14:05") == 1000 * paths.dataset.seconds[0]


def test_ambiguous_number_is_accepted_only_with_evidence():
    tracker = Tracker(Model(reference.create_model_data()))
    with pytest.raises(ValueError, match="a date or a count"):
        tracker.update("a", 1, 2017072814)
    assert tracker.update_batch(["a", "a"], [1, 2], [2017072814, 2017072899]) == 2
    assert not tracker.update("a", 2, datetime(2033, 12, 1, 18, 1, 39))
    assert tracker.stats()["repeated"] == 1


def generate_table(header, format_row):
    """Return a table of 12 users, each with 96 records in four locations."""
    lines = [
        format_row(user, step, (user + step * (1 + user % 3) + step // (2 + user)) % 4)
        for user in range(12)
        for step in range(96)
    ]
    return "\n".join([header, *lines]) + "\n"


LAYOUTS = {
    "grid and slots": (
        generate_table(
            "uid,d,t,x,y",
            lambda user, step, cell: (
                f"{user},{step // 48},{step % 48},{cell},{999 if cell == 3 else 7}"
            ),
        ),
        {"step": "1h"},
    ),
    "custom column names": (
        generate_table(
            "who;Fix Time;mast",
            lambda user, step, cell: f"{user};{1_700_000_000 + 900 * step};{cell}",
        ),
        {"user": "who", "time": "fix time", "location": "mast", "step": "1h"},
    ),
    "area and cell": (
        generate_table(
            "imsi,lac,cell_id",
            lambda user, step, cell: f"{user},{10 + cell // 2}.0,{cell % 2 if step % 31 else -1}",
        ),
        {"location": "lac,cell_id"},
    ),
    "custom sentinel": (
        generate_table(
            "user,cell", lambda user, step, cell: f"{user},{1 + cell if step % 31 else 0}"
        ),
        {"missing": "0"},
    ),
    "nanoseconds from boot": (
        generate_table(
            "user,time,cell", lambda user, step, cell: f"{user},{5 * 10**13 + step * 10**9},{cell}"
        ),
        {"date_format": "nanoseconds", "step": "3s"},
    ),
    "date and clock": (
        generate_table(
            "user,date,time,cell",
            lambda user, step, cell: f"{user},2030030{4 + step // 24},{step % 24:02}1500,{cell}",
        ),
        {"step": "2h"},
    ),
    "fixes": (
        generate_table(
            "user,lat,lon",
            lambda user, step, cell: (
                f"{user},{10 + cell / 10},{20.5}" if step % 31 else f"{user},0,0"
            ),
        ),
        {"resolution": 8},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_track_parses_the_training_file_like_the_reader(tmp_path, command, layout):
    text, options = LAYOUTS[layout]
    window, times = read_last_path(text, tmp_path, **options), None
    paths = read(tmp_path / "data.csv", ReadOptions(**options), detailed=True, skip_missing=True)[0]
    if paths.dataset.seconds is not None:
        times = paths.dataset.seconds[-len(window) :].astype("datetime64[s]")
    if paths.dataset.has_exact_fixes:
        window = (paths.dataset.fixes[-len(window) :] / 1e7).tolist()
    model = train(
        tmp_path / "data.csv", tmp_path / "m.npz", iterations=4, progress=False, **options
    ).model
    result = command("track", "--model", tmp_path / "m.npz", stdin=text)
    assert not result.stderr
    assert parse_predictions(result.stdout.splitlines()[-1]) == stringify_locations(
        model.predict(window, times=times)
    )

    names, *lines = (line.replace(";", ",").split(",") for line in text.splitlines())
    events = "\n".join(json.dumps(dict(zip(names, line, strict=True))) for line in lines)
    assert command("track", "--model", tmp_path / "m.npz", stdin=events).stdout == result.stdout
    evaluation = command("evaluate", tmp_path / "m.npz", tmp_path / "data.csv", "--json")
    assert json.loads(evaluation.stdout)["unnamed"] == 0


def test_python_calls_accept_composite_locations(tmp_path):
    text, options = LAYOUTS["area and cell"]
    (tmp_path / "data.csv").write_text(text)
    model = train(tmp_path / "data.csv", tmp_path / "m.npz", iterations=4, **options).model
    assert model.predict([(10, 1), ["11.0", 0]]) == model.predict(["10:1", "11:0"])
    tracker = Tracker(model)
    tracker.update_batch(["a"] * 3, pd.DataFrame({"lac": [10, 10, 11], "cell": [0, -1, 1]}))
    assert tracker.window("a") == ["10:0", "11:1"]
    with pytest.raises(ValueError, match="1 of this model's 2 parts"):
        tracker.update("a", 1)

    model = Model(reference.create_model_data(ids=[], rule=StepRule(resolution=7)))
    assert model.predict([(10.1, 20.1)])[0][0] == h3.latlng_to_cell(10.1, 20.1, 7)
    with pytest.raises(ValueError, match="not a latitude"):
        model.predict([(400.17, 20.1)])


def parse_live_time(directory, names, fields, **options):
    events = EventParser(
        Tracker(nextloc_min.load(write_test_model(directory))), ReadOptions(**options)
    )
    events.parse_row(f"user,location,{names}")
    return events.parse_row(f"a,1,{fields}").time_ms


@pytest.mark.parametrize(
    ("names", "fields", "options", "hours"),
    [
        ("day", "3", {}, 72),
        ("date", "1980000000", {}, 550_000),
        ("hour", "30", {"time": "hour"}, 30),
        ("t", "24", {"slot_length": "5min"}, 2),
        ("date,hour", "1970-01-02 00:00:00+08:00,9", {}, 25),
    ],
)
def test_live_numbers_have_the_same_unit_as_in_files(tmp_path, names, fields, options, hours):
    expected = _kernel.pack_local_time(hours * 3_600_000, 8 * 3600 * ("+08:00" in fields))
    assert parse_live_time(tmp_path, names, fields, **options) == expected


@pytest.mark.parametrize(
    ("names", "fields", "message"),
    [
        ("date,hour", "2030-03-04 08:15:00,8", "has a time of day"),
        ("month,day,hour", "7,28,14", "day of the month"),
        ("time_ms", "2000", "milliseconds"),
    ],
)
def test_times_that_the_reader_rejects_are_rejected_live(tmp_path, names, fields, message):
    with pytest.raises(ValueError, match=message):
        parse_live_time(tmp_path, names, fields)


def test_time_that_overflows_a_float_is_an_invalid_line(command):
    result = command("track", stdin=json.dumps({"user": "a", "location": 1, "time": 10**400}))
    assert "is not a time" in result.stderr
