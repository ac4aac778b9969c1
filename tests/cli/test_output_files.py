"""Output files are written through links, durably, and under a truthful name."""

import os

import pytest
from helpers.directories import FIXTURES

import nextloc_min
from nextloc_min._io import atomic_write

MODEL_PATH = FIXTURES / "compact-1.npz"


@pytest.mark.parametrize("target_exists", [True, False])
def test_a_link_is_kept_and_its_target_is_written(command, compact, tmp_path, target_exists):
    (tmp_path / "store").mkdir()
    for name in ("model.npz", "users.state"):
        (tmp_path / name).symlink_to(f"store/{name}")
        if target_exists:
            (tmp_path / "store" / name).touch()
    assert command("upgrade", MODEL_PATH, "-o", tmp_path / "model.npz").returncode == 0
    nextloc_min.Tracker(compact).save(tmp_path / "users.state")
    assert (tmp_path / "model.npz").is_symlink() and (tmp_path / "users.state").is_symlink()
    model = nextloc_min.load(tmp_path / "store" / "model.npz")
    assert not len(nextloc_min.Tracker.restore(tmp_path / "store" / "users.state", model))


def test_the_directory_is_synced_after_the_rename(tmp_path, monkeypatch):
    path, syncs = tmp_path / "output", []
    monkeypatch.setattr(os, "fsync", lambda fd: syncs.append((os.fstat(fd).st_ino, path.exists())))
    with atomic_write(path) as file:
        file.write(b"contents")
    assert syncs == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


@pytest.mark.parametrize("name", ["x.onnx", "x.TFLITE", "x.pt", "x.json", "x.npz.gz"])
def test_the_suffix_of_another_format_is_refused_with_a_working_remedy(command, tmp_path, name):
    result = command("upgrade", MODEL_PATH, "-o", tmp_path / name)
    assert result.returncode == 1 and not (tmp_path / name).exists()
    assert command("upgrade", MODEL_PATH, *result.stderr.split()[-2:]).returncode == 0


def test_train_checks_the_suffix_before_it_reads_the_data(command, tmp_path):
    assert "only as .npz" in command("train", "absent.csv", "-o", tmp_path / "x.onnx").stderr
