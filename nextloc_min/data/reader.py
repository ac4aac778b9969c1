"""Reads files, data frames and lists into paths."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import h3

from nextloc_min import _kernel
from nextloc_min.data.ingest.database import open_database
from nextloc_min.data.ingest.files import InputFile, derive_user_ids, find_files, open_text
from nextloc_min.data.ingest.ids import describe_ids, encode_location_ids
from nextloc_min.data.ingest.layout import TableLayout, resolve_layout
from nextloc_min.data.ingest.records import (
    VALID,
    Records,
    convert_to_h3_cells,
    encode_locations,
    encode_users,
)
from nextloc_min.data.ingest.segmentation import RecordChunk, build_paths, sort_records
from nextloc_min.data.ingest.summary import Summary
from nextloc_min.data.ingest.tables import FRAME_SOURCE, open_file_tables, open_frame_table
from nextloc_min.data.paths import Paths
from nextloc_min.errors import DataError, require_extra
from nextloc_min.schema.column_selection import count_known_names, find_unused_columns
from nextloc_min.schema.options import DEFAULT_RESOLUTION, ReadOptions
from nextloc_min.schema.record_schema import PART_SEPARATOR, RecordSchema
from nextloc_min.schema.step_rule import StepRule
lazy from nextloc_min.data.positions import attach_positions

__all__ = ["ReadOptions", "Summary", "read"]

_DEFAULT_OPTIONS = ReadOptions()

type _RawPath = tuple[str, list[str]]  # a label for errors, and the raw location ids


def read(
    data: Any,
    options: ReadOptions = _DEFAULT_OPTIONS,
    rule: StepRule | None = None,
    *,
    schema: RecordSchema | None = None,
    detailed: bool = False,
    targets: str | None = None,
    skip_missing: bool = False,
) -> tuple[Paths, Summary]:
    """Read location records, and segment them into paths.

    Args:
        data: A file, glob or directory, or a list of them; a pandas or polars DataFrame; a 2-D
            array with one path per row; or a list of paths.
        options: How to interpret the data.
        rule: A model's step rule. It is applied, and `options` must not contradict it.
        schema: A model's schema, which supplies the default columns, time format and missing ids.
        detailed: Whether to keep each step's time and coordinates.
        targets: The name of a boolean column that marks the records to score. Needs `detailed`.
        skip_missing: Whether to skip records without a location, as `compact` does. By default
            they break the path, as under `paper`.

    Returns:
        The paths, and a summary of how the data was interpreted.

    Raises:
        DataError: The data is invalid or ambiguous, or is incompatible with `rule` or `schema`.
        ValueError: A duration or the resolution in `options` is invalid.
        OSError: A file cannot be opened.
        ModuleNotFoundError: The extra [data] is not installed.
    """
    require_extra("data", "duckdb", "h3")
    summary, requested_rule = Summary(), options.resolve_rule(rule)
    use_default_sentinels = schema is None  # a model's list of sentinels is complete
    if schema:
        options = replace(options, missing=(*schema.missing, *options.missing_ids))
    if isinstance(data, str | os.PathLike):
        data = [data]
    files = []
    if isinstance(data, list | tuple) and all(isinstance(item, str | os.PathLike) for item in data):
        files = find_files(data, summary.left_out)
        summary.files = len(files)

    is_table = not options.path_per_line if files else hasattr(data, "columns")
    if is_table:
        paths = _read_tables(
            data, files, options, rule, schema, summary, detailed, targets, skip_missing
        )
    else:
        summary.layout = "a path a line" if files else "paths in memory"
        raw_paths = _iterate_line_paths(files, options) if files else _iterate_list_paths(data)
        paths = _encode_raw_paths(
            raw_paths, options, requested_rule, summary, use_default_sentinels, skip_missing
        )

    if targets is not None and (paths.dataset.target_mask is None or paths.dataset.rule.slot):
        raise DataError(
            "--targets selects a column that marks records, so it needs a table with one record "
            "per row, and steps that are not time slots; omit it"
        )
    if schema:
        _check_id_parts(paths.dataset.ids, schema)
    if paths.dataset.rule.resolution is not None:
        _check_h3_cells(paths.dataset.ids, paths.dataset.rule.resolution)
    return attach_positions(paths) if detailed else paths, summary


def _read_tables(
    data: Any,
    files: list[InputFile],
    options: ReadOptions,
    model_rule: StepRule | None,
    model_schema: RecordSchema | None,
    summary: Summary,
    detailed: bool,
    target_column: str | None,
    skip_missing: bool,
) -> Paths:
    rule, defaults = options.resolve_rule(model_rule), model_schema or RecordSchema()
    with open_database(files[0].file if len(files) == 1 else "the data") as (db, directory):
        user_by_file = {}
        if files and options.user_from:
            user_by_file = derive_user_ids([file.file for file in files], options.user_from)
        if files:
            names = [name for role_names in defaults.columns.values() for name in role_names]
            tables = open_file_tables(db, files, options, directory, summary.left_out, names)
        else:
            tables = iter([open_frame_table(db, data, directory)])
        layouts = (resolve_layout(table, options, rule, defaults) for table in tables)
        if layout := next(layouts, None):
            records = Records(layout, summary, detailed, target_column, user_by_file)
            for later_layout in layouts:
                records.append_table(later_layout)
        if not layout or not summary.records:
            raise DataError(f"{files[0].file if files else FRAME_SOURCE} contains no records")
        names, positions = layout.table.names, layout.position_columns
        unused_columns = find_unused_columns(names, layout.used_columns | positions)
        summary.unused_columns = [names[column] for column in unused_columns]
        summary.layout, summary.columns = layout.description, layout.column_labels
        if positions:
            summary.columns["positions"] = ",".join(names[index] for (index,) in positions.values())

        rule = _adapt_rule(layout, model_rule)
        users = None if layout.hour_count else encode_users(records)
        if layout.has_coordinates and rule.resolution is not None:
            convert_to_h3_cells(records, rule.resolution)
        ids, sentinels = encode_locations(records, use_default_sentinels=model_schema is None)
        schema = replace(layout.schema, missing=sentinels)
        if users is None:
            chunk = _collect_hourly_paths(records, ids)
            return build_paths([chunk], ids, rule, schema, summary, skip_missing)
        summary.users = len(users)
        paths = build_paths(
            sort_records(records), ids, rule, schema, summary, skip_missing, detailed
        )
        return paths.attach_user_ids(users)


def _adapt_rule(layout: TableLayout, model_rule: StepRule | None) -> StepRule:
    """Return the step rule, with the H3 resolution or the 1h slots that `layout` implies."""
    options = layout.options
    rule = options.resolve_rule(model_rule)
    if layout.has_coordinates and rule.resolution is None:
        if model_rule:
            raise DataError(
                "the data has coordinates, but the model was trained on location ids; select the "
                "id column with --location"
            )
        return replace(rule, resolution=DEFAULT_RESOLUTION)
    if layout.hour_count and not (model_rule or rule.slot or rule.moves):
        return StepRule.from_options("1h", options.max_gap, resolution=options.resolution)
    if layout.hour_count and rule.slot not in (0, 3600):
        raise DataError(f"the Changchun layout has slots of 1h, but the step rule is: {rule}")
    return rule


def _collect_hourly_paths(records: Records, ids: NDArray[Any]) -> RecordChunk:
    """As in the paper, drop the Changchun paths with a missing hour, and merge identical ones."""
    db, left_out, hour_count = records.db, records.summary.left_out, records.layout.hour_count
    if ids.dtype == object:
        for raw_id, row in db.execute("SELECT raw_id, first_row FROM raw_ids").fetchall():
            if (text := _kernel.normalize_id(raw_id, False)) and not _kernel.is_integral_text(text):
                raise DataError(f"{records.locate_row(row)}: {text!r} is not a location number")
    codes = db.execute(
        f"""SELECT code FROM records JOIN location_codes ON location IS NOT DISTINCT FROM raw_id
        WHERE status = {VALID} ORDER BY records.rowid"""
    ).fetchnumpy()["code"]
    rows = np.asarray(codes).reshape(-1, hour_count)
    # The id 0 is a missing hour. The last element is for the code -1.
    is_location = np.array([bool(str(location).strip("0")) for location in ids] + [False])
    complete_rows = rows[is_location[rows].all(axis=1)]
    distinct_rows = np.unique(complete_rows, axis=0)
    left_out["paths with a missing hour"] += len(rows) - len(complete_rows)
    left_out["paths identical to another"] += len(complete_rows) - len(distinct_rows)
    path_indices = np.repeat(np.arange(len(distinct_rows), dtype=np.int32), hour_count)
    return RecordChunk(path_indices, distinct_rows.ravel())


def _check_id_parts(ids: NDArray[Any], schema: RecordSchema) -> None:
    """Reject ids with fewer parts than the model's, because they would match no location."""
    names = schema.columns.get("location", [])
    for location in map(str, ids if len(names) > 1 else ()):
        if location.count(PART_SEPARATOR) < len(names) - 1:
            raise DataError(
                f"the model's locations consist of the columns {','.join(names)}, but the data has "
                f"the location {location!r}; select its {len(names)} columns with --location, in "
                f"that order, or join them with {PART_SEPARATOR!r}"
            )


