"""The parts of a report that are about a cluster."""

from collections.abc import Iterator, Sequence

from throughput.analysis.bandwidth import HostProbe
from throughput.analysis.results import Summary
from throughput.records.run import Transfer
from throughput.reporting.cells import known, times
from throughput.reporting.document import Block, Heading, Paragraph, tabulate
from throughput.units import binary_size, figure, listing

_STATES = {"ok": None, "failed": "stopped", "planned": "unfinished"}


def hosts_section(summary: Summary) -> Iterator[Block]:
    if not summary.hosts:
        return
    several = len(summary.runs) > 1
    yield Heading("Hosts")
    yield tabulate(
        summary.hosts,
        {
            "host": lambda row: row.host,
            "kind": lambda row: str(row.kind) if several and row.kind else None,
            "best layout": lambda row: ", ".join(dict.fromkeys(row.best)) or None,
            "s/model": lambda row: known(row.seconds_per_model),
            "time ÷ twins'": lambda row: times(row.slowness),
            " ": lambda row: _STATES[row.status] or "",
        },
        note=f"The other tables are of {summary.host}, which stands for its kind.",
        text=[" "],
        marked=next(row for row in summary.hosts if row.host == summary.host),
    )
    if several:
        yield Paragraph(
            f"There are {len(summary.runs)} kinds of host, whose runs are "
            f"{listing(summary.runs, 20)}. `plan {summary.run}` ranks them."
        )


def probed_hosts_section(hosts: Sequence[HostProbe]) -> Iterator[Block]:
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
    if not transfers:
        return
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
        note="Each receiver fetches one message at a time, as Dask does. Both ways counts both. "
        + (
            "Each pair is on two hosts."
            if transfers[0].between_hosts
            else "All workers are on one host, so this says nothing of the network."
        ),
        text=["direction"],
    )
