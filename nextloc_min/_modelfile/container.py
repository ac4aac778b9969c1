"""Converts between a model's arrays and the uncompressed .npz archive that stores them."""

from __future__ import annotations

import io
import json
import os
import re
from typing import Any, NamedTuple, cast
lazy import zipfile
lazy from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nextloc_min import _kernel
from nextloc_min._ids import Location
from nextloc_min._io import FilePath, atomic_write, check_output_file
from nextloc_min._modelfile.header import ModelHeader
from nextloc_min.errors import ModelFileError

# A neutral suffix, such as .bin or .new, implies no format and is accepted.
_OTHER_FORMAT_SUFFIXES = (
    "onnx|ort|tflite|lite(rt)?|pt[he2]?|torchscript|ckpt|safetensors|gguf|h(df)?5|keras|pb|pmml"
    "|ml(model|package)|engine|trt|pkl|pickle|joblib|npy|mat|[ch]|cpp|so|jsonl?|ya?ml|xml|[ct]sv"
    "|txt|parquet|xlsx?|png|pdf|html|tar|t?gz|bz2|xz|zst"
)


class ModelData(NamedTuple):
    header: ModelHeader
    locations: list[Location]
    arrays: dict[str, NDArray[Any]]


def pack_integer_weights(weights: NDArray[Any], precision: str) -> NDArray[Any]:
    """Convert a matrix of quantized weights to the stored layout of "int8" or "int4"."""
    if precision == "int8":
        return weights.astype(np.int8)
    # Each four-byte word holds eight weights, offset by 8. The first four are the low nibbles.
    padded = np.pad(weights, ((0, 0), (0, -weights.shape[1] % 8)))
    words = (padded + 8).astype(np.uint8).reshape(len(weights), -1, 2, 4)
    low, high = words[:, :, 0], words[:, :, 1]
    return cast(NDArray[Any], (low | high << 4).reshape(len(weights), -1))


def serialize_model(data: ModelData) -> bytes:
    """Return the file's bytes. Unlike numpy.savez, the output is deterministic."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in _encode_members(data).items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w") as member:
                np.lib.format.write_array(member, np.asarray(array, order="C"), allow_pickle=False)
    return file.getvalue()


def write_model(path: FilePath, data: ModelData) -> None:
    """Write atomically. If the loader rejects `data`, raise ModelFileError and write nothing."""
    with atomic_write(path) as file:
        serialized = serialize_model(data)
        open_bytes(serialized, path)
        file.write(serialized)


def check_model_path(path: Path) -> None:
    """Raise OSError or ValueError unless a model may be written to `path`."""
    check_output_file(path, "a model", _is_model_file)
    if re.fullmatch(_OTHER_FORMAT_SUFFIXES, path.suffix[1:].lower()):
        raise ValueError(
            f"-o is {path}, but models are written only as .npz, not as {path.suffix}; "
            f"give -o {path.with_suffix('.npz')}"
        )


def open_bytes(data: bytes, name: FilePath = "the model", isa: str = "") -> _kernel.ModelFile:
    """Load a file of the current format from memory. `name` is for error messages."""
    try:
        return _kernel.ModelFile.from_bytes(data, os.fsencode(name), isa)
    except _kernel.BadModel as error:
        raise ModelFileError(str(error)) from None


def get_model_data(file: _kernel.ModelFile) -> ModelData:
    arrays = file.copy_tensors()
    del arrays["locations"]
    return ModelData(json.loads(file.header), list(file.get_locations()), arrays)


def _is_model_file(path: Path) -> bool:
    """Check only the header, so that a model of any format version matches."""
    try:
        with zipfile.ZipFile(path) as archive, archive.open("header.npy") as member:
            header = json.loads(np.lib.format.read_array(member, allow_pickle=False).tobytes())
        return type(header["format"]) is int and "preset" in header
    except Exception:  # zipfile, numpy and json raise many types on other files
        return False


def _encode_members(data: ModelData) -> dict[str, NDArray[Any]]:
    header, locations = data.header.copy(), data.locations
    integer_ids = [location for location in locations if not isinstance(location, str)]
    if len(integer_ids) == len(locations) and max(integer_ids, default=0) < 2**63:
        ids: NDArray[Any] = np.array(locations, "<i8")
        header["ids"], header["id_bytes"] = "int64", 0
    else:
        text = b"".join(str(location).encode() + _kernel.ID_TERMINATOR for location in locations)
        ids = np.frombuffer(text, np.uint8)
        header["ids"], header["id_bytes"] = "digits" if integer_ids else "text", len(text)
    header_bytes = json.dumps(header, separators=(",", ":")).encode()
    return {"header": np.frombuffer(header_bytes, np.uint8), "locations": ids, **data.arrays}
