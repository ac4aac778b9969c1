"""The report's text, predictions, paging curves, target mask and output files."""

import json

import h3
import numpy as np
import pandas as pd
import pytest
from helpers import reference
from helpers.evaluation_data import (
    FAST_TRAIN_OPTIONS,
    FIX_MODEL_PATH,
    MODEL,
    generate_records,
    generate_straight_trips,
)

from nextloc_min import DataError, Model, Tracker, load
from nextloc_min.cli import main
from nextloc_min.evaluation import evaluate, scoring
from nextloc_min.evaluation.metrics import PagingCurve
from nextloc_min.evaluation.report import format_paging_summary
from nextloc_min.schema.step_rule import StepRule
from nextloc_min.training import train

RECORDS = generate_records()
VALIDATION_RECORDS = generate_records(seed=2).assign(user=RECORDS.user + "v")


@pytest.fixture(scope="module")
def timed_model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("timed") / "model.npz"
    train(generate_records(seed=1), path, **FAST_TRAIN_OPTIONS)
    return path


def test_first_line_describes_the_evaluated_data():
    model_data = reference.create_model_data()
    model_data.header["validation"] = {"model": 0.1, "Markov 1": 0.9}
    report = evaluate(Model(model_data), RECORDS)
    first_line, *other_lines = str(report).splitlines()
    assert f"{report.get_accuracies()['model']:.2%}" in first_line
    assert "validation" not in first_line and report.as_dict()["verdict"] == first_line
    assert any("90.00%" in line for line in other_lines)


def test_report_on_validation_data_warns_of_selection_bias(tmp_path, capsys):
    train_file, valid_file = str(tmp_path / "train.csv"), str(tmp_path / "valid.csv")
    RECORDS.to_csv(train_file, index=False)
    VALIDATION_RECORDS.to_csv(valid_file, index=False)
    command = ["train", train_file, "-o", str(tmp_path / "model.npz"), "--iterations", "5"]
    for options in (["--valid", valid_file], ["--test-share", "0"], []):
        assert main(command + options) == 0
        assert ("selected the weights" in capsys.readouterr().out) == bool(options)


@pytest.mark.parametrize(
    ("model_hit_rates", "expected"),
    [([0.6, 1.0], "The model needs 3.0 cells"), ([0.6, 0.7], "The model does not reach")],
)
def test_paging_summary_compares_cell_counts_at_equal_hit_rate(model_hit_rates, expected):
    baseline = PagingCurve([1, 13.4], [0.5, 0.8])
    curves = {"model": PagingCurve([1, 5], model_hit_rates), "most recent": baseline}
    summary = format_paging_summary(curves)
    assert "80.0%" in summary and "13.4 cells" in summary and expected in summary


@pytest.mark.parametrize("uses_fixes", [False, True])
@pytest.mark.parametrize("time_given", [False, True])
def test_predictions_and_paging_curve_match_a_tracker(timed_model_path, uses_fixes, time_given):
    model = load(FIX_MODEL_PATH if uses_fixes else timed_model_path)
    frame, tracker = generate_straight_trips() if uses_fixes else RECORDS, Tracker(model)
    predictions, targets = [], []
    for row in frame.itertuples():
        location = (row.lat, row.lon) if uses_fixes else row.location
        if row.user in tracker:
            predictions.append(tracker.predict(row.user, 16, at=row.time if time_given else None))
            targets.append(
                h3.latlng_to_cell(*location, model.rule.resolution) if uses_fixes else location
            )
        tracker.update(row.user, location, row.time)
    report = evaluate(model, frame, time_given=time_given)
    rows, target_records = pd.DataFrame(report.predictions()), frame[frame.duplicated("user")]
    assert rows.user.tolist() == target_records.user.tolist() and rows.target.tolist() == targets
    assert rows.time.tolist() == pd.to_datetime(target_records.time, unit="s").tolist()
    top_locations, top_probabilities = zip(*(pairs[0] for pairs in predictions), strict=True)
    assert tuple(rows.predicted) == top_locations
    assert tuple(rows.probability) == pytest.approx(top_probabilities, abs=1e-4)
    assert sum(row["targets"] for row in report.silences.values()) == len(targets)

    paging_lists = [
        [top[0], *(location for location, probability in others if probability >= 0.01)]
        for top, *others in predictions
    ]
    hits = [target in cells for target, cells in zip(targets, paging_lists, strict=True)]
    curve, point_index = report.paging["model"], 80  # the point with a threshold of 0.01
    assert curve.cells[point_index] == pytest.approx(
        np.mean(list(map(len, paging_lists))), abs=0.01
    )
    assert curve.hits[point_index] == pytest.approx(np.mean(hits), abs=0.01)


def test_paging_sample_keeps_the_positions_of_unknown_cells(monkeypatch):
    """A large report pages a sample of each batch. All cells here are outside the vocabulary."""
    compute_top_probabilities, comparisons = scoring.compute_top_probabilities, []

    def compare_last_row(model, batch, *options):
        sample = batch.select(np.array([-1]))
        expected = scoring.score_batch(model, sample).top_probabilities[0]
        comparisons.append((compute_top_probabilities(model, sample, *options)[0, 0], expected))
        return compute_top_probabilities(model, batch, *options)

    monkeypatch.setattr(scoring, "compute_top_probabilities", compare_last_row)
    steps = np.arange(12)
    trip = {"user": 1, "time": 1_700_000_000 + 15 * steps, "lat": 10 + 0.004 * steps, "lon": 20.0}
    evaluate(FIX_MODEL_PATH, pd.DataFrame(trip))
    assert comparisons
    assert all(actual == pytest.approx(expected, abs=1e-7) for actual, expected in comparisons)


