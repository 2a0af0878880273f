"""The Python interface, and telemetry that only real processes can show."""

import subprocess
import sys
import textwrap
import time

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.naive_bayes import GaussianNB
from support.running import QUICK, experiment, function, linux_only, rows_of, trials_of

import throughput
from throughput.records.machine import GpuSet
from throughput.system.base import System

X = np.random.default_rng(0).random((400, 3))
LABELS = np.where(X[:, 0] > 0.5, "up", "down")


@pytest.mark.slow
def test_a_script_with_no_main_guard_measures_its_own_pipeline_and_changes_nothing(tmp_path):
    script = """
        import os, dask, numpy as np, pandas as pd, throughput
        from copy import deepcopy
        from sklearn.compose import make_column_transformer
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import OneHotEncoder
        from sklearn.tree import DecisionTreeClassifier

        class Mine(DecisionTreeClassifier):
            pass

        print("started")
        X = pd.DataFrame({"shop": ["a", "b", "c", "d"] * 50, "price": np.arange(200.0)})
        model = make_pipeline(make_column_transformer((OneHotEncoder(), ["shop"])), Mine())
        before = dict(os.environ), deepcopy(dask.config.config)
        measure = {"repeats": 1, "seconds": 0.1}
        run = throughput.grid(model, X, X.shop == "a", grid={}, measure=measure, dashboard="off")
        assert before == (dict(os.environ), dask.config.config)
        print(run.path, run.best, run.table.score[0], throughput.load(run.path).best == run.best)
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("started\nreports/Pipeline-1 1x1 1.0 True\n", "")


@pytest.mark.slow
def test_a_closure_gets_the_frame_as_it_was_given(tmp_path):
    frame, offset = pd.DataFrame(X, columns=list("abc")).assign(word=LABELS), 10
    run = throughput.grid(
        lambda job: offset + job.X["b"].iloc[3] + len(job.X["word"].iloc[0] + job.y[0]),
        frame,
        LABELS,
        grid={"rows": 100},
        measure=QUICK,
        out=tmp_path,
        dashboard="off",
    )
    assert run.table.score[0] == pytest.approx(10 + X[3, 1] + 2 * len(LABELS[0]))


@pytest.mark.slow
def test_sparse_data_is_made_dense_for_an_estimator_that_needs_it(tmp_path):
    options = {"grid": {}, "measure": QUICK, "out": tmp_path, "dashboard": "off"}
    run = throughput.grid(GaussianNB(), sparse.coo_array(X), LABELS, **options)
    assert run.table.score[0] > 0.85
    assert "needs dense input" in str(run)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((GaussianNB(),), "an estimator needs data"),
        ((GaussianNB, X, LABELS), "give an instance"),
        ((42,), "expected a file, a dict, an estimator or a callable"),
        ((GaussianNB(), X, LABELS[:9]), "X has 400 rows"),
        (
            ({"workload": {"kind": "xgboost"}, "grid": {"rows": 401}}, X, LABELS),
            "more than the 400",
        ),
        (({"workload": {"kind": "command", "argv": ["true"]}}, X), "a command reads its own files"),
    ],
)
def test_a_bad_call_is_refused(arguments, message):
    with pytest.raises(throughput.InputError, match=message):
        throughput.grid(*arguments, dry_run=True)


@pytest.mark.slow
@linux_only
def test_a_commands_children_count_as_its_own(tmp_path):
    # A child's memory is sampled, and a VM can take most of the 0.7 s to fill it. Hence the sleep.
    burn = """import time
held = b'x' * 100_000_000
while time.process_time() < 0.7: pass
time.sleep(0.4)"""
    workload = {
        "kind": "command",
        "argv": ["sh", "-c", '"$0" -S -c "$1"; true', sys.executable, burn],
    }
    run = throughput.grid(experiment(workload, models_per_worker=2), out=tmp_path, dashboard="off")
    row = rows_of(run)["1x1"]
    assert row.telemetry.cpu_seconds_per_model == pytest.approx(0.7, rel=0.15)
    assert 100e6 < trials_of(run.path)[0].memory.worker_bytes < row.peak_memory < 250e6
    assert row.telemetry.minor_faults_per_second > 0


@pytest.mark.slow
def test_without_affinity_or_proc_it_runs_and_says_so(tmp_path, monkeypatch):
    blind = System().read_machine(GpuSet(problem="none"))
    monkeypatch.setattr("throughput.experiment.setup.this_machine", lambda: blind)
    run = throughput.grid(
        experiment(function("nap"), {"workers": 2}), out=tmp_path, dashboard="off"
    )
    assert rows_of(run)["2x1"].boost > 1
    assert "workers were not pinned" in " ".join(run._summary.warnings)


@pytest.mark.slow
def test_a_page_that_was_held_up_once_still_shows_each_later_trial(tmp_path, monkeypatch):
    pages = []

    def publish(dashboard, page):
        pages.append(page)

    def load_slowly_at_first(folder):
        time.sleep(0 if "Measuring" in pages[-1] else 1.5)
        return throughput.load(folder)

    monkeypatch.setattr("throughput.local.dashboard.Dashboard.publish", publish)
    monkeypatch.setattr("throughput.api.live_page.load", load_slowly_at_first)
    document = experiment(function("nap"), {"workers": 2})
    throughput.grid(document, out=tmp_path / "run", dashboard="127.0.0.1:0")
    assert "<table" in next(page for page in pages if "Measuring 2x1" in page)


@pytest.mark.slow
def test_workers_behind_one_lock_are_no_faster_than_one(tmp_path):
    document = experiment(function("take_turns", lock=str(tmp_path / "lock")), {"workers": 3})
    row = rows_of(throughput.grid(document, out=tmp_path / "run", dashboard="off"))["3x1"]
    assert row.models >= 24
    assert row.seconds_per_model > 0.09


@pytest.mark.slow
def test_a_one_off_cost_is_not_taken_for_slowness(tmp_path):
    document = experiment(function("compile_once"), {"threads": 2})
    row = rows_of(throughput.grid(document, out=tmp_path, dashboard="off"))["1x2"]
    assert (row.status, row.bound) == ("ok", False)
    assert row.startup_seconds > 3


@pytest.mark.slow
def test_a_tuning_that_overruns_before_its_first_trial_says_so(tmp_path):
    # The wait takes no CPU time, like that of a process on a busy machine.
    (tmp_path / "slow_start.py").write_text("import time\ntime.sleep(4)\ndef fit(job): return 0\n")
    document = experiment({"kind": "function", "fit": f"{tmp_path / 'slow_start.py'}:fit"})
    run = throughput.tune(document, budget=4, out=tmp_path / "run", dashboard="off")
    assert any("over the budget of 4" in warning for warning in run._summary.warnings)
