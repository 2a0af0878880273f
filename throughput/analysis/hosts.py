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

# Sound twins differ as two runs do, with a standard deviation of up to 10% each.
SLOW_RATIO = 1.35


def summarise_hosts(
    runs: Sequence[Summary], remarks: Sequence[ClusterWarning], run: str
) -> list[Summary]:
    """Return the run of the whole cluster, then that of each kind of host if there are several."""
    summaries = {each.host or "": each for each in runs}
    stopped = {each.host: each.text for each in remarks if each.host}
    problems = {h: t for h, t in stopped.items() if h not in summaries or not summaries[h].complete}
    warnings = [
        *dict.fromkeys(each.text for each in remarks if not each.host),
        *stopped_warnings(problems),
    ]
    rows, typical = [], []
    machines = {host: each.machine for host, each in summaries.items() if each.machine}
    for kind, twins in enumerate(_kinds(machines), start=1):
        paces = {host: pace for host in twins if (pace := _pace(summaries[host]))}
        slowness = _slowness({h: p for h, p in paces.items() if summaries[h].complete} or paces)
        typical.append(summaries[_typical(slowness) or twins[0]])
        warnings += _slow(slowness, "at its best layout")
        for host in twins:
            own = summaries[host]
            rows.append(
                Host(
                    host=host,
                    status="ok" if own.complete else "failed" if host in problems else "planned",
                    reason=problems.get(host),
                    kind=kind,
                    run=own.run,
                    best=tuple(best.id for best in own.best),
                    seconds_per_model=paces.get(host),
                    slowness=slowness.get(host) if len(slowness) > 1 else None,
                )
            )
    rows += [Host(host, "failed", why) for host, why in problems.items() if host not in summaries]
    kinds = [
        replace(each, warnings=(*warnings, *each.warnings), stopped_hosts=problems)
        for each in typical
    ]
    paths = tuple(each.run or "" for each in kinds) if kinds[1:] else (run,)
    complete = all(each.complete for each in kinds)
    whole = replace(kinds[0], run=run, complete=complete, hosts=tuple(rows), runs=paths)
    return [whole, *kinds] if kinds[1:] else [whole]


def probe_of_hosts(
    probes: Mapping[str, Probe],
    problems: Mapping[str, str],
    transfers: Sequence[Transfer],
    remarks: Sequence[str],
) -> Probe:
    """Return the probe of the host that stands for the commonest kind, with all the others."""
    rows, warnings = [], [*remarks, *stopped_warnings(problems)]
    for kind, twins in enumerate(_kinds({h: each.machine for h, each in probes.items()}), start=1):
        # The last row is of the most processes, at their largest size.
        paces = {host: 1 / probes[host].bandwidth[-1].total_bytes_per_second for host in twins}
        slowness = _slowness(paces)
        warnings += _slow(slowness, "to stream memory")
        rows += [HostProbe(host, kind, host == _typical(slowness), probes[host]) for host in twins]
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
        if twins := next((each for each in kinds if _alike(machines[each[0]], machine)), None):
            twins.append(host)
        else:
            kinds.append([host])
    return sorted(kinds, key=len, reverse=True)


def _alike(a: Machine, b: Machine) -> bool:
    def facts(machine: Machine) -> tuple[object, ...]:
        cards = [card.name for card in machine.gpus.cards]
        return machine.model, machine.cores, len(machine.cpus), machine.quota_cpus, cards

    return facts(a) == facts(b) and math.isclose(a.memory_bytes, b.memory_bytes, rel_tol=0.05)


def _pace(summary: Summary) -> float | None:
    """Return the best layout's seconds per model. With variants, it is their geometric mean."""
    rows = [summary.best_of(rows[0].variant) for rows in summary.by_variant()]
    seconds = [row.seconds_per_model for row in rows if row and row.seconds_per_model]
    return geometric_mean(seconds) if len(seconds) == len(rows) else None


def _slowness(paces: Mapping[str, float]) -> dict[str, float]:
    """Divide each host's time by the median of its twins'."""
    return {
        host: pace / median([each for other, each in paces.items() if other != host] or [pace])
        for host, pace in paces.items()
    }


def _typical(slowness: Mapping[str, float]) -> str | None:
    """Take the middle one of those that are not slow, and of two the slower."""
    sound = sorted((ratio, host) for host, ratio in slowness.items() if ratio < SLOW_RATIO)
    return sound[len(sound) // 2][1] if sound else None


def _slow(slowness: Mapping[str, float], doing: str) -> Iterator[str]:
    for host, ratio in slowness.items():
        if ratio >= SLOW_RATIO:
            yield (
                f"Host {host} is much slower than its twins: it takes {ratio:.2f}× as long "
                f"{doing}. Look there for other work, heat, or a missing memory channel."
            )


def stopped_warnings(problems: Mapping[str, str]) -> list[str]:
    return [f"Measuring stopped on {host}: {problem}." for host, problem in problems.items()]
