"""Runs and times one peer, in an interpreter that need not have nextloc_min. peers.py starts it.

Each line of stdin is a JSON request [method, arguments], answered by a JSON line on stdout. An
exception ends the process, and the last line of stderr is reported as the reason.

A peer has the interface of our calls: raw location ids in, the top 5 ids and probabilities out.
Each conversion is one numpy lookup, the cheapest that a user could write.
"""

import ctypes
import json
import os
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import timing

TOP_K = 5
CHUNK_SIZE = 128  # windows per call when a batch is split; 64 and 256 are equally fast
CHUNK_ALIGNMENT = 8  # limits the number of static shapes to compile
MAX_DIRECT_BATCH_SIZE = 1024  # larger batches are faster in chunks, which fit in the CPU cache


class Backend(NamedTuple):
    """The result of a peer's factory(arrays, step_count, output_directory, **options)."""

    run: Callable  # location indices (batch_size, step_count) -> top indices, top probabilities
    version: str
    startup_code: str | None = None  # loads model_path and predicts once
    model_path: str | None = None


def count_layers(arrays):
    return sum(name.endswith("recurrent.weight") for name in arrays)


def create_index_lookup(location_ids):
    """Return a function that maps an array of location ids to their indices."""
    if location_ids.dtype.kind == "i" and location_ids.min() >= 0 and location_ids.max() < 1 << 24:
        index_table = np.zeros(location_ids.max() + 1, np.int64)
        index_table[location_ids] = np.arange(len(location_ids))
        return index_table.__getitem__
    index_by_id = {location_id: index for index, location_id in enumerate(location_ids.tolist())}
    return np.vectorize(index_by_id.get, [np.int64])


class Worker:
    def load_peer(self, factory, options, weights_path, windows_path, mask_library):
        """Build the peer from `factory`, a "module:function" name, and return its properties."""
        # The runtimes detect CPU features at import, so the mask must precede it.
        is_masked = bool(mask_library) and ctypes.CDLL(mask_library).limit_cpuid_to_avx2() == 0
        arrays, self.windows = dict(np.load(weights_path)), np.load(windows_path)
        self.location_ids = arrays.pop("location_ids")
        self.get_indices = create_index_lookup(self.location_ids)
        step_count = self.windows.shape[1]
        self.hash_multipliers = np.random.default_rng(0).integers(2**63, size=step_count)
        backend = pkgutil.resolve_name(factory)(arrays, step_count, Path.cwd(), **options)
        self.run = backend.run
        for chunk_size in range(CHUNK_ALIGNMENT, CHUNK_SIZE + 1, CHUNK_ALIGNMENT):
            self.run(np.zeros((chunk_size, step_count), np.int64))  # compile before any timing
        self.runners = {
            "direct": timing.Runner(self.predict_one, self.predict_batch, self.windows),
            "deduplicated": timing.Runner(None, self.predict_deduplicated, self.windows),
        }
        return backend._asdict() | {"run": None, "is_masked": is_masked}

    def predict_one(self, window):
        location_ids, probabilities = self.predict_batch(np.array([window]))
        return list(zip(location_ids[0].tolist(), probabilities[0].tolist(), strict=True))

    def predict_batch(self, windows):
        top_indices, probabilities = self.run(self.get_indices(windows))
        return self.location_ids[top_indices], probabilities

    def predict_deduplicated(self, windows):
        """Run each distinct window once, in chunks of CHUNK_SIZE."""
        indices = self.get_indices(windows)
        hashes = indices @ self.hash_multipliers  # 64 bits, so collisions are negligible
        _, rows, inverse = np.unique(hashes, return_index=True, return_inverse=True)
        distinct = indices[np.resize(rows, len(rows) + -len(rows) % CHUNK_ALIGNMENT)]
        chunks = [
            [output.copy() for output in self.run(distinct[start : start + CHUNK_SIZE])]
            for start in range(0, len(distinct), CHUNK_SIZE)
        ]
        top_indices, probabilities = map(np.concatenate, zip(*chunks, strict=True))
        return self.location_ids[top_indices][inverse], probabilities[inverse]

    def get_predictions(self, window_count):
        """Return (top-1 ids, top probabilities) of the first windows, for each timed function."""
        windows = self.windows[:window_count]
        rows = [self.predict_one(window) for window in windows.tolist()]
        predictions = [([row[0][0] for row in rows], [[p for _, p in row] for row in rows])]
        for predict in (self.predict_batch, self.predict_deduplicated):
            location_ids, probabilities = predict(windows)
            predictions.append((location_ids[:, 0].tolist(), probabilities.tolist()))
        return predictions

    def time_round(self, batch_size, seconds):
        strategies = ["direct"] if batch_size <= MAX_DIRECT_BATCH_SIZE else []
        strategies += ["deduplicated"] if batch_size > 1 else []
        return {
            strategy: self.runners[strategy].time_round(batch_size, seconds)["direct"]
            for strategy in strategies
        }


def main():
    responses = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # keeps the runtimes' log output out of the responses
    worker = Worker()
    for line in sys.stdin:
        method, arguments = json.loads(line)
        print(json.dumps(getattr(worker, method)(**arguments)), file=responses, flush=True)


if __name__ == "__main__":
    main()
