"""Sweeps on a real cluster without TLS."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from sklearn import model_selection
from sklearn.base import clone
from sklearn.datasets import make_classification
from support.clusters import running_cluster
from support.groups import FEATURES, by_loop, stores
from support.running import eventually, function, linux_only, started, two_cpus, write
from support.sweeping import swept, xgboost
from xgboost import XGBClassifier, XGBRegressor

import throughput
from throughput.experiment.setup import setup_of
from throughput.records.layout import Layout
from throughput.search.engine.backends.cluster_worker import Payload

pytestmark = [linux_only, pytest.mark.slow]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with running_cluster(folder, a={"nanny": True, "threads": 2}, b={}) as cluster:
        yield cluster


def sweep(document, folder, scheduler, layout=None):
    return throughput.sweep(
        document, layout=layout, out=folder / "run", scheduler=scheduler, dashboard="off"
    )._summary


def test_ctrl_c_while_dask_is_imported_leaves_the_next_search_working(cluster):
    code = f"""
import os, signal, sys, numpy, throughput
from sklearn.dummy import DummyRegressor

class Interrupting:
    def find_spec(self, name, *_):
        if name == "distributed.worker":
            os.kill(os.getpid(), signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Interrupting())
address = {cluster.client.scheduler.address!r}
search = throughput.GridSearchCV(DummyRegressor(), {{}}, scheduler=address)
try:
    search.fit(numpy.eye(10), range(10))
except KeyboardInterrupt:
    print(search.fit(numpy.eye(10), range(10)).n_splits_)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=300) == "5\n"


def test_a_search_class_gets_scikit_learns_scores_and_sends_the_data_once(cluster):
    X, y = make_classification(4000, random_state=0)
    grid = {"max_depth": [1, 2, 3], "n_estimators": [2, 5]}
    search = throughput.GridSearchCV(XGBClassifier(), grid, cv=3, scheduler=cluster.client)
    with cluster.undisturbed():
        search = clone(search).fit(X, y)
    expected = model_selection.GridSearchCV(XGBClassifier(n_jobs=1), grid, cv=3).fit(X, y)
    assert list(search.cv_results_["mean_test_score"]) == list(
        expected.cv_results_["mean_test_score"]
    )
    assert (search.layout_.id, cluster.client.status) == ("3x1", "running")
    assert pickle.loads(pickle.dumps(search)).scheduler == cluster.address

    # One worker was sent it by the client, and the other fetched it from that one.
    logs = cluster.client.run(lambda dask_worker: list(dask_worker.transfer_incoming_log))
    assert sum(entry["total"] >= X.nbytes for log in logs.values() for entry in log) == 1


def test_a_model_for_each_group_is_the_same_as_on_one_machine(cluster, tmp_path):
    frame, estimator = stores(), XGBRegressor(n_estimators=5)
    X, params = frame[["store", *FEATURES]], {"max_depth": [1, 3]}
    here = swept(tmp_path, frame, xgboost(), params, by="store")
    document = {
        "data": {"path": str(tmp_path / "train.csv"), "target": "y"},
        "workload": xgboost(),
        "sweep": {"by": "store", "params": params},
    }
    with cluster.undisturbed():
        model = throughput.PerGroup(estimator, "store", scheduler=cluster.client).fit(X, frame["y"])
        there = throughput.load(sweep(document, tmp_path, cluster.address).run)
    assert list(model.predict(X)) == list(by_loop(estimator, frame))
    assert list(there.predict(frame)) == list(here.predict(frame))
    assert there.table.drop(columns="seconds").equals(here.table.drop(columns="seconds"))


