"""Starts a worker process for each peer, and validates its predictions against ours.

A peer that is absent, crashes, times out or disagrees gets an `error`, and is excluded.
"""

import contextlib
import json
import os
import select
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import models
import numpy as np
import timing

import nextloc_min

BENCH_DIRECTORY = Path(__file__).resolve().parent
DEFAULT_PYTHON = BENCH_DIRECTORY.parent / ".venv-peers/bin/python"
RESPONSE_TIMEOUT_SECONDS = 600
VALIDATION_WINDOW_COUNT = 1024
LIBRARY_NAMES = {
    "onnxruntime": "ONNX Runtime",
    "litert": "LiteRT",
    "openvino": "OpenVINO",
    "torch": "PyTorch",
}
WORKER_ENVIRONMENT = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


class PeerSpec(NamedTuple):
    library: str  # a key of LIBRARY_NAMES
    factory: str  # "module:function", which returns a peer_worker.Backend
    precision: str
    flags: tuple[str, ...] = ()  # keyword arguments of the factory that are set to True

    @property
    def name(self):
        return " ".join([LIBRARY_NAMES[self.library], self.precision, *self.flags])


PEER_SPECS = (
    PeerSpec("onnxruntime", "peer_onnx:create_onnxruntime_backend", "int4"),
    PeerSpec("onnxruntime", "peer_onnx:create_onnxruntime_backend", "int8"),
    PeerSpec("onnxruntime", "peer_onnx:create_onnxruntime_backend", "int8", ("reduce_range",)),
    PeerSpec("onnxruntime", "peer_onnx:create_onnxruntime_backend", "float32"),
    PeerSpec("litert", "peer_litert:create_backend", "int4"),
    PeerSpec("litert", "peer_litert:create_backend", "int4", ("weight_cache",)),
    PeerSpec("litert", "peer_litert:create_backend", "int8"),
    PeerSpec("litert", "peer_litert:create_backend", "int8", ("weight_cache",)),
    PeerSpec("litert", "peer_litert:create_backend", "float32"),
    PeerSpec("openvino", "peer_onnx:create_openvino_backend", "int8"),
    PeerSpec("openvino", "peer_onnx:create_openvino_backend", "bf16"),
    PeerSpec("openvino", "peer_onnx:create_openvino_backend", "float32"),
    PeerSpec("torch", "peer_torch:create_backend", "bf16"),
    PeerSpec("torch", "peer_torch:create_backend", "float32"),
)


