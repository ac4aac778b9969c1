"""The reader under signals, and when memory or disk space is exhausted."""

import errno
import os
import resource
import signal
import subprocess
import sys
import tempfile
import threading

import pytest
from helpers.input_files import (
    RECORDS,
    parse_paths,
    write_file,
)

from nextloc_min.cli import main
from nextloc_min.data.ingest import segmentation
from nextloc_min.data.ingest.records import Records
from nextloc_min.errors import DataError

LONG_QUERY = "SELECT sum(hash(i)) FROM range(10000000000) t(i)"


@pytest.fixture
def temporary_directory(tmp_path, monkeypatch):
    (directory := tmp_path / "temp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    monkeypatch.setenv("TMPDIR", str(directory))
    yield directory
    assert not any(directory.iterdir())


@pytest.mark.parametrize(
    ("user_count", "end", "message"),
    [
        (1, 2_200_000_000, "over 2,147,483,647 steps; give a longer --step"),
        (1, 2_000_000_000, "free memory.*give a longer --step"),
        (300, 10_000_000, "over 2,147,483,647 steps"),
    ],
)
def test_step_limit_is_checked_before_segmentation(monkeypatch, user_count, end, message):
    monkeypatch.setattr(segmentation, "_CHUNK_ROWS", 2)
    monkeypatch.setattr(segmentation, "get_available_bytes", lambda: 8 << 30)
    monkeypatch.setattr(
        segmentation._kernel, "segment_records", lambda *_: pytest.fail("segmentation ran")
    )
    rows = "".join(f"{user},0,1\n{user},{end},2\n" for user in range(user_count))
    with pytest.raises(DataError, match=message):
        parse_paths(
            f"user,time,location\n{rows}", step="1s", max_gap="30000d", date_format="seconds"
        )


def test_gaps_without_steps_do_not_count_toward_the_limit(monkeypatch):
    monkeypatch.setattr(segmentation, "get_available_bytes", lambda: 1000)
    text = "user,time,location\n1,0,5\n1,90000,6\n1,90001,\n1,99000,7\n2,99900,8\n"
    paths = parse_paths(text, step="1s", max_gap="1d", date_format="seconds")
    assert paths == [[5], [6], [7], [8]]


def test_sigint_during_a_query_exits_130(monkeypatch, capsys, temporary_directory):
    def run_long_query(records, _):
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
        records.db.execute(LONG_QUERY).fetchall()

    monkeypatch.setattr(Records, "append_table", run_long_query)
    assert main(["inspect", write_file(RECORDS)]) == 130
    assert capsys.readouterr().err == "nextloc-min: interrupted\n"
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


@pytest.mark.parametrize("call", ["main(['inspect', 'data.csv'])", "read('data.csv')"])
def test_sigterm_removes_the_temporary_directory(temporary_directory, call):
    write_file(RECORDS)
    program = f"""
import os, signal, threading
from nextloc_min.cli import main
from nextloc_min.data.reader import Records, read
def run_long_query(records, _):
    threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGTERM]).start()
    records.db.execute({LONG_QUERY!r}).fetchall()
Records.append_table = run_long_query
{call}"""
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 143


def test_application_handler_is_kept_and_any_thread_can_read(monkeypatch):
    observed, append_table = [], Records.append_table

    def record_handler(*arguments):
        observed.append(signal.getsignal(signal.SIGTERM))
        append_table(*arguments)

    monkeypatch.setattr(Records, "append_table", record_handler)
    previous_handler = signal.signal(signal.SIGTERM, print)
    try:
        parse_paths(RECORDS)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    (thread := threading.Thread(target=lambda: observed.append(parse_paths(RECORDS)))).start()
    thread.join()
    assert observed == [print, previous_handler, [[7, 0], [9, 7]]]


@pytest.mark.parametrize("row_count", [1, 30_000], ids=["the database", "the copy"])
def test_disk_full_error_while_reading_names_the_directory(cli, temporary_directory, row_count):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    result = cli(
        "inspect", write_file("user,location\n" + "1,5\n" * row_count), preexec_fn=limit_file_size
    )
    assert result.returncode == 1
    assert f"{temporary_directory} has no space" in result.stderr
    assert "TMPDIR" in result.stderr


@pytest.mark.parametrize("error_number", [errno.ENOSPC, errno.EDQUOT])
@pytest.mark.parametrize("file", [(), ("out/a.csv.tmp",)])
@pytest.mark.parametrize("call", ["os.fsync", "nextloc_min.cli.commands.simulate_city"])
def test_disk_full_error_while_writing_names_the_directory(
    monkeypatch, capsys, tmp_path, error_number, file, call
):
    def raise_os_error(*_):
        raise OSError(error_number, os.strerror(error_number), *file)

    os.mkdir("out")
    monkeypatch.setattr(call, raise_os_error)
    assert main(["simulate", "-o", "out", "--locations", "40", "--paths", "40"]) == 1
    message = capsys.readouterr().err
    assert str(tmp_path / "out") in message
    assert os.strerror(error_number).lower() in message.lower() or "full" in message
    assert "permissions" not in message
    assert "None" not in message
