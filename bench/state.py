"""Times a large tracker's save, restore and model swap, or checks that they keep its predictions.

python bench/state.py MODEL RETRAINED [--users N] [--steps N] [--data DATA_DIR/SET]

The large tracker's events are simulated. --data, which needs [bench], replays a real test split.
"""

import argparse
import tempfile
import time
from pathlib import Path

from scale import fill_tracker

import nextloc_min
from nextloc_min import Tracker


def print_duration(label, call, *arguments):
    start_time = time.perf_counter()
    result = call(*arguments)  # referenced until after the timer is read, to exclude deallocation
    print(f"{label}: {time.perf_counter() - start_time:.2f} s", flush=True)
    del result


def replay_events(tracker, events):
    return [(tracker.update(*event), tracker.predict(event[0], 16)) for event in events]


def compare_replays(data_directory, model, retrained_model, snapshot_path):
    import real_data

    records = real_data.load_records(data_directory.parent, data_directory.name, ["test"])
    records = records.sort_values("time", kind="stable")
    events = list(zip(records.user, records.location, records.time, strict=True))
    first_half, second_half = events[: len(events) // 2], events[len(events) // 2 :]

    original, retrained = Tracker(model), Tracker(retrained_model)
    replay_events(original, first_half)
    replay_events(retrained, first_half)
    original.save(snapshot_path)
    restored, swapped = Tracker.restore(snapshot_path, model), Tracker.restore(snapshot_path, model)
    swapped.model = retrained_model
    for label, trackers in {
        "restored": (restored, original),
        "swapped": (swapped, retrained),
    }.items():
        actual, expected = (replay_events(tracker, second_half) for tracker in trackers)
        mismatch_count = sum(a != b for a, b in zip(actual, expected, strict=True))
        print(f"{label}: {mismatch_count} of {len(second_half):,} predictions differ")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs=2, metavar="MODEL")
    parser.add_argument("--users", type=int, default=1_000_000)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--data", type=Path, metavar="DATA_DIR/SET")
    args = parser.parse_args()
    model, retrained_model = map(nextloc_min.load, args.models)
    with tempfile.TemporaryDirectory() as directory:
        snapshot_path = Path(directory, "state")
        if args.data:
            return compare_replays(args.data, model, retrained_model, snapshot_path)
        tracker = Tracker(model)
        event_rate = args.users * args.steps / fill_tracker(tracker, args.users, args.steps)
        print(f"{len(tracker):,} users, at {event_rate:,.0f} events per second")
        print_duration("save", tracker.save, snapshot_path)
        print_duration("swap", setattr, tracker, "model", retrained_model)
        del tracker
        label = f"restore {snapshot_path.stat().st_size / 1e6:,.0f} MB"
        print_duration(label, Tracker.restore, snapshot_path, model)


if __name__ == "__main__":
    main()
