"""How a layout falls on workers that someone else started."""

from collections import Counter
from collections.abc import Iterator, Sequence

from throughput.records.layout import Layout
from throughput.remote.members import Member, by_host
from throughput.units import listing, plural


def threads_for(members: Sequence[Member], units: int) -> int:
    """One thread a model, unless there are too few units to give each of Dask's threads one."""
    spare = sum(member.threads for member in members) // max(1, units)
    fewest = min(min(member.threads, int(member.machine.usable_cores)) for member in members)
    return max(1, min(spare, fewest))


def models_at_once(
    members: Sequence[Member], layout: Layout | None, threads: int
) -> dict[str, int]:
    """Return the count for each worker. A layout is each host's, as far as its threads go."""
    if layout is None:
        return {member.address: max(1, member.threads // threads) for member in members}
    counts = dict.fromkeys((member.address for member in members), 0)
    for host in by_host(members).values():
        cards = list(dict.fromkeys(member.card for member in host if member.card))[: layout.gpus]
        groups = [[member for member in host if member.card == card] for card in cards]
        for group in groups if layout.gpus else [host]:
            turns = range(max(member.threads for member in group))
            places = [member.address for turn in turns for member in group if turn < member.threads]
            counts |= Counter(places[: layout.procs_per_gpu or layout.workers])
    return counts


def departures(members: Sequence[Member], layout: Layout) -> Iterator[str]:
    """Say where the workers can't give what the layout asks for."""
    counts, hosts = models_at_once(members, layout, layout.threads), by_host(members)
    totals = {name: sum(counts[member.address] for member in host) for name, host in hosts.items()}
    if short := [f"{name} ({total})" for name, total in totals.items() if total < layout.workers]:
        remedy = (
            "A worker uses the first card in its CUDA_VISIBLE_DEVICES, so give each its own."
            if layout.gpus
            else "A worker trains at most one for each of its threads."
        )
        yield (
            f"{layout.shape} is {plural(layout.workers, 'model')} at once on each host, and fewer "
            f"fit on {listing(short)}. {remedy}"
        )
    if layout.env:
        yield f"Workers that have already started can't be given {layout.settings}."
