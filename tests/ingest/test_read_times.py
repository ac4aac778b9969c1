"""Each time format gives the correct instant, and ambiguous times are rejected."""

import os
import re
import shlex
import subprocess
import sys

import pytest
from helpers.input_files import (
    read_texts,
)

from nextloc_min.data.reader import ReadOptions, read
from nextloc_min.errors import DataError


def read_times(*times, header="time", **options):
    rows = "".join(f"1;{time};{index}\n" for index, time in enumerate(times))
    return read_texts(f"user;{header};location\n{rows}", **options)


def read_time_span(*times, **options):
    _, summary = read_times(*times, **options)
    return summary.first_time, summary.last_time


@pytest.mark.parametrize(
    "time",
    [
        *("2017-07-28T14:05:00Z", "2017-07-28 14:05", "2017-07-28T22:05:00.250+08:00"),
        *("2017-07-28 16:05+02", "2017-07-28 14:05:00 UTC", "2017-07-28 16:05:00 +0200"),
        *("2017/7/28 14:05", "2017-07-28 2:05:00 PM", "201707281405", "20170728140500"),
        *("20170728T140500Z", "1501250700", "1501250700.5", "1501250700000"),
        *("1501250700000000", "1501250700000000000", "28.07.2017 14:05", "28.07.17 14:05"),
        *("28/07/2017 14:05:00.5", "7/28/2017 2:05 PM", "7/28/17 14:05", "28-Jul-2017 14:05"),
        *("28 July 2017 14:05", "Jul 28, 2017 2:05 pm", "Fri Jul 28 15:05:00 +0100 2017"),
    ],
)
def test_time_formats_are_inferred(time):
    assert read_time_span(time)[0] == "2017-07-28T14:05:00Z"


@pytest.mark.parametrize(
    ("time", "date_format", "expected"),
    [
        ("01/02/2017 10:00", "day-first", "2017-02-01T10:00:00Z"),
        ("01/02/2017 10:00", "month-first", "2017-01-02T10:00:00Z"),
        ("17/07/28 10:00", "year-first", "2017-07-28T10:00:00Z"),
        ("42944.5", "excel", "2017-07-28T12:00:00Z"),
        ("43200", "seconds", "1970-01-01T12:00:00Z"),
        ("10:00:00", "%H:%M:%S", "1900-01-01T10:00:00Z"),
    ],
)
def test_date_format_resolves_an_ambiguous_time(time, date_format, expected):
    with pytest.raises(DataError, match=f"--date-format '?{date_format}"):
        read_time_span(time)
    assert read_time_span(time, date_format=date_format)[0] == expected


def test_row_after_the_sample_resolves_the_date_order():
    times = ["01/02/2017"] * 3000 + ["01/13/2017"]
    assert read_time_span(*times) == ("2017-01-02T00:00:00Z", "2017-01-13T00:00:00Z")


@pytest.mark.parametrize(
    ("header", "time", "options", "expected"),
    [
        ("d;t", "3;47", {}, "day 3 23:30"),
        ("start_day;start_min", "3;1088", {}, "day 3 18:08"),
        ("day;time", "3;5", {"slot_length": "15min"}, "day 3 01:15"),
        ("date;hour", "2017-07-28;14", {}, "2017-07-28T14:00:00Z"),
        ("Date;Time", "28.07.2017;2:05 PM", {}, "2017-07-28T14:05:00Z"),
        ("day;hour;timestamp", "Friday;14;1501250700", {}, "2017-07-28T14:05:00Z"),
        ("date", "2017-07-28 14:05", {}, "2017-07-28T14:05:00Z"),
        ("day", "3", {}, "day 3 00:00"),
        ("hour", "30", {"time": "hour"}, "day 1 06:00"),
        ("t", "3", {"slot_length": "5min"}, "day 0 00:15"),
        ("t", "3", {"date_format": "seconds"}, "1970-01-01T00:00:03Z"),
        ("time", "soon", {"time": "none"}, None),
    ],
)
def test_time_columns(header, time, options, expected):
    assert read_time_span(time, header=header, **options)[0] == expected


@pytest.mark.parametrize(
    ("times", "options", "message"),
    [
        (["13/01/2017", "14/01/2017", "01/15/2017"], {}, "line 4: time '01/15/2017'"),
        (["1501250700", "1501250760", "1501250820000"], {}, "line 4"),
        (["2017-07-28", ""], {}, "line 3: time '' is not a time"),
        (["1.50125E+12"], {}, "line 2"),
        (["2020-01-01 (BC)"], {}, "line 2"),
        (["infinity"], {}, "line 2"),
        (["1"], {"date_format": "dd/mm"}, "--date-format is 'dd/mm'"),
        (["0;23"], {"header": "day;slot", "step": "1h"}, "--slot-length"),
        (["0;95"], {"header": "d;t"}, "--slot-length"),
        (["14"], {"header": "hour"}, "no day column"),
        (["7;28;14"], {"header": "month;day;hour"}, "day of the month"),
        (["7;28"], {"header": "month;day"}, "day of the month"),
    ],
)
def test_invalid_times_are_rejected(times, options, message):
    with pytest.raises(DataError, match=message):
        read_time_span(*times, **options)


