"""The report of `probe`, which describes a machine and measures its memory bandwidth.

Each row of bandwidth is for one number of processes and one size of each process's arrays. On a
cluster, a host is one machine, and hosts with the same hardware are of one kind.
"""

from collections.abc import Iterator, Sequence

from throughput.analysis.bandwidth import Bandwidth, HostProbe, Probe
from throughput.records.run import Transfer
from throughput.reporting.context import machine_facts
from throughput.reporting.document import Block, Heading, Paragraph, bulleted, tabulate
from throughput.units import bandwidth, binary_size, figure, plural


def probe_report(probe: Probe) -> Iterator[Block]:
    """Yield the report of a machine's hardware and bandwidth, or of a cluster's.

    For a cluster it describes a typical host of each kind, and then lists all the hosts.
    """
    if probe.hosts:
        for host in probe.hosts:
            if host.typical:
                yield from _machine_sections(host.probe, f" ({host.host})")
        yield from probed_hosts_section(probe.hosts)
    else:
        yield from _machine_sections(probe, "")
    yield from transfers_section(probe.transfers)
    yield from bulleted("Warnings", probe.warnings)


def _machine_sections(probe: Probe, heading_suffix: str) -> Iterator[Block]:
    """Yield one machine's description, its table of bandwidths, and what more processes gain."""
    yield Heading(f"Machine{heading_suffix}")
    yield machine_facts(probe.machine, probe.environment)
    yield Heading(f"Bandwidth{heading_suffix}")
    yield tabulate(
        probe.bandwidth,
        {
            "processes": lambda row: str(row.processes),
            "size of each": lambda row: binary_size(row.bytes_per_process),
            "size in all": lambda row: binary_size(row.processes * row.bytes_per_process),
            "GB/s in all": lambda row: figure(row.total_bytes_per_second / 1e9),
            "GB/s a process": lambda row: figure(row.process_bytes_per_second / 1e9),
            " ": lambda row: _cliff_label(row, probe) if row.cliff else "",
        },
        note="Each process adds two arrays into a third; each array's bytes count once.",
        text=[" "],
    )

    largest = max(row.bytes_per_process for row in probe.bandwidth)
    first, *others = [row for row in probe.bandwidth if row.bytes_per_process == largest]
    if others:
        last = others[-1]
        gain = last.total_bytes_per_second / first.total_bytes_per_second
        yield Paragraph(
            f"At {binary_size(largest)} each, going from {first.processes} to "
            f"{plural(last.processes, 'process')} gives {gain:.2f}× the bandwidth: "
            f"{bandwidth(last.total_bytes_per_second)} in all, and "
            f"{bandwidth(last.process_bytes_per_second)} for each.",
            strong=True,
        )


def _cliff_label(row: Bandwidth, probe: Probe) -> str:
    """Label a row at which the bandwidth drops sharply, with the cache that it outgrew.

    That is the last cache that held the next smaller size and can't hold this one.
    """
    previous_row = probe.bandwidth[probe.bandwidth.index(row) - 1]
    label = "◂ cliff"
    for cache in probe.machine.caches:
        # The machine has `cache.count` such caches, which any more processes must share.
        bytes_for_each_process = cache.size_bytes * min(1, cache.count / row.processes)
        if previous_row.bytes_per_process <= bytes_for_each_process < row.bytes_per_process:
            label = f"◂ cliff: past L{cache.level}"
    return label


def probed_hosts_section(hosts: Sequence[HostProbe]) -> Iterator[Block]:
    """Yield a table of each host's size and memory bandwidth."""
    yield Heading("Hosts")
    yield tabulate(
        hosts,
        {
            "host": lambda row: row.host,
            "kind": lambda row: str(row.kind),
            "cores": lambda row: str(row.probe.cores),
            "CPUs": lambda row: str(row.probe.cpus),
            "GPUs": lambda row: str(row.probe.gpus or ""),
            "processes": lambda row: str(row.probe.bandwidth[-1].processes),
            "GB/s in all": lambda row: figure(row.probe.bandwidth[-1].total_bytes_per_second / 1e9),
        },
        note="The bandwidth is of the most processes, at their largest size.",
    )


def transfers_section(transfers: Sequence[Transfer]) -> Iterator[Block]:
    """Yield a table of the rates at which a cluster's workers exchange data, if any were timed."""
    if not transfers:
        return
    note = "Each receiver fetches one message at a time, as Dask does. Both ways counts both. "
    if transfers[0].between_hosts:
        note += "Each pair is on two hosts."
    else:
        note += "All workers are on one host, so this says nothing of the network."

    yield Heading("Transfers between workers")
    yield tabulate(
        transfers,
        {
            "message": lambda row: binary_size(row.message_bytes),
            "direction": lambda row: "both ways" if row.both_ways else "one way",
            "pairs": lambda row: str(row.pairs),
            "MB/s in all": lambda row: figure(row.total_bytes_per_second / 1e6),
            "MB/s a pair": lambda row: figure(row.pair_bytes_per_second / 1e6),
        },
        note=note,
        text=["direction"],
    )
