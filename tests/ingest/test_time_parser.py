"""TimeParser agrees with the reader's SQL on every time format, and has no hidden state."""

from datetime import datetime, timedelta, timezone
from itertools import permutations

import numpy as np
import pytest
from helpers.input_files import read_texts

from nextloc_min import DataError, Tracker
from nextloc_min.schema.record_schema import RecordSchema
from nextloc_min.schema.time_format import TimeParser
from nextloc_min.schema.time_table import DATE_ORDERS, UNAMBIGUOUS_FORMATS

ZONE = timezone(-timedelta(hours=3, minutes=30), "America/St_Johns")
# The first is in daylight-saving time. The others are ambiguous without a date order.
TIMES = [
    datetime(2017, 7, 28, 14, 5, 9, 250_000, ZONE),
    datetime(2001, 2, 3, 0, 0, 0, 0, ZONE),
    datetime(1999, 12, 11, 12, 59, 59, 0, ZONE),
]
AMBIGUOUS_NUMBER, EPOCH_SECONDS = 2017072814, 2017072899


def assert_parsers_agree(texts, header="time", **options):
    rows = "".join(f"{user};{text};1\n" for user, text in enumerate(texts))
    paths, _ = read_texts(f"user;{header};location\n{rows}", **options, detailed=True)
    parser, schema = TimeParser(paths.dataset.schema), paths.dataset.schema
    if "slot" in schema.columns:
        slot_unit = schema.clock_digits or schema.slot_length
        parsed = [parser.parse_day_and_slot(*text.split(";"), slot_unit) for text in texts]
    else:
        parsed = parser.parse_array(texts).tolist()
    assert dict(zip(texts, paths.dataset.seconds.tolist(), strict=True)) == {
        text: time_ms // 1000 for text, time_ms in zip(texts, parsed, strict=True)
    }


@pytest.mark.parametrize("has_zone", [False, True])
@pytest.mark.parametrize("name", DATE_ORDERS | UNAMBIGUOUS_FORMATS)
def test_every_pattern_in_the_table_gives_the_same_instant(name, has_zone):
    patterns = (DATE_ORDERS | UNAMBIGUOUS_FORMATS)[name].patterns
    # The reader rejects a mix of times with and without a zone.
    patterns = [pattern for pattern in patterns if ("%z" in pattern.lower()) == has_zone]
    texts = [time.strftime(pattern) for pattern in patterns for time in TIMES]
    if texts:
        assert_parsers_agree(texts, date_format=name if name in DATE_ORDERS else None)


@pytest.mark.parametrize(
    "texts",
    [
        ["2017-7-8 4:05", "2017/7/8 04:05:06.7", "2017-07-28 24:00:00"],
        ["2017-07-28 14:05+02", "2017-07-28 14:05:00 gmt"],
        ["2017-07-28 14:05:00 GMT+2", "2017-07-28 14:05:00 UTC-05:30", "2017-07-28 14:05 GMT+0530"],
        ["2017-07-28 14:05:00 europe/paris", "2017-07-28 14:05:00 Etc/GMT+3"],
        ["2017-07-28 14:05:00 GMT+05:30:15"],
        ["2017-10-29 02:30:00 Europe/Paris", "2017-03-26 02:30:00 Europe/Paris"],  # DST changes
        ["Jul 28, 2017 2:05 pm", "28  JULY  2017 12:05 AM", "8-jul-68", "8-Jul-69"],
        ["20170728", "2017072814", "201707281405", "20170728140500"],
    ],
)
def test_irregular_times_give_the_same_instant(texts):
    assert_parsers_agree(texts)


@pytest.mark.parametrize(
    "pattern",
    ["%d%b%Y:%H:%M", "%Y|%j", "%y%m%d", "%A %d %B %Y %I %p", "%Y-%m-%d %H:%M %z", "%H.%M.%S"],
)
def test_custom_pattern_gives_the_same_instant(pattern):
    assert_parsers_agree([time.strftime(pattern) for time in TIMES], date_format=pattern)


@pytest.mark.parametrize("zone", ["Europe/Paris", "europe/paris", "Etc/GMT-2", "UTC+02:00"])
@pytest.mark.parametrize(
    "pattern",
    ["%Y-%m-%d %H:%M %Z", "%Z %d/%m/%Y %H:%M", "%Y-%m-%dT%H:%M%z[%Z]", "%G-W%V-%u %H:%M %Z"],
)
def test_pattern_with_a_zone_name_gives_the_expected_instant(pattern, zone):
    time = datetime(2017, 7, 28, 14, 5, tzinfo=timezone(timedelta(hours=2), zone))
    assert_parsers_agree([time.strftime(pattern)], date_format=pattern)
    parser = TimeParser(RecordSchema(time_format=pattern))
    assert parser.parse(time.strftime(pattern)) == 1000 * time.timestamp()


