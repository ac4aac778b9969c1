"""Finds and opens input files, and reads their Hive partition values."""

from __future__ import annotations

import glob
import gzip
import io
import os
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TextIO
from urllib.parse import unquote

from nextloc_min import _kernel
from nextloc_min.data.ingest.database import MAX_LINE_BYTES
from nextloc_min.errors import DataError
from nextloc_min.schema.options import ReadOptions

PARQUET_SUFFIXES = (".parquet", ".pq")
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".plt", ".dyna", *PARQUET_SUFFIXES)
_PARTITION_PATTERN = re.compile(r"([^=]+)=(.*)")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_TIMESTAMP_REGEX = rb"[0-9]{2}:[0-9]{2}|^1[0-9]{9}"  # a time of day, or Unix time

SIGNATURE_BYTES = 4096
_EXTRACT_HINT = "extract it, and give the extracted files"
_EXPORT_HINT = "export it as CSV or Parquet with one record per row, such as user,time,lat,lon"
_FRAME_HINT = f"{_EXPORT_HINT}; in Python, a DataFrame is also accepted"
# The unsupported formats: (regex for the first bytes, name, hint).
_BINARY_SIGNATURES = (
    (
        rb"PK\x03\x04.*(\[Content_Types\]\.xml|opendocument|xl/|docProps/)",
        "a workbook",
        _EXPORT_HINT,
    ),
    (rb"\xd0\xcf\x11\xe0", "an Excel workbook", _EXPORT_HINT),
    (rb"PK\x03\x04|PK\x05\x06", "a zip archive", _EXTRACT_HINT),
    (rb".{257}ustar(\x0000|  \x00)", "a tar archive", _EXTRACT_HINT),
    (rb"7z\xbc\xaf", "a 7z archive", _EXTRACT_HINT),
    (rb"Rar!\x1a", "a RAR archive", _EXTRACT_HINT),
    (rb"BZh[1-9]1AY&SY", "a bzip2 archive", _EXTRACT_HINT),
    (rb"\xfd7zXZ", "an xz archive", _EXTRACT_HINT),
    (rb"\x28\xb5\x2f\xfd", "a Zstandard archive", _EXTRACT_HINT),
    (rb"\x1f\x8b", "a gzip archive", _EXTRACT_HINT),
    (rb"SQLite format 3\x00", "an SQLite database", _EXPORT_HINT),
    (rb"ARROW1\x00", "an Arrow (Feather) file", _FRAME_HINT),
    (rb"\x93NUMPY", "a numpy array", "load it in Python, and pass the array"),
    (rb"PAR1\x15", "Parquet", "give it uncompressed, named *.parquet, without --path-per-line"),
)
# These must not match a header such as <DATE>,<TIME>, or a first field such as {3F25}.
_TEXT_SIGNATURES = (
    (rb"\s*(<[?!].*)?<gpx\b", "GPX", _EXPORT_HINT),
    (rb"\s*(<[?!].*)?<kml\b", "KML", _EXPORT_HINT),
    (rb"\s*<(\?xml|!DOCTYPE|!doctype|!--|[\w:.-]+(\s+[\w:]+=|>(\r?\n\s*)?<))", "XML", _EXPORT_HINT),
    (rb'\s*\[\s*(\[|"|-?[0-9.]+\s*,)', "JSON", f"{_FRAME_HINT}, as is a list of paths"),
    (rb'\s*(\[\s*)?\{\s*"', "JSON", _FRAME_HINT),
)


@dataclass(frozen=True)
class InputFile:
    """A file, with the names and values of the partition directories (day=1/) in its path."""

    file: str
    partitions: dict[str, str]  # within the data set
    outer_partitions: dict[str, str]  # above the data set's root, so possibly unrelated to it


def find_files(patterns: Sequence[Any], skipped_counts: Counter[str]) -> list[InputFile]:
    """Return each file once, in the order of `patterns` and then by name."""
    files: dict[str, tuple[str, int]] = {}
    for pattern in (os.path.expanduser(os.fspath(pattern)) for pattern in patterns):
        is_glob = not os.path.exists(pattern)
        literal_prefix = re.split(r"[*?[]", pattern)[0] + "*" if is_glob else pattern
        root_depth = len(_split_directories(literal_prefix))
        for file in _expand_pattern(pattern, is_glob, skipped_counts):
            files.setdefault(os.path.realpath(file), (file, root_depth))
    return _attach_partitions(list(files.values()))


def derive_user_ids(files: Sequence[str], user_from: str) -> dict[str, str]:
    """Map each file to its user. Files whose names would give one id are identified by path."""
    paths = {file: Path(os.path.abspath(file)) for file in files}
    if user_from == "folder":
        return {file: str(path.parent) for file, path in paths.items()}
    stems = {
        file: _kernel.normalize_id(Path(path.name.removesuffix(".gz")).stem, False)
        for file, path in paths.items()
    }
    counts, root = Counter(stems.values()), os.path.commonpath([p.parent for p in paths.values()])
    return {
        file: stem if stem and counts[stem] == 1 else os.path.relpath(paths[file], root)
        for file, stem in stems.items()
    }