@two_cpus
def test_code_travels_and_threads_hold_under_a_nanny(cluster, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    (home / "job.py").write_text("def fit(job):\n    import helper\n    return helper.fewest()\n")
    (home / "helper.py").write_text(
        "import time, xgboost\nfrom threadpoolctl import threadpool_info\n"
        "def fewest():\n    time.sleep(0.1)\n"
        "    return min(pool['num_threads'] for pool in threadpool_info())\n"
    )
    pack = Payload.of
    monkeypatch.setattr(Payload, "of", lambda trainer: (pack(trainer), shutil.rmtree(home))[0])

    def counts():
        import numpy  # noqa: F401
        from threadpoolctl import threadpool_info

        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    document = {"workload": {"kind": "function", "fit": f"{home}/job.py:fit"}}
    with cluster.undisturbed():
        result = sweep(document | {"sweep": {"models": 12}}, tmp_path, cluster.file, Layout(4, 2))
    assert [row.score for row in result.candidates] == [2] * 12
    assert "fewer fit on 127.0.0.1 (3)" in result.warnings[0]
    assert cluster.client.run(counts)[cluster.address_of("a")] == {1}
    assert not any(cluster.client.run(lambda: "helper" in sys.modules).values())


def test_a_killed_client_leaves_no_command_running(cluster, tmp_path):
    (tmp_path / "train.sh").write_text('echo "$OMP_NUM_THREADS" > "seen-$1"; sleep 1000 & wait\n')
    workload = {"kind": "command", "argv": ["sh", "train.sh", "{index}"]}
    file = write(tmp_path, {"workload": workload, "sweep": {"models": 9}})
    theirs = cluster.client.submit(
        lambda gate: [time.sleep(0.05) for _ in iter(gate.exists, True)] and "done",
        tmp_path / "gate",
        workers=["b"],
    )
    eventually(lambda: any(cluster.client.processing().values()))
    options = ["--scheduler", cluster.address, "--layout", "3x2"]
    with cluster.undisturbed(), started(tmp_path, "sweep", file, *options) as command:
        eventually(lambda: len([p for p in tmp_path.glob("seen-*") if p.read_text()]) == 2)
        command.process.kill()
        assert "The cluster is busy" in command.process.communicate()[1]
    (tmp_path / "gate").touch()
    assert theirs.result() == "done"
    assert {path.read_text() for path in tmp_path.glob("seen-*")} == {"2\n"}


def test_a_model_past_its_timeout_fails_alone(cluster, tmp_path):
    (tmp_path / "job.py").write_text(
        "import pathlib, time\n"
        "def fit(job):\n"
        "    while job.index == 1 and not pathlib.Path(job.params['gate']).exists():\n"
        "        time.sleep(0.05)\n"
    )
    workload = {"kind": "function", "fit": f"{tmp_path}/job.py:fit"}
    workload["params"] = {"gate": str(tmp_path / "gate")}
    document = {"workload": workload, "sweep": {"models": 40}, "measure": {"timeout": 0.5}}
    with cluster.undisturbed():
        *good, bad = sweep(document, tmp_path, cluster.client).candidates
        (tmp_path / "gate").touch()
    assert {row.status for row in good} == {"ok"}
    assert (bad.params, "ran past its timeout" in bad.reason) == ({"index": 1}, True)


def test_a_gpu_layout_is_refused_where_no_worker_has_a_card(cluster, tmp_path):
    if setup_of({"workload": function("nap")}).machine.gpus.cards:
        pytest.skip("these workers have a card")
    document = {"workload": function("nap"), "sweep": {"models": 2}}
    with pytest.raises(throughput.InputError, match="needs a GPU, and no worker has one"):
        sweep(document, tmp_path, cluster.client, Layout(gpus=1))
    assert not (tmp_path / "run").exists()


def test_a_paused_worker_gives_up_its_models_and_a_stuck_one_comes_back(
    cluster, tmp_path, monkeypatch
):
    def set_status(name, dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = False
        dask_worker.status = type(dask_worker.status)[name]

    monkeypatch.setattr("throughput.search.engine.backends.cluster.PAUSE_SECONDS", 1)
    (tmp_path / "job.py").write_text(
        "import time\ndef fit(job):\n    time.sleep(2.5 * (not job.index))"
    )
    workload = {"kind": "function", "fit": f"{tmp_path}/job.py:fit"}
    document = {"workload": workload, "sweep": {"models": 5}, "measure": {"timeout": 0.2}}
    paused = [cluster.address_of("a")]
    cluster.client.run(set_status, "paused", workers=paused)
    try:
        result = sweep(document, tmp_path, cluster.client)
    finally:
        cluster.client.run(set_status, "running", workers=paused)
    assert [row.status for row in result.candidates] == ["ok"] * 4 + ["failed"]
    assert any(f"paused the worker at {paused[0]}" in text for text in result.warnings)


def test_a_killed_worker_loses_no_result_and_doubles_none(cluster, tmp_path):
    document = {
        "data": {"synthetic": {"rows": 2000, "features": 10}},
        "workload": {"kind": "xgboost", "rounds": 10},
        "sweep": {"params": {"max_depth": [2, 4], "eta": [n / 20 for n in range(1, 11)]}},
    }
    records = tmp_path / "run/trials.jsonl"

    def hold_the_fifth_model():
        import xgboost

        update, iterations = xgboost.Booster.update, []

        def gated(booster, matrix, iteration, **options):
            iterations.append(iteration)
            while iterations.count(0) > 4 and not (tmp_path / "gate").exists():
                (tmp_path / f"held by {os.getpid()}").touch()
                time.sleep(0.05)
            update(booster, matrix, iteration, **options)

        xgboost.Booster.update = gated

    cluster.client.run(hold_the_fifth_model)
    with ThreadPoolExecutor(1) as thread:
        sweeping = thread.submit(sweep, document, tmp_path, cluster.address)
        try:
            eventually(lambda: len(list(tmp_path.glob("held by *"))) == 2)
            cluster.stop("b")
            cluster.add_worker("c")
            # The first worker is still held, so these are the new one's.
            eventually(lambda: records.read_text().count("\n") > 20)
        finally:
            (tmp_path / "gate").touch()
        remote = sweeping.result().candidates
    local = throughput.sweep(document, out=tmp_path / "local", dashboard="off")
    fits = [json.loads(line) for line in records.read_text().splitlines()]
    counts = Counter((fit["candidate"], fit["fold"]) for fit in fits if "fold" in fit)
    assert (len(counts), set(counts.values())) == (60, {1})
    assert [(r.params, r.score) for r in remote] == [
        (r.params, r.score) for r in local._summary.candidates
    ]


def test_a_worker_may_retire_and_its_keys_may_be_moved(cluster, tmp_path):
    async def evict_all():
        from throughput.remote import worker_state

        for lease in list(worker_state._states):
            await worker_state.release_state(lease)

    workload = {"kind": "command", "argv": ["sleep", "0.2"]}
    records, client = tmp_path / "run/trials.jsonl", cluster.client
    with ThreadPoolExecutor(1) as thread:
        document = {"workload": workload, "sweep": {"models": 30}}
        sweeping = thread.submit(sweep, document, tmp_path, cluster.address)
        eventually(lambda: records.exists() and records.read_text().count("\n") > 3)
        client.retire_workers([cluster.address_of("c")])
        client.run(evict_all)
        assert {row.status for row in sweeping.result().candidates} == {"ok"}
    assert records.read_text().count("Fitted") == 30


def test_the_only_worker_may_die_with_the_only_copy_of_the_data(cluster, tmp_path):
    cluster.wait_for(1)  # It has a Nanny.
    (worker_pid,) = cluster.client.run(os.getpid).values()
    script = 'if [ "$0" = 2 ] && mkdir "$1"; then kill -9 "$2"; sleep 1; fi'
    workload = {
        "kind": "command",
        "argv": ["sh", "-c", script, "{index}", str(tmp_path / "once"), worker_pid],
    }
    result = sweep({"workload": workload, "sweep": {"models": 6}}, tmp_path, cluster.address)
    assert [row.status for row in result.candidates] == ["ok"] * 6
    assert (tmp_path / "once").exists()


def test_a_lost_scheduler_leaves_a_resumable_sweep(cluster, tmp_path):
    """It ends the cluster, so it comes last."""
    file = write(tmp_path, {"workload": function("nap", seconds=0.3), "sweep": {"models": 30}})
    records = tmp_path / "run/trials.jsonl"
    with started(
        tmp_path, "sweep", file, "--out", "run", "--scheduler", cluster.address
    ) as command:
        eventually(lambda: records.exists() and records.read_text())
        cluster.stop("scheduler")
        _, errors = command.process.communicate(timeout=300)
    assert command.process.returncode == 1
    assert "the connection to the scheduler was lost" in errors
    assert f"--scheduler {cluster.address} --out run --resume" in errors
    assert "Traceback" not in errors, errors

    document = tmp_path / file
    resumed = throughput.sweep(
        document, layout=Layout(8), out=tmp_path / "run", resume=True, dashboard="off"
    )
    assert [row.score for row in resumed._summary.candidates] == list(range(29, -1, -1))
    assert records.read_text().count("Fitted") == 30
