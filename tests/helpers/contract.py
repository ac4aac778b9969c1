"""Collects the public interface and the golden outputs that tests/contract compares.

To record them after an intended change, run `python -m helpers.contract` in tests/.
"""

import contextlib
import inspect
import io
import json
import pkgutil
import re
import subprocess
import sys
import tempfile
from annotationlib import Format
from pathlib import Path

import numpy as np

import nextloc_min
from helpers.directories import FIXTURES, ROOT
from nextloc_min import _kernel, _modelfile
from nextloc_min.cli import main

GOLDEN_DIRECTORY = FIXTURES / "golden"
TIMED_MODEL_PATH = FIXTURES / "timed" / "fixes-2.npz"
COMMANDS = (
    *("inspect", "train", "evaluate", "tune", "sweep", "reproduce"),
    *("simulate", "predict", "info", "track", "upgrade"),
)
PUBLIC_CALLABLES = (
    *("nextloc_min:load", "nextloc_min:predict", "nextloc_min:default_model"),
    *("nextloc_min:Tracker", "nextloc_min.data.reader:read", "nextloc_min.data.reader:ReadOptions"),
    *("nextloc_min.training:train", "nextloc_min.evaluation:evaluate"),
    *("nextloc_min.studies:tune", "nextloc_min.studies:sweep", "nextloc_min.studies:reproduce"),
)
FEATURE_FIELDS_BY_GOLDEN_NAME = {
    "codes": "codes",
    "steps": "step_features",
    "candidates": "candidate_features",
    "geography": "geography_features",
    "fixes": "fix_features",
    "ages": "ages",
    "shares": "priors",
}


def run_command(*arguments):
    """Run the command line in this process, and return its standard output."""
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        assert main(list(map(str, arguments))) == 0
    return output.getvalue()


def list_parameters(function):
    """Return "name" or "name=default" for each parameter, with its index if it is positional."""
    parameters = inspect.signature(function, annotation_format=Format.STRING).parameters.values()
    return [
        (f"{index}:" if parameter.kind == parameter.POSITIONAL_OR_KEYWORD else "")
        + parameter.name
        + (f"={parameter.default!r}" if isinstance(parameter.default, int | float | str) else "")
        for index, parameter in enumerate(parameters)
    ]


def collect_signatures():
    signatures = {name: list_parameters(pkgutil.resolve_name(name)) for name in PUBLIC_CALLABLES}
    signatures["nextloc_min"] = nextloc_min.__all__
    model = nextloc_min.load(TIMED_MODEL_PATH)
    for instance in (model, nextloc_min.Tracker(model)):
        class_name = type(instance).__name__
        signatures[class_name] = [name for name in dir(instance) if not name.startswith("_")]
        for name in signatures[class_name]:
            if callable(method := getattr(instance, name)):
                signatures[f"{class_name}.{name}"] = list_parameters(method)
    return signatures


def collect_command_options():
    pattern = r"(?m)(?:^  |(?<=^  -\w), )(--?\w[\w-]*)"
    return {command: re.findall(pattern, run_command(command, "-h")) for command in COMMANDS}


def list_key_paths(value, prefix=""):
    """Return the dotted path of every key in a JSON value."""
    if isinstance(value, list):
        return sorted({path for item in value for path in list_key_paths(item, prefix)})
    items = value.items() if isinstance(value, dict) else ()
    return [
        path
        for key, item in items
        for path in (prefix + key, *list_key_paths(item, f"{prefix}{key}."))
    ]


def collect_json_keys():
    model_path = FIXTURES / "compact-2.npz"
    with tempfile.TemporaryDirectory() as directory:
        run_command("simulate", "-o", directory, "--kind", "phones", "--users", 12, "--days", 3)
        records_path = Path(directory, "records.csv")
        documents = {
            "inspect": json.loads(run_command("inspect", records_path, "--json")),
            "evaluate": json.loads(run_command("evaluate", model_path, records_path, "--json")),
        }
    model = nextloc_min.load(model_path)
    documents |= {"Model.info": model.info(), "Tracker.stats": nextloc_min.Tracker(model).stats()}
    return {name: list_key_paths(document) for name, document in documents.items()}


def collect_c_names():
    header = re.sub(r"(?s)/\*.*?\*/|//.*?\n", "", (ROOT / "csrc" / "nextloc.h").read_text())
    return {"nextloc.h": sorted(set(re.findall(r"(?i)\bnextloc_\w+", header)))}


INTERFACE_COLLECTORS = {
    "signatures": collect_signatures,
    "command options": collect_command_options,
    "JSON keys": collect_json_keys,
    "C names": collect_c_names,
}


