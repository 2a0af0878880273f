"""Placement on the recorded topologies of real machines, and sampling on many CPUs.

Each machine's /sys is rebuilt from a published listing of its CPUs:
- a Core i5-14600K, from Windows's list of its cores in the tracker of SimonvBez/CPUSetSetter;
- two EPYC 7451, from `lscpu`'s output in util-linux's tests;
- two Kunpeng 920, from `lstopo`'s output in hwloc's tests.
"""

import os
from collections import Counter

import pytest
from support.machines import machine, write_tree

from throughput.local.telemetry import MAX_SAMPLED_WORKERS, TelemetrySampler
from throughput.placement import place
from throughput.records.layout import Layout
from throughput.records.machine import GpuSet
from throughput.system import SYSTEM, linux
from throughput.system.linux.kernel_files import read_machine

CPU = "sys/devices/system/cpu/cpu"


def listed(cpus):
    return ",".join(map(str, cpus))


def read(root, cores, per_l3, per_node, packages, further=None, mask=None):
    """`cores` has the CPUs of each core. The others count cores, or give each package's id."""
    files = dict(further or {})
    for number, siblings in enumerate(cores):
        l3, node = (
            [cpu for core in cores[number - number % size :][:size] for cpu in core]
            for size in (per_l3, per_node)
        )
        files[f"sys/devices/system/node/node{number // per_node}/cpulist"] = listed(node)
        for cpu in siblings:
            own = {
                "topology/thread_siblings_list": listed(siblings),
                "topology/physical_package_id": packages[number * len(packages) // len(cores)],
                "cache/index3/level": 3,
                "cache/index3/size": "8192K",
                "cache/index3/shared_cpu_list": listed(l3),
            }
            files |= {f"{CPU}{cpu}/{name}": value for name, value in own.items()}
    ids = mask or [cpu for core in cores for cpu in core]
    return read_machine(write_tree(root, files), ids, GpuSet())


def hybrid(root, further=None, mask=None):
    cores = [(cpu, cpu + 1) for cpu in range(0, 12, 2)] + [(cpu,) for cpu in range(12, 20)]
    return read(root, cores, 14, 14, [0], further or {"sys/devices/cpu_atom/cpus": "12-19"}, mask)


@pytest.fixture(scope="module")
def epyc(tmp_path_factory):
    return read(tmp_path_factory.mktemp("epyc"), [(n, n + 48) for n in range(48)], 3, 6, [0, 1])


def masks(host, text, turn=0):
    return [slot.cpus for slot in place(host, Layout.parse(text), turn)]


def caches_of(host, cpus):
    return {number for number, group in enumerate(host.l3_groups) if set(group) & set(cpus)}


def test_the_baseline_stays_on_fast_cores_and_those_are_filled_first(tmp_path):
    host = hybrid(tmp_path)
    assert (host.cores, host.slow_cpus) == (14, tuple(range(12, 20)))
    assert {masks(host, "1x1", turn)[0] for turn in range(40)} == {(n,) for n in range(0, 12, 2)}
    assert masks(host, "1x7") == [(0, 2, 4, 6, 8, 10, 12)]
    assert masks(host, "4x2") == [(0, 2), (4, 6), (8, 10), (12, 13)]
    assert sorted(masks(host, "20x1")) == [(cpu,) for cpu in range(20)]


@pytest.mark.parametrize(
    ("name", "fast", "slow", "found"),
    [
        ("cpu_capacity", 1024, 446, 8),
        ("cpufreq/cpuinfo_max_freq", 5_300_000, 4_000_000, 8),
        ("cpufreq/cpuinfo_max_freq", 5_300_000, 5_000_000, 0),
    ],
)
def test_slow_cores_are_also_known_by_their_speed(tmp_path, name, fast, slow, found):
    files = {f"{CPU}{cpu}/{name}": fast if cpu < 12 else slow for cpu in range(20)}
    assert len(hybrid(tmp_path, files).slow_cpus) == found


def test_no_core_is_slow_where_a_mask_leaves_only_one_kind(tmp_path):
    assert hybrid(tmp_path, mask=range(12, 16)).slow_cpus == ()


@pytest.mark.parametrize("workers", [8, 16, 24, 48, 96])
def test_workers_are_spread_evenly_over_an_epycs_caches(epyc, workers):
    counts = Counter(caches_of(epyc, cpus).pop() for cpus in masks(epyc, f"{workers}x1"))
    assert len(counts) == min(workers, 16)
    assert max(counts.values()) - min(counts.values()) <= 1


@pytest.mark.parametrize(("text", "caches"), [("16x3", 1), ("16x2", 1), ("16x6", 1), ("8x6", 2)])
def test_a_model_spans_as_few_caches_as_it_can(epyc, text, caches):
    assert {len(caches_of(epyc, cpus)) for cpus in masks(epyc, text)} == {caches}


def test_the_baseline_comes_to_every_cache(epyc):
    assert len({caches_of(epyc, masks(epyc, "1x1", turn)[0]).pop() for turn in range(16)}) == 16


def test_an_arm_server_with_no_siblings_and_odd_package_ids(tmp_path):
    capacities = {f"{CPU}{cpu}/cpu_capacity": 1024 for cpu in range(128)}
    host = read(tmp_path, [(n,) for n in range(128)], 32, 32, [36, 37], capacities)
    assert (host.cores, host.slow_cpus, len(host.l3_groups)) == (128, (), 4)
    assert masks(host, "4x32") == [tuple(range(n, n + 32)) for n in range(0, 128, 32)]
    assert Counter(cpu // 32 for (cpu,) in masks(host, "64x1")) == dict.fromkeys(range(4), 16)


def test_a_sample_reads_no_more_on_256_cpus_than_on_8(monkeypatch):
    def files_read(workers):
        host, paths = machine(workers), []
        # This process stands for each of the workers.
        slots, pids = place(host, Layout(workers)), [os.getpid()] * workers
        sampler = TelemetrySampler(host, slots, os.getppid(), pids, [])
        sampler._next_sample = 0
        with monkeypatch.context() as patch:
            patch.setattr(linux, "read_int", paths.append)
            patch.setattr(SYSTEM, "thread_times", lambda pid: paths.append(pid) or {})
            patch.setattr(
                SYSTEM, "process_trees", lambda _, roots: paths.extend(roots) or {pids[0]: pids[:1]}
            )
            sampler.sample_if_due()
        return len(paths)

    assert 0 < files_read(256) == files_read(MAX_SAMPLED_WORKERS)
