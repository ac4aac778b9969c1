"""Following the hint in each of the reader's errors makes the input readable."""

import shlex

import pandas as pd
import pytest
from helpers.input_files import write_file

from nextloc_min.data.reader import read
from nextloc_min.errors import DataError

PLAIN = "user,cell\nu,5\n"
DEGREES = "user,lat,lon\nu,10.5,20.5\n"


def format_times(*times, header="time"):
    return f"user,cell,{header}\n" + "".join(f"u,5,{time}\n" for time in times)


# Each row is: the file, its options, a part of the error, and the remedy. The remedy is the
# replacement options, a corrected file (if it has a newline), or None to pass that part as options.
HINTS = [
    # The file's structure.
    ("u,1900000000,5\n", "", "--columns user,time,location", None),
    ("5 6 7\n", "", "--path-per-line", None),
    ("who,mast\nu,5\n", "", "--user, --time and --location", "--user who --location mast"),
    ("user cell\nu 5\n", "", "--separator", "--separator space"),
    (f"Title\n{PLAIN}", "--skip 1 --columns user,cell", "--skip 2", "--skip 2 --columns user,cell"),
    (f"Title\n{PLAIN}", "--skip 1 --path-per-line", "--skip 2", "--skip 2 --path-per-line"),
    ("user,cell\nu,é\n".encode("cp1252"), "", "--encoding, such as cp1252", "--encoding cp1252"),
    (PLAIN.encode("utf-16-le"), "", "--encoding utf-16-le", None),
    (PLAIN.encode("utf-16-be"), "", "or utf-16-be", "--encoding utf-16-be"),
    ("user,lat,lon\nu,10,5,20,5\n", "", "quote a field", 'user,lat,lon\nu,"10,5","20,5"\n'),
    ("n,h01,h02\n1,5,6\n", "--user n", "omit --user", ""),
    # Columns.
    ("cell,rsrp\n5,1\n", "", "--user-from file", None),
    ("user,uid,cell\nu,v,5\n", "", "choose one with --user", "--user uid"),
    ("user,cell,cell\nu,5,6\n", "", "rename all but one", "user,cell,other\nu,5,6\n"),
    ("user,a,b\nu,10,20\n", "", "--lat and --lon", "--lat a --lon b"),
    ("user,cell,who\n,5,u\n,6,u\n", "", "another column with --user", "--user who"),
    ("user,cell\nu,5\n,6\n,7\n", "", "remove such rows", PLAIN),
    # Locations.
    ("user,lac,cell\nu,1,5\nu,2,5\n", "", "--location lac,cell", None),
    ("user,lac,cell\nu,1,5\nu,2,5\n", "", "--location cell", None),
    (PLAIN, "--resolution 8", "omit --resolution", ""),
    ("user,x,y\nu,20.5,10.5\n", "", "--lat and --lon", "--lat y --lon x"),
    ("user,x,y\nu,431000,4582000\n", "", "divide metres by 500", "user,x,y\nu,862,9164\n"),
    ("user,x,y\nu,431000,4582000\n", "", "lat and lon in degrees", DEGREES),
    ("user,location\nu,10.5/20.5\n", "", "the columns lat and lon", DEGREES),
    (
        "user,location\nu,10.5/20.5\n",
        "",
        "POINT (20.1 10.1)",
        "user,location\nu,POINT (20.1 10.1)\n",
    ),
    (f"{DEGREES}u,999,999\n", "", "give it to --missing", "--missing 999"),
    (
        "user,lat,lon\nu,105000000,205000000\n",
        "",
        "latE7",
        "user,latE7,lonE7\nu,105000000,205000000\n",
    ),
    ("user,latE7,lonE7\nu,10.5,20.5\n", "", "remove E7", DEGREES),
    # Times.
    (
        format_times(0, 250),
        "",
        "--date-format: seconds, milliseconds",
        "--date-format milliseconds",
    ),
    (format_times(1, 2), "", "--time none", None),
    (format_times(5 * 10**13), "", "nanoseconds", "--date-format nanoseconds"),
    (format_times(45000), "", "--date-format excel", None),
    (format_times("01/02/2031"), "", "--date-format month-first", None),
    (format_times("2031-05-06", "2031-05-07", header="seen"), "", "--time seen", None),
    (format_times("2031-05-06", "2031-05-07", header="seen"), "", "--time none", None),
    (",user,cell\n2031-05-06,u,5\n2031-05-07,u,5\n", "", "--time ''", None),
    (format_times("2031-05-06", header="seen"), "--step 1h", "--time", "--step 1h --time seen"),
    *(
        (format_times(time), "", f"--date-format '{pattern}'", None)
        for time, pattern in [
            ("2031-05-06 07:00:00.250 EST", "%Y-%m-%d %H:%M:%S.%f EST"),
            ("05/16/2031 7:00 PM PDT", "%m/%d/%Y %I:%M %p PDT"),
            ("Tue May 06 07:00:00 CEST 2031", "%a %b %d %H:%M:%S CEST %Y"),
            ("07:15", "%H:%M"),
            ("07:15:00.5", "%H:%M:%S.%f"),
            ("7:15 pm", "%I:%M %p"),
            ("071500", "%H%M%S"),
        ]
    ),
    (format_times("2031-05-06 07:00 EST"), "", "+01:00", format_times("2031-05-06 07:00+01:00")),
    (format_times("0715"), "--slot-length hhmm", "--time none", "--slot-length hhmm --time none"),
    (format_times("2031-05-06,07:15", header="on,time"), "", "with --day", "--day on"),
    (format_times(7, header="hour"), "", "this column with --time", "--time hour"),
    (format_times("5,6,7", header="month,day,hour"), "", "select it with --day", "--day day"),
    (format_times("3,95", header="day,slot"), "", "--slot-length 15min", None),
    (format_times("310506,07:15", header="date,time"), "", "--date-format '%y%m%d'", None),
    (format_times("2031-05-06 07:20,7", header="date,hour"), "", "--time date", None),
    (format_times("3,1900000000", header="day,time"), "--day day", "--time time", None),
    (format_times("3,715", header="day,time"), "", "1min, hhmm", "--slot-length hhmm"),
    (format_times("3,715", header="day,time"), "", "--day none --date-format seconds", None),
]


@pytest.mark.parametrize(("text", "options", "hint", "remedy"), HINTS, ids=range(len(HINTS)))
def test_hint_works(command, text, options, hint, remedy):
    result = command("inspect", write_file(text), *shlex.split(options))
    assert result.returncode
    assert hint in result.stderr
    if "\n" in (remedy or ""):
        write_file(remedy)
    else:
        options = hint if remedy is None else remedy
    result = command("inspect", "data.csv", *shlex.split(options))
    assert (result.returncode, result.stderr) == (0, "")


def test_hint_for_a_frame_names_no_option_for_files():
    with pytest.raises(DataError, match="--user, or add a column named user"):
        read(pd.DataFrame({"cell": [5]}))


def test_ignored_column_needs_no_option(command):
    file = write_file("u,2031-05-07,5\nu,2031-05-06,6\n")
    assert not command("inspect", file, "--columns", "user,_,cell").returncode
