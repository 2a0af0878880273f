"""How a layout falls on the workers of a user's cluster. These are pure functions.

A layout gives a host's `workers` (processes that train), the `threads` of each model, and the
`gpus` that those processes share. Its `streams` are the models that one GPU process trains at once,
each on a thread. A `WorkerInfo` is one Dask worker, whose `card` is its GPU, if it has one.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from throughput.records.layout import Layout
from throughput.remote.worker_info import WorkerInfo, by_host
from throughput.search.engine.choice import Needs, guess_gpu_layout
from throughput.units import listing, plural


def layout_on(workers: Sequence[WorkerInfo], given: Layout | None, tasks: int) -> Layout:
    """Return the layout that the fullest host will run, for a search of so many `tasks`.

    `given` is the layout that each host is asked to run, or None to use all of Dask's threads.
    """
    if given and given.gpus:
        return given
    if not workers:
        return given or Layout()

    threads = given.threads if given else threads_for(workers, tasks)
    counts = models_at_once(workers, given, threads)
    most_models = max(_totals_by_host(workers, counts).values())
    return Layout(most_models, threads)


def threads_for(workers: Sequence[WorkerInfo], tasks: int) -> int:
    """Return each model's threads: 1, unless there are too few `tasks` for all Dask's threads."""
    threads_per_task = sum(worker.threads for worker in workers) // max(1, tasks)
    max_threads = min(min(worker.threads, int(worker.machine.usable_cores)) for worker in workers)
    return max(1, min(threads_per_task, max_threads))


def models_at_once(
    workers: Sequence[WorkerInfo], layout: Layout | None, threads: int
) -> dict[str, int]:
    """Return how many models each worker trains at once, by its address.

    Each host runs the `layout`, as far as its workers' threads allow. With no layout, each worker
    is filled with models of so many `threads`.
    """
    if layout is None:
        return {worker.address: max(1, worker.threads // threads) for worker in workers}

    counts = {worker.address: 0 for worker in workers}
    for host_workers in by_host(workers).values():
        groups = _group_by_card(host_workers, layout.gpus) if layout.gpus else [host_workers]
        for group in groups:
            counts |= _share_out_models(group, layout)
    return counts


def _group_by_card(workers: Sequence[WorkerInfo], max_cards: int) -> list[Sequence[WorkerInfo]]:
    """Return the workers of each of a host's first `max_cards` GPU cards."""
    cards = list(dict.fromkeys(worker.card for worker in workers if worker.card))
    return [[worker for worker in workers if worker.card == card] for card in cards[:max_cards]]


def _share_out_models(workers: Sequence[WorkerInfo], layout: Layout) -> dict[str, int]:
    """Share the models of one card, or of one host, among its workers, by their addresses."""
    if layout.streams > 1:
        chosen = workers[: layout.procs_per_gpu]
        return {worker.address: min(layout.streams, worker.threads) for worker in chosen}

    # The workers take one model each in turn, for as long as they have a thread for it.
    slots = []
    for turn in range(max(worker.threads for worker in workers)):
        slots += [worker.address for worker in workers if turn < worker.threads]
    models = layout.procs_per_gpu or layout.workers
    return Counter(slots[:models])


def _totals_by_host(workers: Sequence[WorkerInfo], counts: dict[str, int]) -> dict[str, int]:
    """Add up `counts`, which are by a worker's address, for each host."""
    return {
        host: sum(counts[worker.address] for worker in host_workers)
        for host, host_workers in by_host(workers).items()
    }


def shortfalls(workers: Sequence[WorkerInfo], layout: Layout) -> Iterator[str]:
    """Yield a warning for each way in which the workers can't give what the layout asks for."""
    counts = models_at_once(workers, layout, layout.threads)
    totals = _totals_by_host(workers, counts)
    wanted = layout.models_at_once
    short_hosts = [f"{host} ({total})" for host, total in totals.items() if total < wanted]
    if short_hosts:
        remedy = (
            "A worker uses the first card in its CUDA_VISIBLE_DEVICES, so give each its own."
            if layout.gpus and layout.streams == 1
            else "A worker trains at most one for each of its threads."
        )
        yield (
            f"{layout} is {plural(wanted, 'model')} at once on each host, and fewer "
            f"fit on {listing(short_hosts)}. {remedy}"
        )
    if layout.env:
        yield f"Workers that have already started can't be given {layout.settings}."


def one_for_each_card(workers: Sequence[WorkerInfo], needs: Needs) -> Layout | None:
    """Return the layout with one worker on each GPU card, or None if no worker has a card.

    A worker's threads serve as its streams, so they limit how many models it trains at once.
    """
    gpu_workers = [worker for worker in workers if worker.card]
    if not gpu_workers:
        return None

    hosts = by_host(gpu_workers).values()
    most_cards = max(len({worker.card for worker in host_workers}) for host_workers in hosts)

    first = gpu_workers[0]
    # `has_own_card` keeps the guess to one card, since each worker has only one.
    needs_on_one_card = needs._replace(devices=needs.devices._replace(has_own_card=True))
    useful_streams = guess_gpu_layout(first.machine, needs_on_one_card).streams
    return Layout(most_cards, gpus=most_cards, streams=min(useful_streams, first.threads))