class Peer:
    """The client of one peer_worker.py process. Once `error` is set, requests return None."""

    def __init__(self, spec, python, output_directory):
        self.spec, self.python = spec, python
        self.error = self.process = self.properties = self.agreement = None
        self.environment = os.environ | WORKER_ENVIRONMENT
        self.log_path = Path(tempfile.mkdtemp(dir=output_directory), "worker.log")
        try:
            with self.log_path.open("w") as log_file:
                self.process = subprocess.Popen(
                    [python, BENCH_DIRECTORY / "peer_worker.py"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log_file,
                    cwd=self.log_path.parent,
                    env=self.environment,
                    text=True,
                )
        except OSError as error:
            self.error = f"not installed (run scripts/setup-peers): {python}: {error.strerror}"

    def close(self):
        if self.process:
            self.process.kill()
            with contextlib.suppress(BrokenPipeError):
                self.process.stdin.close()
            self.process.stdout.close()
            self.process.wait()

    def exclude_with_error(self, message):
        self.error = message
        self.close()

    def send_request(self, method, **arguments):
        if self.error:
            return None
        with contextlib.suppress(BrokenPipeError):  # detected below, as the end of stdout
            print(json.dumps([method, arguments]), file=self.process.stdin, flush=True)
        if not select.select([self.process.stdout], [], [], RESPONSE_TIMEOUT_SECONDS)[0]:
            self.exclude_with_error(f"timed out after {RESPONSE_TIMEOUT_SECONDS} s in {method}")
            return None
        if (response := self.process.stdout.readline()).endswith("\n"):
            return json.loads(response)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        last_line = self.log_path.read_text(errors="replace").strip().rpartition("\n")[2]
        if last_line.startswith("ModuleNotFoundError"):
            self.exclude_with_error(f"not installed: {last_line.partition(': ')[2]}")
        else:
            status = self.process.returncode
            self.exclude_with_error(f"crashed in {method} with exit status {status}: {last_line}")
        return None

    def validate_predictions(self, expected):
        """Set `agreement`, the fraction of top-1 ids that equal `expected`, or set `error`."""
        predictions = self.send_request("get_predictions", window_count=len(expected.locations))
        if self.error:
            return
        is_exact = self.spec.precision == "float32"
        min_agreement, max_error = (0.995, 1e-4) if is_exact else (0.85, 0.25)
        top_ids, probabilities = zip(*predictions, strict=True)
        self.agreement = (np.array(top_ids) == expected.locations[:, 0]).mean(axis=1).min()
        error = np.abs(np.array(probabilities) - expected.probabilities).max()
        if not (self.agreement >= min_agreement and error <= max_error):  # also rejects NaN
            self.exclude_with_error(
                f"disagrees with the reference: top-1 agreement is {self.agreement:.1%} (minimum "
                f"{min_agreement:.1%}), probability error is {error:.2g} (maximum {max_error})"
            )

    def time_round(self, batch_size, seconds):
        return self.send_request("time_round", batch_size=batch_size, seconds=seconds) or {}

    def measure_startup(self, run_count):
        if self.error or not self.properties["startup_code"]:
            return {}
        code, path = self.properties["startup_code"], self.properties["model_path"]
        try:
            return timing.measure_startup(self.python, code, path, run_count, self.environment)
        except (subprocess.SubprocessError, ValueError) as error:
            self.exclude_with_error(f"failed in measure_startup: {type(error).__name__}")
            return {}


def write_weights(contents, path):
    """Write the arrays of a float32 or int4 model, with one quantized weight per element."""
    arrays = {
        name: models.unpack_weights(contents, name) if array.dtype.kind in "iu" else array
        for name, array in contents.arrays.items()
    }
    np.savez(path, location_ids=np.array(contents.locations), **arrays)


def compile_cpuid_mask(output_directory):
    """Return the path of the compiled cpuid_mask.c, or None if it does not compile here."""
    path = str(output_directory / "cpuid_mask.so")
    command = ["cc", "-O2", "-shared", "-fPIC", "-o", path, BENCH_DIRECTORY / "cpuid_mask.c"]
    try:
        subprocess.run(command, check=True, capture_output=True)
    except OSError, subprocess.CalledProcessError:
        return None
    return path


@contextlib.contextmanager
def start_peers(specs, networks, windows, python=DEFAULT_PYTHON, limit_to_avx2=False):
    """Yield {name: Peer} for `specs`, each either validated or with its `error` set.

    `networks` has the contents of one paper network in one or more precisions. PyTorch runs under
    this interpreter, and the other peers under `python`.
    """
    int4_network = next((x for x in networks if x.header["precision"] == "int4"), networks[0])
    sources = {
        "float32": models.convert_to_float32(networks[0]),
        "int4": models.convert_to_int4(int4_network),
    }
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        np.save(directory / "windows.npy", windows)
        mask_library = compile_cpuid_mask(directory) if limit_to_avx2 else None
        expected, peers = {}, {}
        for source, contents in sources.items():
            write_weights(contents, directory / f"{source}.npz")
            reference = nextloc_min.Model(models.convert_to_float32(contents))
            expected[source] = reference.predict_batch(windows[:VALIDATION_WINDOW_COUNT])
        for spec in specs:
            interpreter = sys.executable if spec.library == "torch" else os.path.abspath(python)
            peer = peers[spec.name] = Peer(spec, interpreter, directory)
            stack.callback(peer.close)
            source = "int4" if spec.precision == "int4" else "float32"
            peer.properties = peer.send_request(
                "load_peer",
                factory=spec.factory,
                options={"precision": spec.precision} | dict.fromkeys(spec.flags, True),
                weights_path=str(directory / f"{source}.npz"),
                windows_path=str(directory / "windows.npy"),
                mask_library=mask_library,
            )
            peer.validate_predictions(expected[source])
        yield peers
