"""A Slurm allocation that nothing enforces, and the code that macOS runs, on real processes."""

import subprocess
import sys

import psutil
import pytest
from msgspec.structs import replace
from support.machines import machine
from support.running import eventually

from throughput.errors import describe_exit
from throughput.search.engine.backends import memory
from throughput.system.linux.slurm import within_allocation
from throughput.system.posix import Posix

JOB = {"SLURMD_NODENAME": "n1", "SLURM_CPUS_ON_NODE": "8", "SLURM_GTIDS": "0"}


@pytest.mark.parametrize(
    ("env", "cpus", "gibibytes"),
    [
        (JOB, 8, None),
        (JOB | {"SLURM_GTIDS": "4,5,6,7", "SLURM_MEM_PER_NODE": "8192"}, 2, 2),
        (JOB | {"SLURM_MEM_PER_CPU": "512"}, 8, 4),
        (JOB | {"SLURM_CPUS_ON_NODE": "32", "SLURM_MEM_PER_NODE": "0"}, None, None),
        ({"SLURM_CPUS_ON_NODE": "8", "SLURM_MEM_PER_NODE": "1024"}, None, None),
    ],
)
def test_a_task_has_its_share_of_its_job(env, cpus, gibibytes):
    whole = machine(32)
    own = within_allocation(whole, env, used_bytes=10**8)
    assert (own.quota_cpus, own.enforces_quota) == (cpus, cpus is None)
    available = gibibytes * 2**30 - 10**8 if gibibytes else whole.available_bytes
    assert own.available_bytes == available


def test_tasks_share_their_jobs_memory_though_a_cgroup_shows_each_all_of_it():
    limited = replace(machine(2), memory_bytes=8 * 2**30, available_bytes=8 * 2**30)
    env = JOB | {"SLURM_GTIDS": "0,1,2,3", "SLURM_MEM_PER_NODE": "8192"}
    assert within_allocation(limited, env, used_bytes=0).available_bytes == 2 * 2**30


def test_a_task_that_is_bound_to_a_whole_core_keeps_both_of_its_cpus():
    core = machine(1, siblings=2)
    assert within_allocation(core, JOB | {"SLURM_CPUS_ON_NODE": "1"}, 0) == core


def test_the_memory_guard_works_without_proc(monkeypatch):
    monkeypatch.setattr(memory, "SYSTEM", Posix())
    code = "held = b'x' * 300_000_000; print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as worker:
        worker.stdout.readline()
        budget = memory.MemoryBudget(10**9, guessed_bytes=10**7, max_workers=16)
        budget.update([worker.pid], finished=16)
        worker.kill()
    assert budget.workers == 2


def test_a_child_ends_with_its_parent_without_linuxs_signal():
    child = (
        "import os, time; from throughput.system.posix import PosixProcesses; "
        "PosixProcesses().follow_parent(os.getppid()); print(os.getpid(), flush=True); "
        "time.sleep(100)"
    )
    code = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        orphan = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    eventually(lambda: not orphan.is_running() or orphan.status() == "zombie", 20)


def test_a_crash_on_windows_is_named():
    assert describe_exit(0xC0000005) == "was ended by an access violation (0xC0000005)"
