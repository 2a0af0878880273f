"""Puts the verdicts into sentences that say what to do."""

from collections.abc import Iterator, Sequence

from throughput.analysis.results import Limit, Row
from throughput.records.machine import Machine
from throughput.units import listing, plural

_ADVICE: dict[Limit, tuple[str, str]] = {
    "gpu-saturated": ("The GPU is saturated", "Only more or faster cards will help."),
    "cpu-quota": ("The CPU quota binds", "Ask for a larger quota, or run fewer threads in all."),
    "oversubscription": ("The CPUs are oversubscribed", "Keep workers × threads within {cpus}."),
    "interference": ("Other work got in the way", "Measure again when the machine is quiet."),
    "threading-overhead": ("Threads scale poorly", "Use fewer threads a model, and more workers."),
    "waiting": ("Workers wait", "Look for a lock, a disk or a network that they share."),
    "hyperthreading": ("Sibling CPUs add little", "Plan capacity by cores, not by CPUs."),
    "shared-cache": (
        "Models push each other out of the cache",
        "Use fewer workers, a smaller working set, or a CPU with more cache for each core.",
    ),
    "memory-bandwidth": (
        "Memory bandwidth is the limit",
        "More cores won't help; more memory channels, more machines or smaller data types will.",
    ),
    "unexplained": ("A loss is unexplained", "More repeats or longer trials may settle it."),
}


def findings(rows: Sequence[Row], machine: Machine) -> Iterator[str]:
    """Yield a sentence for each cause, with the figures of the layout that it costs most."""
    for limit, (headline, advice) in _ADVICE.items():
        affected = [row for row in rows if row.limit == limit]
        if limit == "unexplained":
            affected = [row for row in affected if row.efficiency is not None]
        if not affected:
            continue
        worst = min(affected, key=lambda row: row.efficiency or 0)
        where = f" at {listing([row.title for row in affected])}"
        evidence = f"at {worst.title}, " * (len(affected) > 1) + (worst.evidence or "")
        sentence = f"{headline}{where}. {evidence[0].upper()}{evidence[1:]}. "
        sentence += advice.format(cpus=plural(machine.usable_cpus, "CPU"))
        if limit == "oversubscription" and _spins(worst):
            sentence += " If you can't, set OMP_WAIT_POLICY=passive, so that idle threads sleep."
        yield sentence
    if over := [row for row in rows if (row.effective_threads or 0) > row.threads]:
        yield (
            f"{over[0].title} asked for {plural(over[0].threads, 'thread')} a model and really "
            f"ran {over[0].effective_threads}. Pass the layout's thread count on to the library."
        )
    if short := [row for row in rows if (row.effective_threads or row.threads) < row.threads]:
        most = max(short, key=lambda row: row.threads)
        yield (
            f"{most.title} asked for {most.threads} threads a model and really had "
            f"{most.effective_threads}, so its figures are those of {most.effective_threads}. "
            "Libraries cut their threads to the CPUs that they may use."
        )


def _spins(row: Row) -> bool:
    wasteful = row.bound or (row.account is not None and row.account.slowdown > 0.25)
    return row.threads > 1 and wasteful and "OMP_WAIT_POLICY=passive" not in row.id