def test_result_is_independent_of_the_system_zone_and_locale(tmp_path):
    (tmp_path / "data.csv").write_text("user,time,location\n1,2017-03-12 02:30,5\n")
    code = "import sys; from nextloc_min.data.reader import read; print(read(sys.argv[1])[1])"
    output = subprocess.check_output(
        [sys.executable, "-c", code, tmp_path / "data.csv"],
        env={**os.environ, "TZ": "America/New_York", "LC_ALL": "th_TH.UTF-8"},
        text=True,
    )
    assert "2017-03-12T02:30:00Z" in output


def read_order(*texts, **options):
    """Return the sorted locations. In each file's text, " " ends a row and "~" is a space."""
    contents = (text.replace(" ", "\n").replace("~", " ") + "\n" for text in texts)
    paths, _ = read_texts(*contents, **options)
    return "".join(paths.dataset.ids[paths.dataset.steps])


def parse_hints(error):
    """Return the options that an error suggests, as keyword arguments."""
    matches = re.findall(r"--([a-z-]+) ('[^']+'|[\w%]+)", str(error.value))
    return [{option.replace("-", "_"): shlex.split(value)[0]} for option, value in matches]


@pytest.mark.parametrize("options", [{}, {"day": "date", "slot": "time"}, {"day": "date"}])
@pytest.mark.parametrize(
    ("evening", "morning"),
    [
        ("213000", "071500"),
        ("213000", "71500"),
        ("213000.0", "71500.0"),
        ("2130", "0715"),
        ("2130", "715"),
    ],
)
def test_date_with_a_digit_clock(evening, morning, options):
    time_span = read_time_span(
        f"20310101;{morning}", f"20301231;{evening}", header="date;time", **options
    )
    assert time_span == ("2030-12-31T21:30:00Z", "2031-01-01T07:15:00Z")


@pytest.mark.parametrize(
    ("time", "slot_length", "expected"),
    [
        ("71500", "hhmmss", "07:15:00"),
        ("71500", "1s", "19:51:40"),
        ("715", "hhmm", "07:15:00"),
        ("715", "1min", "11:55:00"),
        ("15", "hhmm", "00:15:00"),
    ],
)
def test_ambiguous_digit_clock_requires_slot_length(time, slot_length, expected):
    with pytest.raises(DataError, match=f"--slot-length .*{slot_length}"):
        read_time_span(f"20310101;{time}", header="date;time", step="1h")
    time_span = read_time_span(f"20310101;{time}", header="date;time", slot_length=slot_length)
    assert time_span[0] == f"2031-01-01T{expected}Z"


@pytest.mark.parametrize(
    ("times", "options", "message"),
    [
        (["20301231;213000123", "20310101;071500123"], {}, "does not order the days"),
        (["20301231;77400000", "20310101;26100000"], {"date_format": "milliseconds"}, "not order"),
        (["20301231;21.30.00", "20310101;07.15.00"], {"date_format": "%H.%M.%S"}, "not order"),
        (["20301231;213000", "20310101;076100"], {}, "hhmmss"),
        (["20301231;213000", "20310101;076100"], {"slot_length": "hhmmss"}, "line 3"),
        (["301231;21:30", "310101;07:15"], {}, "--date-format '%y%m%d'"),
        (["20301231;1501250700"], {"day": "date"}, "'date' would not be used"),
        (["20301231;2017-07-28 14:05"], {"slot": "time"}, "'date' would not be used"),
        (["20301231;14"], {"time": "date", "slot": "time"}, "--time and --slot"),
    ],
)
def test_date_column_is_never_silently_ignored(times, options, message):
    with pytest.raises(DataError, match=message):
        read_time_span(*times, header="date;time", **options)


def test_cumulative_time_needs_no_day():
    assert read_order("user,day,time,cell 1,3,270000,C 1,2,180000,B 1,1,100000,A") == "ABC"
    text = "user,day,time,cell 1,1,2700,B 1,2,1800,A"
    assert read_order(text, day="none", date_format="seconds") == "AB"


