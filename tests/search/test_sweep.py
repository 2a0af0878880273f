"""The `sweep` and `tune` commands, on real workers."""

import json
import os
from collections import Counter
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from support.machines import machine
from support.running import JOBS, MACHINE, cli, eventually, function, linux_only, started, write
from support.simulation import World, stored

import throughput
from throughput.analysis.candidates import Candidates
from throughput.api.workers import best_for_here
from throughput.experiment.setup import setup_of
from throughput.local.preload import Preload
from throughput.local.supervisor import PoolPlan, Supervisor
from throughput.records.experiment import (
    FunctionSpec,
    SklearnSpec,
    SweepSection,
    XgboostSpec,
)
from throughput.records.layout import Layout
from throughput.search.callers.sweeps.plan import plan_sweep
from throughput.search.engine.choice import Needs, guess_layout
from throughput.workloads.loader import WorkloadLoader

OPTIONS = ["--out", "run", "--dashboard", "off", "--json"]


def sweep(folder, document, *options, status=0):
    done = cli("sweep", write(folder, document), *OPTIONS, *options, cwd=folder)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


def stores(models, **params):
    workload = function("store_model", **params) | {"setup": f"{JOBS}:count_setups"}
    return {"workload": workload, "sweep": {"models": models}, "measure": {"timeout": "1s"}}


@pytest.mark.slow
@linux_only
def test_failures_are_reported_and_a_dead_workers_model_is_retried_once(tmp_path):
    faults = {"3": "raise", "5": "crash once", "8": "crash", "11": "hang"}
    result = sweep(tmp_path, stores(30, faults=faults), "--layout", "2x1", status=1)
    rows = {row["params"]["index"]: row for row in result["candidates"]}
    assert {index for index, row in rows.items() if row["status"] != "ok"} == {3, 8, 11}
    assert rows[3]["reason"] == "ValueError: no such store"
    assert "tried twice, and its worker was killed by SIGSEGV" in rows[8]["reason"]
    assert "ran past its timeout" in rows[11]["reason"]
    assert (rows[5]["score"], result["best_params"], len(rows)) == (5.5, {"index": 29}, 30)
    starts = Counter((tmp_path / "started").read_text().split())
    assert (starts["5"], max(starts.values())) == (2, 2)
    assert max(Counter((tmp_path / "setups").read_text().split()).values()) == 1


@pytest.mark.slow
@linux_only
def test_a_killed_sweep_leaves_no_process_and_repeats_no_model(tmp_path):
    document = stores(12, seconds=0.15) | {"measure": {}}
    records = tmp_path / "run/trials.jsonl"
    (tmp_path / "hang").touch()
    with started(
        tmp_path, "sweep", write(tmp_path, document), *OPTIONS, "--layout", "1x1"
    ) as command:
        eventually(lambda: records.exists() and records.read_text().count("\n") == 6)
        command.process.kill()
        eventually(lambda: not command.family() and not any(command.scratch.iterdir()), 20)
    finished = {str(json.loads(line)["candidate"]) for line in records.read_text().splitlines()}
    (tmp_path / "hang").unlink()
    (tmp_path / "started").unlink()

    changed = cli(
        "sweep", write(tmp_path, stores(11, seconds=0.15)), *OPTIONS, "--resume", cwd=tmp_path
    )
    assert (changed.returncode, "[sweep]" in changed.stderr) == (2, True)
    result = sweep(tmp_path, document, "--resume")
    assert sorted((tmp_path / "started").read_text().split()) == sorted(
        {*map(str, range(12))} - finished
    )
    assert [row["score"] for row in result["candidates"]] == [n + 0.5 for n in range(11, -1, -1)]


@pytest.mark.slow
def test_tune_writes_an_ordinary_run_that_a_sweep_can_use(tmp_path):
    document = {"workload": function("nap"), "sweep": {"models": 300}}
    done = cli(
        "tune",
        write(tmp_path, document),
        "--budget",
        "8s",
        "--out",
        "tuned",
        "--json",
        cwd=tmp_path,
    )
    best = json.loads(done.stdout)["best"][0]["id"]
    assert throughput.load(tmp_path / "tuned").best.id == best
    assert throughput.plan(tmp_path / "tuned", 100).plans[0].layout == best
    result = sweep(tmp_path, document, "--from", "tuned")
    assert (result["layout"], result["best_score"], len(result["candidates"])) == (best, 299, 300)
    assert result["forecast_seconds"] > 0


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({}, "there is nothing to sweep"),
        ({"models": 5}, "this is for function and command"),
        ({"params": {"max_dept": [1, 2]}}, r'sweep\.params\.max_dept.*did you mean "max_depth"'),
        ({"params": {"nthread": [2, 4]}}, "contradicts"),
        ({"params": {"eta": [1]}, "scoring": "auc_roc"}, r"sweep\.scoring"),
        ({"params": {"eta": [1]}, "scoring": "roc_auc"}, "does not suit this multiclass task"),
        ({"params": {"eta": [1], "learning_rate": [2]}}, "another name for eta"),
        ({"params": {"eta": [1]}, "folds": 500}, r"sweep\.folds"),
        ({"params": {name: list(range(40)) for name in "abcd"}}, "the limit is 1,000,000"),
    ],
)
def test_a_bad_sweep_is_refused(section, message):
    data = {"synthetic": {"rows": 100, "features": 3}, "task": "multiclass"}
    with pytest.raises(throughput.InputError, match=message):
        plan_sweep(
            setup_of({"workload": {"kind": "xgboost"}, "data": data, "sweep": section}), None
        )


