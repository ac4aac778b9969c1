"""The command handlers, each of which takes the parsed arguments.

Modules that need an extra are imported lazily, so that the base install can start.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shlex
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from nextloc_min import _kernel, _modelfile
from nextloc_min._default import BUILTIN_MODEL_PATH, MODEL_ENVIRONMENT_VARIABLE, default_model
from nextloc_min._io import format_table
from nextloc_min._modelfile.header import format_distillation
from nextloc_min._validation import (
    validate_coverage,
    validate_min_probability,
    validate_positive_integer,
    validate_result_count,
)
from nextloc_min.data.simulated_city import PAPER_LOCATION_COUNT, PAPER_PATH_COUNT, simulate_city
from nextloc_min.data.simulated_records import simulate_records, write_records
from nextloc_min.errors import format_value
from nextloc_min.model import Model, load
from nextloc_min.schema.options import ReadOptions
from nextloc_min.schema.step_rule import parse_duration
from nextloc_min.service.codec import (
    DEFAULT_RESULT_COUNT,
    clean_line,
    format_predictions,
    get_id_type,
    read_lines,
    split_fields,
)
from nextloc_min.tracker import DEFAULT_CAPACITY, Tracker
lazy from nextloc_min.data.reader import read
lazy from nextloc_min.evaluation import evaluate
lazy from nextloc_min.service.events import is_record_table
lazy from nextloc_min.service.lifecycle import (
    Service,
    ServiceOptions,
    install_signal_handlers,
    open_listener,
)
lazy from nextloc_min.service.protocol import PredictOptions
lazy from nextloc_min.service.server import EventLoop, serve_stdio
lazy from nextloc_min.studies import reproduce, sweep, tune
lazy from nextloc_min.training import train

COLUMN_OPTIONS = ("user", "time", "day", "slot", "location", "lat", "lon", "x", "y", "slot_length")
# Lower than the Python default, because a long-running service eventually reaches its capacity.
SERVICE_CAPACITY = DEFAULT_CAPACITY // 10
DEFAULT_SAVE_INTERVAL = "5min"
_SEPARATOR = re.compile(r"[,;|\t]")
_SPACE_SEPARATED_NUMBERS = re.compile(r"-?[0-9.]+( +-?[0-9.]+)+")
_DATA_FILE_SUFFIX = re.compile(r"(?i)\.([ct]sv|txt|parquet|(nd|geo)?jsonl?|xlsx?|gz|zst|zip)$")
_TABLE_CHECK_LINE_COUNT = 3  # a title or a blank line may precede the header


def is_main_process() -> bool:
    """Return whether this process prints: under torchrun, only rank 0 does."""
    return os.environ.get("RANK", "0") == "0"


def _get_keyword_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the options that were set, as keywords of the function behind the command."""
    return {
        name: value
        for name, value in vars(args).items()
        if value is not None and name not in ("run", "model", "data", "output", "json")
    }


def _load_selected_model(path: str | None) -> Model:
    """Load `--model`, or else the default model, with a notice if that is the built-in one."""
    if path is not None:
        return load(path)
    if MODEL_ENVIRONMENT_VARIABLE not in os.environ:
        print(
            "nextloc-min: using the built-in model, which ranks only the locations in the window; "
            "a trained model (--model) is more accurate",
            file=sys.stderr,
        )
    return default_model()


def _get_model_path(args: argparse.Namespace) -> str:
    return str(args.model or os.environ.get(MODEL_ENVIRONMENT_VARIABLE, BUILTIN_MODEL_PATH))


def run_train(args: argparse.Namespace) -> None:
    result = train(args.data, args.output, **_get_keyword_options(args))
    if is_main_process():
        _print_training_result(result, args.output)


def run_tune(args: argparse.Namespace) -> None:
    result = tune(args.data, args.output, **_get_keyword_options(args))
    _print_training_result(result, args.output)
    print(f"\n{result.search}")


def run_sweep(args: argparse.Namespace) -> None:
    print(sweep(args.data, args.output, **_get_keyword_options(args)))


def run_reproduce(args: argparse.Namespace) -> None:
    print(reproduce(args.data, args.output, **_get_keyword_options(args)))


def _print_training_result(result: Any, model_path: str) -> None:
    info = result.model.info()
    print(
        f"{result.report}\n\nWrote {model_path}: {info['parameters']:,} parameters in "
        f"{info['precision']}, {os.path.getsize(model_path):,} bytes.",
        *info["notes"],
        sep="\n",
    )


def run_inspect(args: argparse.Namespace) -> None:
    _, summary = read(args.data, ReadOptions(**_get_keyword_options(args)), skip_missing=True)
    print(json.dumps(summary.as_dict(), indent=2) if args.json else summary)


def run_evaluate(args: argparse.Namespace) -> None:
    report = evaluate(args.model, args.data, **_get_keyword_options(args))
    print(json.dumps(report.as_dict(), indent=2) if args.json else report)


