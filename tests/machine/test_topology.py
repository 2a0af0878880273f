import os
import subprocess
import sys

import psutil
import pytest
from support.machines import linux_files, write_tree

from throughput.machine.resources import this_machine
from throughput.records.machine import Cache, Cpu, GpuSet
from throughput.system.base import System
from throughput.system.linux.kernel_files import read_machine

needs_affinity = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="no affinity")


def test_a_two_socket_machine_is_described(tmp_path):
    root = write_tree(tmp_path, linux_files(4, siblings=2, sockets=2))
    host = read_machine(root, range(8), GpuSet())
    assert (host.model, host.vector_flags) == ("Test CPU", ("sse4_2", "avx", "avx2"))
    assert host.cpus == tuple(Cpu(n, n % 4, n % 4 // 2, n % 4 // 2) for n in range(8))
    assert host.caches == (Cache(1, 48 * 2**10, 4), Cache(3, 32 * 2**20, 2))
    assert (host.memory_bytes, host.available_bytes) == (64 * 2**30, 48 * 2**30)
    assert (host.quota_cpus, host.can_pin, host.limitations) == (None, True, ())


def test_only_what_the_mask_reaches_is_counted(tmp_path):
    root = write_tree(tmp_path, linux_files(4, siblings=2, sockets=2, adjacent=True))
    host = read_machine(root, {5, 6, 7}, GpuSet())
    assert host.cpus == (Cpu(5, 4, 1, 1), Cpu(6, 6, 1, 1), Cpu(7, 6, 1, 1))
    assert (host.cores, host.caches[-1].count) == (2, 1)


def test_a_sandbox_without_sys_counts_each_cpu_as_a_core(tmp_path):
    files = {name: text for name, text in linux_files(4).items() if name.startswith("proc")}
    host = read_machine(write_tree(tmp_path, files), {1, 3}, GpuSet())
    assert (host.cpus, host.caches, host.can_pin) == ((Cpu(1, 1), Cpu(3, 3)), (), True)
    assert ["topology" in spot for spot in host.limitations] == [True]


def test_an_os_without_affinity_or_proc_says_what_it_cannot_see(monkeypatch):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 8 if logical else 4)
    host = System().read_machine(GpuSet())
    assert (len(host.cpus), host.cores, host.can_pin) == (8, 4, False)
    assert host.memory_bytes == psutil.virtual_memory().total
    assert "not pinned" in host.limitations[0]
    assert "no /proc" in " ".join(host.limitations)


@needs_affinity
def test_this_machine_is_the_mask():
    assert set(this_machine().cpu_ids) == os.sched_getaffinity(0)


@needs_affinity
@pytest.mark.parametrize("variable", ["OMP_PROC_BIND", "GOMP_CPU_AFFINITY"])
def test_the_mask_is_as_it_was_before_openmp_bound_the_thread(variable):
    mask = sorted(os.sched_getaffinity(0))
    with_an_absent_cpu = ",".join(map(str, [*mask, max(os.cpu_count(), mask[-1] + 1)]))
    value = "true" if variable == "OMP_PROC_BIND" else with_an_absent_cpu
    places = {"OMP_PLACES": "threads"} if variable == "OMP_PROC_BIND" else {}
    script = (
        "import ctypes, importlib.metadata, os\n"
        "from throughput.machine.resources import this_machine\n"
        "files = importlib.metadata.files('scikit-learn')\n"
        "found = [str(file.locate()) for file in files if 'libgomp' in file.name]\n"
        "ctypes.CDLL(found[0] if found else 'libgomp.so.1')\n"
        "print(list(this_machine().cpu_ids), len(os.sched_getaffinity(0)))"
    )
    env = {name: text for name, text in os.environ.items() if "OMP_" not in name}
    output = subprocess.check_output(
        [sys.executable, "-c", script], env=env | {variable: value} | places, text=True
    )
    seen, bound_to = output.rsplit(maxsplit=1)
    assert seen == str(mask)
    assert bound_to == "1"
