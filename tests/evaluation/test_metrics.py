"""The targets that are scored, the model's metrics, and their confidence intervals."""

import json
import math
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from helpers import reference
from helpers.evaluation_data import MODEL, generate_paths, list_examples

from nextloc_min import DataError, Model
from nextloc_min.evaluation import evaluate, metrics
from nextloc_min.schema.step_rule import StepRule


def test_metrics_match_those_computed_from_predict():
    paths = generate_paths(seed=0)
    report = evaluate(MODEL, paths)
    ranks, losses, residual_sums, new_locations = [], [], Counter(), set()
    for window, target in list_examples(paths, min_history=1):
        ranking = dict(MODEL.predict(window, 99))
        ranks.append(list(ranking).index(target) + 1 if target in ranking else math.inf)
        losses.append(-math.log(ranking.get(target, 1 - sum(ranking.values()))))
        confidence = max(ranking.values())
        residual_sums[int(10 * confidence)] += confidence - (ranks[-1] == 1)
        new_locations |= {target} - set(ranking)
    ranks = np.array(ranks)
    expected = {f"accuracy_at_{k}": np.mean(ranks <= k) for k in (1, 5, 10)} | {
        "mrr": np.mean(1 / ranks),
        "log_loss": np.mean(losses) + np.mean(ranks == math.inf) * math.log(len(new_locations)),
        "calibration_error": sum(map(abs, residual_sums.values())) / len(ranks),
    }
    estimates = report.figures["model"]
    actual = {name: estimate.value for name, estimate in estimates.items()}
    assert actual == pytest.approx(expected, abs=1e-4)
    assert all(estimate.low < estimate.high for estimate in estimates.values())
    assert (report.targets, report.too_early) == (len(ranks), 30)
    assert report.unnamed == sum(ranks == math.inf)
    assert json.loads(json.dumps(report.as_dict()))["accuracy_at_1"] == expected["accuracy_at_1"]


def test_array_metrics_match_the_report():
    report = evaluate(MODEL, generate_paths(seed=0))
    rows, estimates = report.predictions(), report.figures["model"]
    ranks = rows["target_rank"]
    assert metrics.compute_accuracy(ranks, 5) == estimates["accuracy_at_5"].value
    error = metrics.compute_calibration_error(rows["probability"], ranks)
    assert error == pytest.approx(estimates["calibration_error"].value)
    assert metrics.bootstrap_mean(ranks == 1, rows["user"]) == estimates["accuracy_at_1"]


def test_rejected_window_counts_as_a_miss():
    model = Model(reference.create_model_data("paper", locations=1, window=2))
    report = evaluate(model, [[0, 0, 0, 0, 9, 0, 0, 0]])
    assert (report.targets, report.refused, report.unnamed) == (6, 2, 1)
    assert report.get_accuracies()["model"] == 0.5
    with pytest.raises(DataError, match="nothing to predict"):
        evaluate(model, [[0, 0]])


def test_intervals_are_resampled_by_user():
    stationary_paths, alternating_paths = [[1] * 500] * 10, [[1, 2] * 250] * 10
    report = evaluate(MODEL, stationary_paths + alternating_paths)
    estimate = report.figures["stay put"]["accuracy_at_1"]
    assert estimate.value == 0.5 and estimate.low < 0.35 and estimate.high > 0.65


def test_every_estimate_is_inside_its_interval():
    rng, traces = np.random.default_rng(0), [[user % 12] for user in range(60)]
    for trace in traces:  # sampled from the model, so that it is perfectly calibrated
        while len(trace) < 30:
            locations, probabilities = zip(*MODEL.predict(trace[-6:], 99), strict=True)
            choices = [*locations, 500 + len(trace)]
            trace.append(rng.choice(choices, p=[*probabilities, 1 - sum(probabilities)]))
    estimates_by_method = evaluate(MODEL, traces).figures
    for estimates in estimates_by_method.values():
        assert all(low <= value <= high for value, low, high in estimates.values())
    assert estimates_by_method["model"]["calibration_error"].low == 0


def test_evaluate_applies_the_models_step_rule():
    frame = pd.DataFrame({"user": 1, "location": [1, 1, 1, 2, 2, 3, 3]})
    model = Model(reference.create_model_data(rule=StepRule(moves=True)))
    assert evaluate(model, frame).targets == 2


@pytest.mark.parametrize("as_frame", [False, True])
@pytest.mark.parametrize("ids", [[-2, -1, 0, 1], [-1, 0, 1, 2]])
def test_vocabulary_id_is_never_read_as_missing(ids, as_frame):
    model, path = Model(reference.create_model_data(ids=ids)), [0, -1, 1, 2**31 - 1, -1, 0]
    data = pd.DataFrame({"user": 1, "location": path}) if as_frame else [path]
    assert evaluate(model, data).predictions()["target"].tolist() == [-1, 1, -1, 0]
