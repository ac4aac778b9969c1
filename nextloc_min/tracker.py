"""Per-user histories from a stream of events, and predictions from them."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from nextloc_min import _kernel
from nextloc_min._ids import Location
from nextloc_min._inputs import (
    Degrees,
    convert_allowed,
    convert_position,
    convert_positions,
    convert_to_rows,
)
from nextloc_min._io import FilePath
from nextloc_min._validation import (
    MAX_RESULT_COUNT,
    encode_path,
    validate_cap,
    validate_coverage,
    validate_min_probability,
    validate_positive_integer,
    validate_result_count,
)
from nextloc_min.errors import SnapshotError, format_value
from nextloc_min.model import Model, Occupancy, Predictions, RankedLocations
from nextloc_min.schema.step_rule import format_duration, parse_duration
from nextloc_min.schema.time_format import Time, TimeParser

User = int | str
Column = Sequence[Any] | NDArray[Any]

DEFAULT_CAPACITY = _kernel.DEFAULT_CAPACITY


class ParsedTime(int):
    """A result of TimeParser, which `at` and `now` accept without parsing."""

    __slots__ = ()


class Tracker:
    """Converts events to steps by the model's step rule, and stores each user's history.

    Use a tracker from one thread at a time. Methods raise ValueError for an invalid argument, and
    queries about one user also if that user is absent or the model has no prediction for them.

    Args:
        model: A model from `nextloc_min.load`.
        capacity: The maximum number of users. Beyond it, the least recently updated is evicted.
        idle: A user expires after this long without events, in event time: seconds, or a duration
            such as "12h". By default, users never expire.
        history: The number of steps stored per user. The default and maximum is `model.window`,
            or the window of an earlier model if that was longer.
    """

    def __init__(
        self,
        model: Model,
        capacity: int = DEFAULT_CAPACITY,
        idle: str | int | None = None,
        history: int | None = None,
    ) -> None:
        options = _validate_options(validate_positive_integer(capacity, "capacity"), idle, history)
        self._runtime = _kernel.Tracker(_get_runtime(model), *options)
        self._attach_model(model)

    @classmethod
    def restore(
        cls,
        path: FilePath,
        model: Model,
        capacity: int | None = None,
        idle: str | int | None = None,
        history: int | None = None,
    ) -> Tracker:
        """Load a snapshot that `save` wrote.

        Args:
            path: The snapshot file.
            model: Any model with the same step rule as the saved tracker's.
            capacity, idle, history: As for `Tracker`. None keeps the saved value.

        Raises:
            OSError: The file cannot be read.
            SnapshotError: The file is corrupt, or has a newer format or a different step rule.
        """
        tracker, options = cls.__new__(cls), _validate_options(capacity, idle, history)
        runtime = _get_runtime(model)
        try:
            tracker._runtime = _kernel.Tracker.from_path(runtime, encode_path(path), *options)
        except _kernel.BadSnapshot as error:
            raise SnapshotError(str(error)) from None
        tracker._attach_model(model)
        return tracker

    def save(self, path: FilePath) -> None:
        """Write a snapshot to `path` atomically. Only its owner can read it: it is personal data.

        Raises:
            OSError: The file cannot be written, or `path` is a nonempty file of another kind.
        """
        self._runtime.save(encode_path(path))

    def __getstate__(self) -> tuple[Model, bytes]:
        return self._model, self._runtime.to_bytes()

    def __setstate__(self, state: tuple[Model, bytes]) -> None:
        model, snapshot = state
        self._runtime = _kernel.Tracker.from_bytes(model._runtime, snapshot)
        self._attach_model(model)

    @property
    def model(self) -> Model:
        """The model. Assigning another keeps the histories; its step rule must be the same."""
        return self._model

    @model.setter
    def model(self, model: Model) -> None:
        runtime = _get_runtime(model)
        try:
            self._runtime.set_model(runtime)
        finally:  # a signal handler that raises, as for Ctrl-C, runs only after the swap
            if self._runtime.get_model() is runtime:
                self._attach_model(model)

    def __iter__(self) -> Iterator[User]:
        """Iterate over a copy of the user ids, least recently updated first."""
        return iter(self._runtime.list_users())

    def __len__(self) -> int:
        return len(self._runtime)

    def __contains__(self, user: object) -> bool:
        return user in self._runtime

    def update(
        self,
        user: User,
        location: Location | tuple[Any, ...] | None,
        time: Time | None = None,
        position: Degrees | None = None,
    ) -> bool:
        """Add one event.

        Args:
            user: The user's id.
            location: A location, as in a `Model` window, or None if it is missing.
            time: The event's time.
            position: The (lat, lon) of `location`. It locates only an id outside the vocabulary.

        Returns:
            False if the event was ignored, because it precedes or repeats the user's latest one.
        """
        time_ms = None if time is None else self._time_parser.parse(time)
        fix = None if position is None else convert_position(position, self._uses_coordinates)
        if self._needs_time_check:
            self._check_first_event(has_time=time is not None)
        return self._runtime.update(user, location, time_ms, fix)

    def update_parsed(
        self, user: User, location: object, time_ms: int | None, fix: Degrees | None
    ) -> bool:
        """As `update`, with a time from TimeParser, in milliseconds, and a position of floats."""
        if self._needs_time_check:
            self._check_first_event(has_time=time_ms is not None)
        return self._runtime.update(user, location, time_ms, fix)

    def update_batch(
        self,
        users: Column,
        locations: Column,
        times: Column | None = None,
        positions: Column | None = None,
    ) -> int:
        """Add events in order. If any is invalid, raise ValueError and add none.

        Args:
            users, locations, times, positions: Equally long columns of the arguments of `update`.

        Returns:
            The number of events that were not ignored.
        """
        times_ms = None if times is None else self._time_parser.parse_array(times)
        if getattr(locations, "ndim", 1) == 2 or hasattr(locations, "columns"):
            locations = convert_to_rows(locations)  # each row has one location's parts
        if self._needs_time_check and len(users):
            self._check_first_event(has_time=times is not None)
        has_fixes = positions is not None and self._uses_coordinates
        fixes = convert_positions(positions) if has_fixes else None
        return self._runtime.update_batch(users, locations, times_ms, fixes)

    def forget(self, user: User) -> bool:
        """Erase `user`, their history and the positions they supplied. Return False if absent."""
        return self._runtime.forget(user)

    def window(self, user: User, now: Time | None = None) -> list[Location]:
        """Return the locations that the model would read for `user`, oldest first.

        Under a slot model, the last is that of the open slot, or of the slot that contains `now`.
        """
        return self._runtime.build_window(user, self._parse_query_time(now))

    def predict(
        self,
        user: User,
        k: int = 5,
        allowed: Collection[Location] | None = None,
        at: Time | None = None,
    ) -> RankedLocations:
        """Predict a user's most probable next locations.

        Args:
            user: The user's id.
            k, allowed, at: As for `Model.predict`.

        Returns:
            (location, probability) pairs, best first.
        """
        max_results = validate_result_count(k)
        if allowed is None and at is None:
            return self._runtime.predict(user, max_results)
        allowed_ids = None if allowed is None else convert_allowed(allowed)
        query_time = self._parse_query_time(at)
        return self._runtime.predict_with_options(user, max_results, allowed_ids, query_time)

    def candidates(
        self,
        user: User,
        coverage: float = 0.9,
        cap: int | None = None,
        allowed: Collection[Location] | None = None,
        at: Time | None = None,
        least: float = 0.0,
    ) -> RankedLocations:
        """Predict the shortest list of locations whose probabilities sum to `coverage`.

        Args:
            user: The user's id.
            coverage, cap, allowed, at, least: As for `Model.candidates`.

        Returns:
            (location, probability) pairs, best first.
        """
        max_results, coverage = validate_cap(cap), validate_coverage(coverage)
        min_probability, query_time = validate_min_probability(least), self._parse_query_time(at)
        return self._runtime.predict_with_options(
            user, max_results, convert_allowed(allowed), query_time, coverage, min_probability
        )

    def predict_batch(
        self, users: Column, k: int = 5, at: Time | Column | None = None
    ) -> Predictions:
        """Run `predict` for many users.

        Args:
            users: A collection of user ids.
            k: The number of results for each user.
            at: One query time for all users, or one for each.

        Returns:
            Locations and probabilities, each of shape (len(users), k). A user who is absent or has
            no prediction gets None at probability 0.
        """
        is_array = hasattr(users, "__array__") and hasattr(users, "__len__")
        if isinstance(users, str) or not (is_array or isinstance(users, Collection)):
            raise ValueError(
                f"users is {format_value(users)}; expected a list or an array of user ids"
            )
        user_ids = users if is_array else list(users)
        k = validate_positive_integer(k, "k", MAX_RESULT_COUNT)
        query_times = None if at is None else self._time_parser.parse_broadcast(at, len(users))
        return self._model._decode_top_k(self._runtime.predict_batch(user_ids, k, query_times))

    def forecast(
        self, user: User, steps: int, k: int = 5, now: Time | None = None
    ) -> list[RankedLocations]:
        """Predict several steps ahead for a user.

        Args:
            user: The user's id.
            steps, k: As for `Model.forecast`.
            now: For a slot model only. The forecast starts after the slot that contains this time,
                by default that of the user's latest event.

        Returns:
            A list like that of `predict` for each step.
        """
        step_count = validate_positive_integer(steps, "steps", _kernel.MAX_FORECAST_STEPS)
        max_results = validate_result_count(k)
        return self._runtime.forecast(user, step_count, max_results, self._parse_query_time(now))

    def route(
        self, user: User, length: int = 16, now: Time | None = None
    ) -> list[tuple[Location, int | None]]:
        """Predict one likely sequence of locations, in which none directly follows itself.

        Args:
            user: The user's id.
            length: The maximum number of locations. The first is the current one.
            now: The time from which the first dwell time counts, by default the latest event's.

        Returns:
            (location, median remaining dwell time in seconds) pairs. The dwell times are None
            unless the model was trained with times and the events have them.
        """
        length = validate_positive_integer(length, "length", _kernel.MAX_ROUTE_LENGTH)
        return self._runtime.predict_route(user, length, self._parse_query_time(now))

    def expected_load(self, now: Time | None = None) -> Occupancy:
        """Compute the expected number of users in each location at their next step.

        Args:
            now: For a slot model only. The load is for the slot after the one that contains this
                time, by default the watermark. Users whose gap exceeds `max_gap` are omitted.

        Returns:
            {location: expected count}. The key None counts the users expected in a new location,
            or those for whom a `paper` model has no prediction.
        """
        return self._runtime.compute_occupancy(self._parse_query_time(now))

    def stats(self) -> dict[str, Any]:
        """Report counters and live accuracy.

        Returns:
            The counts "users", "events", "late", "repeated", "evicted", "expired" and "scored"; the
            rolling rates "accuracy", "stay_put" and "unknown_share", each None until it has a
            sample; and the model's "validation_accuracy".
        """
        validation_accuracy = self._model._header["validation"].get("model")
        return {**self._runtime.get_stats(), "validation_accuracy": validation_accuracy}

    def _attach_model(self, model: Model) -> None:
        self._model = model
        self._time_parser = TimeParser(model.schema, stateful=True, with_offsets=True)
        self._uses_coordinates = model._header["geometry"] != "grid"  # a grid id is its position
        self._needs_time_check = bool(model.rule.slot)

    def _check_first_event(self, has_time: bool) -> None:
        self._needs_time_check = False
        if not has_time:
            warnings.warn(
                f"this model's steps are slots of {format_duration(self.model.rule.slot)}, but the "
                "events have no times, so each counts as a whole slot; send each event's time",
                stacklevel=3,
            )

    def _parse_query_time(self, time: Time | None) -> int | None:
        return time if time is None or type(time) is ParsedTime else self._time_parser.parse(time)


def _get_runtime(model: Model) -> _kernel.Model:
    if not isinstance(model, Model):
        raise ValueError(f"model is {format_value(model)}; expected a Model from nextloc_min.load")
    return model._runtime


def _validate_options(
    capacity: Any, idle: Any, history: Any
) -> tuple[int | None, int | None, int | None]:
    if capacity is not None:
        capacity = validate_positive_integer(capacity, "capacity", _kernel.MAX_CAPACITY)
    if idle is not None:
        idle = min(parse_duration(idle, "idle"), _kernel.MAX_GAP_SECONDS)
    if history is not None:
        history = min(validate_positive_integer(history, "history"), _kernel.MAX_WINDOW)
    return capacity, idle, history
