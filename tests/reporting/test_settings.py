"""The settings that a plan prints give its layout when they are run from a file, unedited."""

import json
import os
import subprocess
import sys

import pytest
from msgspec.structs import replace
from support.machines import machine
from support.running import two_cpus
from support.simulation import World, stored

import throughput
from throughput.experiment.read import block_of
from throughput.records.experiment import CommandSpec
from throughput.records.layout import Layout, Variant
from throughput.reporting.document import Code
from throughput.reporting.settings import settings

# A model that counts the threads which do work while it runs, in BLAS and then in OpenMP. Python's
# other threads are left out: they are another worker of Optuna's, or Dask's event loop.
MODEL = """
import json, threading, time
import numpy, psutil, threadpoolctl
from sklearn.ensemble import HistGradientBoostingRegressor

X = numpy.random.default_rng(0).random((700, 700))

def working(work):
    # OpenBLAS's threads spin for 2**28 cycles after their last job, and would count as working.
    time.sleep(0.5)
    before = {t.id: t.user_time for t in psutil.Process().threads()}
    end = time.thread_time() + 0.3
    while time.thread_time() < end:
        work()
    busy = {t.id for t in psutil.Process().threads() if t.user_time - before.get(t.id, 0) > 0.12}
    others = set(threading.enumerate()) - {threading.current_thread()}
    return len(busy - {thread.native_id for thread in others})

def fit(job):
    rows = X.reshape(-1, 10)
    boost = lambda: HistGradientBoostingRegressor(max_iter=20).fit(rows, rows[:, 0])
    seen = {"worker": threading.get_native_id()}
    seen["limits"] = sorted({pool["num_threads"] for pool in threadpoolctl.threadpool_info()})
    seen["working"] = [working(lambda: X @ X), working(boost)]
    with open(f"seen-{job}.json", "w") as file:
        json.dump(seen, file)
    return 0
"""
CARD_MODEL = """
import glob, json, os, time

def fit(job):
    with open(f"seen-{job}.json", "w") as file:
        json.dump({"card": os.getenv("CUDA_VISIBLE_DEVICES")}, file)
    while len(glob.glob("seen-*.json")) < 2:  # So that the other worker takes the other job.
        time.sleep(0.05)
"""
BEFORE = {
    "joblib": "",
    "throughput": "",
    "Optuna": "import optuna\nstudy = optuna.create_study()\nobjective = lambda t: fit(t.number)\n",
    # This is what any earlier Client leaves behind.
    "Dask": "import os\nif __name__ == '__main__': os.environ['OMP_NUM_THREADS'] = '1'\n",
}


def snippets(folder, id, cpus=2, siblings=1, gpus=0, machines=1, workload=None):
    layout, world = Layout.parse(id), World(machine(cpus, siblings=siblings, gpus=gpus))
    run = stored(folder / "run", world, [block_of(layout, Variant())], repeats=1)
    models = layout.models_at_once * machines
    (plan,) = throughput.plan(run, models, layout=id, machines=machines).plans
    summary = replace(run._summary, workload=workload or run._summary.workload)
    return {b.title: b.text for b in settings(plan, models, summary) if isinstance(b, Code)}


def seen_with(folder, tool, id, env=None, model=MODEL, **options):
    (folder / "model.py").write_text(model)
    head = f"from model import fit\njobs = range({Layout.parse(id).models_at_once})\n{BEFORE[tool]}"
    (folder / "train.py").write_text(head + snippets(folder, id, **options)[tool])
    env = os.environ | (env or {})
    subprocess.run([sys.executable, "train.py"], cwd=folder, env=env, check=True, timeout=300)
    return [json.loads(file.read_text()) for file in folder.glob("seen-*.json")]


