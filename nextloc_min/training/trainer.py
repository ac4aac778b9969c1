"""The training loop, with validation, early stopping and checkpointing."""

from __future__ import annotations

import glob
import hashlib
import logging
import math
import sys
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm import tqdm

import nextloc_min
from nextloc_min import _kernel
from nextloc_min._io import atomic_write
from nextloc_min.data.windows import Windows
from nextloc_min.training.config import Schedule
from nextloc_min.training.dataset import BatchCollator
from nextloc_min.training.devices import broadcast, get_rank, get_world_size
from nextloc_min.training.job import TrainingJob
from nextloc_min.training.networks import Network
from nextloc_min.training.step import TrainStep

logger = logging.getLogger(__name__)

MAX_VALIDATION_WINDOWS = 40_000  # per validation check
# For early stopping, an improvement must exceed both loss margins, or the accuracy margin.
_RELATIVE_LOSS_MARGIN = 0.001
_ABSOLUTE_LOSS_MARGIN = 1e-4
_ACCURACY_MARGIN = 5e-4


def compute_code_digest(package_directory: Path, kernel_path: Path) -> str:
    digest = hashlib.sha256(f"{torch.__version__} {np.__version__}".encode())
    for path in (*sorted(package_directory.rglob("[!.]*.py")), kernel_path):
        digest.update(path.read_bytes())
    return digest.hexdigest()


# Computed at import, because the package can be upgraded while this process runs.
CODE_DIGEST = compute_code_digest(Path(nextloc_min.__file__).parent, Path(_kernel.__file__))


def compute_fingerprint(job: TrainingJob) -> str:
    """Hash everything that can affect the trained weights."""
    data, split = job.data, job.data.split
    options = job.plan.options
    distill = bool(options.minutes) and options.should_distill  # it shortens the time limit
    plan = replace(job.plan, options=replace(options, precision=None, distill=distill))
    environment = job.device.type, get_world_size(), CODE_DIGEST
    metadata = data.locations, split.method, split.train.dataset.rule, data.secret
    digest = hashlib.sha256(repr((plan, environment, metadata)).encode())
    for paths in (split.train, split.valid):
        layout = paths.begin, paths.first_target, paths.end, paths.people
        details = paths.dataset.seconds, paths.dataset.utc_offsets, paths.dataset.fixes
        for array in (paths.dataset.steps, *layout, *details):
            digest.update(b"" if array is None else np.ascontiguousarray(array).data)
    digest.update(job.positions.tobytes() + data.catalog_codes.tobytes())
    return digest.hexdigest()


class Checkpoint:
    def __init__(self, path: Path, fingerprint: str) -> None:
        self.path, self._fingerprint = path, fingerprint
        self._has_warned = False

    def create_stage(self, name: str) -> Checkpoint:
        """Return the checkpoint of a later stage of this run. `delete` deletes it too."""
        return Checkpoint(self.path.with_suffix(f".{name}.checkpoint"), self._fingerprint)

    def delete(self) -> None:
        for path in self.path.parent.glob(f"{glob.escape(self.path.stem)}.*checkpoint"):
            path.unlink()

    def load(self) -> dict[str, Any] | None:
        """Return the saved state, or None if there is no valid state for this fingerprint."""
        if not self.path.exists():
            return None
        try:
            state: dict[str, Any] = torch.load(self.path, map_location="cpu", weights_only=True)
            if state["fingerprint"] == self._fingerprint:
                return state
        except Exception:  # torch.load has no dedicated exception type
            pass
        logger.warning("%s is not a checkpoint of this run; training from scratch", self.path)
        return None

    def save(self, **state: Any) -> None:
        """A write error logs a warning and leaves the previous checkpoint intact."""
        try:
            with atomic_write(self.path) as file:
                try:
                    torch.save({"fingerprint": self._fingerprint, **state}, file)
                except RuntimeError as error:  # wraps an OSError or KeyboardInterrupt in a write
                    raise error.__context__ or error from None
        except OSError as error:
            if not self._has_warned:
                logger.warning("%s. Training continues without this checkpoint.", error)
            self._has_warned = True


class Metrics(NamedTuple):
    loss: float  # the mean over the targets that have a defined log loss
    accuracy: float  # top-1; a rejected window counts as incorrect


def evaluate_network(
    network: Network,
    collator: BatchCollator,
    windows: Windows,
    max_windows: int | None = None,
    masked: bool = False,
) -> Metrics:
    """Evaluate in PyTorch, which also works for a network that the kernel cannot run."""
    network.eval()
    totals, window_count = torch.zeros(3, dtype=torch.float64, device=collator.device), 0
    for inputs, rejected_count in collator.iter_evaluation_batches(windows, max_windows, masked):
        window_count += len(inputs.targets) + rejected_count
        if len(inputs.targets):
            top_codes, losses = network.predict(inputs)
            has_loss = network.get_loss_mask(inputs.targets)
            is_correct = top_codes == inputs.targets
            totals += torch.stack([losses.sum(), has_loss.sum(), is_correct.sum()])
    loss_sum, loss_count, correct_count = totals.tolist()
    return Metrics(loss_sum / max(loss_count, 1), correct_count / window_count)


