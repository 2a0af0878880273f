"""Delimited files as people save them."""

import bz2
import csv
import gzip
import io
import lzma
import subprocess
import tomllib
import zipfile

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from throughput.cli.options import _as_options
from throughput.data.remedies import Setting
from throughput.reporting.terminal import printable

HEADER = "price,city,y\n"
ROWS = "1.5,Zürich,no\n-2,Oslo,yes\n0,Zürich,no\n,Oslo,yes\n4.25,,no\n7,Oslo,yes\n"
CLEAN = HEADER + ROWS
MATRIX = [[1.5, 0, 1], [-2, 1, 0], [0, 0, 1], [np.nan, 1, 0], [4.25, 0, 0], [7, 1, 0]]
LABELS = [0, 1, 0, 1, 0, 1]


def zipped(**files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return buffer.getvalue()


SAME = {
    "semicolons": (CLEAN.replace(",", ";"), {}),
    "tabs": (CLEAN.replace(",", "\t"), {}),
    "bars": (CLEAN.replace(",", "|"), {}),
    "given separator": (CLEAN.replace(",", ":"), {"separator": ":"}),
    "separator line": ("sep=;\n" + CLEAN.replace(",", ";"), {}),
    "decimal commas": (CLEAN.replace(",", ";").replace(".", ","), {}),
    "bom": (CLEAN.encode("utf-8-sig"), {}),
    "utf-16": (CLEAN.encode("utf-16"), {}),
    "cp1252": (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
    "title": ("Sales, by y\n\ny\n" + CLEAN, {}),
    "notes": ('Source;"shop\ntarget;y\n' + CLEAN.replace(",", ";"), {}),
    "line breaks in a name": (CLEAN.replace("price", '"price\nin\r\nnew\nmoney"'), {}),
    "given encoding": (CLEAN.encode("utf-16-le"), {"encoding": "utf-16-le"}),
    "crlf": (CLEAN.replace("\n", "\r\n"), {}),
    "no last newline": (CLEAN.rstrip(), {}),
    "blank rows": ("\n" + CLEAN.replace("\n", "\n\n,,\n  \n"), {}),
    "spaces": (CLEAN.replace(",", " , "), {}),
    "spaces before quotes": (CLEAN.replace(",Oslo", ',   "Oslo" ', 1), {}),
    "separator ends lines": (CLEAN.replace("\n", ",\n"), {}),
    "minus zero": (CLEAN.replace("\n0,", "\n-0.00,"), {}),
    "decomposed accent": (CLEAN.replace("ü", "u\u0308", 1), {}),
    "target's case": (CLEAN, {"target": " Y"}),
    "target's number": (CLEAN, {"target": 3}),
    "skipped title": ("Sales\n\n" + CLEAN, {"skip_rows": 2}),
    "no header": (ROWS, {"header": False, "target": 3}),
    "gzip": (gzip.compress(CLEAN.encode()), {"path": "a.csv.gz"}),
    "bzip2": (bz2.compress(CLEAN.encode()), {"path": "a.csv.bz2"}),
    "xz": (lzma.compress(CLEAN.encode("utf-16")), {"path": "a.csv.xz"}),
    "zip": (zipped(**{"d/": "", "__MACOSX/._a": "\0", "d/a.csv": CLEAN}), {"path": "a.zip"}),
}

REFUSED = {
    "empty": ("", {}, "train.csv: the file is empty"),
    "header only": (HEADER, {}, "a header, but no rows"),
    "one column": ("y\n1\n2\n", {}, "the file has one column"),
    "title": ("Sales;\n\n" + CLEAN.replace(",", ";"), {"target": 3}, "set skip_rows"),
    "header in the middle": (ROWS + CLEAN, {}, "rows of data stand above the header"),
    "short row": (CLEAN + "1,no\n" + ROWS, {}, "line 8 (1,no) has 2 cells"),
    "cp1251": (CLEAN.replace("Zürich", "Москва").encode("cp1251"), {}, "encoding = "),
    "cp1250": (CLEAN.replace("Zürich", "Łódź").encode("cp1250"), {}, "encoding = "),
    "gbk": (CLEAN.replace("Zürich", "北京").encode("gbk"), {}, "encoding = "),
    "thousands in a TSV": ("a\ty\n" + "950\t0\n1.200\t1\n12.500\t1\n" * 2, {}, "thousands = "),
    "no header": (ROWS, {"target": 3}, "set header = false"),
    "header denied": (CLEAN, {"header": False, "target": 3}, "set header = true"),
    "units": (HEADER + "EUR,,\n" + ROWS, {}, "if that row holds units"),
    "header twice": (CLEAN + CLEAN, {}, "line 8 repeats the header"),
    "totals": (CLEAN + "Total,,\n", {}, 'the last row, "Total"'),
    "footer": (CLEAN + "(6 rows)\n", {}, "line 8 ((6 rows)) has 1 cells"),
    "open quote": (
        CLEAN + '1,"Oslo,no\n' + ROWS,
        {},
        "line 8 has a quote out of place, or one that is never closed",
    ),
    "stray quotes": (CLEAN + '1,"Os,no\n2,"Oslo",no\n', {}, "has a quote out of place"),
    "one cell more": (CLEAN + "1,5,Oslo,no\n", {}, "line 8 (1,5,Oslo,no) has 4 cells"),
    "two cells more": ("x\n" + CLEAN + "1,a,no,,9\n", {"skip_rows": 1}, "line 9 (1,a,no,,9) has"),
    "aligned": ("  a  y\n" + "  1  0\n 10  1\n" * 3, {}, "lined up with spaces"),
    "point or thousands": ("a;y\n" + "1.234;0\n2.500;1\n" * 3, {}, 'thousands = "." or decimal'),
    "no target": (CLEAN, {"target": None}, "choose from price, city, y"),
    "misspelt target": (CLEAN, {"target": "prize"}, 'did you mean "price"?'),
    "target out of range": (CLEAN, {"target": 4}, "they run from 1 to 3"),
    "target twice": (CLEAN.replace("city", "y"), {}, "columns 2 and 3 are all called"),
    "target dropped": (CLEAN, {"drop": ("y",)}, '"y" is the target'),
    "all dropped": (CLEAN, {"drop": (1, "City")}, "no column with values besides the target"),
    "unknown encoding": (CLEAN, {"encoding": "klingon"}, '"klingon" is not known'),
    "wrong encoding": (CLEAN.encode("cp1252"), {"encoding": "utf-8"}, "not text in utf-8"),
    "binary": (bytes(range(256)), {}, "this is not text"),
    "cut short": (gzip.compress(CLEAN.encode())[:-12], {"path": "a.gz"}, "read to its end"),
    "two files": (zipped(test=CLEAN, train=CLEAN), {"path": "a.zip"}, "holds 2 files"),
    "spreadsheet": (zipped(a=""), {"path": "a.xlsx"}, "the workbook can't be read"),
    "too large": (CLEAN, {"available_bytes": 200}, "too large for memory"),
    "unpacks too large": (
        gzip.compress(b"1,2,0\n" * 10**5),
        {"path": "a.gz", "available_bytes": 10**5},
        "too large for memory",
    ),
    "unpacks too large, with an encoding": (
        gzip.compress(b"a,b,y\n") + gzip.compress(b"1,2,0\n" * 10**6) * 5000,
        {"path": "a.gz", "encoding": "latin-1"},
        "too large for memory",
    ),
    "one endless line": (gzip.compress(b"1" * 10**7), {"path": "a.gz"}, "longer than 2 MB"),
    "too wide": ("y" + ",a" * 20_000 + "\n" + "1" + ",1" * 20_000, {}, "the limit is 20,000"),
}


def test_a_clean_file_gives_its_values(load):
    data = load(CLEAN)
    np.testing.assert_array_equal(data.X.toarray(), MATRIX)
    assert data.y.tolist() == LABELS
    assert [(c.name, c.type, c.features, c.missing) for c in data.summary.columns] == [
        ("price", "number", 1, 1),
        ("city", "categorical", 2, 1),
    ]
    assert data.X[2].nnz == 2  # The zero is stored, or xgboost would take it for missing.


@pytest.mark.parametrize(("content", "options"), SAME.values(), ids=SAME)
def test_another_spelling_gives_the_same_data(load, content, options):
    data = load(content, **options)
    np.testing.assert_array_equal(data.X.toarray(), MATRIX)
    assert (data.summary.fingerprint, data.summary.notes) == (load(CLEAN).summary.fingerprint, ())


@pytest.mark.parametrize(("content", "options", "expected"), REFUSED.values(), ids=REFUSED)
def test_a_doubtful_file_is_refused_with_its_cause(refusal, content, options, expected):
    assert expected in refusal(content, **options)


@pytest.mark.parametrize("change", [("1.5", "1.6"), ("7,Oslo", "7,Bern"), ("0,Zürich,no", "0,,no")])
def test_another_value_gives_another_fingerprint(load, change):
    assert load(CLEAN.replace(*change)).summary.fingerprint != load(CLEAN).summary.fingerprint


def test_rows_without_a_target_are_reported(load):
    summary = load(CLEAN + "3,Bern,\n3,Bern,NA\n").summary
    assert (summary.rows, summary.features, summary.dropped_rows) == (6, 3, 2)
    assert summary.notes == ("Dropped 2 rows with no target.",)


def test_a_wide_file_is_read(load):
    matrix = np.random.default_rng(0).integers(0, 800, (10, 10_000)) / 8
    rows = [[*(f"c{n}" for n in range(10_000)), "y"], *([*r, n % 2] for n, r in enumerate(matrix))]
    text = "".join(",".join(map(str, row)) + "\n" for row in rows)
    np.testing.assert_array_equal(load(text).X, matrix)


@pytest.mark.parametrize("name", ["", "Unnamed: 0"])
def test_a_saved_index_is_left_out(load, name):
    text = f"{name},x,y\n" + "".join(f"{n},0.5,{n // 3}\n" for n in range(6))
    assert load(text).X.tolist() == [[0.5]] * 6
    assert load(text, keep=(1,)).X[:, 0].tolist() == list(range(6))


@pytest.mark.parametrize("names", [",", "Unnamed: 0,Unnamed: 1"])
def test_every_level_of_a_saved_index_is_left_out(load, names):
    text = f"{names},x,y\n" + "".join(f"{n // 3},{n % 3},0.5,{n // 3}\n" for n in range(6))
    assert load(text).X.tolist() == [[0.5]] * 6


def test_spaces_after_a_quote_inside_a_cell_stay(load):
    text = "x,y\n" + '"say ""hi"" , bye" ,0\n"say ""hi"", bye",1\n' * 3
    assert load(text).X.shape == (6, 2)


def test_a_mark_in_the_first_row_of_data_is_not_taken_for_the_separator(load):
    text = "a;b,1,1\n" + "c,2,0\nc,3,1\n" * 3
    assert load(text, header=False, target=3).X.shape == (7, 3)


def test_one_message_has_every_option_that_is_needed_and_they_can_be_pasted(load, refusal):
    rows = '"1,200",1,5,2024-01-31,0\n"3,400",2,6,2024-02-01,1\n' * 3
    text = "a,b,c,d,y\n" + rows + 'tbd,unknown,"5"" pipe",C:\\soon,1\n'
    message = refusal(text, missing=("gone",))
    assert all(f'column "{name}"' in message for name in "abcd")
    options = tomllib.loads(message.partition("[data] needs:")[2])
    assert options["missing"] == ["gone", "tbd", "unknown", '5" pipe', "C:\\soon"]
    assert load(text, **options).X[:2, 0].tolist() == [1200, 3400]


@pytest.mark.parametrize("name", ["US$Price", 'size 5" pipe', "C:\\temp", "a\x1b[2J\x7f\x85b"])
def test_a_remedy_can_be_pasted_whatever_the_columns_name(name):
    setting = Setting("text", [name])
    assert tomllib.loads(printable(str(setting))) == {"text": [name]}
    echo = f"printf '%s\\n' {printable(_as_options(setting))}"
    assert subprocess.check_output(["bash", "-c", echo]).decode() == f"--text\n{name}\n"


def test_a_row_may_equal_a_header_of_numbers(load):
    assert load("0,1\n" + "0,1\n5,0\n" * 3, header=True, target="1").y.tolist() == [1, 0] * 3


def test_a_byte_far_into_a_file_that_is_not_unicode_is_noticed(refusal):
    text = "a,y\n" + f"{'u' * 100},0\n{'v' * 100},1\n" * 6000 + "é,1\n"
    assert "encoding = " in refusal(text.encode("cp1252"))


def test_a_row_may_be_longer_than_a_cell_can(load):
    cell = "x" * 70_000
    assert load("a,b,y\n" + f"{cell},{cell},0\nu,v,1\n" * 3).X.shape == (6, 4)


@pytest.mark.parametrize("name", ["mes données.csv", 'it\'s "x".csv', "t[r]ain*?.csv", "{a,b}::c"])
def test_a_path_is_taken_literally(load, tmp_path, name):
    (tmp_path / "train12.csv").write_text(CLEAN + ROWS, "utf-8")
    assert load(CLEAN, path=name).y.tolist() == LABELS


def test_names_and_cells_that_look_like_sql_are_only_text(load):
    sql = "x'); DROP TABLE cells; --"
    text = f'"a""b",{sql},y\n' + f"1,{sql},0\n$path,'',1\n" * 3
    data = load(text, missing=("$path", "') OR true --"), separator=",")
    assert [column.name for column in data.summary.columns] == ['a"b', sql]
    np.testing.assert_array_equal(data.X.toarray(), [[1, 0, 1], [np.nan, 1, 0]] * 3)


@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    rows=st.lists(
        st.tuples(
            st.floats(-1e6, 1e6, width=32),
            st.text("abé,;\t\"'\n ", max_size=6).map(lambda text: f"w{text}w"),
        ),
        min_size=6,
        max_size=12,
    ),
    separator=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_csv_writer_wrote_is_read_back(load, rows, separator, encoding, quoting):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator, quoting=quoting).writerows(
        [("número", "word", "y"), *((*row, index % 2) for index, row in enumerate(rows))]
    )
    data = load(buffer.getvalue().encode(encoding), categorical="native", decimal=".")
    words = [" ".join(word.split()) for _, word in rows]
    assert data.summary.columns[0].name == "número"
    assert data.X["f0"].tolist() == [number for number, _ in rows]
    assert data.X["f1"].tolist() == [sorted(set(words)).index(word) for word in words]


@pytest.mark.parametrize("size", [2_200_000, 3_000_000, 5_000_000])
@pytest.mark.parametrize("before", ["", CLEAN], ids=["first", "last"])
def test_a_line_past_the_limit_is_refused_wherever_it_is(refusal, before, size):
    assert "longer than 2 MB" in refusal(before + "x" * size + "\n" + ROWS)


def test_a_quote_that_holds_megabytes_of_lines_is_refused(refusal):
    assert "never closed" in refusal('"' + ("x" * 10_000 + "\n") * 300 + CLEAN)


def test_times_with_and_without_a_zone_are_not_mixed(refusal):
    rows = "".join(f"2024-01-0{day} 10:00{'Z' * (day > 1)},{day % 2}\n" for day in range(1, 9))
    assert 'row 1: "2024-01-01 10:00" has no time zone' in refusal("at,y\n" + rows)
