"""Composite ids, missing-location sentinels and coordinate formats."""

import re
import shlex

import h3
import pytest
from helpers.input_files import (
    decode_paths,
    read_texts,
)

from nextloc_min.errors import DataError


def parse_locations(*texts, **options):
    return decode_paths(read_texts(*texts, **options)[0])


def infer_schema(text, **options):
    return read_texts(text, **options)[0].dataset.schema


def format_table(header, *rows):
    """Return a table of one user's records."""
    return f"user;{header}\n" + "".join(f"u;{row}\n" for row in rows)


CELL_A, CELL_B = h3.latlng_to_cell(-33.9, -70.6, 9), h3.latlng_to_cell(48.2, 16.4, 9)


@pytest.mark.parametrize("location", ["lac,ci", "LAC, CI", ["lac", "ci"]])
def test_composite_location(location):
    text = format_table(
        "ci;lac", "5;10.0", "5; 20", "5;", "5;10", "-1;10", "6.0;10", "6;2147483647"
    )
    assert parse_locations(text, location=location) == [["10:5", "20:5"], ["10:5"], ["10:6"]]


def test_column_name_with_a_comma_takes_precedence_over_splitting():
    text = format_table("a,b;a;b", "1;2;3")
    assert parse_locations(text, location="a,b") == [[1]]
    assert parse_locations(text, location=["a", "b"]) == [["2:3"]]
    with pytest.raises(DataError, match="no column 'c' for --location"):
        parse_locations(text, location="a,c")


@pytest.mark.parametrize("area", ["lac", "TAC", "eNodeB ID", "gnb_id", "site", "RNC", "mnc"])
def test_id_in_several_areas_is_rejected(area):
    text = format_table(f"mcc;{area};cell_id", "232;1;5", "232;1;6", "232;2;5")
    with pytest.raises(DataError, match=r"line 4: cell_id '5' has .* not unique") as error:
        parse_locations(text)
    composite_hint, single_hint = re.findall(r"--location ('[^']+'|\S+[^,\s])", str(error.value))
    assert parse_locations(text, location=shlex.split(composite_hint)[0]) == [["1:5", "1:6", "2:5"]]
    assert parse_locations(text, location=single_hint) == [[5, 6, 5]]


def test_hint_names_every_required_area_column():
    with pytest.raises(DataError, match="--location mnc,lac,cell "):
        parse_locations(format_table("mnc;lac;cell", "1;1;5", "1;2;5", "1;3;6", "2;3;6"))
    with pytest.raises(DataError, match=r"2\.csv, line 2.*--location lac,cell "):
        parse_locations(
            format_table("cell", "5"),
            format_table("lac;cell", "1;5"),
            format_table("cell;lac", "5;2"),
        )


def test_id_in_one_area_is_accepted():
    rows = "1;5", "1.0;5", ";5", "2147483647;5", "65535;5", "2;6", "3;-1", "4;-1"
    assert parse_locations(format_table("lac;cell", *rows), missing=65535) == [[5, 5, 5, 5, 5, 6]]


@pytest.mark.parametrize(
    ("ids", "missing", "expected"),
    [
        ("5 2147483647 6 -1 0 9223372036854775807", None, [[5], [6], [0]]),
        ("5 -1.0 6.0", None, [[5], [6]]),
        ("5 -1 -2", None, [[5, -1, -2]]),
        ("5 -1 -999 6", -999, [[5], [6]]),
        ("5 0 65535 6", "0, 65535", [[5], [6]]),
        ("5 0.0 unknown 6.0", [0, "unknown"], [[5], [6]]),
        ("5 0 6", 0.0, [[5], [6]]),
    ],
)
def test_missing_location_sentinels(ids, missing, expected):
    assert parse_locations(format_table("cell", *ids.split()), missing=missing) == expected


def test_sentinels_are_counted_and_do_not_apply_to_users():
    _, summary = read_texts("user,cell\n-1,5\n2147483647,-1\n0,5\n0,0\n", missing="0")
    assert (summary.users, summary.left_out["records without a location"]) == (3, 2)


@pytest.mark.parametrize("zero", ["0", "00000000", "0000-0000"])
def test_all_zero_id_at_the_origin_is_missing(zero):
    text = format_table("lat;lon;venue", "1;2;a", f"0.0;0.0;{zero}", "0;0;b", "3;4;c")
    assert parse_locations(text) == [["a"], ["b", "c"]]
    assert zero in infer_schema(text).missing


def test_all_zero_id_is_otherwise_a_location():
    assert parse_locations(format_table("lat;lon;venue", "1;2;7", "3;4;0", "0;0;0")) == [[7, 0, 0]]
    assert parse_locations(format_table("lat;lon;venue", "0;0;7", "0;0;0")) == [[7, 0]]
    assert parse_locations(format_table("venue", "7", "0")) == [[7, 0]]


