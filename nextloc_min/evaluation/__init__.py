"""Evaluates a model through the native kernel against baselines. Needs the extra "data"."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from typing import Any

from nextloc_min._io import FilePath
from nextloc_min._validation import validate_positive_integer
from nextloc_min.errors import require_extra
from nextloc_min.model import Model, load
from nextloc_min.schema.record_schema import RecordSchema
from nextloc_min.schema.step_rule import StepRule
lazy from nextloc_min.data.reader import ReadOptions, read
lazy from nextloc_min.data.split import prepare_held_out
lazy from nextloc_min.evaluation.baselines import Baselines, CrossFittedBaselines
lazy from nextloc_min.evaluation.outputs import ReportWriter
lazy from nextloc_min.evaluation.report import Report
lazy from nextloc_min.evaluation.scoring import score_model

__all__ = ["Report", "evaluate"]

_MAX_THREADS = 16


def evaluate(
    model: Model | FilePath,
    data: Any,
    *,
    train: Any = None,
    history: int | None = None,
    time_given: bool = False,
    targets: str | None = None,
    predictions: FilePath | None = None,
    plot: FilePath | None = None,
    **options: Any,
) -> Report:
    """Score a model and the baselines on the same targets.

    Records are converted to steps by the step rule that the model was trained with.

    Args:
        model: A `Model`, or the path of a model file.
        data: Files, a data frame, a 2-D array with one path per row, or a list of paths.
        train: The training data, in any of those forms. It fits the Markov baselines, separates
            seen from unseen windows, and supplies each user's earlier history. Steps of `data`
            that repeat it are not scored.
        history: The minimum number of steps before a target. The default is 1, or the window
            length for a model of the paper preset.
        time_given: Whether the model receives each target's time.
        targets: The name of a column that marks the only records to score.
        predictions: A CSV or Parquet file to write, with one row per target.
        plot: A PNG file to write. Needs the extra "train".
        **options: Fields of `ReadOptions`.

    Returns:
        The metrics of the model and of each baseline.

    Raises:
        DataError: `data` cannot be read, has no targets, or mostly repeats `train`.
        ModelFileError: `model` is not a valid model file.
        ModuleNotFoundError: The extra "data" is not installed.
        OSError: An output cannot be written, or would replace an input or an unrelated file.
        ValueError: An argument is invalid.
    """
    require_extra("data", "duckdb", "h3", "scipy")
    if not isinstance(model, Model):
        model = load(model, threads=min(os.cpu_count() or 1, _MAX_THREADS))
    writer = ReportWriter(predictions, plot, [data, train])
    if history is not None:
        history = validate_positive_integer(history, "--history", 2**31)
    read_options = ReadOptions(**options)
    # A model with no vocabulary applies to any data, so the options choose its step rule.
    rule = model.rule if model.locations or model.rule != StepRule() else None
    schema = _build_read_schema(model) if rule else None
    read_paths = partial(read, schema=schema, detailed=True, skip_missing=model.preset == "compact")
    paths, summary = read_paths(data, read_options, rule, targets=targets)
    paths = paths.recode(model.locations)
    train_paths = None
    if train is not None:
        train_paths, _ = read_paths(train, read_options, paths.dataset.rule)
        train_paths = train_paths.recode(paths.dataset.ids.tolist())
    paths, excluded_counts = prepare_held_out(paths, train_paths, "the data to evaluate")
    baselines = (
        CrossFittedBaselines(paths, model.window)
        if train_paths is None
        else Baselines(train_paths, model.window)
    )
    report = score_model(
        model,
        paths,
        baselines,
        summary.format_brief(),
        min_history=history,
        time_given=time_given,
        target_mask=paths.dataset.target_mask,
    )
    writer.write(report)
    return replace(report, left_out=excluded_counts)


def _build_read_schema(model: Model) -> RecordSchema:
    # A format 1 vocabulary may contain an id such as -1. As in `predict`, it is not missing then.
    known_ids = set(map(str, model.locations))
    missing_ids = tuple(value for value in model.schema.missing if value not in known_ids)
    return replace(model.schema, missing=missing_ids)
