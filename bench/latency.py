"""Latency, throughput, memory and startup time, compared with the installed peers.

python bench/latency.py [MODEL ...] [--data DATA_DIR/SET] [--locations N] [--isa NAME] [--json]

Several models must be one network in different precisions, which the peers run too. --distilled
adds a row for a student of that network. With no model, it times the paper's network with random
weights, and needs only the base install. With --data, which needs [bench], the windows are real,
and a model that uses times gets a row for a tracker. scripts/setup-peers installs the peers.
"""

import argparse
import compileall
import json
import platform
import re
import sys
import tempfile
import time
from pathlib import Path

import models
import numpy as np
import peers
import timing
from latency_report import DISTILLED_NAME, print_report

import nextloc_min
from nextloc_min import _modelfile

BATCH_SIZES = (1, 8, 64, 1024, 16_000)
MAX_WINDOW_COUNT, MAX_TOTAL_STEP_COUNT = 100_000, 2_000_000  # of one runner's inputs
MAX_STARTUP_RUN_COUNT = 15
SCALING_BATCH_SIZE = 1024
TRACKER_NAME = "Tracker, full history and at"


def get_cpu_name():
    """Return the CPU's name, with its family and model if the name has no model number."""
    path = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"(?m)^(.+?)\s*: (.*)", path.read_text())) if path.exists() else {}
    name = fields.get("model name") or platform.processor() or platform.machine()
    if "cpu family" in fields and not re.search(r"\d{3}", name):
        name += f" (family {fields['cpu family']}, model {fields['model']})"
    return name


