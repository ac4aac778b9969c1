"""Next-location prediction small and fast enough for a base station or an edge box."""

from nextloc_min._default import default_model, predict
from nextloc_min.errors import DataError, ModelFileError, SnapshotError
from nextloc_min.model import Model, Predictions, load
from nextloc_min.tracker import Tracker

__version__ = "0.1.0"

__all__ = [
    "DataError",
    "Model",
    "ModelFileError",
    "Predictions",
    "SnapshotError",
    "Tracker",
    "default_model",
    "load",
    "predict",
]
