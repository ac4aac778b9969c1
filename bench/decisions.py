"""Paging lists, cell load and forecasts on real data, compared with baselines.

python bench/decisions.py DATA_DIR [--sets yjmob,porto] [--part valid] [--keep DIR]

The models get locations only. --keep shares its model directory with accuracy.py.
"""

import itertools
from pathlib import Path

import numpy as np
import real_data

from nextloc_min._io import format_table
from nextloc_min.data.reader import read
from nextloc_min.evaluation.baselines import Baselines

LOAD_SAMPLE_SIZE = 200  # windows per load estimate


def compute_markov_curves(baselines, windows, targets):
    """Yield, for each Markov order, the targets' ranks and the list lengths by coverage."""
    markov = baselines.markov
    counts_by_order = [
        markov.first_order[windows[:, -1]].toarray(),
        markov.second_order[markov.find_pair_rows(windows)].toarray(),
    ]
    popularity = counts_by_order[0].sum(axis=0) / counts_by_order[0].sum()
    probabilities = 0.5 * popularity + 0.5 * np.eye(len(popularity), dtype=bool)[windows[:, -1]]
    coverages = 1 - np.geomspace(0.7, 1e-4, 120)
    for counts in counts_by_order:  # Witten-Bell smoothing lets each order reach any hit rate
        type_counts = np.maximum((counts > 0).sum(axis=1, keepdims=True), 1)
        totals = counts.sum(axis=1, keepdims=True) + type_counts
        probabilities = (counts + type_counts * probabilities) / totals
        ranking = np.argsort(-probabilities, axis=1, kind="stable")
        cumulative = np.take_along_axis(probabilities, ranking, 1).cumsum(axis=1)
        ranks = (ranking == targets[:, None]).argmax(axis=1)
        yield ranks, np.array([np.searchsorted(row, coverages) + 1 for row in cumulative])


def find_markov_length(curves, hit_rate, cap):
    """Return the shortest mean list length that reaches `hit_rate`, or infinity."""
    mean_lengths = []
    for ranks, lengths in curves:
        capped_lengths = np.minimum(lengths, cap or np.inf)
        hit_rates = (ranks[:, None] < capped_lengths).mean(axis=0)
        mean_lengths.append(np.interp(hit_rate, hit_rates, capped_lengths.mean(0), right=np.inf))
    return min(mean_lengths)


def report_paging(model, windows, targets, curves):
    rows = [["coverage", "cap", "summed probability", "hit rate", "length", "Markov's length"]]
    for cap, coverage in itertools.product((None, 16), (0.8, 0.9)):
        lists = [dict(model.candidates(window, coverage, cap)) for window in windows]
        hit_rate = np.mean([target in cells for target, cells in zip(targets, lists, strict=True)])
        probability, length = np.mean([(sum(cells.values()), len(cells)) for cells in lists], 0)
        lengths = f"{length:.1f}", f"{find_markov_length(curves, hit_rate, cap):.1f}"
        rows.append([str(coverage), str(cap), f"{probability:.1%}", f"{hit_rate:.1%}", *lengths])
    print(format_table(rows))


def report_load_error(model, windows, targets, ids):
    """Print the RMSE over all locations, for random samples. Load on new locations is ignored."""
    indices, squared_errors = {location: index for index, location in enumerate(ids)}, []
    order = np.random.default_rng(0).permutation(len(windows))
    for sample in np.array_split(order, len(order) // LOAD_SAMPLE_SIZE):
        predicted, current, actual = np.zeros((3, len(ids)))
        for location, people in model.expected_load([windows[i] for i in sample]).items():
            if location is not None:
                predicted[indices[location]] = people
        np.add.at(current, [indices[windows[i][-1]] for i in sample], 1)
        np.add.at(actual, [indices[targets[i]] for i in sample], 1)
        squared_errors.append([np.mean((load - actual) ** 2) for load in (predicted, current)])
    model_rmse, persistence_rmse = np.sqrt(np.mean(squared_errors, axis=0))
    reduction = 1 - model_rmse / persistence_rmse
    print(f"load RMSE {model_rmse:.4f}, persistence {persistence_rmse:.4f}: {reduction:.1%} lower")


def report_forecasts(model, windows, protocol):
    remaining_counts = protocol.frame.groupby("user").cumcount(ascending=False).to_numpy()
    indices = np.flatnonzero(remaining_counts[protocol.targets] >= 2)
    actual = protocol.frame.location.to_numpy()[protocol.targets[indices, None] + np.arange(3)]
    predictions = {
        "forecast": [[step[0][0] for step in model.forecast(windows[i], 3, 1)] for i in indices],
        "stay put": [[windows[i][-1]] for i in indices],
    }
    rows = [["steps ahead", "1", "2", "3"]]
    for label, predicted in predictions.items():
        accuracies = (np.array(predicted) == actual).mean(axis=0)
        rows.append([label, *(f"{accuracy:.2%}" for accuracy in accuracies)])
    print(format_table(rows), end="\n\n", flush=True)


def run_benchmark(args, name, model_directory):
    model = real_data.load_or_train_model(args.data, name, Path(model_directory, f"{name}-0.npz"))
    protocol = real_data.build_protocols(args.data, name, args.part)[real_data.RUNNING_HISTORY]
    protocol = protocol.select(np.arange(len(protocol.targets)) % args.every == 0)
    training_paths = read(Path(args.data, name, "train.csv"))[0]
    window_codes, target_codes, ids = real_data.encode_windows(
        protocol, [*model.locations, *training_paths.dataset.ids.tolist()]
    )
    baselines = Baselines(training_paths.recode(ids.tolist()), 2)
    curves = list(compute_markov_curves(baselines, window_codes[:, -2:], target_codes))
    windows = [ids[row[row >= 0]].tolist() for row in window_codes]
    targets = ids[target_codes].tolist()
    print(name)
    report_paging(model, windows, targets, curves)
    report_load_error(model, windows, targets, ids.tolist())
    report_forecasts(model, windows, protocol)


def main():
    parser = real_data.create_parser(__doc__, "yjmob,porto")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="use every Nth target")
    real_data.run_for_each_dataset(parser.parse_args(), run_benchmark)


if __name__ == "__main__":
    main()
