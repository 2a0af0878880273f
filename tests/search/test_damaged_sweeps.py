"""A resume trains again whatever a sweep had saved and is no longer whole."""

import os
import shutil

import joblib
import numpy as np
import pytest
from support.groups import stores
from support.running import ROOT
from support.sweeping import sklearn, without_workers

import throughput
from throughput import store
from throughput.search.callers.sweeps import damage

FRAME = stores()


def flip_a_bit(path, place):
    content = bytearray(path.read_bytes())
    content[int(len(content) * place)] ^= 1
    path.write_bytes(content)


HARM = {
    "cut": lambda path: os.truncate(path, path.stat().st_size * 3 // 4),
    "deleted": lambda path: path.unlink(),
    "changed at the start": lambda path: flip_a_bit(path, 0.01),
    "changed at the end": lambda path: flip_a_bit(path, 0.99),
}


@pytest.fixture
def resumed(tmp_path, monkeypatch):
    monkeypatch.setattr(throughput.Sweep, "_write_reports", lambda sweep: None)

    def resumed(experiment, *data, **section):
        options = {"out": tmp_path / "run", "resume": True, "dashboard": "off", "layout": "1x1"}
        with without_workers() as tasks:
            return throughput.sweep(experiment, *data, sweep=section, **options), len(tasks)

    return resumed


@pytest.mark.parametrize("harm", HARM)
@pytest.mark.parametrize(
    "name", ["models.bin", "model.joblib", "best_model.joblib", "encoding.json"]
)
def test_a_damaged_file_is_made_again(resumed, name, harm):
    experiment = {"workload": sklearn("linear_model.Ridge")}
    section = {"by": "store"} if name == "models.bin" else {"params": {"alpha": [1]}}
    arguments = experiment, FRAME.drop(columns="y"), FRAME["y"]
    sweep, all_tasks = resumed(*arguments, **section)
    expected, content = sweep.predict(FRAME), (sweep.path / name).read_bytes()
    HARM[harm](sweep.path / name)

    sweep, tasks = resumed(*arguments, **section)
    assert np.array_equal(throughput.load(sweep.path).predict(FRAME), expected)
    if name == "models.bin":
        assert 0 < tasks < all_tasks or harm in ("deleted", "changed at the start")
    else:
        assert (tasks, (sweep.path / name).read_bytes()) == (0, content)
    assert resumed(*arguments, **section)[1] == 0


def returns_its_index(job):
    return [job.index] * 100


@pytest.mark.parametrize("harm", HARM)
def test_what_a_function_returned_is_made_again(resumed, harm):
    sweep, _ = resumed(returns_its_index, models=3)
    HARM[harm](sweep.path / "results/1.joblib")
    sweep, tasks = resumed(returns_its_index, models=3)
    assert (tasks, joblib.load(sweep.path / "results/1.joblib")) == (1, [1] * 100)
    assert sweep.table["status"].tolist() == ["ok"] * 3


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_a_run_with_no_checksums_is_checked_by_opening_it(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/format-2/search", tmp_path / "run")
    manifest, records = store.read_any_run(run)
    assert damage.has_best_model(run, manifest, records[-1])
    HARM["cut"](run / "model.joblib")
    assert not damage.has_best_model(run, manifest, records[-1])
