"""Sorts a cluster's hosts into kinds, picks the one that stands for each, and names slow ones.

A kind is a set of hosts with the same hardware, and its typical host is the one of middle speed.
Hosts are never pooled: a layout's speed-up compares trials on one host, and a sick host would spoil
a mean. A probe is a machine's measured memory bandwidth.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import geometric_mean, median
from typing import Literal

from msgspec.structs import replace

from throughput.analysis.bandwidth import HostProbe, Probe
from throughput.analysis.results import Host, Summary
from throughput.records.machine import Machine
from throughput.records.run import ClusterWarning, Transfer

# Two sound hosts of one kind differ as two runs do, with a standard deviation of up to 10% each.
SLOW_RATIO = 1.35


def summarise_hosts(
    runs: Sequence[Summary], noted: Sequence[ClusterWarning], run: str
) -> list[Summary]:
    """Return the summary of a whole cluster, then that of each kind of host if there are several.

    `runs` has each host's summary, `noted` the warnings that the cluster's run stored, and `run`
    its folder. A kind's figures are its typical host's, and the cluster's are its commonest kind's.
    """
    summaries = {summary.host or "": summary for summary in runs}
    # Why measuring stopped, on each host that has not finished since.
    problems = {}
    for warning in noted:
        host = warning.host
        if host and (host not in summaries or not summaries[host].complete):
            problems[host] = warning.text
    general_warnings = dict.fromkeys(warning.text for warning in noted if not warning.host)
    warnings = [*general_warnings, *stopped_warnings(problems)]

    rows = []
    typical_summaries = []
    machines = {host: summary.machine for host, summary in summaries.items() if summary.machine}
    for kind, hosts in enumerate(_hosts_by_kind(machines), start=1):
        times = _best_seconds_by_host(hosts, summaries)
        final_times = {host: times[host] for host in times if summaries[host].complete}
        slowness = _slowness(final_times or times)
        typical_summaries.append(summaries[_typical_host(slowness) or hosts[0]])
        warnings += _slow_host_warnings(slowness, "at its best layout")
        rows += [
            Host(
                host=host,
                status=_host_status(summaries[host], has_stopped=host in problems),
                reason=problems.get(host),
                kind=kind,
                run=summaries[host].run,
                best=tuple(best.id for best in summaries[host].best),
                seconds_per_model=times.get(host),
                slowness=slowness.get(host) if len(slowness) > 1 else None,
            )
            for host in hosts
        ]
    rows += [Host(host, "failed", why) for host, why in problems.items() if host not in summaries]

    kinds = [
        replace(summary, warnings=(*warnings, *summary.warnings), stopped_hosts=problems)
        for summary in typical_summaries
    ]
    has_several_kinds = len(kinds) > 1
    paths = tuple(summary.run or "" for summary in kinds) if has_several_kinds else (run,)
    complete = all(summary.complete for summary in kinds)
    whole = replace(kinds[0], run=run, complete=complete, hosts=tuple(rows), runs=paths)
    return [whole, *kinds] if has_several_kinds else [whole]


def _host_status(summary: Summary, has_stopped: bool) -> Literal["ok", "failed", "planned"]:
    """Return a host's status. Unfinished, it is "failed" if an error stopped it, else "planned"."""
    if summary.complete:
        return "ok"
    return "failed" if has_stopped else "planned"


def probe_of_hosts(
    probes: Mapping[str, Probe],
    problems: Mapping[str, str],
    transfers: Sequence[Transfer],
    noted: Sequence[str],
) -> Probe:
    """Return a cluster's probe: that of the commonest kind's typical host, with every host's.

    `problems` says why each lost host stopped, and `noted` are further warnings.
    """
    rows = []
    warnings = [*noted, *stopped_warnings(problems)]
    machines = {host: probe.machine for host, probe in probes.items()}
    for kind, hosts in enumerate(_hosts_by_kind(machines), start=1):
        # The last row is of the most processes, at their largest size.
        times = {host: 1 / probes[host].bandwidth[-1].total_bytes_per_second for host in hosts}
        slowness = _slowness(times)
        warnings += _slow_host_warnings(slowness, "to stream memory")
        typical = _typical_host(slowness)
        rows += [HostProbe(host, kind, host == typical, probes[host]) for host in hosts]
    first = next(row.probe for row in rows if row.typical)
    return replace(
        first,
        hosts=tuple(rows),
        lost_hosts=tuple(problems),
        transfers=tuple(transfers),
        warnings=(*warnings, *first.warnings),
    )


def _hosts_by_kind(machines: Mapping[str, Machine]) -> list[list[str]]:
    """Group the names of hosts whose machines are alike, the largest group first."""
    kinds: list[list[str]] = []
    for host, machine in sorted(machines.items()):
        for hosts in kinds:
            if _are_alike(machines[hosts[0]], machine):
                hosts.append(host)
                break
        else:
            kinds.append([host])
    return sorted(kinds, key=len, reverse=True)


def _are_alike(a: Machine, b: Machine) -> bool:
    """Whether two machines have the same CPUs, quota and GPUs, and memory within 5%."""

    def facts(machine: Machine) -> tuple[object, ...]:
        cards = [card.name for card in machine.gpus.cards]
        return machine.model, machine.cores, len(machine.cpus), machine.quota_cpus, cards

    return facts(a) == facts(b) and math.isclose(a.memory_bytes, b.memory_bytes, rel_tol=0.05)


def _best_seconds_by_host(
    hosts: Sequence[str], summaries: Mapping[str, Summary]
) -> dict[str, float]:
    """Return each host's seconds per model at its best layout, if every variant has a best.

    With several variants (choices of data size and parameters), it is their geometric mean.
    """
    times = {}
    for host in hosts:
        summary = summaries[host]
        bests = [summary.best_of(rows[0].variant) for rows in summary.by_variant()]
        seconds = [best.seconds_per_model for best in bests if best and best.seconds_per_model]
        if len(seconds) == len(bests):
            times[host] = geometric_mean(seconds)
    return times


def _slowness(times: Mapping[str, float]) -> dict[str, float]:
    """Return each host's time ÷ the median of the other hosts' times, or 1 for a lone host."""
    slowness = {}
    for host, seconds in times.items():
        other_times = [times[other] for other in times if other != host]
        slowness[host] = seconds / median(other_times) if other_times else 1.0
    return slowness


def _typical_host(slowness: Mapping[str, float]) -> str | None:
    """Return the middle one of the hosts that are not slow, and of two the slower, if any.

    `slowness` has each host's time ÷ the median of the others'.
    """
    sound = sorted((ratio, host) for host, ratio in slowness.items() if ratio < SLOW_RATIO)
    if not sound:
        return None
    _, host = sound[len(sound) // 2]
    return host


def _slow_host_warnings(slowness: Mapping[str, float], doing: str) -> Iterator[str]:
    """Warn of each host that is far slower than its kind. `doing` says at what."""
    for host, ratio in slowness.items():
        if ratio >= SLOW_RATIO:
            yield (
                f"Host {host} takes {ratio:.2f}× as long {doing} as the others of its kind. "
                "Look there for other work, heat, or a missing memory channel."
            )


def stopped_warnings(problems: Mapping[str, str]) -> list[str]:
    """Return a warning for each host on which measuring stopped, given the reasons by host."""
    return [f"Measuring stopped on {host}: {problem}." for host, problem in problems.items()]
