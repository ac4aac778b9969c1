"""Partition directories, unsupported formats, lists, and a model's schema."""

import bz2
import gzip
import io
import lzma
import os
import tarfile
import threading
import zipfile
from glob import glob
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers.input_files import (
    RECORDS,
    decode_paths,
    format_changchun,
    pad_day,
    parse_paths,
    write_file,
)

from nextloc_min.data.ingest.records import Records
from nextloc_min.data.reader import ReadOptions, read
from nextloc_min.errors import DataError
from nextloc_min.schema.record_schema import RecordSchema
from nextloc_min.schema.step_rule import StepRule


def write_table(name, **columns):
    write_file("", name)
    frame = pd.DataFrame(columns)
    frame.to_parquet(name) if name.endswith(".parquet") else frame.to_csv(name, index=False)
    return name


def read_paths(data, schema=None, **options):
    return decode_paths(read(data, ReadOptions(**options), schema=schema)[0])


for_each_file_format = pytest.mark.parametrize("file_name", ["part.parquet", "part.csv"])


@for_each_file_format
def test_partitions_are_columns(file_name):
    for user, date, locations in [(7, 2, [1, 2]), (7, 10, [3, 4]), (8, 2, [5, 6])]:
        write_table(
            f"set/user={user}/day={date}/{file_name}", time=["08:00", "19:00"], location=locations
        )
    for data in ("set", f"set/*/*/{file_name}", "set/user=*", sorted(glob(f"set/*/*/{file_name}"))):
        assert read_paths(data) == [[1, 2, 3, 4], [5, 6]]
    assert read_paths("set/user=7") == [[1, 2, 3, 4]]
    assert read_paths(f"set/user=8/day=2/{file_name}", day="day") == [[5, 6]]


@for_each_file_format
def test_partition_values_are_url_decoded(file_name):
    for time, value in enumerate(["a%2Fb%20c", "__HIVE_DEFAULT_PARTITION__", "007"]):
        write_table(f"set/cell%20id={value}/{file_name}", user=[1], day=[time])
    assert read_paths("set") == [["a/b c"], ["007"]]


@for_each_file_format
@pytest.mark.parametrize("parent", ["location=paris", "user=me", "time=now", "x=1/y=2"])
def test_partitions_above_the_data_set_are_ignored(file_name, parent):
    file = write_table(
        f"{parent}/set/{file_name}", uid=[1, 2], ts=[10**9] * 2, lat=[10, 11], lon=[20, 21]
    )
    for data in (file, f"{parent}/set", f"{parent}/set/*", [file, file]):
        paths, summary = read(data)
        assert (len(paths), len(paths.dataset.ids), summary.unused_columns) == (2, 2, [])


@for_each_file_format
def test_file_column_takes_precedence_over_a_partition(file_name):
    write_table(f"set/user=7/{file_name}", User=["007", "x"], location=[1, 2])
    assert read_paths("set") == [[1], [2]]


def test_empty_header_and_invalid_rows_are_detected_in_a_partition():
    write_file("time,location\n1,5\n,\ntime,location\n2,6\n", "set/user=7/a.csv")
    paths, summary = read("set", ReadOptions(date_format="seconds"))
    assert decode_paths(paths) == [[5, 6]]
    assert +summary.left_out == {"empty rows": 1, "repeated headers": 1}
    for row, message in [("1,2,3", "expected 2 fields"), ("soon,3", "time 'soon'")]:
        write_file(f"time,location\n1,5\n\n{row}\n", "set/user=8/a.csv")
        with pytest.raises(DataError, match=f"user=8/a.csv, line 4: {message}"):
            read("set")


def test_parquet_files_are_read_together_unless_their_types_differ(monkeypatch):
    for user in range(5):
        write_table(f"set/user={user}/a.parquet", location=[user], file_index=[3])
    write_table("set/user=5/a.parquet", location=[2.5], file_index=[3])
    file_counts, append_table = [], Records.append_table

    def count_files(records, layout):
        file_counts.append(len(layout.table.sources))
        append_table(records, layout)

    monkeypatch.setattr(Records, "append_table", count_files)
    assert read_paths("set") == [["0"], ["1"], ["2"], ["3"], ["4"], ["2.5"]]
    assert file_counts == [5, 1]