def test_unmarked_records_are_only_history(timed_model_path):
    frame = RECORDS.sample(frac=1, random_state=0)
    is_early = frame.time < frame.groupby("user").time.transform("median")
    report = evaluate(timed_model_path, frame[~is_early], train=frame[is_early], targets="scored")
    all_rows = pd.DataFrame(evaluate(timed_model_path, frame).predictions())
    marked = frame[~is_early & (frame.scored == 1)][["user", "time"]]
    expected = all_rows.merge(marked.assign(time=marked.time.astype("datetime64[s]")))
    pd.testing.assert_frame_equal(pd.DataFrame(report.predictions()), expected)


@pytest.mark.parametrize(
    ("model", "data", "options", "message"),
    [
        (MODEL, RECORDS, {"targets": "absent"}, "needs one column 'absent'"),
        (MODEL, RECORDS.assign(scored="maybe"), {"targets": "scored"}, "row 1: scored 'maybe'"),
        (MODEL, RECORDS.assign(scored=False), {"targets": "scored"}, "marks no record"),
        (MODEL, [[1, 2, 3]], {"targets": "scored"}, "one record per row"),
        (
            Model(reference.create_model_data(rule=StepRule.from_options("1h", None))),
            RECORDS,
            {"targets": "scored"},
            "not time slots",
        ),
        (MODEL, [[1, 2, 3]], {"time_given": True}, "needs data with timestamps"),
    ],
)
def test_inapplicable_option_is_rejected(model, data, options, message):
    with pytest.raises(DataError, match=message):
        evaluate(model, data, **options)


@pytest.mark.parametrize("valid", [None, VALIDATION_RECORDS])
def test_report_options_do_not_change_the_trained_model(tmp_path, valid):
    options = {"valid": valid, **FAST_TRAIN_OPTIONS}
    default_report = train(RECORDS, tmp_path / "a.npz", **options).report
    options |= {"time_given": True, "targets": "scored", "predictions": tmp_path / "rows.csv"}
    report = train(RECORDS, tmp_path / "b.npz", **options).report
    assert (tmp_path / "a.npz").read_bytes() == (tmp_path / "b.npz").read_bytes()
    assert len(pd.read_csv(tmp_path / "rows.csv")) == report.targets < 0.7 * default_report.targets
    assert "times given" in str(report)


def test_ids_are_escaped_in_csv_and_exact_in_parquet(tmp_path):
    unsafe_ids = ["=1+1", "+4477", "@x", "-a", "007", "262011234567890", "1e5", "3-4", "MAR1", "'q"]
    safe_ids = ["ann", "751", "8928308280fffff"]
    users = np.repeat(unsafe_ids + safe_ids, 2)
    frame = pd.DataFrame({"user": users, "location": ["=A1", "b"] * 13})
    frame["location"] += frame.user
    for name in ("rows.csv", "rows.parquet") * 2:  # the second pass replaces the files
        report = evaluate(MODEL, frame, predictions=tmp_path / name)
        assert (tmp_path / name).stat().st_mode & 0o077 == 0
    csv_rows = pd.read_csv(tmp_path / "rows.csv", dtype=str)
    assert set(csv_rows.user) == {*safe_ids, *(f"'{user}" for user in unsafe_ids)}
    assert csv_rows.previous.str.startswith("'=A1").all()
    parquet_rows = pd.read_parquet(tmp_path / "rows.parquet")
    assert parquet_rows.user.tolist() == report.predictions()["user"].tolist()


def test_command_overwrites_only_its_own_outputs(tmp_path, timed_model_path, capsys):
    data, rows, plot = (str(tmp_path / name) for name in ("data.csv", "rows.csv", "plot.png"))
    RECORDS.to_csv(data, index=False)
    command = ["evaluate", str(timed_model_path)]
    valid_arguments = [data, "--json", "--predictions", rows, "--plot", plot]
    assert main(command + valid_arguments) == 0
    assert "16 most recent cells" in json.loads(capsys.readouterr().out)["paging_verdict"]
    assert main(command + valid_arguments) == 0
    (tmp_path / "photo.png").write_text("user data")
    expected_contents = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for arguments, message in (
        ([data, "--predictions", data], "is not an output of --predictions"),
        ([str(tmp_path), "--location", "target", "--predictions", rows], "is an input"),
        ([data, "--train", rows, "--predictions", rows], "is an input"),
        ([data, "--plot", str(tmp_path / "photo.png")], "is not an output of --plot"),
        ([data, "--predictions", str(tmp_path / "rows.xlsx")], "ending in .csv"),
    ):
        assert main(command + arguments) != 0
        assert message in capsys.readouterr().err
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == expected_contents


def test_nyc_protocol_has_the_published_target_count(real_data):
    directory = real_data / "nyc"
    history = [directory / "train.csv", directory / "valid.csv"]
    report = evaluate(MODEL, directory / "test.csv", train=history, targets="target_sthgcn")
    assert report.targets == 1348
