"""Exposes files and data frames as DuckDB queries over the text columns c0, c1, ...

To prevent SQL injection, columns are referenced by index, and file names and options are bound.
"""

from __future__ import annotations

import csv
import glob
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

from nextloc_min import _kernel
from nextloc_min.data.ingest.database import Database, fetch_row
from nextloc_min.data.ingest.files import (
    PARQUET_SUFFIXES,
    SIGNATURE_BYTES,
    InputFile,
    check_signature,
    open_text,
    remove_incomplete_line,
)
from nextloc_min.errors import DataError
from nextloc_min.schema.column_selection import count_known_names, get_option_columns
from nextloc_min.schema.options import ReadOptions
from nextloc_min.schema.record_schema import get_column_role, normalize_column_name

FRAME_SOURCE = "the frame"
_HEADER_SEARCH_ROWS = 100
_SAMPLE_SIZE = 2048
_MAX_REJECTS = 100_000  # rows with a wrong field count; past this, blank rows are errors too


class RowCheck(NamedTuple):
    failure_sql: str  # true for an invalid row
    columns: list[int]  # the error quotes these fields,
    message: str  # and continues with this text


class TextCopy(NamedTuple):
    """A UTF-8 copy of the rows after a text file's header."""

    source: str
    path: Path
    line_offset: int  # the number of source lines that precede the copy


@dataclass(frozen=True)
class Table:
    """A data frame, or consecutive files with the same columns."""

    db: Database
    names: list[str]
    sql: str  # selects file (an index into sources), c0, c1, ...
    sources: list[str]
    separator: str = ""
    copies: list[TextCopy] = field(default_factory=list)  # for text files, one per source
    partition_count: int = 0  # the number of trailing columns that come from directory names
    types: list[str] = field(default_factory=list)  # lower-case; empty for text files

    @property
    def field_count(self) -> int:
        return len(self.names) - self.partition_count

    @property
    def columns_sql(self) -> str:
        return ", ".join(f"c{index}" for index in range(len(self.names)))

    def locate_row(self, file_index: int, row_index: int) -> str:
        """Format the file and line of a row. `row_index` counts the file's accepted rows."""
        if not self.copies:
            return f"{self.sources[file_index]}, row {row_index + 1}"
        copy = self.copies[file_index]
        with copy.path.open(encoding="utf-8", newline="") as text:
            rows = csv.reader(text, delimiter=self.separator)
            lines = (rows.line_num for row in rows if len(row or [""]) >= self.field_count)
            line = next(islice(lines, row_index, None), row_index + 1)
        return f"{copy.source}, line {copy.line_offset + line}"

    def check_rejects(self) -> None:
        """After a full scan, raise DataError for the first non-blank row that DuckDB rejected."""
        if not self.copies:
            return
        rejects = self.db.execute(
            "SELECT file_path, line, error_type, csv_line FROM reject_errors "
            "JOIN reject_scans USING (scan_id, file_id) ORDER BY scan_id DESC, file_id, line"
        ).fetchall()
        for count, (path, line, error_type, text) in enumerate(rejects, 1):
            if text.replace(self.separator, "").strip() or count == _MAX_REJECTS:
                copy = next(copy for copy in self.copies if copy.path.name == Path(path).name)
                actual = error_type.lower()
                if error_type in ("MISSING COLUMNS", "TOO MANY COLUMNS"):
                    actual = len(next(csv.reader([text.strip("\n")], delimiter=self.separator)))
                elif error_type == "UNQUOTED VALUE":
                    actual = "a quote that does not end its field"
                raise DataError(
                    f"{copy.source}, line {copy.line_offset + line}: expected {self.field_count} "
                    f"fields separated by {self.separator!r}, found {actual}. Fix or remove the "
                    "row, quote a field that contains the separator (such as a decimal comma), "
                    "or check --separator and --columns"
                )
        self.db.execute("DROP TABLE reject_errors; DROP TABLE reject_scans")


class Column:
    """A column of a table, with a sample of its first non-missing values to infer formats from."""

    def __init__(self, table: Table, index: int) -> None:
        self.table, self.db, self.source = table, table.db, table.sources[0]
        self.index, self.name = index, table.names[index]
        self.text_sql, self.number_sql = f"trim(c{index})", f"TRY_CAST(c{index} AS DOUBLE)"
        self.sample_sql = f"sample{index}"  # a table with only this column
        rows = self.db.execute(
            f"""CREATE OR REPLACE TEMP TABLE {self.sample_sql} AS SELECT {self.text_sql} AS c{index}
            FROM {table.sql} WHERE {build_present_sql(index)} LIMIT {_SAMPLE_SIZE};
            FROM {self.sample_sql}"""
        ).fetchall()
        self.values: list[str] = [value for (value,) in rows]

    def majority_matches(self, regex: str) -> bool:
        match_count = sum(map(bool, map(re.compile(regex).fullmatch, self.values)))
        return 2 * match_count > len(self.values)


