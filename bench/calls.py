"""Times every public call and command, at two sizes, with integer and with text ids.

python bench/calls.py [--model MODEL --data DATA_DIR/SET] [--build DIR] [--only PATTERN]

The default vocabulary is that of --model, a compact model without a grid, queried on the test
split of --data. Without them, and for the larger sizes, the built-in model gets a synthetic one.
--build is CMake's build directory, and adds the C library's calls. Commands run in this process,
after a warm-up run that includes their imports.
"""

import argparse
import itertools
import pickle
import re
import subprocess
import tempfile
import time
from collections import deque
from pathlib import Path

import numpy as np
import pandas as pd
from call_factories import (
    bind_all_users,
    bind_batch,
    bind_batch_update,
    bind_command,
    bind_history,
    bind_model,
    bind_user,
    bind_window,
    create_startup_call,
    format_events,
    format_windows,
)
from call_fixtures import DEFAULT_LOCATION_COUNT, MAX_WINDOW_LENGTH, START_TIME, Fixtures

import nextloc_min
from nextloc_min import Tracker

BENCH_DIRECTORY = Path(__file__).parent
CITY_LOCATION_COUNT, COUNTRY_LOCATION_COUNT = 14_000, 137_000
C_WINDOW_LENGTH = 16  # kWindowLength in calls.c
MIN_ROUND_SECONDS = 0.03


def to_narrow_dtype(array):
    return array.astype(np.int32 if array.dtype.kind == "i" else bytes)


def predict_with_times(model, window, times):
    return model.predict(window, times=times)


