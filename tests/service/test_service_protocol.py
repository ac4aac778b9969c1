"""The request protocol of `track`: each request type and its reply."""

import json
from itertools import pairwise

import pytest
from helpers import reference
from helpers.service_clients import (
    SLOT_MODEL_PATH,
    START_TIME,
    SessionClient,
    create_event_rows,
    extract_pairs,
)
from hypothesis import given
from hypothesis import strategies as st

import nextloc_min
from nextloc_min import Tracker
from nextloc_min.service.codec import LineSplitter

EVENT = {"user": "a", "location": 10009, "time": START_TIME + 9000}
REQUEST_KEYS = st.sampled_from(
    [
        *("id", "user", "location", "time", "lat", "lon", "at", "k", "coverage", "least"),
        *("allowed", "route", "now", "load", "stats", "forget"),
    ]
)
REQUEST_VALUES = st.recursive(
    st.sampled_from(["a", 10001, START_TIME, True, None, 0.5, 3]) | st.floats() | st.integers(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("x"), inner),
    max_leaves=3,
)


@pytest.fixture
def tracker(compact):
    tracker = Tracker(compact)
    times = [START_TIME, START_TIME + 3600, START_TIME + 7200]
    tracker.update_batch(["a"] * 3, [10001, 10002, 10003], times)
    return tracker


@pytest.fixture
def send_request(tracker):
    return SessionClient(tracker).send_request


def test_query_matches_the_python_api_and_changes_no_state(tracker, send_request):
    initial_window, query_time = tracker.window("a"), START_TIME + 18_000
    for options, expected in [
        ({}, tracker.predict("a")),
        ({"k": 2, "at": query_time}, tracker.predict("a", 2, at=query_time)),
        ({"at": None, "k": None}, tracker.predict("a")),
        ({"allowed": [10001, "10005"]}, tracker.predict("a", allowed=[10001, 10005])),
        ({"coverage": 0.99, "k": 7}, tracker.candidates("a", 0.99, 7)),
        ({"coverage": 1, "least": 0.02}, tracker.candidates("a", 1, least=0.02)),
        ({"least": 0.1}, [pair for pair in tracker.predict("a") if pair[1] >= 0.1]),
    ]:
        reply = send_request({"id": [1, "x"], "user": "a", **options})
        assert (reply["id"], reply["user"]) == ([1, "x"], "a")
        assert extract_pairs(reply["predictions"]) == expected
    assert send_request({"imsi": "b"})["predictions"] == []
    assert send_request({"user": "b"})["reason"]
    assert (tracker.window("a"), len(tracker), tracker.stats()["events"]) == (initial_window, 1, 3)


def test_event_accepts_query_options(tracker, send_request):
    query_time = START_TIME + 20_000
    reply = send_request({**EVENT, "location": 10004, "k": 2, "at": query_time})
    assert extract_pairs(reply["predictions"]) == tracker.predict("a", 2, at=query_time)
    assert tracker.stats()["events"] == 4


def test_route_load_stats_and_forget_commands(tracker, send_request):
    route = send_request({"user": "a", "route": 4})["route"]
    assert extract_pairs(route, "seconds") == tracker.route("a", 4)
    assert send_request({"user": "b", "route": 4})["route"] == []
    for options in ({}, {"now": START_TIME + 20_000}):
        occupancy = send_request({"load": True, **options})["load"]
        assert dict(extract_pairs(occupancy, "people")) == tracker.expected_load(**options)
    assert send_request({"stats": True, "id": 0}) == {"id": 0, "stats": tracker.stats()}
    assert send_request({"imsi": "a", "forget": True}) == {"user": "a", "forgotten": True}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"user": "a", "loction": 10009}, "unknown key 'loction'"),
        ({**EVENT, "covrage": 0.5}, "unknown key 'covrage'"),
        ({**EVENT, "k": 0}, "k is 0"),
        ({**EVENT, "coverage": "high"}, "coverage is"),
        ({**EVENT, "least": 2}, "least is"),
        ({**EVENT, "allowed": "10001"}, "expected a list"),
        ({**EVENT, "allowed": [{}]}, "{}"),
        ({**EVENT, "at": "soon"}, "not a time"),
        ({**EVENT, "route": 3}, "not valid with 'route'"),
        ({**EVENT, "now": START_TIME}, "not valid with an event"),
        ({"user": "a", "time": START_TIME}, '"at"'),
        ({"user": "a", "route": 0}, "route is 0"),
        ({"user": "a", "forget": False}, "expected true"),
        ({"user": "a", "stats": True}, "not valid with 'stats'"),
        ({"user": float("nan"), "forget": True}, "user is missing"),
        ({"user": None}, "user is missing"),
        ({"load": True, "stats": True}, "not valid with 'load'"),
        ({"route": 3}, "one user"),
        ({}, "one user"),
    ],
)
def test_invalid_request_gets_an_error_with_its_id_and_changes_no_state(
    tracker, send_request, fields, message
):
    initial_state = tracker.window("a"), tracker.stats()
    reply = send_request({**fields, "id": "r1"})
    assert list(reply) == ["id", "error"] and reply["id"] == "r1" and message in reply["error"]
    assert (tracker.window("a"), tracker.stats()) == initial_state


