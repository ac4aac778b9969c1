"""An error message is short, however long the invalid value is."""

import pytest
from helpers.directories import FIXTURES
from helpers.service_clients import SessionClient

from nextloc_min import Tracker, load

LONG_TEXT = "x" * 50_000
CALLS = [
    lambda model: load((FIXTURES / "compact-1.npz").read_bytes()),
    lambda model: load(LONG_TEXT),
    lambda model: load("model.npz", isa=LONG_TEXT),
    lambda model: model.predict([1], k=LONG_TEXT),
    lambda model: model.predict(["1" * 50_000 + ".0"]),
    lambda model: model.predict([1], times=[0], at=LONG_TEXT),
    lambda model: model.candidates([1], coverage=[0.5] * 50_000),
    lambda model: model.candidates([1], least=LONG_TEXT),
    lambda model: model.predict_batch(LONG_TEXT),
    lambda model: Tracker(LONG_TEXT),
    lambda model: Tracker(model, idle=LONG_TEXT),
    lambda model: Tracker(model).save(LONG_TEXT),
    lambda model: Tracker(model).predict_batch(LONG_TEXT),
    lambda model: Tracker(model).update("a", 1, 0, LONG_TEXT),
    lambda model: Tracker(model).update("a", 1, 0, (LONG_TEXT, 0)),
]


@pytest.mark.parametrize("call", CALLS)
def test_a_call_quotes_only_part_of_a_long_value(compact, call):
    with pytest.raises(ValueError) as error:
        call(compact)
    assert len(str(error.value)) < 400


@pytest.mark.parametrize(
    "request_line",
    [
        {LONG_TEXT: 1},
        {"stats": LONG_TEXT},
        {"user": "a", "allowed": LONG_TEXT},
        {"user": "a", "at": LONG_TEXT},
        f"time,location,{LONG_TEXT}",
    ],
    ids=range(5),
)
def test_the_service_quotes_only_part_of_a_long_value(compact, request_line):
    assert len(SessionClient(Tracker(compact)).send_request(request_line)["error"]) <= 2000
