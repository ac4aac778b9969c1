"""Reads and writes model files. docs/formats.md specifies the format."""

from __future__ import annotations

from nextloc_min import _kernel
from nextloc_min._io import FilePath
from nextloc_min._modelfile.container import (
    ModelData,
    check_model_path,
    get_model_data,
    open_bytes,
    pack_integer_weights,
    serialize_model,
    write_model,
)
from nextloc_min._modelfile.header import ModelHeader, create_header, get_tensor_specs
from nextloc_min._validation import encode_path
from nextloc_min.errors import ModelFileError
lazy from nextloc_min._modelfile.format1 import migrate_file

__all__ = [
    "ModelData",
    "ModelHeader",
    "check_model_path",
    "create_header",
    "get_model_data",
    "get_tensor_specs",
    "open_bytes",
    "open_path",
    "pack_integer_weights",
    "read_model",
    "serialize_model",
    "write_model",
]


def open_path(path: FilePath, isa: str = "") -> _kernel.ModelFile:
    """Load a file with the runtime's loader. A format 1 file is first migrated in memory."""
    try:
        return _kernel.ModelFile.from_path(encode_path(path), isa)
    except _kernel.BadModel as error:
        raise ModelFileError(str(error)) from None
    except _kernel.OldModel:
        pass
    return open_bytes(migrate_file(path), path, isa)


def read_model(path: FilePath) -> ModelData:
    return get_model_data(open_path(path))
