"""The timing code for both our kernel and the peer workers. It imports numpy only."""

import subprocess
import time
from pathlib import Path

import numpy as np

# Runs in a new process, and prints the time and peak memory of argv[1] after `import numpy`.
STARTUP_SCRIPT = """
import sys, time, numpy
def get_peak_bytes():
    try:  # on Linux, ru_maxrss is inherited from the parent process
        return int([x for x in open("/proc/self/status") if "VmHWM" in x][0].split()[1]) * 1024
    except OSError:
        import resource
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
baseline_bytes, start_time = get_peak_bytes(), time.perf_counter()
exec(sys.argv[1])
print(1000 * (time.perf_counter() - start_time), (get_peak_bytes() - baseline_bytes) / 1e6)
"""


class Runner:
    """Times `predict_one` and `predict_batch` on consecutive slices of the array `inputs`."""

    def __init__(self, predict_one, predict_batch, inputs):
        self.predict_one, self.predict_batch, self.inputs = predict_one, predict_batch, inputs
        self.input_offset = 0

    def time_round(self, batch_size, seconds):
        """Return {strategy: microseconds per window of each call}, for at least one call."""
        predict = self.predict_one if batch_size == 1 else self.predict_batch
        deadline, samples = time.perf_counter() + seconds, []
        while len(samples) < 2 or time.perf_counter() < deadline:
            index = self.input_offset % (len(self.inputs) - batch_size + 1)
            self.input_offset += batch_size
            batch = self.inputs[index : index + batch_size]
            argument = batch.tolist()[0] if batch_size == 1 else batch
            start_time = time.perf_counter()
            predict(argument)
            samples.append(1e6 * (time.perf_counter() - start_time) / batch_size)
        return {"direct": samples[1:]}  # the first call reloads the weights into the CPU cache


def measure_latency(runners, batch_sizes, seconds, round_count):
    """Return {runner name: {metric: microseconds per window}}.

    Runners alternate in short rounds, so that load drift affects all of them equally. A runner
    with several strategies scores its lowest median. One that returns no samples has no metric.
    """
    results = {name: {} for name in runners}
    for batch_size in batch_sizes:
        samples = {name: {} for name in runners}
        # One large batch takes longer than a round, so large batches get fewer rounds.
        size_round_count = min(round_count, max(round_count * 1024 // batch_size, 5))
        for _ in range(size_round_count):
            for name, runner in runners.items():
                round_samples = runner.time_round(batch_size, seconds / size_round_count)
                for strategy, values in round_samples.items():
                    samples[name].setdefault(strategy, []).extend(values)
        for name in filter(samples.get, runners):
            fastest = min(samples[name].values(), key=np.median)
            if batch_size == 1:
                results[name]["median_us"] = np.median(fastest)
                results[name]["p99_us"] = np.percentile(fastest, 99)
            else:
                results[name][f"batch_{batch_size}_us"] = np.median(fastest)
    return results


def measure_startup(python, code, model_path, run_count, environment=None):
    """Return the median time and peak memory of `code` in a new process, and the model's size."""
    command = [python, "-c", STARTUP_SCRIPT, code]
    options = {"cwd": Path(__file__).parent, "env": environment, "stderr": subprocess.PIPE}
    outputs = [subprocess.check_output(command, timeout=60, **options) for _ in range(run_count)]
    milliseconds, megabytes = np.median([list(map(float, x.split())) for x in outputs], axis=0)
    return {
        "first_prediction_ms": milliseconds,
        "peak_memory_mb": megabytes,
        "file_mb": Path(model_path).stat().st_size / 1e6,
    }
