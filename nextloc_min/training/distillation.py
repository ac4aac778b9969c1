"""Trains narrower paper networks on a trained one's probabilities, and finds the narrowest."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import override

import torch
from torch import Tensor
from torch.nn import functional

from nextloc_min.training.config import NetworkConfig, Schedule, TrainingPlan
from nextloc_min.training.dataset import Inputs
from nextloc_min.training.devices import broadcast
from nextloc_min.training.job import TrainingJob
from nextloc_min.training.networks import Network, PaperNetwork
from nextloc_min.training.trainer import Checkpoint, TrainingProgress, fit_network

_TRAINING_TIME_FRACTION = 2 / 3  # of --minutes; the search has the rest
_WIDTHS = (16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048)
_MAX_WIDTH_FRACTION = 0.75  # of the teacher's
_BATCH_SIZE, _LEARNING_RATE, _WARMUP_ITERATIONS = 512, 0.004, 10
_MAX_EPOCHS = 12  # unless that is under _PREFERRED_ITERATIONS
_MIN_ITERATIONS, _PREFERRED_ITERATIONS = 100, 1000
_MAX_CACHED_FLOATS = 2**26

# The search is planned in multiply-adds instead of seconds, so that it is reproducible. These
# overestimate the other work of a student's iteration on a CPU.
_COST_PER_LOGIT = 400
_COST_PER_ITERATION = 3e8


class Teacher:
    """Caches its final states on the training windows, if they fit in _MAX_CACHED_FLOATS."""

    def __init__(self, network: Network, job: TrainingJob) -> None:
        self.network, self._job = network, job
        self.is_cached = len(job.train_windows) * network.config.hidden_size <= _MAX_CACHED_FLOATS

    @cached_property
    def _states(self) -> Tensor:
        batches = self._job.collator.iter_evaluation_batches(self._job.train_windows, None)
        with torch.autocast(self._job.device.type, enabled=False):  # whichever student is first
            return torch.cat([self.network.encoder(inputs) for inputs, _ in batches])

    def compute_loss(self, student: Network, inputs: Inputs) -> Tensor:
        """Return the student's cross entropy with the teacher's probabilities."""
        with torch.no_grad():
            network, indices = self.network, inputs.window_indices
            states = self._states[indices] if self.is_cached else network.encoder(inputs)
            probabilities = network.head(states).float().softmax(1)
        return functional.cross_entropy(student.compute_outputs(inputs).float(), probabilities)


class _Student(PaperNetwork):
    def __init__(self, config: NetworkConfig, teacher: Teacher) -> None:
        super().__init__(config)
        self._teacher = teacher
        self.encoder.embedding.load_state_dict(teacher.network.encoder.embedding.state_dict())

    @override
    def forward(self, inputs: Inputs) -> Tensor:
        return self._teacher.compute_loss(self, inputs)


@dataclass(frozen=True)
class _StudentJob(TrainingJob):
    teacher: Teacher

    @override
    def create_network(self) -> Network:
        return _Student(self.plan.config, self.teacher).to(self.device)


def _list_student_widths(plan: TrainingPlan) -> list[int]:
    """Return no width unless the options ask for distillation."""
    max_width = _MAX_WIDTH_FRACTION * plan.config.hidden_size * plan.options.should_distill
    return [width for width in _WIDTHS if width <= max_width]


def compute_training_minutes(plan: TrainingPlan) -> float | None:
    minutes = plan.options.minutes
    return _TRAINING_TIME_FRACTION * minutes if minutes and _list_student_widths(plan) else minutes


def _count_multiply_adds(config: NetworkConfig) -> int:
    """Of one window's forward pass."""
    hidden_products = config.layer_count * (2 * config.window - 1) - config.window
    input_size = config.window * config.embedding_width + config.location_count
    return config.hidden_size * (hidden_products * config.hidden_size + input_size)


def _plan_student(teacher: Teacher, job: TrainingJob, width: int, budget: float) -> _StudentJob:
    """`budget` is in multiply-adds. An explicit --distill exceeds it if it is small."""
    full_config, window_count = job.plan.config, len(job.train_windows)
    layer_count = min(full_config.layer_count, 2)
    config = replace(full_config, hidden_size=width, layer_count=layer_count, dropout=0.0)
    batch_size = max(min(_BATCH_SIZE, window_count), 2)
    head_cost = full_config.hidden_size * config.location_count
    window_cost = 3 * _count_multiply_adds(config) + _COST_PER_LOGIT * config.location_count
    window_cost += head_cost if teacher.is_cached else _count_multiply_adds(full_config)
    iterations = int(budget / (batch_size * window_cost + _COST_PER_ITERATION))
    max_iterations = max(_MAX_EPOCHS * window_count // batch_size, _PREFERRED_ITERATIONS)
    is_extended = job.plan.options.distill and not job.plan.options.minutes
    iterations = min(max(iterations, _PREFERRED_ITERATIONS if is_extended else 0), max_iterations)
    schedule = Schedule(
        iterations=iterations,
        batch_size=batch_size,
        learning_rate=_LEARNING_RATE,
        # A process group checks the time only when it validates.
        validation_interval=iterations // 4 if job.plan.options.minutes else iterations,
        warmup_iterations=_WARMUP_ITERATIONS,
    )
    options = replace(job.plan.options, optimizer="adam", minutes=None)
    plan = replace(job.plan, options=options, config=config, schedule=schedule)
    return _StudentJob(job.data, plan, job.device, job.min_evaluation_history, teacher)


def find_narrowest_student[T](
    network: Network,
    job: TrainingJob,
    progress: TrainingProgress,
    export_student: Callable[[Network, int], T | None],
    checkpoint: Checkpoint | None = None,
    show_progress: bool = False,
) -> tuple[T | None, list[int]]:
    """Bisect the widths. Return the export of the narrowest accepted student, and the widths tried.

    `export_student` gets a student and its iteration count, and returns None to reject it.
    """
    config, minutes = job.plan.config, job.plan.options.minutes
    widths = _list_student_widths(job.plan)
    budget = 3.0 * _count_multiply_adds(config) * job.plan.schedule.batch_size * progress.iteration
    elapsed_seconds = broadcast(progress.elapsed_seconds)
    remaining_seconds = 60 * minutes - elapsed_seconds if minutes else math.inf
    # One more share is for the exports and their fine-tuning.
    budget *= min(remaining_seconds / elapsed_seconds, 1) / (len(widths).bit_length() + 1)
    teacher, selected, tried_widths = Teacher(network, job), None, []
    while widths and remaining_seconds > 0:
        index = (len(widths) - 1) // 2
        student_job = _plan_student(teacher, job, width := widths[index], budget)
        if (iterations := student_job.plan.schedule.iterations) < _MIN_ITERATIONS:
            widths = widths[:index]
            continue
        student, student_progress = fit_network(
            student_job,
            checkpoint and checkpoint.create_stage(f"{width}x{iterations}"),
            show_progress,
            f"distilling into {width} units",
            remaining_seconds / 60,
        )
        start_time = time.monotonic()
        export = broadcast(export_student(student, student_progress.iteration))
        trial_seconds = student_progress.elapsed_seconds + time.monotonic() - start_time
        remaining_seconds -= broadcast(trial_seconds)
        tried_widths.append(width)
        widths, selected = (widths[:index], export) if export else (widths[index + 1 :], selected)
    return selected, tried_widths
