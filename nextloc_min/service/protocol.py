"""The request protocol: one line in, one line of JSON out. It performs no I/O.

Replies are assembled as text, which is faster than json.dumps. A handler returns the members of
the reply object, without its braces.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from json.encoder import encode_basestring_ascii
from typing import Any, NamedTuple

from nextloc_min import _kernel
from nextloc_min._validation import (
    MAX_RESULT_COUNT,
    validate_coverage,
    validate_min_probability,
    validate_positive_integer,
    validate_result_count,
)
from nextloc_min.errors import format_value, truncate_text
from nextloc_min.schema.options import ReadOptions
from nextloc_min.schema.record_schema import get_column_role
from nextloc_min.service.codec import (
    DEFAULT_RESULT_COUNT,
    clean_line,
    clear_location_cache,
    format_location_values,
    format_predictions,
    get_id_type,
)
from nextloc_min.service.events import Event, EventParser, RecordLayout
from nextloc_min.tracker import ParsedTime, Tracker

_JSON_FRAGMENT = re.compile(r'[\s\[{]*"[^"]*"\s*:|\s*[\]}]+,$')  # a key, or the end of an object
# The valid option keys of each command. A request without a command is an event or a query.
_OPTION_KEYS = {
    None: ("at", "k", "coverage", "least", "allowed"),
    "forget": (),
    "route": ("now",),
    "load": ("now",),
    "stats": (),
}
_GLOBAL_COMMANDS = ("load", "stats")  # these take no user
_RESERVED_KEYS = {"id", "now", *_OPTION_KEYS[None], *filter(None, _OPTION_KEYS)}

type _Request = dict[str, Any]


class PredictOptions(NamedTuple):
    """The validated request keys "k", "coverage", "least", "allowed" and "at"."""

    max_results: int | None = None
    coverage: float | None = None
    min_probability: float = 0
    allowed: list[Any] | None = None
    query_time: ParsedTime | None = None


class _RequestPlan(NamedTuple):
    """How to handle every JSON object that has one sequence of keys."""

    command: str | None
    column_keys: Sequence[str]  # the event's columns, or only the user's key
    control_keys: Sequence[str]  # the command and the options; a column may shadow their names
    layout: RecordLayout | None  # None unless the request is an event


class Session:
    """The protocol state of one client.

    Attributes:
        last_error: The exception that the latest line caused, or None.
    """

    def __init__(self, tracker: Tracker, options: ReadOptions, defaults: PredictOptions) -> None:
        self._tracker = tracker
        self._defaults = defaults
        self._parser = EventParser(tracker, options)
        self._get_plan = lru_cache(maxsize=64)(self._create_plan)
        self._id_type = get_id_type(tracker.model)
        self.last_error: Exception | None = None

    def refresh_model(self) -> None:
        """Discard all state derived from the tracker's previous model."""
        self._parser.refresh_model()
        self._get_plan.cache_clear()
        self._id_type = get_id_type(self._tracker.model)

    def handle_line(self, line: str, may_be_truncated: bool = False) -> str:
        """Execute one request. An invalid one changes nothing, and gets an error reply.

        Args:
            line: A JSON object, a header or a row, without its newline.
            may_be_truncated: Whether the stream may have ended in the middle of the line.

        Returns:
            The reply with its newline, or "" for a header or a blank line.
        """
        prefix, self.last_error = "{", None
        try:
            line = clean_line(line)
            if line[:1] == "{":
                request = json.loads(line)
                if "id" in request:
                    prefix = f'{{"id": {_format_id(request["id"])}, '
                plan = self._get_plan(tuple(request))
                if plan.command:
                    return f"{prefix}{self._handle_command(plan.command, request, plan)}}}\n"
                return f"{prefix}{self._handle_predict(request, plan)}}}\n"
            if not line.strip(",;|\t"):
                return ""
            if line[0] == "[" and line[-1] == "]":
                raise ValueError("the line is a list; send one JSON object or one row per line")
            if _JSON_FRAGMENT.match(line):  # because of its commas, it would parse as a row
                raise ValueError("the line is a JSON fragment; send one JSON object per line")
            if may_be_truncated:  # unlike truncated JSON, a truncated row would parse
                raise ValueError("the line may be truncated; end each line with a newline")
            event = self._parser.parse_row(line)
            return "" if event is None else f"{{{self._apply_event(event, self._defaults)}}}\n"
        except json.JSONDecodeError as error:
            self.last_error = ValueError(
                f"invalid JSON ({error.msg}); send one JSON object per line"
            )
        except Exception as error:  # every request gets a reply, and none may stop the service
            self.last_error = error.with_traceback(None)
        return f'{prefix}"error": {json.dumps(truncate_text(str(self.last_error)))}}}\n'

    def _create_plan(self, keys: tuple[str, ...]) -> _RequestPlan:
        column_keys = self._parser.select_column_keys(keys, _RESERVED_KEYS)
        user_keys = set(filter(self._parser.is_user_key, column_keys))
        non_control_keys = {"id", *column_keys}
        control_keys = [key for key in keys if key not in non_control_keys]
        command = next((key for key in control_keys if key in _OPTION_KEYS), None)
        requires_user = command not in _GLOBAL_COMMANDS

        invalid_keys = [key for key in control_keys if key not in (command, *_OPTION_KEYS[command])]
        if command:
            invalid_keys += [key for key in column_keys if not (requires_user and key in user_keys)]
        if invalid_keys:
            description = repr(command) if command else "an event or a query"
            raise ValueError(
                f"key {format_value(invalid_keys[0])} is not valid with {description}; omit it"
            )

        has_only_user = len(column_keys) == len(user_keys) == 1
        layout = None
        if requires_user and not has_only_user:
            if command or not column_keys:
                raise ValueError('the request must specify exactly one user, as in {"user": "a"}')
            if all(key in user_keys or get_column_role(key) == "time" for key in column_keys):
                raise ValueError('the event has no location; add one, or query a time with "at"')
            layout = self._parser.create_object_layout(column_keys)
        return _RequestPlan(command, column_keys, control_keys, layout)

    def _handle_predict(self, request: _Request, plan: _RequestPlan) -> str:
        """Handle an event, or a query if the request has only a user."""
        if plan.layout is None:
            user, options = request[plan.column_keys[0]], self._parse_options(request, plan)
            return f"{self._format_user(user)}, {self._predict_locations(user, options)}"
        values = [request[key] for key in plan.column_keys]
        event = plan.layout.parse_event(values, self._parser.time_parser)
        return self._apply_event(event, self._parse_options(request, plan))

    def _handle_command(self, command: str, request: _Request, plan: _RequestPlan) -> str:
        argument = request[command]
        if command == "route":
            return self._predict_route(request[plan.column_keys[0]], argument, request.get("now"))
        if argument is not True:
            raise ValueError(f"{command} is {format_value(argument)}; expected true")
        if command == "forget":
            clear_location_cache()
            user_member = self._format_user(user := request[plan.column_keys[0]])
            return f'{user_member}, "forgotten": {json.dumps(self._tracker.forget(user))}'
        if command == "load":
            occupancy = self._tracker.expected_load(self._parse_query_time(request.get("now")))
            descending = sorted(occupancy.items(), key=lambda pair: -pair[1])
            return f'"load": {format_location_values(descending, "people", self._id_type)}'
        return f'"stats": {json.dumps(self._tracker.stats())}'

    def _predict_route(self, user: Any, length: Any, now: Any) -> str:
        user_member = self._format_user(user)
        length = validate_positive_integer(length, "route", _kernel.MAX_ROUTE_LENGTH)
        now = self._parse_query_time(now)
        try:
            route = self._tracker.route(user, length, now)
        except ValueError as error:
            return f'{user_member}, "route": [], "reason": {json.dumps(str(error))}'
        return f'{user_member}, "route": {format_location_values(route, "seconds", self._id_type)}'

    def _parse_options(self, request: _Request, plan: _RequestPlan) -> PredictOptions:
        """Validate every option here, before the event is applied, so an error changes nothing."""
        defaults = self._defaults
        if not plan.control_keys:
            return defaults
        values = {key: request[key] for key in plan.control_keys}
        k, coverage, min_probability = values.get("k"), values.get("coverage"), values.get("least")
        if (allowed := values.get("allowed")) is not None:
            if not isinstance(allowed, list):
                raise ValueError(
                    f"allowed is {format_value(allowed)}; expected a list of locations"
                )
            is_known_location = self._tracker.model.is_known_location
            for location in allowed:
                is_known_location(location)  # raises ValueError for an invalid id
        return PredictOptions(
            defaults.max_results if k is None else validate_result_count(k),
            defaults.coverage if coverage is None else validate_coverage(coverage),
            defaults.min_probability
            if min_probability is None
            else validate_min_probability(min_probability),
            allowed,
            self._parse_query_time(values.get("at")),
        )

    def _parse_query_time(self, value: Any) -> ParsedTime | None:
        return None if value is None else ParsedTime(self._parser.time_parser.parse(value))

    def _apply_event(self, event: Event, options: PredictOptions) -> str:
        ignored_member = "" if self._tracker.update_parsed(*event) else '"ignored": true, '
        predictions_member = self._predict_locations(event.user, options)
        return f'"user": {_format_id(event.user)}, {ignored_member}{predictions_member}'

    def _format_user(self, user: Any) -> str:
        # `in` raises ValueError for an invalid id, but not for a missing one, such as null.
        if user not in self._tracker and _kernel.normalize_id(user, True) is None:
            raise ValueError(
                f"user is missing ({format_value(user)}); expected a string or an integer"
            )
        return f'"user": {_format_id(user)}'

    def _predict_locations(self, user: Any, options: PredictOptions) -> str:
        max_results, coverage, min_probability, allowed, query_time = options
        max_results = max_results or (MAX_RESULT_COUNT if coverage else DEFAULT_RESULT_COUNT)
        try:
            if coverage or min_probability:
                predictions = self._tracker.candidates(
                    user, coverage or 1, max_results, allowed, query_time, min_probability
                )
            else:
                predictions = self._tracker.predict(user, max_results, allowed, query_time)
        except ValueError as error:  # the request is valid, but the model cannot predict
            return f'"predictions": [], "reason": {json.dumps(str(error))}'
        return f'"predictions": {format_predictions(predictions, self._id_type)}'


def _format_id(value: Any) -> str:
    """Return a request id or user id as JSON. The fast paths avoid the overhead of json.dumps."""
    if type(value) is int:
        return str(value)
    if type(value) is str:
        return encode_basestring_ascii(value)
    return json.dumps(value, allow_nan=False)