def test_geometry_column_is_not_rounded():
    class GeoFrame(pd.DataFrame):  # mimics geopandas
        def to_wkt(self, rounding_precision=6):
            digits = 15 if rounding_precision < 0 else rounding_precision
            return pd.DataFrame({"user": [1], "location": [f"{round(self.at[0, 'x'], digits)}"]})

    assert read_paths(GeoFrame({"x": [20.123456789]})) == [["20.123456789"]]


def create_zip(name):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr(name, RECORDS)
    return data.getvalue()


GPX = '<?xml version="1.0"?>\n<gpx version="1.1">\n<trkpt lat="1" lon="2"/>\n</gpx>\n'
UNSUPPORTED_FILES = [
    ("a.gpx", GPX, "GPX.*CSV"),
    ("a.txt.gz", GPX, "GPX"),
    ("a.csv", GPX.encode("utf-16"), "GPX"),
    ("a.kml", '<kml xmlns="k">\n<Placemark/>\n</kml>', "KML"),
    ("a.xml", "<rows>\n  <row><user>1</user></row>\n</rows>", "XML"),
    ("a.json", '\ufeff{\n "locations": [\n {"lat": 1, "lon": 2}]}', "JSON"),
    ("a.json", '[\n {"user": 1, "location": 2}\n]', "JSON"),
    ("a.jsonl", '{"user": 1, "time": 5, "location": 2}\n' * 2, "JSON"),
    ("a.txt", "[1, 2, 3]\n[2, 3]\n", "JSON"),
    ("a.zip", create_zip("a.csv"), "a zip archive.*extract"),
    ("a.parquet", create_zip("a.csv"), "a zip archive"),
    ("a.xlsx", create_zip("[Content_Types].xml"), "a workbook.*CSV"),
    ("a.tar.gz", tarfile.TarInfo("a.csv").tobuf(), "a tar archive"),
    ("a.csv", gzip.compress(b"1"), "a gzip archive"),
    ("a.csv.bz2", bz2.compress(b"1"), "a bzip2 archive"),
    ("a.csv.xz", lzma.compress(b"1"), "an xz archive"),
]


@pytest.mark.parametrize(
    ("name", "data", "message"), UNSUPPORTED_FILES, ids=range(len(UNSUPPORTED_FILES))
)
def test_unsupported_format_is_named_under_any_options(name, data, message):
    write_file(data, f"set/{name}")
    for options in ({}, {"path_per_line": True}, {"columns": "location", "encoding": "latin-1"}):
        with pytest.raises(DataError, match=f"{name} is {message}"):
            read_paths(f"set/{name}", **options)


def test_unsupported_format_in_a_directory_is_named():
    write_file(GPX, "set/a.gpx")
    with pytest.raises(DataError, match="is GPX"):
        read("set")


@pytest.mark.parametrize("header", ["<USER>\t<LOCATION>", "[user]\t[location]", "{user}\tplace"])
def test_header_with_brackets_is_not_xml_or_json(header):
    assert parse_paths(f"{header}\n1\t5\n") == [[5]]


def test_pipe_is_read_without_seeking():
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_text, args=[RECORDS], daemon=True).start()
    assert read_paths("pipe") == [[7, 0], [9, 7]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("user,time,location\n1,1,5\nalice,1700000000,clinic,x\n", "line 3: .* 3 fields.*found 4"),
        ("user,time,location\n1,1,5\nalice,clinic\n", "line 3: .* 3 fields.*found 2"),
        ('user,time,location\n1,1,5\nalice,2,"clinic"x\n', "line 3: .*a quote"),
        ("alice,1700000000,clinic\n", "no header"),
        pytest.param(
            "user,time,location\n1,1,5\nalice,2,clinic" + "x" * 3_000_000 + "\n", "", id="long"
        ),
    ],
)
def test_errors_do_not_quote_whole_records(text, message):
    with pytest.raises(DataError, match=message or "data.csv") as error:
        parse_paths(text)
    assert "alice" not in str(error.value)
    assert "clinic" not in str(error.value)


