"""The network architecture and the schedule of a run, and the presets that provide defaults."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from nextloc_min._modelfile import ModelHeader, create_header
from nextloc_min._train_options import TrainOptions
from nextloc_min.data.paths import Paths
from nextloc_min.data.windows import Windows
from nextloc_min.schema.step_rule import StepRule

type Arrays = dict[str, NDArray[Any]]

_MAX_AGE_COUNT = 60  # more than one day of half-hour steps
_MAX_COMPACT_RNN_STEPS = 5
_MAX_EXTRA_CANDIDATES = 120  # from the transition tables and the spatial index

_PAPER_DEFAULTS: dict[str, Any] = {  # Tables I and II of the paper
    "window": 5,
    "embedding": 10,
    "hidden": 0.25,
    "layers": 2,
    "cell": "rnn",
    "norm": "batch",
    "dropout": 0.0,
    "iterations": 200_000,
    "batch_size": 2500,
    "learning_rate": 2.4e-4,
}
_CRIVELLARI_OVERRIDES = {"window": 4, "embedding": 100, "hidden": 4000, "cell": "lstm"}
_COMPACT_SCHEDULE: dict[str, Any] = {
    "max_checks_without_improvement": 5,
    "select_by_loss": True,
    "warmup_iterations": 50,
    "adam_beta2": 0.99,
    "weight_decay": 0.2,
    "embedding_weight_decay": 1.0,
}

_MAX_DEFAULT_WINDOW = 192  # a tracker stores this many steps and their times in under 1.2 KB
SECONDS_PER_DAY = 86_400
_STEPS_PER_DAY = (12, 24, 48, 72, 96, 144, 288)  # for slots of 2 hours down to 5 minutes
_MIN_VALIDATION_CHECKS = 4
_CONFIG_FIELDS = {  # by option
    "embedding": "embedding_size",
    "hidden": "hidden_size",
    "layers": "layer_count",
    **{name: name for name in ("window", "cell", "norm", "dropout")},
}


@dataclass(kw_only=True)
class NetworkConfig:
    """The sizes of the RNN encoder. Each subclass describes one output head."""

    preset_name: ClassVar[str]  # in the model header
    quantized_precisions: ClassVar[tuple[str, ...]]  # that export tries, smallest first

    location_count: int
    window: int
    embedding_size: int
    hidden_size: int
    layer_count: int
    cell: str = "rnn"
    norm: str = "none"
    dropout: float = 0.0
    geometry: str = "none"

    # Each subclass derives these.
    feature_groups: list[str] = field(init=False)  # as the model header names them
    embedding_width: int = field(init=False)  # columns of the stored embedding
    min_history: int = field(init=False)  # steps that a prediction requires
    rnn_step_count: int = field(init=False)  # most recent steps that the RNN reads
    head_activation_count: int = field(init=False)  # an estimate, in floats per window
    scorer_size: int = field(init=False, default=0)  # hidden units of a copy head's scorer
    age_count: int = field(init=False, default=0)  # most recent steps with a learned age vector

    def create_header(self, tables: Arrays, rule: StepRule, precision: str) -> ModelHeader:
        return create_header(
            self.preset_name,
            precision=precision,
            features=list(self.feature_groups),
            geometry=self.geometry,
            locations=self.location_count,
            visited=len(tables.get("people", ())),
            window=self.window,
            steps=self.rnn_step_count,
            embedding=self.embedding_width,
            hidden=self.hidden_size,
            layers=self.layer_count,
            units=self.scorer_size,
            ages=self.age_count,
            table_rows=len(tables.get("keys", ())),
            table_entries=len(tables.get("places", ())),
            rule=asdict(rule),
        )


@dataclass(kw_only=True)
class PaperConfig(NetworkConfig):
    """A softmax head over the vocabulary. With `embedding_size=0`, the input is the scaled code."""

    preset_name = "paper"
    quantized_precisions = ("int4", "int8")

    def __post_init__(self) -> None:
        self.feature_groups = ["embedding"]
        self.embedding_width = max(self.embedding_size, 1)
        self.min_history = self.rnn_step_count = self.window
        self.head_activation_count = 3 * self.location_count


@dataclass(kw_only=True)
class CompactConfig(NetworkConfig):
    """A copy head, which scores candidate locations. With `embedding_size=0`, no embedding."""

    preset_name = "compact"
    quantized_precisions = ("int8",)

    has_times: bool = False
    has_fixes: bool = False

    def __post_init__(self) -> None:
        is_enabled = {
            "embedding": self.embedding_size > 0,
            "window": True,
            "transitions": True,
            "times": self.has_times,
            "geography": self.geometry != "none",
            "fixes": self.has_fixes,
        }
        self.feature_groups = [group for group in is_enabled if is_enabled[group]]
        self.embedding_width = self.embedding_size
        self.min_history = 1
        self.scorer_size = 32
        self.rnn_step_count = min(self.window, _MAX_COMPACT_RNN_STEPS)
        self.age_count = min(self.window, _MAX_AGE_COUNT)
        max_candidates = self.window + _MAX_EXTRA_CANDIDATES
        self.head_activation_count = max_candidates * (self.age_count + 8 * self.scorer_size)


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The hyperparameters of the optimizer and of early stopping. The defaults are for paper."""

    iterations: int
    batch_size: int
    learning_rate: float
    validation_interval: int  # in iterations
    max_checks_without_improvement: int = 8
    select_by_loss: bool = False  # otherwise the best weights are those with the highest accuracy
    warmup_iterations: int | None = None  # then linear decay; None for a constant learning rate
    adam_beta2: float = 0.999
    weight_decay: float = 0.0
    embedding_weight_decay: float = 0.0