def remove_incomplete_line(path: Path, separator: str, field_count: int) -> bool:
    """Remove the last line of a UTF-8 table if its writer was interrupted. Return whether it was.

    Such a line has no newline, and has too few fields, an open quote, NUL padding, or a final
    timestamp that is shorter than the fixed width of its column.
    """
    delimiter = separator.encode()
    with path.open("r+b") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - MAX_LINE_BYTES, 0))
        *previous_lines, line = file.read().rsplit(b"\n", 100)
        if not line.replace(delimiter, b"").strip():
            return False
        if line.count(b'"') % 2:  # the quote may instead close a field of several lines
            file.seek(0)
            is_incomplete = sum(text.count(b'"') for text in file) % 2 == 1
        else:
            *widths, width = (
                len(text.rpartition(delimiter)[2]) for text in [*previous_lines[-99:], line]
            )
            last_field = b"".join(previous_lines[-1:]).rpartition(delimiter)[2]
            is_timestamp = re.search(_TIMESTAMP_REGEX, last_field) is not None
            is_fixed_width = is_timestamp and len(set(widths)) == 1
            is_incomplete = (
                b"".join(line.split(b'"')[::2]).count(delimiter) < field_count - 1
                or line.endswith(b"\0")
                or (is_fixed_width and len(widths) > 1 and width < widths[0])
            )
        if is_incomplete:
            file.truncate(size - len(line))
        return is_incomplete


@contextmanager
def open_text(file: str, options: ReadOptions) -> Iterator[TextIO]:
    """Yield the file's text after --skip lines, with universal newlines."""
    opener: Any = gzip.open if file.lower().endswith(".gz") else open
    encoding = "utf-8-sig" if options.encoding.lower() in ("utf-8", "utf8") else options.encoding
    try:
        with opener(file, "rb") as stream:
            check_signature(file, stream.peek(SIGNATURE_BYTES))  # a pipe cannot seek
            with io.TextIOWrapper(stream, encoding) as text:
                for _ in islice(text, options.skip):
                    pass
                yield text
    except UnicodeError as error:
        raise DataError(
            f"{file} is not {options.encoding} text ({error}). Set its encoding with --encoding, "
            "such as cp1252, latin-1, gbk or utf-16"
        ) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DataError(
            f"{file} is a truncated or corrupt gzip file ({error}); download it again"
        ) from None
    except LookupError:
        raise DataError(f"--encoding is {encoding!r}; give one such as cp1252 or gbk") from None


def check_signature(file: str, prefix: bytes) -> None:
    """Reject a file whose first bytes identify an unsupported format.

    No option overrides this, because some options would parse any text as location ids.
    """
    prefix = prefix[:SIGNATURE_BYTES]
    text = prefix.lstrip(b"\xef\xbb\xbf\xfe\xff\0").replace(b"\0", b"")  # UTF-8 or UTF-16
    for signatures, content in ((_BINARY_SIGNATURES, prefix), (_TEXT_SIGNATURES, text)):
        for regex, format_name, hint in signatures:
            if re.match(regex, content, re.DOTALL):
                raise DataError(f"{file} is {format_name}, not a text table; {hint}")


def _expand_pattern(pattern: str, is_glob: bool, skipped_counts: Counter[str]) -> list[str]:
    matches = sorted(glob.glob(pattern, recursive=True)) if is_glob else [pattern]
    table_files: list[str] = []
    other_files: list[str] = []
    for match in matches:
        if not os.path.isdir(match):
            table_files.append(match)
            continue
        entries = glob.glob(os.path.join(glob.escape(match), "**"), recursive=True)
        for file in filter(os.path.isfile, sorted(entries)):
            is_table = file.lower().removesuffix(".gz").endswith(_TABLE_SUFFIXES)
            (table_files if is_table else other_files).append(file)
    skipped_counts["files of other types in a folder"] += len(other_files)
    if not table_files:
        for file in other_files:
            with open(file, "rb") as stream:
                check_signature(file, stream.read(SIGNATURE_BYTES))
        hint = f" (a directory must contain {', '.join(_TABLE_SUFFIXES)})" if matches else ""
        raise DataError(f"{pattern}: no such data file{hint}")
    return table_files


def _split_directories(file: str) -> list[str]:
    return os.path.abspath(file).split(os.sep)[:-1]


def _attach_partitions(files: list[tuple[str, int]]) -> list[InputFile]:
    """Parse the partitions of each (file, depth of the directory that its pattern selected).

    The data set's root is that directory, or a higher partition whose value varies between files.
    A glob that the shell has expanded therefore keeps its partition columns.
    """
    partitions_by_file = [
        [
            (depth, unquote(match[1]), "" if match[2] == _NULL_PARTITION else unquote(match[2]))
            for depth, directory in enumerate(_split_directories(file))
            if (match := _PARTITION_PATTERN.fullmatch(directory))
        ]
        for file, _ in files
    ]
    values = defaultdict(set)
    for partitions in partitions_by_file:
        for depth, name, value in partitions:
            values[depth, name].add(value)
    input_files = []
    for (file, selected_depth), partitions in zip(files, partitions_by_file, strict=True):
        varying_depths = (depth for depth, name, _ in partitions if len(values[depth, name]) > 1)
        root_depth = min([selected_depth, *varying_depths])
        inner = {name: value for depth, name, value in partitions if depth >= root_depth}
        outer = {name: value for depth, name, value in partitions if depth < root_depth}
        input_files.append(InputFile(file, inner, outer))
    return input_files
