"""bench/latency.py names and excludes a failing peer. Mock peers replace the real runtimes."""

import importlib
import json
import os
import sys

import pytest
from helpers.directories import ROOT

MOCK_MODULE = """
import os, time
import numpy as np
from peer_worker import Backend

def create_correct(arrays, step_count, output_directory, precision):
    def run_batch(indices):
        states = arrays["embedding"][indices.T]
        for layer in ("layer0", "layer1"):
            states = states @ arrays[layer + ".input.weight"].T + arrays[layer + ".input.bias"]
            for step in range(step_count):
                if step:
                    states[step] += states[step - 1] @ arrays[layer + ".recurrent.weight"].T
                states[step] = np.tanh(states[step])
        scores = np.exp(states[-1] @ arrays["head.weight"].T + arrays["head.bias"])
        top_indices = np.argsort(-scores)[:, :5]
        return top_indices, np.take_along_axis(scores / scores.sum(1)[:, None], top_indices, 1)
    print("log output on stdout")
    return Backend(run_batch, "1.0")

def create_absent(*args, **options):
    import missing_runtime

def create_raising(*args, **options):
    raise RuntimeError("unsupported operator")

def create_crashing_when_timed(*args, **options):
    time.perf_counter = lambda: os.kill(os.getpid(), 9)
    return create_correct(*args, **options)

def create_disagreeing(arrays, *args, **options):
    return create_correct(arrays | {"head.weight": -arrays["head.weight"]}, *args, **options)
"""


@pytest.fixture
def run_latency(monkeypatch, tmp_path, capsys):
    """Return a function that benchmarks a correct ONNX Runtime mock and the given LiteRT mock."""
    if not (ROOT / "bench").is_dir():
        pytest.skip("the bench directory is absent")
    (tmp_path / "mock_peers.py").write_text(MOCK_MODULE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.syspath_prepend(ROOT / "bench")
    latency = importlib.import_module("latency")
    monkeypatch.setattr(latency, "MAX_WINDOW_COUNT", 2000)

    def run_with_mock(factory, *options):
        specs = [
            latency.peers.PeerSpec("litert", f"mock_peers:{factory}", "float32"),
            latency.peers.PeerSpec("onnxruntime", "mock_peers:create_correct", "float32"),
        ]
        monkeypatch.setattr(latency.peers, "PEER_SPECS", specs)
        arguments = ["--locations=40", "--seconds=0.001", "--rounds=1", "--largest=8"]
        arguments += ["--peer-python", sys.executable, *options]
        monkeypatch.setattr(sys, "argv", ["latency.py", *arguments])
        latency.main()
        return capsys.readouterr().out

    return run_with_mock


@pytest.mark.parametrize(
    ("factory", "expected_reason"),
    [
        ("create_absent", "not installed: No module named 'missing_runtime'"),
        ("create_raising", "exit status 1: RuntimeError: unsupported operator"),
        ("create_crashing_when_timed", "crashed in time_round with exit status -9"),
        ("create_disagreeing", "disagrees with the reference"),
    ],
)
def test_failing_peer_is_named_and_excluded(run_latency, factory, expected_reason):
    report = json.loads(run_latency(factory, "--json"))
    assert list(report["excluded_peers"]) == ["LiteRT float32"]
    assert expected_reason in report["excluded_peers"]["LiteRT float32"]
    assert "LiteRT float32" not in report["results"]
    assert list(report["times_library"]) == ["ONNX Runtime"]
    assert set(report["fastest_peer"].values()) == {"ONNX Runtime float32"}


def test_missing_interpreter_excludes_its_peers(run_latency, tmp_path):
    output = run_latency("create_correct", "--peer-python", str(tmp_path / "missing"))
    assert "LiteRT float32: not installed (run scripts/setup-peers)" in output
    assert "speedup over" not in output


def test_report_has_speedups_over_each_library(run_latency):
    output = run_latency("create_correct")
    for baseline in ("the fastest peer", "ONNX Runtime", "LiteRT"):
        assert f"speedup over {baseline}" in output
    assert "Excluded" not in output
