"""Parquet, libsvm, the built-in data, and the choice between them."""

import subprocess
import sys
from pathlib import Path

import duckdb
import numpy as np
import pytest
from support.loading import load_data

from throughput.errors import InputError
from throughput.records.experiment import DataSpec, Synthetic

LIBSVM = "# a comment\n" + "-1 1:0.5 3:2\n+1 2:1\n" * 3


@pytest.fixture
def parquet(tmp_path):
    """Return the bytes of a Parquet file whose six rows are SQL expressions of `i`."""

    def parquet(columns):
        path = tmp_path / "written.parquet"
        with duckdb.connect() as database:
            database.sql(f"SELECT {columns} FROM range(6) t(i)").write_parquet(str(path))
        return path.read_bytes()

    return parquet


def test_parquet_gives_the_same_data_as_csv(load, parquet):
    content = parquet(
        """i / 4 "it's ""a\"\"", ['u', NULL][i % 2 + 1] b, i < 2 c, DATE '2024-01-01' + i::INT d,
        i * 9 __index_level_0__, i % 2 + 1 y"""
    )
    text = "a,b,c,d,y\n" + "".join(
        f"{i / 4},{'' if i % 2 else 'u'},{i < 2},2024-01-0{i + 1},{i % 2 + 1}\n" for i in range(6)
    )
    summary = load(content, path="données [1]*").summary
    assert summary.fingerprint == load(text).summary.fingerprint
    assert [(column.name, column.type) for column in summary.columns] == [
        ('it\'s "a"', "number"),
        ("b", "categorical"),
        ("c", "boolean"),
        ("d", "date"),
    ]


def test_parquet_types_keep_their_values(load, parquet):
    content = parquet(
        """1.25::DECIMAL(4, 2) a, 'nan'::FLOAT b, -999 c, TIMESTAMPTZ '1970-01-02 14:00:00+02' d,
        TIME '06:00:00' e, INTERVAL 2 MINUTE f, '1,5' g, [i] h, i % 2 = 1 y"""
    )
    data = load(content, missing=("-999",), decimal=",", drop=("h",))
    np.testing.assert_array_equal(data.X[0], [1.25, np.nan, np.nan, 1.5, 0.25, 120, 1.5])
    assert data.y.tolist() == [0, 1] * 3


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("pandas.parquet", ["wait", "shop", "price"]),
        ("dask.parquet", ["wait", "shop", "price"]),
        ("hive", ["wait", "price", "shop"]),
    ],
)
def test_parquet_as_pandas_and_dask_write_it(name, columns):
    spec = DataSpec(path=name, target="y", categorical="native")
    data = load_data(spec, Path(__file__).parents[1] / "fixtures/parquet", 2**33)
    assert [column.name for column in data.summary.columns] == columns
    frame = data.X.set_axis(columns, axis=1).sort_values("price")
    np.testing.assert_array_equal(frame.wait, [90, 1.5, np.nan] * 4)
    assert frame.shop.tolist() == [0, 1, 2] * 4


def test_a_folder_gives_each_parquet_file_once_or_names_the_doubt(tmp_path):
    (folder := tmp_path / "rate=0.1/data").mkdir(parents=True)
    content = (Path(__file__).parents[1] / "fixtures/parquet/pandas.parquet").read_bytes()
    for name in ("0.parquet", "1.pq", "2.PARQUET", "_SUCCESS", ".0.parquet.crc"):
        (folder / name).write_bytes(content)
    spec = DataSpec(path=str(folder), target="y")
    summary = load_data(spec, tmp_path, 2**33).summary
    assert (summary.rows, len(summary.columns)) == (36, 3)
    (folder / "0.parquet.bak").write_bytes(content)
    with pytest.raises(InputError, match=r"holds 0\.parquet\.bak"):
        load_data(spec, tmp_path, 2**33)


def test_parquet_that_cannot_be_used_is_refused(refusal, parquet):
    content = parquet("[i] a, i b, i % 2 y")
    assert 'set drop = ["a"]' in refusal(content)
    assert "data.separator: this does not apply to Parquet" in refusal(content, separator=";")
    assert "check that it is whole" in refusal(content[:-20])


def test_libsvm_is_known_by_its_content(load):
    data = load(LIBSVM, path="train.txt", target=None)
    assert data.X.toarray().tolist() == [[0.5, 0, 2], [0, 1, 0]] * 3
    assert (data.y.tolist(), data.summary.task) == ([0, 1] * 3, "binary")
    assert data.X.indices.dtype == np.int32


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        (LIBSVM + "1 3:1 2:1\n", {}, "in rising order"),
        (LIBSVM + "1 2:inf\n", {}, "data row 7 has a value too large"),
        (LIBSVM + "1 2000000000:1\n", {}, "the limit is 50,000,000"),
        ("2 qid:1 1:0.5\n0 qid:1 2:1\n" * 3, {}, "qid: marks data for ranking"),
        (LIBSVM, {"drop": (1,)}, "data.drop: this does not apply to libsvm"),
        ("0\n1\n" * 3, {"format": "libsvm"}, "no index:value pairs"),
    ],
)
def test_libsvm_that_cannot_be_used_is_refused(refusal, content, options, expected):
    assert expected in refusal(content, **options)


def test_the_flights_are_the_default(tmp_path):
    data = load_data(DataSpec(), tmp_path, 2**33)
    assert (data.X.shape, data.summary.task, data.y.sum()) == ((100_000, 173), "binary", 22_075)
    assert data.summary.notes == ()


@pytest.mark.parametrize(("task", "classes"), [(None, 2), ("multiclass", 5), ("regression", None)])
def test_synthetic_data_is_the_same_every_time(tmp_path, task, classes):
    spec = DataSpec(synthetic=Synthetic(100, 3), task=task)
    first, second = (load_data(spec, tmp_path, 2**33) for _ in range(2))
    assert (first.X.shape, first.summary.classes) == ((100, 3), classes)
    assert len(set(first.y)) == (classes or 100)
    assert first.summary == second.summary


def test_built_in_data_does_not_import_duckdb():
    code = """
import pathlib, sys
from throughput.data.encode import encode
from throughput.data.load import load_table
from throughput.records.experiment import DataSpec, Synthetic
for spec in DataSpec(), DataSpec(synthetic=Synthetic(20, 2)):
    encode(load_table(spec, pathlib.Path(), 2**33), spec)
print("duckdb" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (DataSpec(builtin="flights", path="a.csv"), "builtin and path are both set"),
        (DataSpec(separator=";"), "data.separator: this does not apply to builtin"),
        (DataSpec(synthetic=Synthetic(10**9, 100)), "use fewer rows or features"),
        (DataSpec(path="absent.csv"), "absent.csv: No such file"),
        (DataSpec(path="."), "holds no Parquet file"),
        (DataSpec(path="/dev/null"), "not a regular file"),
    ],
)
def test_a_source_that_cannot_be_loaded_is_refused(tmp_path, spec, expected):
    with pytest.raises(InputError, match=expected):
        load_data(spec, tmp_path, 2**33)
