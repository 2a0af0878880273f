"""What a column's cells are taken for, and which task a target poses."""

from datetime import date

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from throughput.data.cells import read_column
from throughput.errors import InputError
from throughput.records.experiment import DataSpec

NAN = np.nan
JAN_31 = (date(2024, 1, 31) - date(1970, 1, 1)).days
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=30)


def read(cells, **options):
    return read_column("a", ["\0".join(cells)], DataSpec(**options))


def table(a, y):
    return "a;y\n" + "".join(f"{cell};{label}\n" for cell, label in zip(a, y, strict=True))


@pytest.mark.parametrize(
    ("cells", "options", "kind", "values"),
    [
        (["1", "−2.5", "1e3", "?", "-", "N/A"], {}, "number", [1, -2.5, 1000, NAN, NAN, NAN]),
        (["1,234.5", "12,34,567", "8"], {"thousands": ","}, "number", [1234.5, 1234567, 8]),
        (["1\xa0234,5", "0,5"], {"thousands": " ", "decimal": ","}, "number", [1234.5, 0.5]),
        (["1", "2", "unknown"], {"missing": ("unknown",)}, "number", [1, 2, NAN]),
        (["True", "FALSE", ""], {}, "boolean", [1, 0, NAN]),
        (["N", "Y", "T"], {}, "categorical", [0, 2, 1]),
        (["New York", "New\xa0York ", "None", "NA"], {}, "categorical", [0, 0, 1, -1]),
        (["10.0.0.1", "10.0.0.2"], {}, "categorical", [0, 1]),
        (["1.0.10", "1.2.10"], {}, "categorical", [0, 1]),
        (["36 months", "60 months"], {}, "categorical", [0, 1]),
        (["2024-01-31", "2024-01-31T14:00:00+02:00"], {}, "date", [JAN_31, JAN_31 + 0.5]),
        (["01/02/2024", "31/01/2024"], {}, "date", [JAN_31 + 1, JAN_31]),
        (["2/1/2024 6:00 PM", "1/31/2024 12:00 AM"], {}, "date", [JAN_31 + 1.75, JAN_31]),
        (["01.02.24"], {"date_format": "%d.%m.%y"}, "date", [JAN_31 + 1]),
        (["3 Feb 2024 03:00:00", "31 Jan 2024"], {}, "date", [JAN_31 + 3.125, JAN_31]),
        (["1 May 2024", "31 Jan 2024", "1 Sept 2024"], {}, "date", JAN_31 + np.array([91, 0, 214])),
        (["01-MAY-2024", "Jan 31, 2024"], {}, "date", [JAN_31 + 91, JAN_31]),
        (
            ["2024-01-31 14:00:00 UTC+02:00", "2024-01-31 2:00 GMT+2"],
            {},
            "date",
            [JAN_31 + 0.5, JAN_31],
        ),
        (["06:00", "18:00", "12:00 AM", "6:00 pm"], {}, "date", [0.25, 0.75, 0, 0.75]),
        (["0:59:24", "1:12:00"], {}, "date", [0.04125, 0.05]),
        (["3,209.26", "12"], {}, "number", [3209.26, 12]),
        (["3.209,26", "12"], {}, "number", [3209.26, 12]),
        (["3 209,26", "1\u202f000"], {}, "number", [3209.26, 1000]),
        (["1,234,567", "1,200"], {}, "number", [1234567, 1200]),
        (["007", "07", "7"], {}, "categorical", [0, 1, 2]),
        (["01", "02", "12"], {}, "number", [1, 2, 12]),
        (["9007199254740993", "9007199254740992"], {}, "categorical", [1, 0]),
        (["DE", "NA", "US", ""], {}, "categorical", [0, 1, 2, -1]),
    ],
)
def test_cells_are_read_as_their_type(cells, options, kind, values):
    column = read(cells, **options)
    assert column.type == kind
    np.testing.assert_array_equal(column.array, values)


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["1", "2", "oops"], {}, ['column "a", data row 3: "oops"', 'missing = ["oops"]']),
        (["unknown"] * 50 + [*map(str, range(30))], {}, ['missing = ["unknown"]']),
        (["1,234", "5"], {}, ['thousands = "," or decimal = ","']),
        (["950", "1.200", "12.500"], {}, ['thousands = "." or decimal = "."']),
        (["1.5", "2,5", "3.5"], {}, ['data row 2: "2,5" is not a plain number']),
        (["59:59", "1:00:01"], {}, ['"59:59" may be hours or minutes']),
        (["1,25", "2,50"], {"thousands": ","}, ['"1,25" is not a plain number']),
        (["$5", "$6.50"], {}, ["save the column as plain numbers", 'text = ["a"]']),
        ([f"{n} kg" for n in range(30)], {}, ["save the column as plain numbers"]),
        (["01/02/2024", "03/04/2024"], {}, ['date_format = "%d/%m/%Y" or "%m/%d/%Y"']),
        (["31/01/55"], {}, ['date_format = "%d/%m/%y"', "1969 to 2068"]),
        (["2024-01-31", "2024-02-01", "soon"], {}, ['data row 3: "soon" is not a date']),
        (["10:00", "11:00", "noon"], {}, ['data row 3: "noon" is not a time']),
        (["x"], {"date_format": "%Q"}, ["date_format:"]),
    ],
)
def test_cells_that_would_be_misread_are_refused(cells, options, expected):
    with pytest.raises(InputError) as caught:
        read(cells, **options)
    assert [part for part in expected if part not in str(caught.value)] == []


