import os

import psutil
from support.machines import write_tree

from throughput.machine.resources import traffic_bytes
from throughput.system.base import System
from throughput.system.linux import Linux


def test_cpu_times_are_keyed_by_id_when_one_is_offline(tmp_path):
    second = os.sysconf("SC_CLK_TCK")
    lines = [
        "cpu  9 9 9 9 9 9 9 9 0 0",
        f"cpu0 5 0 5 {2 * second} {second} 0 0 {4 * second} 0 0",
        f"cpu2 5 0 5 {second} 0 0 0 0 0 0",
        "cpu3 0 0 0 0 0 0 0 0 0 0",
        "intr 1 2 3",
    ]
    root = write_tree(tmp_path, {"proc/stat": "\n".join(lines)})
    assert Linux(root).cpu_times() == {0: (3, 4), 2: (1, 0)}


def test_sensors_give_the_mean_clock_and_the_hottest_package(tmp_path):
    files = {
        f"sys/devices/system/cpu/cpu{cpu}/cpufreq/scaling_cur_freq": kilohertz
        for cpu, kilohertz in enumerate([2_000_000, 3_000_000, 800_000])
    }
    for index, (name, degrees) in enumerate([("coretemp", 55), ("coretemp", 61), ("nvme", 80)]):
        files[f"sys/class/hwmon/hwmon{index}/name"] = name
        files[f"sys/class/hwmon/hwmon{index}/temp1_input"] = degrees * 1000
    root = write_tree(tmp_path, files)
    assert Linux(root).sensors([0, 1]) == (2.5e9, 61)


def test_what_cannot_be_read_is_unknown(tmp_path, monkeypatch):
    def unreadable(**_):
        raise FileNotFoundError

    monkeypatch.setattr(psutil, "disk_io_counters", unreadable)
    monkeypatch.setattr(psutil, "net_io_counters", unreadable)
    assert traffic_bytes() == {}
    assert (Linux(tmp_path).cpu_times(), Linux(tmp_path).sensors([0])) == ({}, (None, None))
    assert {times.steal_seconds for times in System().cpu_times().values()} == {None}