def measure_thread_scaling(model_path, isa, windows, seconds):
    """Return the speedup of two threads over one, in alternating rounds.

    The rounds are long: a virtual machine may take seconds to schedule two CPUs on separate cores.
    """
    samples = {1: [], 2: []}
    for thread_count in (1, 2) * 3:
        model, durations = nextloc_min.load(model_path, thread_count, isa), []
        while not durations or sum(durations) < thread_count**2 * seconds / 2:
            index = SCALING_BATCH_SIZE * len(durations) % max(len(windows) - SCALING_BATCH_SIZE, 1)
            start_time = time.perf_counter()
            model.predict_batch(windows[index : index + SCALING_BATCH_SIZE])
            durations.append(time.perf_counter() - start_time)
        samples[thread_count] += durations[len(durations) // 2 :]
    return np.median(samples[1]) / np.median(samples[2])


def load_real_records(data_directory, model, window_length, max_window_count):
    """Return a data set's records, and the shuffled indices of those that follow a valid window.

    The paper's network uses the test split. Longer windows are too rare there, so use all splits.
    """
    import real_data

    is_paper = model.preset == "paper"
    splits = ["test"] if is_paper else real_data.SPLITS
    records = real_data.load_records(data_directory.parent, data_directory.name, splits)
    is_target = records.groupby("user").cumcount() >= window_length
    if is_paper:
        is_target &= (
            records.location.isin(model.locations).rolling(window_length).min().shift() == 1
        )
    if is_target.sum() <= SCALING_BATCH_SIZE:
        raise ValueError(
            f"--data has {is_target.sum()} windows of {window_length} steps; expected more than "
            f"{SCALING_BATCH_SIZE}. Reduce --length."
        )
    target_indices = np.random.default_rng(0).permutation(np.flatnonzero(is_target))
    return records, target_indices[:max_window_count]


def create_tracker_runner(records, target_indices, model):
    """Return a runner that queries a tracker at the time of each target record."""
    rows = target_indices[:, None] + np.arange(-model.window, 0)
    user_ids, times = np.arange(len(target_indices)), records.time.to_numpy()
    # One added second per record prevents records with equal times from being deduplicated.
    times = 1_700_000_000 + times - times.min() + records.groupby("user").cumcount().to_numpy()
    locations = records["fix" if "fixes" in model.info()["uses"] else "location"].to_numpy()[rows]
    tracker, query_times = nextloc_min.Tracker(model), times[target_indices]
    tracker.update_batch(
        user_ids.repeat(model.window), locations.ravel().tolist(), times[rows].ravel()
    )
    assert all(len(tracker.window(user_id)) == model.window for user_id in user_ids)
    query_time_list = query_times.tolist()
    return timing.Runner(
        lambda user_id: tracker.predict(user_id, at=query_time_list[user_id]),
        lambda batch: tracker.predict_batch(batch, at=query_times[batch]),
        user_ids,
    )


def load_inputs(args, model):
    """Return the windows to time, and {name: runner} for a tracker if the model uses times."""
    length = args.length or model.window
    window_count = min(MAX_WINDOW_COUNT, MAX_TOTAL_STEP_COUNT // length)
    if args.windows:
        return np.load(args.windows), {}
    if not args.data:
        location_ids = model.locations or list(range(2134))
        return models.generate_windows(location_ids, length, window_count), {}
    records, target_indices = load_real_records(args.data, model, length, window_count)
    windows = np.array(records.location.tolist())[target_indices[:, None] + np.arange(-length, 0)]
    if "times" in model.info()["uses"] and "time" in records and length == model.window:
        return windows, {TRACKER_NAME: create_tracker_runner(records, target_indices, model)}
    return windows, {}


def find_fastest_peers(results, peer_names):
    """Return {latency metric: name of the peer with the lowest value}."""
    return {
        key: min(peer_names, key=lambda name: results[name][key])
        for key in (results[peer_names[0]] if peer_names else ())
        if key.startswith(("median", "batch"))
    }


def compute_speedups(results, our_names, peer_names):
    """Return {our name: {latency metric: speedup over the fastest of `peer_names`}}."""
    fastest = find_fastest_peers(results, peer_names)
    return {
        name: {key: results[peer][key] / results[name][key] for key, peer in fastest.items()}
        for name in (our_names if fastest else ())
    }


def summarize_comparison(results, our_names, all_peers):
    """Return the report's measurements and ratios, without those of the excluded peers."""
    excluded = {name: peer.error for name, peer in all_peers.items() if peer.error}
    included = {name: peer for name, peer in all_peers.items() if not peer.error}
    names_by_library = {}
    for name, peer in included.items():
        names_by_library.setdefault(peers.LIBRARY_NAMES[peer.spec.library], []).append(name)
    properties = {
        library: [included[name].properties for name in names]
        for library, names in names_by_library.items()
    }
    return {
        "results": {name: metrics for name, metrics in results.items() if name not in excluded},
        "excluded_peers": excluded,
        "peers_agree": {name: peer.agreement for name, peer in included.items()},
        "peer_versions": {library: rows[0]["version"] for library, rows in properties.items()},
        "peers_limited_to_avx2": {
            library: all(row["is_masked"] for row in rows) for library, rows in properties.items()
        },
        "fastest_peer": find_fastest_peers(results, list(included)),
        "times_fastest_peer": compute_speedups(results, our_names, list(included)),
        "times_library": {
            library: compute_speedups(results, our_names, names)
            for library, names in names_by_library.items()
            if library in ("ONNX Runtime", "LiteRT")
        },
    }


def run_benchmark(args, output_directory):
    paths = [Path(path).resolve() for path in args.models]
    for precision in () if paths else ("int8", "int4", "float32"):
        paths.append(Path(output_directory, f"{precision}.npz"))
        _modelfile.write_model(paths[-1], models.create_paper_model(args.locations, precision))
    loaded = [nextloc_min.load(path, isa=args.isa) for path in paths]
    our_models = {f"nextloc-min {model.preset} {model.precision}": model for model in loaded}
    if len(our_models) < len(paths):
        precisions = [model.precision for model in loaded]
        raise ValueError(f"MODEL precisions are {precisions}; expected each at most once")
    first_model = loaded[0]
    if args.distilled:
        paths.append(args.distilled.resolve())
        our_models[DISTILLED_NAME] = nextloc_min.load(args.distilled, isa=args.isa)
    windows, tracker_runners = load_inputs(args, first_model)
    runners = {
        name: timing.Runner(model.predict, model.predict_batch, windows)
        for name, model in our_models.items()
    }
    runners["first model, string ids"] = timing.Runner(
        first_model.predict, first_model.predict_batch, windows.astype(str)
    )
    runners |= tracker_runners

    is_same_model = first_model.preset == "paper"
    if is_same_model:
        networks, peer_windows = list(map(_modelfile.read_model, paths[: len(loaded)])), windows
    else:
        networks = [models.create_paper_model(args.locations, "int8")]
        peer_windows = models.generate_windows(networks[0].locations, 5, MAX_WINDOW_COUNT)
    specs = [spec for spec in peers.PEER_SPECS if spec.library in args.peers]
    batch_sizes = [size for size in BATCH_SIZES if size <= max(min(len(windows), args.largest), 1)]
    run_count = min(args.rounds, MAX_STARTUP_RUN_COUNT)
    with peers.start_peers(
        specs, networks, peer_windows, args.peer_python, limit_to_avx2=args.isa == "avx2"
    ) as all_peers:
        results = timing.measure_latency(
            runners | all_peers, batch_sizes, args.seconds, args.rounds
        )
        for name, peer in all_peers.items():
            results[name] |= peer.measure_startup(run_count)
    compileall.compile_dir(Path(nextloc_min.__file__).parent, quiet=2)  # as pip does at install
    for name, path in zip(our_models, paths, strict=True):
        code = f"import nextloc_min; nextloc_min.load({str(path)!r}).predict({windows[0].tolist()})"
        results[name] |= timing.measure_startup(sys.executable, code, path, run_count)
    return {
        "cpu": get_cpu_name(),
        "kernel": first_model.isa,
        "forced_isa": args.isa,
        "model": repr(first_model),
        "same_model_as_peers": is_same_model,
        **summarize_comparison(results, [*our_models, *tracker_runners], all_peers),
        "two_threads": measure_thread_scaling(paths[0], args.isa, windows, 5 * args.seconds),
    }


def parse_libraries(text):
    libraries = [] if text == "none" else text.split(",")
    if not set(libraries) <= peers.LIBRARY_NAMES.keys():
        choices = ",".join(peers.LIBRARY_NAMES)
        raise argparse.ArgumentTypeError(f"got {text!r}; expected none or a subset of {choices}")
    return libraries


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_argument = parser.add_argument
    add_argument("models", nargs="*", metavar="MODEL")
    add_argument("--locations", type=int, default=2134, help="location count of the random network")
    add_argument("--distilled", type=Path, metavar="FILE", help="a student of MODEL")
    inputs = parser.add_mutually_exclusive_group()
    inputs.add_argument("--windows", metavar="FILE", help="a .npy of over 1,024 windows for MODEL")
    inputs.add_argument("--data", type=Path, metavar="DATA_DIR/SET", help="MODEL's data set")
    add_argument("--length", type=int, help="window length (default: the model's)")
    add_argument("--largest", type=int, default=BATCH_SIZES[-1], help="maximum batch size")
    add_argument("--isa", help="force a kernel path; avx2 also limits the peers where possible")
    add_argument("--seconds", type=float, default=0.3, help="duration of each measurement")
    add_argument("--rounds", type=int, default=25, help="alternating rounds per measurement")
    add_argument(
        "--peers",
        type=parse_libraries,
        default=",".join(peers.LIBRARY_NAMES),
        help="comma-separated libraries, or none (default: %(default)s)",
    )
    add_argument(
        "--peer-python",
        default=peers.DEFAULT_PYTHON,
        metavar="PATH",
        help="interpreter of the peers other than PyTorch (default: that of .venv-peers)",
    )
    add_argument("--json", action="store_true", help="print the report as JSON")
    return parser.parse_args()


def main():
    args = parse_arguments()
    with tempfile.TemporaryDirectory() as output_directory:
        try:
            report = run_benchmark(args, output_directory)
        except (ValueError, OSError) as error:
            sys.exit(str(error))
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print_report(report)


if __name__ == "__main__":
    main()
