import pytest
from support.machines import linux_files, write_tree

from throughput.placement import place
from throughput.records.layout import Layout
from throughput.records.machine import GpuSet
from throughput.system.linux.kernel_files import cpu_quota, read_machine, throttled_seconds

GIB = 2**30
TOP = "sys/fs/cgroup"

V2 = {
    "proc/self/cgroup": "0::/pod/job",
    "proc/self/mountinfo": f"30 24 0:26 / /{TOP} rw,nosuid shared:4 - cgroup2 cgroup2 rw",
    f"{TOP}/pod/cpu.max": "150000 100000",
    f"{TOP}/pod/cpu.stat": "nr_throttled 7\nthrottled_usec 2500000",
    f"{TOP}/pod/job/cpu.max": "max 100000",
    f"{TOP}/pod/memory.max": 4 * GIB,
    f"{TOP}/pod/memory.current": 3 * GIB,
    f"{TOP}/pod/memory.stat": f"anon {2 * GIB}\nactive_file {GIB // 2}\ninactive_file {GIB // 2}",
    f"{TOP}/pod/job/memory.max": "max",
}


def v1(mounted="/", pod="pod/"):
    cpu, memory = f"{TOP}/cpu,cpuacct/{pod}", f"{TOP}/memory/{pod}"
    return {
        "proc/self/cgroup": "5:memory:/pod/job\n4:cpu,cpuacct:/pod/job\n3:cpuset:/other\n0::/",
        "proc/self/mountinfo": (
            f"31 24 0:27 {mounted} /{TOP}/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
            f"32 24 0:28 {mounted} /{TOP}/memory rw - cgroup cgroup rw,memory\n"
            f"33 24 0:29 / /{TOP}/cpuset rw - cgroup cgroup rw,cpuset\n"
            f"34 24 0:30 / /{TOP}/unified rw - cgroup2 cgroup2 rw"
        ),
        f"{cpu}cpu.cfs_quota_us": 75000,
        f"{cpu}cpu.cfs_period_us": 50000,
        f"{cpu}cpu.stat": "nr_throttled 7\nthrottled_time 2500000000",
        f"{cpu}job/cpu.cfs_quota_us": -1,
        f"{cpu}job/cpu.cfs_period_us": 100000,
        f"{memory}memory.limit_in_bytes": 4 * GIB,
        f"{memory}memory.usage_in_bytes": 3 * GIB,
        f"{memory}memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}",
        f"{memory}job/memory.limit_in_bytes": 9223372036854771712,
    }


def read(tmp_path, files):
    return read_machine(write_tree(tmp_path, linux_files(4) | files), range(4), GpuSet())


@pytest.mark.parametrize("files", [V2, v1(), v1("/pod", "")], ids=["v2", "v1", "v1-container"])
def test_limits_on_an_ancestor_apply(tmp_path, files):
    host = read(tmp_path, files)
    assert (host.quota_cpus, host.usable_cpus, host.usable_cores) == (1.5, 1.5, 1.5)
    assert (host.memory_bytes, host.available_bytes) == (4 * GIB, 2 * GIB)
    assert throttled_seconds(cpu_quota(tmp_path)) == 2.5
    assert [slot.cpus for slot in place(host, Layout())] == [(0, 1, 2, 3)]


def test_the_tightest_limit_wins(tmp_path):
    own = {f"{TOP}/pod/job/cpu.max": "50000 100000", f"{TOP}/pod/job/memory.max": 3 * GIB}
    host = read(tmp_path, V2 | own)
    assert (host.quota_cpus, host.memory_bytes, host.available_bytes) == (0.5, 3 * GIB, 2 * GIB)


def test_limits_above_the_hardware_are_no_limits(tmp_path):
    wide = {f"{TOP}/pod/cpu.max": "400000 100000", f"{TOP}/pod/memory.max": 999 * GIB}
    host = read(tmp_path, V2 | wide)
    assert (host.quota_cpus, host.memory_bytes, host.available_bytes) == (None, 64 * GIB, 48 * GIB)


def test_a_cgroup_over_its_limit_has_no_memory_available(tmp_path):
    assert read(tmp_path, V2 | {f"{TOP}/pod/memory.max": GIB}).available_bytes == 0


def test_a_limit_that_only_slows_a_process_counts(tmp_path):
    high = {f"{TOP}/pod/job/memory.high": 3 * GIB, f"{TOP}/pod/memory.high": "max"}
    assert read(tmp_path, V2 | high).memory_bytes == 3 * GIB


def test_a_container_sees_the_limit_of_an_ancestor_that_is_not_mounted(tmp_path):
    files = v1("/pod", "") | {f"{TOP}/memory/memory.limit_in_bytes": 9223372036854771712}
    files[f"{TOP}/memory/memory.stat"] = f"hierarchical_memory_limit {5 * GIB}"
    host = read(tmp_path, files)
    assert (host.memory_bytes, host.available_bytes) == (5 * GIB, 2 * GIB)