def test_the_order_of_candidates_never_changes():
    params = {"a": [1, 2, 3], "b": list("xyz")}
    assert list(Candidates(SweepSection(params=params)))[:2] == [
        {"a": 1, "b": "x"},
        {"a": 1, "b": "y"},
    ]
    sampled = Candidates(SweepSection(params=params, samples=3))
    assert [(params["a"], params["b"]) for params in sampled] == [(2, "x"), (2, "y"), (3, "z")]
    huge = {str(n): list(range(100)) for n in range(30)}
    assert len({repr(params) for params in Candidates(SweepSection(params=huge, samples=50))}) == 50


@pytest.mark.parametrize(
    ("tasks", "data_bytes", "id"),
    [(1000, 0, "32x1"), (4, 0, "4x4"), (1, 0, "1x16"), (1000, 6 * 10**9, "8x2")],
)
def test_the_first_guess_fills_the_machine_within_its_memory(tasks, data_bytes, id):
    assert guess_layout(machine(16, siblings=2), Needs(tasks, data_bytes, is_sweep=True)).id == id


def test_an_estimator_without_a_seed_gets_one():
    workload = {"kind": "sklearn", "estimator": "sklearn.tree.ExtraTreeClassifier"}
    document = {"workload": workload, "data": {"synthetic": {"rows": 100, "features": 3}}}
    plan = plan_sweep(setup_of(document | {"sweep": {"params": {"max_depth": [2]}}}), None)
    assert plan.trainer.estimator.random_state == 0


@pytest.mark.slow
def test_what_a_library_prints_stays_out_of_the_json(tmp_path):
    workload = {"kind": "sklearn", "estimator": "lightgbm.LGBMRegressor"}
    data = {"synthetic": {"rows": 200, "features": 3}, "task": "regression"}
    section = {"params": {"n_estimators": [2, 4]}}
    result = sweep(tmp_path, {"workload": workload, "data": data, "sweep": section})
    assert (result["best_params"], result["model_file"]) == ({"n_estimators": 4}, "best_model.txt")


@pytest.mark.slow
@linux_only
def test_resuming_tries_the_failures_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    document = {"workload": function("fill_the_disk"), "sweep": {"models": 2}}
    (tmp_path / "full").touch()
    first = throughput.sweep(
        document, layout=Layout(), out=tmp_path / "run", resume=False, dashboard="off"
    )
    (tmp_path / "full").unlink()
    second = throughput.sweep(
        document, layout=Layout(), out=tmp_path / "run", resume=True, dashboard="off"
    )
    assert [row.status for row in first._summary.candidates + second._summary.candidates] == [
        "failed"
    ] * 2 + ["ok"] * 2


def test_a_larger_machines_best_layout_is_not_taken_over(tmp_path):
    run = stored(tmp_path, World(machine(8)), [{"workers": 8}])
    assert best_for_here(run, machine(8)).id == "8x1"
    with pytest.raises(throughput.InputError, match="8x1 was best on a larger machine"):
        best_for_here(run, machine(2))


@pytest.mark.slow
@linux_only
def test_a_pool_begun_for_another_thread_count_gives_the_one_asked_for():
    before = set(psutil.Process().children())
    with closing(Supervisor(MACHINE, pool=PoolPlan(Preload(), Layout(1, 1)))) as supervisor:
        threads = supervisor.start_pool(Layout(2, 3)).run(os.getenv, "OMP_NUM_THREADS")
        (process,) = set(psutil.Process().children()) - before
        assert (list(threads.values()), len(process.children())) == (["3", "3"], 1)
    assert not process.is_running()


@pytest.mark.parametrize(
    ("spec", "module"),
    [
        (XgboostSpec(), "throughput.workloads.boosting"),
        (SklearnSpec(estimator="sklearn.svm.SVC"), "sklearn.svm"),
        (SklearnSpec(estimator="sklearn.py:make"), None),
        (SklearnSpec(estimator="models.Mine"), None),
        (FunctionSpec(fit="job.py:fit"), None),
    ],
)
def test_only_a_librarys_code_is_imported_before_the_sweep_is_checked(spec, module):
    assert WorkloadLoader(spec, Path()).library_module == module


def test_a_refused_sweep_ends_the_pool_that_was_begun_for_it(tmp_path):
    workload = {"kind": "sklearn", "estimator": "sklearn.ensembel.Forest"}
    document = {"workload": workload, "data": {"synthetic": {"rows": 100, "features": 3}}}
    document |= {"sweep": {"params": {"max_depth": [1]}}}
    before = psutil.Process().children(recursive=True)
    with pytest.raises(throughput.InputError, match=r"importing sklearn\.ensembel failed"):
        throughput.sweep(document, layout=None, out=tmp_path / "run", resume=False, dashboard="off")
    assert psutil.Process().children(recursive=True) == before


@pytest.mark.slow
def test_what_a_users_estimator_has_yet_to_flush_is_not_lost_at_the_exit(tmp_path):
    (tmp_path / "job.py").write_text(
        "from sklearn.dummy import DummyClassifier\n"
        "class Model(DummyClassifier):\n"
        "    log = open('log', 'a')\n"
        "    def fit(self, X, y):\n"
        "        print(len(y), file=self.log)\n"
        "        return super().fit(X, y)\n"
    )
    workload = {"kind": "sklearn", "estimator": "job.py:Model"}
    document = {"workload": workload, "data": {"synthetic": {"rows": 100, "features": 3}}}
    sweep(tmp_path, document | {"sweep": {"params": {"strategy": ["prior"]}}})
    assert (tmp_path / "log").read_text().split()[-1] == "100"
