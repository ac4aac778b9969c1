"""The optimizer and its step, with mixed precision and CUDA graphs where they apply."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, override

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from nextloc_min.training.config import PaperConfig, TrainingPlan
from nextloc_min.training.dataset import BatchSampler, Inputs
from nextloc_min.training.job import TrainingJob
from nextloc_min.training.networks import Network

_EAGER_STEPS_BEFORE_CAPTURE = 3  # lets CUDA and the optimizer allocate their buffers


class AdamW(torch.optim.AdamW):
    """PyTorch's AdamW, except that a step on CPU parameters does not initialize CUDA."""

    @override
    def _accelerator_graph_capture_health_check(self) -> None:
        # The base method queries the current CUDA stream whenever a GPU is visible. That creates
        # a CUDA context, which allocates GPU memory and fails on a full or unsupported GPU.
        if not self.param_groups[0]["params"][0].is_cpu:
            super()._accelerator_graph_capture_health_check()


def create_linear_scheduler(
    optimizer: Optimizer, iterations: int, warmup_iterations: int = 1
) -> LambdaLR:
    """Warm the learning rate up linearly, then decay it linearly to 0 at `iterations`."""
    return LambdaLR(
        optimizer, lambda step: min((step + 1) / warmup_iterations, 1 - step / max(iterations, 1))
    )


def supports_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _is_accelerated(plan: TrainingPlan) -> bool:
    config = plan.config
    return isinstance(config, PaperConfig) and config.cell == "rnn" and not plan.options.plain


def should_use_bfloat16(job: TrainingJob) -> bool:
    # On a CPU, the casts cost more than they save for small matrices.
    is_faster = job.device.type == "cuda" or job.plan.config.hidden_size >= 128
    # Without an embedding, the 8-bit significand would merge adjacent location codes.
    is_precise = job.plan.config.embedding_size > 0
    return _is_accelerated(job.plan) and is_faster and is_precise and supports_bfloat16(job.device)


def _create_optimizer(network: Network, plan: TrainingPlan, capturable: bool) -> Optimizer:
    schedule = plan.schedule
    parameters = {name: value for name, value in network.named_parameters() if value.requires_grad}
    if plan.options.optimizer == "sgd":
        return torch.optim.SGD(parameters.values(), schedule.learning_rate, momentum=0.9)
    parameters_by_decay: dict[float, list[Tensor]] = {}
    for name, parameter in parameters.items():
        is_embedding = name == "encoder.embedding.weight"
        decay = schedule.embedding_weight_decay if is_embedding else schedule.weight_decay
        parameters_by_decay.setdefault(decay, []).append(parameter)
    groups = [
        {"params": group, "weight_decay": decay} for decay, group in parameters_by_decay.items()
    ]
    betas = 0.9, schedule.adam_beta2
    # Without weight decay, as in the paper preset, AdamW is Adam.
    return AdamW(groups, schedule.learning_rate, betas, fused=True, capturable=capturable)


class TrainStep:
    """Call it once per iteration, in order."""

    def __init__(
        self, network: Network, job: TrainingJob, rank: int = 0, world_size: int = 1
    ) -> None:
        plan, schedule = job.plan, job.plan.schedule
        self._sampler = BatchSampler(
            job.collator,
            job.train_windows,
            schedule.batch_size,
            plan.options.seed,
            rank,
            world_size,
        )
        self._device, self._max_gradient_norm = job.device, plan.options.clip
        self._parameters = [value for value in network.parameters() if value.requires_grad]
        self._compute_loss: Callable[..., Tensor] = network
        if world_size > 1:
            # With a single RNN step, the recurrent weights receive no gradient.
            self._compute_loss = nn.parallel.DistributedDataParallel(
                network, find_unused_parameters=plan.config.rnn_step_count == 1
            )
        self.uses_bfloat16 = should_use_bfloat16(job)
        # A graph would capture the learning rate, so it must be constant.
        is_static = _is_accelerated(plan) and schedule.warmup_iterations is None
        self._uses_graph = is_static and job.device.type == "cuda" and world_size == 1
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor, Tensor] | None = None
        self._eager_step_count = 0
        if self._uses_graph:  # warm-up and capture share a stream, as cuBLAS allocates per stream
            self._capture_stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self._optimizer = _create_optimizer(network, plan, capturable=self._uses_graph)
        self._scheduler = None
        if schedule.warmup_iterations is not None:
            self._scheduler = create_linear_scheduler(
                self._optimizer, schedule.iterations, schedule.warmup_iterations
            )

    def __call__(self, iteration: int) -> Tensor:
        """Return the loss, without copying it from the device."""
        if self._uses_graph:
            return self._run_graph(self._sampler.sample_indices(iteration))
        loss = self._run_eager(self._sampler.fetch_inputs(iteration))
        if self._scheduler:
            self._scheduler.step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        scheduler_state = self._scheduler.state_dict() if self._scheduler else None
        return {"optimizer": self._optimizer.state_dict(), "scheduler": scheduler_state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state["optimizer"])
        if self._scheduler:
            self._scheduler.load_state_dict(state["scheduler"])

    def _run_eager(self, inputs: Inputs) -> Tensor:
        self._optimizer.zero_grad()
        with torch.autocast(
            self._device.type,
            torch.bfloat16,
            enabled=self.uses_bfloat16,
            cache_enabled=not self._uses_graph,
        ):
            loss = self._compute_loss(inputs)
        torch.autograd.backward(loss)
        if self._max_gradient_norm:
            nn.utils.clip_grad_norm_(self._parameters, self._max_gradient_norm, foreach=True)
        self._optimizer.step()
        return loss.detach()

    def _run_graph(self, indices: Tensor) -> Tensor:
        """Run the whole step as one CUDA graph, whose only input is the window indices."""
        if self._eager_step_count < _EAGER_STEPS_BEFORE_CAPTURE:
            self._eager_step_count += 1
            torch.cuda.synchronize()
            with torch.cuda.stream(self._capture_stream):
                loss = self._run_eager(self._sampler.load_inputs(indices, 0))
            torch.cuda.synchronize()
            return loss
        if self._captured is None:
            graph, static_indices = torch.cuda.CUDAGraph(), indices.clone()
            self._optimizer.zero_grad()
            with torch.cuda.graph(graph, stream=self._capture_stream):
                loss = self._run_eager(self._sampler.load_inputs(static_indices, 0))
            self._captured = graph, static_indices, loss
        graph, static_indices, loss = self._captured
        static_indices.copy_(indices)
        graph.replay()
        return loss
