"""The columns of a --places list are matched to the parts of the data's location ids."""

import numpy as np
import polars as pl
import pytest
from helpers.input_files import write_file

from nextloc_min.data.catalog import read_catalog
from nextloc_min.data.reader import ReadOptions, read
from nextloc_min.errors import DataError

OPENCELLID_HEADER = (
    "radio,mcc,net,area,cell,unit,lon,lat,range,samples,changeable,created,updated,s\n"
)
OPENCELLID_ROWS = "".join(
    f"LTE,232,3,{area},{cell},0,16.5,{lat},900,4,1,{1_500_000_000 - cell},1500000000,0\n"
    for area, cell, lat in [(1, 5, 48), (2, 5, 49), (2, 6, 50)]
)


def read_test_catalog(source, location="tac,eci"):
    options = ReadOptions(location=location)
    records = write_file("user,MCC,mnc,tac,eci\nu,232,3,1,5\n")
    return read_catalog(source, read(records, options)[0].dataset, options)


@pytest.mark.parametrize(
    "text",
    [
        OPENCELLID_HEADER + OPENCELLID_ROWS,
        OPENCELLID_ROWS,
        "lat;lon;ECI;TAC\n48;16.5;5;1\n49;16.5;5;2\nlat;lon;ECI;TAC\n50;16.5;6;2\n",
        "location,lat,lon\n1:5,48,16.5\n2:5,49,16.5\n2:6,50,16.5\n",
    ],
    ids=["OpenCelliD", "no header", "same names", "joined ids"],
)
def test_catalog_columns_match_the_parts_of_the_id(text):
    catalog = read_test_catalog(write_file(text, "cells.csv.gz"))
    assert catalog.ids.tolist() == ["1:5", "2:5", "2:6"]
    assert np.array_equal(catalog.positions / 1e7, [(48, 16.5), (49, 16.5), (50, 16.5)])


def test_opencellid_catalog_has_the_operator():
    file = write_file(OPENCELLID_ROWS, "cells.csv")
    assert read_test_catalog(file, "mcc,mnc,tac,eci").ids[0] == "232:3:1:5"
    with pytest.raises(DataError, match="location 5 two positions"):
        read_test_catalog(file, "eci")


def test_catalog_frame_has_exact_ids():
    frame = pl.DataFrame({"cell": [5, None, 2**53 + 1], "lat": 48.0, "lon": 16.5})
    assert read_test_catalog(frame, "eci").ids.tolist() == [5, 2**53 + 1]


@pytest.mark.parametrize(
    "text",
    [
        "1,5,48,16\n",
        "lat,lon,key\n48,16,1-5\n",
        "lat,lon,cell\n48,16,1-5\n",
        "tac,eci,lat,lon\n1\n",
    ],
)
def test_catalog_error_names_the_catalog_and_no_option_for_the_data(text):
    with pytest.raises(DataError, match=r"^--places cells\.csv") as error:
        read_test_catalog(write_file(text, "cells.csv"))
    assert str(error.value).count("--") == 1
    assert "tac,eci,lat,lon, or location,lat,lon with ids such as 1:2" in str(error.value)


def test_rows_across_the_antimeridian_are_one_position():
    text = "location,lat,lon\n1:5,-17,179.9999\n1:5,-17,-179.9999\n"
    assert read_test_catalog(write_file(text, "cells.csv")).ids.tolist() == ["1:5"]
