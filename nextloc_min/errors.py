"""The exceptions for invalid input, and the check for optional dependencies."""

from __future__ import annotations

lazy from importlib.util import find_spec

_MAX_VALUE_LENGTH, _MAX_MESSAGE_LENGTH = 80, 2000  # characters


def truncate_text(text: str, max_length: int = _MAX_MESSAGE_LENGTH) -> str:
    """Elide the middle of a long text. The end is kept, because a message ends with its remedy."""
    kept_length = (max_length - len("...")) // 2
    return text if len(text) <= max_length else f"{text[:kept_length]}...{text[-kept_length:]}"


def format_value(value: object) -> str:
    """Return the repr of a caller's value, truncated for an error message."""
    return truncate_text(repr(value), _MAX_VALUE_LENGTH)


class _FileContentError(ValueError):
    """An error that may quote any part of a file."""

    def __str__(self) -> str:
        return truncate_text(super().__str__())


class DataError(_FileContentError):
    """The input records cannot be read, or do not support the requested operation."""


class ModelFileError(_FileContentError):
    """A model file is truncated, corrupt or of an unsupported format."""


class SnapshotError(_FileContentError):
    """A tracker snapshot is truncated, corrupt or incompatible with the model."""


def require_extra(extra: str, *module_names: str) -> None:
    """Raise ModuleNotFoundError, with the install command for `extra`, if a module is absent."""
    for name in module_names:
        if find_spec(name) is None:
            raise ModuleNotFoundError(
                f"{name} is not installed. This needs the extra [{extra}]: in the nextloc-min "
                f'directory, run  pip install ".[{extra}]"',
                name=name,
            )
