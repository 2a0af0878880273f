"""A workload's code on a host that can't see this one's files."""

import shutil
import sys

import pytest
from support.machines import write_tree

from throughput.errors import InputError
from throughput.records.experiment import CommandSpec, FunctionSpec
from throughput.workloads import shipping
from throughput.workloads.base import Job
from throughput.workloads.recipe import Recipe
from throughput.workloads.shipping import Shipment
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


def shipment(home):
    return Shipment.of(Recipe(FunctionSpec("../code/shipped_job.py:fit"), home / "experiments"))


@pytest.mark.parametrize("shared", [False, True])
def test_what_is_imported_travels_and_is_forgotten(tmp_path, shared):
    for value in (7, 88):
        home = write_tree(tmp_path / "home", CODE | {"code/shipped_constant.py": f"N = {value}"})
        packed, path = shipment(home), list(sys.path)
        assert len(packed.files) == 4
        if not shared:
            shutil.rmtree(home)
        with packed.unpacked(tmp_path / f"there {value}") as recipe:
            assert recipe.load().prepare(JOB, None)(0).score == value
        assert (sys.path, "parts" in sys.modules) == (path, False)
        assert (tmp_path / f"there {value}").exists() != shared


def test_a_module_that_would_hide_the_users_own_is_refused(tmp_path, monkeypatch):
    packed = shipment(write_tree(tmp_path / "home", CODE))
    monkeypatch.syspath_prepend(write_tree(tmp_path / "stale", {"shipped_constant.py": "N = 0"}))
    with pytest.raises(InputError, match="shipped_constant"), packed.unpacked(tmp_path / "there"):
        pass


def test_code_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(shipping, "MOST_BYTES", 100)
    with pytest.raises(InputError, match="install it on the workers"):
        shipment(write_tree(tmp_path, CODE))


def test_a_command_gets_its_script_threads_and_card_and_keeps_its_output(tmp_path, monkeypatch):
    script = '#!/bin/sh\necho "$OMP_NUM_THREADS $CUDA_VISIBLE_DEVICES" > "$1"; sleep "$2"'
    home = write_tree(tmp_path / "home", {"train": script})
    (home / "train").chmod(0o755)
    packed = Shipment.of(Recipe(CommandSpec(("./train", "model.txt", "{index}")), home))
    shutil.rmtree(home)
    monkeypatch.chdir(tmp_path)
    token = supervision.set(Supervision(3, "GPU-1", timeout_seconds=1))
    try:
        with packed.unpacked(tmp_path / "there") as recipe:
            fit = recipe.load().prepare(JOB, None)
            with pytest.raises(TimeoutError, match="ran past its timeout"):
                fit(1000)
    finally:
        supervision.reset(token)
    assert (tmp_path / "model.txt").read_text() == "3 GPU-1\n"
