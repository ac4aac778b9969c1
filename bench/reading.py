"""Time the reader on simulated records, each size in a fresh process.

python bench/reading.py [MILLIONS ...] [--step 1h]

The files go to the temporary directory: about 330 MB for 10 million records.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import duckdb

lazy from nextloc_min.data.reader import ReadOptions, read

RECORDS_PER_USER = 1000  # as in YJMob100K
LOCATION_COUNT = 40_000


def write_records(path: Path, record_count: int) -> None:
    """Write interleaved users, as in a network's log, so that the reader has to sort."""
    user_count = max(record_count // RECORDS_PER_USER, 1)
    duckdb.sql("SET enable_progress_bar = false")
    duckdb.sql(
        f"""SELECT i * 7919 % {user_count} AS user,
            DATE '2024-01-01'
                + to_seconds(i // {user_count} * 1800 + (hash(i) % 1800)::INT) AS time,
            (hash(user) % {LOCATION_COUNT} + hash(i, 1) % 8) % {LOCATION_COUNT} AS location
        FROM range({record_count}) t(i)"""
    ).write_csv(str(path))


def measure_read(path: Path, step: str | None) -> None:
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    _, summary = read(path, ReadOptions(step=step))
    seconds = time.perf_counter() - start_time
    cpu_seconds = time.process_time() - start_cpu_time
    rss_unit_bytes = 1 if sys.platform == "darwin" else 1024
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * rss_unit_bytes / 1e9
    counts = f"{summary.records:>12,} {summary.steps:>12,}"
    print(f"{counts} {seconds:>8.1f} {cpu_seconds:>8.1f} {peak_gb:>8.2f}")


def run_in_new_process(function, *args) -> None:
    process = multiprocessing.get_context("spawn").Process(target=function, args=args)
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(f"{function.__name__} failed with status {process.exitcode}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("millions", nargs="*", type=float, default=[10, 100])
    parser.add_argument("--step", help="time slots, such as 1h")
    args = parser.parse_args()
    print(f"DuckDB {duckdb.__version__}, {os.cpu_count()} cores")
    print(f"{'records':>12} {'steps':>12} {'seconds':>8} {'CPU s':>8} {'peak GB':>8}", flush=True)
    for millions in args.millions:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "records.csv")
            run_in_new_process(write_records, path, int(millions * 1e6))
            run_in_new_process(measure_read, path, args.step)


if __name__ == "__main__":
    main()