def _check_h3_cells(ids: NDArray[Any], resolution: int) -> None:
    for cell in map(str, ids):
        if not h3.is_valid_cell(cell) or h3.get_resolution(cell) != resolution:
            raise DataError(
                f"the steps are H3 cells at resolution {resolution}, but the data has the location "
                f"{cell!r}; select its coordinates with --lat and --lon or, to train on "
                "ids, omit --resolution"
            )


def _iterate_line_paths(input_files: list[InputFile], options: ReadOptions) -> Iterator[_RawPath]:
    separator_regex = re.escape(options.delimiter) if options.delimiter else r" *[,;\t] *| +"
    for file in (input_file.file for input_file in input_files):
        with open_text(file, options) as text:
            for line_number, line in enumerate(text, options.skip + 1):
                if not line.strip():
                    continue
                fields = re.split(separator_regex, line.strip())
                if line_number == options.skip + 1 and count_known_names(fields, options) > 1:
                    raise DataError(
                        f"{file} has a header; omit --path-per-line, or give --skip {line_number}"
                    )
                yield f"{file}, line {line_number}", [field.strip('"') for field in fields]


def _iterate_list_paths(data: Any) -> Iterator[_RawPath]:
    for path_number, path in enumerate(data if _is_sequence(data) else [data], 1):
        if not _is_sequence(path) or any(map(_is_sequence, locations := list(path))):
            raise DataError(
                f"path {path_number} is not a list of ids. Give files, a frame, a 2-D array with "
                "one path per row, or a list of paths such as [[1, 2, 2], [3, 1]]"
            )
        is_float = isinstance(path, np.ndarray) and path.dtype.kind == "f"
        if is_float and (np.spacing(abs(path)) > 1).any():
            raise DataError(
                f"path {path_number} has {path.dtype} ids that may have lost digits; export them "
                "again as text or 64-bit integers"
            )
        yield f"path {path_number}", list(map(str, locations))


