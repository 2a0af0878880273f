"""Tests under a real Slurm of one node. `make test-slurm` starts one, and runs these in it.

That Slurm claims 8 CPUs, and binds no job to any.
"""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from dask_jobqueue import SLURMCluster
from distributed import Client
from support.running import cli, eventually, experiment, function, write

import throughput
from throughput.search.engine.backends.cluster_start import WAITING

THROUGHPUT = [sys.executable, "-m", "throughput"]
SLOW_TREE = """
import time
from sklearn.tree import DecisionTreeClassifier

class SlowTree(DecisionTreeClassifier):
    def fit(self, X, y):
        time.sleep(1)
        return super().fit(X, y)
"""


def jobs(state="all"):
    states = "PENDING,RUNNING" if state == "all" else state
    return subprocess.check_output(["squeue", "-h", "-o", "%i", "-t", states], text=True).split()


@pytest.fixture
def cluster(tmp_path):
    with SLURMCluster(
        cores=2,
        processes=1,
        memory="2GB",
        log_directory=str(tmp_path),
        shared_temp_directory=str(tmp_path),
        security=True,
        scheduler_options={"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"},
        worker_extra_args=["--host", "127.0.0.1"],
    ) as cluster:
        yield cluster
    eventually(lambda: not jobs())


def test_a_sweep_grows_from_no_workers_and_outlives_all_of_its_jobs(cluster, tmp_path, caplog):
    (tmp_path / "job.py").write_text(SLOW_TREE)
    document = {
        "data": {"synthetic": {"rows": 500, "features": 5}},
        "workload": {"kind": "sklearn", "estimator": f"{tmp_path}/job.py:SlowTree"},
        "sweep": {"params": {"min_samples_leaf": list(range(1, 61))}, "folds": 3},
    }
    records = tmp_path / "remote/trials.jsonl"
    cluster.adapt(minimum_jobs=0, maximum_jobs=3, interval="500ms")
    with Client(cluster, set_as_default=False) as client, ThreadPoolExecutor(1) as thread:
        options = {"dashboard": "off", "out": records.parent, "scheduler": client}
        sweep = thread.submit(throughput.sweep, document, **options)
        eventually(
            lambda: len(client.nthreads()) == 3 and records.read_text().count("\n") > 20, 120
        )
        cancelled = jobs()
        assert len(cancelled) == 3
        subprocess.run(["scancel", "--signal=KILL", "--full", *cancelled], check=True)
        eventually(lambda: set(jobs("RUNNING")) - set(cancelled), 120)
        remote = sweep.result(300)
        eventually(lambda: not jobs())
    assert caplog.text.count(WAITING) == 1

    document["workload"]["estimator"] = "sklearn.tree.DecisionTreeClassifier"
    local = throughput.sweep(document, out=tmp_path / "local", dashboard="off")
    scores = [
        {row.params["min_samples_leaf"]: row.score for row in own._summary.candidates}
        for own in (remote, local)
    ]
    assert scores[0] == scores[1]
    assert len(set(scores[0].values())) > 10


def test_each_job_on_a_node_is_used_in_full(cluster, tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, time\ndef fit(job):\n    time.sleep(0.3)\n"
        "    return int(os.environ['SLURM_JOB_ID'])\n"
    )
    document = {"workload": {"kind": "function", "fit": f"{tmp_path}/job.py:fit"}}
    cluster.scale(jobs=3)
    with Client(cluster, set_as_default=False) as client:
        client.wait_for_workers(3, 120)
        options = {"dashboard": "off", "out": tmp_path / "run", "scheduler": client}
        result = throughput.sweep(document | {"sweep": {"models": 60}}, layout="2x1", **options)
        assert {row.score for row in result._summary.candidates} == set(map(int, jobs()))


def test_an_allocation_is_respected_though_nothing_binds_it(tmp_path):
    file = write(tmp_path, experiment(function("nap"), {"workers": ["cpus", 2]}))
    options = ["--json", "--dashboard", "off"]
    done = cli("grid", file, *options, cwd=tmp_path, before=["srun", "-c1", "--mem=1G"])
    result = json.loads(done.stdout)
    assert (result["machine"]["quota_cpus"], result["machine"]["memory_bytes"]) == (1, 2**30)
    rows = {row["id"]: (row["status"], row["reason"]) for row in result["layouts"]}
    assert rows == {
        "1x1": ("ok", None),
        "2x1": ("skipped", "would take other jobs' CPUs, as this one has only 1"),
    }


def test_the_script_that_plan_prints_runs_unedited(tmp_path):
    file = write(tmp_path, experiment(function("nap"), {"workers": 2}))
    assert cli("grid", file, "--out", "run", "--dashboard", "off", cwd=tmp_path).returncode == 0
    plan = cli("plan", "run", "--models", 5000, cwd=tmp_path).stdout
    script = re.search(r"(?ms)^#!/bin/bash\n#SBATCH.*?^srun .*?$", plan)[0]
    (tmp_path / "job.sh").write_text(script + "\n")
    task = ["sh", "-c", 'echo "$SLURM_PROCID of $SLURM_NTASKS on $OMP_NUM_THREADS"']
    subprocess.run(
        ["sbatch", "--wait", "-o", "out", "-e", "errors", "job.sh", *task], cwd=tmp_path, check=True
    )
    assert sorted((tmp_path / "out").read_text().splitlines()) == ["0 of 2 on 1", "1 of 2 on 1"]
