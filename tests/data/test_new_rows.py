"""New rows get the types of the training rows, or an error that names the column and the row."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from throughput import InputError
from throughput.data.new_rows import as_trained, trained_columns

PARIS = pd.Series(pd.to_datetime(["2024-01-31 18:00"])).dt.tz_localize("Europe/Paris")
PLAIN = PARIS.dt.tz_localize(None)


def objects(*values):
    return pd.Series(values, dtype=object)


def converted(trained, new):
    columns = trained_columns(pd.DataFrame({"a": trained}))
    frame = pd.DataFrame({"a": new})
    return as_trained(frame.set_axis([7] * len(frame)), columns)["a"].reset_index(drop=True)


@pytest.mark.parametrize(
    ("trained", "new", "expected"),
    [
        ([1, 2], [3.0], [3]),
        ([1, 2], [3.5, np.nan], [3.5, np.nan]),
        (np.int8([1]), [300], [300.0]),
        ([1.5], ["2.5", "NA", None], [2.5, np.nan, np.nan]),
        ([True], ["FALSE", "true"], [False, True]),
        (["007", "010"], [10, 7, 3], ["010", "007", "3"]),
        (["true", "false"], [True], ["true"]),
        (pd.Categorical([12, 1]), [1.0, np.nan], pd.Categorical([1, None], [1, 12])),
        (pd.Categorical([12, 1]), [5, 1], pd.Categorical([5, 1], [1, 12, 5])),
        (
            pd.Categorical(["a", "b"]),
            pd.Categorical(["b"], ["b", "a"]),
            pd.Categorical(["b"], ["a", "b"]),
        ),
        (pd.Categorical([1.1, 2.2]), np.float32([2.2]), pd.Categorical([2.2], [1.1, 2.2])),
        (pd.cut([1, 3], [0, 2, 4]), ["(2, 4]"], pd.cut([3], [0, 2, 4])),
        (objects("1", "2"), objects(2), objects("2")),
        (objects("a", None), ["a", np.nan], objects("a", None)),
        (objects(True, np.nan), objects("False", None), objects(False, np.nan)),
        (objects(1, 2), ["2"], objects(2)),
        (PLAIN.dt.date, ["2024-01-31"], PLAIN.dt.date),
        (PLAIN.dt.date, PLAIN.dt.normalize(), PLAIN.dt.date),
        (PLAIN.dt.to_period("M"), ["2024-01"], PLAIN.dt.to_period("M")),
        ([np.nan], ["a note"], ["a note"]),
        (PARIS, ["2024-01-31T17:00Z"], PARIS),
        (PARIS, PARIS.dt.tz_convert("Asia/Tokyo"), PARIS),
        (PLAIN, ["2024-01-31 18:00"], PLAIN),
        (pd.to_timedelta(["1h"]), ["2h"], pd.to_timedelta(["2h"])),
    ],
)
def test_a_column_gets_the_type_that_it_had(trained, new, expected):
    pd.testing.assert_series_equal(converted(trained, new), pd.Series(expected, name="a"))


@pytest.mark.parametrize(
    ("trained", "new", "message"),
    [
        ([1.5], ["2", "two"], 'row 2: "two" is not a number'),
        ([1.5], PLAIN, "row 1: .* is not a number"),
        ([1], pd.array([2**60 + 1, None]), "row 1: .* would lose digits"),
        (objects(Decimal(1)), ["1"], "row 1: .* can't be converted"),
        (PLAIN.dt.to_period("M"), ["soon"], "row 1: .* can't be converted"),
        ([True], [1, 2], 'row 2: "2" is neither true nor false'),
        (["1.10", "1.2"], [1.2, 1.1], 'row 2: "1.1" was text in training'),
        (["7", "07"], [7], 'row 1: "7" was text in training'),
        (pd.Categorical(["s"], ordered=True), ["s", "xl"], 'row 2: "xl" has no place in the order'),
        (PLAIN, ["2024-01-31", "01/02/2024"], 'row 2: "01/02/2024" is not written as in 2024'),
        (PLAIN, [20240131], "row 1: .* is not written as in"),
        (PLAIN, PARIS, "row 1: this time has a time zone"),
        (PARIS, ["2024-01-31T17:00Z", "2024-01-31 18:00"], "row 2: this time has no time zone"),
    ],
)
def test_a_value_that_cannot_be_converted_is_named(trained, new, message):
    with pytest.raises(InputError, match=f'column "a", data {message}'):
        converted(trained, new)
