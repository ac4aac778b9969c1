"""The command line: each command's output, exit status and error messages."""

import json
import os
import subprocess
import sys

import pytest
from helpers.directories import FIXTURES
from helpers.service_clients import extract_pairs

COMPACT_PATH, PAPER_PATH = FIXTURES / "compact-1.npz", FIXTURES / "paper-1.npz"


def stringify_ids(predictions):
    """A JSON list that has one non-numeric id has only string ids."""
    return [(str(location), probability) for location, probability in predictions]


def test_simulate_train_evaluate_and_sweep_end_to_end(cli, tmp_path):
    city, model = tmp_path / "city", tmp_path / "model.npz"
    assert "simulated" in cli("simulate", "-o", city, "--locations", 30, "--paths", 300).stdout
    options = "--iterations 60 --hidden 50% --window 4 --min-people 1"
    result = cli("train", city, "-o", model, *options.split())
    assert "validation accuracy" in result.stderr and "300 paths" in result.stderr
    assert "split by path" in result.stdout and "unseen" in result.stdout
    info = json.loads(cli("info", model, "--json").stdout)
    assert (info["locations"], info["window"], info["hidden"]) == (30, 4, 15)
    assert f"{info['parameters']:,}" in cli("info", model).stdout
    assert json.loads(cli("evaluate", model, city, "--json").stdout)["targets"] == 300 * 23
    assert json.loads(cli("inspect", city, "--json").stdout)["paths"] == 300
    result = cli("sweep", city, "-o", tmp_path / "sweep", "--window", "1,2", "--iterations", 5)
    assert "window 2" in result.stdout


def test_predict_accepts_arguments_or_input_lines(cli, compact):
    result = cli("predict", "--model", COMPACT_PATH, "-k", 2, "--json", 10001, "the gym")
    expected = stringify_ids(compact.predict([10001, "the gym"], 2))
    assert extract_pairs(json.loads(result.stdout)) == expected
    assert not result.stderr
    windows = '\ufeff10001 10002\r\n10003, a "gym"'
    result = cli("predict", "--model", COMPACT_PATH, "--json", stdin=windows)
    expected = [compact.predict([10001, 10002]), stringify_ids(compact.predict([10003, 'a "gym"']))]
    assert [extract_pairs(json.loads(line)) for line in result.stdout.splitlines()] == expected


def test_built_in_model_prints_a_notice(cli, monkeypatch):
    monkeypatch.delenv("NEXTLOC_MODEL", raising=False)
    result = cli("predict", "home", "home")
    assert "built-in" in result.stderr and result.stdout.startswith("home\t0.")
    assert not cli("predict", "home", env=os.environ | {"NEXTLOC_MODEL": str(COMPACT_PATH)}).stderr


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        (["info", "absent.npz"], "", "absent.npz: No such file"),
        (["info", __file__], "", "not a usable"),
        (["predict", "--model", COMPACT_PATH], "", "empty"),
        (["predict", "--model", COMPACT_PATH, "-k", 0, 1], "", "-k is 0"),
        (["predict", "--model", COMPACT_PATH], b"1\ncaf\xe9\n", "line 2: the line is not UTF-8"),
        (["predict", "--model", PAPER_PATH], "10001\n", "line 1: the window has 1"),
        (["track", "--model", COMPACT_PATH, "--idle", "soon"], "", "give a duration"),
        (["evaluate", COMPACT_PATH, "absent.csv"], "", "absent.csv"),
        (["simulate", "-o", "unused", "--paths", 5], "", "--paths is 5; expected at least"),
    ],
)
def test_invalid_input_prints_one_error_line(cli, arguments, stdin, message):
    result = cli(*arguments, stdin=stdin)
    assert result.returncode == 1 and message in result.stderr
    assert len(result.stderr.splitlines()) == 1


def test_track_replies_to_each_event_and_continues_after_invalid_lines(cli, compact):
    lines = [
        "a,10001",
        "nonsense",
        '{"user": 7, "location": "gym"}',
        "{broken",
        "a, 2024-05-01 12:00, 10002",
        "x" * 3_000_000,
        '{"user": ' + "[" * 100_000,
        '"a",10002',
        '{"user": "a", "forget": true}',
        "a,10003",
    ]
    result = cli("track", "--model", COMPACT_PATH, stdin="\n".join(lines))
    replies = [json.loads(line) for line in result.stdout.splitlines()]
    error_numbers = [2, 4, 5, 6, 7]
    assert [number for number, reply in enumerate(replies, 1) if "error" in reply] == error_numbers
    valid_replies = [reply for reply in replies if "error" not in reply]
    assert valid_replies.pop(3) == {"user": "a", "forgotten": True}
    assert [reply["user"] for reply in valid_replies] == ["a", 7, "a", "a"]
    windows = [[10001], ["gym"], [10001, 10002], [10003]]
    expected = [compact.predict(window) for window in windows]
    expected[1] = stringify_ids(expected[1])
    assert [extract_pairs(reply["predictions"]) for reply in valid_replies] == expected
    warning, *errors = result.stderr.splitlines()
    assert "have no times" in warning
    assert [line.split(":")[1] for line in errors] == [f" line {n}" for n in error_numbers]
    assert result.returncode == 0


