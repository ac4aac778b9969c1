"""`predict` and `track` refuse input that they would misread, and each remedy works."""

import json
import re
import shlex
from pathlib import Path

import pytest
from helpers.contract import run_command
from helpers.directories import FIXTURES

MODEL_OPTIONS = ("--model", FIXTURES / "compact-1.npz")
ROWS = [f"u{i % 3},{1_700_000_000 + 1200 * i},{10001 + i % 4}\n" for i in range(60)]
RECORDS = "user,time,location\n" + "".join(ROWS)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.delenv("NEXTLOC_MODEL", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("options", [MODEL_OPTIONS, ()])
def test_predict_refuses_a_file_and_names_commands_that_read_it(command, options):
    Path("my records.csv").write_text(RECORDS)
    result = command("predict", *options, "my records.csv")
    assert result.returncode == 1 and not result.stdout
    evaluate, track = map(shlex.split, re.findall("`nextloc-min (.*?)`", result.stderr))
    assert command(*evaluate).returncode == 0 and Path("out.csv").exists()
    replies = command(*track[:-2], stdin=Path(track[-1]).read_text()).stdout
    assert replies.count('"predictions"') == len(ROWS)
    assert command("predict", *options, '["my records.csv"]').returncode == 0
    assert command("predict", *options, "absent.parquet").returncode == 1


@pytest.mark.parametrize("options", [MODEL_OPTIONS, ()])
@pytest.mark.parametrize(
    "table",
    [
        RECORDS,
        "\ufeffIMSI;Cell ID\n1;10001\n",
        "a,41.1496,-8.611\n",
        "a\t2024-05-01 12:00\t10001\n",
        "a,01/05/2024,10001\n",
        ROWS[0],
        '{"user": "a", "location": 10001}\n',
    ],
    ids=range(7),
)
def test_predict_refuses_a_table(command, options, table):
    result = command("predict", *options, stdin=table)
    assert result.returncode == 1 and not result.stdout and "nextloc-min track" in result.stderr


@pytest.mark.parametrize(
    "window",
    [
        "home work station tower",
        "x y t d",
        "1700000000 25000000000 1700000001",
        "7.0 8.00 1.1 1.2",
        '["2024-05-01", "user", "time"]',
        ",".join(["10001"] * 100),
    ],
    ids=range(6),
)
def test_predict_accepts_windows_that_resemble_tables(command, window):
    Path("work").mkdir()
    assert command("predict", stdin=window).returncode == 0
    assert command("predict", *window.split()).returncode == 0


def test_predict_survives_deeply_nested_brackets(command):
    result = command("predict", "-k", 1, stdin="(" * 50_000 + "7" + ")" * 50_000)
    assert result.returncode == 0 and result.stdout.startswith("7\t")


@pytest.mark.parametrize(
    "rows",
    [
        "user,time,location\na,2024-05-01 12:00,10001\n",
        "user,location,time\na,10001,2024-05-01 12:00\n",
        "a,10001,1700000000\n",
    ],
)
def test_track_refuses_a_total_row(command, rows):
    stdin = rows + 'Total,,9151\n{"stats": true}\n'
    _, total_reply, stats_reply = command("track", stdin=stdin).stdout.splitlines()
    assert "remove" in json.loads(total_reply)["error"]
    assert json.loads(stats_reply)["stats"]["users"] == 1


@pytest.mark.parametrize(
    ("invalid_input", "hint", "valid_input"),
    [
        ("time,cell,who\n0,1,a", "--user", "--user who"),
        ("time,cell\n0,1", "add a column named user", "time,cell,user\n0,1,a"),
        ("user,time,where\na,0,1", "--location", "--location where"),
        ("user,cell,tower\na,1,2", "choose one with --location", "--location tower"),
        ("user,hour,cell\na,8,1", "--time none", "--time none"),
        ("user,hour,cell\na,8,1", "with --time", "--time hour"),
        ("user,n,hour,cell\na,3,8,1", "with --day", "--day n"),
        ("user,lac,cell\na,1,2", "--location lac,cell", "--location lac,cell"),
        ("user,lac,cell\na,1,2", "only the cell column", "--location cell"),
        ("user,lat,lon\na,41,8", "in a column such as location", "user,location\na,1"),
        ('{"user": "a", "where": 1}', "name it with", "--location where"),
        ('{"user": "a", "time": 0}', 'with "at"', '{"user": "a", "at": 0}'),
        ("a,1700000000,7", "user,time,location", "user,time,location\na,1700000000,7"),
        ("a,5,7,8", "send a header", "user,time,location,n\na,5,7,8"),
        ("a,1\0", "remove the NUL", "a,1"),
    ],
)
def test_each_hint_of_track_works(command, invalid_input, hint, valid_input):
    result = command("track", stdin=invalid_input)
    message = json.loads(result.stdout.splitlines()[0])["error"]
    assert hint in message
    assert set(re.findall(r"--[\w-]+", message)) <= set(run_command("track", "-h").split())
    if valid_input.startswith("--"):
        result = command("track", *valid_input.split(), stdin=invalid_input)
    else:
        result = command("track", stdin=valid_input)
    assert result.returncode == 0 and "predictions" in json.loads(result.stdout)