def build_present_sql(column: int) -> str:
    """Return SQL for whether a field is neither empty nor a missing-value word such as NA."""
    missing_tokens = ", ".join(f"'{word}'" for word in _kernel.MISSING_TOKENS)
    return f"coalesce(trim(c{column}), '') NOT IN ({missing_tokens})"


def open_frame_table(db: Database, frame: Any, directory: Path) -> Table:
    copy_path = directory / "frame.parquet"
    if hasattr(frame, "to_batches"):  # pyarrow
        db.from_arrow(frame).write_parquet(str(copy_path))
        table = _open_parquet_table(db, [copy_path], [FRAME_SOURCE])
        pairs = zip(map(str, frame.schema.types), table.types, strict=True)
        return replace(table, types=[arrow if "tz=" in arrow else own for arrow, own in pairs])
    if hasattr(frame, "write_parquet"):  # polars, which DuckDB reads directly only with pyarrow
        types = [str(dtype).lower() for dtype in frame.dtypes]
        names = [name for name, dtype in frame.schema.items() if str(dtype).endswith("Int128")]
        # Parquet has no 128-bit integers.
        frame.cast(dict.fromkeys(names, str)).write_parquet(copy_path)
        return replace(_open_parquet_table(db, [copy_path], [FRAME_SOURCE]), types=types)
    if not hasattr(frame, "reset_index"):
        raise DataError(f"cannot read a {type(frame).__name__}; give a pandas or polars DataFrame")
    if hasattr(frame, "to_wkt"):  # geopandas, whose default text for a point is rounded
        frame = frame.to_wkt(rounding_precision=-1)
    levels = [
        level
        for level, name in enumerate(frame.index.names)
        if (
            name not in frame
            if name
            else frame.index.get_level_values(level).dtype.kind not in "iu"
        )
    ]
    frame = frame.reset_index(levels, allow_duplicates=True)
    names = [str(name) for name in frame.columns]
    frame = frame.set_axis([f"c{index}" for index in range(len(names))], axis=1)
    categoricals = [column for column in frame if frame[column].dtype == "category"]
    dtypes = dict(frame.dtypes) | {c: frame[c].cat.categories.dtype for c in categoricals}
    types = [str(dtype).lower().removesuffix("[pyarrow]") for dtype in dtypes.values()]
    # A direct cast to text would convert integer categories to float if any value is null.
    frame = frame.astype(dict.fromkeys(categoricals, object))
    # DuckDB would infer an object column's type from a sample, and round the other values to it.
    casts = {column: str for column in frame if frame[column].dtype.kind in "Oc"}
    db.register("frame", frame.astype(casts))
    sql = f"(SELECT 0 AS file, {_build_text_casts(len(names))} FROM frame)"
    return Table(db, names, sql, [FRAME_SOURCE], types=types)


def open_file_tables(
    db: Database,
    input_files: list[InputFile],
    options: ReadOptions,
    directory: Path,
    skipped_counts: Counter[str],
    model_names: Sequence[str],
) -> Iterator[Table]:
    """Yield tables in file order. Each is valid until the next is requested.

    Consecutive files with the same columns form one table, as a data set can have thousands.
    A header is detected by the recognized names, those in `options`, and `model_names`.
    """
    inputs_by_path = {input_file.file: input_file for input_file in input_files}

    def get_group_key(file: str) -> tuple[bool, list[str], list[str]]:
        is_parquet, input_file = file.lower().endswith(PARQUET_SUFFIXES), inputs_by_path[file]
        return is_parquet, [*input_file.partitions], [*input_file.outer_partitions]

    for (is_parquet, *_), group in groupby(inputs_by_path, get_group_key):
        files = list(group)
        if is_parquet:
            tables = _open_parquet_tables(db, files)
        else:
            tables = _open_text_tables(db, files, options, directory, skipped_counts, model_names)
        for table in tables:
            table_inputs = [inputs_by_path[file] for file in table.sources]
            yield _add_partition_columns(table, table_inputs, options)


