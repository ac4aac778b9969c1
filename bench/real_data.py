"""The real data sets and their evaluation protocols, which docs/benchmarks.md describes."""

import argparse
import tempfile
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import h3
import numpy as np
import pandas as pd

import nextloc_min
from nextloc_min.evaluation.baselines import score_history_baselines
from nextloc_min.evaluation.metrics import MAX_PAGED_CELLS
from nextloc_min.training import train

DATASET_NAMES = ("nyc", "foursquare", "phones", "taxis", "yjmob", "porto")
SPLITS = ("train", "valid", "test")
RUNNING_HISTORY = "running history"  # the protocol in which a model sees all earlier records
SECONDS_PER_DAY = 86_400
H3_RESOLUTION = 9
MIN_HISTORY = 5  # records before a target, in the data sets that are split by user
HANDOVER_VISIT_COUNT = 16
COLUMN_RENAMES = {"uid": "user", "user_id": "user", "location_id": "location"}


def create_parser(docstring, default_sets):
    parser = argparse.ArgumentParser(description=docstring.splitlines()[0])
    parser.add_argument("data", metavar="DATA_DIR")
    parser.add_argument("--sets", default=default_sets)
    parser.add_argument("--part", choices=("valid", "test"), default="test")
    parser.add_argument("--keep", metavar="DIR", help="save the models here, and reuse saved ones")
    return parser


def run_for_each_dataset(args, run_benchmark):
    """Call run_benchmark(args, dataset_name, model_directory) for each of --sets."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in args.sets.split(","):
            run_benchmark(args, name, args.keep or temporary_directory)


def train_model(data_directory, name, model_path, **options):
    directory = Path(data_directory, name)
    options |= {"valid": directory / "valid.csv", "progress": False}
    catalog = directory / "places.csv" if name == "nyc" else None
    return train(directory / "train.csv", model_path, places=catalog, **options).model


def load_or_train_model(data_directory, name, model_path, **options):
    if model_path.exists():
        return nextloc_min.load(model_path)
    return train_model(data_directory, name, model_path, **options)


def load_records(data_directory, name, splits=SPLITS):
    """Return user, location, part, and time and fix if the set has them, by user and time."""
    frame = pd.concat(
        pd.read_csv(Path(data_directory, name, f"{split}.csv")).assign(part=split)
        for split in splits
    ).rename(columns=COLUMN_RENAMES)
    if name == "nyc":
        frame["time"] = (pd.to_datetime(frame.time) - pd.Timestamp(0)) // pd.Timedelta("1s")
    elif name == "foursquare":
        frame["time"] = SECONDS_PER_DAY * frame.start_day + 60 * frame.start_min
    elif name == "phones":
        frame["time"] = SECONDS_PER_DAY * frame.d + 1800 * frame.t
        frame["location"] = "x" + frame.x.astype(str) + "y" + frame.y.astype(str)
    elif name == "taxis":
        frame["fix"] = list(zip(frame.lat, frame.lon, strict=True))
        frame["location"] = [h3.latlng_to_cell(*fix, H3_RESOLUTION) for fix in frame.fix]
    sort_columns = ["user", "time"] if "time" in frame else ["user"]
    return frame.sort_values(sort_columns, kind="stable", ignore_index=True)


@dataclass
class Protocol:
    """The row index of each target in `frame`, and the row indices of each target's history."""

    frame: pd.DataFrame
    targets: np.ndarray
    histories: list

    def get_target_values(self, column):
        return self.frame[column].to_numpy()[self.targets]

    def select(self, mask):
        return Protocol(self.frame, self.targets[mask], list(compress(self.histories, mask)))

    def truncate_to_visits(self):
        """Keep only the first record of each of the latest visits, without fixes."""
        locations = self.frame.location.to_numpy()
        histories = []
        for rows in self.histories:
            starts_visit = np.append(True, locations[rows[1:]] != locations[rows[:-1]])
            histories.append(rows[starts_visit][-HANDOVER_VISIT_COUNT:])
        return Protocol(self.frame.drop(columns="fix", errors="ignore"), self.targets, histories)

    def compute_gaps(self):
        """Return the seconds between each target and the last record of its history."""
        times = self.frame.time.to_numpy()
        return times[self.targets] - times[[rows[-1] for rows in self.histories]]