@pytest.mark.slow
@two_cpus
@pytest.mark.parametrize(
    ("workers", "threads"),
    [(1, 1), *(pytest.param(*both, marks=pytest.mark.alone) for both in [(1, 2), (2, 1)])],
)
@pytest.mark.parametrize("tool", ["joblib", "Dask", "Optuna"])
def test_the_threads_that_work_are_those_of_the_layout(tmp_path, tool, workers, threads):
    seen = seen_with(tmp_path, tool, f"{workers}x{threads}")
    assert len({model["worker"] for model in seen}) == workers
    assert [model["limits"] for model in seen] == [[threads]] * workers
    assert [model["working"] for model in seen] == [[threads, threads]] * workers


@pytest.mark.slow
def test_dask_gives_each_worker_its_card(tmp_path):
    env = {"CUDA_VISIBLE_DEVICES": "5,3"}
    seen = seen_with(tmp_path, "Dask", "2x1@2gpu", env, CARD_MODEL, gpus=2)
    assert sorted(model["card"] for model in seen) == ["3", "5"]


STREAM_MODEL = """
import json, os, pathlib, threading
all_running = threading.Barrier(3, timeout=60)
def fit(job):
    all_running.wait()
    pathlib.Path(f"seen-{threading.get_ident()}.json").write_text(json.dumps(os.getpid()))
    return 0
"""


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["joblib", "Dask", "Optuna"])
def test_streams_are_threads_of_one_process_in_each_tool(tmp_path, tool):
    pids = seen_with(tmp_path, tool, "1x1@1gpu,streams=3", model=STREAM_MODEL, cpus=4, gpus=1)
    assert (len(pids), len(set(pids))) == (3, 1)


def test_ray_and_slurm_give_each_stream_a_cpu(tmp_path):
    code = snippets(tmp_path, "2x1@2gpu,streams=4", cpus=8, gpus=2)
    assert list(code) == ["throughput", "Dask", "Ray", "Slurm"]
    assert "num_cpus=4, num_gpus=1, max_concurrency=4" in code["Ray"]
    compile(code["Ray"], "Ray", "exec")
    assert "--ntasks-per-node=2 --cpus-per-task=4" in code["Slurm"]


def test_a_gpu_layout_is_offered_only_where_each_worker_gets_a_card(tmp_path):
    code = snippets(tmp_path, "4x1@2gpu", cpus=8, gpus=2)
    assert list(code) == ["throughput", "Dask", "Ray", "Slurm"]
    assert 'throughput.cluster("4x1@2gpu")' in code["throughput"]
    assert "num_cpus=1, num_gpus=0.5, max_calls=0" in code["Ray"]
    assert "ray.init()\n" in code["Ray"]
    assert "--gpu-bind=map_gpu:0,1" in code["Slurm"]


def test_slurm_starts_a_task_for_each_worker_of_every_node_on_whole_cores(tmp_path):
    script = snippets(tmp_path, "4x2", cpus=8, siblings=2, machines=3)["Slurm"]
    assert "--nodes=3 --ntasks-per-node=4 --cpus-per-task=2 --hint=nomultithread" in script
    # One worker alone holds 200 MB, of which the measured workers shared half.
    assert "--mem=954M" in script
    (tmp_path / "srun").write_text('#!/bin/sh\necho "$OMP_NUM_THREADS $*"')
    (tmp_path / "srun").chmod(0o700)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    output = subprocess.check_output(["bash", "-c", script, "-", "./train"], env=env, text=True)
    assert output == "2 --cpus-per-task=2 --hint=nomultithread ./train\n"


def test_a_command_gets_a_script_and_no_advice_on_n_jobs(tmp_path):
    workload = CommandSpec(argv=("./train", "--pool", "{threads}"))
    code = snippets(tmp_path, "2x2", cpus=4, workload=workload)
    assert list(code) == ["throughput", "Shell", "Slurm"]
    command = ["sh", "-c", "echo {index} $OMP_NUM_THREADS"]
    output = subprocess.check_output(["bash", "-c", code["Shell"], "-", *command], text=True)
    assert sorted(output.splitlines()) == ["0 2", "1 2"]
