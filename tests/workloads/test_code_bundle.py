"""A workload's code on a host that can't see this one's files."""

import os
import shutil
import subprocess
import sys

import psutil
import pytest
from support.machines import write_tree
from support.running import eventually

from throughput.errors import InputError
from throughput.records.experiment import CommandSpec, FunctionSpec
from throughput.workloads import code_bundle
from throughput.workloads.base import Job
from throughput.workloads.code_bundle import CodeBundle
from throughput.workloads.loader import WorkloadLoader
from throughput.workloads.supervision import Supervision, supervision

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
    homes = [write_tree(tmp_path / str(at), CODE | edit) for at, edit in enumerate(edits)]
    first, same, other = (code_bundle.code_fingerprint(bundle(home).loader) for home in homes)
    assert first == same != other


def test_a_command_gets_its_script_threads_and_card_and_keeps_its_output(tmp_path, monkeypatch):
    script = '#!/bin/sh\necho "$OMP_NUM_THREADS $CUDA_VISIBLE_DEVICES" > "$1"; sleep "$2"'
    home = write_tree(tmp_path / "home", {"train": script})
    (home / "train").chmod(0o755)
    packed = CodeBundle.of(WorkloadLoader(CommandSpec(("./train", "model.txt", "{index}")), home))
    shutil.rmtree(home)
    monkeypatch.chdir(tmp_path)
    supervisor = Supervision(os.environ | {"CUDA_VISIBLE_DEVICES": "GPU-1"}, 3, timeout_seconds=1)
    token = supervision.set(supervisor)
    try:
        with packed.unpacked(tmp_path / "there") as loader:
            fit = loader.load().prepare(JOB, None)
            with pytest.raises(TimeoutError, match="ran past its timeout"):
                fit(1000)
    finally:
        supervision.reset(token)
        supervisor.abandon()
    assert (tmp_path / "model.txt").read_text() == "3 GPU-1\n"


def test_a_command_ends_with_a_worker_that_is_killed(tmp_path):
    worker = (
        "import os\nfrom throughput.workloads.supervision import Supervision\n"
        "Supervision(os.environ, 1, 0).call(['sh', '-c', 'sleep 0.5; echo $$; exec sleep 1000'])"
    )
    with subprocess.Popen([sys.executable, "-c", worker], stdout=subprocess.PIPE) as process:
        command = psutil.Process(int(process.stdout.readline()))
        process.kill()
        eventually(lambda: not command.is_running() or command.status() == "zombie", 10)