@given(st.lists(st.dictionaries(REQUEST_KEYS, REQUEST_VALUES, max_size=3), max_size=10))
@pytest.mark.filterwarnings("ignore:this model's steps are slots")
def test_any_object_gets_one_line_of_strict_json(requests):
    session = SessionClient(Tracker(nextloc_min.load(SLOT_MODEL_PATH))).session
    for fields in requests:
        for base_fields in ({}, {"user": "a"}, EVENT):
            reply = session.handle_line(json.dumps(base_fields | fields))
            assert reply.count("\n") == 1 and json.loads(reply, parse_constant=pytest.fail)
            assert isinstance(session.last_error, ValueError | None)


def test_column_may_shadow_a_reserved_key(compact):
    send_request = SessionClient(Tracker(compact), user="id", location="route").send_request
    event_reply = send_request({"id": 7, "route": 10001, "time": START_TIME})
    query_reply = send_request({"id": 7})
    assert event_reply["predictions"] == query_reply["predictions"] and query_reply["user"] == 7
    assert send_request({"id": 8, "user": 7})["predictions"]


@pytest.mark.parametrize(
    ("vocabulary", "unknown_id", "id_type"),
    [([1, 2], "555", int), ([1, 2], "0555", str), ([1, 2], "gym", str), (["p", "q"], 555, str)],
)
def test_ids_in_a_reply_have_one_type(vocabulary, unknown_id, id_type):
    model = nextloc_min.Model(reference.create_model_data(ids=vocabulary))
    send_request = SessionClient(Tracker(model)).send_request
    send_request({"user": "a", "location": vocabulary[0]})
    predictions = send_request({"user": "a", "location": unknown_id})["predictions"]
    locations = [entry["location"] for entry in predictions]
    assert set(map(type, locations)) == {id_type} and id_type(unknown_id) in locations
    occupancy = send_request({"load": True})["load"]
    assert {type(entry["location"]) for entry in occupancy} == {id_type, type(None)}


@given(st.lists(st.integers(0, 20), max_size=8))
def test_lines_do_not_depend_on_chunk_boundaries(offsets):
    data, splitter = "a,é\r\n\r\nb\rc\n\n€".encode(), LineSplitter()
    chunks = [data[start:end] for start, end in pairwise([0, *sorted(offsets), len(data)])]
    lines = [line for chunk in [*filter(None, chunks), b""] for line in splitter.split_chunk(chunk)]
    assert lines == ["a,é", "", "b", "c", "", "€"]


def test_predict_and_track_apply_the_minimum_probability(command, compact):
    expected = [pair for pair in compact.predict([10001]) if pair[1] >= 0.1]
    options = ("--model", SLOT_MODEL_PATH, "--least", 0.1)
    assert 0 < len(expected) < 5
    reply = json.loads(command("track", *options, stdin="a,10001").stdout)
    assert extract_pairs(reply["predictions"]) == expected
    predictions = json.loads(command("predict", *options, "--json", 10001).stdout)
    assert extract_pairs(predictions) == expected


def test_eviction_is_logged_once(command):
    rows = "\n".join(create_event_rows(9))
    result = command("track", "--model", SLOT_MODEL_PATH, "--capacity", 2, stdin=rows)
    assert result.stderr.count("see --capacity") == 1


@pytest.mark.parametrize(
    "fragment", ['  "user": "a",', '\t"location" : 10001,', "  },", '[{"user": "a", "location": 1}']
)
def test_json_fragment_is_not_parsed_as_a_row(tracker, send_request, fragment):
    assert "one JSON object" in send_request(fragment)["error"]
    assert list(tracker) == ["a"]
