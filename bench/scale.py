"""Memory and throughput of a large tracker, of `track`, and of long runs. Linux only.

python bench/scale.py MODEL [--users N] [--history N] [--events N]
                            [--only user,tracker,track,life]

Events are simulated: random walks over the model's locations. Needs only the base install.
"""

import argparse
import multiprocessing
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import models
import numpy as np

import nextloc_min

BATCH_SIZE = 100_000
SHORT_HISTORY_LENGTH = 16  # of the UE history information that a base station receives
FIRST_USER_ID = 460_000_000_000_000  # 15 digits, like an IMSI
USER_ORDER_SHIFT = 7919  # per step; any large number works


def read_memory_mb(field="VmRSS", pid="self"):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def fill_tracker(tracker, user_count, step_count):
    """Add `step_count` timed steps for each user. Return the seconds spent in the tracker."""
    locations, rng = np.array(tracker.model.locations), np.random.default_rng(0)
    slot_seconds = tracker.model.rule.slot or 3600
    user_order, seconds = rng.permutation(user_count), 0.0
    for step in range(step_count):
        for start in range(0, user_count, BATCH_SIZE):
            # The order differs at each step, so that memory access is random, as with real events.
            users = (user_order[start : start + BATCH_SIZE] + step * USER_ORDER_SHIFT) % user_count
            indices = (users + 2 * rng.geometric(0.3, len(users)) + step % 2) % len(locations)
            times = (slot_seconds * (step + rng.random(len(users)))).astype("datetime64[s]")
            events = FIRST_USER_ID + users, locations[indices], times
            start_time = time.perf_counter()
            tracker.update_batch(*events)
            seconds += time.perf_counter() - start_time
    return seconds


def measure_bytes_per_user(model_path, user_count, step_count):
    """Return the process's growth per user, which includes the allocator's overhead."""
    model = nextloc_min.load(model_path)
    # The warm-up excludes one-time allocations.
    fill_tracker(nextloc_min.Tracker(model, capacity=1), min(user_count, BATCH_SIZE), 1)
    initial_mb, tracker = read_memory_mb(), nextloc_min.Tracker(model)
    fill_tracker(tracker, user_count, step_count)
    return 1e6 * (read_memory_mb() - initial_mb) / user_count


def report_user_memory(args):
    model, user_count = nextloc_min.load(args.model), min(args.users, 5 * BATCH_SIZE)
    step_type = "timed" if "times" in model.info()["uses"] else "untimed"
    for step_count in (model.window, min(SHORT_HISTORY_LENGTH, model.window)):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            size = pool.apply(measure_bytes_per_user, (args.model, user_count, step_count))
        print(f"{user_count:,} users with {step_count} {step_type} steps: {size:,.0f} bytes each")


def report_tracker(args):
    model = nextloc_min.load(args.model, threads=2)
    step_count = min(args.history or model.window, model.window)
    initial_mb, tracker = read_memory_mb(), nextloc_min.Tracker(model, history=step_count)
    seconds = fill_tracker(tracker, args.users, step_count)
    start_time = time.perf_counter()
    load = tracker.expected_load()
    print(
        f"{len(tracker):,} users with {step_count} steps each: "
        f"{read_memory_mb('VmHWM') - initial_mb:.0f} MB at the peak\n"
        f"{tracker.stats()['events'] / seconds:,.0f} events per second, batches of {BATCH_SIZE:,}\n"
        f"load of {sum(load.values()):,.0f} people: {time.perf_counter() - start_time:.2f} s"
    )


def write_events(file, locations, event_count):
    """Write CSV events in which each user sends about ten events and then stops."""
    rng = np.random.default_rng(0)
    for start in range(0, event_count, BATCH_SIZE):
        event_indices = np.arange(start, min(start + BATCH_SIZE, event_count))
        users = event_indices // 10 + rng.integers(1000, size=len(event_indices))
        visited = locations[(users + rng.geometric(0.3, len(users))) % len(locations)]
        times = 1_700_000_000 + event_indices // 100
        rows = zip(users.tolist(), visited.tolist(), times.tolist(), strict=True)
        file.writelines(f"u{user},{location},{seconds}\n" for user, location, seconds in rows)


def report_track_command(args):
    command = [sys.executable, "-m", "nextloc_min", "track", "--model", args.model]
    with tempfile.TemporaryFile("w+") as events_file:
        write_events(events_file, np.array(nextloc_min.load(args.model).locations), args.events)
        events_file.seek(0)
        start_time, line_count, memory_samples = time.perf_counter(), 0, []
        with subprocess.Popen(command, stdin=events_file, stdout=subprocess.PIPE) as process:
            while chunk := process.stdout.read(1 << 16):
                line_count += chunk.count(b"\n")
                if line_count > (len(memory_samples) + 0.9) * args.events / 10:
                    memory_samples.append(f"{read_memory_mb(pid=process.pid):.0f}")
    assert line_count == args.events
    print(f"track: {line_count / (time.perf_counter() - start_time):,.0f} events per second")
    print(f"  MB at each tenth of {line_count:,} events: {' '.join(memory_samples)}")


def report_memory_growth(args):
    model, memory_samples = nextloc_min.load(args.model), []
    windows = models.generate_windows(model.locations, model.window, 10_000).tolist()
    for decile in range(10):
        for index in range(args.events // 10):
            window = windows[index % len(windows)]
            if model.preset == "compact":
                window[-2] = f"new {decile} {index}"
            model.predict(window)
        memory_samples.append(f"{read_memory_mb():.1f}")
    print(f"MB at each tenth of {args.events:,} predictions: {' '.join(memory_samples)}")


REPORTS = {
    "user": report_user_memory,
    "tracker": report_tracker,
    "track": report_track_command,
    "life": report_memory_growth,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--users", type=int, default=2_066_000)
    parser.add_argument("--history", type=int, help="steps per user (default: the model's window)")
    parser.add_argument("--events", type=int, default=10_000_000)
    parser.add_argument("--only", default=",".join(REPORTS))
    args = parser.parse_args()
    for name in args.only.split(","):
        REPORTS[name](args)


if __name__ == "__main__":
    main()
