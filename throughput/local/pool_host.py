"""A host process that keeps one layout's workers alive, for any client that has its keys."""

import pickle
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection
from time import monotonic, sleep

from throughput.local.children import ChildEnded, epitaph
from throughput.local.dask_setup import settle_in, start_scheduler
from throughput.local.fork_server import ForkServers, start_workers
from throughput.local.worker import WorkerConfig
from throughput.placement import place

_START_SECONDS = 600


def main(connection: Connection) -> None:
    try:
        _serve(connection)
    except ChildEnded as ending:
        connection.send(f"their parent process {ending}")


def _serve(connection: Connection) -> None:
    """Send the scheduler's address and keys, take the layout, then send None or what failed."""
    site = settle_in(connection)
    likely, preload, settings = connection.recv()
    fork_servers = ForkServers(preload, site.scratch, _START_SECONDS)
    fork_servers.start([likely])  # It imports while the scheduler starts.
    cluster = start_scheduler(site, settings)
    assert cluster.scheduler
    address, security, intakes = cluster.scheduler_address, pickle.dumps(cluster.security), count(1)
    connection.send((address, security))
    layout = connection.recv()
    fork_server, slots = fork_servers.only(layout), place(site.machine, layout)
    workers: dict[int, tuple[WorkerConfig, int]] = {}

    def start(numbers: Iterable[int]) -> None:
        config = WorkerConfig(
            layout, slots, address, security, site.scratch / f"start {next(intakes)}"
        )
        config.folder.mkdir()
        pids = start_workers(fork_server, config, numbers)
        workers.update({pid: (config, number) for number, pid in pids.items()})

    def deaths() -> dict[int, str]:
        ended = {
            workers.pop(pid): status
            for pid, status in fork_server.ask("poll").items()
            if pid in workers
        }
        fates = {}
        for (config, number), status in ended.items():
            fates[number] = epitaph(status, config.log(number))
            with suppress(OSError):  # For `Pool.fate`.
                (site.scratch / config.name(number)).write_text(fates[number])
        return fates

    start(range(layout.workers))
    deadline = monotonic() + _START_SECONDS
    while len(cluster.scheduler.running) < layout.workers:
        if (dead := deaths()) or monotonic() > deadline:
            connection.send(f"one {next(iter(dead.values()), 'never joined')}")
            return
        sleep(0.01)
    connection.send(None)

    while not connection.poll(0.2):  # The caller sends nothing more, so that means it has gone.
        if dead := deaths():
            start(dead)
