"""The C example on the paper's network in int8: startup time, peak memory and size.

    cmake -S csrc -B build && cmake --build build && python bench/c_footprint.py build

This needs GNU time and strip. The model and the program are in the page cache.
"""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from models import create_paper_model

from nextloc_min import _modelfile

LOCATION_COUNT = 2134


def measure_milliseconds(command):
    """Return the time from spawning `command` until its output is read."""
    read_end, write_end = os.pipe()
    start_time = time.perf_counter()
    pid = os.posix_spawn(
        command[0], command, {}, file_actions=[(os.POSIX_SPAWN_DUP2, write_end, 1)]
    )
    os.close(write_end)
    output = os.read(read_end, 4096)
    seconds = time.perf_counter() - start_time
    os.close(read_end)
    assert os.waitpid(pid, 0)[1] == 0 and output.count(b"\n") == 5
    return 1000 * seconds


def measure_peak_bytes(command):
    """Uses GNU time, because on Linux a pid's ru_maxrss starts at its parent's size."""
    process = subprocess.run(["time", "-f", "%M", *command], capture_output=True, check=True)
    return 1024 * int(process.stderr)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="CMake's build directory")
    parser.add_argument("--runs", type=int, default=500)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        model_path, library_path = Path(directory, "paper.npz"), Path(directory, "libnextloc.so")
        model_data = create_paper_model(LOCATION_COUNT, "int8")
        _modelfile.write_model(model_path, model_data)
        command = list(
            map(str, [args.build / "nextloc-predict", model_path, *model_data.locations[:5]])
        )
        peak = max(measure_peak_bytes(command) for _ in range(20))
        median, p99 = np.percentile(
            [measure_milliseconds(command) for _ in range(args.runs)], [50, 99]
        )
        subprocess.run(["strip", "-o", library_path, args.build / "libnextloc.so"], check=True)
        print(f"model file               {model_path.stat().st_size / 1e6:.2f} MB")
        print(f"time to first prediction {median:.2f} ms; 99th percentile {p99:.2f} ms")
        print(f"peak process memory      {peak / 1e6:.2f} MB")
        print(f"shared library, stripped {library_path.stat().st_size / 1e3:.0f} KB")


if __name__ == "__main__":
    main()
