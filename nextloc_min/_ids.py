"""Converts the runtime's location codes to arrays of ids."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Location = int | str


def to_id_array(ids: Sequence[Any]) -> NDArray[Any]:
    """Return an int64 or uint64 array if all ids fit that dtype, or else an object array."""
    if set(map(type, ids)) <= {int}:
        min_id, max_id = min(ids, default=0), max(ids, default=0)
        if max_id < 2**63 or min_id >= 0:
            return np.array(ids, np.int64 if max_id < 2**63 else np.uint64)
    return np.array(ids, object)


def decode_ids(
    codes: NDArray[np.int32], known_ids: NDArray[Any], extra_ids: list[Any]
) -> NDArray[Any]:
    """Index the concatenation of `known_ids` and `extra_ids`, without copying `known_ids`."""
    if not extra_ids:
        return np.asarray(known_ids[codes])
    extra_array = to_id_array(extra_ids)
    if not len(known_ids):
        return np.asarray(extra_array[codes])
    ids: NDArray[Any] = known_ids.take(codes, mode="clip")
    if known_ids.dtype.kind != extra_array.dtype.kind:
        are_integers = known_ids.dtype != object and extra_array.dtype != object
        are_unsigned = are_integers and min(known_ids.min(), extra_array.min()) >= 0
        ids = ids.astype(np.uint64 if are_unsigned else object)
    is_extra = codes >= len(known_ids)
    ids[is_extra] = extra_array[codes[is_extra] - len(known_ids)]
    return ids
