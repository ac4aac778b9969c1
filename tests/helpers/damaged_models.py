"""Model files with invalid contents."""

import io
import json
import os

import numpy as np

from helpers import reference
from helpers.directories import FIXTURES
from nextloc_min import _modelfile

DAMAGED_FILE_COUNT = int(os.environ.get("NEXTLOC_DAMAGED_FILES", "600"))
INVALID_NUMBERS = [-1, 0, 1, 3, 2**31, 10**30, 0.5, float("nan")]
INVALID_VALUES = [None, *INVALID_NUMBERS, True, "", "paper", "int8", "int4", [], {}, [[]]]


def read_model_bytes(name, upgraded):
    """Returns the fixture `name`, converted to the current format if `upgraded`.

    The name "every group" selects a generated model with all feature groups.
    """
    if name == "every group":
        model_data = reference.create_model_data(
            precision="int8", catalog_only_count=4, **reference.ALL_FEATURE_GROUPS
        )
        return _modelfile.serialize_model(model_data)
    if upgraded:
        return _modelfile.serialize_model(_modelfile.read_model(FIXTURES / name))
    return (FIXTURES / name).read_bytes()


def load_members(name, upgraded=False):
    with np.load(io.BytesIO(read_model_bytes(name, upgraded)), allow_pickle=False) as archive:
        return dict(archive)


def encode_json(value):
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def corrupt_json(rng, array, invalid_value):
    """Replaces a top-level element, a nested element or the whole document by `invalid_value`."""
    document = container = json.loads(array.tobytes())
    key = rng.choice(list(document)) if isinstance(document, dict) else rng.integers(len(document))
    if isinstance(document[key], dict) and document[key] and rng.random() < 0.7:
        container, key = document[key], rng.choice(list(document[key]))
    container[key] = invalid_value
    return encode_json(document if rng.random() < 0.95 else invalid_value)


def corrupt_members(rng, arrays):
    """Returns a valid archive of `arrays`, with one random member modified or removed."""
    arrays, invalid_value = dict(arrays), INVALID_VALUES[rng.integers(len(INVALID_VALUES))]
    name = rng.choice([*arrays, *["header"] * 8, "locations"])
    array = arrays[name]
    if name == "header" or (name == "locations" and array.dtype == np.uint8):
        arrays[name] = corrupt_json(rng, array, invalid_value)
    elif (mutation := rng.integers(5)) == 0:
        del arrays[name]
    elif mutation == 1:
        arrays[name] = [array.T, array[1:], array.ravel()][rng.integers(3)]
    elif mutation == 2:
        arrays[name] = array.astype(rng.choice(["f8", "i2", ">f4", "U1"]))
    else:
        arrays[name] = array.copy()
        array_bytes = arrays[name].reshape(-1).view(np.uint8)
        array_bytes[rng.integers(len(array_bytes), size=rng.integers(1, 9))] = rng.integers(256)
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()
