"""Sorts a cluster's hosts into kinds, picks the one that stands for each, and names slow ones.

Hosts are never pooled. A boost is paired in time on one host, and a sick one would spoil a mean.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import geometric_mean, median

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
    """Return the run of the whole cluster, then that of each kind of host if there are several."""
    summaries = {summary.host or "": summary for summary in runs}
    stopped = {warning.host: warning.text for warning in noted if warning.host}
    problems = {h: t for h, t in stopped.items() if h not in summaries or not summaries[h].complete}
    warnings = [
        *dict.fromkeys(warning.text for warning in noted if not warning.host),
        *stopped_warnings(problems),
    ]
    rows, typical = [], []
    machines = {host: summary.machine for host, summary in summaries.items() if summary.machine}
    for kind, hosts in enumerate(_kinds(machines), start=1):
        times = {host: seconds for host in hosts if (seconds := _best_seconds(summaries[host]))}
        slowness = _slowness({h: p for h, p in times.items() if summaries[h].complete} or times)
        typical.append(summaries[_typical(slowness) or hosts[0]])
        warnings += _slow(slowness, "at its best layout")
        for host in hosts:
            own = summaries[host]
            rows.append(
                Host(
                    host=host,
                    status="ok" if own.complete else "failed" if host in problems else "planned",
                    reason=problems.get(host),
                    kind=kind,
                    run=own.run,
                    best=tuple(best.id for best in own.best),
                    seconds_per_model=times.get(host),
                    slowness=slowness.get(host) if len(slowness) > 1 else None,
                )
            )
    rows += [Host(host, "failed", why) for host, why in problems.items() if host not in summaries]
    kinds = [
        replace(summary, warnings=(*warnings, *summary.warnings), stopped_hosts=problems)
        for summary in typical
    ]
    paths = tuple(summary.run or "" for summary in kinds) if kinds[1:] else (run,)
    complete = all(summary.complete for summary in kinds)
    whole = replace(kinds[0], run=run, complete=complete, hosts=tuple(rows), runs=paths)
    return [whole, *kinds] if kinds[1:] else [whole]


def probe_of_hosts(
    probes: Mapping[str, Probe],
    problems: Mapping[str, str],
    transfers: Sequence[Transfer],
    noted: Sequence[str],
) -> Probe:
    """Return the probe of the host that stands for the commonest kind, with all the others."""
    rows, warnings = [], [*noted, *stopped_warnings(problems)]
    for kind, hosts in enumerate(
        _kinds({h: probe.machine for h, probe in probes.items()}), start=1
    ):
        # The last row is of the most processes, at their largest size.
        times = {host: 1 / probes[host].bandwidth[-1].total_bytes_per_second for host in hosts}
        slowness = _slowness(times)
        warnings += _slow(slowness, "to stream memory")
        rows += [HostProbe(host, kind, host == _typical(slowness), probes[host]) for host in hosts]
    first = next(row.probe for row in rows if row.typical)
    return replace(
        first,
        hosts=tuple(rows),
        lost_hosts=tuple(problems),
        transfers=tuple(transfers),
        warnings=(*warnings, *first.warnings),
    )


def _kinds(machines: Mapping[str, Machine]) -> list[list[str]]:
    kinds: list[list[str]] = []
    for host, machine in sorted(machines.items()):
        if hosts := next((kind for kind in kinds if _alike(machines[kind[0]], machine)), None):
            hosts.append(host)
        else:
            kinds.append([host])
    return sorted(kinds, key=len, reverse=True)


def _alike(a: Machine, b: Machine) -> bool:
    def facts(machine: Machine) -> tuple[object, ...]:
        cards = [card.name for card in machine.gpus.cards]
        return machine.model, machine.cores, len(machine.cpus), machine.quota_cpus, cards

    return facts(a) == facts(b) and math.isclose(a.memory_bytes, b.memory_bytes, rel_tol=0.05)


def _best_seconds(summary: Summary) -> float | None:
    """Return the best layout's seconds per model. With variants, it is their geometric mean."""
    rows = [summary.best_of(rows[0].variant) for rows in summary.by_variant()]
    seconds = [row.seconds_per_model for row in rows if row and row.seconds_per_model]
    return geometric_mean(seconds) if len(seconds) == len(rows) else None


def _slowness(times: Mapping[str, float]) -> dict[str, float]:
    """Divide each host's time by the median of the others of its kind."""
    return {
        host: seconds
        / median([theirs for other, theirs in times.items() if other != host] or [seconds])
        for host, seconds in times.items()
    }


def _typical(slowness: Mapping[str, float]) -> str | None:
    """Take the middle one of those that are not slow, and of two the slower."""
    sound = sorted((ratio, host) for host, ratio in slowness.items() if ratio < SLOW_RATIO)
    return sound[len(sound) // 2][1] if sound else None


def _slow(slowness: Mapping[str, float], doing: str) -> Iterator[str]:
    for host, ratio in slowness.items():
        if ratio >= SLOW_RATIO:
            yield (
                f"Host {host} takes {ratio:.2f}× as long {doing} as the others of its kind. "
                "Look there for other work, heat, or a missing memory channel."
            )


def stopped_warnings(problems: Mapping[str, str]) -> list[str]:
    return [f"Measuring stopped on {host}: {problem}." for host, problem in problems.items()]
