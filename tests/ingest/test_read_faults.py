"""Damaged or unusual input is read correctly, counted or refused, but never silently misread."""

import re
import struct

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers.input_files import decode_paths, parse_paths, read_texts, write_file

from nextloc_min.data.reader import ReadOptions, read
from nextloc_min.errors import DataError

LOG = "user,cell,time\nu,5,2031-05-06 07:00:00\nu,6,2031-05-06 07:00:09\n"


def test_last_line_that_is_truncated_at_any_character_is_dropped():
    line = "u,777,2031-05-06 07:00:18"
    truncated_lines = [line[:length] for length in range(1, len(line))] + ['u,"7', "u,7,\0\0"]
    paths, summary = read_texts(*(LOG + text for text in truncated_lines))
    assert paths.dataset.ids.tolist() == [5, 6]
    assert summary.records == 2 * len(truncated_lines)
    assert summary.left_out["incomplete last lines"] == len(truncated_lines)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (LOG + "u,7,2031-05-06 07:00:18", [5, 6, 7]),
        ("user,cell\nu,10\nu,11\nu,9", [10, 11, 9]),
        ('user,cell\nu,a\nu,"b\nc"', ["a", "b\nc"]),
    ],
)
def test_complete_last_line_needs_no_newline(text, expected):
    assert parse_paths(text) == [expected]


def test_few_rows_without_a_user_are_dropped_and_counted():
    rows = "user,time,lat,lon\n" + "".join(f"7,{10**9 + i},10,20\n" for i in range(57))
    rows += ",1000000005,11,21\nNA,1000000006,12,22\n ,,,9151\n"
    paths, summary = read_texts(rows, detailed=True)
    assert (summary.records, summary.steps, summary.locations) == (57, 57, 1)
    assert (summary.users, +summary.left_out) == (1, {"rows without a user": 3})
    assert paths.dataset.fixes.shape == (57, 2)
    with pytest.raises(DataError, match=r"line 59: the user is missing \(3 more"):
        read_texts(rows + ",1000000007,10,20\n")
    with pytest.raises(DataError, match="line 2: the user is missing"):
        read_texts("user,cell\n,5\n")


def test_each_file_is_a_user():
    names = "a/ue.csv", "b/ue.csv", "b/ue.tsv.gz", "b/NA.csv", "b/other.csv"
    files = [write_file(f"cell,rsrp\n{cell},1\n", name) for cell, name in enumerate(names)]
    paths, _ = read(files, ReadOptions(user_from="file"))
    assert decode_paths(paths) == [[0], [3], [1], [2], [4]]
    assert paths.dataset.user_ids[-1] == "other"


@pytest.mark.parametrize(
    ("area", "cell"), [("lac_a", "cell_id_a"), ("firstTac", "firstCi"), ("lac1", "ci1")]
)
def test_selected_id_in_several_areas_adds_a_note(area, cell):
    text = f"user,lac_b,{area},{cell}\nu,3,1,5\nu,4,2,5\n"
    (note,) = read_texts(text, location=cell)[1].notes
    assert f"--location {area},{cell} " in note
    assert parse_paths(text, location=f"{area},{cell}") == [["1:5", "2:5"]]


POINT_BYTES = struct.pack("<BIdd", 1, 1, 20.5, 10.25)


@pytest.mark.parametrize(
    ("value", "format_name"),
    [
        *((pair, "coordinate pairs") for pair in ("[20.5, -10.25]", "(10.5 20.5 3.0)", "1.5/2.5")),
        *((pair, "coordinate pairs") for pair in ("10.5°, 20.5°", "geo:1.5,2.5", "1.5N 2.5W")),
        (POINT_BYTES.hex(), "WKB"),
        (POINT_BYTES, "WKB"),
        (struct.pack(">BIIdd", 0, 0x20000001, 4326, 20.5, 10.25).hex().upper(), "WKB"),
        ('{"type": "Point", "coordinates": [20.5, 10.25]}', "GeoJSON"),
    ],
)
def test_coordinates_are_not_read_as_ids(value, format_name):
    with pytest.raises(DataError, match=f"'location' contains {format_name}"):
        read(pl.DataFrame({"user": [1], "location": [value]}))


@pytest.mark.parametrize("value", ["10.0.0.1", "1.5", "[3, 4]", "0" * 48, "1.5:2.5"])
def test_ids_that_resemble_coordinates_are_ids(value):
    assert parse_paths(f"user;location\nu;{value}\n") == [[value]]


@pytest.mark.parametrize("row", ["431000,4582000", "-8238310.2,4970071.6", "12,200000"])
def test_projected_coordinates_are_rejected(row):
    with pytest.raises(DataError, match="projected coordinate"):
        parse_paths(f"user,x,y\nu,{row}\n")


@pytest.mark.parametrize("pattern", ["2031-05-06 07:0{}:00", "190000000{}", "06May2031 07:0{} EST"])
def test_unrecognized_time_column_in_order_is_rejected(pattern):
    with pytest.raises(DataError, match="--time seen"):
        parse_paths(f"user,seen,cell\nu,{pattern.format(1)},5\nu,{pattern.format(2)},6\n")