def run_simulate(args: argparse.Namespace) -> None:
    is_city = args.kind == "city"
    for option in ("users", "days") if is_city else ("locations", "paths"):
        if getattr(args, option) is not None:
            raise ValueError(
                f"--kind {args.kind} has no --{option} option; omit it, or choose another --kind"
            )
    if is_city:
        location_count = PAPER_LOCATION_COUNT if args.locations is None else args.locations
        path_count = PAPER_PATH_COUNT if args.paths is None else args.paths
        simulate_city(args.output, location_count, path_count, args.seed)
        print(
            f"Wrote a simulated city to {args.output}: {location_count:,} locations and "
            f"{path_count:,} distinct 24-hour paths."
        )
    else:
        records = simulate_records(args.kind, args.users, args.days, args.seed)
        write_records(args.output, records)
        print(
            f"Wrote simulated {args.kind} to {args.output}: {len(records.time):,} records in "
            f"records.csv and {len(records.positions):,} locations in places.csv."
        )


def run_predict(args: argparse.Namespace) -> None:
    k = validate_result_count(DEFAULT_RESULT_COUNT if args.k is None else args.k, "-k")
    min_probability = validate_min_probability(args.least)
    model = _load_selected_model(args.model)
    separator = "\n" if args.window else "\t"

    def predict_window(window: list[Any]) -> str:
        if min_probability:
            predictions = model.candidates(window, 1, k, least=min_probability)
        else:
            predictions = model.predict(window, k)
        if args.json:
            return format_predictions(predictions, get_id_type(model))
        return separator.join([f"{location}\t{value:.4f}" for location, value in predictions])

    if not args.window:
        return _predict_input_lines(predict_window, model, args)
    for value in args.window:
        # Among other arguments, a word such as "work" is a location even if that path exists.
        is_path = os.path.exists(value) and not (args.window[1:] and value.isalnum())
        if (is_path or _DATA_FILE_SUFFIX.search(value)) and value not in map(str, model.locations):
            _reject_table(f"{value} names a file", args, value)
    _check_not_table(" ".join(args.window), model, args)
    print(predict_window(_parse_window_arguments(args.window, model)))


def _check_not_table(line: str, model: Model, args: argparse.Namespace) -> None:
    try:
        is_table = line[:1] == "{" and isinstance(json.loads(line), dict)
    except ValueError, RecursionError:
        is_table = False
    with suppress(ValueError):  # an invalid line gets its own error
        is_table |= line[:1] != "[" and is_record_table(
            list(map(str, _parse_window_line(line))), model
        )
    if is_table:
        _reject_table(f"{format_value(line)} is part of a table of records", args)


def _reject_table(reason: str, args: argparse.Namespace, path: str = "FILE") -> None:
    model_path, path = shlex.quote(_get_model_path(args)), shlex.quote(path)
    raise ValueError(
        f"{reason}, but predict takes windows of location ids, as arguments or on standard input. "
        f"For records, run `nextloc-min evaluate {model_path} {path} --predictions out.csv`, or "
        f"for CSV `nextloc-min track --model {model_path} < {path}`. If these are locations, write "
        "them as a JSON list"
    )


def _predict_input_lines(
    predict_window: Callable[[list[Any]], str], model: Model, args: argparse.Namespace
) -> None:
    """Write exactly one output line per input line, so that the two stay aligned."""
    has_prediction, first_error = False, ""
    for line_number, line in enumerate(read_lines(sys.stdin.fileno()), 1):
        if line_number <= _TABLE_CHECK_LINE_COUNT:
            _check_not_table(line.removeprefix("\ufeff").strip(), model, args)
        window = None
        try:
            window = _parse_window_line(clean_line(line).strip())
            output, has_prediction = predict_window(window), True
        except ValueError as error:
            output = json.dumps({"error": str(error)}) if args.json else f"no answer: {error}"
            # Real data has gaps, so a missing location does not affect the exit status.
            if window is None or not _is_last_location_missing(window, model):
                first_error = first_error or f"line {line_number}: {error}"
        sys.stdout.write(output + "\n")
        sys.stdout.flush()
    if first_error or not has_prediction:
        raise ValueError(
            first_error or "the window is empty; pass locations as arguments or on standard input"
        )


def _is_last_location_missing(window: list[Any], model: Model) -> bool:
    try:
        return not window or model.is_missing_location(window[-1])
    except ValueError:
        return False


def _parse_window_line(line: str) -> list[Any]:
    """Parse a bracketed list, or ids delimited by separators or spaces."""
    if (line[:1], line[-1:]) in (("[", "]"), ("(", ")")):
        try:
            return [str(item) if type(item) in (int, float) else item for item in json.loads(line)]
        except ValueError, RecursionError:  # the repr of a Python list or a numpy array
            line = line.lstrip("[( ").rstrip(")] ").replace("'", '"')
    segments = line.split('"')  # the segments at even indices are unquoted
    if not any(map(_SEPARATOR.search, segments[::2])):
        # Spaces delimit ids only if the line has no separator, so that an id may contain spaces.
        return [field for field in split_fields(line, " ")[0] if field]
    segments[::2] = [_SEPARATOR.sub(",", segment) for segment in segments[::2]]
    return split_fields('"'.join(segments).rstrip(", "), ",")[0]