def test_unrecognized_date_column_is_not_ignored():
    text = "user,fix_day,time,cell 1,2031-01-01,71500,B 1,2030-12-31,213000,A"
    with pytest.raises(DataError, match="does not order the days of 'fix_day'") as error:
        read_order(text)
    use_day, ignore_day, unit = parse_hints(error)
    assert (read_order(text, **use_day), read_order(text, **ignore_day, **unit)) == ("AB", "BA")
    text = "user,born,time,cell 1,1999-01-01,9,B 1,1999-01-01,3,A 2,1998-01-01,1,C"
    assert read_order(text, **unit) == "ABC"


def test_digit_clock_without_a_date_requires_a_pattern():
    with pytest.raises(DataError, match=r"without a date.*'%H%M%S'"):
        read_time_span("000000", "213000")
    assert read_time_span("000000", "213000", date_format="%H%M%S")[1] == "1900-01-01T21:30:00Z"


def test_files_must_use_the_same_digit_clock():
    files = "user,date,time,cell 1,20310101,213000,B", "cell,user,date,time A,1,20310101,1500"
    with pytest.raises(DataError, match=r"hhmm, but .* hhmmss; choose one with --slot-length"):
        read_order(*files)
    assert read_order(*files, slot_length="hhmmss") == "AB"


@pytest.mark.parametrize("time", ["9000000000", "60000000000000", "80000000000000000"])
def test_inferred_unit_must_give_a_plausible_time(time):
    with pytest.raises(DataError, match=r"line 2: .* not a plausible time.*nanoseconds"):
        read_time_span(time)


@pytest.mark.parametrize("start", [0, 60_000, 10**9])
@pytest.mark.parametrize(
    ("unit", "per_second"),
    [("seconds", 1), ("milliseconds", 10**3), ("microseconds", 10**6), ("nanoseconds", 10**9)],
)
def test_explicit_unit_allows_any_origin(tmp_path, unit, per_second, start):
    rows = "".join(f"1,{(start + 3 * i) * per_second},{i}\n" for i in range(3))
    (tmp_path / "data.csv").write_text(f"user,time,location\n{rows}")
    assert read(tmp_path / "data.csv", ReadOptions(date_format=unit))[1].usual_gap_seconds == 3


@pytest.mark.parametrize(
    ("early", "late"),
    [
        ("2031-05-06T07:00:00Z", "2031-05-06T08:00:00Z"),
        ("1501250700", "1501250760"),
        ("1501250700000", "1501250760000"),
        ("28.07.2017~14:05", "01.08.2017~09:00"),
    ],
)
def test_unused_time_column_must_be_constant_for_each_user(early, late):
    text = f"user,seen~on,cell 1,{late},B 2,{early},C 1,{early},A"
    with pytest.raises(DataError, match="line 4: 'seen on' contains times") as error:
        read_order(text)
    assert [read_order(text, **hint) for hint in parse_hints(error)] == ["ABC", "BAC"]
    assert read_order(f"user,seen,cell 1,{late},B 2,{early},C 1,{late},A") == "BAC"
    with pytest.raises(DataError, match=r"2\.csv, line 2"):
        read_order("user,cell 1,C", f"user,seen,cell 1,{late},B", f"seen,user,cell {early},1,A")


def test_unused_time_column_must_be_constant_within_a_day():
    rows = "1,2017-07-29,1501337100,C 1,2017-07-28,1501250700,A 1,2017-07-28,1501250700,B"
    assert read_order(f"user,date,seen,cell {rows}") == "ABC"
    with pytest.raises(DataError, match="line 5: 'seen' contains times"):
        read_order(f"user,date,seen,cell {rows} 1,2017-07-28,1501250000,D")


def test_large_ids_are_not_detected_as_times():
    assert read_order("user,osm,cell 1,5200000000,A 1,1300000000,B 1,3100000000,C") == "ABC"


@pytest.mark.parametrize(
    ("zoned", "naive"),
    [
        ("2031-05-06T07:00:00+09:00", "2031-05-06~08:00:00"),
        ("2031-05-06T07:00:00Z", "2031-05-06T08:00:00"),
        ("2031-05-06~07:00:00~Asia/Tokyo", "2031-05-06"),
        ("20310506T070000Z", "20310506T080000"),
        ("16.05.2031~07:00:00~-0500", "16.05.2031~08:00:00"),
    ],
)
def test_mixed_aware_and_naive_times_are_rejected(zoned, naive):
    for majority, outlier in ((zoned, naive), (naive, zoned)):
        with pytest.raises(DataError, match=r"line 4: time .* offset from UTC, but other"):
            read_order(f"user,time,cell 1,{majority},A 1,{majority},B 1,{outlier},C")
        with pytest.raises(DataError, match=r"1\.csv has times with.*, but .*0\.csv has"):
            read_order(f"user,time,cell 1,{majority},A", f"time,user,cell {outlier},1,B")


