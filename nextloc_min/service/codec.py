"""Decodes bytes into lines and fields, and encodes predictions as JSON, for track and predict."""

from __future__ import annotations

import codecs
import json
import os
from collections.abc import Iterator
from functools import lru_cache
from typing import Any
lazy import csv

from nextloc_min import _kernel
from nextloc_min._ids import Location
from nextloc_min.model import Model, RankedLocations

DEFAULT_RESULT_COUNT = 5
_MAX_LINE_LENGTH = 1 << 20  # characters
READ_SIZE = 1 << 16  # bytes
_SEPARATORS = "\t;|,"  # in priority order: beside another separator, a comma may be a decimal mark

type LocationValues = list[tuple[Any, Any]]  # (location or None, number)


class LineSplitter:
    """Decodes one stream into lines, independent of chunk boundaries.

    An overlong line is truncated, which bounds memory; `clean_line` then rejects it.
    """

    def __init__(self) -> None:
        self._decode = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode
        self._partial_line = ""
        self._ended_with_carriage_return = False

    def split_chunk(self, chunk: bytes) -> list[str]:
        """Return the lines that `chunk` completes. An empty chunk marks the end of the stream."""
        text = self._decode(chunk, not chunk)
        # A line that ends with \r is returned immediately, so its \n may start the next chunk.
        if self._ended_with_carriage_return:
            text = text.removeprefix("\n")
        self._ended_with_carriage_return = text.endswith("\r")
        lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
        lines[0] = (self._partial_line + lines[0])[:_MAX_LINE_LENGTH]
        self._partial_line = lines.pop()
        return [self._partial_line] if self._partial_line and not chunk else lines


def read_lines(file_descriptor: int) -> Iterator[str]:
    """Yield each line as soon as it is complete."""
    splitter = LineSplitter()
    while chunk := os.read(file_descriptor, READ_SIZE):
        yield from splitter.split_chunk(chunk)
    yield from splitter.split_chunk(b"")


def clean_line(line: str) -> str:
    """Validate a line, and strip its byte-order mark and surrounding spaces."""
    if len(line) >= _MAX_LINE_LENGTH:
        raise ValueError(f"the line exceeds the maximum length of {_MAX_LINE_LENGTH:,} characters")
    if not line.isascii() or "\0" in line:
        if any("\udc80" <= character <= "\udcff" or character == "\0" for character in line):
            raise ValueError(
                "the line is not UTF-8, or has a NUL character; convert the input, for example "
                "with iconv, or remove the NUL"
            )
        line = line.removeprefix("\ufeff")
    if line.startswith("sep="):
        raise ValueError("the line is a spreadsheet's 'sep=' directive; remove it")
    return line.strip(" ")


def split_fields(line: str, separator: str | None = None) -> tuple[list[str], str]:
    """Return a line's fields and their separator, which is detected if `separator` is None."""
    if separator is None:
        unquoted_text = "".join(line.split('"')[::2])
        separator = next((option for option in _SEPARATORS if option in unquoted_text), ",")
    if '"' not in line:
        return [field.strip() for field in line.split(separator)], separator
    try:
        fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise ValueError(f"the line has invalid CSV quoting ({error})") from None
    return [field.strip() for field in fields], separator


def get_id_type(model: Model) -> type | None:
    """Return int or str, or None if the model has no vocabulary."""
    return type(model.locations[0]) if model.locations else None


def _unify_id_types(pairs: LocationValues, id_type: type | None) -> LocationValues:
    """Convert every id to `id_type` if that is lossless for all of them, and otherwise to str.

    The model returns an out-of-vocabulary location as it was passed, which is often as str.
    """
    types = {type(location) for location, _ in pairs if location is not None}
    if types == {id_type} or (id_type is None and len(types) == 1):
        return pairs
    string_ids = (location for location, _ in pairs if isinstance(location, str))
    convert = int if id_type is int and all(map(_kernel.is_integer_id, string_ids)) else str
    return [(None if location is None else convert(location), value) for location, value in pairs]


def format_predictions(predictions: RankedLocations, id_type: type | None) -> str:
    """Return a JSON list of location and probability objects, at a third of json.dumps's cost."""
    entries = [
        f"{_format_entry_prefix(location)}{probability:.7g}}}"
        for location, probability in _unify_id_types(predictions, id_type)
    ]
    return f"[{', '.join(entries)}]"


def format_location_values(pairs: LocationValues, value_key: str, id_type: type | None) -> str:
    """Return a JSON list of objects with the keys "location" and `value_key`."""
    pairs = _unify_id_types(pairs, id_type)
    return json.dumps([{"location": location, value_key: value} for location, value in pairs])


def clear_location_cache() -> None:
    """Erase the cached location ids, which may include one that only a forgotten user visited."""
    _format_entry_prefix.cache_clear()


@lru_cache(maxsize=16_384, typed=True)
def _format_entry_prefix(location: Location) -> str:
    return f'{{"location": {json.dumps(location)}, "probability": '
