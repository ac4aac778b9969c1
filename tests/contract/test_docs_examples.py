"""Runs each page's Python blocks and `nextloc-min` commands, in order, on simulated data."""

import contextlib
import functools
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers.directories import FIXTURES, ROOT

from nextloc_min import training
from nextloc_min.cli import main

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]
# These examples need a data set that is not part of the project.
EXTERNAL_DATA_PATTERN = re.compile(r"yjmob100k|porto[/_]|nyc/|changchun/")
ITERATION_COUNT = 10  # of the examples that do not set it
STARTUP_TIMEOUT_SECONDS = 60


def list_examples(page):
    """Return (language, code) for each Python block and each `nextloc-min` command."""
    examples = []
    for language, code in re.findall(r"(?s)```(sh|python)\n(.*?)```", (ROOT / page).read_text()):
        commands = re.findall(r"(?m)^nextloc-min (.*)", code.replace("\\\n", ""))
        examples += [(language, part) for part in (commands if language == "sh" else [code])]
    return [example for example in examples if not EXTERNAL_DATA_PATTERN.search(example[1])]


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """The files that the examples name without creating them."""
    directory = tmp_path_factory.mktemp("examples")
    for seed, name in enumerate(["traces.csv", "next-month.csv"]):
        options = f"--kind phones --users 15 --days 3 --seed {seed}".split()
        assert main(["simulate", "-o", str(directory / "simulated"), *options]) == 0
        shutil.copy(directory / "simulated" / "records.csv", directory / name)
    training.train(directory / "traces.csv", directory / "model.npz", iterations=ITERATION_COUNT)
    shutil.copy(directory / "model.npz", directory / "retrained.npz")
    shutil.copy(FIXTURES / "timed" / "fixes-2.npz", directory / "gps.npz")
    shutil.copy(FIXTURES / "compact-1.npz", directory / "old.npz")
    (directory / "events.csv").write_text("user,time,location\na,2024-01-08T08:40,12\n")
    (directory / "windows.txt").write_text("12 340 12\n")
    return directory


def run_command(command, exit_stack):
    """Run a command. One that serves a socket keeps running until `exit_stack` closes."""
    arguments = shlex.split(command, comments=True)
    shell_command = f"exec {shlex.quote(sys.executable)} -m nextloc_min {command}"
    if "--socket" in arguments:
        server = exit_stack.enter_context(subprocess.Popen(shell_command, shell=True))
        exit_stack.callback(server.terminate)
        socket_path = Path(arguments[arguments.index("--socket") + 1])
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while not socket_path.exists():
            assert server.poll() is None and time.monotonic() < deadline
            time.sleep(0.05)
    elif "<" in arguments:
        subprocess.run(shell_command, shell=True, check=True)
    else:
        if arguments[0] in ("train", "tune") and "--iterations" not in arguments:
            arguments += ["--iterations", str(ITERATION_COUNT)]
        if arguments[0] == "tune":
            arguments += ["--minutes", "0.05"]
        assert main(arguments) == 0, command


@pytest.mark.parametrize("page", [page for page in PAGES if list_examples(page)])
def test_examples_run(page, input_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(input_directory, tmp_path / "examples"))
    short_train = functools.partial(training.train, iterations=ITERATION_COUNT)
    monkeypatch.setattr(training, "train", short_train)
    namespace = {}
    with contextlib.ExitStack() as exit_stack:
        for language, code in list_examples(page):
            if language == "python":
                exec(code, namespace)
            else:
                run_command(code, exit_stack)
