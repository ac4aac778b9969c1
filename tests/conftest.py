import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from helpers.directories import FIXTURES, ROOT
from hypothesis import HealthCheck, settings

import nextloc_min

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# The same noise in every run, and no secret file in the user's configuration directory.
os.environ["NEXTLOC_SECRET"] = "the secret of the test suite, which is public"

# A background job starts with SIGINT ignored, and subprocesses would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def real_data():
    directory = ROOT.parent / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the real data sets are not beside the checkout")
    return directory


@pytest.fixture
def compact():
    return nextloc_min.load(FIXTURES / "compact-1.npz")


@pytest.fixture
def paper():
    return nextloc_min.load(FIXTURES / "paper-1.npz")


@pytest.fixture(params=["compact", "paper"])
def model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def windows(model):
    rng = np.random.default_rng(0)
    return np.array(model.locations)[rng.integers(12, size=(200, model.window))]


@pytest.fixture(scope="session")
def city(tmp_path_factory):
    from nextloc_min.data.simulated_city import simulate_city

    directory = tmp_path_factory.mktemp("city")
    simulate_city(directory, location_count=40, path_count=600)
    return directory


@pytest.fixture
def cli():
    """Runs the command line in a process of its own."""

    def run(*arguments, stdin="", **options):
        command = [sys.executable, "-m", "nextloc_min", *map(str, arguments)]
        data = stdin.encode() if isinstance(stdin, str) else stdin
        process = subprocess.run(command, input=data, capture_output=True, timeout=300, **options)
        process.stdout, process.stderr = process.stdout.decode(), process.stderr.decode()
        assert "Traceback" not in process.stderr
        return process

    return run


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """As `cli`, but in this process, which is faster."""
    from nextloc_min.cli import main

    def run(*arguments, stdin=""):
        (tmp_path / "stdin").write_bytes(stdin.encode() if isinstance(stdin, str) else stdin)
        capsys.readouterr()
        with open(tmp_path / "stdin") as file:
            monkeypatch.setattr(sys, "stdin", file)
            status = main(list(map(str, arguments)))
        return subprocess.CompletedProcess(arguments, status, *capsys.readouterr())

    return run
