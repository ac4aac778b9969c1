"""Types of the extension module. tests/api/test_kernel_stub.py checks the names."""

from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

type _Int32s = NDArray[np.int32]
type _Int64s = NDArray[np.int64]
type _Floats = NDArray[np.float32]
type _Ranked = list[tuple[Any, float]]

# csrc/python/module.cpp

ATTENTION_FACTORS: dict[str, int]
ATTENTION_HEAD_COUNT: int
ATTENTION_MODES: tuple[str, str]
BOUNDED_BLOCK_SIZE: int
DEFAULT_CAPACITY: int
DWELL_BIN_COUNT: int
DWELL_HIDDEN_SIZE: int
FIRST_DWELL_KEY: int
ID_TERMINATOR: bytes
LOCATION_BITS: int
MAX_ATTENTION_LOGIT: float
MAX_CAPACITY: int
MAX_FORECAST_STEPS: int
MAX_GAP_SECONDS: int
MAX_ID_BYTES: int
MAX_LANE_SUM: int
MAX_LATITUDE: int
MAX_LAYERS: int
MAX_LOCATIONS: int
MAX_LONGITUDE: int
MAX_MODEL_BYTES: int
MAX_ROUTE_LENGTH: int
MAX_ROW_ENTRIES: int
MAX_SLOT_SECONDS: int
MAX_UNITS: int
MAX_WINDOW: int
MISSING_CODE: int
MISSING_TOKENS: tuple[str, ...]
MODEL_FORMAT: int
NO_KEY: int
NO_POSITION: int
NO_TIME: int
PART_SEPARATOR: str
SNAPSHOT_FORMAT: int
UNITS_PER_DEGREE: float

class BadModel(ValueError): ...
class BadSnapshot(ValueError): ...
class OldModel(ValueError): ...
class TooManySteps(ValueError): ...

def normalize_id(value: object, normalize_numbers: bool) -> str | None: ...
def check_id(text: str) -> None: ...
def is_integral_text(text: str) -> bool: ...
def is_integer_id(text: str) -> bool: ...
def is_fix(lat: float, lon: float) -> bool: ...
def get_supported_isas() -> list[str]: ...
def multiply_integers(
    isa: str, is_int4: bool, weights: NDArray[np.uint8], inputs: NDArray[np.int8]
) -> _Floats: ...

# csrc/python/model_file.cpp

class ModelFile:
    @staticmethod
    def from_path(path: bytes, isa: str) -> ModelFile: ...
    @staticmethod
    def from_bytes(data: bytes, name: bytes, isa: str) -> ModelFile: ...
    @property
    def header(self) -> str: ...
    @property
    def isa(self) -> str: ...
    def get_locations(self) -> tuple[int | str, ...]: ...
    def copy_tensors(self) -> dict[str, NDArray[Any]]: ...

def get_tensor_specs(header: str) -> dict[str, tuple[str, tuple[int, ...]]]: ...

# csrc/python/model.cpp

class TopK(NamedTuple):
    codes: _Int32s
    probabilities: _Floats
    extra_ids: list[Any]

class TargetScores(NamedTuple):
    ranks: _Int32s
    probabilities: _Floats
    top_codes: _Int32s
    top_probabilities: _Floats

class Model:
    def __init__(
        self,
        file: ModelFile,
        thread_count: int,
        convert_array: Callable[[Any, int, int], tuple[NDArray[Any], int]],
        encode_location: Callable[[Any], object],
    ) -> None: ...
    @property
    def locations(self) -> tuple[int | str, ...]: ...
    def predict(self, window: object, k: int) -> _Ranked: ...
    def predict_with_options(
        self,
        window: object,
        max_results: int,
        allowed: object = None,
        times: _Int64s | None = None,
        time_count: int = 0,
        query_time: int | None = None,
        coverage: float | None = None,
        min_probability: float = 0.0,
        parse_all_times: Callable[[], _Int64s] | None = None,
    ) -> _Ranked: ...
    def forecast(self, window: object, step_count: int, k: int) -> list[_Ranked]: ...
    def predict_batch(
        self,
        windows: object,
        k: int,
        times: _Int64s | None = None,
        time_counts: _Int64s | None = None,
        query_times: _Int64s | None = None,
        parse_all_times: Callable[[], _Int64s] | None = None,
    ) -> TopK: ...
    def predict_proba(self, windows: object) -> _Floats: ...
    def compute_occupancy(self, windows: object) -> dict[Any, float]: ...
    def score_targets(self, windows: CodedWindows, targets: _Int32s) -> TargetScores: ...
    def compute_top_probabilities(self, windows: CodedWindows, k: int) -> _Floats: ...
    def get_position(self, location: object) -> tuple[int, int] | None: ...
    def get_code(self, location: object) -> int: ...

# csrc/python/tracker.cpp