def test_rare_out_of_range_coordinates_are_missing():
    valid_rows = ["48.2;16.4"] * 150
    _, summary = read_texts(
        format_table("lat;lon", *valid_rows, "400.17;16.4", *valid_rows, "48.2;-181")
    )
    assert (summary.steps, summary.left_out["records without a location"]) == (300, 2)
    assert "line 152: lat '400.17'" in summary.notes[0]
    many_invalid = format_table("lat;lon", *valid_rows, *["999;999"] * 10)
    with pytest.raises(DataError, match=r"line 152: lat '999' .*9 more.*--missing"):
        read_texts(many_invalid)
    assert read_texts(many_invalid, missing=999)[1].steps == 150


@pytest.mark.parametrize(
    ("header", "options"),
    [
        *((name, {}) for name in ("geom", "Geometry", "WKT", "location")),
        *((name, {"location": name}) for name in ("geom", "shape")),
    ],
)
def test_wkt_points_are_coordinates(header, options):
    points = "POINT (-70.6 -33.9)", "point(16.4 48.2)", "POINT EMPTY", "POINT Z (16.4 48.2 171)"
    text = format_table(header, *points, "NULL", '"SRID=4326;POINT(-7.06e1 -33.9)"')
    assert parse_locations(text, **options) == [[CELL_A, CELL_B], [CELL_B], [CELL_A]]


def test_wkt_points_with_an_id_column():
    text = format_table("geom;place", "POINT (16.4 48.2);5")
    assert parse_locations(text) == [[5]]
    assert parse_locations(text, resolution=9) == [[CELL_B]]
    polygons = format_table("geom;h3", f"POLYGON ((0 0, 1 1, 0 1, 0 0));{CELL_B}")
    assert parse_locations(polygons, resolution=9) == [[CELL_B]]
    assert parse_locations(format_table("geom", "u2ed"), location="geom") == [["u2ed"]]


@pytest.mark.parametrize(
    ("header", "rows", "message"),
    [
        ("geom", ["LINESTRING (1 2, 3 4)"], "line 2: geom 'LINESTRING.* is not a WKT point"),
        ("geom", ["POINT (1 2)", "POINT (1 2)", "POINT (1)"], "line 4"),
        ("geom", ["POINT (600000 5300000)"], "line 2: the lat of geom '5300000' is not in degrees"),
        ("lat;lon", ["16.4E;48.2N"], "line 2: lat '16.4E' is not in degrees"),
        ("lat;lon", ["-33.9S;70.6W"], "line 2: lat '-33.9S'"),
        ("lat;lon", ["482000000;164000000"], "latE7"),
        ("latE7;lonE7", ["48.2;16.4"], "line 2: latE7 '48.2' is not an integer"),
    ],
)
def test_invalid_coordinates_are_rejected(header, rows, message):
    with pytest.raises(DataError, match=message):
        parse_locations(format_table(header, *rows))


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("latitudeE7;longitudeE7", ["-339000000;-706000000", "482000000;164000000"]),
        ("lat;lon", ["33.9S;70.6W", "48.2N;16.4E"]),
        ("lat;lon", ["33,9° s;W 70.6", "N48.2;16.4 e"]),
        ("lat;lon;place_id", ["-33.9;-70.6;", "48.2;16.4;NULL"]),
        ("geom;place_id", ["POINT (-70.6 -33.9);", "POINT (16.4 48.2);"]),
    ],
)
def test_coordinate_formats(header, rows):
    assert parse_locations(format_table(header, *rows)) == [[CELL_A, CELL_B]]


@pytest.mark.parametrize("name", ["nrCellId", "eutraCellId", "NR Cell Identity", "utra_cell_id"])
@pytest.mark.parametrize("user", ["supi", "gpsi", "IMEI"])
def test_fallback_aliases_are_recognized(name, user):
    assert parse_locations(f"{user},{name}\n1,5\n") == [[5]]


def test_primary_aliases_take_precedence_over_fallback_aliases():
    assert parse_locations("imsi,imei,eci,nrCellId\n1,2,5,6\n1,3,7,8\n") == [[5, 7]]
    assert parse_locations(format_table("nrCellId;lat;lon", "5;48.2;16.4")) == [[CELL_B]]


def test_column_option_is_rejected_for_changchun():
    with pytest.raises(DataError, match="omit --user"):
        parse_locations("n,h01,h02\n1,5,6\n", user="n")


def test_schema_stores_the_columns_and_sentinels():
    schema = infer_schema("IMSI,d,t,LAC,CI\n1,0,0,1,-2\n", location="lac,ci", missing=0)
    assert schema.columns == {
        "user": ["IMSI"],
        "day": ["d"],
        "slot": ["t"],
        "location": ["LAC", "CI"],
    }
    assert schema.missing == ("2147483647", "9223372036854775807", "0")


def test_error_quotes_only_the_invalid_field():
    with pytest.raises(DataError, match="line 2: lon 'east'") as error:
        parse_locations("user,time,lat,lon\nalice,2031-05-06,48.2,east\n")
    assert not re.search(r"alice|2031|48\.2", str(error.value))


@pytest.mark.parametrize("area", ["nrTac", "NodeHex", "site_name", "tac_code"])
def test_area_column_aliases(area):
    with pytest.raises(DataError, match=f"--location {area},cell_id"):
        read_texts(f"user,{area},cell_id\n1,1,7\n1,2,7\n")
