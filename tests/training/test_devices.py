"""Device selection with mock GPUs, memory errors, and distributed training."""

import os
import socket

import pytest
import torch
from helpers.training_runs import FAST_OPTIONS, create_cpu_job, generate_ring_walks
from torch import distributed

from nextloc_min import DataError, _memory
from nextloc_min.cli import main
from nextloc_min.training import devices, step, train

COMMANDS = [["train"], ["tune"], ["sweep", "--window=1,2"], ["reproduce"]]
NO_KERNEL_ERROR = torch.AcceleratorError(
    "CUDA error: no kernel image is available for execution on the device\nand more lines"
)


def get_accelerator(check_available=False):
    return torch.device("cuda")


def fail_initialization(*_):
    pytest.fail("a CUDA context was created")


@pytest.fixture
def install_gpu(monkeypatch):
    """Return a function that installs one mock GPU, whose kernels raise `error` if it is given."""

    def install(error=None):
        ones = torch.ones

        def launch_kernel(*size, device=None, **options):
            if str(device).startswith("cuda") and error:
                raise error
            return ones(*size, **options)

        monkeypatch.setattr(torch, "ones", launch_kernel)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", get_accelerator)
        monkeypatch.setattr(torch.accelerator, "current_stream", fail_initialization)
        monkeypatch.setattr(torch.cuda, "_lazy_init", fail_initialization)
        devices._select_default_device.cache_clear()

    yield install
    devices._select_default_device.cache_clear()


def test_unsupported_gpu_falls_back_to_cpu_unless_requested(
    install_gpu, tmp_path, caplog, monkeypatch
):
    install_gpu(NO_KERNEL_ERROR)
    with pytest.raises(ValueError, match=r"cannot run on cuda:0 \(.*no kernel image.*--device cpu"):
        train(generate_ring_walks(), tmp_path / "m.npz", **FAST_OPTIONS | {"device": "cuda"})
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="cannot run on"):
        patch.setenv("WORLD_SIZE", "2")
        devices.select_device(None)
    train(generate_ring_walks(), tmp_path / "m.npz", **FAST_OPTIONS | {"device": None})
    assert caplog.text.count("training on the CPU") == 1 and "more lines" not in caplog.text


@pytest.mark.parametrize(
    "options", [{}, {"optimizer": "sgd"}, {"preset": "paper", "precision": "int4"}]
)
def test_cpu_training_does_not_initialize_cuda(install_gpu, tmp_path, options):
    install_gpu()
    train(generate_ring_walks(), tmp_path / "m.npz", **FAST_OPTIONS | options | {"device": "cpu"})
    assert (tmp_path / "m.npz").exists()


def test_working_gpu_is_selected_and_full_gpu_raises_memory_error(install_gpu):
    install_gpu()
    assert devices.select_device(None) == torch.device("cuda:0")
    install_gpu(torch.AcceleratorError("CUDA error: out of memory"))
    with pytest.raises(MemoryError, match="--device cpu"):
        devices.select_device(None)


@pytest.mark.parametrize("command", COMMANDS)
def test_gpu_oom_error_states_the_remedy(city, tmp_path, monkeypatch, capsys, command):
    def raise_oom(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr(step.TrainStep, "__call__", raise_oom)
    assert main([*command, str(city), "--device=cpu", f"-o{tmp_path / 'out'}"]) == 1
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert last_line.startswith("nextloc-min: the GPU ran out of memory")
    assert "--batch-size" in last_line


def test_only_oom_errors_are_translated():
    capture_error = RuntimeError("operation failed due to a previous error during capture")
    capture_error.__context__ = torch.OutOfMemoryError()
    for error in (
        capture_error,
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling"),
    ):
        with pytest.raises(MemoryError, match="the GPU"), devices.translate_oom_errors():
            raise error
    with pytest.raises(MemoryError, match="the host"), devices.translate_oom_errors():
        torch.empty(2**60)
    with pytest.raises(RuntimeError, match="size"), devices.translate_oom_errors():
        torch.ones(2) + torch.ones(3)


def test_memory_check_uses_free_memory(install_gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(_memory, "get_available_bytes", lambda: 1000)
    with pytest.raises(DataError, match=r"cpu has 0\.0 GB free"):
        train(generate_ring_walks(), tmp_path / "m.npz", **FAST_OPTIONS)
    install_gpu()
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10**8, 80 * 10**9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 3 * 10**8)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 10**8)
    with pytest.raises(DataError, match=r"cuda:0 has 0\.3 GB free"):
        train(generate_ring_walks(), tmp_path / "m.npz", hidden=8000, device="cuda")


def test_bfloat16_is_disabled_without_an_embedding(monkeypatch):
    monkeypatch.setattr(step, "supports_bfloat16", lambda _: True)
    for embedding_size, expected in ((0, False), (1, True)):
        job = create_cpu_job(
            generate_ring_walks(), preset="paper", hidden=128, embedding=embedding_size
        )
        assert step.TrainStep(job.create_network(), job).uses_bfloat16 == expected


@pytest.mark.parametrize("preset", ["compact", "paper"])
def test_distributed_training_supports_a_window_of_one(monkeypatch, preset):
    """A one-process group suffices for PyTorch to detect parameters without gradients."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        job = create_cpu_job(generate_ring_walks(), preset=preset, window=1)
        train_step = step.TrainStep(job.create_network(), job, world_size=2)
        assert all(train_step(iteration).isfinite() for iteration in range(3))
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize("command", COMMANDS[1:])
def test_studies_are_rejected_under_torchrun(city, tmp_path, monkeypatch, capsys, command):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert main([*command, str(city), "--iterations=2", f"-o{tmp_path / 'out'}"]) == 1
    assert "without torchrun" in capsys.readouterr().err and not os.listdir(tmp_path)