def _encode_raw_paths(
    raw_paths: Iterable[_RawPath],
    options: ReadOptions,
    rule: StepRule,
    summary: Summary,
    use_default_sentinels: bool,
    skip_missing: bool,
) -> Paths:
    raw_codes: dict[str, int] = {}  # in order of first occurrence
    first_labels: list[str] = []  # by raw code
    rows = []
    for label, raw_ids in raw_paths:
        row = [raw_codes.setdefault(raw_id, len(raw_codes)) for raw_id in raw_ids]
        rows.append(np.array(row, np.int32))
        first_labels += [label] * (len(raw_codes) - len(first_labels))
    if not raw_codes:
        raise DataError("the data contains no paths")
    codes, ids, sentinels = encode_location_ids(
        list(raw_codes), first_labels.__getitem__, options.missing_ids, 1, use_default_sentinels
    )
    path_indices = np.repeat(np.arange(len(rows), dtype=np.int32), [len(row) for row in rows])
    summary.records = len(path_indices)
    summary.notes += describe_ids(ids)
    chunk = RecordChunk(path_indices, codes[np.concatenate(rows)])
    return build_paths([chunk], ids, rule, RecordSchema(missing=sentinels), summary, skip_missing)


def _is_sequence(value: Any) -> bool:
    return hasattr(value, "__iter__") and not isinstance(value, str | bytes | dict)
