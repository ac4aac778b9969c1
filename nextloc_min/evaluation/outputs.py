"""Validates and writes a report's optional files: the predictions and the plot."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import duckdb

from nextloc_min._io import FilePath, atomic_write, check_output_file
from nextloc_min.data.ingest.files import PARQUET_SUFFIXES, find_files
from nextloc_min.errors import require_extra
from nextloc_min.evaluation.plots import is_generated_plot, plot_report
from nextloc_min.evaluation.report import PredictionTable, Report

_PREDICTION_SUFFIXES = (".csv", *PARQUET_SUFFIXES)
_TRAILING_COLUMNS = ["predicted", "probability", "target_rank", "target_probability"]
_MONTH_PATTERN = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
# Text that a spreadsheet does not convert: a short integer, a word that is neither a date nor a
# boolean, or a long hexadecimal id.
_SPREADSHEET_SAFE_PATTERN = re.compile(
    rf"0|[1-9][0-9]{{0,10}}|(?!({_MONTH_PATTERN})[a-z]*\W*[0-9]|(true|false)$)[^\W\d][\w .-]*"
    r"|(?=.*[a-df])[0-9a-f][0-9a-f-]{14,}",
    re.IGNORECASE,
)


class ReportWriter:
    """Writes --predictions and --plot. Create it first, so that an invalid path fails early."""

    def __init__(
        self, predictions: FilePath | None, plot: FilePath | None, inputs: Sequence[Any]
    ) -> None:
        """Each item of `inputs` is a `data` argument of `read`, or None."""
        self._predictions_path = _validate_output_path(
            predictions, "--predictions", _PREDICTION_SUFFIXES, _is_predictions_file
        )
        self._plot_path = _validate_output_path(plot, "--plot", (".png",), is_generated_plot)
        if self._plot_path:
            require_extra("train", "matplotlib")
        if self._predictions_path and _is_input_file(self._predictions_path, inputs):
            raise FileExistsError(
                f"{self._predictions_path} is an input file; pass another path to --predictions"
            )

    def write(self, report: Report) -> None:
        if self._predictions_path:
            _write_predictions(report.prediction_table, self._predictions_path)
        if self._plot_path:
            plot_report(report, self._plot_path)


def _is_input_file(path: Path, inputs: Sequence[Any]) -> bool:
    if not path.exists():
        return False
    items = (item for data in inputs for item in (data if type(data) in (list, tuple) else [data]))
    patterns = [item for item in items if isinstance(item, str | os.PathLike)]
    return any(path.samefile(source.file) for source in find_files(patterns, Counter()))


def _validate_output_path(
    value: FilePath | None,
    option: str,
    suffixes: Sequence[str],
    is_replaceable: Callable[[Path], bool],
) -> Path | None:
    if value is None:
        return None
    path = Path(value)
    if path.suffix.lower() not in suffixes:
        raise ValueError(
            f"{option} is {str(path)!r}; expected a file name ending in {' or '.join(suffixes)}"
        )
    check_output_file(path, f"an output of {option}", is_replaceable, option)
    return path


def _write_predictions(table: PredictionTable, path: Path) -> None:
    is_csv, columns = path.suffix.lower() == ".csv", table.encode_columns()
    expressions, parameters = [], {}
    for name, (_, ids) in columns.items():
        if ids is None:
            expressions.append(f'"{name}"')
            continue
        is_int64 = not is_csv and all(type(id_) is int and abs(id_) < 2**63 for id_ in ids)
        id_list = f"string_split(${name}, chr(0))::{'BIGINT' if is_int64 else 'VARCHAR'}[]"
        expressions.append(f'({id_list})[1 + "{name}"] AS "{name}"')
        # Bind one string, because DuckDB takes seconds to bind a long list.
        parameters[name] = "\0".join(map(_escape_for_spreadsheet if is_csv else str, ids))
    with atomic_write(path) as file, duckdb.connect() as connection:
        os.chmod(file.name, 0o600)  # location traces are personal data
        connection.register("encoded", {name: values for name, (values, _) in columns.items()})
        try:
            connection.execute(
                f"COPY (SELECT {', '.join(expressions)} FROM encoded) TO $file "
                f"(FORMAT {'csv, HEADER' if is_csv else 'parquet'}, USE_TMP_FILE false)",
                {"file": os.path.abspath(file.name), **parameters},
            )
        except duckdb.IOException as error:
            raise OSError(str(error).splitlines()[0]) from None


def _escape_for_spreadsheet(value: object) -> str:
    """Prefix an apostrophe if a spreadsheet would parse a formula, a date or a rounded number."""
    return str(value) if _SPREADSHEET_SAFE_PATTERN.fullmatch(str(value)) else f"'{value}"


def _is_predictions_file(path: Path) -> bool:
    if path.suffix.lower() == ".csv":
        with open(path, "rb") as file:
            return file.readline(200).rstrip().endswith(",".join(_TRAILING_COLUMNS).encode())
    try:
        with duckdb.connect() as connection:
            column_names = connection.read_parquet(str(path)).columns
    except duckdb.Error:
        return False
    return column_names[-len(_TRAILING_COLUMNS) :] == _TRAILING_COLUMNS
