"""The noise that hides one person in a model file's counts and positions. It needs only numpy.

Noise is an HMAC of the exact values under the user's secret. It is therefore reproducible, cannot
be computed from the data or the seed, and changes everywhere if any value changes.
"""

from __future__ import annotations

import hashlib
import hmac
import logging
import os
import secrets
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

logger = logging.getLogger(__name__)

_SECRET_VARIABLE = "NEXTLOC_SECRET"
_MIN_SECRET_LENGTH = 32
_PROCESS_SECRET = secrets.token_bytes(_MIN_SECRET_LENGTH)

# Laplace scales, in people. On validation data, a transition scale of 1 cost 0.2 to 0.5 points.
_VISITOR_NOISE_SCALE = 6.0
_TRANSITION_NOISE_SCALE = 0.5

type Floats = NDArray[np.float64]


def load_secret() -> bytes:
    """Return NEXTLOC_SECRET, or else the user's secret file, which the first call creates."""
    if text := os.environ.get(_SECRET_VARIABLE):
        if len(text) < _MIN_SECRET_LENGTH:
            raise ValueError(
                f"{_SECRET_VARIABLE} has {len(text)} characters; expected at least "
                f"{_MIN_SECRET_LENGTH} random ones, as from `openssl rand -hex 32`"
            )
        return os.fsencode(text)
    config_directory = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    path = Path(config_directory, "nextloc-min", "secret")
    with suppress(OSError):
        return _load_secret_file(path)
    with suppress(OSError):  # as in a container with a read-only home directory
        return _load_secret_file(Path(tempfile.gettempdir(), f"nextloc-min-{os.getuid()}.secret"))
    logger.warning(
        "cannot keep a secret in %s, so another process cannot repeat or resume this run; set %s",
        path,
        _SECRET_VARIABLE,
    )
    return _PROCESS_SECRET


def _load_secret_file(path: Path) -> bytes:
    if path.is_absolute() and not path.exists():
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        # The file has mode 0600. Linking publishes it complete, and never replaces another's.
        with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as file:
            file.write(secrets.token_hex(_MIN_SECRET_LENGTH).encode())
            os.fsync(file.fileno())
            with suppress(FileExistsError):
                os.link(file.name, path)
    status = path.stat()
    is_private = path.lstat().st_uid == status.st_uid == os.getuid() and not status.st_mode & 0o077
    if not is_private or len(secret := path.read_bytes().strip()) < _MIN_SECRET_LENGTH:
        logger.warning("ignoring %s, which is too short or not private; delete it", path)
        raise PermissionError(path)
    return secret


def _to_uniform(random_bytes: bytes) -> Floats:
    return np.asarray((np.frombuffer(random_bytes, "<u4") + 0.5) / 2**32)


def _to_laplace(uniform: Floats) -> Floats:
    return np.asarray(np.sign(0.5 - uniform) * np.log(1 - abs(2 * uniform - 1)))


def draw_uniform(secret: bytes, count: int, *exact_values: NDArray[Any]) -> Floats:
    """Return `count` samples in (0, 1) that depend only on the arguments."""
    key = hmac.new(secret, b"values", "sha256")
    for values in exact_values:
        key.update(repr(values.shape).encode() + values.tobytes())
    return _to_uniform(hashlib.shake_256(key.digest()).digest(4 * count))


def perturb_visitor_counts(secret: bytes, counts: NDArray[Any], ids: Sequence[Any]) -> Floats:
    """Add noise to (..., len(ids)) counts of people.

    One term changes with the counts, so subtracting two models does not cancel it. The other
    depends only on the id, so averaging retrained models does not reduce it.
    """
    digests = (hmac.digest(secret, f"id {location}".encode(), "sha256")[:4] for location in ids)
    noise = _to_laplace(draw_uniform(secret, counts.size, counts)).reshape(counts.shape)
    noise += _to_laplace(_to_uniform(b"".join(digests)))
    return np.asarray(counts + _VISITOR_NOISE_SCALE * noise)


def perturb_weights(secret: bytes, weights: NDArray[Any], people: NDArray[Any]) -> Floats:
    """Add noise to sums of people's weights, in proportion to the mean weight of a person."""
    noise = _to_laplace(draw_uniform(secret, len(weights), weights, people))
    return np.asarray(weights + _TRANSITION_NOISE_SCALE * noise * weights / people)
