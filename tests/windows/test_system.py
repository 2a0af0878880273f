"""What is read of a Windows machine, and the run folder there."""

import struct
import subprocess
import sys

import pytest
from support.machines import machine
from support.running import MACHINE

from throughput import InputError, store
from throughput.placement import place
from throughput.records.layout import Layout
from throughput.system import SYSTEM
from throughput.system.windows.topology import with_topology


def record(relationship, start, cpus, mask_offset=32):
    body = start.ljust(mask_offset - 8, b"\0") + struct.pack("<Q8x", sum(1 << cpu for cpu in cpus))
    return struct.pack("<II", relationship, 8 + len(body)) + body


def test_this_machine_has_a_name_and_caches():
    assert MACHINE.model
    assert MACHINE.caches or not MACHINE.can_pin


def test_a_hybrid_desktop():
    """The cores and efficiency classes that Windows lists for a Core i5-14600K."""
    records = [record(0, bytes([1, 1]), [cpu, cpu + 1]) for cpu in range(0, 12, 2)]
    records += [record(0, bytes([0, 0]), [cpu]) for cpu in range(12, 20)]
    records.append(record(2, struct.pack("<B3xII", 3, 24 * 2**20, 0), range(20), mask_offset=40))
    host = with_topology(machine(1), b"".join(records), range(20))
    assert (host.cores, host.slow_cpus) == (14, tuple(range(12, 20)))
    assert [(cache.level, cache.size_bytes) for cache in host.caches] == [(3, 24 * 2**20)]
    assert [slot.cpus for slot in place(host, Layout(7))] == [(n,) for n in range(0, 14, 2)]


def test_a_printed_command_passes_its_words_through_the_shell():
    words = ["reports\\my run", "a&b", "2x2,pin=false"]
    line = SYSTEM.command_line([sys.executable, "-c", "import sys; print(sys.argv[1:])", *words])
    assert subprocess.check_output(line, shell=True, text=True).strip() == repr(words)


def test_a_run_has_one_writer_and_leaves_nothing_if_it_never_began(tmp_path):
    with store.write_run(tmp_path / "run", "xgb", resume=False):
        refused = pytest.raises(InputError, match="another command is writing")
        with refused, store.write_run(tmp_path / "run", "xgb", resume=True):
            pass
    assert not list(tmp_path.iterdir())