# Each is (unit, small size, large size).
VOCABULARY_SIZES = ("locations", DEFAULT_LOCATION_COUNT, COUNTRY_LOCATION_COUNT)
CITY_SIZES = ("locations", DEFAULT_LOCATION_COUNT, CITY_LOCATION_COUNT)
WINDOW_LENGTHS = ("steps", MAX_WINDOW_LENGTH, 300_000)
BATCH_SIZES = ("windows", 8, 1024)
USER_COUNTS = ("users", 10_000, 100_000)
LARGE_USER_COUNTS = ("users", 100_000, 1_000_000)
FILE_SIZES = ("users", 30, 300)
LINE_COUNTS = ("lines", 100, 10_000)
SHORT_RUN = "--iterations 2 --batch-size 16"
BENCHMARKS = {
    "Model.predict": (VOCABULARY_SIZES, bind_window(lambda model, window: model.predict(window))),
    "Model.predict, allowed": (
        VOCABULARY_SIZES,
        bind_window(lambda model, window: model.predict(window, allowed=window[-8:])),
    ),
    "Model.predict, list": (WINDOW_LENGTHS, bind_history(np.ndarray.tolist)),
    "Model.predict, array": (WINDOW_LENGTHS, bind_history(np.asarray)),
    "Model.predict, int32 or bytes": (WINDOW_LENGTHS, bind_history(to_narrow_dtype)),
    "Model.predict, deque": (WINDOW_LENGTHS, bind_history(lambda a: deque(a.tolist()))),
    "Model.predict, Series": (
        WINDOW_LENGTHS,
        bind_history(lambda a: pd.Series(to_narrow_dtype(a).tolist())),
    ),
    "Model.predict, times in a list": (
        WINDOW_LENGTHS,
        bind_history(np.ndarray.tolist, predict_with_times),
    ),
    "Model.predict, times in an array": (
        WINDOW_LENGTHS,
        bind_history(np.asarray, predict_with_times),
    ),
    "Model.candidates, cap 16": (
        VOCABULARY_SIZES,
        bind_window(lambda model, window: model.candidates(window, cap=16)),
    ),
    "Model.candidates, least 0.001": (
        VOCABULARY_SIZES,
        bind_window(lambda model, window: model.candidates(window, 1, least=1e-3)),
    ),
    "Model.candidates, no cap": (
        CITY_SIZES,
        bind_window(lambda model, window: model.candidates(window)),
    ),
    "Model.candidates, every location": (
        CITY_SIZES,
        bind_window(lambda model, window: model.candidates(window, 1)),
    ),
    "Model.forecast, 2 steps": (
        VOCABULARY_SIZES,
        bind_window(lambda model, window: model.forecast(window, 2)),
    ),
    "Model.forecast, 3 steps": (
        VOCABULARY_SIZES,
        bind_window(lambda model, window: model.forecast(window, 3)),
    ),
    "Model.forecast, 24 steps": (
        VOCABULARY_SIZES,
        bind_window(lambda model, window: model.forecast(window, 24)),
    ),
    "Model.expected_load, one window": (
        VOCABULARY_SIZES,
        bind_window(lambda model, window: model.expected_load([window])),
    ),
    "Model.expected_load": (
        BATCH_SIZES,
        bind_batch(lambda model, rows, _: model.expected_load(rows)),
    ),
    "Model.predict_batch": (
        BATCH_SIZES,
        bind_batch(lambda model, rows, _: model.predict_batch(rows)),
    ),
    "Model.predict_batch, times": (
        BATCH_SIZES,
        bind_batch(lambda model, rows, times: model.predict_batch(rows, times=times)),
    ),
    "Model.predict_batch, one window": (
        VOCABULARY_SIZES,
        bind_window(lambda model, window: model.predict_batch([window])),
    ),
    "Model.predict_proba": (
        BATCH_SIZES,
        bind_batch(lambda model, rows, _: model.predict_proba(rows)),
    ),
    "Model.position": (
        VOCABULARY_SIZES,
        bind_window(lambda model, window: model.position(window[0])),
    ),
    "Model.info": (VOCABULARY_SIZES, bind_model(lambda model, _: model.info())),
    "Model, pickle round trip": (
        VOCABULARY_SIZES,
        bind_model(lambda model, _: pickle.loads(pickle.dumps(model))),
    ),
    "load": (VOCABULARY_SIZES, bind_model(lambda _, path: nextloc_min.load(path))),
    "default_model": (VOCABULARY_SIZES, bind_model(lambda *_: nextloc_min.default_model())),
    "predict": (
        WINDOW_LENGTHS,
        bind_history(to_narrow_dtype, lambda _, window, __: nextloc_min.predict(window)),
    ),
    "Tracker": (VOCABULARY_SIZES, bind_model(lambda model, _: Tracker(model))),
    "Tracker.predict": (USER_COUNTS, bind_user(lambda tracker, user, _: tracker.predict(user))),
    "Tracker.predict, at": (
        USER_COUNTS,
        bind_user(lambda tracker, user, _: tracker.predict(user, at=START_TIME + 3600)),
    ),
    "Tracker.candidates, cap 16": (
        USER_COUNTS,
        bind_user(lambda tracker, user, _: tracker.candidates(user, cap=16)),
    ),
    "Tracker.forecast, 3 steps": (
        USER_COUNTS,
        bind_user(lambda tracker, user, _: tracker.forecast(user, 3)),
    ),
    "Tracker.route": (USER_COUNTS, bind_user(lambda tracker, user, _: tracker.route(user))),
    "Tracker.window": (USER_COUNTS, bind_user(lambda tracker, user, _: tracker.window(user))),
    "Tracker, in and len": (
        USER_COUNTS,
        bind_user(lambda tracker, user, _: (user in tracker, len(tracker))),
    ),
    "Tracker.stats": (USER_COUNTS, bind_user(lambda tracker, *_: tracker.stats())),
    "Tracker.predict_batch, all users": (
        USER_COUNTS,
        bind_all_users(lambda tracker, events, _: tracker.predict_batch(events[0])),
    ),
    "Tracker.expected_load": (
        USER_COUNTS,
        bind_all_users(lambda tracker, *_: tracker.expected_load()),
    ),
    "Tracker, iterated": (USER_COUNTS, bind_all_users(lambda tracker, *_: list(tracker))),
    "Tracker.save": (USER_COUNTS, bind_all_users(lambda tracker, _, path: tracker.save(path))),
    "Tracker.restore": (
        USER_COUNTS,
        bind_all_users(lambda tracker, _, path: Tracker.restore(path, tracker.model)),
    ),
    "Tracker.model, assigned": (
        USER_COUNTS,
        bind_all_users(lambda tracker, *_: setattr(tracker, "model", tracker.model)),
    ),
    "Tracker, pickled": (USER_COUNTS, bind_all_users(lambda tracker, *_: pickle.dumps(tracker))),
    "Tracker.update": (
        USER_COUNTS,
        bind_user(lambda tracker, user, location: tracker.update(user, location)),
    ),
    "Tracker.forget, then update": (
        USER_COUNTS,
        bind_user(
            lambda tracker, user, location: (tracker.forget(user), tracker.update(user, location))
        ),
    ),
    "Tracker.update_batch, new users": (LARGE_USER_COUNTS, bind_batch_update(has_new_users=True)),
    "Tracker.update_batch, stored users": (
        LARGE_USER_COUNTS,
        bind_batch_update(has_new_users=False),
    ),
    "nextloc-min info, in a new process": (VOCABULARY_SIZES, create_startup_call),
    "nextloc-min info": (VOCABULARY_SIZES, bind_command("info {model}")),
    "nextloc-min upgrade": (VOCABULARY_SIZES, bind_command("upgrade {model} -o {output}")),
    "nextloc-min predict": (
        LINE_COUNTS,
        bind_command("predict --model {default_model}", format_windows),
    ),
    "nextloc-min track": (
        LINE_COUNTS,
        bind_command("track --model {default_model}", format_events),
    ),
    "nextloc-min simulate": (
        FILE_SIZES,
        bind_command("simulate -o {output} --kind phones --users {size} --days 1"),
    ),
    "nextloc-min inspect": (FILE_SIZES, bind_command("inspect {data}")),
    "nextloc-min evaluate": (FILE_SIZES, bind_command("evaluate {default_model} {data}")),
    "nextloc-min train": (FILE_SIZES, bind_command(f"train {{data}} -o {{output}} {SHORT_RUN}")),
    "nextloc-min sweep": (
        FILE_SIZES,
        bind_command(f"sweep {{data}} -o {{output}} --window 4,8 {SHORT_RUN}"),
    ),
    "nextloc-min tune": (FILE_SIZES, bind_command(f"tune {{data}} -o {{output}} {SHORT_RUN}")),
    "nextloc-min reproduce": (
        FILE_SIZES,
        bind_command(f"reproduce {{city}} -o {{output}} {SHORT_RUN}"),
    ),
}


