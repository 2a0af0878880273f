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

    # Take one worker from each host in turn, so that neighbours are on different hosts.
    interleaved = [worker for worker in chain(*zip_longest(*hosts.values())) if worker]
    neighbours = zip(interleaved[::2], interleaved[1::2], strict=False)
    pairs = [
        (first, second)
        for first, second in neighbours
        if first.host != second.host or len(hosts) == 1
    ]
    return pairs[:MAX_PAIRS]


def all_transfers(
    cluster: ClusterClient, pairs: Sequence[Pair], announce: Callable[[str, float], None]
) -> Iterator[Transfer]:
    """Time each size of message, one way and both ways, on 1, 2, 4, ... and all of the pairs.

    Before each timing, `announce` is told what is being done and the seconds that are left.
    """
    if not pairs:
        return
    powers_of_two = {2**power for power in range(len(pairs).bit_length())}
    counts = sorted(powers_of_two | {len(pairs)})
    timings_left = 2 * len(counts) * len(MESSAGE_BYTES)
    for message_bytes in MESSAGE_BYTES:
        with closing(Messages(cluster, pairs, message_bytes)) as messages:
            for both_ways in (False, True):
                for count in counts:
                    announce("transfers between workers", timings_left * WINDOW_SECONDS)
                    yield messages.time(count, both_ways)
                    timings_left -= 1


class Messages:
    """Times the sending of messages of one size between pairs of workers.

    Each sender holds one message, which is random so that it can't be compressed.
    """

    def __init__(self, cluster: ClusterClient, pairs: Sequence[Pair], message_bytes: int) -> None:
        self._cluster = cluster
        self._pairs = pairs
        self._message_bytes = message_bytes
        # The Dask future of each sender's message, by its address.
        self._placed: dict[str, Any] = {}

    def close(self) -> None:
        """Free the messages that the senders hold."""
        for future in self._placed.values():
            future.release()

    def time(self, count: int, both_ways: bool) -> Transfer:
        """Measure the bytes a second that the first `count` pairs move, all at the same time.

        With `both_ways`, each worker of a pair sends to the other. The result has the rate of all
        the pairs together, and the mean for one pair.
        """
        cluster = self._cluster
        pairs = self._pairs[:count]
        routes = [(sender.address, receiver.address) for sender, receiver in pairs]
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
            messages_per_second = sum(
                cluster.wait_for(receiver, answer) for receiver, answer in asked.items()
            )

        total = messages_per_second * self._message_bytes
        first, second = pairs[0]
        between_hosts = first.host != second.host
        return Transfer(count, self._message_bytes, both_ways, between_hosts, total, total / count)


async def _pull(sender: str, key: str, seconds: float, dask_worker: Any) -> float:
    """On a worker, fetch a key from `sender` for some seconds, and return the messages a second.

    It is fetched at least once.
    """
    start = perf_counter()
    messages = 0
    while not messages or perf_counter() - start < seconds:
        keys = await dask_internals.fetch(dask_worker, sender, key)
        if keys is None:  # The sender is busy.
            continue
        if not keys:
            raise ConnectionError("the message is no longer there")
        messages += 1
    return messages / (perf_counter() - start)
