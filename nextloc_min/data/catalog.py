"""The catalog of --places: location ids and their coordinates."""

from __future__ import annotations

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nextloc_min import _kernel
from nextloc_min.data.ingest.database import Database, open_database
from nextloc_min.data.ingest.files import PARQUET_SUFFIXES, find_files, open_text
from nextloc_min.data.ingest.ids import RAW_PART_SEPARATOR, encode_location_ids
from nextloc_min.data.ingest.layout import build_location_expression
from nextloc_min.data.ingest.records import build_fix_sql
from nextloc_min.data.ingest.tables import Table, open_file_tables, open_frame_table
from nextloc_min.data.paths import Coordinates, Dataset
from nextloc_min.errors import DataError
from nextloc_min.schema.column_selection import find_columns, find_position_columns, format_columns
from nextloc_min.schema.options import ReadOptions
from nextloc_min.schema.record_schema import PART_SEPARATOR, get_column_role, split_column_name

_POSITION_TOLERANCE = 10_000  # 1e-7 degrees, between an id's rows
_LONGITUDE_PERIOD = 360 * _kernel.UNITS_PER_DEGREE
# OpenCelliD's exports by country have no header.
_OPENCELLID_ROW_REGEX = r"(GSM|UMTS|CDMA|LTE|NR|NBIOT)(,[-0-9.]*){13}\s*"
_OPENCELLID_COLUMNS = "radio,mcc,net,area,cell,_,lon,lat,_,_,_,_,_,_"
# OpenCelliD's id parts, by a word of a column name.
_ID_PART_BY_WORD = {"mcc": "mcc", "mnc": "net", "net": "net"} | dict.fromkeys(
    ("lac", "tac", "area"), "area"
)


@dataclass(frozen=True)
class LocationCatalog:
    ids: NDArray[Any]
    positions: Coordinates


def read_catalog(source: Any, dataset: Dataset, options: ReadOptions) -> LocationCatalog:
    """Read a file or a data frame, parsing its location ids as those of `dataset` were parsed."""
    if dataset.rule.resolution is not None or dataset.geometry == "grid":
        raise DataError("the data's grid or H3 cells have their own positions; omit --places")
    id_names = dataset.schema.columns.get("location", ["location"])
    label = "--places" if hasattr(source, "columns") else f"--places {source}"
    try:
        with open_database("the list") as (db, directory):
            tables = _open_tables(db, directory, source, options.encoding, id_names)
            rows = [row for table in tables for row in _fetch_rows(table, id_names)]
        if not rows:
            raise DataError("it contains no records")
    except DataError as error:
        # Options in a hint apply to the data, not the catalog.
        cause = re.split(r"[.;] [^.;]*--", str(error))[0]
        example = PART_SEPARATOR.join(map(str, range(1, len(id_names) + 1)))
        joined = f", or location,lat,lon with ids such as {example}" if id_names[1:] else ""
        raise DataError(
            f"{label}: {cause}. Give a {options.encoding} CSV or Parquet table with the columns "
            f"{','.join(id_names)},lat,lon{joined}"
        ) from None

    raw_ids, *coordinates = zip(*rows, strict=True)
    codes, ids, _ = encode_location_ids(
        raw_ids, lambda _: label, dataset.schema.missing, len(id_names), False
    )
    if set(map(str, ids)).isdisjoint(map(str, dataset.ids)):
        raise DataError(
            f"{label} has no location id in common with the data (it has "
            f"{ids[0] if len(ids) else 'none'}, the data has {dataset.ids[0]}); use the same id "
            "format in both"
        )
    fixes = np.array(coordinates, np.int64).T
    has_fix = (codes >= 0) & (fixes[:, 0] != _kernel.NO_POSITION)
    codes, fixes = codes[has_fix], fixes[has_fix]
    positioned_codes, first_rows = np.unique(codes, return_index=True)
    if (unpositioned_ids := np.delete(ids, positioned_codes)).size:
        raise DataError(
            f"{label} has no position for the location {unpositioned_ids[0]}; give its lat and "
            "lon in degrees, or remove its row"
        )
    positions = fixes[first_rows]
    deviations = abs(fixes - positions[codes])
    deviations = np.minimum(deviations, _LONGITUDE_PERIOD - deviations).max(axis=1)
    if (conflicting_codes := codes[deviations > _POSITION_TOLERANCE]).size:
        raise DataError(
            f"{label} gives the location {ids[conflicting_codes[0]]} two positions; keep one row "
            "for it. If the list has several operators or radio types, keep only the data's"
        )
    return LocationCatalog(ids, positions.astype(np.int32))