def test_unambiguous_zones_are_accepted():
    zones = ["Z", " UTC", " GMT", "+00", " Africa/Abidjan", " Etc/UTC"]
    assert set(read_time_span(*(f"2031-05-06 07:00:00{zone}" for zone in zones))) == {
        "2031-05-06T07:00:00Z"
    }
    assert read_time_span("2031-05-06 08:00:00 Europe/London")[0] == "2031-05-06T07:00:00Z"


@pytest.mark.parametrize("date_format", [None, "%Y-%m-%d %H:%M:%S %Z"])
@pytest.mark.parametrize("zone", ["BST", "IST", "cst", "CEST"])
def test_zone_abbreviations_are_rejected(zone, date_format):
    with pytest.raises(DataError, match=r"line 3: .* Europe/London"):
        read_time_span(
            "2031-05-06 07:00:00 GMT", f"2031-05-06 07:00:00 {zone}", date_format=date_format
        )


@pytest.mark.parametrize(
    ("header", "time", "options", "expected"),
    [
        ("time", "2017-07-28 14:05", {}, ("", 0)),
        ("time", "1501250700", {}, ("", 0)),
        ("time", "1501250700000", {"date_format": "milliseconds"}, ("", 0)),
        ("time", "1501250700", {"date_format": "milliseconds"}, ("milliseconds", 0)),
        ("time", "12", {"date_format": "seconds"}, ("seconds", 0)),
        ("time", "42944.5", {"date_format": "excel"}, ("excel", 0)),
        ("time", "20170728140500", {}, ("digits", 0)),
        ("time", "28.07.17 14:05", {}, ("%d.%m.%y %H:%M", 0)),
        ("time", "1/2/2017 2:05 PM", {"date_format": "month-first"}, ("%m/%d/%Y %I:%M %p", 0)),
        ("time", "2017|209", {"date_format": "%Y|%j"}, ("%Y|%j", 0)),
        ("t", "3", {"slot_length": "5min"}, ("slots", 300)),
        ("d;t", "3;47", {}, ("days", 1800)),
        ("date;time", "20170728;14:05", {}, ("digits", 0)),
    ],
)
def test_schema_stores_the_time_format(header, time, options, expected):
    schema = read_times(time, header=header, **options)[0].dataset.schema
    assert (schema.time_format, schema.slot_length) == expected


@pytest.mark.parametrize("column", ["hour 8 20 1", "time 08:00 20:00 01:00"])
def test_two_times_of_day_are_not_added(column):
    name, first, second, third = column.split()
    rows = (
        f"1,2030-03-04~08:00,{first},A 1,2030-03-04~20:00,{second},B 1,2030-03-05~01:00,{third},C"
    )
    text = f"user,date,{name},location {rows}"
    with pytest.raises(DataError, match="--time date"):
        read_order(text)
    assert read_order(text, time="date") == "ABC"


def test_local_midnights_are_dates():
    times = "2030-03-29 23:00Z;8", "2030-04-01 22:00Z;8"
    assert read_time_span(*times, header="date;hour") == (
        "2030-03-30T07:00:00Z",
        "2030-04-02T06:00:00Z",
    )


def test_unused_clock_column_must_be_constant_within_a_day():
    text = "user,date,clock,location 1,2030-01-01,10:00,B 1,2030-01-01,9:00,A 1,2030-01-02,8:00,C"
    with pytest.raises(DataError, match="--time clock"):
        read_order(text)
    assert read_order(text, time="clock") == "ABC"
    assert read_order(text.replace("10:00", "9:00")) == "BAC"


@pytest.mark.parametrize(
    ("name", "count", "unit"),
    [
        ("time_ms", 2000, "milliseconds"),
        ("elapsedRealtimeNanos", 15 * 10**14, "nanoseconds"),
        ("time", 15 * 10**13, "nanoseconds"),
        ("time", 5 * 10**15, "nanoseconds"),
    ],
)
def test_unit_contradicted_by_the_name_or_year_is_rejected(name, count, unit):
    with pytest.raises(DataError, match=f"--date-format: .*{unit}"):
        read_time_span(count, header=name, time=name)
    assert read_time_span(count, header=name, time=name, date_format=unit)[0].startswith("1970")


@pytest.mark.parametrize("name", ["timestampMs", "TIME_MS", "status", "items"])
def test_column_name_with_a_matching_or_no_unit_is_accepted(name):
    assert read_time_span(1501250700000, header=name, time=name)[0] == "2017-07-28T14:05:00Z"


def test_explicit_unit_that_overrides_the_name_is_stored(tmp_path):
    (tmp_path / "data.csv").write_text("user,time_ms,location\n1,1501250700,5\n")
    paths, _ = read(tmp_path / "data.csv", ReadOptions(date_format="seconds"))
    _, summary = read(tmp_path / "data.csv", schema=paths.dataset.schema)
    assert summary.first_time == "2017-07-28T14:05:00Z"
