"""Data given from Python, and its other forms."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from throughput.data.arrays import convert, from_arrays, table_of
from throughput.data.encode import encode
from throughput.errors import InputError
from throughput.records.experiment import DataSpec

SPEC = DataSpec()
Y = [0, 1] * 3
CSV = "price,city,y\n" + "1,Oslo,0\n,Bern,1\n5,Oslo,0\n" * 2 + "9,Oslo,\n"


def encoded(X, y):
    return encode(table_of(X, y, SPEC), SPEC)


def test_the_users_own_objects_are_kept():
    frame = pd.DataFrame({"a": range(6), "b": list("uvuvuv")})
    data = from_arrays(frame, ["NA", "EU"] * 3, SPEC)
    assert data.X is frame
    assert (data.y.tolist(), data.summary.classes) == (["NA", "EU"] * 3, 2)
    assert [column.type for column in data.summary.columns] == ["number", "categorical"]


def test_rows_without_a_label_are_dropped_and_the_rest_stay_numbers():
    X, y = np.arange(7)[:, None], [10, 9, None, 10, 9, 10, 9]
    data = from_arrays(X, y, SPEC)
    assert data.X[:, 0].tolist() == [0, 1, 3, 4, 5, 6]
    assert (data.y.dtype.kind, data.summary.dropped_rows) == ("i", 1)
    result = encoded(X, y)
    assert result.y.tolist() == [1, 0] * 3
    assert result.summary.notes == ("Dropped 1 row with no target.",)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: [f"text {n}"] * 6,
        lambda n: [{"word": n}] * 6,
        lambda n: pd.DataFrame({"tokens": [[n, 2]] * 6}),
        lambda n: np.full((6, 2, 2), n),
        lambda n: sparse.coo_array(np.full((6, 2), n)),
    ],
)
def test_any_kind_of_x_has_a_fingerprint_of_its_values(make):
    a, b, c = (from_arrays(make(n), Y, SPEC).summary.fingerprint for n in (1, 1, 2))
    assert a == b != c


def test_an_unsorted_sparse_matrix_is_sorted_in_a_copy():
    X = sparse.csr_matrix(([1.0, 2.0] * 6, [1, 0] * 6, range(0, 13, 2)))
    assert from_arrays(X, Y, SPEC).X.indices.tolist() == [0, 1] * 6
    assert X.indices.tolist() == [1, 0] * 6


@pytest.mark.parametrize(
    ("X", "y", "expected"),
    [
        ([], None, "X has no rows"),
        ([[1], [1, 2]], None, "differ in length"),
        (np.ones((6, 1)), [0, 1], "X has 6 rows"),
        (np.ones((6, 1)), None, "needs y"),
        (np.ones(6), Y, "needs rows and columns"),
        (pd.DataFrame({"a": [*"12345", "oops"]}), Y, r'(?s)data row 6: "oops".*astype'),
    ],
)
def test_arrays_that_cannot_be_used_are_refused(X, y, expected):
    with pytest.raises(InputError, match=expected):
        encoded(X, y)


def test_a_frame_is_encoded_by_what_its_columns_hold():
    frame = pd.DataFrame(
        {
            "decimal": [Decimal("1.5"), None],
            "nullable": pd.array([None, 3], "Int64"),
            "flag": [True, None],
            "day": pd.to_datetime(["1970-01-03", None]),
            "wait": pd.to_timedelta(["12h", None]),
            "code": pd.Categorical([7, 8]),
        }
    )
    X = encoded(pd.concat([frame] * 3), Y).X.toarray()
    nan = np.nan
    np.testing.assert_array_equal(X[:2], [[1.5, nan, 1, 2, 0.5, 1, 0], [nan, 3, *[nan] * 3, 0, 1]])


def test_an_array_of_mixed_objects_is_encoded():
    data = from_arrays(np.array([[1.5, "u"], [2, "v"]] * 3, object), Y, SPEC)
    assert convert(data, "encoded", 2**30).X.toarray().tolist() == [[1.5, 1, 0], [2, 0, 1]] * 3


def test_encoding_native_categories_keeps_the_files_names_and_notes(load):
    summary = convert(load(CSV, categorical="native"), "encoded", 2**30).summary
    assert [(c.name, c.features) for c in summary.columns] == [("price", 1), ("city", 2)]
    assert (summary.dropped_rows, len(summary.notes)) == (1, 2)


def test_dense_and_filled_forms_keep_the_other_values(load):
    data = load(CSV)
    expected = [[1, 0, 1], [3, 1, 0], [5, 0, 1]] * 2
    assert convert(data, "filled", 2**30).X.toarray().tolist() == expected
    assert convert(convert(data, "dense", 2**30), "filled", 2**30).X.tolist() == expected
    with pytest.raises(InputError, match="too large for memory"):
        convert(data, "dense", 10)


def test_a_frames_whole_numbers_are_filled_with_their_mean():
    frame = pd.DataFrame({"a": pd.array([1, 2, None] * 2, "Int64"), "b": np.nan, "c": "u"})
    filled = convert(from_arrays(frame, Y, SPEC), "filled", 2**30).X
    assert filled.iloc[2].tolist() == [1.5, 0, "u"]
