"""Accuracy on real data, through exported model files and a tracker, against the baselines.

python bench/accuracy.py DATA_DIR [--seeds 3] [--sets nyc,phones] [--part valid] [--keep DIR]

The sets are those of real_data.py, and "alone": one model for each of the four users of
foursquare who have the most records.
"""

import time
from itertools import compress
from pathlib import Path

import numpy as np
import real_data
from real_data import RUNNING_HISTORY

import nextloc_min
from nextloc_min._default import BUILTIN_MODEL_PATH
from nextloc_min._io import format_table
from nextloc_min.data.reader import read
from nextloc_min.evaluation import metrics
from nextloc_min.evaluation.baselines import Baselines
from nextloc_min.evaluation.metrics import MAX_PAGED_CELLS, compute_probability_curve
from nextloc_min.training import train

HEADINGS = ["targets", "top-1, %", "±", "top-5", "top-16", "calibration error"]
INPUT_LABELS = {"locations": "locations only", "times": "with times", "at": "time given"}
LONG_GAP_SECONDS = 6 * 3600
MIN_LONG_GAP_TARGETS = 200


def format_row(label, protocol, ranks_by_run, calibration_error=""):
    """Average over the runs. ± is half of the 95% interval from resampling users."""
    ranks = np.array(ranks_by_run)
    users = np.unique(protocol.get_target_values("user"), return_inverse=True)[1]
    top_1 = metrics.bootstrap_mean(metrics.is_in_top_k(ranks, 1).mean(axis=0), users)
    return [
        label,
        f"{len(users):,}",
        f"{100 * top_1.value:.2f}",
        f"{100 * (top_1.high - top_1.low) / 2:.1f}",
        *(f"{100 * metrics.compute_accuracy(ranks, k):.2f}" for k in (5, 16)),
        calibration_error,
    ]


def format_prediction_row(label, protocol, predictions_by_run):
    ranks_by_run, errors = [], []
    for predictions in predictions_by_run:
        ranks = real_data.rank_predictions(predictions, protocol)
        confidences = np.array([pairs[0][1] if pairs else 0 for pairs in predictions])
        ranks_by_run.append(ranks)
        errors.append(metrics.compute_calibration_error(confidences, ranks))
    return format_row(label, protocol, ranks_by_run, f"{np.mean(errors):.3f}")


def score_models(label, models, protocol, inputs, show_long_gaps=False):
    """Return a row for all targets and, if `show_long_gaps`, one for those after a long gap."""
    runs = [real_data.replay_queries(model, protocol, inputs) for model in models]
    rows = [format_prediction_row(f"{label}, {INPUT_LABELS[inputs]}", protocol, runs)]
    if show_long_gaps and inputs != "locations":
        mask = protocol.compute_gaps() > LONG_GAP_SECONDS
        if mask.sum() > MIN_LONG_GAP_TARGETS:
            runs = [list(compress(predictions, mask)) for predictions in runs]
            rows.append(format_prediction_row("    after over 6 h", protocol.select(mask), runs))
    return rows


def score_baselines(protocol, train_paths, window_length):
    """Return rows for the baseline with the best top-1 accuracy, and those that the docs name."""
    windows, targets, ids = real_data.encode_windows(protocol, train_paths.dataset.ids.tolist())
    results = Baselines(train_paths.recode(ids.tolist()), 2).score_windows(windows[:, -2:], targets)
    ranks = {label: result.ranks for label, result in results.items()}
    ranks |= real_data.rank_baselines(protocol)
    windowed_ranks = real_data.rank_baselines(protocol, window_length)
    ranks[f"own Markov, last {window_length}"] = windowed_ranks["own Markov"]
    best = max(ranks, key=lambda label: metrics.compute_accuracy(ranks[label]))
    labels = dict.fromkeys([best, "own Markov", "most recent"])
    return [format_row(f"  baseline: {label}", protocol, [ranks[label]]) for label in labels]


