"""The training options, defined once for the keywords of `train` and for the command line."""

from __future__ import annotations

from dataclasses import Field, dataclass, field, fields
from typing import Any

from nextloc_min import _kernel
from nextloc_min.errors import format_value

SWEEP_OPTIONS = (
    "window",
    "hidden",
    "embedding",
    "layers",
    "cell",
    "optimizer",
    "batch_size",
    "learning_rate",
    "iterations",
    "share",
)


def parse_count_or_fraction(text: str) -> int | float:
    """Parse "533" as a count, and "25%" or "0.25" as a fraction."""
    if text.endswith("%"):
        return float(text[:-1]) / 100
    return int(text) if text.strip().isdigit() else float(text)


def _define_option(
    help_text: str, kind: Any, minimum: float = 0, maximum: float = 2**31, default: Any = None
) -> Any:
    """`kind` is int, float, bool, str, a parser function, or a tuple of choices."""
    metadata = {"help": help_text, "kind": kind, "range": (minimum, maximum)}
    return field(default=default, metadata=metadata)


def _check_option(option: Field[Any], value: Any) -> None:
    kind, (minimum, maximum) = option.metadata["kind"], option.metadata["range"]
    if isinstance(kind, tuple):
        is_valid, expected = value in kind, " or ".join(kind)
    elif kind in (bool, str):
        is_valid, expected = type(value) is kind, f"a {kind.__name__}"
    else:
        types, type_name = ((int,), "an integer") if kind is int else ((int, float), "a number")
        is_valid = type(value) in types and minimum <= value <= maximum
        lower_bound = "above 0" if 0 < minimum < 1 else f"from {minimum}"
        expected = f"{type_name} {lower_bound}, up to {maximum:,}"
    if not is_valid:
        raise ValueError(
            f"--{option.name.replace('_', '-')} is {format_value(value)}; expected {expected}"
        )


@dataclass(frozen=True)
class TrainOptions:
    """An option that is None takes its default from the preset and the data."""

    preset: str = _define_option(
        "network architecture and schedule", ("compact", "paper", "crivellari"), default="compact"
    )
    window: int | None = _define_option("input length, in steps", int, 1, _kernel.MAX_WINDOW)
    embedding: int | None = _define_option(
        "embedding size; 0 for none (paper then uses the scaled location index)", int, 0, 4096
    )
    hidden: int | float | None = _define_option(
        "hidden units per layer: a count, or a fraction of the location count such as 25%",
        parse_count_or_fraction,
        1e-9,
        _kernel.MAX_UNITS,
    )
    layers: int | None = _define_option("number of recurrent layers", int, 1, _kernel.MAX_LAYERS)
    cell: str | None = _define_option("recurrent cell; lstm cannot be exported", ("rnn", "lstm"))
    norm: str | None = _define_option("normalization of the final hidden state", ("batch", "none"))
    dropout: float | None = _define_option("dropout rate of the final hidden state", float, 0, 0.99)
    min_people: int | None = _define_option(
        "minimum distinct people per location or table entry (compact: 2; paper: 1)", int, 1
    )
    max_locations: int | None = _define_option(
        "maximum vocabulary size; keeps the locations with the most visitors",
        int,
        maximum=_kernel.MAX_LOCATIONS,
    )
    max_entries: int | None = _define_option("maximum transition table entries (compact)", int)

    iterations: int | None = _define_option("maximum number of training batches", int, 1)
    full_schedule: bool = _define_option("disable early stopping", bool, default=False)
    minutes: float | None = _define_option("training time limit", float, 1e-9)
    batch_size: int | None = _define_option("windows per batch", int, 2, 2**20)
    optimizer: str = _define_option("sgd uses momentum 0.9", ("adam", "sgd"), default="adam")
    learning_rate: float | None = _define_option(
        "learning rate; for compact, the peak of its schedule", float, 1e-12, 100
    )
    clip: float = _define_option("maximum gradient norm; 0 disables clipping", float, default=1.0)
    seed: int = _define_option(
        "random seed of the split, the weights and the batches", int, 0, 2**63 - 1, default=0
    )
    device: str | None = _define_option("cpu, cuda or cuda:N (default: cuda if available)", str)
    plain: bool = _define_option("disable mixed precision and CUDA graphs", bool, default=False)

    split: str | None = _define_option(
        "how to hold out data (default: person, or time for under 10 people)", ("person", "time")
    )
    test_share: float = _define_option("fraction held out for testing", float, 0, 0.9, default=0.2)
    share: float = _define_option("fraction of training data to use", float, 1e-9, 1, default=1.0)
    precision: str | None = _define_option(
        "weight precision (default: quantized if that costs at most 0.3 points of accuracy and "
        "0.02 of log loss); compact does not support int4",
        ("int4", "int8", "float32"),
    )
    distill: bool | None = _define_option(
        "train only: export the narrowest network that matches the trained one (default: for "
        "paper, unless --precision or --hidden is given)",
        bool,
    )

    @property
    def should_distill(self) -> bool:
        is_default = self.preset == "paper" and self.precision is None and self.hidden is None
        return is_default if self.distill is None else self.distill

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if hasattr(value, "item"):  # a numpy scalar
                object.__setattr__(self, option.name, value := value.item())
            if value is not None or option.default is not None:
                _check_option(option, value)
        if self.distill and self.preset == "compact":
            raise ValueError("--distill needs --preset paper; a compact network is already narrow")
        if self.precision == "int4" and self.preset == "compact":
            raise ValueError(
                "--precision int4 needs --preset paper; a compact model is mostly transition "
                "tables, so use int8, and --max-entries to reduce its size"
            )
