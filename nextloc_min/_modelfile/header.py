"""The JSON header of a model file. Stored files freeze its keys."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Any, Literal, NotRequired, TypedDict, cast

from nextloc_min import _kernel
from nextloc_min._io import format_table
from nextloc_min.schema.record_schema import RecordSchema
from nextloc_min.schema.step_rule import StepRule

TensorSpecs = dict[str, tuple[str, tuple[int, ...]]]  # name -> (dtype, shape)


class ModelHeader(TypedDict):
    """csrc/config/model_config.cpp validates each field."""

    format: int
    preset: str
    precision: str
    features: list[str]  # names of feature groups
    heads: list[str]
    geometry: str  # the positions' coordinate system: "none", "degrees" or "grid"
    locations: int  # the vocabulary size
    visited: int  # the number of locations that occur in the training data
    ids: Literal["int64", "digits", "text"]  # serialize_model sets this and id_bytes
    id_bytes: int
    window: int
    steps: int  # the number of RNN steps
    embedding: int
    hidden: int
    layers: int
    units: int  # the scorer's hidden size
    ages: int
    table_rows: int
    table_entries: int
    rule: dict[str, Any]  # a StepRule
    conventions: dict[str, Any]  # a RecordSchema
    parameters: dict[str, int]  # by layer
    validation: dict[str, float]  # accuracy by method
    notes: list[str]
    distillation: NotRequired[dict[str, dict[str, Any]]]  # of the "trained" and "exported" networks


def format_distillation(networks: dict[str, dict[str, Any]]) -> str:
    """Format the header field "distillation" as a table."""
    rows = [["network", "units", "parameters", "precision", "KB", "validation top-1"]]
    for name, network in networks.items():
        sizes = f"{network['hidden']:,}", f"{network['parameters']:,}", network["precision"]
        kilobytes = f"{network['weight_bytes'] / 1000:,.0f}"
        rows.append([name, *sizes, kilobytes, f"{network['accuracy']:.2%}"])
    return format_table(rows)


def create_header(preset: str, **fields: Any) -> ModelHeader:
    """Return a header of the current format. `fields` must have the sizes and the precision."""
    is_compact = preset == "compact"
    defaults = {
        "format": _kernel.MODEL_FORMAT,
        "preset": preset,
        "features": ["window", "transitions"] if is_compact else ["embedding"],
        "heads": ["copy" if is_compact else "softmax"],
        "geometry": "none",
        "ids": "int64",
        **dict.fromkeys(("id_bytes", "visited", "units", "ages", "table_rows", "table_entries"), 0),
        "rule": asdict(StepRule()),
        "conventions": asdict(RecordSchema()),
        "parameters": {},
        "validation": {},
        "notes": [],
    }
    return cast(ModelHeader, defaults | fields)


def get_tensor_specs(header: ModelHeader) -> TensorSpecs:
    """Return the spec of each tensor that `ModelData.arrays` must have under `header`."""
    specs = _kernel.get_tensor_specs(json.dumps(header))
    del specs["locations"]
    return specs
