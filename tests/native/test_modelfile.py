"""Tests that stored model files load and that corrupt ones are rejected. Needs only numpy.

NEXTLOC_DAMAGED_FILES sets the number of corrupt files to test per format.
"""

import json
import os
import zipfile
from collections import Counter
from itertools import product

import numpy as np
import pytest
from helpers import reference
from helpers.damaged_models import (
    DAMAGED_FILE_COUNT,
    corrupt_members,
    encode_json,
    load_members,
    read_model_bytes,
)
from helpers.directories import FIXTURES, ROOT

import nextloc_min
from nextloc_min import ModelFileError, _modelfile

parametrize_format = pytest.mark.parametrize("upgraded", [False, True])


def assert_rejected(path, arrays, message):
    np.savez(path, **arrays)
    with pytest.raises(ModelFileError, match=f"{path.name} is not a usable.*({message})"):
        nextloc_min.load(path)


@parametrize_format
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_file_rewritten_by_numpy_loads(tmp_path, compact, upgraded, save):
    save(tmp_path / "m.npz", **load_members("compact-1.npz", upgraded))
    if upgraded and save is np.savez_compressed:
        with pytest.raises(ModelFileError, match="only format 1 may be compressed"):
            nextloc_min.load(tmp_path / "m.npz")
        return
    assert nextloc_min.load(tmp_path / "m.npz").predict([10001]) == compact.predict([10001])


def test_released_models_reproduce_outputs_before_and_after_upgrade(tmp_path, command):
    directory = ROOT.parent / "shared" / "released"
    if not directory.is_dir():
        pytest.skip("the released models are not in ../shared/released")
    for name, recorded_outputs in json.loads((directory / "answers.json").read_text()).items():
        path, upgraded_path = directory / f"{name}.npz", tmp_path / "m.npz"
        assert command("upgrade", path, "-o", upgraded_path).returncode == 0
        for model in map(nextloc_min.load, (path, upgraded_path)):
            for window, expected in recorded_outputs:
                actual = dict(model.predict(window, len(expected)))
                assert actual == pytest.approx(dict(expected), abs=2e-3)


def test_upgrade_is_lossless_and_overwrites_only_model_files(tmp_path, command, compact):
    upgraded_path, text_path = tmp_path / "upgraded.npz", tmp_path / "notes.txt"
    assert command("upgrade", FIXTURES / "compact-1.npz", "-o", upgraded_path).returncode == 0
    old_header = json.loads(load_members("compact-1.npz")["header"].tobytes())
    header = json.loads(np.load(upgraded_path)["header"].tobytes())
    assert header | old_header == header | {"format": 1} and header["format"] == 2
    window = [10001, "gym"]
    assert nextloc_min.load(upgraded_path).predict(window, 50) == compact.predict(window, 50)
    text_path.write_text("not a model")
    assert command("upgrade", upgraded_path, "-o", text_path).returncode == 1
    assert text_path.read_text() == "not a model"


@pytest.mark.parametrize("ids", [["東京", "a\0b", "7", "x" * 40], [-1, 2**64 - 1], [5, -(2**63)]])
def test_ids_of_every_encoding_round_trip(tmp_path, ids):
    model_data = reference.create_model_data(ids=ids)
    model_data.header["notes"].append('naïve \N{ROUND PUSHPIN} "quoted"\n')
    _modelfile.write_model(tmp_path / "m.npz", model_data)
    model = nextloc_min.load(tmp_path / "m.npz")
    assert model.locations == ids and model.info()["notes"] == model_data.header["notes"]


@pytest.mark.parametrize(
    ("name", "mutate", "message"),
    [
        ("header", lambda h: h | {"format": 3}, r"format 3 .* reads format 2.*upgrade"),
        ("header", lambda h: h | {"features": ["weather"]}, r"weather.* is unknown.*upgrade"),
        ("header", lambda h: h | {"heads": ["softmax"]}, "heads is invalid"),
        ("header", lambda h: h | {"window": 10**9}, "window is 1000000000; expected .* 1 to 1024"),
        ("header", lambda h: h | {"hidden": 60_000, "layers": 16}, "over the size limit"),
        ("locations", lambda ids: [*ids[:-1], ids[0]], "is a duplicate id"),
        ("locations", lambda ids: ids[1:], "locations has shape"),
        ("embedding", lambda a: a[1:], "embedding has shape"),
        ("head.bias", lambda a: a * np.nan, "not finite"),
        ("head.bias", lambda a: a.astype(object), r"has dtype \|O|is too large|OBJECT array"),
        ("head.weight", lambda a: np.full_like(a, -128), "out of range"),
        ("tables.places", lambda a: a + 1000, "entry is out of range"),
        ("tables.sizes", lambda a: a + 1, "row is too long"),
        ("tables.keys", np.zeros_like, "repeated"),
        ("prior", lambda a: np.zeros(10**6, "f4"), "is too large|has shape"),
    ],
)
@parametrize_format
def test_invalid_member_is_reported(tmp_path, name, mutate, message, upgraded):
    arrays = load_members("compact-1.npz", upgraded)
    if name == "header" or (name == "locations" and not upgraded):
        arrays[name] = encode_json(mutate(json.loads(arrays[name].tobytes())))
    else:
        arrays[name] = mutate(arrays[name])
    assert_rejected(tmp_path / "m.npz", arrays, message)


