"""Nothing is run twice, thrown away, overwritten, or mixed with other work."""

import json
import shutil
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import joblib
import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace
from scipy import sparse
from support.machines import machine
from support.running import MACHINE, QUICK, cli, cli_here, function, linux_only, two_cpus, write
from support.simulation import World, stored
from support.sweeping import swept, without_workers, xgboost

import throughput
from throughput.analysis.sweep import Candidate
from throughput.experiment.setup import setup_of
from throughput.reporting import terminal
from throughput.reporting.sweep_report import sweep_report
from throughput.search.callers.sweeps.plan import plan_sweep, require_same_work_as
from throughput.search.engine.backends.memory import MemoryBudget
from throughput.search.training.sharing import planner
from throughput.workloads.hashing import fingerprint_of_object

STORED = Path(__file__).parents[1] / "fixtures/format-1"
SMALL = {"synthetic": {"rows": 200, "features": 3}}


def sweep(folder, experiment, *data, **options):
    return throughput.sweep(experiment, *data, out=folder / "run", dashboard="off", **options)


@pytest.mark.slow
def test_a_long_sweep_runs_each_model_once_and_keeps_what_it_prints_and_returns(tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, pathlib\n"
        "class Model:\n    def predict(self):\n        return self.size\n"
        "def fit(job):\n"
        "    with pathlib.Path(__file__).with_name('starts').open('a') as file:\n"
        "        print(job.index, job.params['size'], file=file)\n"
        "    if job.index == 7:\n"
        "        print('from Python', flush=True)\n"
        "        os.write(2, b'from C')\n"
        "        (model := Model()).size = job.params['size']\n"
        "        return model\n"
        "    return {'auc': 0.5} if job.index == 8 else job.index\n"
    )
    workload = {"kind": "function", "fit": f"{tmp_path}/job.py:fit"}
    section = {"models": 3000, "params": {"size": [1, 2]}, "direction": "minimize"}
    result = sweep(tmp_path, {"workload": workload, "sweep": section})
    starts = Counter((tmp_path / "starts").read_text().splitlines())
    assert (len(starts), set(starts.values()), result.best_params["index"]) == (6000, {1}, 0)
    assert (
        "==> index=7, size=2 <==\nfrom Python\nfrom C\n" in (result.path / "output.log").read_text()
    )
    kept = result.table.dropna(subset="result_file").set_index(["param_index", "param_size"])
    assert joblib.load(result.path / kept.result_file[7, 2]).predict() == 2
    assert joblib.load(result.path / kept.result_file[8, 1]) == {"auc": 0.5}


@pytest.mark.slow
def test_what_a_command_prints_is_kept(tmp_path):
    workload = {"kind": "command", "argv": ["sh", "-c", "echo auc of {index}; exit {index}"]}
    result = sweep(tmp_path, {"workload": workload, "sweep": {"models": 2}})
    assert result.table.status.tolist() == ["ok", "failed"]
    log = (result.path / "output.log").read_text()
    assert all(f"==> index={n} <==\nauc of {n}\n" in log for n in range(2))


@pytest.mark.slow
def test_models_that_had_ended_are_not_run_again_when_their_worker_goes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    workload = function("store_model", seconds=0.002, faults={"100": "hang", "7": "crash once"})
    workload["setup"] = workload["fit"].replace("store_model", "count_setups")
    document = {"workload": workload, "sweep": {"models": 300}, "measure": {"timeout": "1s"}}
    table = throughput.sweep(document, layout="1x1", dashboard="off").table
    assert table[table.status != "ok"].param_index.tolist() == [100]
    assert sorted(map(int, Path("started").read_text().split())) == sorted([*range(300), 7])


@pytest.mark.slow
@pytest.mark.parametrize("form", [np.array, pd.DataFrame, sparse.csr_matrix])
def test_a_model_cannot_change_the_next_ones_data(tmp_path, form):
    def fit(job):
        X = job.X
        X *= 2
        return float(np.asarray(X.sum()).sum())

    table = sweep(tmp_path, fit, form(np.ones((6, 1))), sweep={"models": 8}).table
    assert table.score.tolist() == [12] * 8 or table.reason.str.contains("read-only").all()


def test_a_function_gets_the_values_of_its_table(tmp_path):
    frame = pd.DataFrame({"code": 4_000_000_000 + np.arange(100), "y": [100, 250, 500, 1000] * 25})
    frame.to_csv(tmp_path / "d.csv", index=False)
    document = {"data": {"path": str(tmp_path / "d.csv"), "target": "y"}, "sweep": {"models": 1}}
    data = plan_sweep(setup_of(document | {"workload": function("nap")}), None).trainer.data
    assert (data.X[:, 0].tolist(), data.y.tolist()) == (frame.code.tolist(), frame.y.tolist())


