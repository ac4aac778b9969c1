"""The single-threaded event loop and its connections, on standard input or a Unix socket."""

from __future__ import annotations

import json
import os
import resource
import socket
from abc import ABC, abstractmethod
from collections import deque
from contextlib import suppress
from selectors import EVENT_READ, EVENT_WRITE, DefaultSelector, SelectSelector
from time import monotonic
from typing import TextIO

from nextloc_min.errors import truncate_text
from nextloc_min.service.codec import READ_SIZE, LineSplitter
from nextloc_min.service.events import HeaderError
from nextloc_min.service.lifecycle import MAX_CLIENTS, SHUTDOWN_TIMEOUT_SECONDS, Service
from nextloc_min.service.protocol import Session

MAX_SEND_BUFFER_BYTES = 1 << 20  # backpressure: at this size, the client's requests are paused
_TIME_SLICE_SECONDS = 0.00025  # of processing for one client, before the others get theirs
_RESERVED_DESCRIPTOR_COUNT = 32  # for snapshots and models


class Connection(ABC):
    """Queues a client's request lines, and passes them to its session."""

    def __init__(self, file_descriptor: int, service: Service) -> None:
        self.file_descriptor = file_descriptor
        options = service.options
        self.session = Session(service.tracker, options.read_options, options.predict_defaults)
        self.pending_lines: deque[str] = deque()
        self.send_buffer = bytearray()
        self.is_input_closed = False
        self.registered_events = 0  # the event mask in the server's selector
        self._service = service
        self._splitter = LineSplitter()
        self._may_be_truncated = False
        self._line_number = 0
        self._has_valid_request = False

    @property
    def is_runnable(self) -> bool:
        return bool(self.pending_lines) and len(self.send_buffer) < MAX_SEND_BUFFER_BYTES

    def process_requests(self) -> str:
        """Handle pending lines for one time slice or until a signal, and return their replies."""
        service, session, signals = self._service, self.session, self._service.signals
        stats_interval = service.options.stats_interval_lines
        replies, deadline = [], monotonic() + _TIME_SLICE_SECONDS
        while self.pending_lines and not (signals.stop_signal or signals.reload_requested):
            reply = session.handle_line(self.pending_lines.popleft(), self._may_be_truncated)
            replies.append(reply)
            self._line_number += 1
            if session.last_error is not None:
                self._handle_error(session.last_error)
            elif reply:
                self._has_valid_request = True
            service.line_count += 1
            if stats_interval and not service.line_count % stats_interval:
                service.write_log(json.dumps(service.tracker.stats()))
            if monotonic() > deadline:
                break
        return "".join(replies)

    @abstractmethod
    def receive_requests(self) -> None:
        """Read one chunk. Call it only if `pending_lines` is empty and the input is readable."""

    @abstractmethod
    def send_replies(self, replies: str = "") -> None:
        """Send `send_buffer` and then `replies`. Unsent bytes remain in `send_buffer`."""

    def close(self) -> None:  # noqa: B027
        """Release the stream, if the connection owns it."""

    def _queue_chunk(self, chunk: bytes) -> None:
        self.pending_lines.extend(self._splitter.split_chunk(chunk))
        self.is_input_closed = not chunk

    def _handle_error(self, error: Exception) -> None:
        if isinstance(error, HeaderError):  # the remaining rows would be misinterpreted
            self.is_input_closed = True
            self.pending_lines.clear()


class SocketConnection(Connection):
    """A non-blocking client. It logs no errors, which could flood the log with personal data."""

    def __init__(self, client_socket: socket.socket, service: Service) -> None:
        super().__init__(client_socket.fileno(), service)
        self._socket = client_socket

    def receive_requests(self) -> None:
        try:
            self._queue_chunk(self._socket.recv(READ_SIZE))
        except BlockingIOError:
            pass
        except OSError:
            self._queue_chunk(b"")
        # A file often lacks its final newline, but a client may have crashed in mid-line.
        self._may_be_truncated = self.is_input_closed

    def send_replies(self, replies: str = "") -> None:
        self.send_buffer += replies.encode()
        try:
            if self.send_buffer:
                del self.send_buffer[: self._socket.send(self.send_buffer)]
        except BlockingIOError:
            pass
        except OSError:  # the client disconnected; its pending events are still applied
            self.send_buffer.clear()

    def close(self) -> None:
        self._socket.close()


class StdioConnection(Connection):
    """The only client, on standard input and output. Writes block, so nothing is buffered."""

    def __init__(self, input_descriptor: int, output: TextIO, service: Service) -> None:
        super().__init__(input_descriptor, service)
        self._output = output
        self._has_invalid_request = False

    def receive_requests(self) -> None:
        self._queue_chunk(os.read(self.file_descriptor, READ_SIZE))

    def send_replies(self, replies: str = "") -> None:
        self._service.signals.in_blocking_write = True
        try:
            self._output.write(replies)
            self._output.flush()
        finally:
            self._service.signals.in_blocking_write = False

    def check_input_was_valid(self) -> None:
        """Raise ValueError if a header ended the stream, or if every request was invalid."""
        if isinstance(error := self.session.last_error, HeaderError):
            raise ValueError(f"line {self._line_number}: {error}")
        is_all_invalid = self._has_invalid_request and not self._has_valid_request
        if is_all_invalid and not self._service.signals.stop_signal:
            raise ValueError("the input has no valid event or query; see the errors above")

    def _handle_error(self, error: Exception) -> None:
        super()._handle_error(error)
        self._has_invalid_request = True
        if not isinstance(error, HeaderError):
            self._service.log_message(truncate_text(f"line {self._line_number}: {error}"))