def _add_partition_columns(
    table: Table, input_files: list[InputFile], options: ReadOptions
) -> Table:
    """Add a column for each partition, unless the files have a column of that name."""
    inner_names = [*input_files[0].partitions]
    outer_names = [
        name
        for name in input_files[0].outer_partitions
        if _is_outer_partition_needed(name, table.names + inner_names, options)
    ]
    names_by_key = {normalize_column_name(name): name for name in outer_names + inner_names}
    file_keys = set(map(normalize_column_name, table.names))
    names = [name for key, name in names_by_key.items() if key not in file_keys]
    if not names:
        return table

    # Empty rows and repeated headers must remain detectable. A single blank column is a value.
    db, width = table.db, len(table.names)
    row_text = f"replace(concat({table.columns_sql}), ' ', '')"
    is_empty = f"coalesce(c0, '') < '!' AND {row_text} = ''" if width > 1 else "false"
    db.execute("SET VARIABLE own_names = ?", [[name.replace(" ", "") for name in table.names]])
    is_header = (
        "replace(c0, ' ', '') = getvariable('own_names')[1] "
        f"AND {row_text} = array_to_string(getvariable('own_names'), '')"
    )
    columns = []
    for index, name in enumerate(names, width):
        values = [(file.outer_partitions | file.partitions)[name] for file in input_files]
        db.execute(f"SET VARIABLE partition{index} = ?", [[name, *values]])
        variable = f"getvariable('partition{index}')"
        columns.append(
            f"""CASE WHEN {is_empty} THEN NULL WHEN {is_header} THEN {variable}[1]
            ELSE nullif({variable}[file + 2], '') END AS c{index}"""
        )
    sql = f"(SELECT *, {', '.join(columns)} FROM {table.sql})"
    return replace(table, names=table.names + names, sql=sql, partition_count=len(names))


def _is_outer_partition_needed(name: str, other_names: list[str], options: ReadOptions) -> bool:
    """Return whether an option selects the partition, or it is the only source of user ids."""
    selected_keys = {
        normalize_column_name(column)
        for role in ("user", "time", "day", "slot", "location")
        for column in get_option_columns(options, role, other_names)
    }
    has_user = options.user or options.user_from or "user" in map(get_column_role, other_names)
    is_only_user = get_column_role(name) == "user" and not has_user
    return normalize_column_name(name) in selected_keys or is_only_user


def _open_parquet_tables(db: Database, files: list[str]) -> Iterator[Table]:
    for file in files:
        with open(file, "rb") as stream:
            prefix = stream.read(SIGNATURE_BYTES)
            stream.seek(max(os.path.getsize(file) - 4, 0))
            if not prefix.startswith(b"PAR1"):
                check_signature(file, prefix)
            if stream.read() != b"PAR1":
                raise DataError(
                    f"{file} is a truncated or invalid Parquet file; write or download it again"
                )
    # One scan casts all files to the types of the first, which could round their ids.
    schemas = db.execute(
        """SELECT file_name, list((name, duckdb_type, num_children) ORDER BY column_id)
        FROM parquet_schema(?) GROUP BY file_name""",
        [_escape_paths(files)],
    ).fetchall()
    schema_by_path = dict(schemas)
    for _, group in groupby(files, lambda file: schema_by_path[os.path.abspath(file)]):
        group_files = list(group)
        yield _open_parquet_table(db, group_files, group_files)


def _open_parquet_table(db: Database, files: Sequence[str | Path], sources: list[str]) -> Table:
    db.execute("SET VARIABLE files = ?", [_escape_paths(files)])
    scan = "read_parquet(getvariable('files'), hive_partitioning = false)"
    rows = db.execute(f"DESCRIBE FROM {scan}").fetchall()
    names, types = [row[0] for row in rows], [row[1].lower() for row in rows]
    aliases = ", ".join(f"c{index}" for index in range(len(names)))
    selection = f"file_index::INTEGER AS file, {_build_text_casts(len(names))}"
    return Table(db, names, f"(SELECT {selection} FROM {scan} t({aliases}))", sources, types=types)


def _build_text_casts(column_count: int) -> str:
    return ", ".join(f"c{index}::VARCHAR AS c{index}" for index in range(column_count))


def _escape_paths(files: Sequence[str | Path]) -> list[str]:
    """DuckDB would expand a name such as a[1].csv as a glob."""
    return [glob.escape(os.path.abspath(file)) for file in files]


