"""Times Dask's own way of moving data between workers, with its TLS and its serialisation."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import chain, zip_longest
from time import perf_counter
from typing import Any

from throughput.local import dask_internals
from throughput.records.run import Transfer
from throughput.remote.client import ClusterClient
from throughput.remote.worker_info import WorkerInfo

MESSAGE_BYTES = (2**12, 2**18, 2**24)
MAX_PAIRS = 16
WINDOW_SECONDS = 0.4

Pair = tuple[WorkerInfo, WorkerInfo]


def pairs_of(workers: Sequence[WorkerInfo]) -> list[Pair]:
    """Pair workers across hosts, or within the host if there is only one. None is used twice."""
    hosts: dict[str, list[WorkerInfo]] = defaultdict(list)
    for worker in sorted(workers, key=lambda worker: worker.address):
        hosts[worker.host].append(worker)  # Jobs on one node are no further apart than its workers.
    dealt = [worker for worker in chain(*zip_longest(*hosts.values())) if worker]
    pairs = zip(dealt[::2], dealt[1::2], strict=False)
    return [(a, b) for a, b in pairs if a.host != b.host or len(hosts) == 1][:MAX_PAIRS]


def all_transfers(
    cluster: ClusterClient, pairs: Sequence[Pair], announce: Callable[[str, float], None]
) -> Iterator[Transfer]:
    counts = sorted({*(2**power for power in range(len(pairs).bit_length())), len(pairs)} - {0})
    left = 2 * len(counts) * len(MESSAGE_BYTES)
    for message_bytes in MESSAGE_BYTES if pairs else ():
        with closing(Messages(cluster, pairs, message_bytes)) as messages:
            for both_ways in (False, True):
                for count in counts:
                    announce("transfers between workers", left * WINDOW_SECONDS)
                    yield messages.time(count, both_ways)
                    left -= 1


class Messages:
    """A message on each worker of some pairs. It is random, so that it can't be compressed."""

    def __init__(self, cluster: ClusterClient, pairs: Sequence[Pair], message_bytes: int) -> None:
        self._cluster, self._pairs, self._message_bytes = cluster, pairs, message_bytes
        self._placed: dict[str, Any] = {}

    def close(self) -> None:
        for future in self._placed.values():
            future.release()

    def time(self, count: int, both_ways: bool) -> Transfer:
        cluster, pairs = self._cluster, self._pairs[:count]
        routes = [(a.address, b.address) for a, b in pairs]
        if both_ways:
            routes += [(receiver, sender) for sender, receiver in routes]
        for sender in {sender for sender, _ in routes} - self._placed.keys():
            self._placed[sender] = cluster.scatter_to(sender, os.urandom(self._message_bytes))
        for seconds in (0, WINDOW_SECONDS):  # The first opens the connections.
            asked = {
                receiver: cluster.run_on_worker(
                    receiver, _pull, sender, self._placed[sender].key, seconds
                )
                for sender, receiver in routes
            }
            rate = sum(cluster.wait_for(receiver, answer) for receiver, answer in asked.items())
        total = rate * self._message_bytes
        across = pairs[0][0].host != pairs[0][1].host
        return Transfer(count, self._message_bytes, both_ways, across, total, total / count)


async def _pull(sender: str, key: str, seconds: float, dask_worker: Any) -> float:
    """Fetch a key again and again, and return the messages a second."""
    start, messages = perf_counter(), 0
    while not messages or perf_counter() - start < seconds:
        keys = await dask_internals.fetch(dask_worker, sender, key)
        if keys is not None and not keys:
            raise ConnectionError("the message is no longer there")
        messages += keys is not None
    return messages / (perf_counter() - start)
