"""The default model, and the module-level `predict` that uses it."""

from __future__ import annotations

import os
from collections.abc import Collection
from functools import lru_cache

from nextloc_min._ids import Location
from nextloc_min.errors import ModelFileError
from nextloc_min.model import Model, RankedLocations, Times, Window, load
from nextloc_min.schema.time_format import Time

MODEL_ENVIRONMENT_VARIABLE = "NEXTLOC_MODEL"
BUILTIN_MODEL_PATH = os.path.join(os.path.dirname(__file__), "builtin.npz")


def default_model() -> Model:
    """Load the file that NEXTLOC_MODEL names or, if that is unset, the built-in model.

    Returns:
        The model, which is cached until the variable changes.

    Raises:
        OSError: The file cannot be read.
        ModelFileError: The file is not a valid model.
    """
    return _load_cached_model(os.environ.get(MODEL_ENVIRONMENT_VARIABLE))


def predict(
    window: Window,
    k: int = 5,
    allowed: Collection[Location] | None = None,
    times: Times | None = None,
    at: Time | None = None,
) -> RankedLocations:
    """Predict the most probable next locations with `default_model()`.

    The arguments and the result are those of `Model.predict`. It raises the exceptions of both.
    """
    return default_model().predict(window, k, allowed, times, at)


@lru_cache(maxsize=1)
def _load_cached_model(path: str | None) -> Model:
    if path is None:
        return load(BUILTIN_MODEL_PATH)
    hint = (
        f"{MODEL_ENVIRONMENT_VARIABLE} is {path!r}; set it to the path of a model file, "
        "or unset it to use the built-in model"
    )
    try:
        return load(path)
    except OSError as error:
        raise type(error)(f"{error.strerror}: {hint}") from None
    except ModelFileError as error:
        raise ModelFileError(f"{error} {hint}") from None
