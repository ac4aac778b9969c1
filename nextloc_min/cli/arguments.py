"""The commands' arguments."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Collection
from dataclasses import fields
from typing import Any

from nextloc_min import __version__
from nextloc_min._default import MODEL_ENVIRONMENT_VARIABLE
from nextloc_min._train_options import SWEEP_OPTIONS, TrainOptions
from nextloc_min.cli import commands
from nextloc_min.cli.commands import COLUMN_OPTIONS, DEFAULT_SAVE_INTERVAL, SERVICE_CAPACITY
from nextloc_min.data.simulated_records import SIMULATION_KINDS
from nextloc_min.schema.options import ReadOptions
from nextloc_min.service.codec import DEFAULT_RESULT_COUNT

type Subparsers = argparse._SubParsersAction[argparse.ArgumentParser]


def create_parser() -> argparse.ArgumentParser:
    """The parser sets `run` to the command's handler."""
    parser = argparse.ArgumentParser(
        "nextloc-min", description="Small, fast next-location prediction."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_data_commands(subparsers)
    _add_training_commands(subparsers)
    _add_device_commands(subparsers)
    _add_track_command(subparsers)
    return parser


def _add_data_commands(subparsers: Subparsers) -> None:
    parser = _add_command(subparsers, "inspect", "show how data is parsed", commands.run_inspect)
    _add_data_argument(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")
    _add_read_options(parser)

    summary = "evaluate a model against the baselines"
    parser = _add_command(subparsers, "evaluate", summary, commands.run_evaluate)
    parser.add_argument("model", metavar="MODEL")
    _add_data_argument(parser)
    parser.add_argument("--train", nargs="+", metavar="DATA", help="the model's training data")
    parser.add_argument("--history", type=int, metavar="N", help="steps before the first target")
    parser.add_argument("--json", action="store_true", help="print JSON")
    _add_report_options(parser)
    _add_read_options(parser)

    summary = "generate a simulated city, or simulated timestamped records"
    parser = _add_command(subparsers, "simulate", summary, commands.run_simulate)
    parser.add_argument("-o", "--output", required=True, metavar="DIR")
    parser.add_argument(
        "--kind",
        choices=["city", *SIMULATION_KINDS],
        default="city",
        help="city (default) is hourly paths as in the paper; the others are timestamped records",
    )
    parser.add_argument("--locations", type=int, metavar="N", help="location count (city only)")
    parser.add_argument("--paths", type=int, metavar="N", help="path count (city only)")
    parser.add_argument("--users", type=int, metavar="N", help="user count (not for city)")
    parser.add_argument("--days", type=int, metavar="N", help="day count (not for city)")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="random seed (default 0)")


def _add_training_commands(subparsers: Subparsers) -> None:
    parser = _add_command(subparsers, "train", "train and export a model", commands.run_train)
    _add_training_options(parser, "MODEL")
    _add_report_options(parser)

    summary = "search hyperparameters for the smallest accurate model"
    parser = _add_command(subparsers, "tune", summary, commands.run_tune)
    _add_training_options(parser, "MODEL", minutes="time budget of the whole search (default 5)")
    parser.add_argument("--max-size", type=float, metavar="KB", help="maximum model file size")
    parser.add_argument(
        "--tolerance",
        type=float,
        help="acceptable loss of top-1 accuracy from the best trial, in points (default 0.1)",
    )

    summary = "vary one hyperparameter at a time, and plot the results"
    parser = _add_command(subparsers, "sweep", summary, commands.run_sweep)
    _add_training_options(parser, "DIR", SWEEP_OPTIONS)
    parser.add_argument(
        "--own-targets",
        action="store_true",
        help="as in the paper, score each window length from its own first full window",
    )

    summary = "reproduce the paper's Table I"
    parser = _add_command(subparsers, "reproduce", summary, commands.run_reproduce)
    _add_training_options(parser, "DIR")
    parser.add_argument(
        "--crivellari", action="store_true", help="also train the 202M-parameter baseline"
    )


def _add_device_commands(subparsers: Subparsers) -> None:
    parser = _add_command(subparsers, "predict", "predict the next location", commands.run_predict)
    parser.add_argument(
        "window",
        nargs="*",
        metavar="LOCATION",
        help="recent locations, oldest first (default: read one window per line from stdin)",
    )
    _add_prediction_options(parser)
    parser.add_argument("--json", action="store_true", help="print a JSON list for each window")

    parser = _add_command(subparsers, "info", "describe a model file", commands.run_info)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--json", action="store_true", help="print JSON")

    summary = "convert a model file to the current format, which the C library requires"
    parser = _add_command(subparsers, "upgrade", summary, commands.run_upgrade)
    parser.add_argument("model", metavar="OLD")
    parser.add_argument("-o", "--output", required=True, metavar="NEW")


def _add_track_command(subparsers: Subparsers) -> None:
    summary = "reply with one JSON line to each event (user,location[,time] or JSON) or query"
    parser = _add_command(subparsers, "track", summary, commands.run_track)
    _add_prediction_options(parser)
    parser.add_argument(
        "--coverage", type=float, help="cumulative probability of a paging list; -k caps its length"
    )
    parser.add_argument(
        "--capacity",
        type=int,
        help=f"maximum number of users (default: the saved value, else {SERVICE_CAPACITY})",
    )
    parser.add_argument("--idle", metavar="DURATION", help="expire users inactive for this long")
    parser.add_argument(
        "--state", metavar="FILE", help="snapshot to restore users from and save to"
    )
    parser.add_argument(
        "--save-every",
        metavar="DURATION",
        help=f"interval between saves to --state (default {DEFAULT_SAVE_INTERVAL})",
    )
    parser.add_argument("--socket", metavar="PATH", help="serve a Unix socket instead of stdin")
    parser.add_argument(
        "--stats", type=int, metavar="N", help="write live accuracy to stderr every N lines"
    )
    _add_read_options(parser, COLUMN_OPTIONS)


def _add_command(
    subparsers: Subparsers, name: str, summary: str, handler: Callable[[argparse.Namespace], None]
) -> argparse.ArgumentParser:
    parser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    parser.set_defaults(run=handler)
    return parser


def _format_flag(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def _add_data_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", nargs="+", metavar="DATA", help="files, directories or globs")


def _add_read_options(
    parser: argparse.ArgumentParser, names: Collection[str] | None = None
) -> None:
    # An option for each field of ReadOptions, or only for those in `names`.
    group = parser.add_argument_group("reading data", "Common column names are detected.")
    for field in fields(ReadOptions):
        if names is None or field.name in names:
            group.add_argument(_format_flag(field.name), default=None, **field.metadata)


def _add_report_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("evaluation report")
    group.add_argument(
        "--time-given", action="store_true", help="give the model each target's time, as in paging"
    )
    group.add_argument(
        "--targets", metavar="COLUMN", help="score only the records where this column is 1 or true"
    )
    group.add_argument(
        "--predictions", metavar="FILE", help="write one row per target, as .csv or .parquet"
    )
    group.add_argument(
        "--plot", metavar="FILE", help="plot paging, calibration and accuracy by time gap, as .png"
    )


def _add_prediction_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        help=f"model file (default: ${MODEL_ENVIRONMENT_VARIABLE}, else the built-in model)",
    )
    parser.add_argument(
        "-k", type=int, metavar="N", help=f"number of predictions (default {DEFAULT_RESULT_COUNT})"
    )
    parser.add_argument(
        "--least", type=float, default=0, metavar="P", help="minimum probability of a prediction"
    )


def _add_training_options(
    parser: argparse.ArgumentParser,
    output_metavar: str,
    list_options: Collection[str] = (),
    **help_overrides: str,
) -> None:
    """The options in `list_options` accept comma-separated values."""
    _add_data_argument(parser)
    parser.add_argument("-o", "--output", required=True, metavar=output_metavar)
    parser.add_argument("--valid", metavar="FILE", help="validation set; train on all of DATA")
    parser.add_argument(
        "--places", metavar="FILE", help="location,lat,lon of each location to add to the model"
    )
    group = parser.add_argument_group("training", "Defaults depend on the preset and the data.")
    for field in fields(TrainOptions):
        kind = field.metadata["kind"]
        settings: dict[str, Any] = {"type": kind, "metavar": "N" if kind is int else "X"}
        if field.name in list_options:
            parse_item = str if isinstance(kind, tuple) else kind
            settings = {"type": _create_list_parser(parse_item), "metavar": "A,B"}
        elif isinstance(kind, tuple):
            settings = {"choices": kind}
        elif kind is bool:
            action = "store_true" if field.default is False else argparse.BooleanOptionalAction
            settings = {"action": action}
        help_text = help_overrides.get(field.name, field.metadata["help"]).replace("%", "%%")
        flag = _format_flag(field.name)
        group.add_argument(flag, default=None, help=help_text, **settings)
    _add_read_options(parser)


def _create_list_parser(parse_item: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def parse_list(text: str) -> list[Any]:
        return [parse_item(item.strip()) for item in text.split(",")]

    return parse_list