def load_timed_events():
    """Return (H3 cell, seconds, fix) for each event of one simulated vehicle."""
    return [row[:3] for row in json.loads(TIMED_MODEL_PATH.with_suffix(".json").read_text())]


def create_request_lines(events):
    """Return a `track` stream that has every kind of request, and several invalid ones."""
    location, time = events[-1][:2]
    requests = [
        {"id": "late", "user": "a", "location": location, "time": time - 1000},
        {"id": 7, "user": "a"},
        {"user": "a", "at": time + 60, "k": 2},
        {"user": "a", "coverage": 0.5, "least": 0.01},
        {"user": "a", "allowed": [location]},
        {"user": "a", "route": 3},
        {"user": "absent"},
        {"user": "a", "k": 0.5},
        {"user": "a", "unexpected": 1},
        {"user": "b", "location": location, "time": "2024-06-01T08:00:00Z"},
        {"user": "b", "location": None},
        {"user": "b", "forget": True},
        {"stats": True},
        {"load": True},
    ]
    rows = [f"{time},a,{location}" for location, time, *_ in events]
    return ["time,user,location", *rows, "", "one field", *map(json.dumps, requests)]


def run_service(model_name):
    """Return the replies of `track`, without the wording of errors and with a load's top 3."""
    model_path = FIXTURES / model_name
    events = load_timed_events()[:8]
    if model_path != TIMED_MODEL_PATH:
        events = [(10001 + index // 3, 1_700_000_000 + 3600 * index) for index in range(8)]
    output = subprocess.run(
        [sys.executable, "-m", "nextloc_min", "track", "--model", model_path, "-k", "3"],
        input="\n".join(create_request_lines(events)) + "\n",
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    replies = list(map(json.loads, output.splitlines()))
    for reply in replies:
        reply |= {key: bool(reply[key]) for key in ("error", "reason") if key in reply}
        reply |= {key: reply[key][:3] for key in ("load",) if key in reply}
    return replies


def compute_feature_arrays():
    """Return the training features of seeded windows that have times, fixes and unknown codes."""
    header, locations, arrays = _modelfile.read_model(TIMED_MODEL_PATH)
    tables = [arrays[f"tables.{name}"] for name in ("keys", "sizes", "places", "counts", "people")]
    positions = arrays["positions"]
    is_eligible = np.ones(len(locations), bool)
    statistics = _kernel.FoldStatistics(json.dumps(header), *tables, positions, is_eligible)
    rng, shape = np.random.default_rng(0), (6, header["window"])
    codes = rng.choice([0, 1, 2, 3, 50, len(locations)], shape).astype(np.int32)
    codes[np.arange(shape[1]) < rng.integers(shape[1], size=(shape[0], 1))] = -1
    seconds = 1_700_000_000 + rng.integers(10, 20_000, shape).cumsum(axis=1)
    fixes = (positions[0] + rng.integers(-30_000, 30_000, (shape[0], 3, 2))).astype(np.int32)
    windows = _kernel.CodedWindows(codes, seconds, seconds[:, -1] + 900, fixes, None, None)
    zeros = np.zeros(shape[0], np.int32)
    features = _kernel.extract_features([statistics], zeros, windows, zeros)
    return {name: getattr(features, field) for name, field in FEATURE_FIELDS_BY_GOLDEN_NAME.items()}


def create_scored_tracker():
    """Return a tracker under a format 1 model that has scored its predictions."""
    tracker = nextloc_min.Tracker(nextloc_min.load(FIXTURES / "compact-1.npz"))
    for index in range(30):
        tracker.update("a", 10001 + index // 4 % 3, 1_700_000_000 + 3600 * index)
        tracker.predict("a")
    return tracker


def record_golden_files():
    GOLDEN_DIRECTORY.mkdir(exist_ok=True)
    interface = {kind: collect() for kind, collect in INTERFACE_COLLECTORS.items()}
    transcripts = {name: run_service(name) for name in ("paper-2.npz", "timed/fixes-2.npz")}
    for name, document in {"interface": interface, "transcripts": transcripts}.items():
        (GOLDEN_DIRECTORY / f"{name}.json").write_text(json.dumps(document) + "\n")
    np.savez_compressed(GOLDEN_DIRECTORY / "features.npz", **compute_feature_arrays())
    if not (snapshot_path := GOLDEN_DIRECTORY / "compact-1.state").exists():
        create_scored_tracker().save(snapshot_path)


if __name__ == "__main__":
    record_golden_files()
