"""Small data sets and short training runs."""

import signal

import numpy as np
import pytest

from nextloc_min.training import pipeline, train
from nextloc_min.training.job import create_job

FAST_OPTIONS = {"iterations": 30, "batch_size": 64, "progress": False, "device": "cpu"}


def generate_ring_walks(person_count=60, step_count=40, location_count=25, seed=0):
    """Each step stays, or with probability 0.7 advances one location around a ring."""
    rng = np.random.default_rng(seed)
    is_move = rng.random((person_count, step_count)) < 0.7
    starts = rng.integers(location_count, size=(person_count, 1))
    return (starts + is_move.cumsum(axis=1)) % location_count


def create_cpu_job(data, **keywords):
    options, read_options = pipeline.parse_options({"device": "cpu", **keywords})
    split = pipeline.read_split(data, None, options, read_options)
    return create_job(split, options)


def interrupt_before_export(monkeypatch, *arguments, **options):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            pipeline, "calibrate_and_export", lambda *_: signal.raise_signal(signal.SIGINT)
        )
        train(*arguments, **options)
