"""Variants of a table give the same paths, and invalid tables give errors that name the cause."""

import gzip
import json
import random
import tempfile
from pathlib import Path

import h3
import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers.input_files import (
    RECORDS,
    decode_paths,
    format_changchun,
    pad_day,
    parse_paths,
    write_file,
)

from nextloc_min.data.ingest import records, segmentation
from nextloc_min.data.reader import ReadOptions, read
from nextloc_min.errors import DataError
from nextloc_min.schema.step_rule import StepRule


def get_h3_cell(lat, lon, resolution=9):
    return h3.latlng_to_cell(lat, lon, resolution)


COORDINATES = """user,time,lat,lon
1,2017-07-28 14:00,41.15,-8.61
1,2017-07-28 15:00,41.25,-8.62
"""
BASE_TABLES = {
    "records": (RECORDS, [[7, 0], [9, 7]]),
    "coordinates": (COORDINATES, [[get_h3_cell(41.15, -8.61), get_h3_cell(41.25, -8.62)]]),
    "changchun": (
        format_changchun(pad_day(12950), pad_day(10007, 10000)),
        [pad_day(10007, 10000), pad_day(12950)],
    ),
}


def transform_lines(transform):
    return lambda text: "\n".join(transform(text.splitlines())) + "\n"


VARIANTS = {
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "byte-order mark and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "titles": lambda text: "Location\nExported 28 July, by O'Neil,,\n\n" + text,
    "titles and semicolons": lambda text: "Traces, week 30\n" + text.replace(",", ";"),
    "empty rows": transform_lines(
        lambda lines: [*lines[:2], "", "  ", "," * lines[0].count(","), ",", *lines[2:]]
    ),
    "upper case": transform_lines(lambda lines: [lines[0].upper(), *lines[1:]]),
    "spaces": lambda text: text.replace(",", " , ").replace("\n", " \n"),
    "dotted dates": lambda text: text.replace("2017-07-28", "28.07.2017"),
    "rows reversed": transform_lines(lambda lines: [lines[0], *lines[:0:-1]]),
    "columns reversed": transform_lines(
        lambda lines: [",".join(line.split(",")[::-1]) for line in lines]
    ),
    "header repeated": transform_lines(lambda lines: [*lines[:2], lines[0], *lines[2:]]),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("layout", BASE_TABLES)
def test_text_variants_need_no_option(layout, variant):
    text, expected = BASE_TABLES[layout]
    assert parse_paths(VARIANTS[variant](text)) == expected


CELL_A, CELL_B = get_h3_cell(39.92, 116.51), get_h3_cell(39.95, 116.55)
LAYOUTS = {
    "operator": ("ECI,Timestamp,IMSI\n2,1500000060,46001\n1,1500000000,46001\n", {}, [[1, 2]]),
    "commas in a field": ("user\tlocation\tnote\n1\t5\t[1,2,3,4]\n", {}, [[5]]),
    "no times": ("uid,poi_id\nb,3\na,0\nb,1\n", {}, [[0], [3, 1]]),
    "path per line": (
        "177 172 172\n\n90  5\n",
        {"path_per_line": True},
        [[177, 172, 172], [90, 5]],
    ),
    "yjmob": (
        "uid,d,t,x,y\n0,1,0,3,4\n0,0,47,1,2\n0,1,1,999,999\n0,1,2,1,2\n",
        {"step": "30min"},
        [["x1y2", "x3y4"], ["x1y2"]],
    ),
    "staypoints": (
        "started_at,finished_at,geom,id,user_id,location_id\n"
        + "".join(
            f"2008-10-23 0{i}:00:00+00:00,2008-10-23 0{i}:30:00+00:00,POINT (1 2),{i},0,{raw_id}\n"
            for i, raw_id in enumerate(["3.0", "4.0", "", "3.0"])
        ),
        {},
        [[3, 4], [3]],
    ),
    "positionfixes": (
        "user_id;tracked_at;latitude;longitude\n"
        "1;2015-11-27T09:00:00Z;39.95;116.55\n1;2015-11-27T08:00:00Z;39.92;116.51\n",
        {},
        [[CELL_A, CELL_B]],
    ),
    "scikit-mobility": (
        "lat,lng,datetime,uid\n39.92,116.51,2008-10-23 05:53:05,001\n"
        "39.95,116.55,2008-10-23 05:53:06,1\n",
        {"name": "geolife.txt.gz"},
        [[CELL_A], [CELL_B]],
    ),
    "gowalla": (
        "7\t2010-10-19T23:55:27Z\t30.2\t-97.7\tee81ef\n7\t2010-10-18T22:17:43Z\t30.2\t-97.7\t12e3\n",
        {"columns": "user,time,lat,lon,location"},
        [["12e3", "ee81ef"]],
    ),
    "foursquare": (
        "470\t4b\t4d\tCafé\t40.7\t-74.0\t-240\tTue Apr 03 18:00:09 +0000 2012\n"
        "470\t4a\t4d\tMen's Store\t40.7\t-74.0\t-240\tMon Apr 02 18:00:09 +0000 2012\n".encode(
            "latin-1"
        ),
        {"columns": "user,location,_,_,lat,lon,_,time", "encoding": "latin-1"},
        [["4a", "4b"]],
    ),
    "libcity": (
        "dyna_id,type,time,entity_id,location\n0,trajectory,2012-04-04T23:31:31Z,0,5\n"
        "1,trajectory,2012-04-07T17:42:24Z,0,6\n",
        {"name": "nyc.dyna"},
        [[5, 6]],
    ),
    "t-drive": (
        "1,2008-02-02 15:36:08,116.51,39.92\n" * 2 + "1,2008-02-02 15:46:08,116.55,39.95\n",
        {"columns": "user,time,lon,lat"},
        [[CELL_A, CELL_B]],
    ),
    "cabspotting": (
        "39.95 116.55 0 1211033530\n39.92 116.51 0 1211033470\n",
        {"columns": "lat,lon,_,time", "separator": "space", "user_from": "file"},
        [[CELL_A, CELL_B]],
    ),
    "utf-16": (
        "user\tplace\n甲\t長春\n甲\tЮж\n".encode("utf-16"),
        {"encoding": "utf-16"},
        [["長春", "Юж"]],
    ),
    "quotes and hashes": (
        "user,location\n#1,'a\n#1,b'\n#1,\"c,\nd\"\n",
        {},
        [["'a", "b'", "c,\nd"]],
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_public_data_set_layouts(layout):
    text, options, expected = LAYOUTS[layout]
    assert parse_paths(text, **options) == expected


def test_geolife_directories_are_users():
    preamble = "Geolife trajectory\nWGS 84\nAltitude is in Feet\nReserved 3\n0,2,255,My Track\n0\n"
    for name, location, time in [
        ("000/Trajectory/a.plt", "39.95,116.55", "2008-10-24,02:53:04"),
        ("000/Trajectory/b.plt", "39.92,116.51", "2008-10-23,12:53:04"),
        ("001/Trajectory/a.plt", "39.92,116.51", "2008-10-23,02:53:04"),
    ]:
        write_file(f"{preamble}{location},0,492,39744.1,{time}\n", f"Data/{name}")
    options = ReadOptions(columns="lat,lon,_,_,_,date,time", skip=6, user_from="folder")
    assert decode_paths(read("Data/*/Trajectory/*.plt", options)[0]) == [[CELL_A, CELL_B], [CELL_A]]


def test_each_file_in_a_mixed_directory_is_read_once():
    write_file("user,location\n1,5\n", "in/a.csv")
    write_file("LOCATION;USER\n6;1\n", "in/b.tsv.gz")
    pd.DataFrame({"user": [1], "location": [7.0]}).to_parquet("in/c[1].parquet")
    write_file("user,location\n1,8\n", "in/sub/d.csv")
    write_file("about", "in/README.md")
    paths, summary = read(["in", Path("in/a.csv")])
    assert decode_paths(paths) == [[5, 6, 7, 8]]
    assert summary.as_dict()["left_out"] == {"files of other types in a folder": 1}


def test_changchun_drops_incomplete_and_duplicate_paths():
    write_file(
        format_changchun(pad_day(12950), pad_day(10007, 0, 13402), pad_day(10000)),
        "Day-3-mobility.txt",
    )
    write_file(format_changchun(pad_day(12950)), "Day-4-mobility.txt")
    paths, summary = read("Day-*-mobility.txt")
    assert decode_paths(paths) == [pad_day(10000), pad_day(12950)]
    assert paths.dataset.ids.tolist() == [10000, 12950]
    assert (paths.dataset.rule, paths.has_person_ids) == (StepRule.from_options("1h"), False)
    assert +summary.left_out == {"paths with a missing hour": 1, "paths identical to another": 1}


@pytest.mark.parametrize(
    ("raw_ids", "expected", "dtype"),
    [
        (["9223372036854775806", "-2", "3.0", "1e+05"], [2**63 - 2, -2, 3, 100_000], np.int64),
        (["18446744073709551615", "18446744073709551614"], [2**64 - 1, 2**64 - 2], np.uint64),
        (["18446744073709551615", "-2"], [2**64 - 1, -2], object),
        (["18446744073709551616", "1"], ["18446744073709551616", "1"], object),
        (["0012", "12", "12.0"], ["0012", "12", "12"], object),
        (["1.10", "1.1", "3.0"], ["1.10", "1.1", "3.0"], object),
        (["-1", "-2"], [-1, -2], np.int64),
    ],
)
def test_ids_keep_their_exact_values(raw_ids, expected, dtype):
    paths, _ = read(write_file("user,location\n" + "".join(f"1,{raw_id}\n" for raw_id in raw_ids)))
    assert decode_paths(paths) == [expected]
    assert (paths.dataset.ids.tolist(), paths.dataset.ids.dtype) == (sorted(set(expected)), dtype)


def test_non_integer_id_among_integers_adds_a_note():
    _, summary = read(write_file("user,location\n1,5\n1,6\nTotal,11\n"))
    assert "user column, 1 of 2 ids are not integers, such as 'Total'" in summary.format_brief()
    assert "such as '10.007'" in str(read(write_file("user;location\n1;10.007\n"))[1])


def test_names_cannot_inject_sql():
    name, column = "it's [a]*;--.csv", 'x"); DROP TABLE records; --'
    write_file("user,location\n1,9\n", "it's a;--.csv")
    header = 'user,"{}"\n'.format(column.replace('"', '""'))
    assert parse_paths(header + "1,');--\n", name, location=column) == [["');--"]]
    frame = pd.DataFrame({"user": [1], column: [4]})
    assert decode_paths(read(frame, ReadOptions(location=column))[0]) == [[4]]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("user,uid,location\n1,1,1\n", {}, "user column is ambiguous: 'user' and 'uid'.*--user"),
        ("user,Location,location\n1,1,1\n", {}, "'Location' and 'location'"),
        ("id,location\n1,1\n", {}, "no user column.*--user"),
        ("user,zone\n1,1\n", {}, "no location column.*--location"),
        (RECORDS, {"user": "who"}, "no column 'who' for --user"),
        ("1,2\n3,4\n", {}, "no header.*--columns.*--path-per-line"),
        (RECORDS, {"columns": "user,time,location"}, "has a header"),
        (RECORDS, {"path_per_line": True}, "has a header"),
        ("user,lat,lon\n1,41,5,8,5\n", {}, "line 2.*decimal comma"),
        ("user location\n1 2\n", {}, "--separator"),
        ("user,location\n1,Café\n".encode("latin-1"), {}, "not utf-8.*--encoding"),
        (RECORDS.encode("utf-16-le"), {}, "--encoding"),
        (RECORDS, {"encoding": "nonesuch"}, "--encoding is 'nonesuch'"),
        ("origin, destination, weight\n1,2,3\n", {}, "origin-destination"),
        ("user,location\n", {}, "contains no records"),
        ("", {}, "contains no records"),
        ("user,location\n1,\n", {}, "no path is left"),
        ("Title\nuser,location\n1,5\n\n1,6,7\n", {}, "data.csv, line 5: expected 2 fields"),
        ("user,time,location\n1,1,5\n1,2\n1,3,5\n", {}, "line 3: expected 3 fields"),
        ('user,location\n1,5\n1,"6\n1,7\n', {}, "line 3"),
        ('user,location\n\n1,"a\nb"\n \n,\n,5\n,6\n', {}, "line 7: the user is missing"),
        ("user,location\n1,5\n1.37E+18,5\n", {}, "line 3: the id '1.37E.18' .* lost digits"),
        (RECORDS.replace("15:00", "25:00"), {}, "line 3: time '2017-07-28 25:00' is not a time"),
        (COORDINATES.replace("41.25", "116.5"), {}, "line 3: lat '116.5' is not in degrees"),
        ("user,x,y\n1,1,2\n1,116.5,39.9\n", {}, "line 3: x '116.5'.*--lat and --lon"),
        (
            format_changchun(pad_day(1), pad_day(1, "x", 2)),
            {},
            "line 3: 'x' is not a location number",
        ),
        (format_changchun(pad_day(1)), {"step": "2h"}, "slots of 1h"),
        ("user,location\n1,5\n", {"step": "1h"}, "no time column"),
        (RECORDS, {"resolution": 8}, "H3 cells at resolution 8.*--lat"),
        ("not parquet", {"name": "a.parquet"}, "truncated or invalid Parquet file"),
    ],
)
def test_errors_name_the_cause(text, options, message):
    with pytest.raises(DataError, match=message):
        parse_paths(text, **options)


@pytest.mark.parametrize("row", ["1,2,3,4", "1,soon,3", ",2017-07-28,3\n,2017-07-28,3"])
def test_error_names_the_file_and_line_of_an_invalid_row(row):
    files = [
        write_file("location,user,time\n1,1,2017-07-28\n", "a.csv"),
        write_file(RECORDS, "b.csv"),
    ]
    files.append(write_file(f"Title\n{RECORDS}\n{row}\n", "c.csv.gz"))
    with pytest.raises(DataError, match=r"c\.csv\.gz, line 8"):
        read(files)


def test_incompatible_absent_and_truncated_files_are_rejected():
    with pytest.raises(DataError, match="files of one kind"):
        read([write_file(RECORDS, "a.csv"), write_file("user,location\n1,5\n", "b.csv")])
    with pytest.raises(DataError, match="no such data file"):
        read("nothing*.csv")
    Path("cut.csv.gz").write_bytes(gzip.compress(RECORDS.encode())[:-12])
    with pytest.raises(DataError, match="truncated or corrupt gzip file"):
        read("cut.csv.gz")


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_pandas_and_polars_frames(frame):
    times = pd.date_range("2020-01-01", periods=4, freq="h", tz="Asia/Tokyo").to_pydatetime()
    table = {"User": ["a"] * 4, "time": list(times)[::-1], "cell": [3.0, float("nan"), 5.0, 4.0]}
    paths, summary = read(frame(table))
    assert decode_paths(paths) == [[4, 5], [3]]
    assert summary.first_time == "2019-12-31T15:00:00Z"


def test_pandas_index_is_read_as_columns():
    frame = pd.DataFrame({"user": [1, 1], "time": [2, 1], "location": [5, 6]}).set_index("time")
    assert decode_paths(read(frame, ReadOptions(date_format="seconds"))[0]) == [[6, 5]]


def test_pandas_objects_are_not_rounded():
    locations = pd.Series([1] * 9998 + [2.5, 1], dtype=object)
    frame = pd.DataFrame({"user": 1, "location": locations, "unused": pd.Period("2020")})
    assert read(frame.set_index("user", drop=False))[0].dataset.ids.tolist() == ["1", "2.5"]


def test_paths_in_memory():
    assert decode_paths(read(np.array([[0, 2.0], [3, np.nan]]))[0]) == [[0, 2], [3]]
    paths, _ = read([[857, "857", 2], [], ["b"]], rule=StepRule.from_options(moves=True))
    assert decode_paths(paths) == [["857", "2"], ["b"]]
    assert not paths.has_person_ids
    for invalid_data in ([1, 2, 3], np.zeros((2, 2, 2)), None, [[1], "a.csv"]):
        with pytest.raises(DataError, match="not a list of ids"):
            read(invalid_data)


def test_model_rule_is_applied_and_conflicts_are_rejected():
    coarse_rule = StepRule.from_options(moves=True, resolution=3)
    assert parse_paths(COORDINATES, rule=coarse_rule) == [[get_h3_cell(41.15, -8.61, 3)]]
    assert parse_paths(RECORDS, rule=StepRule.from_options("30min"), step="30m") == [
        [7, 7, 0],
        [9, 9, 9, 7],
    ]
    assert read(write_file(COORDINATES))[0].dataset.rule == StepRule(resolution=9)
    with pytest.raises(DataError, match="--step contradicts"):
        parse_paths(RECORDS, rule=StepRule.from_options("30min"), step="1h")
    with pytest.raises(DataError, match="trained on location ids"):
        parse_paths(COORDINATES, rule=StepRule())


def test_result_is_independent_of_chunking_and_row_order(monkeypatch):
    monkeypatch.setattr(segmentation, "_CHUNK_ROWS", 5)
    monkeypatch.setattr(records, "_BATCH_ROWS", 7)
    chunks, create_chunk = [], segmentation.RecordChunk
    monkeypatch.setattr(
        segmentation, "RecordChunk", lambda *fields: chunks.append(fields) or create_chunk(*fields)
    )
    batches, iterate_batches = [], records.Records.iterate_batches
    monkeypatch.setattr(
        records.Records,
        "iterate_batches",
        lambda self: batches.append(list(iterate_batches(self))) or batches[-1],
    )
    lengths = {2: 20, 10: 1, 11: 3, 30: 9}
    rows = [
        f"{user},{10**9 + i},{user},{i + 1}\n" for user in lengths for i in range(lengths[user])
    ]
    random.Random(0).shuffle(rows)
    paths, _ = read(write_file("user,time,lat,lon\n" + "".join(rows)))
    assert decode_paths(paths) == [
        [get_h3_cell(user, i + 1) for i in range(count)] for user, count in lengths.items()
    ]
    assert paths.people.tolist() == [0, 1, 2, 3]
    assert (len(chunks), len(batches[-1])) == (3, 5)


def test_step_limit_error_has_a_hint(monkeypatch):
    monkeypatch.setattr(segmentation, "MAX_STEPS", 100)
    with pytest.raises(DataError, match="over 100 steps; give a longer --step"):
        parse_paths(RECORDS, step="1s", max_gap="1d")


def test_temporary_files_are_removed(tmp_path, monkeypatch):
    (tmp_path / "temp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))
    parse_paths(RECORDS)
    with pytest.raises(DataError):
        parse_paths(RECORDS + "bad\n")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["data.csv", "temp"]


def test_inspect_reports_the_summary(command):
    extra_rows = "2,2017-07-28 10:30,7\n2,2017-07-28 11:30,7\n2,2017-07-28 12:00,NA\n"
    arguments = "inspect", write_file(RECORDS + extra_rows), "--max-gap", "2h"
    summary = json.loads(command(*arguments, "--json").stdout)
    expected = {
        "records": 7,
        "users": 2,
        "paths": 2,
        "locations": 3,
        "first_time": "2017-07-28T09:00:00Z",
        "last_time": "2017-07-28T15:00:00Z",
        "usual_gap_seconds": 3600,
        "stay_share": 1 / 3,
        "left_out": {"records without a location": 1, "repeated records": 1},
    }
    assert {name: summary[name] for name in expected} == expected
    assert "usual gap  1h\n" in command(*arguments).stdout
