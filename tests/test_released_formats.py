"""What a release stored opens whole: each output that it gave for a fixture is still given."""

import csv
import io
import json
import lzma
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import throughput
from throughput.cli import commands

STORED = Path(__file__).parent / "fixtures/format-1"
OUTPUTS = json.loads(lzma.decompress((STORED / "outputs.json.xz").read_bytes()))
COMMANDS = [key for key in OUTPUTS if key.startswith(("report", "compare", "history", "plan"))]


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "runs"))


def output_of(command):
    done = CliRunner().invoke(commands, [*command.split(), "--json"], catch_exceptions=False)
    return json.loads(done.stdout)


def differences(old, new, where=""):
    """Yield each value that has changed or gone. New keys are allowed."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            yield from differences(value, new.get(key, "absent"), f"{where}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{where}[{index}]")
    elif new != (pytest.approx(old, rel=1e-6, abs=1e-12) if isinstance(old, float) else old):
        yield where, old, new


def rows_of(text):
    def number_or_text(cell):
        try:
            return float(cell)
        except ValueError:
            return cell

    rows = csv.DictReader(io.StringIO(text))
    return [{name: number_or_text(cell) for name, cell in row.items()} for row in rows]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_gives_all_that_it_gave(runs, command):
    assert list(differences(OUTPUTS[command], output_of(command))) == []
    if command.startswith("report"):
        run = command.removeprefix("report ")
        (table,) = Path(run).glob("*.csv")
        # A table may be sent on, so it no longer holds the message of the user's own error.
        hidden = "ValueError; `throughput report` shows its message"
        old = OUTPUTS[f"table {run}"].replace("ValueError: no such store", hidden)
        assert list(differences(rows_of(old), rows_of(table.read_text()))) == []


def test_reading_an_old_run_imports_no_heavy_library():
    program = (
        "import sys, throughput\n"
        "throughput.load('sweep-xgboost')\n"
        "print({'pandas', 'sklearn', 'xgboost'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=STORED, text=True)
    assert printed.strip() == "set()"


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_pickled_searches_open_whole_and_predict():
    searches = pickle.loads((STORED / "searches.pickle").read_bytes())
    for search, expected in zip(searches, OUTPUTS["searches"], strict=True):
        found = {
            "layout_": search.layout_.id,
            "best_params_": search.best_params_,
            "best_score_": search.best_score_,
            "cv_results_": {k: np.asarray(v).tolist() for k, v in search.cv_results_.items()},
            "predictions": search.predict([[9.0, 11.0], [0.0, 15.0]]).tolist(),
            "attributes": sorted(vars(search)),
        }
        assert list(differences(expected, found)) == []


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_format_2_gives_all_that_it_gave(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED.with_name("format-2"), tmp_path / "runs"))
    outputs, model = json.loads(Path("outputs.json").read_text()), Path("per_group.pickle")
    predictions = pickle.loads(model.read_bytes()).predict(pd.read_csv("train.csv")).tolist()
    found = {command: output_of(command) for command in outputs.keys() - {model.name}}
    assert list(differences(outputs, found | {model.name: predictions})) == []


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_pickled_searches_of_format_2_open_whole_and_predict():
    X, searches = pickle.loads(
        STORED.with_name("format-2").joinpath("searches.pickle").read_bytes()
    )
    for search, expected in searches:
        found = {
            "layout_": search.layout_.id,
            "sharing_": repr(search.sharing_),
            "cv_results_": repr(search.cv_results_),
            "predictions": search.predict(X).tolist(),
            "attributes": sorted(vars(search)),
        }
        assert list(differences(expected, found)) == []


TYPED = STORED.with_name("format-2") / "typed"


def typed_rows():
    months = pd.CategoricalDtype([1, 2, 3])
    return pd.read_csv(TYPED / "rows.csv", dtype={"month": months}, parse_dates=["day"])


def typed_predictions(name):
    return json.loads((TYPED / "predictions.json").read_text())[name]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("name", ["own-steps", "own-steps-by-shop", "classes-by-shop"])
def test_sweeps_of_a_frame_in_format_2_predict_a_frame_and_a_file(name, monkeypatch):
    monkeypatch.chdir(TYPED)
    expected = typed_predictions(name)
    sweep = throughput.load(name)
    for rows in (typed_rows(), pd.read_csv("rows.csv")):
        assert list(differences(expected, sweep.predict(rows).tolist())) == []
    from_file = [row["prediction"] for row in output_of(f"predict {name} rows.csv")["predictions"]]
    assert list(differences(expected, from_file)) == []


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_groups_of_format_2_predict_and_take_no_number_for_a_categorys_code():
    models = pickle.loads((TYPED / "per_groups.pickle").read_bytes())
    for name, model in models.items():
        assert (
            list(differences(typed_predictions(name), model.predict(typed_rows()).tolist())) == []
        )
    with pytest.raises(ValueError, match=r"(?i)categor"):
        models["categories"].predict(pd.read_csv(TYPED / "rows.csv"))
