"""Loading a model, and inference on windows of locations."""

from __future__ import annotations

import json
import sys
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nextloc_min import _kernel, _modelfile
from nextloc_min._ids import Location, decode_ids, to_id_array
from nextloc_min._inputs import (
    Degrees,
    LocationEncoder,
    convert_allowed,
    convert_windows,
    get_h3_centre,
)
from nextloc_min._io import FilePath
from nextloc_min._validation import (
    MAX_RESULT_COUNT,
    validate_cap,
    validate_coverage,
    validate_min_probability,
    validate_positive_integer,
    validate_result_count,
)
from nextloc_min.errors import format_value
from nextloc_min.schema.record_schema import RecordSchema
from nextloc_min.schema.step_rule import StepRule
from nextloc_min.schema.time_format import Time, TimeParser

Times = Sequence[Time] | NDArray[Any]
Window = Sequence[Location | tuple[Any, ...]] | NDArray[Any]
Windows = Sequence[Window] | NDArray[Any]
RankedLocations = list[tuple[Location, float]]
Occupancy = dict[Location | None, float]

MAX_THREADS = 1024
_INPUTS_BY_FEATURE_GROUP = {
    "times": ["times", "at"],
    "geography": ["positions"],
    "fixes": ["fixes"],
}


class Predictions(NamedTuple):
    """A batch's results, best first. A short row is padded with its best location at probability 0.

    Attributes:
        locations: Location ids, of shape (N, k).
        probabilities: Their probabilities, of shape (N, k).
    """

    locations: NDArray[Any]
    probabilities: NDArray[np.float32]


