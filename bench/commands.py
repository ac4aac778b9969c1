"""Time the commands train and evaluate on simulated records, each in a fresh process.

python bench/commands.py [MILLIONS ...] [--iterations 300]

To time another revision, build it in place and set PYTHONPATH to its checkout.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from reading import write_records


def measure_command(directory, *arguments):
    """Return the seconds, CPU seconds and peak memory of one command, as a table row."""
    start_time, command = time.perf_counter(), [sys.executable, "-m", "nextloc_min", *arguments]
    process = subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments[0]} failed with status {os.waitstatus_to_exitcode(status)}")
    seconds, cpu_seconds = time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime
    peak_gb = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    return f"{arguments[0]:>10} {seconds:>8.1f} {cpu_seconds:>8.1f} {peak_gb:>8.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("millions", nargs="*", type=float, default=[1, 10])
    parser.add_argument("--iterations", default="300")
    args = parser.parse_args()
    rows = [f"{'records':>12} {'command':>10} {'seconds':>8} {'CPU s':>8} {'peak GB':>8}"]
    for record_count in (int(millions * 1e6) for millions in args.millions):
        with tempfile.TemporaryDirectory() as directory:
            write_records(Path(directory, "records.csv"), record_count)
            for arguments in (
                ("train", "records.csv", "-o", "model.npz", "--iterations", args.iterations),
                ("evaluate", "model.npz", "records.csv"),
            ):
                rows.append(f"{record_count:>12,} {measure_command(directory, *arguments)}")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
