"""Time to equal validation loss, against a plain PyTorch loop. Paper preset, simulated city.

python bench/training.py [--iterations 300] [--device cuda] [--full]

The plain loop runs for --iterations; nextloc-min then runs until its loss is as low. Both are
warmed up first, and neither time includes validation. --full also times all 200,000 iterations,
and evaluates the exported model with the kernel.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

from nextloc_min.data.simulated_city import simulate_city
from nextloc_min.training import train
from nextloc_min.training.job import create_job
from nextloc_min.training.pipeline import parse_options, read_split
from nextloc_min.training.step import TrainStep, should_use_bfloat16
from nextloc_min.training.trainer import evaluate_network

VALIDATION_WINDOWS = 20_000
WARMUP_ITERATIONS = 10  # untimed, because they load kernels and fill caches


def get_synchronized_time(device):
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def compute_validation_loss(network, job):
    return evaluate_network(network, job.collator, job.valid_windows, VALIDATION_WINDOWS).loss


def time_plain_loop(job, iterations):
    """Train the same layers as the paper describes, with every window on the device."""
    torch.manual_seed(0)
    network, schedule, device = job.create_network(), job.plan.schedule, job.device
    encoder, data = network.encoder, job.train_windows.take(np.arange(len(job.train_windows)))
    windows = torch.tensor(data.windows, device=device).long()
    targets = torch.tensor(data.targets, device=device).long()
    optimizer = torch.optim.Adam(network.parameters(), schedule.learning_rate)
    batches, start_time = [], get_synchronized_time(device)
    for _ in range(iterations):
        if not batches:
            batches = [*torch.randperm(len(windows), device=device).split(schedule.batch_size)[:-1]]
        rows = batches.pop()
        state = encoder.rnn(encoder.embedding(windows[rows].T))[0][-1]
        loss = nn.functional.cross_entropy(network.head(encoder.norm(state)), targets[rows])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
    return get_synchronized_time(device) - start_time, compute_validation_loss(network, job)


def time_train_step(job, plain_iterations, target_loss):
    """Return the seconds, the loss and the iterations at which TrainStep reaches `target_loss`."""
    torch.manual_seed(0)
    network, seconds, interval = job.create_network(), 0, max(plain_iterations // 50, 1)
    step = TrainStep(network, job)
    for first_iteration in range(0, 3 * plain_iterations, interval):
        network.train()
        start_time, iteration_count = get_synchronized_time(job.device), first_iteration + interval
        for iteration in range(first_iteration, iteration_count):
            step(iteration)
        seconds += get_synchronized_time(job.device) - start_time
        if iteration_count >= 0.9 * plain_iterations:
            loss = compute_validation_loss(network, job)
            if loss <= target_loss:
                return seconds, loss, iteration_count
    raise SystemExit(f"nextloc-min did not reach a loss of {target_loss:.3f}")


def compare_loops(job, iterations):
    time_plain_loop(job, WARMUP_ITERATIONS)
    time_train_step(job, WARMUP_ITERATIONS, float("inf"))
    plain_seconds, loss = time_plain_loop(job, iterations)
    print(f"plain loop:  loss {loss:.3f} after {iterations} iterations, {plain_seconds:.1f} s")
    if job.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    seconds, loss, iterations = time_train_step(job, iterations, loss)
    print(f"nextloc-min: loss {loss:.3f} after {iterations} iterations, {seconds:.1f} s")
    precision = "bf16" if should_use_bfloat16(job) else "float32"
    print(f"{plain_seconds / seconds:.2f}x on {job.device}, in {precision}")
    if job.device.type == "cuda":
        print(f"peak tensor memory: {torch.cuda.max_memory_allocated() / 1e6:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--iterations", type=int, default=300)
    parser.add_argument("--device")
    parser.add_argument("--full", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as city:
        simulate_city(city)
        keywords = {"preset": "paper", "device": args.device, "distill": False}
        options, read_options = parse_options(keywords)
        job = create_job(read_split(city, None, options, read_options), options)
        compare_loops(job, args.iterations)
        if args.full:
            start_time = time.perf_counter()
            result = train(city, Path(city, "model.npz"), full_schedule=True, **keywords)
            print(f"{result.report}\nfull schedule: {time.perf_counter() - start_time:.0f} s")


if __name__ == "__main__":
    main()
