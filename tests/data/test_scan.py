"""DuckDB's reading of a large file against Python's own, on drawn files with drawn faults."""

import os
import random

import pytest

from throughput.data import delimited, scan, text
from throughput.data.load import joined, read_batches
from throughput.data.table import read_columns
from throughput.data.text_columns import Scanned, cells_of
from throughput.errors import InputError
from throughput.records.experiment import DataSpec

ROWS = 500
COLUMNS = {
    "whole": lambda draw: str(draw.randrange(-5, 50)),
    "fraction": lambda draw: f"{draw.gauss(0, 9):.2f}",
    "long": lambda draw: repr(draw.gauss(0, 1e-6)),
    "gappy": lambda draw: draw.choice(["", "NA", "1.5", "20"]),
    "word": lambda draw: draw.choice(["red", "dark green", "Łódź", "", "NA"]),
    "quoted": lambda draw: draw.choice(['"a,b;c"', '"say ""hi"""', '"two\nlines"', '""', "x"]),
    "date": lambda draw: f"2024-03-{draw.randrange(10, 30)}",
}
ODD_CELLS = [
    *("007", "+3", " 4", "4 ", "1_000", "nan", "-nan", "inf", "-inf", "1e400", "0x1f", ".5", "5."),
    *("12345678901234567", "-0", "1e3", "?", "12%", "oops", '"7"', ' "7"', '"7" ', '5" pipe'),
    *('"open', '"a"b', "\t", "−2", "\ufeff1", "1.200", "--5", "- 5", "1d2", "1f", "1 000"),
]
ODD_ROWS = [
    "",
    "{gaps}",
    "{header}",
    "{row}{separator}",
    "{row}{separator}9",
    "1",
    "  ",
    "Total{gaps}",
]


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Return a file's columns or its refusal, and whether DuckDB read any of it."""
    monkeypatch.setattr(text, "_PIECE_CHARACTERS", 500)
    monkeypatch.setattr(scan, "MAX_CHUNK_CHARACTERS", 8000)
    monkeypatch.setattr(delimited, "_SAMPLED_LINES", 100)
    monkeypatch.setattr(scan, "TAIL_CHARACTERS", 300)

    def read(content, scans, keep_empty=False):
        monkeypatch.setattr(scan, "MIN_SCANNED_CHARACTERS", 1000 if scans else 10**9)
        (tmp_path / "a.csv").write_text(content, "utf-8")
        was_scanned = False
        try:
            batches = read_batches(
                tmp_path / "a.csv", DataSpec(), "y".__eq__, keep_empty=keep_empty
            )
            raw = joined(batches)
            was_scanned = isinstance(raw.columns[0][0], Scanned)
            columns = read_columns(raw, dict.fromkeys(range(len(raw.names)))).values()
        except InputError as error:
            return str(error), was_scanned
        typed = [(own.type, own.array.tobytes(), own.levels, own.decimal) for own in columns]
        return (raw.names, typed, cells_of(raw.columns[0])), was_scanned

    return read


def drawn_file(draw, odd_cell=None, odd_row=None):
    separator = draw.choice(",;\t|")
    kinds = [draw.choice(["whole", "fraction"]), *draw.choices(list(COLUMNS), k=3)]
    rows = [[COLUMNS[kind](draw) for kind in kinds] for _ in range(ROWS)]
    if separator == ";" and draw.random() < 0.5:
        rows = [[cell.replace(".", ",") for cell in row] for row in rows]
    # That is below the lines from which the form of the file is learned.
    place = draw.randrange(110, ROWS - 100)
    if odd_cell:
        rows[place][0] = odd_cell
    joint = separator + ("" if "quoted" in kinds else draw.choice(["", "", " "]))
    end = draw.choice(["", "", "", separator])
    header, *lines = (joint.join(row) + end for row in [["a", "b", "c", "y"], *rows])
    if odd_row is not None:
        parts = {"gaps": separator * 3, "header": header, "row": lines[0], "separator": separator}
        lines.insert(place, odd_row.format(**parts))
    return "\n".join([*draw.choice([[], ["A title", ""]]), header, *lines]) + "\n"


def test_ordinary_files_are_scanned_with_the_same_result(read):
    for seed in range(12):
        content = drawn_file(random.Random(seed))
        found, was_scanned = read(content, scans=True)
        assert found == read(content, scans=False)[0]
        assert was_scanned
        assert not isinstance(found, str)


@pytest.mark.parametrize("cell", ODD_CELLS)
def test_an_odd_cell_has_the_same_value_or_refusal(read, cell):
    for seed in range(int(os.environ.get("DRAWS", 1))):
        content = drawn_file(random.Random(f"{cell}{seed}"), odd_cell=cell)
        assert read(content, scans=True)[0] == read(content, scans=False)[0]


@pytest.mark.parametrize("keep_empty", [False, True])
@pytest.mark.parametrize("row", ODD_ROWS)
def test_an_odd_row_has_the_same_fate_and_line_number(read, row, keep_empty):
    content = drawn_file(random.Random(f"{row}{keep_empty}"), odd_row=row)
    assert read(content, True, keep_empty)[0] == read(content, False, keep_empty)[0]


def test_a_footer_is_refused_after_scanned_rows(read):
    refusal, _ = read("a,y\n" + "1,2\n" * 9000 + "Total,18000\n", scans=True)
    assert "looks like totals or a footer" in refusal


def test_blank_lines_at_the_end_add_no_row(read):
    (_, _, cells), was_scanned = read("a,y\n" + "1,2\n" * 9000 + "\n" * 2000, scans=True)
    assert (len(cells), was_scanned) == (9000, True)