@dataclass(frozen=True)
class MaskingRates:
    """The probability that each kind of input is removed from a training window."""

    truncation: float = 0.2  # all but the last few steps
    handover: float = 0.05  # all but the first step of each recent visit
    ids_only: float = 0.2  # times, fixes and the positions of unknown locations
    query_time: float = 0.5
    fixes: float = 0.1  # also the probability that an ids-only window keeps its fixes
    positions: float = 0.2  # of unknown locations
    embedding: float = 0.3  # per location, not per window


@dataclass(frozen=True)
class TrainingPlan:
    """The options as given, and what a preset resolves them to."""

    options: TrainOptions
    config: NetworkConfig
    schedule: Schedule
    masking: MaskingRates = field(default_factory=MaskingRates)

    def to_option_values(self) -> dict[str, Any]:
        """Return the options by name, with the defaults resolved, and the schedule."""
        sizes = {option: getattr(self.config, name) for option, name in _CONFIG_FIELDS.items()}
        return asdict(self.options) | sizes | asdict(self.schedule)


def _step_index_implies_time(paths: Paths) -> bool:
    """Return whether a step's index in its path determines its time of day."""
    path_length, slot_seconds = paths.full_length, paths.dataset.rule.slot
    if slot_seconds:
        return 0 < path_length <= _MAX_AGE_COUNT or path_length * slot_seconds == SECONDS_PER_DAY
    # With a user column, equal lengths only mean that each user's records were truncated.
    return not paths.has_person_ids and path_length in _STEPS_PER_DAY


def _compute_compact_defaults(paths: Paths, window_count: int) -> dict[str, Any]:
    is_large = window_count > 500_000
    batch_size = 512 if is_large else 256
    # Eight epochs for up to 100,000 windows, then proportional to the square root of their count.
    sample_count = min(8 * window_count, 8 * (window_count * 100_000) ** 0.5, 2e7)
    spans = paths.end - paths.begin - 1
    if (slots := paths.dataset.slot_numbers) is not None:  # a window reads a person's earlier paths
        first_paths = np.searchsorted(paths.people, paths.people)
        spans = np.maximum(spans, slots[paths.end - 1] - slots[paths.begin[first_paths]])
    window = int(np.clip(spans.max(), 1, _MAX_DEFAULT_WINDOW))
    # If every path is one day, the length of a long window leaks the time of day. It does not at
    # inference, so the reported accuracy would be too high.
    if _step_index_implies_time(paths):
        window = min(window, _PAPER_DEFAULTS["window"])
    return {
        "window": window,
        "embedding": 0,  # a location's embedding could memorize one person's behavior
        "hidden": 64 if is_large else 48,
        "layers": 2,
        "cell": "rnn",
        "norm": "none",
        # Adds one point of accuracy on a single user's check-ins.
        "dropout": 0.6 if window_count < 5000 and paths.dataset.seconds is not None else 0.0,
        "iterations": max(int(sample_count / batch_size), 400),
        "batch_size": batch_size,
        "learning_rate": 6e-3,
    }


def create_plan(
    options: TrainOptions, paths: Paths, location_count: int, has_catalog: bool = False
) -> TrainingPlan:
    """Resolve the options that are None from their preset and the training `paths`."""
    is_compact, window_count = options.preset == "compact", len(Windows(paths, 1))
    values = _compute_compact_defaults(paths, window_count) if is_compact else _PAPER_DEFAULTS
    if options.preset == "crivellari":
        values = values | _CRIVELLARI_OVERRIDES
    values = values | {name: value for name, value in asdict(options).items() if value is not None}
    if not isinstance(values["hidden"], int):  # a fraction of the location count
        values["hidden"] = max(int(values["hidden"] * location_count), 1)
    sizes = {name: values[option] for option, name in _CONFIG_FIELDS.items()}
    config: NetworkConfig
    if is_compact:
        config = CompactConfig(
            **sizes,
            location_count=location_count,
            geometry="degrees" if has_catalog else paths.dataset.geometry,
            has_times=paths.dataset.seconds is not None,
            has_fixes=paths.dataset.has_exact_fixes,
        )
        interval = values["iterations"] // 12
    else:
        config = PaperConfig(**sizes, location_count=location_count)
        window_count = len(Windows(paths, 1, config.min_history))
        interval = min(max(window_count // values["batch_size"], 50), 250)  # about once per epoch
    schedule = Schedule(
        iterations=values["iterations"],
        batch_size=min(values["batch_size"], max(window_count, 2)),
        learning_rate=values["learning_rate"],
        validation_interval=max(min(interval, values["iterations"] // _MIN_VALIDATION_CHECKS), 1),
        **(_COMPACT_SCHEDULE if is_compact else {}),
    )
    return TrainingPlan(options, config, schedule)