class Model:
    """An immutable model, as `nextloc_min.load` returns it. It is thread-safe and picklable.

    A window is a sequence of locations, oldest first. A location is an integer or a string, a tuple
    of a composite id's parts, or (lat, lon) if the model was trained on coordinates.

    Attributes:
        locations: The vocabulary, in the column order of `predict_proba`.
        window: The number of most recent steps that the model reads.
        preset: "compact" or "paper".
        precision: The weights' type: "float32", "int8" or "int4".
        rule: How records become steps.
        schema: How the training data encoded columns, times and missing ids.
        isa: The instruction set in use.
    """

    def __init__(
        self,
        source: _kernel.ModelFile | _modelfile.ModelData,
        threads: int = 1,
        isa: str | None = None,
    ) -> None:
        if isinstance(source, _modelfile.ModelData):
            source = _modelfile.open_bytes(_modelfile.serialize_model(source), isa=isa or "")
        self._file, self._load_options = source, (threads, isa)
        self._header: _modelfile.ModelHeader = json.loads(source.header)
        self.isa: str = source.isa
        self.window: int = self._header["window"]
        self.preset: str = self._header["preset"]
        self.precision: str = self._header["precision"]
        self.rule = StepRule.from_header(self._header["rule"])
        self.schema = RecordSchema.from_header(self._header["conventions"])
        self._time_parser = TimeParser(self.schema, with_offsets=True)
        self._encoder = LocationEncoder(self.schema, self.rule.resolution)
        self._runtime = _kernel.Model(
            source, threads, self._encoder.convert_array, self._encoder.encode_location
        )
        self.locations: list[Location] = list(self._runtime.locations)

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (_modelfile.get_model_data(self._file), *self._load_options)

    def __repr__(self) -> str:
        return (
            f"<Model {self.preset}, {self._header['locations']:,} locations, window {self.window}, "
            f"{self.precision} on {self.isa}>"
        )

    def info(self) -> dict[str, Any]:
        """Describe the model.

        Returns:
            The file's header, with the total count in "parameters", the count of each layer in
            "by_layer", and the inputs that the model reads in "uses".
        """
        by_layer, inputs = self._header["parameters"], ["locations"]
        for group, group_inputs in _INPUTS_BY_FEATURE_GROUP.items():
            if group in self._header["features"]:
                inputs += group_inputs
        counts = {"parameters": sum(by_layer.values()), "by_layer": dict(by_layer)}
        return {**self._header, **counts, "uses": inputs}

    def predict(
        self,
        window: Window,
        k: int = 5,
        allowed: Collection[Location] | None = None,
        times: Times | None = None,
        at: Time | None = None,
    ) -> RankedLocations:
        """Predict the most probable next locations.

        Args:
            window: The user's recent locations, oldest first.
            k: The maximum number of results.
            allowed: Restricts the results to these locations, without renormalizing.
            times: The time of each location in `window`.
            at: Predicts a record at this time, instead of the next record whenever it occurs.

        Returns:
            (location, probability) pairs, best first.

        Raises:
            ValueError: An argument is invalid, or the model has no prediction for the window.
        """
        max_results = validate_result_count(k)
        if allowed is None and times is None and at is None:
            return self._runtime.predict(window, max_results)
        return self._predict_with_options(window, max_results, allowed, times, at)

    def candidates(
        self,
        window: Window,
        coverage: float = 0.9,
        cap: int | None = None,
        allowed: Collection[Location] | None = None,
        times: Times | None = None,
        at: Time | None = None,
        least: float = 0.0,
    ) -> RankedLocations:
        """Predict the shortest list of locations whose probabilities sum to `coverage`.

        Args:
            window, allowed, times, at: As for `predict`.
            coverage: The target sum, above 0 and at most 1.
            cap: The maximum number of results.
            least: The minimum probability of a result.

        Returns:
            (location, probability) pairs, best first. If `coverage` is unreachable, the list is as
            long as the other arguments permit.

        Raises:
            ValueError: As for `predict`.
        """
        max_results, coverage = validate_cap(cap), validate_coverage(coverage)
        min_probability = validate_min_probability(least)
        return self._predict_with_options(
            window, max_results, allowed, times, at, coverage, min_probability
        )

    def predict_batch(
        self,
        windows: Windows,
        k: int = 5,
        times: Sequence[Times] | NDArray[Any] | None = None,
        at: Time | Times | None = None,
    ) -> Predictions:
        """Run `predict` on many windows.

        Args:
            windows: A 2-D array with a window in each row, or a list of windows of any lengths.
            k: The number of results for each window.
            times: The time of each location, in the shape of `windows`.
            at: One query time for all windows, or one for each.

        Returns:
            Locations and probabilities, each of shape (len(windows), k).

        Raises:
            ValueError: As for `predict`. The message has the window's index.
        """
        k, rows = validate_positive_integer(k, "k", MAX_RESULT_COUNT), convert_windows(windows)
        parser = self._time_parser
        flat_times = time_counts = None
        if times is not None:
            flat_times, time_counts = parser.parse_windows(times, len(rows), self.window)
        query_times = None if at is None else parser.parse_broadcast(at, len(rows))
        top_k = self._runtime.predict_batch(
            rows,
            k,
            flat_times,
            time_counts,
            query_times,
            lambda: parser.parse_windows(times, len(rows), sys.maxsize)[0],
        )
        return self._decode_top_k(top_k)

    def predict_proba(self, windows: Windows) -> NDArray[np.float32]:
        """Compute the probability of every known location.

        Args:
            windows: As for `predict_batch`.

        Returns:
            An array of shape (len(windows), len(self.locations)). Under `compact`, a row sums to
            less than 1, because unknown locations have the remainder.

        Raises:
            ValueError: As for `predict_batch`, or the vocabulary is empty.
        """
        if not self._header["locations"]:
            raise ValueError(
                "the model's vocabulary is empty, so predict_proba would have no columns; "
                "use predict_batch, or train a model on the records of several users"
            )
        return self._runtime.predict_proba(convert_windows(windows))

    def forecast(self, window: Window, steps: int, k: int = 5) -> list[RankedLocations]:
        """Predict several steps ahead, by summing over a beam of routes.

        Args:
            window, k: As for `predict`.
            steps: The number of future steps, at most 1,000.

        Returns:
            A list like that of `predict` for each step.

        Raises:
            ValueError: As for `predict`.
        """
        step_count = validate_positive_integer(steps, "steps", _kernel.MAX_FORECAST_STEPS)
        return self._runtime.forecast(window, step_count, validate_result_count(k))

    def expected_load(self, windows: Windows) -> Occupancy:
        """Compute the expected number of users in each location at the next step.

        Args:
            windows: One window for each user, as for `predict_batch`.

        Returns:
            {location: expected count} for every known location and each unknown one in `windows`.
            Under `compact`, the key None has the count for all other locations.

        Raises:
            ValueError: As for `predict_batch`.
        """
        return self._runtime.compute_occupancy(convert_windows(windows))

    def position(self, location: Location | Degrees) -> tuple[float, float] | None:
        """Look up a location's coordinates.

        Args:
            location: An id, or a GPS fix if the model was trained on coordinates.

        Returns:
            (lat, lon), which for H3 is the cell's centre; (x, y) on a grid; or None if unknown.

        Raises:
            ValueError: `location` is not an id.
        """
        if self.rule.resolution is not None:
            self._runtime.get_code(location)  # raises for an invalid location
            encoded = self._encoder.encode_location(location)
            return encoded[1] if isinstance(encoded, tuple) else get_h3_centre(str(encoded))
        position = self._runtime.get_position(location)
        if position is None or self._header["geometry"] == "grid":
            return position
        return position[0] / _kernel.UNITS_PER_DEGREE, position[1] / _kernel.UNITS_PER_DEGREE

    def is_known_location(self, location: object) -> bool:
        """Return whether `location` is in `locations`. Raise ValueError if it is not an id."""
        return self._runtime.get_code(location) >= 0

    def is_missing_location(self, location: object) -> bool:
        """Return whether `location` is a missing value. Raise ValueError if it is not an id."""
        return self._runtime.get_code(location) == _kernel.MISSING_CODE

    def _predict_with_options(
        self,
        window: Window,
        max_results: int,
        allowed: Any,
        times: Times | None,
        at: Time | None,
        coverage: float | None = None,
        min_probability: float = 0.0,
    ) -> RankedLocations:
        parser = self._time_parser
        times_ms, time_count = (
            (None, 0) if times is None else parser.parse_window(times, self.window)
        )
        query_time = None if at is None else parser.parse(at)
        allowed = convert_allowed(allowed)
        # By position: given any keyword, pybind11 interns the name of every parameter on each call.
        return self._runtime.predict_with_options(
            window,
            max_results,
            allowed,
            times_ms,
            time_count,
            query_time,
            coverage,
            min_probability,
            lambda: parser.parse_window(times, time_count)[0],
        )

    @cached_property
    def _location_array(self) -> NDArray[Any]:
        return to_id_array(self._runtime.locations)

    def _decode_top_k(self, top_k: _kernel.TopK) -> Predictions:
        locations = decode_ids(top_k.codes, self._location_array, top_k.extra_ids)
        return Predictions(locations, top_k.probabilities)


def load(path: FilePath, threads: int = 1, isa: str | None = None) -> Model:
    """Load a model file.

    Args:
        path: A file that `nextloc-min train` wrote, with this release or an earlier one.
        threads: The maximum number of threads that a batch call uses.
        isa: Forces an instruction set, such as "avx2". The default is the CPU's fastest.

    Returns:
        The model. It does not keep the file open.

    Raises:
        OSError: The file cannot be read.
        ModelFileError: The file is not a valid model.
        ValueError: `threads` is out of range, or this CPU does not support `isa`.
    """
    threads = validate_positive_integer(threads, "threads", MAX_THREADS)
    if isa is not None and isa not in (supported_isas := _kernel.get_supported_isas()):
        raise ValueError(
            f"isa is {format_value(isa)}; this CPU supports {', '.join(supported_isas)}"
        )
    return Model(_modelfile.open_path(path, isa or ""), threads, isa)
