from pathlib import Path

import numpy as np
import pytest

from throughput.errors import InputError
from throughput.experiment.read import read_file, read_mapping
from throughput.experiment.schema import validate


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "xgb.toml"
    path.write_text('name = "Größe – €"\n[workload]\nkind = "xgboost"\n', encoding, newline=newline)
    assert read_file(path) == {"name": "Größe – €", "workload": {"kind": "xgboost"}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\nname = “xgb”".encode(), "line 2.*straight quotes"),
        (rb'path = "C:\Users\me"', "a path needs / or single quotes"),
        (b"a = " + b"[" * 5000, "not valid TOML"),
        (b"a = " + b"9" * 5000, "not valid TOML"),
        (b"\x81\x8d\x8f\x90\x9d", "if this is your data"),
        (b"1,2\n" * 300_000, "if this is your data"),
        ('name = "Größe"'.encode("cp1252"), "encoding is not UTF-8"),
        (b"a" + b".a" * 600 + b" = 1", "nested 32 deep at most"),
        (b"[a" + b" . 'a'" * 30_000 + b"]", "nested 32 deep at most"),
        (b"a = " + b"{a = " * 200 + b"1" + b"}" * 200, "nested 32 deep at most"),
    ],
    ids=[
        "quotes",
        "backslashes",
        "nesting",
        "digits",
        "binary",
        "large",
        "cp1252",
        "600",
        "30000",
        "tables",
    ],
)
def test_a_file_that_is_not_an_experiment_is_refused(tmp_path, content, message):
    (path := tmp_path / "xgb.toml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_file(path)


@pytest.mark.parametrize("name", ["absent.toml", "."])
def test_a_path_that_is_no_file_points_to_init(tmp_path, name):
    with pytest.raises(InputError, match="`throughput init` writes an experiment"):
        read_file(tmp_path / name)


@pytest.mark.parametrize(
    ("data", "message"),
    [({"separator": "::"}, "not one character"), ({"decimal": ",", "thousands": ","}, "same mark")],
)
def test_marks_that_cannot_be_told_apart_are_refused(data, message):
    with pytest.raises(InputError, match=message):
        validate({"workload": {"kind": "xgboost"}, "data": data})


def test_python_values_become_plain_ones():
    given = {"a": Path("x.csv"), "b": range(1, 3), "c": np.arange(2), "d": np.float64(0.5)}
    assert read_mapping(given) == {"a": "x.csv", "b": [1, 2], "c": [0, 1], "d": 0.5}


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"params": {"a": object()}}, "use numbers, text and lists"),
        ({"params": {"dtype": np.float32}}, "use numbers, text and lists"),
        ({"params": {"seed": range(10**30)}}, "at most 100,000 values"),
        ({"env": {1: 2}}, r"^grid\[1\].env: a key here is not text"),
    ],
)
def test_python_values_that_cannot_be_stored_are_refused(block, message):
    with pytest.raises(InputError, match=message):
        validate(read_mapping({"workload": {"kind": "xgboost"}, "grid": [block]}))
