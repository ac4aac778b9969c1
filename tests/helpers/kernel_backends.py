"""Two ways to run one instruction set's kernels, with the same interface, for test_kernel.py.

NativeBackend calls the Python extension. EmulatedBackend calls the C library under qemu, through
tests/c/kernel_driver.cpp, which documents the protocol.
"""

import json
import math
import struct
import subprocess

import numpy as np

from helpers.c_build import BUILD_DIRECTORY, build_programs, get_launcher
from nextloc_min import Model, Tracker, _kernel, _modelfile, load
from nextloc_min.model import Predictions


class NativeBackend:
    def __init__(self, isa):
        self.isa = isa

    def list_isas(self):
        return _kernel.get_supported_isas()

    def multiply_integers(self, precision, weights, rows):
        return _kernel.multiply_integers(self.isa, precision == "int4", weights, rows)

    def create_model(self, model_data, threads=1):
        return Model(model_data, threads, self.isa)

    def load_model(self, path):
        return load(path, isa=self.isa)

    def create_tracker(self, model):
        return Tracker(model)

    def read_model_data(self, model):
        return _modelfile.get_model_data(model._file)

    def score_targets(self, model, codes, targets):
        """Returns each target's rank and probability after the window `codes`, and the top code."""
        padded = np.array([-1] * (model.window - len(codes)) + codes, np.int32)
        windows = _kernel.CodedWindows(np.tile(padded, (len(targets), 1)), *[None] * 5)
        return model._runtime.score_targets(windows, targets)[:3]


class DriverProcess:
    """kernel_driver on an emulated CPU. It holds one model at a time."""

    def __init__(self, cpu):
        build_programs()
        command = [*get_launcher(cpu), BUILD_DIRECTORY / "kernel_driver"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.loaded_model = None

    def close(self):
        self.process.communicate(timeout=60)
        assert self.process.returncode == 0

    def send_request(self, *fields):
        """Each field is bytes, an array or a scalar. Returns the response's fields, as bytes."""
        self.process.stdin.write(struct.pack("<I", len(fields)))
        for field in fields:
            if isinstance(field, np.ndarray):
                field = field.tobytes()
            data = field if isinstance(field, bytes) else str(field).encode()
            self.process.stdin.write(struct.pack("<I", len(data)) + data)
        self.process.stdin.flush()
        return [self.process.stdout.read(self._read_size()) for _ in range(self._read_size())]

    def _read_size(self):
        data = self.process.stdout.read(4)
        assert len(data) == 4, f"kernel_driver exited with status {self.process.wait()}"
        return int.from_bytes(data, "little")


def encode_ids(ids):
    return "\t".join(id if isinstance(id, str) else f"#{id}" for id in ids)


def decode_ids(field):
    return [int(id[1:]) if id[0] == "#" else id for id in field.decode().split("\t")[:-1]]


def encode_times(seconds):
    return np.array([] if seconds is None else seconds, "<i8", ndmin=1) * 1000


def decode_ranking(ids, probabilities):
    return list(zip(decode_ids(ids), np.frombuffer(probabilities, "<f4").tolist(), strict=True))


class EmulatedModel:
    """The subset of nextloc_min.Model that test_kernel.py uses."""

    def __init__(self, driver, isa, data, threads=1):
        self._driver, self._load_request = driver, ("load_model", isa, threads, data)
        loaded_isa, header, ids = self._load_file()
        assert loaded_isa.decode() == isa
        self.header, self.locations = json.loads(header), decode_ids(ids)
        self.window, self.precision = self.header["window"], self.header["precision"]

    def _load_file(self):
        self._driver.loaded_model = self
        return self._driver.send_request(*self._load_request)

    def send_request(self, *fields):
        if self._driver.loaded_model is not self:
            self._load_file()
        return self._driver.send_request(*fields)

    def _send_windows(self, command, windows, k=0, times=None, query_times=None):
        fields = []
        for row, window in enumerate(windows):
            fields.append(encode_ids(window))
            fields += [encode_times(t if t is None else t[row]) for t in (times, query_times)]
        return self.send_request(command, k, *fields)

    def predict(self, window, k=5, times=None, at=None):
        return decode_ranking(*self._send_windows("predict_window", [window], k, [times], [at]))

    def predict_batch(self, windows, k=5, times=None, at=None):
        ids, values = self._send_windows("predict_batch", windows, k, times, at)
        return Predictions(
            np.reshape(decode_ids(ids), (-1, k)), np.frombuffer(values, "<f4").reshape(-1, k)
        )

    def predict_proba(self, windows):
        (values,) = self._send_windows("predict_proba", windows)
        return np.frombuffer(values, "<f4").reshape(len(windows), -1)

    def expected_load(self, windows):
        ids, values = self._send_windows("compute_occupancy", windows)
        keys = decode_ids(ids) + [None] * (self.header["preset"] == "compact")
        return dict(zip(keys, np.frombuffer(values, "<f8").tolist(), strict=True))


class EmulatedTracker:
    """The subset of nextloc_min.Tracker that test_kernel.py uses, for one user and text ids."""

    def __init__(self, model):
        self.model = model

    def update(self, user, location, time, position):
        self.model.send_request("update_tracker", location, 1000 * time, *position)

    def predict(self, user, k=5, at=None):
        return decode_ranking(*self.model.send_request("query_tracker", k, encode_times(at)))


class EmulatedBackend:
    def __init__(self, isa, driver):
        self.isa, self._driver = isa, driver

    def list_isas(self):
        return [name.decode() for name in self._driver.send_request("list_isas")]

    def multiply_integers(self, precision, weights, rows):
        (output,) = self._driver.send_request(
            "multiply_integers", self.isa, precision, rows.shape[1], weights, rows
        )
        return np.frombuffer(output, "<f4").reshape(len(rows), -1)

    def create_model(self, model_data, threads=1):
        return EmulatedModel(
            self._driver, self.isa, _modelfile.serialize_model(model_data), threads
        )

    def load_model(self, path):
        """The C library reads only the current format, so an older file is upgraded first."""
        data = path.read_bytes()
        try:
            _modelfile.open_bytes(data)
        except _kernel.OldModel:
            data = _modelfile.migrate_file(path)
        return EmulatedModel(self._driver, self.isa, data)

    def create_tracker(self, model):
        return EmulatedTracker(model)

    def read_model_data(self, model):
        arrays = {}
        for name, (dtype, shape) in _modelfile.get_tensor_specs(model.header).items():
            size = np.dtype(dtype).itemsize * math.prod(shape)
            (data,) = model.send_request("read_tensor", name, size)
            arrays[name] = np.frombuffer(data, dtype).reshape(shape)
        return _modelfile.ModelData(model.header, model.locations, arrays)

    def score_targets(self, model, codes, targets):
        (data,) = model.send_request("score_targets", np.array(codes, "<i4"), targets)
        scores = np.frombuffer(data, "<i4,<f4,<i4,<f4")
        return scores["f0"], scores["f1"], scores["f2"]