@pytest.mark.parametrize(
    ("name", "mutate", "message"),
    [
        ("header", lambda h: h | {"geometry": "none"}, "geometry none is invalid"),
        ("header", lambda h: h | {"geometry": "sphere"}, r"sphere.* is unknown.*upgrade"),
        (
            "header",
            lambda h: h | {"features": ["window", "transitions", "fixes"]},
            "features is invalid",
        ),
        ("header", lambda h: h | {"features": h["features"][1:]}, "embedding is 5; expected"),
        ("header", lambda h: h | {"visited": 21}, "visited is 21; expected .* 0 to 20"),
        ("header", lambda h: h | {"ages": 7}, "ages is 7; expected an integer from 0 to 6"),
        ("header", lambda h: h | {"rule": h["rule"] | {"slot": 60, "max_gap": 60}}, "no fixes"),
        ("attention.at", lambda a: np.full_like(a, 16), "out of range"),
        ("attention.times", lambda a: a * np.nan, "not finite"),
        ("scorer.fixes.weight", lambda a: a[:, 1:], "has shape"),
        ("scorer.geography.weight", lambda a: a * np.inf, "not finite"),
        ("positions", lambda a: a[1:], "positions has shape"),
        # Location 19 is in the vocabulary, but has no visitor count.
        ("tables.places", lambda a: np.full_like(a, 19), "entry is out of range"),
    ],
)
def test_invalid_time_or_position_member_is_reported(tmp_path, name, mutate, message):
    arrays = load_members("every group")
    if name == "header":
        arrays[name] = encode_json(mutate(json.loads(arrays[name].tobytes())))
    else:
        arrays[name] = mutate(arrays[name])
    assert_rejected(tmp_path / "m.npz", arrays, message)


def test_oversized_member_is_rejected_before_decompression(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "m.npz", header=np.zeros(10**7, np.uint8))
    monkeypatch.setattr(zipfile.ZipFile, "open", lambda *_: pytest.fail("member was opened"))
    with pytest.raises(ModelFileError, match="is too large"):
        nextloc_min.load(tmp_path / "m.npz")


def test_missing_file_raises_file_not_found(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        nextloc_min.load(tmp_path / "absent.npz")


def predict_with_times_and_fixes(model, window):
    """Returns the rankings for `window` with times and positions, without and with a query time."""
    if "times" not in model.info()["uses"]:
        return []
    tracker, start = nextloc_min.Tracker(model), 1_700_000_000
    for i, location in enumerate(window):
        tracker.update("ann", location, start + i, position=(47.37 + i / 1000, 8.54))
    return [tracker.predict("ann", 99, at=time) for time in (None, start + len(window))]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("name", "upgraded"),
    [
        *product(["compact-1.npz", "paper-1.npz"], [False, True]),
        ("every group", True),
        ("paper-int4-2.npz", False),
    ],
)
def test_corrupt_file_is_rejected_or_is_a_valid_model(tmp_path, name, upgraded):
    rng, path, outcomes = np.random.default_rng(0), tmp_path / "m.npz", Counter()
    original_bytes, arrays = read_model_bytes(name, upgraded), load_members(name, upgraded)
    (tmp_path / "original.npz").write_bytes(read_model_bytes(name, False))
    original = nextloc_min.load(tmp_path / "original.npz")
    windows = np.array(original.locations)[rng.integers(len(original.locations), size=(20, 8))]
    for trial in range(DAMAGED_FILE_COUNT // 2):
        corruption = ("truncated", "bit flip", "invalid member")[trial % 3]
        data = bytearray(original_bytes)
        if corruption == "truncated":
            data = data[: rng.integers(len(data))]
        elif corruption == "bit flip":  # odd trials target the zip directory, which has no CRC
            start = original_bytes.index(b"PK\x01\x02") * (trial % 2)
            for index in rng.integers(start, len(data), rng.integers(1, 4)):
                data[index] ^= 1 << int(rng.integers(8))
        else:
            data = corrupt_members(rng, arrays)
        path.write_bytes(data)
        try:
            model = nextloc_min.load(path)
        except ModelFileError:
            outcomes[corruption, "rejected"] += 1
            continue
        outcomes[corruption, "loaded"] += 1
        if corruption == "invalid member":
            assert json.dumps(model.info()) and str(model.rule)
            window = (model.locations * 8)[: model.window]
            probabilities = model.predict_batch([window], 99).probabilities
            assert (probabilities >= 0).all() and probabilities.sum() <= 1.001
            for ranking in predict_with_times_and_fixes(model, window):
                values = [probability for _, probability in ranking]
                assert all(value >= 0 for value in values) and sum(values) <= 1.001
        else:
            assert np.array_equal(model.predict_batch(windows), original.predict_batch(windows))
            expected = predict_with_times_and_fixes(original, windows[0])
            assert predict_with_times_and_fixes(model, windows[0]) == expected
            assert model.info() == original.info()
    print(dict(outcomes))
    assert len(outcomes) == 5 and not outcomes["truncated", "loaded"]


@pytest.mark.parametrize("fault", ["infinite bias", "full disk"])
def test_failed_write_preserves_the_existing_file(tmp_path, monkeypatch, fault):
    path, model_data = tmp_path / "m.npz", _modelfile.read_model(FIXTURES / "paper-1.npz")
    _modelfile.write_model(path, model_data)
    original_bytes = path.read_bytes()
    model_data.arrays["head.bias"] = model_data.arrays["head.bias"] + np.float32(1)
    if fault == "infinite bias":
        model_data.arrays["head.bias"][0] = np.inf
    else:
        monkeypatch.setattr(os, "fsync", lambda _: os.write(-1, b""))
    with pytest.raises((ValueError, OSError)):
        _modelfile.write_model(path, model_data)
    assert path.read_bytes() == original_bytes and os.listdir(tmp_path) == ["m.npz"]