def _open_text_tables(
    db: Database,
    files: list[str],
    options: ReadOptions,
    directory: Path,
    skipped_counts: Counter[str],
    model_names: Sequence[str],
) -> Iterator[Table]:
    copies: list[TextCopy] = []  # of the consecutive files that share `dialect`
    dialect: tuple[list[str], str] = ([], "")  # column names and separator
    separator_by_header: dict[str, str] = {}
    copy_directory = Path(tempfile.mkdtemp(dir=directory))
    for file_index, file in enumerate(files):
        path = copy_directory / f"{file_index}.csv"
        with open_text(file, options) as text, path.open("w", encoding="utf-8", newline="") as copy:
            head = list(islice(text, _HEADER_SEARCH_ROWS))
            if not "".join(head).strip():
                skipped_counts["empty files"] += 1
                continue
            if "\0" in head[0]:
                raise DataError(f"{file} has NUL bytes; give --encoding utf-16-le or utf-16-be")
            header_index = _find_header(head, file, options, model_names)
            header = "" if options.column_names else head[header_index]
            if header not in separator_by_header:
                separator_by_header[header] = options.delimiter or _sniff_separator(
                    db, header or "".join(head), directory
                )
            separator = separator_by_header[header]
            rows = csv.reader(head[header_index:], delimiter=separator, skipinitialspace=True)
            names = options.column_names or [name.strip() for name in next(rows)]
            body_index = header_index + rows.line_num
            copy.writelines(head[body_index:])
            shutil.copyfileobj(text, copy, 1 << 20)
        skipped_counts["incomplete last lines"] += remove_incomplete_line(
            path, separator, len(names)
        )
        skipped_counts["lines above a header"] += options.skip + header_index
        if copies and (names, separator) != dialect:
            yield _open_text_table(db, copies, *dialect)
            copies = []
        dialect = names, separator
        copies.append(TextCopy(file, path, options.skip + body_index))
    if copies:
        yield _open_text_table(db, copies, *dialect)


def _open_text_table(
    db: Database, copies: list[TextCopy], names: list[str], separator: str
) -> Table:
    db.execute("SET VARIABLE files = ?", [_escape_paths([copy.path for copy in copies])])
    db.execute("SET VARIABLE separator = ?", [separator])
    columns = ", ".join(f"c{index}: 'VARCHAR'" for index in range(len(names)))
    sql = f"""(SELECT file_index::INTEGER AS file, * FROM read_csv(
        getvariable('files'), delim = getvariable('separator'), columns = {{{columns}}},
        auto_detect = false, header = false, quote = '"', escape = '"', new_line = '\\n',
        hive_partitioning = false, store_rejects = true, rejects_limit = {_MAX_REJECTS}))"""
    return Table(db, names, sql, [copy.source for copy in copies], separator, copies)


def _sniff_separator(db: Database, text: str, directory: Path) -> str:
    # The sniffer's other results are unreliable: it skips valid rows that precede a ragged one,
    # and treats an apostrophe as a quote and # as a comment.
    sample_path = directory / "head.csv"
    sample_path.write_text(text, encoding="utf-8", newline="")
    query = """SELECT Delimiter FROM sniff_csv(?, all_varchar = true, header = false, quote = '"',
        escape = '"', comment = '', ignore_errors = true, buffer_size = 4000000)"""
    return str(fetch_row(db, query, _escape_paths([sample_path]))[0])


def _find_header(
    lines: list[str], file: str, options: ReadOptions, model_names: Sequence[str]
) -> int:
    """Return the index of the first line with the most known names, or 0 with --columns."""
    separator_regex = f"[,;|\t{re.escape(options.delimiter or '')}]"
    extra_keys = {
        normalize_column_name(name)
        for name in model_names
        if not count_known_names([name], options)
    }
    name_counts = [
        count_known_names(row, options)
        + sum(normalize_column_name(value) in extra_keys for value in row if extra_keys)
        for row in (re.split(separator_regex, line) for line in lines)
    ]
    if options.column_names:
        if name_counts[0] > 1:
            skip = options.skip + 1
            raise DataError(f"{file} has a header; omit --columns, or skip it with --skip {skip}")
        return 0
    if not any(name_counts):
        raise DataError(
            f"{file}: found no header with known column names. If it has a header, select its "
            "columns with --user, --time and --location, and check --separator. If it has none, "
            "give the names, as in --columns user,time,location. If each line is a path, give "
            "--path-per-line"
        )
    return name_counts.index(max(name_counts))