def _open_tables(
    db: Database, directory: Path, source: Any, encoding: str, id_names: list[str]
) -> Iterator[Table]:
    if hasattr(source, "columns"):
        yield open_frame_table(db, source, directory)
        return
    for file in find_files(source if isinstance(source, list | tuple) else [source], Counter()):
        options = ReadOptions(encoding=encoding)
        # A pipe can be read only once.
        if os.path.isfile(file.file) and not file.file.lower().endswith(PARQUET_SUFFIXES):
            with open_text(file.file, options) as text:
                if re.fullmatch(_OPENCELLID_ROW_REGEX, text.readline()):
                    options = ReadOptions(encoding=encoding, columns=_OPENCELLID_COLUMNS)
        skipped_counts: Counter[str] = Counter()
        yield from open_file_tables(db, [file], options, directory, skipped_counts, id_names)
        for reason, count in (+skipped_counts).items():
            logging.getLogger(__name__).warning("%s: left out %d %s", file.file, count, reason)


def _fetch_rows(table: Table, id_names: list[str]) -> list[tuple[str, int, int]]:
    """Return each row's raw id, with a part for each of `id_names`, and its fix."""
    columns = {"location": _find_id_columns(table.names, id_names)}
    if not (position_columns := find_position_columns(table.names, columns)):
        raise DataError(f"found no coordinates; {format_columns(table.names)}")
    location = build_location_expression(table, columns)
    for check in location.checks:
        if table.db.execute(f"FROM {table.sql} WHERE {check.failure_sql} LIMIT 1").fetchall():
            raise DataError(f"an id in {table.names[check.columns[0]]!r} {check.message}")
    first_column, *other_columns = columns["location"]
    fix = (f"coalesce({build_fix_sql(role)}, {_kernel.NO_POSITION})" for role in ("lat", "lon"))
    rows = table.db.execute(
        f"""SELECT location, {", ".join(fix)}
        FROM (SELECT {location.sql}, {build_location_expression(table, position_columns).sql}
        FROM {table.sql} WHERE trim(c{first_column}) != ?)""",
        [table.names[first_column]],  # skips repeated headers and empty rows
    ).fetchall()
    table.check_rejects()
    if other_columns or not id_names[1:]:
        return rows
    split_count = len(id_names) - 1
    if any(raw_id.count(PART_SEPARATOR) < split_count for raw_id, _, _ in rows):
        raise DataError(f"an id in {table.names[first_column]!r} has too few parts")
    return [
        (raw_id.replace(PART_SEPARATOR, RAW_PART_SEPARATOR, split_count), lat, lon)
        for raw_id, lat, lon in rows
    ]


def _find_id_columns(names: list[str], id_names: list[str]) -> list[int]:
    """Return a column of the same name or meaning for each of `id_names`, or one of whole ids."""
    location_columns = [i for i, name in enumerate(names) if get_column_role(name) == "location"]
    columns = []
    for id_name in id_names:
        part = _get_id_part(id_name) if id_names[1:] else None
        part_columns = [index for index, name in enumerate(names) if _get_id_part(name) == part]
        columns.append(find_columns(names, id_name) or (part_columns if part else location_columns))
    indices = [matches[0] for matches in columns if len(matches) == 1]
    if len(set(indices)) == len(id_names):
        return indices
    if len(location_columns) != 1:
        raise DataError(f"found no unique id column; {format_columns(names)}")
    return location_columns


def _get_id_part(name: str) -> str | None:
    parts = (_ID_PART_BY_WORD.get(word) for word in split_column_name(name))
    return next(filter(None, parts), None)
