"""Output: atomic file writes, the guard against overwriting unrelated files, and text tables."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import IO
lazy from pathlib import Path

FilePath = str | os.PathLike[str]
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def atomic_write(path: FilePath) -> Iterator[IO[bytes]]:
    """Yield a temporary file that durably replaces `path`, or its link target, on success."""
    path = os.path.realpath(path)
    temporary_path = f"{path}.{os.urandom(4).hex()}.tmp"
    try:
        with translate_write_errors(path):
            with open(temporary_path, "x+b") as file:
                if os.path.exists(path):
                    os.chmod(temporary_path, os.stat(path).st_mode)
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary_path, path)
        _sync_directory(os.path.dirname(path))
    finally:
        if os.path.exists(temporary_path):
            os.remove(temporary_path)


def _sync_directory(directory: str) -> None:
    """Make a rename durable, if the file system supports that."""
    with suppress(OSError), ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(directory, os.O_RDONLY))
        os.fsync(descriptor)


@contextmanager
def translate_write_errors(path: FilePath) -> Iterator[None]:
    """Add `path` and a remedy to an OSError. The error for a full disk names no file."""
    try:
        yield
    except OSError as error:
        directory, name = os.path.split(os.path.abspath(path))
        is_disk_full = error.errno in DISK_FULL_ERRNOS
        remedy = (
            "free some space there" if is_disk_full else "check the directory and its permissions"
        )
        cause = error.strerror or error
        translated = type(error)(f"cannot write {name} in {directory}: {cause}; {remedy}")
        translated.errno = error.errno
        raise translated from error


def check_replaceable(
    path: Path, kind: str, is_kind: Callable[[Path], bool], option: str = "-o"
) -> None:
    """Raise FileExistsError if `path` exists, unless it is an empty file or `is_kind` accepts it.

    `kind` describes such a file, and `option` is the flag that set `path`.
    """
    if path.exists() and not (path.is_file() and (not path.stat().st_size or is_kind(path))):
        raise FileExistsError(f"{path} exists and is not {kind}; move it, or give another {option}")


def check_output_file(
    path: Path, kind: str, is_kind: Callable[[Path], bool], option: str = "-o"
) -> None:
    """As `check_replaceable`, and raise OSError unless the parent directory is writable."""
    if path.is_dir() or not _is_writable_directory(path.resolve().parent):
        raise OSError(f"cannot write {path}; set {option} to a file in a writable directory")
    check_replaceable(path, kind, is_kind, option)


def check_output_directory(directory: Path) -> None:
    """Raise OSError unless `directory` is writable or can be created."""
    ancestor = next(path for path in (directory, *directory.parents) if path.exists())
    if not _is_writable_directory(ancestor):
        raise OSError(
            f"cannot write in {directory}: {ancestor} is not a writable directory; give another -o"
        )


def _is_writable_directory(path: Path) -> bool:
    return path.is_dir() and os.access(path, os.W_OK)


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Left-align the first column and right-align the others."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            [row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)]
        ).rstrip()
        for row in rows
    )
