"""The Slurm script of the docs, run on loopback behind stand-ins for the cluster's programs."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
from support.running import ROOT, function, linux_only, write

pytestmark = pytest.mark.slow

STAND_INS = {
    "srun": 'shift 2; exec "$@"',
    "sleep": "true",
    "python": f'exec {sys.executable} "$@"',
    "dask": f"""
        [ "$1" = scheduler ] && more="--port 0" || more="--nworkers 1"
        exec {sys.executable} -m dask "$@" --host 127.0.0.1 $more""",
    "throughput": f"""
        [ "$1" = sweep ] || exit 0
        cp "$4" scheduler.json
        exec {sys.executable} -m throughput sweep e.toml --scheduler "$4" --json > sweep.json""",
}


@linux_only
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_the_script_makes_a_cluster_that_needs_its_keys(tmp_path):
    script = re.search(
        r"(?s)```sh\n(#!/bin/bash.*?)```", (ROOT / "docs/guides/clusters-and-slurm.md").read_text()
    )
    for name, code in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{code}\n")
        (tmp_path / name).chmod(0o700)
    write(tmp_path, {"workload": function("nap"), "sweep": {"models": 2}})
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_NNODES": "1"}
    options = {"cwd": tmp_path, "env": os.environ | env, "start_new_session": True}
    with subprocess.Popen(["bash", "-c", script[1]], **options) as job:
        try:
            assert job.wait(120) == 0
        finally:
            os.killpg(job.pid, signal.SIGKILL)  # As Slurm does when the script ends.
    assert json.loads((tmp_path / "scheduler.json").read_text())["address"].startswith("tls://")
    assert json.loads((tmp_path / "sweep.json").read_text())["best_score"] == 1
    assert not list(tmp_path.glob("*/key"))