def serve_stdio(service: Service, input_descriptor: int, output: TextIO) -> None:
    """Serve one stream until it ends or a stop signal arrives.

    Raises:
        ValueError: A header is incompatible with the model, or every request was invalid.
        BrokenPipeError: `output` was closed, or was still blocked at the shutdown timeout.
    """
    connection = StdioConnection(input_descriptor, output, service)
    loop = EventLoop(service, listener=None)
    loop.add_connection(connection)
    loop.run_until_stopped()
    connection.check_input_was_valid()


class EventLoop:
    """Schedules connections round-robin, and handles signals and periodic tasks between rounds."""

    def __init__(self, service: Service, listener: socket.socket | None) -> None:
        self._service = service
        # Standard input may be a regular file, which epoll rejects.
        self._selector = DefaultSelector() if listener else SelectSelector()
        self._listener = listener
        self._connections: set[Connection] = set()
        self._run_queue: dict[Connection, None] = {}  # an ordered set
        self._max_clients = MAX_CLIENTS
        if (descriptor_limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) >= 0:
            self._max_clients = min(MAX_CLIENTS, descriptor_limit - _RESERVED_DESCRIPTOR_COUNT)
        self._selector.register(service.signals.wakeup_socket, EVENT_READ)
        if listener is not None:
            self._selector.register(listener, EVENT_READ)

    def add_connection(self, connection: Connection) -> None:
        self._connections.add(connection)
        self._set_event_mask(connection, EVENT_READ)

    def run_until_stopped(self) -> None:
        """Run until a stop signal or, without a listener, until the last connection ends."""
        signals = self._service.signals
        try:
            while not signals.stop_signal and (self._listener or self._connections):
                if signals.reload_requested:
                    signals.reload_requested = False
                    self._service.reload_model()
                    for connection in self._connections:
                        connection.session.refresh_model()
                self._run_round(self._service.run_periodic_tasks())
            self._drain_send_buffers()
        finally:
            self._selector.close()
            for connection in self._connections:
                connection.close()

    def _run_round(self, timeout: float | None) -> None:
        """Serve each connection that has I/O events, and then each that has a backlog."""
        backlog, self._run_queue = self._run_queue, {}
        active: dict[Connection, None] = {}
        # Standard input is the only client, so its backlog needs no poll between time slices.
        needs_poll = self._listener or not backlog
        for key, events in self._selector.select(0 if backlog else timeout) if needs_poll else ():
            if key.data is not None:
                active[key.data] = None
                if events & key.events & EVENT_READ:
                    key.data.receive_requests()
            elif self._listener is not None and key.fileobj is self._listener:
                self._accept_connection(self._listener)
            else:
                self._service.signals.wakeup_socket.recv(READ_SIZE)
        for connection in active | backlog:
            self._serve_connection(connection)

    def _accept_connection(self, listener: socket.socket) -> None:
        try:
            client_socket = listener.accept()[0]
        except OSError:  # the client has already disconnected
            return
        client_socket.setblocking(False)
        if len(self._connections) < self._max_clients:
            self.add_connection(SocketConnection(client_socket, self._service))
            return
        message = f"the limit of {self._max_clients} clients is reached; close one and retry"
        with client_socket, suppress(OSError):
            client_socket.send(json.dumps({"error": message}).encode() + b"\n")

    def _serve_connection(self, connection: Connection) -> None:
        connection.send_replies(connection.process_requests() if connection.is_runnable else "")
        read_mask = 0 if connection.pending_lines or connection.is_input_closed else EVENT_READ
        self._set_event_mask(connection, read_mask | (EVENT_WRITE if connection.send_buffer else 0))
        if connection.is_runnable:
            self._run_queue[connection] = None
        elif not connection.registered_events:
            self._connections.remove(connection)
            connection.close()

    def _set_event_mask(self, connection: Connection, events: int) -> None:
        if events != connection.registered_events:
            if connection.registered_events:
                self._selector.unregister(connection.file_descriptor)
            if events:
                self._selector.register(connection.file_descriptor, events, connection)
            connection.registered_events = events

    def _drain_send_buffers(self) -> None:
        """Send the remaining replies, which tell a client which requests were applied."""
        self._selector.unregister(self._service.signals.wakeup_socket)
        if self._listener is not None:
            self._selector.unregister(self._listener)
        for connection in self._connections:
            self._set_event_mask(connection, EVENT_WRITE if connection.send_buffer else 0)
        deadline = monotonic() + SHUTDOWN_TIMEOUT_SECONDS
        while self._selector.get_map() and (timeout := deadline - monotonic()) > 0:
            for key, _ in self._selector.select(timeout):
                key.data.send_replies()
                self._set_event_mask(key.data, EVENT_WRITE if key.data.send_buffer else 0)