class Tracker:
    def __init__(
        self, model: Model, capacity: int | None, idle_seconds: int | None, history: int | None
    ) -> None: ...
    @staticmethod
    def from_path(
        model: Model,
        path: bytes,
        capacity: int | None,
        idle_seconds: int | None,
        history: int | None,
    ) -> Tracker: ...
    @staticmethod
    def from_bytes(model: Model, snapshot: bytes) -> Tracker: ...
    def get_model(self) -> Model: ...
    def set_model(self, model: Model) -> None: ...
    def save(self, path: bytes) -> None: ...
    def to_bytes(self) -> bytes: ...
    def list_users(self) -> list[int | str]: ...
    def __len__(self) -> int: ...
    def __contains__(self, user: object) -> bool: ...
    def forget(self, user: object) -> bool: ...
    def update(
        self, user: object, location: object, time: int | None, position: tuple[float, float] | None
    ) -> bool: ...
    def update_batch(
        self,
        users: object,
        locations: object,
        times: _Int64s | None,
        positions: NDArray[np.float64] | None,
    ) -> int: ...
    def build_window(self, user: object, now: int | None) -> list[Any]: ...
    def predict(self, user: object, k: int) -> _Ranked: ...
    def predict_with_options(
        self,
        user: object,
        max_results: int,
        allowed: object = None,
        query_time: int | None = None,
        coverage: float | None = None,
        min_probability: float = 0.0,
    ) -> _Ranked: ...
    def predict_batch(self, users: object, k: int, query_times: _Int64s | None) -> TopK: ...
    def forecast(self, user: object, step_count: int, k: int, now: int | None) -> list[_Ranked]: ...
    def predict_route(
        self, user: object, length: int, now: int | None
    ) -> list[tuple[int | str, int | None]]: ...
    def compute_occupancy(self, now: int | None) -> dict[Any, float]: ...
    def get_stats(self) -> dict[str, Any]: ...

# csrc/python/training.cpp

class SegmentedRecords(NamedTuple):
    steps: _Int32s
    path_starts: _Int64s
    path_users: _Int32s
    repeated_count: int
    step_seconds: _Int64s
    record_indices: _Int32s

class TransitionUpdates(NamedTuple):
    keys: NDArray[np.uint64]
    locations: _Int32s

class TrainingBatch(NamedTuple):
    step_features: _Floats
    counts: _Int32s
    target_priors: _Floats
    codes: _Int32s
    priors: _Floats
    candidate_features: _Floats
    geography_features: _Floats
    fix_features: _Floats
    ages: _Floats
    attention_indices: _Int32s

class CodedWindows:
    def __init__(
        self,
        codes: _Int32s,
        seconds: _Int64s | None = None,
        query_seconds: _Int64s | None = None,
        fixes: _Int32s | None = None,
        unknown_positions: _Int32s | None = None,
        has_positions: NDArray[np.bool_] | None = None,
    ) -> None: ...

class FoldStatistics:
    def __init__(
        self,
        header: str,
        keys: NDArray[np.uint64],
        sizes: NDArray[np.uint8],
        locations: NDArray[Any],
        counts: NDArray[np.uint16],
        user_counts: NDArray[np.uint16],
        positions: _Int32s,
        is_eligible: NDArray[np.bool_],
    ) -> None: ...
    @property
    def top_prior(self) -> tuple[int, float]: ...

class CopyHeadLayout:
    query: Final[int]
    scorer_bias: Final[int]
    scorer_weights: Final[int]
    prior_mass: Final[int]
    novel_location: Final[int]
    size: Final[int]
    def __init__(self, embedding_size: int, scorer_size: int) -> None: ...

def segment_records(
    users: _Int32s,
    locations: _Int32s,
    times: _Int64s | None,
    slot_seconds: int,
    max_gap_seconds: int,
    moves_only: bool,
    skip_missing: bool,
    max_step_count: int,
    with_details: bool,
) -> SegmentedRecords: ...
def cut_windows(steps: _Int32s, begins: _Int64s, ends: _Int64s, width: int) -> _Int32s: ...
def align_windows(
    codes: _Int32s,
    seconds: _Int64s,
    query_seconds: _Int64s,
    utc_offsets: NDArray[np.int8],
    slot_seconds: int,
) -> None: ...
def pack_local_time(time: int, offset_seconds: int) -> int: ...
def compute_transition_updates(
    windows: CodedWindows, targets: _Int32s, location_count: int
) -> TransitionUpdates: ...
def extract_features(
    folds: Sequence[FoldStatistics], fold_indices: _Int32s, windows: CodedWindows, targets: _Int32s
) -> TrainingBatch: ...
def rank_by_history(windows: CodedWindows, targets: _Int32s, location_count: int) -> _Int32s: ...
def rank_by_markov(arrays: Sequence[NDArray[np.integer]], targets: _Int32s) -> _Int32s: ...
def get_feature_names() -> dict[str, tuple[list[str], list[str]]]: ...
def parse_grid_cell(id: str) -> tuple[int, int]: ...
