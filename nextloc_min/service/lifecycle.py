"""What all clients share: signals, the socket file, the tracker, its snapshots and reloads."""

from __future__ import annotations

import errno
import os
import signal
import socket
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

from nextloc_min.model import load
from nextloc_min.schema.options import ReadOptions
from nextloc_min.service.protocol import PredictOptions
from nextloc_min.tracker import Tracker

SHUTDOWN_TIMEOUT_SECONDS = 2.0  # for clients to read their remaining replies
MAX_CLIENTS = 512
_EVICTION_CHECK_INTERVAL_SECONDS = 1.0
_MAX_TIMEOUT_SECONDS = 86_400  # select() overflows on a much longer timeout


@dataclass(slots=True)
class SignalState:
    """The handler only sets flags, so that the service acts on them between requests."""

    wakeup_socket: socket.socket  # becomes readable on any signal, which interrupts select()
    stop_signal: int | None = None
    reload_requested: bool = False
    in_blocking_write: bool = False

    def handle_signal(self, signal_number: int, _frame: object) -> None:
        if signal_number == signal.SIGHUP:
            self.reload_requested = True
        elif signal_number == signal.SIGALRM:
            # The shutdown timed out. Python retries a blocked write unless the handler raises.
            if self.stop_signal and self.in_blocking_write:
                raise BrokenPipeError
        elif not self.stop_signal:
            self.stop_signal = signal_number
            signal.setitimer(signal.ITIMER_REAL, SHUTDOWN_TIMEOUT_SECONDS, SHUTDOWN_TIMEOUT_SECONDS)


@contextmanager
def install_signal_handlers() -> Iterator[SignalState]:
    """Handle SIGALRM, SIGHUP, SIGINT and SIGTERM, and restore the previous handlers on exit."""
    with ExitStack() as stack:
        reader, writer = map(stack.enter_context, socket.socketpair())
        writer.setblocking(False)
        state = SignalState(reader)
        previous_descriptor = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        stack.callback(signal.set_wakeup_fd, previous_descriptor)
        for signal_number in (signal.SIGALRM, signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            previous_handler = signal.signal(signal_number, state.handle_signal)
            stack.callback(signal.signal, signal_number, previous_handler)
        try:
            yield state
        finally:
            if state.stop_signal:
                signal.setitimer(signal.ITIMER_REAL, 0)


@contextmanager
def open_listener(path: str) -> Iterator[socket.socket]:
    """Listen on a non-blocking socket that only its owner can open. Remove its file on exit.

    Raises:
        ValueError: `path` is empty, is in use, is not a socket, or cannot be bound.
    """
    if not path:  # Linux would bind an abstract address, which has no access control
        raise ValueError("--socket is empty; expected the path of a file to create")
    _remove_stale_socket(path)
    with socket.socket(socket.AF_UNIX) as listener:
        previous_umask = os.umask(0o177)  # creates the file with mode 600; chmod would be a race
        try:
            listener.bind(path)
        except OSError as error:
            raise ValueError(f"cannot listen on {path}: {error}; choose another --socket") from None
        finally:
            os.umask(previous_umask)
        created_status = os.lstat(path)
        try:
            listener.listen(MAX_CLIENTS)
            listener.setblocking(False)
            yield listener
        finally:
            with suppress(FileNotFoundError):
                if os.path.samestat(created_status, os.lstat(path)):
                    os.unlink(path)


def _remove_stale_socket(path: str) -> None:
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise ValueError(
            f"{path} exists and is not a socket; remove it, or choose another --socket"
        )
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(path) != errno.ECONNREFUSED:
            raise ValueError(f"{path} is in use; stop its server, or choose another --socket")
    os.unlink(path)


class ServiceOptions(NamedTuple):
    read_options: ReadOptions
    predict_defaults: PredictOptions
    model_path: str
    snapshot_path: str | None
    save_interval_seconds: float
    stats_interval_lines: int | None


class Service:
    """A long-running tracker. It passes each log line to `write_log`, which must not raise."""

    def __init__(
        self,
        tracker: Tracker,
        options: ServiceOptions,
        signals: SignalState,
        write_log: Callable[[str], None],
    ) -> None:
        self.signals = signals
        self.tracker = tracker
        self.options = options
        self.write_log = write_log
        self.line_count = 0  # over all clients
        self._saved_line_count = 0
        self._next_save_time = monotonic() + options.save_interval_seconds
        self._next_eviction_check_time = 0.0
        self._initial_eviction_count = tracker.stats()["evicted"]
        self._has_logged_eviction = False

    def log_message(self, message: str) -> None:
        self.write_log(f"nextloc-min: {message}")

    def run_periodic_tasks(self) -> float | None:
        """Run the tasks that are due. Return the seconds until the next save, if one is pending."""
        now = monotonic()
        if now >= self._next_eviction_check_time:
            self._next_eviction_check_time = now + _EVICTION_CHECK_INTERVAL_SECONDS
            self._log_first_eviction()
        snapshot_path = self.options.snapshot_path
        if snapshot_path is None or self._saved_line_count == self.line_count:
            return None
        if now >= self._next_save_time:
            try:
                self.tracker.save(snapshot_path)
                self._saved_line_count = self.line_count
            except (OSError, ValueError, MemoryError) as error:
                self.log_message(f"could not save {snapshot_path}, will retry: {error}")
            now = monotonic()
            self._next_save_time = now + self.options.save_interval_seconds
        return min(self._next_save_time - now, _MAX_TIMEOUT_SECONDS)

    def reload_model(self) -> None:
        """Load the model file again. On failure, log the error and keep the current model."""
        try:
            self.tracker.model = load(self.options.model_path)
        except (OSError, ValueError, MemoryError) as error:
            self.log_message(f"reload failed, keeping the current model: {error}")
        else:
            self.log_message(f"reloaded {self.options.model_path}")

    def shut_down(self) -> None:
        """Save the final snapshot. Unlike a periodic save, it raises on failure."""
        if self.options.snapshot_path is not None:
            self.tracker.save(self.options.snapshot_path)
        self._log_first_eviction()

    def _log_first_eviction(self) -> None:
        if self._has_logged_eviction:
            return
        if self.tracker.stats()["evicted"] > self._initial_eviction_count:
            self._has_logged_eviction = True
            self.log_message(
                f"the tracker is full, with {len(self.tracker):,} users; each new user evicts "
                "the least recently updated one (see --capacity)"
            )