def test_track_applies_a_header_and_returns_paging_lists(cli, compact):
    events = "Timestamp,IMSI,Cell ID\n3600,a,10001\n0,a,10005\n7200,a,10002\n"
    options = ("--coverage", 0.95, "-k", 3, "--stats", 4)
    result = cli("track", "--model", COMPACT_PATH, *options, stdin=events)
    _, late_reply, last_reply = map(json.loads, result.stdout.splitlines())
    assert late_reply["ignored"] and json.loads(result.stderr)["late"] == 1
    assert extract_pairs(last_reply["predictions"]) == compact.candidates([10001, 10002], 0.95, 3)


def test_track_flushes_each_reply_and_exits_silently_on_a_closed_pipe():
    command = [sys.executable, "-m", "nextloc_min", "track", "--model", PAPER_PATH]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, bufsize=0, **pipes) as process:
        process.stdin.write(b"a,10001,0\n")
        assert "no full window" in json.loads(process.stdout.readline())["reason"]
        process.stdout.close()
        process.stdin.write(b"a,10002,1\n")
        assert process.wait(60) == 0 and process.stderr.read() == b""


@pytest.mark.parametrize("model_options", [["--model", COMPACT_PATH], []])
def test_predict_writes_one_line_per_input_line(command, model_options):
    equivalent_lines = [
        '"7","8","10001"',
        "[7, 8, 10001]",
        "7,8,10001,",
        "7.0 8.0 10001.0",
        "7;8|10001",
        "['7', '8', '10001']",
        "[    7     8 10001]",
        '"7" "8"  "10001"',
        ",,7\t8\t10001",
    ]
    lines = "\n".join([*equivalent_lines, "", "NA NA", "7 8 10001"])
    result = command("predict", *model_options, "--json", stdin=lines)
    *outputs, blank_output, missing_output, expected = result.stdout.splitlines()
    assert outputs == [expected] * len(equivalent_lines) and result.returncode == 0
    assert "empty" in json.loads(blank_output)["error"]
    assert "missing" in json.loads(missing_output)["error"]
    for arguments in (["7,8,10001"], ["7,", "8,", "10001"], ["7 8 10001"], ["[7,", "8,", "10001]"]):
        assert command("predict", *model_options, "--json", *arguments).stdout.strip() == expected


def test_predict_continues_after_an_invalid_window(command):
    result = command("predict", "--model", PAPER_PATH, stdin="10001\n" + "10001 " * 5)
    error_line, prediction_line = result.stdout.splitlines()
    assert error_line.startswith("no answer: the window has 1")
    assert prediction_line.startswith("10001\t")
    assert result.returncode == 1


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ("a,1700000000,7", "send a header"),
        ("a,1700000000000,gym", "send a header"),
        ("a,41.15,-8.61", "send a header"),
        ("a;10.001", "thousands separators"),
        ("a,10001,45413.5", "a spreadsheet's date"),
        ('["a", 10001]', "the line is a list"),
        ('{"user": "a",', "invalid JSON"),
        ("sep=;", "'sep=' directive"),
        ("a,5,7,8", "send a header"),
        ("user,lat,lon\na,41,8", "not trained on coordinates"),
        ('{"user": "a", "lat": 41, "lon": 8}', "not trained on coordinates"),
        ("nonsense\nmore nonsense", "no valid event"),
        ("user,time,location\na,7", "expected user,time,location"),
    ],
)
def test_track_rejects_ambiguous_or_malformed_input(command, events, message):
    result = command("track", "--model", COMPACT_PATH, stdin=events)
    assert result.returncode == 1 and message in result.stderr
    assert {tuple(json.loads(line)) for line in result.stdout.splitlines()} == {("error",)}


def test_track_accepts_common_csv_dialects(command):
    def run_track(text):
        result = command("track", "--model", COMPACT_PATH, stdin=text)
        assert not result.stderr
        return result.stdout

    plain_csv = "user,time,location\na,3600,10001\na,0,10005\na,7200,10002\n"
    quoted_csv = "".join(f'"{line}"\n' for line in plain_csv.replace(",", '","').splitlines())
    variants = [plain_csv.replace(",", separator) for separator in (";", "\t", "|", " , ")]
    variants += [plain_csv.replace("\n", end) for end in ("\r\n", "\r", ",\n", "\n,,\n")]
    variants += ["\ufeff" + quoted_csv, plain_csv.replace("user,time", "USER,Time Stamp")]
    variants += [plain_csv.replace("a,0", "\ufeffuser,time,location\na,0")]
    assert {run_track(text) for text in variants} == {run_track(plain_csv)}


def test_track_requires_location_columns_if_the_model_has_no_vocabulary(command, monkeypatch):
    monkeypatch.delenv("NEXTLOC_MODEL", raising=False)
    events = "imsi,lac,cell_id\n1,10,7\n1,20,7\n"
    assert "--location lac,cell_id" in command("track", stdin=events).stderr
    last_line = command("track", "--location", "lac,cell_id", stdin=events).stdout.splitlines()[-1]
    assert {entry["location"] for entry in json.loads(last_line)["predictions"]} == {"10:7", "20:7"}


def test_track_warns_once_if_a_slot_model_gets_no_times(command):
    result = command("track", "--model", COMPACT_PATH, stdin="a,10001\na,10002\n")
    assert result.stderr.count("have no times") == 1 and len(result.stdout.splitlines()) == 2


@pytest.mark.parametrize(("unknown_id", "id_type"), [("555", int), ("0555", str), ("gym", str)])
def test_ids_in_predict_json_have_one_type(command, unknown_id, id_type):
    result = command("predict", "--model", COMPACT_PATH, "--json", 10001, unknown_id)
    locations = [entry["location"] for entry in json.loads(result.stdout)]
    assert set(map(type, locations)) == {id_type} and id_type(unknown_id) in locations