def test_offset_overrides_a_zone_name():
    texts = ["2017-07-28 14:05+0300 UTC", "2017-07-28 14:05+0300 Europe/Paris"]
    assert_parsers_agree(texts, date_format="%Y-%m-%d %H:%M%z %Z")


@pytest.mark.parametrize(
    "pattern",
    [
        *("%Y %U", "%Y %W", "%Y %U %w", "%y %W %w", "%Y %W %A", "%Y %b %W", "%V %Y", "%G"),
        *("%G-%V", "%G-%V-%u", "%G-%V-%a", "%Y-%m-%d %W %w", "%Y-%m-%d %j", "%Y-%m-%d %b %Y"),
    ],
)
def test_week_and_redundant_fields_give_the_same_instant(pattern):
    # Every weekday around each kind of new year, where the week numberings differ.
    days = (
        datetime(year, 1, 1) + timedelta(day) for year in range(2014, 2025) for day in range(-7, 8)
    )
    assert_parsers_agree([day.strftime(pattern) for day in days], date_format=pattern)


def test_fraction_is_rejected_in_hhmm():
    assert_parsers_agree(["20170728;815.0"], header="date;time", slot_length="hhmm")
    with pytest.raises(DataError, match="is not a time"):
        read_texts("user,date,time,location\n1,20170728,815.5,1\n", slot_length="hhmm")
    with pytest.raises(ValueError, match="is not a time of day"):
        TimeParser(RecordSchema()).parse_day_and_slot("20170728", "815.5", "hhmm")


@pytest.mark.parametrize(
    "texts",
    [
        ["28.07.2017;2:05 PM", "01.02.2017;12:00:01 am", "01.02.2017;23:59:59.5"],
        ["28 Jul 2017;14:05", "1 Feb 2017;0:05"],
        ["20170728;213000", "20170729;71500.0"],
        ["3;47", "4;0"],
    ],
)
def test_day_and_time_of_day_give_the_same_instant(texts):
    assert_parsers_agree(texts, header="date;time")


def test_date_order_is_not_guessed_without_a_stored_format():
    with pytest.raises(ValueError, match="ambiguous: it can be day-first or month-first"):
        TimeParser(RecordSchema()).parse("01/02/2017 10:00")


def test_model_keeps_no_evidence_between_calls(compact):
    window = compact.locations[:2]
    compact.predict(window, times=[AMBIGUOUS_NUMBER, EPOCH_SECONDS])
    compact.predict(window[:1], times=[EPOCH_SECONDS])
    with pytest.raises(ValueError, match="ambiguous"):
        compact.predict(window[:1], times=[AMBIGUOUS_NUMBER])


def test_each_tracker_keeps_its_own_evidence(compact):
    tracker = Tracker(compact)
    tracker.update("a", 1, EPOCH_SECONDS)
    assert tracker.update("b", 1, AMBIGUOUS_NUMBER)
    with pytest.raises(ValueError, match="ambiguous"):
        Tracker(compact).update("b", 1, AMBIGUOUS_NUMBER)


@pytest.mark.parametrize(
    "texts", [[str(AMBIGUOUS_NUMBER), str(EPOCH_SECONDS)], ["45000.5", "45001.5", "70000"]]
)
def test_ambiguous_text_is_resolved_by_any_value_of_its_list(texts):
    parser = TimeParser(RecordSchema())
    for order in permutations(texts):
        assert parser.parse_array(order).tolist() == [1000 * float(text) for text in order]
    with pytest.raises(ValueError, match=r"event 0: .* is ambiguous"):
        parser.parse_array(texts[:-1])


@pytest.mark.parametrize("unit", ["Y", "M", "W", "D", "s", "ms"])
@pytest.mark.parametrize("count", [2**62, 1 - 2**63])
def test_datetime64_out_of_range_is_rejected(unit, count):
    parser = TimeParser(RecordSchema())
    with pytest.raises(ValueError, match=r"^.{0,80} is not a time"):
        parser.parse(np.datetime64(count, unit))
    with pytest.raises(ValueError, match=r"^event 1: .{0,80} is not a time"):
        parser.parse_array(np.array([50, count], f"datetime64[{unit}]"))


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        ("%I" * 60, "1" * 90 + "x"),  # each of these has exponentially many partial matches
        ("%Z" * 20, "A/B" * 60 + "!"),
        ("", "2017-07-28 14:05" + " " * 200_000 + "x"),
        ("", "1" * 200_000 + "x"),
    ],
    ids=["hours", "zones", "spaces", "digits"],
)
def test_long_text_is_rejected_without_backtracking_and_with_a_short_error(pattern, text):
    with pytest.raises(ValueError, match=r"^.{0,80} is not a time"):
        TimeParser(RecordSchema(time_format=pattern)).parse(text)
