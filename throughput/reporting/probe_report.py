"""The report of `probe`."""

from collections.abc import Iterator

from throughput.analysis.bandwidth import Bandwidth, Probe
from throughput.reporting.context import machine_facts
from throughput.reporting.document import Block, Bullets, Heading, Paragraph, tabulate
from throughput.reporting.hosts import probed_hosts_section, transfers_section
from throughput.units import bandwidth, binary_size, figure, plural


def probe_report(probe: Probe) -> Iterator[Block]:
    for row in probe.hosts:
        if row.typical:
            yield from _one_machine(row.probe, f" ({row.host})")
    yield from probed_hosts_section(probe.hosts) if probe.hosts else _one_machine(probe, "")
    yield from transfers_section(probe.transfers)
    if probe.warnings:
        yield from (Heading("Warnings"), Bullets(probe.warnings))


def _one_machine(probe: Probe, which: str) -> Iterator[Block]:
    yield from (Heading(f"Machine{which}"), machine_facts(probe.machine, probe.environment))
    yield Heading(f"Bandwidth{which}")
    yield tabulate(
        probe.bandwidth,
        {
            "processes": lambda row: str(row.processes),
            "size of each": lambda row: binary_size(row.bytes_per_process),
            "size in all": lambda row: binary_size(row.processes * row.bytes_per_process),
            "GB/s in all": lambda row: figure(row.total_bytes_per_second / 1e9),
            "GB/s a process": lambda row: figure(row.process_bytes_per_second / 1e9),
            " ": lambda row: _cliff(row, probe) if row.cliff else "",
        },
        note="Each process adds two arrays into a third; each array's bytes count once.",
        text=[" "],
    )
    largest = max(row.bytes_per_process for row in probe.bandwidth)
    fewest, *others = [row for row in probe.bandwidth if row.bytes_per_process == largest]
    if others:
        most = others[-1]
        gain = most.total_bytes_per_second / fewest.total_bytes_per_second
        yield Paragraph(
            f"At {binary_size(largest)} each, going from {fewest.processes} to "
            f"{plural(most.processes, 'process')} gives {gain:.2f}× the bandwidth: "
            f"{bandwidth(most.total_bytes_per_second)} in all, and "
            f"{bandwidth(most.process_bytes_per_second)} for each.",
            strong=True,
        )


def _cliff(row: Bandwidth, probe: Probe) -> str:
    """Name the last cache that held the next smaller size and can't hold this one."""
    smaller = probe.bandwidth[probe.bandwidth.index(row) - 1].bytes_per_process
    outgrown = [
        cache.level
        for cache in probe.machine.caches
        if smaller <= cache.size_bytes * min(1, cache.count / row.processes) < row.bytes_per_process
    ]
    return f"◂ cliff: past L{outgrown[-1]}" if outgrown else "◂ cliff"
