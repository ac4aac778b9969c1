"""One cached run of a study. It is evaluated in PyTorch, so it need not be exportable."""

from __future__ import annotations

import hashlib
import json
import logging
import resource
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from nextloc_min._io import atomic_write, translate_write_errors
from nextloc_min.evaluation.baselines import Baselines
from nextloc_min.training.job import TrainingJob
from nextloc_min.training.trainer import (
    Checkpoint,
    compute_fingerprint,
    evaluate_network,
    fit_network,
)

logger = logging.getLogger(__name__)

type RunResult = dict[str, Any]  # option values, costs, and the accuracies of "valid" and "test"


def _get_peak_memory_bytes(device: torch.device) -> int:
    """On a GPU this counts the tensors, and on a CPU the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes


def measure_run(job: TrainingJob, output_directory: Path, show_progress: bool) -> RunResult:
    """Train and evaluate a network, or return the cached result. Accuracies are from 0 to 1."""
    # The test data shares its steps array with the training data, so the fingerprint covers it.
    fingerprint, split = compute_fingerprint(job), job.data.split
    key = hashlib.sha256(f"{fingerprint} {job.min_evaluation_history}".encode()).hexdigest()[:16]
    result_path = output_directory / "runs" / f"{key}.json"
    if result_path.exists():
        logger.info("using the cached result")
        return dict(json.loads(result_path.read_text()))
    with translate_write_errors(result_path.parent):
        result_path.parent.mkdir(parents=True, exist_ok=True)

    if job.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(job.device)
    else:
        with suppress(OSError):  # Linux only; elsewhere the peak includes all earlier runs
            Path("/proc/self/clear_refs").write_text("5")  # 5 resets the peak resident set size
    checkpoint = Checkpoint(result_path.with_suffix(".checkpoint"), fingerprint)
    network, progress = fit_network(job, checkpoint, show_progress)
    # Each transition table entry counts as a parameter.
    parameter_count = sum(network.count_parameters().values()) + len(job.tables.get("places", ()))
    result = job.plan.to_option_values() | {
        "locations": job.plan.config.location_count,
        "parameters": parameter_count,
        "size_mb": round(4 * parameter_count / 1e6, 3),
        "iterations_run": progress.iteration,
        "training_seconds": round(progress.elapsed_seconds, 1),
        "peak_memory_mb": round(_get_peak_memory_bytes(job.device) / 1e6),
    }
    baselines = Baselines(split.train, job.plan.config.window)
    for name, paths in (("valid", split.valid), ("test", split.test)):
        if paths and len(windows := job.create_windows(paths, job.min_evaluation_history)):
            accuracy = evaluate_network(network, job.collator, windows).accuracy
            baseline_accuracies = baselines.compute_accuracies(windows)
            result[name] = {"targets": len(windows), "model": accuracy, **baseline_accuracies}
    with atomic_write(result_path) as file:
        file.write(json.dumps(result).encode())
    checkpoint.path.unlink(missing_ok=True)
    return result
