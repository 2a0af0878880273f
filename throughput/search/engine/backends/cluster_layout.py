"""How a layout falls on the workers of a user's cluster. These are pure functions."""

from collections import Counter
from collections.abc import Iterator, Sequence

from throughput.records.layout import Layout
from throughput.remote.worker_info import WorkerInfo, by_host
from throughput.search.engine.choice import Needs, guess_gpu_layout
from throughput.units import listing, plural


def layout_on(workers: Sequence[WorkerInfo], given: Layout | None, tasks: int) -> Layout:
    """Return what the fullest host will run."""
    if not workers or (given and given.gpus):
        return given or Layout()
    threads = given.threads if given else threads_for(workers, tasks)
    counts, hosts = models_at_once(workers, given, threads), by_host(workers).values()
    return Layout(max(sum(counts[worker.address] for worker in host) for host in hosts), threads)


def threads_for(workers: Sequence[WorkerInfo], tasks: int) -> int:
    """One thread a model, unless there are too few tasks to give each of Dask's threads one."""
    spare = sum(worker.threads for worker in workers) // max(1, tasks)
    max_threads = min(min(worker.threads, int(worker.machine.usable_cores)) for worker in workers)
    return max(1, min(spare, max_threads))


def models_at_once(
    workers: Sequence[WorkerInfo], layout: Layout | None, threads: int
) -> dict[str, int]:
    """Return the count for each worker. A layout is each host's, as far as its threads go."""
    if layout is None:
        return {worker.address: max(1, worker.threads // threads) for worker in workers}
    counts = dict.fromkeys((worker.address for worker in workers), 0)
    for host in by_host(workers).values():
        cards = list(dict.fromkeys(worker.card for worker in host if worker.card))[: layout.gpus]
        groups = [[worker for worker in host if worker.card == card] for card in cards]
        for group in groups if layout.gpus else [host]:
            if layout.streams > 1:
                chosen = group[: layout.procs_per_gpu]
                counts |= {own.address: min(layout.streams, own.threads) for own in chosen}
                continue
            turns = range(max(worker.threads for worker in group))
            slots = [worker.address for turn in turns for worker in group if turn < worker.threads]
            counts |= Counter(slots[: layout.procs_per_gpu or layout.workers])
    return counts


def shortfalls(workers: Sequence[WorkerInfo], layout: Layout) -> Iterator[str]:
    """Say where the workers can't give what the layout asks for."""
    counts, hosts = models_at_once(workers, layout, layout.threads), by_host(workers)
    totals = {name: sum(counts[worker.address] for worker in host) for name, host in hosts.items()}
    wanted = layout.models_at_once
    if short := [f"{name} ({total})" for name, total in totals.items() if total < wanted]:
        remedy = (
            "A worker uses the first card in its CUDA_VISIBLE_DEVICES, so give each its own."
            if layout.gpus and layout.streams == 1
            else "A worker trains at most one for each of its threads."
        )
        yield (
            f"{layout} is {plural(wanted, 'model')} at once on each host, and fewer "
            f"fit on {listing(short)}. {remedy}"
        )
    if layout.env:
        yield f"Workers that have already started can't be given {layout.settings}."


def one_for_each_card(workers: Sequence[WorkerInfo], needs: Needs) -> Layout | None:
    """Return the layout with a worker on each card, if any has one. Its threads are the streams."""
    with_card = [worker for worker in workers if worker.card]
    if not with_card:
        return None
    cards = max(len({worker.card for worker in host}) for host in by_host(with_card).values())
    first = with_card[0]
    alone = needs._replace(devices=needs.devices._replace(has_own_card=True))
    streams = min(guess_gpu_layout(first.machine, alone).streams, first.threads)
    return Layout(cards, gpus=cards, streams=streams)