@pytest.mark.slow
def test_only_the_candidate_that_passes_its_timeout_fails(tmp_path):
    document = {"data": SMALL, "workload": xgboost(), "measure": {"timeout": "2s"}}
    result = sweep(tmp_path, document, sweep={"params": {"rounds": [2, 5, 10**6]}, "folds": 2})
    assert dict(zip(result.table.param_rounds, result.table.status, strict=True)) == {
        2: "ok",
        5: "ok",
        10**6: "failed",
    }


@pytest.mark.parametrize(("measure", "seconds"), [({}, 0), ({"timeout": "30m"}, 1800)])
def test_a_real_model_has_no_timeout_unless_one_is_set(measure, seconds):
    document = {"data": SMALL, "workload": xgboost(), "sweep": {"params": {"eta": [1]}}}
    plan = plan_sweep(setup_of(document | {"measure": measure}), None)
    assert plan.trainer.timeout_seconds == seconds


def test_100_000_candidates_are_planned_without_making_a_model_for_each():
    params = {"eta": [n / 100 for n in range(1, 101)], "seed": range(100), "rounds": range(1, 11)}
    plan = plan_sweep(
        setup_of({"data": SMALL, "workload": xgboost()}, sweep={"params": params}), None
    )
    with patch.object(planner, "build_candidate", wraps=planner.build_candidate) as build:
        assert (plan.source((), 1).remaining().tasks, build.call_count) == (30_000, 1)


def test_early_stops_by_the_old_rule_are_not_mixed_with_new_ones(tmp_path):
    frame = pd.DataFrame({"x": [0.5, 1] * 50, "y": [0, 1] * 50})
    result = swept(tmp_path, frame, xgboost(), {"eta": [1]}, early_stopping_rounds=2)
    manifest = json.loads((path := result.path / "manifest.json").read_text())
    manifest["about"]["environment"]["packages"]["model-throughput"] = "0.2.0"
    path.write_text(json.dumps(manifest))
    document = {key: manifest["about"]["experiment"][key] for key in ("data", "workload", "sweep")}
    with pytest.raises(throughput.InputError, match="held out other rows for early stopping"):
        throughput.sweep(document, out=result.path, resume=True, dashboard="off")


def test_a_sweep_is_not_resumed_under_another_library_or_on_another_device(tmp_path):
    result = swept(
        tmp_path, pd.DataFrame({"x": [0.5, 1] * 9, "y": [0, 1] * 9}), xgboost(), {"eta": [1]}
    )
    manifest = json.loads((path := result.path / "manifest.json").read_text())
    document = {key: manifest["about"]["experiment"][key] for key in ("data", "workload", "sweep")}
    options = {"out": result.path, "resume": True, "dashboard": "off"}
    with without_workers() as trained:
        assert (throughput.sweep(document, **options).best_params, trained) == ({"eta": 1}, [])
        manifest["about"]["experiment"]["cells"][0]["layout"]["gpus"] = 1
        path.write_text(json.dumps(manifest))
        with pytest.raises(throughput.InputError, match="the device was GPU, is CPU"):
            throughput.sweep(document, **options)
        manifest["about"]["environment"]["packages"]["xgboost"] = "1.0"
        path.write_text(json.dumps(manifest))
        with pytest.raises(throughput.InputError, match=r"xgboost was 1\.0"):
            throughput.sweep(document, **options)


@pytest.mark.slow
def test_a_function_sweep_of_format_1_is_finished_and_a_search_is_not_mixed(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "old"))
    Path("mended").touch()
    about = json.loads(Path("sweep-failed/manifest.json").read_text())["about"]
    versions = about["environment"]["packages"]
    monkeypatch.setattr("importlib.metadata.version", versions.get)
    result = throughput.sweep("function.toml", out="sweep-failed", resume=True, dashboard="off")
    assert result.table.score.tolist() == [2.5, 2, 1.5, 1, 0.5, 0]

    about = json.loads(Path("sweep-xgboost/manifest.json").read_text())["about"]
    document = {key: about["experiment"][key] for key in ("data", "workload", "sweep")}
    with without_workers(), pytest.raises(throughput.InputError, match="used other folds"):
        throughput.sweep(document, out="sweep-xgboost", resume=True, dashboard="off")


@pytest.mark.slow
def test_a_grid_is_not_resumed_with_another_closure(tmp_path):
    def make(seconds):
        return lambda job: __import__("time").sleep(seconds)

    options = {"grid": {}, "measure": QUICK, "out": tmp_path, "dashboard": "off"}
    throughput.grid(make(0.01), **options)
    assert throughput.grid(make(0.01), resume=True, **options).best.id == "1x1"
    with pytest.raises(throughput.InputError, match="the workload's code"):
        throughput.grid(make(0.02), resume=True, **options)


