"""Each bind_* function returns create_call(fixtures, size), which returns the function to time."""

import contextlib
import io
import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from call_fixtures import START_TIME

from nextloc_min import Tracker, cli


def bind_window(call):
    def create_call(fixtures, location_count):
        model = fixtures.get_model(location_count)
        windows = itertools.cycle(fixtures.get_windows(location_count))
        return lambda: call(model, next(windows))

    return create_call


def bind_history(convert, call=lambda model, window, times: model.predict(window)):
    def create_call(fixtures, step_count):
        model = fixtures.get_model()
        window = convert(np.resize(fixtures.get_windows()[0], step_count))
        times = convert(START_TIME + 60 * np.arange(step_count))
        return lambda: call(model, window, times)

    return create_call


def bind_batch(call):
    def create_call(fixtures, window_count):
        model, windows = fixtures.get_model(), fixtures.generate_batch(window_count)
        times = START_TIME + 60 * np.arange(windows.size).reshape(windows.shape)
        return lambda: call(model, windows, times)

    return create_call


def bind_model(call):
    def create_call(fixtures, location_count):
        model, path = fixtures.get_model(location_count), fixtures.get_model_path(location_count)
        return lambda: call(model, path)

    return create_call


def bind_user(call):
    def create_call(fixtures, user_count):
        tracker, events = fixtures.get_tracker(user_count), fixtures.generate_events(user_count)
        users, locations = (itertools.cycle(column.tolist()) for column in events)
        return lambda: call(tracker, next(users), next(locations))

    return create_call


def bind_all_users(call):
    def create_call(fixtures, user_count):
        tracker, events = fixtures.get_tracker(user_count), fixtures.generate_events(user_count)
        snapshot_path = fixtures.build_path("state")
        tracker.save(snapshot_path)
        return lambda: call(tracker, events, snapshot_path)

    return create_call


def bind_batch_update(has_new_users):
    def create_call(fixtures, user_count):
        model = fixtures.get_model()
        tracker = Tracker(model)
        batches = itertools.cycle([fixtures.generate_events(user_count) for _ in range(2)])
        tracker.update_batch(*next(batches))
        return lambda: (Tracker(model) if has_new_users else tracker).update_batch(*next(batches))

    return create_call


def bind_command(template, format_stdin=lambda fixtures, size: ""):
    """`template` may contain {default_model}, {model}, {data}, {city}, {size} and {output}."""

    def create_call(fixtures, size):
        factories = {
            "default_model": lambda _: fixtures.get_model_path(),
            "model": fixtures.get_model_path,
            "data": fixtures.get_records,
            "city": fixtures.write_city,
        }
        paths = {key: create(size) for key, create in factories.items() if f"{{{key}}}" in template}
        stdin_path, run_indices = Path(fixtures.build_path("stdin")), itertools.count()
        stdin_path.write_text(format_stdin(fixtures, size))

        def run_command():
            output_path = fixtures.build_path(f"{template.split()[0]}-{size}-{next(run_indices)}")
            with (
                open(stdin_path) as sys.stdin,
                open(os.devnull, "w") as null_file,
                contextlib.redirect_stdout(null_file),
                contextlib.redirect_stderr(io.StringIO()) as stderr,
            ):
                status = cli.main(template.format(size=size, output=output_path, **paths).split())
            assert not status, f"nextloc-min {template} failed: {stderr.getvalue()}"

        return run_command

    return create_call


def create_startup_call(fixtures, location_count):
    command = [sys.executable, "-m", "nextloc_min", "info", fixtures.get_model_path(location_count)]
    return lambda: subprocess.run(command, check=True, capture_output=True)


def format_windows(fixtures, window_count):
    windows = fixtures.generate_batch(window_count).tolist()
    return "".join(" ".join(map(str, window)) + "\n" for window in windows)


def format_events(fixtures, event_count):
    events = zip(*fixtures.generate_events(event_count), strict=True)
    return "".join(f"{user},{location}\n" for user, location in events)