def build_protocols(data_directory, name, split="test"):
    """Return RUNNING_HISTORY and any protocol that published work on the set uses, by name."""
    is_split_by_time = name in ("nyc", "foursquare")
    frame = load_records(data_directory, name, SPLITS if is_split_by_time else [split])
    all_rows, in_split = np.arange(len(frame)), (frame.part == split).to_numpy()
    history_lengths = frame.groupby("user").cumcount().to_numpy()

    def build_protocol(is_target, is_visible=None):
        """`is_visible(rows, target)` masks a target's history."""
        targets = np.flatnonzero(is_target & (history_lengths > 0))
        histories = []
        for target in targets:
            rows = all_rows[target - history_lengths[target] : target]
            histories.append(rows[is_visible(rows, target)] if is_visible else rows)
        return Protocol(frame, targets, histories)

    if not is_split_by_time:
        return {RUNNING_HISTORY: build_protocol(history_lengths >= MIN_HISTORY)}
    if name == "nyc":
        trips, in_training = frame.trip.to_numpy(), (frame.part == "train").to_numpy()

        def in_training_or_trip(rows, target):
            return in_training[rows] | (in_split[rows] & (trips[rows] == trips[target]))

        return {
            RUNNING_HISTORY: build_protocol(in_split & (frame.target_sthgcn == 1).to_numpy()),
            "training history": build_protocol(
                in_split & (frame.target_llm4poi == 1).to_numpy(), in_training_or_trip
            ),
        }
    # LLM-Mob's protocol: the history is the last 7 days of this split, with at least 3 records.
    days = frame.start_day.to_numpy()
    first_days = frame.start_day.where(in_split).groupby(frame.user).transform("min").to_numpy()
    week = build_protocol(
        in_split & (days >= first_days + 7),
        lambda rows, target: in_split[rows] & (days[rows] >= days[target] - 7),
    )
    week = week.select(np.array([len(rows) >= 3 for rows in week.histories]))
    return {RUNNING_HISTORY: build_protocol(np.isin(all_rows, week.targets)), "one week": week}


def predict_top_cells(tracker, query_time):
    return tracker.predict(0, MAX_PAGED_CELLS, at=query_time)


def replay_queries(model, protocol, inputs, query=predict_top_cells):
    """Return `query` of a tracker for each target. `inputs` is "locations", "times" or "at"."""
    frame, tracker, results = protocol.frame, nextloc_min.Tracker(model), []
    uses_times = inputs != "locations" and "time" in frame
    uses_fixes = uses_times and "fix" in frame and model.rule.resolution is not None
    locations = frame["fix" if uses_fixes else "location"].tolist()
    times = frame.time.to_numpy("datetime64[s]") if uses_times else None
    tracked_rows = np.zeros(0, int)
    for target, history in zip(protocol.targets, protocol.histories, strict=True):
        if not np.array_equal(history[: len(tracked_rows)], tracked_rows):
            tracker.forget(0)
            tracked_rows = history[:0]
        rows, tracked_rows = history[len(tracked_rows) :], history
        tracker.update_batch(
            [0] * len(rows), [locations[row] for row in rows], times[rows] if uses_times else None
        )
        try:
            results.append(query(tracker, times[target] if inputs == "at" else None))
        except ValueError:  # the paper preset rejects some windows
            results.append([])
    return results


def rank_predictions(predictions, protocol):
    """Return each target's rank from 1, or 0 if it is not among its predictions."""
    ranks = []
    for pairs, target in zip(predictions, protocol.get_target_values("location"), strict=True):
        locations = [location for location, _ in pairs]
        ranks.append(locations.index(target) + 1 if target in locations else 0)
    return np.array(ranks)


def encode_windows(protocol, leading_ids=()):
    """Return the windows and targets as codes, and the ids, which begin with `leading_ids`."""
    locations = protocol.frame.location.to_numpy(object)
    codes, ids = pd.factorize(np.append(np.array(leading_ids, object), locations))
    codes = codes[-len(locations) :].astype(np.int32)
    windows = np.full((len(protocol.histories), max(map(len, protocol.histories))), -1, np.int32)
    for window, rows in zip(windows, protocol.histories, strict=True):
        window[-len(rows) :] = codes[rows]
    return windows, codes[protocol.targets], ids


def rank_baselines(protocol, window_length=0):
    """Return the targets' ranks by history baseline. A `window_length` of 0 is unlimited."""
    windows, targets, ids = encode_windows(protocol)
    results = score_history_baselines(windows[:, -window_length:], targets, len(ids))
    ranks = {label: result.ranks for label, result in results.items()}
    if "fix" in protocol.frame:
        fixes = np.array(protocol.frame.fix.tolist())
        points = [2 * fixes[rows[-1]] - fixes[rows[-2:][0]] for rows in protocol.histories]
        cells = np.array([h3.latlng_to_cell(*point, H3_RESOLUTION) for point in points])
        ranks["straight line"] = (cells == protocol.get_target_values("location")).astype(int)
    return ranks