@dataclass
class TrainingProgress:
    iteration: int = 0
    elapsed_seconds: float = 0.0
    best_iteration: int = 0
    best_loss: float = math.inf  # the best loss and accuracy can be of different iterations
    best_accuracy: float = -1.0
    reference_loss: float = math.inf  # at the last improvement that exceeded the margin
    reference_accuracy: float = -1.0
    checks_without_improvement: int = 0
    early_stop_reason: str = ""

    def exceeds_time_limit(self, max_minutes: float | None) -> bool:
        return self.elapsed_seconds > 60 * (max_minutes or math.inf)

    def record_validation(self, metrics: Metrics, schedule: Schedule) -> None:
        loss, accuracy = metrics
        self.checks_without_improvement += 1
        if loss < (1 - _RELATIVE_LOSS_MARGIN) * self.reference_loss - _ABSOLUTE_LOSS_MARGIN:
            self.reference_loss, self.checks_without_improvement = loss, 0
        if accuracy > self.reference_accuracy + _ACCURACY_MARGIN and not schedule.select_by_loss:
            self.reference_accuracy, self.checks_without_improvement = accuracy, 0
        if schedule.select_by_loss or accuracy == self.best_accuracy:
            is_best = loss < self.best_loss
        else:
            is_best = accuracy > self.best_accuracy
        self.best_loss = min(loss, self.best_loss)
        self.best_accuracy = max(accuracy, self.best_accuracy)
        if is_best:
            self.best_iteration = self.iteration


def _validate_network(
    network: Network, job: TrainingJob, progress: TrainingProgress, max_minutes: float | None
) -> Metrics:
    """Record the result in `progress`, and decide whether to stop early."""
    schedule, options = job.plan.schedule, job.plan.options
    metrics = evaluate_network(
        network, job.collator, job.valid_windows, MAX_VALIDATION_WINDOWS, masked=True
    )
    metrics, is_timed_out = broadcast((metrics, progress.exceeds_time_limit(max_minutes)))
    if not math.isfinite(metrics.loss):
        raise ValueError(
            f"training diverged: the validation loss is {metrics.loss}; "
            f"reduce --learning-rate from {schedule.learning_rate:g}"
        )
    progress.record_validation(metrics, schedule)
    if progress.iteration < schedule.iterations:
        max_checks = schedule.max_checks_without_improvement
        if progress.checks_without_improvement >= max_checks and not options.full_schedule:
            progress.early_stop_reason = "validation plateau"
        elif is_timed_out:
            progress.early_stop_reason = "time limit"
    return metrics


def fit_network(
    job: TrainingJob,
    checkpoint: Checkpoint | None = None,
    show_progress: bool = False,
    label: str = "training",
    max_minutes: float | None = None,
) -> tuple[Network, TrainingProgress]:
    """Train a network, and return it with the weights that had the best validation result.

    `max_minutes` overrides the option `minutes`.
    """
    schedule, options = job.plan.schedule, job.plan.options
    max_minutes = max_minutes or options.minutes
    rank, world_size = get_rank(), get_world_size()
    if rank > 0:
        checkpoint, show_progress = None, False
    torch.manual_seed(options.seed)
    network = job.create_network()
    step, progress, best_weights = TrainStep(network, job, rank, world_size), TrainingProgress(), {}
    if state := broadcast(checkpoint.load() if checkpoint else None):
        network.load_state_dict(state["network"])
        step.load_state_dict(state["step"])
        torch.set_rng_state(state["rng"])
        progress, best_weights = TrainingProgress(**state["progress"]), state["best_weights"]
        if rank == 0:
            logger.warning("resuming from iteration %d", progress.iteration)
    del state  # frees the loaded tensors

    def is_finished() -> bool:
        return progress.iteration >= schedule.iterations or bool(progress.early_stop_reason)

    start_time, next_save_time = time.monotonic() - progress.elapsed_seconds, 0.0
    with tqdm(
        total=schedule.iterations,
        initial=progress.iteration,
        desc=label,
        disable=not show_progress,
        mininterval=0.2 if sys.stderr.isatty() else 10,
        maxinterval=30,
    ) as progress_bar:
        while not is_finished():
            network.train()
            loss = step(progress.iteration)
            progress.iteration += 1
            progress.elapsed_seconds = time.monotonic() - start_time
            # Clocks differ between processes, so a group checks the time only when it validates.
            is_timed_out = world_size == 1 and progress.exceeds_time_limit(max_minutes)
            is_scheduled = progress.iteration % schedule.validation_interval == 0
            if is_timed_out or is_scheduled or is_finished():
                accuracy = _validate_network(network, job, progress, max_minutes).accuracy
                if progress.best_iteration == progress.iteration:
                    weights = network.state_dict()
                    best_weights = {name: weights[name].to("cpu", copy=True) for name in weights}
                status = f"loss {loss:.3f}, validation accuracy {accuracy:.2%}"
                progress_bar.set_postfix_str(status, refresh=False)
            progress_bar.update()
            # Save the final state too, so that a failed model write does not repeat training.
            now = time.monotonic()
            if checkpoint and (now >= next_save_time or is_finished()):
                checkpoint.save(
                    network=network.state_dict(),
                    step=step.state_dict(),
                    rng=torch.get_rng_state(),
                    progress=asdict(progress),
                    best_weights=best_weights,
                )
                next_save_time = now + max(1, 100 * (time.monotonic() - now))  # 1% overhead
    network.load_state_dict(broadcast(best_weights))
    return network.eval(), progress
