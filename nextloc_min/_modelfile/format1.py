"""Migrates a format 1 model file to format 2, which the loader then validates.

Format 1 has the same tensors, but they are compressed, the locations are a JSON list,
"tables.places" is always int32, and the header may lack the feature groups and the record schema.

The emitted header must stay the same byte for byte. A snapshot stores its CRC, so a change would
reset the live accuracy of a restored tracker. That is why this module has its own defaults.
"""

from __future__ import annotations

import io
import json
import math
import os
import zipfile
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from nextloc_min import _kernel
from nextloc_min._io import FilePath
from nextloc_min._modelfile.container import ModelData, serialize_model
from nextloc_min._modelfile.header import ModelHeader, get_tensor_specs
from nextloc_min.errors import ModelFileError
from nextloc_min.schema.record_schema import get_missing_ids

_MAX_HEADER_BYTES = 1 << 20
_MAX_NPY_PREAMBLE_BYTES = 256
_TRANSITION_LOCATIONS = "tables.places"
_COMPACT_FEATURE_GROUPS = ["embedding", "prior", "window", "transitions"]
_TIME_FIELD_DEFAULTS = {"time_format": "", "slot_length": 0, "clock_digits": ""}


def migrate_file(path: FilePath) -> bytes:
    """Return the file as format 2. Raise ModelFileError unless it is a valid format 1 file."""
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return serialize_model(_read_archive(archive))
        except MemoryError:
            raise
        except Exception as error:  # zipfile, zlib, json and numpy raise many types on corruption
            cause = f"missing entry ({error})" if isinstance(error, KeyError) else str(error)
            raise ModelFileError(
                f"{os.fspath(path)} is not a usable nextloc-min model: {cause}. "
                "Copy it again, or create one with `nextloc-min train`."
            ) from error


def _read_archive(archive: zipfile.ZipFile) -> ModelData:
    old_header = json.loads(_read_member(archive, "header", _MAX_HEADER_BYTES).tobytes())
    if old_header["format"] != 1:
        raise ValueError(
            f"it has format {old_header['format']!r} and is compressed; only format 1 may be "
            "compressed, so write it with numpy.savez"
        )
    header = _migrate_header(old_header)
    specs = get_tensor_specs(header)  # also validates the sizes that bound the reads below

    max_locations_bytes = _MAX_HEADER_BYTES + _kernel.MAX_ID_BYTES * header["locations"]
    locations = json.loads(_read_member(archive, "locations", max_locations_bytes).tobytes())
    if not isinstance(locations, list) or set(map(type, locations)) not in (set(), {int}, {str}):
        raise ValueError("locations must be a list of only integers or only strings")
    if "conventions" not in old_header:
        header["conventions"]["missing"] = get_missing_ids(locations)
    arrays = {name: _read_tensor(archive, name, *spec) for name, spec in specs.items()}
    return ModelData(header, locations, arrays)


def _migrate_header(old_header: dict[str, Any]) -> ModelHeader:
    is_compact = old_header["preset"] == "compact"
    defaults = {
        "format": 2,
        "preset": old_header["preset"],
        "features": _COMPACT_FEATURE_GROUPS if is_compact else ["embedding"],
        "heads": ["copy" if is_compact else "softmax"],
        "geometry": "none",
        "ids": "int64",
        **dict.fromkeys(("id_bytes", "visited", "units", "ages", "table_rows", "table_entries"), 0),
        "rule": {"slot": 0, "max_gap": 0, "moves": False, "resolution": None},
        "conventions": {"columns": {}, "missing": (), **_TIME_FIELD_DEFAULTS},
        "parameters": {},
        "validation": {},
        "notes": [],
    }
    header = defaults | old_header | {"format": 2}
    if is_compact:
        header["visited"], header["ages"] = header["locations"], header["window"]
    return cast(ModelHeader, header)


def _read_tensor(
    archive: zipfile.ZipFile, name: str, dtype: str, shape: tuple[int, ...]
) -> NDArray[Any]:
    is_narrowed = name == _TRANSITION_LOCATIONS and dtype == "<u2"
    item_size = np.dtype(np.int32 if is_narrowed else dtype).itemsize
    tensor = _read_member(archive, name, item_size * math.prod(shape))
    if not is_narrowed or tensor.dtype != np.int32:
        return tensor  # the loader checks the dtype
    narrowed = tensor.astype(dtype)
    if not np.array_equal(tensor, narrowed):
        raise ValueError(f"in {name}, an entry is out of range; expected 0 to 65535")
    return narrowed


def _read_member(archive: zipfile.ZipFile, name: str, max_data_bytes: int) -> NDArray[Any]:
    info = archive.getinfo(f"{name}.npy")
    if info.file_size > (max_bytes := max_data_bytes + _MAX_NPY_PREAMBLE_BYTES):
        raise ValueError(f"{name} is too large: {info.file_size} bytes; the limit is {max_bytes}")
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{name} has the unsupported compression method {info.compress_type}")
    with archive.open(info) as member:
        data = member.read(info.file_size + 1)  # reaching the end verifies the checksum
    # numpy.lib.format.read_array would first allocate whatever shape the member declares.
    stream = io.BytesIO(data)
    np.lib.format.read_magic(stream)
    shape, is_fortran_order, dtype = np.lib.format.read_array_header_1_0(stream)
    array = np.frombuffer(data, dtype, offset=stream.tell())
    return array.reshape(shape, order="F" if is_fortran_order else "C")