def summarize_paging(models, protocol):
    baseline_ranks = real_data.rank_baselines(protocol)["most recent"]
    hit_rate, cell_counts = metrics.compute_accuracy(baseline_ranks, MAX_PAGED_CELLS), []
    for model in models:
        predictions = real_data.replay_queries(model, protocol, "at")
        ranks = real_data.rank_predictions(predictions, protocol)
        probabilities = np.array([[pair[1] for pair in pairs] for pairs in predictions])
        cell_counts.append(compute_probability_curve(ranks, probabilities).get_cell_count(hit_rate))
    return (
        f"The {MAX_PAGED_CELLS} most recent cells have a hit rate of {hit_rate:.1%}. "
        f"The model reaches it with {np.mean(cell_counts):.1f} cells on average."
    )


def benchmark_dataset(args, name, model_directory):
    if name == "alone":
        return benchmark_single_users(args, model_directory)
    model_paths = [Path(model_directory, f"{name}-{seed}.npz") for seed in range(args.seeds)]
    training_seconds = [0]
    for seed, model_path in enumerate(model_paths):
        if not model_path.exists():
            start_time = time.perf_counter()
            real_data.train_model(args.data, name, model_path, seed=seed)
            training_seconds.append(time.perf_counter() - start_time)
    models = list(map(nextloc_min.load, model_paths))
    builtin_model = nextloc_min.load(BUILTIN_MODEL_PATH)
    train_paths = read(Path(args.data, name, "train.csv"))[0]
    protocols = real_data.build_protocols(args.data, name, args.part)
    running = protocols[RUNNING_HISTORY]
    if name == "foursquare":
        protocols["without id 1"] = running.select(running.get_target_values("location") != 1)
    input_kinds = ["locations"]
    if "time" in running.frame:
        input_kinds = list(INPUT_LABELS)
        protocols["newcomer"] = running.truncate_to_visits()
    rows = [[name, *HEADINGS]]
    for protocol_name, protocol in protocols.items():
        rows.append([protocol_name, *[""] * len(HEADINGS)])
        for inputs in input_kinds:
            rows += score_models("  compact", models, protocol, inputs, protocol is running)
        if protocol_name in (RUNNING_HISTORY, "one week"):
            for inputs in input_kinds:
                rows += score_models("  built-in", [builtin_model], protocol, inputs)
        rows += score_baselines(protocol, train_paths, models[0].window)
    print(format_table(rows))
    if name == "phones":
        print(summarize_paging(models, running))
    print(
        f"At most {max(path.stat().st_size for path in model_paths):,} bytes and "
        f"{max(training_seconds):.0f} s; {models[0].info()['parameters']:,} parameters\n",
        flush=True,
    )


def benchmark_single_users(args, model_directory):
    """Train and score one model per user, on that user's rows of the set's own split."""
    running = real_data.build_protocols(args.data, "foursquare", args.part)[RUNNING_HISTORY]
    frame, rows = running.frame, [["alone", *HEADINGS]]
    model_path = Path(model_directory, "alone.npz")
    columns = ["user", "start_day", "start_min", "location"]
    for user in frame.user.value_counts().index[:4]:
        protocol = running.select(running.get_target_values("user") == user)
        train_frame, valid_frame = (
            frame.loc[(frame.user == user) & (frame.part == split), columns]
            for split in ("train", "valid")
        )
        models = [
            train(train_frame, model_path, valid=valid_frame, seed=seed, progress=False).model
            for seed in range(args.seeds)
        ]
        for inputs in INPUT_LABELS:
            rows += score_models(f"user {user}", models, protocol, inputs)
        baseline_ranks = real_data.rank_baselines(protocol)["own Markov"]
        rows.append(format_row("  baseline: own Markov", protocol, [baseline_ranks]))
    print(format_table(rows), end="\n\n")


def main():
    parser = real_data.create_parser(__doc__, ",".join([*real_data.DATASET_NAMES, "alone"]))
    parser.add_argument("--seeds", type=int, default=3)
    real_data.run_for_each_dataset(parser.parse_args(), benchmark_dataset)


if __name__ == "__main__":
    main()
