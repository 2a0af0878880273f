import os

import psutil
from support.machines import write_tree

from throughput.machine import counters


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
    assert counters.cpu_times(root) == {0: (3, 4), 2: (1, 0)}


def test_sensors_give_the_mean_clock_and_the_hottest_package(tmp_path):
    files = {
        f"sys/devices/system/cpu/cpu{cpu}/cpufreq/scaling_cur_freq": kilohertz
        for cpu, kilohertz in enumerate([2_000_000, 3_000_000, 800_000])
    }
    for at, (name, degrees) in enumerate([("coretemp", 55), ("coretemp", 61), ("nvme", 80)]):
        files[f"sys/class/hwmon/hwmon{at}/name"] = name
        files[f"sys/class/hwmon/hwmon{at}/temp1_input"] = degrees * 1000
    root = write_tree(tmp_path, files)
    assert counters.clock_hertz([0, 1], root) == 2.5e9
    assert counters.temperature_celsius(root) == 61


def test_what_cannot_be_read_is_unknown(tmp_path, monkeypatch):
    def unreadable(**_):
        raise FileNotFoundError

    monkeypatch.setattr(psutil, "disk_io_counters", unreadable)
    monkeypatch.setattr(psutil, "net_io_counters", unreadable)
    assert counters.traffic_bytes() == {}
    assert counters.cpu_times(tmp_path) == {}
    assert counters.clock_hertz([0], tmp_path) is None
    assert counters.temperature_celsius(tmp_path) is None
