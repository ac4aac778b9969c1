"""An id has a maximum length and no NUL, unless a stored file already has it."""

import struct
import zlib

import numpy as np
import pytest
from helpers import reference
from helpers.service_clients import SessionClient

from nextloc_min import Model, Tracker

MAX_ID_BYTES = 256
INVALID_IDS = {
    "long": "x" * (MAX_ID_BYTES + 1),
    "multibyte": "é" * (MAX_ID_BYTES // 2 + 1),
    "digits": "1" * 100_000,
    "short_nul": "a\0b",
    "long_nul": "a" * 20 + "\0b",
}
with_invalid_ids = pytest.mark.parametrize("invalid_id", INVALID_IDS.values(), ids=INVALID_IDS)


@with_invalid_ids
def test_every_call_refuses_an_invalid_id(compact, invalid_id):
    tracker = Tracker(compact)
    tracker.update("a", 10001, 0)
    for call in (
        lambda: compact.predict([invalid_id, 10001]),
        lambda: compact.predict(np.array([invalid_id.encode()])),
        lambda: compact.predict([10001], allowed=[invalid_id]),
        lambda: compact.predict_batch(np.array([[invalid_id]])),
        lambda: compact.is_known_location(invalid_id),
        lambda: tracker.update(invalid_id, 10001, 1),
        lambda: tracker.update("b", invalid_id, 1),
        lambda: tracker.update_batch(["b", invalid_id], [1, 2]),
        lambda: tracker.update_batch(["b", "c"], [1, invalid_id]),
        lambda: tracker.predict(invalid_id),
        lambda: tracker.forget(invalid_id),
    ):
        with pytest.raises(ValueError, match=r"at most 256|NUL") as error:
            call()
        assert len(str(error.value)) < 200
    send_request = SessionClient(tracker).send_request
    for request in ({"user": invalid_id, "location": 1}, {"user": "b", "location": invalid_id}):
        assert "the id" in send_request(request)["error"]
    assert "error" in send_request(f"b,{invalid_id}")
    assert list(tracker) == ["a"] and tracker.stats()["events"] == 1


def test_an_id_of_the_maximum_length_is_accepted_with_padding(compact):
    longest_id, tracker = "x" * MAX_ID_BYTES, Tracker(compact)
    tracker.update(f"{longest_id}  ", f" {longest_id}", 0)
    assert tracker.window(longest_id) == [longest_id]


@pytest.mark.parametrize("stored_id", ["x" * 1000, "a\0b"], ids=["long", "nul"])
def test_a_stored_model_keeps_its_ids(stored_id):
    model = Model(reference.create_model_data(ids=[stored_id, "a"]))
    tracker = Tracker(model)
    tracker.update_batch(["u"], [stored_id])
    assert stored_id in dict(model.predict([stored_id]))
    tracker.model = Model(reference.create_model_data(ids=["a", "b"]))
    assert tracker.window("u") == [stored_id]


@with_invalid_ids
def test_a_stored_snapshot_keeps_its_ids(compact, tmp_path, invalid_id):
    path, tracker = tmp_path / "users.state", Tracker(compact)
    tracker.update("placeholder", "placeholder", 0)
    tracker.save(path)
    old, new = (
        struct.pack("<I", len(text)) + text for text in (b"placeholder", invalid_id.encode())
    )
    contents = path.read_bytes()[:-4].replace(old, new)
    path.write_bytes(contents + struct.pack("<I", zlib.crc32(contents)))

    restored = Tracker.restore(path, compact)
    assert restored.window(invalid_id) == [invalid_id] and restored.predict(invalid_id)
    with pytest.raises(ValueError, match="event 1: the id"):
        restored.update_batch(["b", "c"], [1, invalid_id], [0, 0])
    assert restored.forget(invalid_id) and not len(restored)
