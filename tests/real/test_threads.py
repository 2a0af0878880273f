"""Real xgboost and real estimators get the CPUs and the threads that a row says."""

import json
import os
import shutil

import pytest
from support.running import (
    JOBS,
    MACHINE,
    experiment,
    function,
    grid_json,
    linux_only,
    rows_of,
    trials_of,
    two_cpus,
)

import throughput

pytestmark = pytest.mark.slow

XGBOOST = {"kind": "xgboost", "rounds": 20}
ROWS = {"joblib": 5000, "openmp": 20_000, "blas": 2000, "lightgbm": 20_000}
TWO = MACHINE.cpu_ids[:2]
needs_taskset = pytest.mark.skipif(not shutil.which("taskset"), reason="needs taskset")


def wanted_cpus(trial):
    """Count running and waiting threads together, so that a busy test machine changes nothing."""
    window = trial.telemetry
    return (window.cpu_seconds + window.wait_seconds + window.steal_seconds) / window.seconds


@two_cpus
@needs_taskset
@pytest.mark.alone
def test_xgboost_keeps_one_two_one_cpus_busy(tmp_path):
    exported = {"OMP_NUM_THREADS": "1", "OMP_THREAD_LIMIT": "1", "OMP_PROC_BIND": "true"}
    document = experiment(XGBOOST, {"threads": [2, 8]}, seconds=0.5)
    before = ["taskset", "-c", ",".join(map(str, TWO))]
    rows, result = grid_json(tmp_path, document, env=exported, before=before)
    trials = [t for t in trials_of(tmp_path / "run") if t.cell.layout.id != "1x8"]
    assert [round(wanted_cpus(trial)) for trial in trials] == [1, 2, 1]
    assert [len(trial.workers[0].cpus) for trial in trials] == [1, 2, 1]
    assert rows["1x2"]["effective_threads"] == 2
    assert rows["1x2"]["score"] == pytest.approx(rows["1x1"]["score"], abs=1e-4)
    assert all(any(name in warning for warning in result["warnings"]) for name in exported)
    assert (rows["1x8"]["effective_threads"], rows["1x8"]["oversubscription"]) == (2, 1)


@two_cpus
@needs_taskset
def test_on_a_bare_machine_under_taskset_only_that_cpu_is_used(tmp_path):
    """A grid on the bundled data needs neither bokeh nor DuckDB."""
    for name in ("bokeh", "duckdb"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('not installed')")
    document = experiment(XGBOOST | {"rounds": 2}, {"workers": 2, "threads": 2, "rows": 1000})
    env, before = {"PYTHONPATH": str(tmp_path)}, ["taskset", "-c", str(TWO[1])]
    rows, result = grid_json(tmp_path, document, env=env, before=before)
    assert {w.cpus for trial in trials_of(tmp_path / "run") for w in trial.workers} == {(TWO[1],)}
    assert (rows["2x2"]["effective_threads"], rows["2x2"]["oversubscription"]) == (1, 2)
    assert (rows["1x1"]["status"], result["data"]["features"]) == ("ok", 173)


@pytest.fixture(scope="module")
def estimators_trials(tmp_path_factory):
    workload = {"kind": "sklearn", "estimator": f"{JOBS.with_name('estimators.py')}:one_of_four"}
    blocks = [{"threads": 2, "rows": n, "params": {"chosen": way}} for way, n in ROWS.items()]
    data = {"synthetic": {"rows": max(ROWS.values()), "features": 40}}
    document = experiment(workload, *blocks, data=data, seconds=0.4)
    run = throughput.grid(document, out=tmp_path_factory.mktemp("estimators"), dashboard="off")
    return trials_of(run.path)


@two_cpus
@pytest.mark.parametrize("variant", range(len(ROWS)), ids=list(ROWS))
@pytest.mark.alone
def test_an_estimator_gets_its_threads_however_it_takes_them(estimators_trials, variant):
    one, two, _ = (wanted_cpus(t) for t in estimators_trials if t.cell.variant == variant)
    assert 0.8 < one < 1.15
    assert two > 1.25


@two_cpus
def test_workers_get_their_own_cpus_variables_and_random_numbers(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    blocks = [
        {"workers": 2, "env": {"ROW": "pinned"}},
        {"threads": 2, "pin": False, "env": {"ROW": "free"}},
        {"threads": 2, "env": {"ROW": "bound", "OMP_PROC_BIND": "true"}},
    ]
    document = experiment(function("note", folder=str(tmp_path)), *blocks)
    run = throughput.grid(document, out=tmp_path / "run", dashboard="off")
    assert {row.status for row in rows_of(run).values()} == {"ok"}
    seen = [json.loads(path.read_text()) for path in tmp_path.glob("*.json")]
    by_row = {row: [s for s in seen if s["env"].get("ROW") == row] for row in ("pinned", "free")}

    first, second = {tuple(job["cpus"]) for job in by_row["pinned"]}
    assert len(first) == len(second) == 1
    assert by_row["free"][0]["cpus"] == list(MACHINE.cpu_ids)
    assert len({job["random"] for job in seen}) == len(seen) >= 6
    for job in seen:
        env = job["env"]
        assert env["OMP_NUM_THREADS"] == env["OPENBLAS_NUM_THREADS"] == str(job["threads"])
        assert (env["CUDA_VISIBLE_DEVICES"], job["device"]) == ("", "cpu")
        assert env.get("PYTHONPATH") == os.environ.get("PYTHONPATH")
        assert "MALLOC_TRIM_THRESHOLD_" not in env


@two_cpus
def test_a_module_that_trains_on_import_is_not_forked(tmp_path):
    """A fork after OpenMP has run would hang in the child's first parallel region."""
    (tmp_path / "eager.py").write_text(
        "import numpy as np, xgboost\n"
        "X = np.random.default_rng(0).random((2000, 5))\n"
        "def fit(job): xgboost.train({}, xgboost.DMatrix(X, X[:, 0]), 2)\n"
        "fit(None)\n"
    )
    workload = {"kind": "function", "fit": f"{tmp_path}/eager.py:fit"}
    document = experiment(workload, {"threads": 2}, timeout=20, baseline="1x2")
    run = throughput.grid(document, out=tmp_path / "run", dashboard="off")
    assert rows_of(run)["1x2"].status == "ok"


@linux_only
def test_the_data_is_held_once_however_many_workers_read_it(tmp_path):
    data = {"synthetic": {"rows": 500_000, "features": 100}}
    document = experiment(function("mapped_bytes"), {"workers": 4}, data=data, baseline="2x1")
    rows = rows_of(throughput.grid(document, out=tmp_path / "run", dashboard="off"))
    assert rows["4x1"].score == 0
    assert rows["2x1"].peak_memory > 200e6
    assert rows["4x1"].peak_memory - rows["2x1"].peak_memory < 100e6
