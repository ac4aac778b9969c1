"""Routes, remaining dwell time and live accuracy on real data, compared with baselines.

python bench/routes.py DATA_DIR [--sets phones,taxis] [--part valid] [--keep DIR] [--live]

--keep shares its model directory with accuracy.py.
"""

from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import real_data

import nextloc_min
from nextloc_min._io import format_table

OPTIONS_BY_STEP_RULE = {"records": {}, "moves": {"moves": True}, "slots": {"step": "30min"}}


def segment_visits(records):
    """Return `records` with each row's visit index and remaining seconds, and the visits."""
    key = records[["user", "location"]]
    visit_indices = (key != key.shift()).any(axis=1).cumsum() - 1
    visits = records.groupby(visit_indices)[["user", "location", "time"]].first()
    departure_times = visits.groupby("user").time.shift(-1).to_numpy()
    remaining_seconds = departure_times[visit_indices] - records.time
    return records.assign(visit=visit_indices, remaining_seconds=remaining_seconds), visits


def fit_markov_chain(visits):
    """Return predict(previous, current), by a chain of order 2 with backoff to order 1."""
    counts = defaultdict(Counter)
    for _, locations in visits.groupby("user").location:
        path = [None, *locations]
        for previous, current, successor in zip(path, path[1:], path[2:], strict=False):
            counts[previous, current][successor] += 1
            counts[current][successor] += 1
    modes = {context: successors.most_common(1)[0][0] for context, successors in counts.items()}
    return lambda previous, current: modes.get((previous, current), modes.get(current))


def report_dwell_errors(routes, histories, records, training_median):
    columns = ("location", "visit", "remaining_seconds")
    locations, visit_indices, seconds = (records[column].to_numpy() for column in columns)
    errors = []
    for route, history in zip(routes, histories, strict=True):
        last_row = history[-1]
        if np.isnan(seconds[last_row]):
            continue
        is_earlier_visit = visit_indices[history] < visit_indices[last_row]
        rows = history[(locations[history] == locations[last_row]) & is_earlier_visit]
        user_median = np.median(seconds[rows]) if len(rows) else training_median
        estimates = np.array([route[0][1], training_median, user_median])
        errors.append(np.abs(estimates - seconds[last_row]))
    model_error, constant_error, user_error = np.mean(errors, axis=0)
    print(
        f"remaining dwell time, mean absolute error over {len(errors):,}: {model_error:,.1f} s; "
        f"a constant {constant_error:,.1f} s; the user's median there {user_error:,.1f} s"
    )


def report_route_accuracy(routes, histories, records, visits, predict_markov):
    visit_indices = records.visit.to_numpy()
    locations, users, hits = visits.location.tolist(), visits.user.tolist(), []
    for route, history in zip(routes, histories, strict=True):
        index = visit_indices[history[-1]]
        if users[index + 3 : index + 4] != [users[index]]:
            continue
        previous = locations[index - 1] if index > visit_indices[history[0]] else None
        markov_route = [previous, locations[index]]
        for _ in range(3):
            markov_route.append(predict_markov(*markov_route[-2:]))
        predictions = [location for location, _ in route[1:]], markov_route[2:]
        actual = locations[index + 1 : index + 4]
        hits.append([[predicted[:n] == actual[:n] for n in (1, 2, 3)] for predicted in predictions])
    rows = [[f"exact match, % of {len(hits):,}", "next cell", "next 2", "next 3"]]
    for label, accuracies in zip(("route", "Markov 2"), np.mean(hits, axis=0), strict=True):
        rows.append([label, *(f"{100 * accuracy:.1f}" for accuracy in accuracies)])
    print(format_table(rows), end="\n\n", flush=True)


def report_routes(model, protocol, training_records):
    training_records, training_visits = segment_visits(training_records)
    records, visits = segment_visits(protocol.frame)
    routes = real_data.replay_queries(model, protocol, "times", lambda t, _: t.route(0, 4))
    histories, predict_markov = protocol.histories, fit_markov_chain(training_visits)
    report_dwell_errors(routes, histories, records, training_records.remaining_seconds.median())
    report_route_accuracy(routes, histories, records, visits, predict_markov)


def report_live_accuracy(model, protocol, split):
    """Replay all users' events in time order, and query after each event of `split`."""
    records, tracker = protocol.frame.sort_values("time", kind="stable"), nextloc_min.Tracker(model)
    is_queried, accuracies = (records.part == split).tolist(), []
    locations = records["fix" if "fix" in records else "location"]
    for index, event in enumerate(zip(records.user, locations, records.time, strict=True)):
        tracker.update(*event)
        if is_queried[index]:
            tracker.predict(event[0], 1)
        if index % 100 == 0 and (stats := tracker.stats())["scored"] >= 10_000:
            accuracies.append(stats["accuracy"])
    stats = tracker.stats()
    accuracies.append(stats["accuracy"])
    print(
        f"live accuracy {accuracies[-1]:.1%} (range {min(accuracies):.1%} to "
        f"{max(accuracies):.1%}); validation {stats['validation_accuracy']:.1%}",
        flush=True,
    )


def run_benchmark(args, name, model_directory):
    protocol = real_data.build_protocols(args.data, name, args.part)[real_data.RUNNING_HISTORY]
    for step_rule in OPTIONS_BY_STEP_RULE if args.live else ["records"]:
        options = OPTIONS_BY_STEP_RULE[step_rule]
        # Under the default step rule, this is accuracy.py's model of seed 0.
        model_path = Path(model_directory, f"{name}-{step_rule if options else 0}.npz")
        model = real_data.load_or_train_model(args.data, name, model_path, **options)
        print(f"{name}, {step_rule}: ", end="")
        if args.live:
            report_live_accuracy(model, protocol, args.part)
        else:
            report_routes(model, protocol, real_data.load_records(args.data, name, ["train"]))


def main():
    parser = real_data.create_parser(__doc__, "phones,taxis")
    parser.add_argument("--live", action="store_true", help="live accuracy under each step rule")
    real_data.run_for_each_dataset(parser.parse_args(), run_benchmark)


if __name__ == "__main__":
    main()