@seeded
@given(
    st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=8),
    st.sampled_from([",.", ".,", " ,", "'."]),
)
def test_grouped_numbers_are_read_back(cents, marks):
    cells = [f"{n / 100:,.2f}".translate(str.maketrans(",.", marks)) for n in cents]
    column = read(cells, thousands=marks[0], decimal=marks[1])
    assert column.array.tolist() == pytest.approx([n / 100 for n in cents], rel=1e-14)


@seeded
@given(
    st.lists(st.dates(date(1970, 1, 1), date(2060, 1, 1)), min_size=1, max_size=4),
    st.sampled_from(["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%m-%d-%y", "%Y/%m/%d", "%b %d, %Y"]),
)
def test_dates_are_read_right_or_their_format_is_offered(dates, form):
    cells = [day.strftime(form) for day in dates]
    try:
        column = read(cells)
    except InputError as error:
        assert ("date_format" if "%y" in form else f'"{form}"') in str(error)
        column = read(cells, date_format=form)
    assert column.array.tolist() == [(day - date(1970, 1, 1)).days for day in dates]


@pytest.mark.parametrize(
    ("cells", "options", "rows"),
    [
        (["1_2", "1_3"], {}, [[1, 0], [0, 1]]),
        (["007", "7"], {"text": ("a",)}, [[1, 0], [0, 1]]),
        (["EU", "NA"], {"text": ("a",)}, [[1, 0], [0, 1]]),
        (["-999.0", "2"], {"missing": ("-999",)}, [[NAN], [2]]),
        (["-9,9", "2,5"], {"missing": ("-9,9",)}, [[NAN], [2.5]]),
        (["inf", "2"], {"missing": ("inf",)}, [[NAN], [2]]),
        (["20240131", "20240201"], {"date_format": "%Y%m%d"}, [[JAN_31], [JAN_31 + 1]]),
    ],
)
def test_options_settle_a_column_of_a_file(load, cells, options, rows):
    X = load(table(cells * 3, [0, 1] * 3), **options).X
    np.testing.assert_array_equal(X if isinstance(X, np.ndarray) else X.toarray(), rows * 3)


@pytest.mark.skipif(pd.__version__ < "3", reason="pandas 2 has no dates after 2262")
def test_dates_that_stand_for_never_are_read():
    assert read(["9999-12-31", "1970-01-02"]).array[1] == 1


def test_infinity_is_refused(refusal):
    assert 'column "a", data row 2: inf' in refusal(table([1, "inf"] * 3, [0, 1] * 3))


@pytest.mark.parametrize(
    ("labels", "given_task", "task", "y"),
    [
        (["stay", "churn"] * 3, None, "binary", [1, 0] * 3),
        (["DE", "NA", "US"] * 2, None, "multiclass", [0, 1, 2] * 2),
        (["007", "07", "7"] * 2, None, "multiclass", [0, 1, 2] * 2),
        ([-1, 1] * 3, None, "binary", [0, 1] * 3),
        ([10, 3, 9] * 2, None, "multiclass", [2, 0, 1] * 2),
        ([10, 3, 9] * 2, "regression", "regression", [10, 3, 9] * 2),
        ([0.5, 1, 2] * 2, None, "regression", [0.5, 1, 2] * 2),
        ([*range(21)] * 2, None, "regression", [*range(21)] * 2),
        ([*range(1, 22)] * 2, "multiclass", "multiclass", [*range(21)] * 2),
    ],
)
def test_the_task_follows_from_the_target(load, labels, given_task, task, y):
    data = load(table([7] * len(labels), labels), task=given_task)
    assert (data.summary.task, data.y.tolist()) == (task, y)
    assert data.summary.classes == (None if task == "regression" else len(set(y)))


@pytest.mark.parametrize(
    ("labels", "task", "expected"),
    [
        (["ok"] * 6, None, "only one class"),
        ([0, 1, "", "", "", ""], None, "a value in 2 rows"),
        (["buy", "BUY"] * 3, None, "only in case"),
        (["spam", "spam", "Spam", "ham"] * 2, None, '"Spam" differs from "spam" only in case'),
        (["Europe", "Asia", "NA"] * 2, None, 'may be a class; if it means "no value", set missing'),
        (["a", "b"] * 3, "regression", "is text"),
        ([1, 2, 3] * 2, "binary", 'use task = "multiclass"'),
        ([f"name{n}" for n in range(30)], None, "30 classes in 30 rows"),
    ],
)
def test_a_target_that_poses_no_task_is_refused(refusal, labels, task, expected):
    assert expected in refusal(table([7] * len(labels), labels), task=task)


@pytest.mark.parametrize(
    ("a", "y", "expected"),
    [
        (range(30), [0, 1] * 15, 'Leave it out with drop = ["a"].'),
        ([f"user{n}" for n in range(30)], [0, 1] * 15, '"a" looks like an id'),
    ],
)
def test_likely_mistakes_get_a_note(load, a, y, expected):
    (note,) = load(table(a, y)).summary.notes
    assert expected in note


def test_distinct_measurements_are_not_taken_for_an_id(load):
    assert load(table([n * 7919 % 1009 for n in range(30)], [0, 1] * 15)).summary.notes == ()
