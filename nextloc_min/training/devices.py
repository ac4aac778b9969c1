"""Device selection, memory checks, and the process group of a torchrun launch."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import distributed

from nextloc_min import _memory
from nextloc_min.errors import DataError
from nextloc_min.training.config import TrainingPlan
from nextloc_min.training.networks import count_parameters

logger = logging.getLogger(__name__)

REDUCE_SIZE_HINT = (
    "use --preset compact, or reduce --hidden, --batch-size, --window or --max-locations"
)

# Only PyTorch's GPU allocator raises OutOfMemoryError. The driver, cuBLAS, cuDNN and the CPU
# allocator raise a RuntimeError that only its message identifies.
_GPU_OOM_PATTERN = re.compile("out of memory|ALLOC(ATION)?_FAILED")
_CPU_OOM_PATTERN = re.compile("DefaultCPUAllocator")


def select_device(name: str | None) -> torch.device:
    if not name:
        return _select_default_device()
    if name == "cpu":
        return torch.device("cpu")
    device_type, _, index = name.partition(":")
    index = index or os.environ.get("LOCAL_RANK", "0")
    if device_type != "cuda" or not index.isdigit() or int(index) >= torch.cuda.device_count():
        raise ValueError(
            f"--device is {name!r}; expected cpu, cuda or cuda:N, "
            f"and PyTorch detects {torch.cuda.device_count()} GPUs"
        )
    device = torch.device("cuda", int(index))
    try:
        # Launch a kernel instead of checking the architecture list: a driver can compile for a
        # GPU that is not on the list.
        with translate_oom_errors():
            torch.cuda.set_device(device)
            torch.ones(1, device=device).item()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"PyTorch {torch.__version__} cannot run on {device} ({cause}); "
            "install a PyTorch build for this GPU, or use --device cpu"
        ) from error
    return device


@cache  # so that a study with many runs warns only once
def _select_default_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    try:
        return select_device("cuda")
    except ValueError as error:
        if _get_launched_process_count() > 1:
            raise  # processes with a working GPU would block forever on one that fell back
        logger.warning("training on the CPU: %s", error)
        return torch.device("cpu")


def _get_free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return _memory.get_available_bytes() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    # The driver reports PyTorch's cached blocks as used, but this process can reuse them.
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes


def check_memory(plan: TrainingPlan, device: torch.device) -> None:
    """Raise DataError if the estimated training memory exceeds the free memory of `device`."""
    config = plan.config
    parameter_count = count_parameters(config)
    gate_count = 4 if config.cell == "lstm" else 1
    # The factor 3 estimates the gradients and temporaries of each activation.
    rnn_floats = 3 * gate_count * config.layer_count * config.rnn_step_count * config.hidden_size
    shard_size = plan.schedule.batch_size // get_world_size()
    # Five float32 copies: weights, gradients, Adam's two moments and the best weights.
    float_count = 5 * parameter_count + shard_size * (rnn_floats + config.head_activation_count)
    required_bytes, free_bytes = 4 * float_count, _get_free_bytes(device)
    if required_bytes > free_bytes:
        raise DataError(
            f"training {parameter_count:,} parameters for {config.location_count:,} locations "
            f"needs about {required_bytes / 1e9:,.1f} GB, and {device} has "
            f"{free_bytes / 1e9:.1f} GB free; {REDUCE_SIZE_HINT}"
        )


@contextmanager
def translate_oom_errors() -> Iterator[None]:
    """Convert PyTorch's out-of-memory errors to a MemoryError that states the remedy."""
    try:
        yield
    except RuntimeError as error:
        # Ending a CUDA graph capture can raise a second error that hides the first.
        for cause in (error, error.__context__):
            if isinstance(cause, torch.OutOfMemoryError) or _GPU_OOM_PATTERN.search(str(cause)):
                raise MemoryError(
                    "the GPU ran out of memory; stop other GPU processes, use --device cpu, "
                    f"{REDUCE_SIZE_HINT}"
                ) from error
            if _CPU_OOM_PATTERN.search(str(cause)):
                raise MemoryError(f"the host ran out of memory; {REDUCE_SIZE_HINT}") from error
        raise


def _get_launched_process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


@contextmanager
def init_process_group(device: torch.device) -> Iterator[None]:
    """Join the process group that torchrun describes in the environment, if there is one."""
    owns_group = _get_launched_process_count() > 1 and not distributed.is_initialized()
    if owns_group:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        if owns_group:
            distributed.destroy_process_group()


def require_single_process(command: str) -> None:
    process_count = max(_get_launched_process_count(), get_world_size())
    if process_count > 1:
        raise ValueError(
            f"{command} was launched in {process_count} processes, which would write the same "
            "files; run it without torchrun, which only train supports"
        )


def get_rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def get_world_size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def broadcast[T](value: T) -> T:
    """Return rank 0's `value` in every process."""
    buffer = [value]
    if get_world_size() > 1:
        distributed.broadcast_object_list(buffer)
    return buffer[0]
