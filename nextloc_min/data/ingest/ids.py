"""Normalizes raw id strings, and encodes them as indices into the sorted distinct ids."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from nextloc_min import _kernel
from nextloc_min._ids import to_id_array
from nextloc_min.data.paths import Codes
from nextloc_min.errors import DataError
from nextloc_min.schema.record_schema import PART_SEPARATOR, get_missing_ids

RAW_PART_SEPARATOR = "\x1f"  # joins the columns of a composite location before normalization
_GROUPED_DIGITS_PATTERN = re.compile(r"[0-9]{1,3}([,.\s][0-9]{3})+")

type Locator = Callable[[int], str]  # formats the file and line of an index, for errors


def encode_user_ids(raw_ids: Sequence[str], locate: Locator) -> tuple[Codes, NDArray[Any]]:
    """Return the code of each raw id (-1 if missing), and the sorted ids."""
    return _encode_ids(_normalize_ids(raw_ids, locate, ()), len(raw_ids), locate)


def encode_location_ids(
    raw_ids: Sequence[str],
    locate: Locator,
    missing_ids: Sequence[str],
    part_count: int = 1,
    use_default_sentinels: bool = True,
) -> tuple[Codes, NDArray[Any], tuple[str, ...]]:
    """Return the code of each raw id (-1 if missing), the sorted ids, and the sentinels applied.

    The sentinels are `missing_ids` and, with `use_default_sentinels`, those of `get_missing_ids`.
    """
    sentinels = tuple(dict.fromkeys(map(_normalize_number, missing_ids)))
    raw_columns = [raw_ids]
    if part_count > 1:
        rows = [raw_id.split(RAW_PART_SEPARATOR) for raw_id in raw_ids]
        raw_columns = [[row[part] for row in rows] for part in range(part_count)]
    columns = [_normalize_ids(raw_column, locate, sentinels) for raw_column in raw_columns]
    if use_default_sentinels:
        distinct_ids = {text for column in columns for text in column.values()}
        sentinels = get_missing_ids(distinct_ids.difference(sentinels), sentinels)
    ids, *later_parts = (
        {index: text for index, text in column.items() if text not in sentinels}
        for column in columns
    )
    for part in later_parts:
        ids = {i: prefix + PART_SEPARATOR + part[i] for i, prefix in ids.items() if i in part}
    return *_encode_ids(ids, len(raw_ids), locate), sentinels


def describe_ids(ids: NDArray[Any]) -> Iterator[str]:
    """Yield notes on words or grouped digits among numeric ids, and on variants of one id."""
    if ids.dtype != object:
        return
    words = [value for value in ids if not _kernel.is_integral_text(str(value))]
    is_text = len(words) > len(ids) / 2 and not all(map(_GROUPED_DIGITS_PATTERN.fullmatch, words))
    if words and not is_text:
        yield f"{len(words):,} of {len(ids):,} ids are not integers, such as {words[0]!r}"
    keys = [normalize("NFKC", normalize("NFKC", str(value)).casefold()) for value in ids]
    counts = Counter(keys)
    if variants := [value for value, key in zip(ids, keys, strict=True) if counts[key] > 1]:
        yield (
            f"{len(variants):,} ids, such as {variants[0]!r}, differ from another only in case, "
            "Unicode normalization or character width, and count as distinct"
        )


def _normalize_ids(
    raw_ids: Sequence[str], locate: Locator, sentinels: Sequence[str]
) -> dict[int, str]:
    """Return the non-missing ids by index. In a column of integers, 3.0 becomes 3."""
    normalized = enumerate(_kernel.normalize_id(raw_id, False) for raw_id in raw_ids)
    ids = {index: text for index, text in normalized if text is not None and text not in sentinels}
    if all(map(_kernel.is_integral_text, ids.values())):
        for index, text in ids.items():
            try:
                ids[index] = text if text.isdigit() else _normalize_number(text)
            except ValueError as error:
                raise DataError(f"{locate(index)}: {error}") from None
    return ids


def _normalize_number(text: str) -> str:
    return _kernel.normalize_id(text, True) or text


def _encode_ids(
    ids_by_index: dict[int, str], count: int, locate: Locator
) -> tuple[Codes, NDArray[Any]]:
    values: list[Any] = list(ids_by_index.values())
    dtype: Any = object
    if values and all(map(_kernel.is_integer_id, values)):
        values = [int(value) for value in values]
        dtype = to_id_array([min(values), max(values)]).dtype
    else:
        for index, text in ids_by_index.items():
            try:
                _kernel.check_id(text)
            except ValueError as error:
                raise DataError(f"{locate(index)}: {error}") from None
    ids = sorted(set(values))
    code_by_id = {value: code for code, value in enumerate(ids)}
    codes = np.full(count, -1, np.int32)
    codes[list(ids_by_index)] = [code_by_id[value] for value in values]
    return codes, np.array(ids, dtype)
