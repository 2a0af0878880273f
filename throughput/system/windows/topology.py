"""Reads cores, caches and NUMA nodes, which psutil lacks, from Windows's own records of them."""

import ctypes
import struct
from collections import defaultdict
from collections.abc import Collection, Iterator

from msgspec.structs import replace

from throughput.records.machine import Cpu, Machine, with_caches

# What a record describes, which Windows calls its relationship.
_CORE = 0
_NODE = 1
_CACHE = 2
_PACKAGE = 3
_ALL = 0xFFFF

_INSTRUCTION_CACHE = 1
# Each record begins with its relationship and its size, and has its first mask of CPUs here.
_HEADER = struct.Struct("<II")
_MASK_OFFSETS = {_CORE: 32, _NODE: 32, _CACHE: 40, _PACKAGE: 32}


def has_one_group() -> bool:
    """Whether all the CPUs are in one processor group, so that an affinity mask can name any.

    Windows splits a machine of over 64 CPUs into several groups.
    """
    return bool(ctypes.windll.kernel32.GetActiveProcessorGroupCount() == 1)


def read_records() -> bytes:
    """Return Windows's packed records of this machine's cores, nodes, caches and sockets."""
    read = ctypes.windll.kernel32.GetLogicalProcessorInformationEx
    size = ctypes.c_ulong()
    read(_ALL, None, ctypes.byref(size))  # With no buffer, it only says what size is needed.
    records = ctypes.create_string_buffer(size.value)
    if not read(_ALL, records, ctypes.byref(size)):
        raise ctypes.WinError()
    return records.raw


def with_topology(machine: Machine, records: bytes, mask: Collection[int]) -> Machine:
    """Return a machine with the CPUs and caches that the `records` of `read_records` describe.

    It has only the CPUs whose ids are in `mask`.
    """
    core_of: dict[int, int] = {}
    speed_of: dict[int, int] = {}
    node_of: dict[int, int] = {}
    packages: list[tuple[int, ...]] = []
    caches: dict[int, dict[tuple[int, ...], int]] = defaultdict(dict)
    for relationship, body, cpus in _parse_records(records):
        if relationship == _CORE:
            core_of |= dict.fromkeys(cpus, cpus[0])
            speed_of |= dict.fromkeys(cpus, body[1])  # Its efficiency class: higher is faster.
        elif relationship == _NODE:
            node_of |= dict.fromkeys(cpus, struct.unpack_from("<I", body)[0])
        elif relationship == _PACKAGE:
            packages.append(cpus)
        else:
            level, size_bytes, kind = struct.unpack_from("<B3xII", body)
            if kind != _INSTRUCTION_CACHE:
                caches[level][cpus] = size_bytes

    socket_of = {cpu: number for number, cpus in enumerate(packages) for cpu in cpus}
    ids = sorted(mask)
    fastest = max(speed_of[cpu] for cpu in mask)
    machine = replace(
        machine,
        cpus=tuple(
            Cpu(cpu, core_of[cpu], socket_of.get(cpu, 0), node_of.get(cpu, 0)) for cpu in ids
        ),
        slow_cpus=tuple(cpu for cpu in ids if speed_of[cpu] < fastest),
    )
    return with_caches(machine, caches)


def _parse_records(records: bytes) -> Iterator[tuple[int, bytes, tuple[int, ...]]]:
    """Yield each record's relationship, what follows its header, and its CPUs."""
    while records:
        relationship, size = _HEADER.unpack_from(records)
        if relationship in _MASK_OFFSETS:
            (mask,) = struct.unpack_from("<Q", records, _MASK_OFFSETS[relationship])
            cpus = tuple(cpu for cpu in range(64) if mask >> cpu & 1)
            yield relationship, records[_HEADER.size : size], cpus
        records = records[size:]
