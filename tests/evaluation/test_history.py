"""A window holds the user's earlier records, including those in training, and no later ones."""

import numpy as np
import pandas as pd
import pytest
from helpers.traces import HOUR, START_SECONDS, create_records, generate_walks, train_model

from nextloc_min import Tracker
from nextloc_min.evaluation import evaluate

COLUMNS_BY_KIND = {
    "ids": ["user", "time", "location"],
    "ids with coordinates": ["user", "time", "location", "lat", "lon"],
    "fixes": ["user", "time", "lat", "lon"],
}


def add_position_noise(frame):
    """Move each fix some tens of metres from its cell's centre."""
    noise = np.random.default_rng(0).normal(0, 2e-4, (len(frame), 2))
    return frame.assign(lat=frame.lat + noise[:, 0], lon=frame.lon + noise[:, 1])


def select_hours(frame, start, stop):
    return frame[frame.time.between(START_SECONDS + start * HOUR, START_SECONDS + stop * HOUR - 1)]


@pytest.fixture(scope="module", params=COLUMNS_BY_KIND)
def model_and_data(request, tmp_path_factory):
    """A model, and held-out records with the same columns as its training data."""
    columns = COLUMNS_BY_KIND[request.param]
    train_data = add_position_noise(create_records(generate_walks(seed=0)))[columns]
    test_data = add_position_noise(create_records(generate_walks(seed=1)))[columns]
    return train_model(train_data, tmp_path_factory.mktemp("history")).model, test_data


def replay_tracker(model, history, scored):
    """Return what `get_scores` should return, from a tracker updated in time order."""
    tracker, ranks = Tracker(model), []
    events = pd.concat([history.assign(scored=False), scored.assign(scored=True)])
    for event in events.sort_values("time", kind="stable").to_dict("records"):
        user, fix = event["user"], (event.get("lat"), event.get("lon"))
        predictions = tracker.predict(user, 1000) if event["scored"] and user in tracker else None
        tracker.update(user, event.get("location", fix), event["time"], fix)
        if predictions:
            locations, target = list(dict(predictions)), tracker.window(user)[-1]
            ranks.append(locations.index(target) + 1 if target in locations else np.inf)
    return len(ranks), pytest.approx([np.mean(np.array(ranks) <= k) for k in (1, 5)])


def get_scores(report):
    """Return the target count, and the top-1 and top-5 accuracy."""
    return report.targets, [report.figures["model"][f"accuracy_at_{k}"].value for k in (1, 5)]


def get_log_loss(report):
    return report.figures["model"]["log_loss"].value


def test_evaluation_matches_a_tracker(model_and_data):
    model, data = model_and_data
    assert get_scores(evaluate(model, data)) == replay_tracker(model, data[:0], data)


def test_earlier_training_records_are_history(model_and_data):
    model, data = model_and_data
    history, scored = select_hours(data, 0, 40), select_hours(data, 40, 60)
    report = evaluate(model, scored, train=history)
    assert report.targets == len(scored)
    assert get_scores(report) == replay_tracker(model, history, scored)
    assert get_log_loss(report) != get_log_loss(evaluate(model, scored))


def test_later_training_records_are_not_history(model_and_data):
    model, data = model_and_data
    history, scored, later = (select_hours(data, start, start + 20) for start in (0, 20, 40))
    for earlier, equivalent_train in (history, history), (history[:0], None):
        actual = evaluate(model, scored, train=pd.concat([later, earlier]))
        expected = evaluate(model, scored, train=equivalent_train)
        assert get_log_loss(actual) == pytest.approx(get_log_loss(expected))


def test_interleaved_training_records_are_merged_in_time_order(model_and_data):
    model, data = model_and_data
    history, scored = data[data.index % 3 > 0], data[data.index % 3 == 0]
    report = evaluate(model, scored, train=history)
    assert get_scores(report) == replay_tracker(model, history, scored)


def test_records_of_other_users_are_not_history(model_and_data):
    model, data = model_and_data
    earlier, scored = select_hours(data, 0, 40), select_hours(data, 40, 60)
    report = evaluate(model, scored, train=earlier.assign(user=earlier.user + "x"))
    assert get_log_loss(report) == pytest.approx(get_log_loss(evaluate(model, scored)))


def test_record_in_both_inputs_is_not_its_own_history(model_and_data):
    model, data = model_and_data
    scored = data[data.index % 5 == 4]
    expected = evaluate(model, scored, train=data.drop(scored.index))
    assert get_scores(evaluate(model, scored, train=data)) == get_scores(expected)


@pytest.mark.parametrize("start", [0, 20, 40])
def test_validation_data_gets_history_from_the_training_data(start, tmp_path):
    data = create_records(generate_walks())
    history, valid = select_hours(data, 0, start), select_hours(data, start, start + 20)
    result = train_model(data.drop(valid.index), tmp_path, valid=valid, iterations=3)
    assert get_scores(result.report) == replay_tracker(result.model, history, valid)


@pytest.mark.parametrize(
    "options",
    [{"step": "1h"}, {"moves": True}, {"max_gap": "80m"}, {"step": "1h", "max_gap": "3h"}],
)
def test_history_follows_the_models_step_rule(options, tmp_path):
    data = create_records(generate_walks(steps=70))
    model = train_model(data, tmp_path, iterations=3, **options).model
    history, scored = select_hours(data, 0, 30), select_hours(data, 30, 50)
    combined, history_only = evaluate(model, select_hours(data, 0, 50)), evaluate(model, history)
    report = evaluate(model, scored, train=pd.concat([history, select_hours(data, 50, 70)]))

    def compute_total_loss(report):
        return report.targets * get_log_loss(report)

    assert report.targets == combined.targets - history_only.targets
    expected_loss = compute_total_loss(combined) - compute_total_loss(history_only)
    assert compute_total_loss(report) == pytest.approx(expected_loss)


@pytest.mark.parametrize("kind", COLUMNS_BY_KIND)
def test_training_on_random_moves_has_no_target_leakage(kind, tmp_path):
    """A leaked target location or fix would raise the accuracy or change the log loss."""
    cells = np.random.default_rng(0).integers(8, size=(30, 60)).tolist()
    data = create_records(dict(enumerate(cells)))[COLUMNS_BY_KIND[kind]]
    report = train_model(data, tmp_path, iterations=60).report
    assert report.get_accuracies()["model"] < 0.2
    assert get_log_loss(report) == pytest.approx(np.log(8), abs=0.1)
