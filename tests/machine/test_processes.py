import os
import subprocess
import sys
from pathlib import Path

import pytest

from throughput.system import SYSTEM

MIB = 2**20
# Holds 40 MiB, has given back 60 MiB, and has a child. Both end when their input is closed.
WORKER = """
import subprocess, sys, time
held, released = b"x" * 40 * 2**20, b"x" * 60 * 2**20
del released
child = subprocess.Popen(["cat"])
print(child.pid, time.process_time(), flush=True)
child.wait()
"""


@pytest.fixture(scope="module")
def worker():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WORKER], **pipes) as process:
        child, seconds = process.stdout.readline().split()
        yield process.pid, int(child), float(seconds)


@pytest.mark.slow
def test_a_family_holds_a_workers_descendants(worker):
    pid, child, _ = worker
    assert SYSTEM.process_trees(os.getpid(), [pid]) == {pid: [pid, child]}


@pytest.mark.slow
def test_cpu_time_agrees_with_the_workers_own_clock(worker):
    pid, child, seconds = worker
    assert SYSTEM.cpu_seconds([pid, child]) == pytest.approx(seconds, abs=0.1)


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="no schedstat")
def test_thread_time_agrees_with_the_workers_own_clock(worker):
    pid, _, seconds = worker
    assert SYSTEM.thread_times(pid)[pid].cpu_seconds == pytest.approx(seconds, abs=0.1)


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/smaps_rollup").exists(), reason="no smaps_rollup")
def test_a_footprint_counts_memory_given_back_since_the_peak(worker):
    memory_use = SYSTEM.memory_use(worker[0])
    assert 95 * MIB < memory_use.private_bytes <= memory_use.share_bytes < 160 * MIB


def test_a_process_that_has_ended_reads_as_unknown():
    with subprocess.Popen(["true"]) as ended:
        pass
    assert SYSTEM.process_trees(os.getpid(), [ended.pid]) == {ended.pid: [ended.pid]}
    assert SYSTEM.cpu_seconds([ended.pid]) is None
    assert SYSTEM.thread_times(ended.pid) == {}
    assert SYSTEM.memory_use(ended.pid) is None