def _parse_window_arguments(values: list[str], model: Model) -> list[Any]:
    """Each argument is one location, unless it has delimiters and is not a known id."""
    if values[0].startswith("[") and values[-1].endswith("]"):
        return _parse_window_line(" ".join(values))
    window: list[Any] = []
    for value in values:
        has_delimiter = _SEPARATOR.search(value) or _SPACE_SEPARATED_NUMBERS.fullmatch(value)
        is_too_long = len(os.fsencode(value)) > _kernel.MAX_ID_BYTES
        is_list = has_delimiter and (is_too_long or not model.is_known_location(value))
        window += _parse_window_line(value) if is_list else [value]
    return window


def run_info(args: argparse.Namespace) -> None:
    model = load(args.model)
    info = {**model.info(), "bytes": os.path.getsize(args.model), "kernel": model.isa}
    if args.json:
        print(json.dumps(info, indent=2))
        return
    print(
        f"{model.preset} preset in {model.precision}, {info['bytes']:,} bytes, kernel {model.isa}\n"
        f"{info['locations']:,} locations, window {model.window}, embedding {info['embedding']}, "
        f"{info['layers']} layers of {info['hidden']:,} units\n"
        f"Step rule: {model.rule}\nInputs: {', '.join(info['uses'])}\n"
    )
    parameter_counts = {**info["by_layer"], "total": info["parameters"]}
    layer_rows = [[name, f"{count:,}"] for name, count in parameter_counts.items()]
    print(format_table([["layer", "parameters"], *layer_rows]))
    if accuracy_rows := [[name, f"{value:.2%}"] for name, value in info["validation"].items()]:
        print("\n" + format_table([["validation", "top-1 accuracy"], *accuracy_rows]))
    if networks := info.get("distillation"):
        print("\n" + format_distillation(networks))
    print("", *info["notes"], sep="\n")


def run_upgrade(args: argparse.Namespace) -> None:
    model_data = _modelfile.read_model(args.model)
    _modelfile.check_model_path(Path(args.output))
    _modelfile.write_model(args.output, model_data)
    print(f"Wrote {args.output} in format {model_data.header['format']}.")


def run_track(args: argparse.Namespace) -> None:
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = lambda message, *_: _write_log(f"nextloc-min: {message}")
        signals = stack.enter_context(install_signal_handlers())
        # The socket acts as a lock from before the restore until after the final save, so that a
        # second server cannot start from a snapshot that is about to be replaced.
        listener = None if args.socket is None else stack.enter_context(open_listener(args.socket))
        options = _parse_service_options(args)  # first, so an invalid option creates no snapshot
        tracker = _create_tracker(args)
        service = Service(tracker, options, signals, _write_log)
        stack.callback(service.shut_down)
        if listener is None:
            serve_stdio(service, sys.stdin.fileno(), sys.stdout)
        else:
            service.log_message(f"listening on {args.socket}, with {len(tracker):,} users")
            EventLoop(service, listener).run_until_stopped()
    if signals.stop_signal == signal.SIGINT:
        raise KeyboardInterrupt


def _parse_service_options(args: argparse.Namespace) -> ServiceOptions:
    if args.save_every is not None and args.state is None:
        raise ValueError("--save-every requires a snapshot path; pass --state FILE")
    save_interval = DEFAULT_SAVE_INTERVAL if args.save_every is None else args.save_every
    stats_interval = (
        None if args.stats is None else validate_positive_integer(args.stats, "--stats")
    )
    return ServiceOptions(
        read_options=ReadOptions(**{name: getattr(args, name) for name in COLUMN_OPTIONS}),
        predict_defaults=PredictOptions(
            max_results=None if args.k is None else validate_result_count(args.k, "-k"),
            coverage=None if args.coverage is None else validate_coverage(args.coverage),
            min_probability=validate_min_probability(args.least),
        ),
        model_path=_get_model_path(args),
        snapshot_path=args.state,
        save_interval_seconds=parse_duration(save_interval, "--save-every"),
        stats_interval_lines=stats_interval,
    )


def _create_tracker(args: argparse.Namespace) -> Tracker:
    model = _load_selected_model(args.model)
    if args.state is not None and os.path.lexists(args.state):
        return Tracker.restore(args.state, model, args.capacity, args.idle)
    capacity = SERVICE_CAPACITY if args.capacity is None else args.capacity
    tracker = Tracker(model, capacity, args.idle)
    if args.state is not None:
        tracker.save(args.state)  # an unwritable path fails at startup instead of at shutdown
    return tracker


def _write_log(line: str) -> None:
    with suppress(OSError):  # a full disk or a closed log pipe must not stop the service
        print(line, file=sys.stderr)
