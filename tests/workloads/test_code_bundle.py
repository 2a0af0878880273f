"""A workload's code on a host that can't see this one's files."""

import os
import shutil
import subprocess
import sys
from contextlib import closing

import psutil
import pytest
from support.machines import write_tree
from support.running import eventually

from throughput.errors import InputError
from throughput.records.experiment import CommandSpec, FunctionSpec
from throughput.search.callers.sweeps.indexed import IndexedModels
from throughput.search.engine.backends.cluster_worker import CommandProcess
from throughput.search.engine.tasks import FitTask
from throughput.workloads import code_bundle
from throughput.workloads.base import Job
from throughput.workloads.code_bundle import CodeBundle
from throughput.workloads.loader import WorkloadLoader

JOB = Job(0, 1, "cpu", {})
CODE = {
    "code/shipped_job.py": "import json\ndef fit(job):\n    from parts.deep import N\n    return N",
    "code/parts/__init__.py": "",
    "code/parts/deep.py": "from shipped_constant import N",
    "code/shipped_constant.py": "N = 7",
    "code/private.py": "never imported",
    "experiments/e.toml": "",
}


def bundle(home):
    return CodeBundle.of(
        WorkloadLoader(FunctionSpec("../code/shipped_job.py:fit"), home / "experiments")
    )


@pytest.mark.parametrize("shared", [False, True])
def test_what_is_imported_travels_and_is_forgotten(tmp_path, shared):
    for value in (7, 88):
        home = write_tree(tmp_path / "home", CODE | {"code/shipped_constant.py": f"N = {value}"})
        packed, path = bundle(home), list(sys.path)
        assert len(packed.files) == 4
        if not shared:
            shutil.rmtree(home)
        with packed.unpacked(tmp_path / f"there {value}") as loader:
            assert loader.load().prepare(JOB, None)(0).score == value
        assert (sys.path, "parts" in sys.modules) == (path, False)
        assert (tmp_path / f"there {value}").exists() != shared


def test_a_module_that_would_hide_the_users_own_is_refused(tmp_path, monkeypatch):
    packed = bundle(write_tree(tmp_path / "home", CODE))
    monkeypatch.syspath_prepend(write_tree(tmp_path / "stale", {"shipped_constant.py": "N = 0"}))
    with pytest.raises(InputError, match="shipped_constant"), packed.unpacked(tmp_path / "there"):
        pass


def test_code_past_the_limit_is_refused(tmp_path):
    with pytest.raises(InputError, match="install it on the workers"):
        CodeBundle.of(bundle(write_tree(tmp_path, CODE)).loader, max_bytes=100)


def test_the_fingerprint_follows_what_is_imported_and_not_where_it_is(tmp_path):
    edits = [{}, {"code/private.py": "other"}, {"code/shipped_constant.py": "N = 8"}]
    homes = [write_tree(tmp_path / str(index), CODE | edit) for index, edit in enumerate(edits)]
    first, same, other = (code_bundle.code_fingerprint(bundle(home).loader) for home in homes)
    assert first == same != other


def test_a_command_gets_its_script_threads_and_card_and_keeps_its_output(tmp_path, monkeypatch):
    script = (
        '#!/bin/sh\necho "$OMP_NUM_THREADS $CUDA_VISIBLE_DEVICES" > "$1"; echo begun; sleep "$2"'
    )
    home = write_tree(tmp_path / "home", {"train": script})
    (home / "train").chmod(0o755)
    packed = CodeBundle.of(WorkloadLoader(CommandSpec(("./train", "model.txt", "{index}")), home))
    shutil.rmtree(home)
    monkeypatch.chdir(tmp_path)
    env, task = os.environ | {"CUDA_VISIBLE_DEVICES": "GPU-1"}, FitTask({1000: {}}, threads=3)
    with packed.unpacked(tmp_path / "there") as loader:
        trainer = IndexedModels(loader)
        trainer.timeout_seconds = 1
        with closing(CommandProcess(trainer, env, tmp_path)) as process:
            (result,) = process.train(task, lambda: False)
    assert (result.record.error, result.output) == ("it ran past its timeout of 1.0 s", b"begun\n")
    assert (tmp_path / "model.txt").read_text() == "3 GPU-1\n"


WORKER = """
import os, pathlib, sys
from throughput.records.experiment import CommandSpec
from throughput.search.engine.backends.cluster_worker import CommandProcess
from throughput.search.callers.sweeps.indexed import IndexedModels
from throughput.search.engine.tasks import FitTask
from throughput.workloads.loader import WorkloadLoader

spec, here = CommandSpec(("sh", "-c", sys.argv[1])), pathlib.Path()
process = CommandProcess(IndexedModels(WorkloadLoader(spec, here)), os.environ, here)
process.train(FitTask({0: {}}), pathlib.Path("cancelled").exists)
input()
"""


@pytest.mark.parametrize("ending", ["the worker is killed", "it is cancelled", "it ends"])
def test_nothing_that_a_command_starts_outlives_it(tmp_path, ending):
    script = "setsid sleep 1000 & echo $! > part; mv part pid; until [ -e end ]; do sleep 0.1; done"
    arguments = [sys.executable, "-c", WORKER, script]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(arguments, cwd=tmp_path, **pipes) as worker:
        eventually((tmp_path / "pid").exists)
        daemon = psutil.Process(int((tmp_path / "pid").read_text()))
        if ending == "the worker is killed":
            worker.kill()
        else:
            (tmp_path / ("cancelled" if ending == "it is cancelled" else "end")).touch()
        eventually(lambda: not daemon.is_running(), 20)