def measure_microseconds(call):
    """Return the mean of the fastest of three rounds, or of two for a slow call."""
    round_means = []
    while len(round_means) < (2 if round_means and round_means[-1] > 10 * MIN_ROUND_SECONDS else 3):
        start_time, call_count = time.perf_counter(), 0
        while time.perf_counter() - start_time < MIN_ROUND_SECONDS:
            # The count doubles, because reading the timer costs a tenth of a tracker update.
            for _ in range(call_count + 1):
                call()
            call_count += call_count + 1
        round_means.append((time.perf_counter() - start_time) / call_count)
    return 1e6 * min(round_means)


def format_size(unit, size):
    is_default = (unit, size) == ("locations", DEFAULT_LOCATION_COUNT)
    return "default vocabulary" if is_default else f"{size:,} {unit}"


def measure_c_calls(build_directory, all_fixtures):
    """Return (name, size, [microseconds for each id type]) for each call in calls.c."""
    program, source = all_fixtures[0].build_path("calls"), BENCH_DIRECTORY / "calls.c"
    flags = ["-std=c99", "-O2", "-Wall", "-Wextra", "-Werror", f"-I{BENCH_DIRECTORY.parent}/csrc"]
    libraries = [build_directory / "libnextloc.a", "-lstdc++", "-lm", "-pthread"]
    subprocess.run(["cc", *flags, source, "-o", program, *libraries], check=True)
    sizes, rows = [(DEFAULT_LOCATION_COUNT, 10_000), (CITY_LOCATION_COUNT, 100_000)], {}
    for (location_count, user_count), fixtures in itertools.product(sizes, all_fixtures):
        windows = fixtures.get_windows(location_count)
        ids = [str(id) for window in windows for id in np.resize(window, C_WINDOW_LENGTH)]
        paths = [fixtures.get_model_path(location_count), fixtures.build_path("c-state")]
        command = [program, *paths, fixtures.id_type, str(user_count)]
        output = subprocess.check_output(command, input=" ".join(ids), text=True)
        for name, microseconds in (line.split("\t") for line in output.splitlines()):
            is_tracker = name.startswith("tracker")
            size = ("users", user_count) if is_tracker else ("locations", location_count)
            timings = rows.setdefault(f"nextloc_{name}", {}).setdefault(format_size(*size), [])
            timings.append(float(microseconds))
    return [(name, *row) for name, rows_by_size in rows.items() for row in rows_by_size.items()]


def measure_python_calls(pattern, all_fixtures):
    """Yield (name, size, [microseconds for each id type]) for the names that match `pattern`."""
    for name, ((unit, *sizes), create_call) in BENCHMARKS.items():
        for size in sizes if re.search(pattern, name) else ():
            timings = [
                measure_microseconds(create_call(fixtures, size)) for fixtures in all_fixtures
            ]
            yield name, format_size(unit, size), timings


def print_row(name, size, cells):
    print(f"{name:<40} {size:>18}", *(f"{cell:>13}" for cell in cells), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", metavar="MODEL")
    parser.add_argument("--data", type=Path, metavar="DATA_DIR/SET")
    parser.add_argument("--build", type=Path, metavar="DIR")
    parser.add_argument("--only", default="", metavar="PATTERN", help="filters the Python calls")
    args = parser.parse_args()
    if args.data and not args.model:
        parser.error("--data needs the --model that was trained on it")
    with tempfile.TemporaryDirectory() as output_directory:
        all_fixtures = [
            Fixtures(args.model, args.data, id_type, Path(output_directory))
            for id_type in ("integer", "text")
        ]
        predict = BENCHMARKS["Model.predict"][1](all_fixtures[0], DEFAULT_LOCATION_COUNT)
        predict_microseconds = measure_microseconds(predict)
        location_count = len(all_fixtures[0].get_model().locations)
        print(f"One predict, {location_count:,} locations: {predict_microseconds:.2f} µs")
        print_row("call", "size", ["integer, µs", "× predict", "text, µs", "× predict"])
        c_rows = measure_c_calls(args.build, all_fixtures) if args.build else []
        python_rows = measure_python_calls(args.only, all_fixtures)
        for name, size, timings in itertools.chain(c_rows, python_rows):
            values = [value for x in timings for value in (x, x / predict_microseconds)]
            print_row(name, size, [f"{x:,.0f}" if x >= 100 else f"{x:.3g}" for x in values])


if __name__ == "__main__":
    main()
