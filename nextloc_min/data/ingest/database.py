"""The temporary DuckDB database and the private directory that hold a copy of the input."""

from __future__ import annotations

import csv
import errno
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

lazy import duckdb

from nextloc_min._io import DISK_FULL_ERRNOS
from nextloc_min.errors import DataError

type Database = duckdb.DuckDBPyConnection

MAX_LINE_BYTES = 1 << 21  # at least DuckDB's limit

# DuckDB and polars report these errors as text, without an errno.
_DISK_FULL_MESSAGES = (
    *map(os.strerror, (*DISK_FULL_ERRNOS, errno.EFBIG)),
    "max_temp_directory_size",  # DuckDB's own limit, which is nearly all of the free space
)


@contextmanager
def open_database(source: str) -> Iterator[tuple[Database, Path]]:
    """Yield a database and its directory, and delete both on exit. Errors name `source`."""
    parent = tempfile.gettempdir()
    field_size_limit = csv.field_size_limit(MAX_LINE_BYTES)  # the csv module locates invalid rows
    try:
        with (
            _create_private_directory(parent) as directory,
            _connect_database(directory) as db,
            _preserve_keyboard_interrupt(db),
        ):
            # Compressing the records takes longer than all the scans of them.
            db.execute("SET force_compression = 'uncompressed'")
            db.execute("SET TimeZone = 'UTC'; SET Calendar = 'gregorian'")
            db.execute("SET enable_progress_bar = false; PRAGMA disable_checkpoint_on_shutdown")
            yield db, Path(directory)
    except Exception as error:
        if any(message in str(error) for message in _DISK_FULL_MESSAGES):
            raise DataError(
                f"{parent} has no space for a temporary copy of {source}; free some space, or set "
                "TMPDIR to a directory on a larger disk"
            ) from None
        if isinstance(error, duckdb.Error | csv.Error):
            # The later lines of a DuckDB error quote a record, which is personal data.
            raise DataError(f"cannot read {source}: {str(error).splitlines()[0]}") from None
        raise
    finally:
        csv.field_size_limit(field_size_limit)


def fetch_row(db: Database, query: str, parameters: object = None) -> tuple[Any, ...]:
    """Return the only row of `query`."""
    return db.execute(query, parameters).fetchall()[0]


def _connect_database(directory: str) -> Database:
    config: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "python_enable_replacements": False,
        "temp_directory": os.path.join(directory, "spill"),
        "memory_limit": "1GB",
        "threads": min(os.cpu_count() or 1, 4),  # each thread needs a share of memory_limit
    }
    # An in-memory database would spill its records again on each scan.
    return duckdb.connect(os.path.join(directory, "traces.db"), config=config)


@contextmanager
def _create_private_directory(parent: str) -> Iterator[str]:
    """Yield a directory that is removed on exit, including on SIGTERM and SIGHUP."""
    directory = os.path.join(parent, f"nextloc-{os.urandom(8).hex()}")

    def remove_and_exit(signal_number: int, _: object) -> None:
        with suppress(OSError):
            os.rename(directory, f"{directory}-ended")  # DuckDB's threads may still create files
            shutil.rmtree(f"{directory}-ended")
        os._exit(128 + signal_number)  # DuckDB could discard an exception

    with (
        _override_default_handler(signal.SIGTERM, signal.SIG_DFL, remove_and_exit),
        _override_default_handler(signal.SIGHUP, signal.SIG_DFL, remove_and_exit),
    ):
        try:
            os.mkdir(directory, 0o700)
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def _preserve_keyboard_interrupt(db: Database) -> Iterator[None]:
    """Raise a KeyboardInterrupt again, because DuckDB discards it or converts it to an error."""
    is_interrupted = False

    def interrupt_query(signal_number: int, _: object) -> None:
        nonlocal is_interrupted
        is_interrupted = True
        db.interrupt()  # otherwise DuckDB may wait for its running tasks
        raise KeyboardInterrupt

    try:
        with _override_default_handler(signal.SIGINT, signal.default_int_handler, interrupt_query):
            yield
    finally:
        if is_interrupted:
            raise KeyboardInterrupt from None


@contextmanager
def _override_default_handler(
    signal_number: int, default_handler: Any, handler: Callable[[int, object], None]
) -> Iterator[None]:
    """Install `handler`, unless the application has its own or this is not the main thread."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal_number) != default_handler:
        yield
        return
    signal.signal(signal_number, handler)
    try:
        yield
    finally:
        signal.signal(signal_number, default_handler)