def test_sentinels_apply_to_lists_lines_and_changchun_hours():
    rows = [[1, -1, 2, 2147483647, 3, 9, 4]]
    lines = {"data": write_file(" ".join(map(str, rows[0]))), "path_per_line": True}
    for arguments in ({"data": rows}, {"data": np.array(rows, float)}, lines):
        assert read_paths(**arguments) == [[1], [2], [3, 9, 4]]
        assert read_paths(**arguments, missing="9") == [[1], [2], [3], [4]]
    hours = write_file(format_changchun(pad_day(5), pad_day(6, -1, 6), pad_day(7, 9, 7)))
    assert read_paths(hours, missing=9) == [pad_day(5)]
    for data in (rows, hours, write_file(RECORDS, "records.csv")):
        assert read(data, ReadOptions(missing=9))[0].dataset.schema.missing[-2:] == ("-1", "9")


def test_model_sentinels_apply_by_default():
    schema = read([[1, 2]], ReadOptions(missing=0))[0].dataset.schema
    assert read_paths(write_file(RECORDS), schema) == [[7], [9, 7]]
    assert read_paths([[1, 0, 2, 3, 4]], schema, missing=3) == [[1], [2], [4]]


def test_model_columns_are_used_if_present():
    file = write_file("who,when,zone,other\n1,02/01/2030,5,8\n1,01/02/2030,6,9\n")
    options = ReadOptions(user="who", time="when", location="zone", date_format="%d/%m/%Y")
    schema = read(file, options)[0].dataset.schema
    assert read_paths(file, schema) == [[5, 6]]
    assert read_paths(file, schema, location="other", date_format="month-first") == [[9, 8]]
    assert read_paths(write_file("WHO,When,Zone\n1,2030-02-01,6\n1,2030-01-02,5\n"), schema) == [
        [5, 6]
    ]
    assert read_paths(write_file(RECORDS), schema) == [[7, 0], [9, 7]]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("user,day,slot,location\n1,0,1,5\n1,0,4,6\n", {"slot_length": "1h"}),
        ("user,time,location\n1,1,5\n1,4,6\n", {"slot_length": "1h"}),
        ("user,time,location\n1,0,5\n1,10800000,6\n", {"date_format": "milliseconds"}),
        ("user,time,location\n1,45000,5\n1,45000.125,6\n", {"date_format": "excel"}),
        ("user,time,location\n1,1,5\n1,1.125,6\n", {"date_format": "days"}),
        ("user,time,location\n1,20300304080000,5\n1,20300304110000,6\n", {}),
        ("user,date,time,location\n1,20300304,080000,5\n1,20300304,110000,6\n", {}),
        (
            "user,time,location\n1,04/03/2030 08:00,5\n1,04/03/2030 11:00,6\n",
            {"date_format": "day-first"},
        ),
    ],
)
def test_model_time_format_is_applied(text, options):
    rule = StepRule.from_options("1h")
    training_paths, training_summary = read(write_file(text), ReadOptions(**options), rule)
    paths, summary = read(write_file(text), rule=rule, schema=training_paths.dataset.schema)
    assert decode_paths(paths) == decode_paths(training_paths) == [[5, 5, 5, 6]]
    assert training_summary.first_time == summary.first_time


def test_model_with_composite_ids_requires_every_part():
    schema = RecordSchema({"user": ["user"], "location": ["lac", "cell_id"]})
    assert read_paths(write_file("user,cell_id,lac\n1,5,1\n1,5,2\n"), schema) == [["1:5", "2:5"]]
    assert read_paths([["1:5", "2:5"]], schema) == [["1:5", "2:5"]]
    for data in (write_file("user,cell_id\n1,5\n"), [[5, 6]]):
        with pytest.raises(DataError, match=r"consist of the columns lac,cell_id.*--location"):
            read_paths(data, schema)


def test_model_location_column_disables_the_area_check():
    file = write_file("user,lac,cell_id\n1,1,5\n1,2,5\n")
    schema = read(file, ReadOptions(location="cell_id"))[0].dataset.schema
    assert read_paths(file, schema) == [[5, 5]]