def test_unnamed_datetime_index_is_not_ignored():
    frame = pd.DataFrame({"user": 1, "cell": [6, 5]}, pd.to_datetime(["2031-05-07", "2031-05-06"]))
    with pytest.raises(DataError, match="--time index"):
        read(frame)
    assert decode_paths(read(frame, ReadOptions(time="index"))[0]) == [[5, 6]]


@pytest.mark.parametrize(
    ("header", "row", "positions", "unused"),
    [
        ("lon,lat", "20,10", "lat,lon", []),
        ("geom", "POINT (20 10)", "geom", []),
        ("geom", "POLYGON EMPTY", None, ["geom"]),
    ],
)
def test_summary_reports_position_columns(header, row, positions, unused):
    _, summary = read_texts(f"user,cell,{header}\nu,5,{row}\n")
    assert (summary.columns.get("positions"), summary.unused_columns) == (positions, unused)


def test_wifi_columns_are_fallback_aliases():
    assert parse_paths("Client,AP\nc,hall\n") == [["hall"]]
    assert parse_paths("user,client,ap,cell\nu,c,hall,5\nu,d,hall,6\n") == [[5, 6]]


LARGE_IDS = [2**53 + 1, None, 2**53 + 3]


@pytest.mark.parametrize(
    ("create_frame", "ids"),
    [
        (pd.DataFrame, pd.array(LARGE_IDS, "Int64")),
        (pd.DataFrame, pd.array(LARGE_IDS, "int64[pyarrow]")),
        (pd.DataFrame, pd.Categorical.from_codes([0, -1, 1], LARGE_IDS[::2])),
        (pl.DataFrame, pl.Series(LARGE_IDS)),
        (pl.DataFrame, pl.Series(LARGE_IDS, dtype=pl.Int128)),
        (pa.table, pa.array(LARGE_IDS)),
    ],
)
def test_nullable_ids_are_exact(create_frame, ids):
    paths, _ = read(create_frame({"user": [1] * 3, "location": ids}))
    assert paths.dataset.ids.tolist() == LARGE_IDS[::2]


@pytest.mark.parametrize("column", ["user", "location"])
def test_inexact_and_binary_id_columns_are_rejected(column):
    frame = pd.DataFrame({"user": [1, 2**24 - 1], "location": [1, 2**24 - 1]}, dtype="float32")
    assert read(frame)[0].dataset.ids.tolist() == [1, 2**24 - 1]
    frame[column] += 1
    frame.to_parquet("float.parquet")
    pl.from_pandas(frame).cast({column: pl.Int128}).write_parquet("binary.parquet")
    frames = frame.astype("category"), frame.astype("Float32"), pl.from_pandas(frame)
    for data in (frame, *frames, frame.to_numpy(), "float.parquet", "binary.parquet"):
        with pytest.raises(DataError, match=r"(lost digits|binary); export"):
            read(data)


@pytest.mark.parametrize("dtype", ["Float64", object])
def test_null_position_is_missing(dtype):
    degrees = pd.Series([pd.NA, 10.5], dtype=dtype)
    frame = pd.DataFrame({"user": 1, "cell": [5, 6], "lat": degrees, "lon": degrees})
    positions = read(frame, detailed=True)[0].dataset.positions
    assert (positions == 105_000_000).tolist() == [[False, False], [True, True]]


@pytest.mark.parametrize(
    "ids", [("0A1B", "0a1b"), ("caf\u00e9", "cafe\u0301"), ("12", "\uff11\uff12")]
)
def test_variants_of_an_id_add_a_note(ids):
    frame = pd.DataFrame({"user": [*ids, "z"], "location": [*ids, "z"]})
    for data, note_count in ((frame, 2), ([[*ids, "z"]], 1)):
        assert len(re.findall("2 ids, such as", str(read(data)[1]))) == note_count


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("é" * 129 + ",1,2", "258 bytes"),
        (f"u,{'a' * 128},{'b' * 128}", "257 bytes"),
        ("u,a\0b,2", "NUL"),
    ],
    ids=["user", "joined location", "NUL"],
)
def test_invalid_id_is_rejected_with_its_line(row, message):
    with pytest.raises(DataError, match=f"line 3: .*{message}"):
        parse_paths(f"user,lac,ci\n{'u' * 256},1,2\n{row}\n", location="lac,ci")


@pytest.mark.parametrize("header", ["cell,note", "note,cell"])
@pytest.mark.parametrize("prefix", ["x", "POINT (1 "])
def test_long_fields_take_linear_time(header, prefix):
    """A quadratic regular expression would take hours."""
    text = f"user,{header}\nu,{prefix}{'1' * 1_000_000},5\n"
    if header.startswith("cell"):
        with pytest.raises(DataError, match="bytes; expected at most"):
            parse_paths(text)
    else:
        assert parse_paths(text) == [[5]]


def test_short_last_id_without_a_newline_is_kept():
    rows = [f"u,{location}" for location in [*["home", "work"] * 5, "gym"]]
    assert read_texts("\n".join(["user,location", *rows]))[1].records == 11
