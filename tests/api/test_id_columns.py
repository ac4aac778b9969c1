"""Columns of pandas, polars and Arrow give exact ids, or are refused."""

from decimal import Decimal

import numpy as np
import pytest
from helpers import reference

from nextloc_min import Model, Tracker

pd, pl, pa = map(pytest.importorskip, ("pandas", "polars", "pyarrow"))

LARGE_ID = 2**53 + 1
VALUES = [None, LARGE_ID, LARGE_ID + 2]
DECIMALS = [value and Decimal(value) for value in VALUES]
COLUMNS = {
    "pandas": pd.Series(VALUES, dtype="Int64"),
    "pandas_array": pd.array(VALUES, dtype="UInt64"),
    "pandas_arrow": pd.Series(VALUES, dtype="int64[pyarrow]"),
    "categorical": pd.Series(pd.Categorical.from_codes([-1, 0, 1], VALUES[1:])),
    "polars": pl.Series(VALUES),
    "polars_int128": pl.Series(VALUES, dtype=pl.Int128),
    "polars_decimal": pl.Series(DECIMALS),
    "arrow": pa.array(VALUES),
    "arrow_chunked": pa.chunked_array([VALUES]),
    "arrow_dictionary": pa.array(VALUES).dictionary_encode(),
}


@pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
def test_a_column_with_a_null_is_exact(compact, column):
    assert compact.predict(column) == compact.predict(VALUES)
    tracker = Tracker(compact)
    tracker.update_batch(["a"] * 3, column, [0, 3600, 7200])
    tracker.update_batch(column[1:], [10001, 10002], [7200, 7200])
    assert tracker.window("a") == VALUES[1:] and list(tracker) == ["a", *VALUES[1:]]
    assert tracker.predict_batch(column, 1).locations[:, 0].tolist() == [None, 10001, 10002]


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"a": [1.0, 2.0], "b": VALUES[1:]}),
        pl.DataFrame({"a": [None, 2], "b": VALUES[1:]}),
        pl.DataFrame({"a": [1, 2], "b": VALUES[1:]}).cast(pl.Int128),
        pa.table({"a": [None, 2], "b": VALUES[1:]}),
    ],
)
def test_a_frame_of_windows_is_exact(compact, frame):
    assert compact.predict_batch(frame, 1).locations[:, 0].tolist() == VALUES[1:]


def test_an_integer_beyond_64_bits_is_text(compact):
    assert compact.predict(pl.Series([2**70], dtype=pl.Int128)) == compact.predict([str(2**70)])


def test_a_float32_id_that_may_be_rounded_is_refused_in_any_container(compact):
    data = reference.create_model_data(ids=["1:1", "1:2"])
    data.header["conventions"]["columns"] = {"location": ["lac", "cell"]}
    model, ids = Model(data), np.array([2**24], np.float32)
    frame = pd.DataFrame({"lac": [1], "cell": ids})
    for call in (
        lambda: model.predict(np.ma.masked_array(ids)),
        lambda: model.predict(pd.Series(ids, dtype="Float32")),
        lambda: compact.predict_batch(frame),
        lambda: Tracker(model).update_batch(["a"], frame),
        lambda: Tracker(model).update_batch(["a"], np.stack([ids, ids], 1)),
    ):
        with pytest.raises(ValueError, match="float32 is not an exact id"):
            call()
    tracker = Tracker(model)
    tracker.update_batch(["a"], pl.DataFrame({"lac": [1.0], "cell": [LARGE_ID]}))
    assert tracker.window("a") == [f"1:{LARGE_ID}"]


@pytest.mark.parametrize(
    "positions",
    [
        pd.DataFrame({"lat": [41.1, None], "lon": [-8.6, None]}, dtype="Float64"),
        pd.DataFrame({"lat": [41.1, pd.NA], "lon": [-8.6, -8.6]}),
        pd.Series([(41.1, -8.6), pd.NA]),
        [(41.1, -8.6), pd.NA],
        np.ma.masked_array([(41.1, -8.6), (50, 9)], [(0, 0), (1, 1)]),
    ],
)
def test_a_null_position_is_missing(compact, positions):
    actual, expected = Tracker(compact), Tracker(compact)
    actual.update_batch(["a", "a"], ["p", "q"], [0, 1], positions)
    expected.update_batch(["a", "a"], ["p", "q"], [0, 1], [(41.1, -8.6), None])
    assert actual.__getstate__() == expected.__getstate__()
    assert actual.update("a", "r", 2, pd.NA)
