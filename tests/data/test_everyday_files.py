"""Workbooks, percentages, times with dots, headers of years, and the remedies that are offered."""

from datetime import date, datetime, time, timedelta
from io import BytesIO

import numpy as np
import openpyxl
import pytest

from throughput.data.cells import read_column
from throughput.data.remedies import UnclearData
from throughput.data.text_columns import column_of
from throughput.records.experiment import DataSpec

HEADER = ["size", "kind", "when", "at", "took", "ok", "y"]
ROWS = [
    [
        n / 3,
        f"k,{n % 2}",
        datetime(2024, 1, 1 + n, 6),
        time(n),
        timedelta(days=n + 1),
        n > 2,
        n * 1.5,
    ]
    for n in range(6)
]
AS_CSV = ",".join(HEADER) + "\n"
AS_CSV += "".join(
    f'{size!r},"{kind}",{when},{at},{took.total_seconds()},{ok},{y}\n'
    for size, kind, when, at, took, ok, y in ROWS
)


def workbook(hidden=(), **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in rows:
            sheet.append(row)
    book.save(file := BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (workbook(Data=[HEADER, *ROWS]), {}),
        (workbook(Data=[["Sales"], [], HEADER, *ROWS[:3], [], *ROWS[3:]]), {}),
        (workbook(Data=[HEADER, *ROWS], Lists=[["a"]], hidden=["Lists"]), {}),
        (workbook(Notes=[["Read me"]], Data=[HEADER, *ROWS]), {"sheet": "data"}),
    ],
    ids=["one sheet", "a title and a gap", "a hidden sheet", "a named sheet"],
)
def test_a_sheet_is_read_as_its_csv_file(load, content, options):
    found = load(content, path="train.xlsx", **options)
    assert found.summary.fingerprint == load(AS_CSV).summary.fingerprint


def test_several_sheets_need_a_name_and_the_largest_is_offered(refusal):
    content = workbook(Notes=[["Read me"]], Data=[HEADER, *ROWS])
    assert 'as in sheet = "Data"' in refusal(content, path="train.xlsx")
    assert 'none called "Dta"' in refusal(content, path="train.xlsx", sheet="Dta")
    assert "no sheet with data" in refusal(workbook(), path="train.xlsx")
    assert "data.sheet: this does not apply" in refusal(AS_CSV, sheet="Data")


def test_a_refused_row_has_its_number_in_the_sheet(refusal):
    content = workbook(Data=[[], ["two\nlines"], HEADER, *ROWS, HEADER, *ROWS])
    assert "line 10 repeats the header" in refusal(content, path="train.xlsx")


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["12%", "-0.37%", "0", "", "100 %"], [0.12, -0.0037, 0, np.nan, 1]),
        (["12,5%", "1.250,5%"], [0.125, 12.505]),
        (["18.00.00", "06.00.00"], [0.75, 0.25]),
    ],
)
def test_percentages_and_times_with_dots(cells, values):
    np.testing.assert_array_equal(read_column("a", column_of(cells), DataSpec()).array, values)


def test_a_number_among_percentages_is_refused(refusal):
    assert '"12" has no % sign' in refusal("a,y\n" + "5%,1\n7%,2\n12,3\n" * 2)


@pytest.mark.parametrize("titles", ["", "Source,An office\n\nUpdated,2021-03-01\n\n"])
def test_the_target_may_be_one_of_a_header_of_years(load, titles):
    rows = "".join(f"North,{n}.5,{n + 1}.5,{n + 2}.5\n" for n in range(9))
    data = load(f"{titles}Region,2018,2019,2020\n{rows}", target="2019")
    assert data.y.tolist() == [n + 1.5 for n in range(9)]


def table_of(*columns):
    rows = zip(*columns, range(len(columns[0])), strict=True)
    header = [*(f"c{number}" for number in range(len(columns))), "y"]
    return "".join(";".join(map(str, row)) + "\n" for row in [header, *rows])


def days_as(form):
    return [date(2004, 3, 1 + n % 12).strftime(form) for n in range(60)]


NUMBERS = [f"{n}.5" for n in range(60)]


@pytest.mark.parametrize(
    ("columns", "rounds"),
    [
        *(([days_as(form)], 1) for form in ("%d.%m.%y", "%m-%d-%y", "%d-%b-%y", "%d/%m/%Y")),
        ([["31/13/99", "32/01/99"] * 30], 1),
        ([[*NUMBERS[:-3], "x" * 5000, "y" * 5000, "z"]], 1),
        ([[*NUMBERS[:35], *(f"note {n}" for n in range(25))]], 1),
        ([[*NUMBERS[:-1], f"word {n}"] for n in range(30)], 1),
        ([days_as("%d.%m.%y"), days_as("%d/%m/%Y")], 2),
        ([[*NUMBERS[:-10], *(f"word {n} of {m}" for m in range(10))] for n in range(5)], 2),
    ],
)
def test_a_refusal_is_short_and_its_remedies_get_the_file_read(load, columns, rounds):
    options = {}
    for _ in range(rounds):
        with pytest.raises(UnclearData) as caught:
            load(table_of(*columns), **options)
        assert len(str(caught.value)) < 3000
        options |= dict(caught.value.needed)
    assert load(table_of(*columns), **options).summary.rows == 60