@pytest.mark.parametrize(
    "code",
    [
        "def model(job, size=N): pass",
        "SIZE = N\ndef model(job): return [SIZE for _ in job]",
        "def helper(): return N\ndef model(job): return helper() + model(job)",
        "def model(job): return (lambda: N)()",
        "import numpy\nX = numpy.arange(9999); X[5000] = N\ndef model(job): return X",
        "import functools\nmodel = functools.partial(lambda n, job: n, N)",
        "class Model:\n    def __call__(self, job): return {'a', 'b', N}\nmodel = Model()",
        "from sklearn.preprocessing import FunctionTransformer as F\nmodel = F(lambda X: X * N)",
    ],
)
def test_a_fingerprint_follows_all_that_a_model_given_in_python_depends_on(code):
    def fingerprint(number, blank_lines):
        names = {"__name__": "__main__"}
        exec("\n" * blank_lines + code.replace("N", str(number)), names)
        return fingerprint_of_object(names["model"])

    assert fingerprint(1, 0) == fingerprint(1, 3) != fingerprint(2, 0)


def test_failures_with_their_own_messages_are_totalled():
    rows = [
        Candidate({"index": n}, "failed", reason=f"KeyError: 'store {n}'", cause="KeyError")
        for n in range(20_000)
    ]
    rows += [Candidate({"index": 0}, "failed", reason="it ran past its timeout")]
    sweep = throughput.load(STORED / "sweep-failed")
    summary = replace(sweep._summary, candidates=tuple(rows), best_params=None, best_score=None)
    text = terminal.render(sweep_report(summary, sweep._manifest.about))
    assert "20,001 of 20,001 failed in all" in text
    assert "20,000 failed, such as index=0: KeyError" in text


def test_plan_and_history_overwrite_nothing(tmp_path):
    runs = [stored(tmp_path / f"r{n}", World(machine(2)), [{}]).path for n in range(2)]
    (tmp_path / "plans.csv").write_text("mine")
    with pytest.raises(throughput.InputError, match=r"plans\.csv is already there"):
        throughput.plan(runs[0], 10, out=tmp_path)
    assert ((tmp_path / "plans.csv").read_text(), list(tmp_path.glob("capacity*"))) == ("mine", [])
    for _ in range(2):
        assert cli_here("history", *runs, cwd=tmp_path).returncode == 0
    assert len(list(tmp_path.glob("reports/*/history.html"))) == 2
    assert cli_here("history", *runs, "--out", "reports/history", cwd=tmp_path).returncode == 2


@pytest.mark.parametrize(("peak_bytes", "workers"), [(300e6, 42), (100e6, 64), (9e9, 1)])
def test_a_pool_grows_or_shrinks_to_what_the_memory_holds(peak_bytes, workers):
    limit = MemoryBudget(16 * 10**9, guessed_bytes=104 * 10**6, max_workers=64)
    assert limit.workers == 12
    limit.note(int(peak_bytes), is_measured=True)
    assert limit.workers == workers


@pytest.mark.slow
@linux_only
@two_cpus
@pytest.mark.parametrize(("megabytes", "workers"), [(250, 1), (1, 2)])
def test_the_pool_is_sized_from_the_first_models_memory(tmp_path, monkeypatch, megabytes, workers):
    def fit(job):
        import os
        import time

        held = b"x" * (megabytes * 10**6)
        time.sleep(0.2)
        return os.getpid() + 0 * len(held)

    small = replace(MACHINE, cpus=MACHINE.cpus[:2], available_bytes=500 * 10**6)
    monkeypatch.setattr("throughput.experiment.setup.this_machine", lambda: small)
    result = sweep(tmp_path, fit, sweep={"models": 6})
    assert (result._summary.layout, result.table.score.nunique()) == (f"{workers}x1", workers)


@pytest.mark.slow
def test_a_layout_is_not_taken_from_a_run_of_other_work(tmp_path):
    run = throughput.load(STORED / "grid-xgboost")
    timed = run._figures
    same = {"data": {"synthetic": {"rows": 20000, "features": 10}}, "workload": xgboost(20)}
    require_same_work_as(timed, setup_of(same))
    require_same_work_as(
        timed, setup_of(same | {"workload": xgboost(5)}, sweep={"params": {"rounds": [9]}})
    )
    with pytest.raises(throughput.InputError, match=r"differs in workload\.rounds"):
        require_same_work_as(timed, setup_of(same | {"workload": xgboost(5)}))
    file = write(tmp_path, same | {"data": SMALL, "sweep": {"params": {"eta": [1]}}})
    done = cli("sweep", file, "--from", run.path, cwd=tmp_path)
    assert (done.returncode, "timed other work (it differs in data)" in done.stderr) == (2, True)
