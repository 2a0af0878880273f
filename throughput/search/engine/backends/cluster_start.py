"""The start of a search on a user's cluster: checks its workers, or waits for the first.

A `layout` is the user's choice of how many models each host trains at once, and on what threads and
GPUs. With None, the search chooses.
"""

from collections.abc import Callable, Sequence
from time import sleep

from throughput.errors import InputError
from throughput.records.layout import Layout
from throughput.remote import worker_info
from throughput.remote.client import ClusterClient
from throughput.remote.worker_info import WorkerInfo
from throughput.search.engine.backends.cluster_layout import shortfalls

_POLL_SECONDS = 0.5
WAITING = (
    "With no worker in the cluster, a search asks for some, and waits for as long as their jobs "
    "are queued."
)


def checked_workers(
    cluster: ClusterClient, layout: Layout | None, warn: Callable[[str], None]
) -> list[WorkerInfo]:
    """Return the cluster's present workers, and warn of anything that may affect a search.

    A worker that can't run one is an error.
    """
    workers = worker_info.worker_infos(cluster)
    worker_info.require_package_on_scheduler(cluster)
    if workers:
        _require_suitable(workers, layout)
        warnings = [*cluster.busy_warnings(), *worker_info.library_version_warnings(workers)]
        if layout:
            warnings += shortfalls(workers, layout)
        for warning in warnings:
            warn(warning)
    return workers


def first_workers(
    cluster: ClusterClient, layout: Layout | None, tasks: int, warn: Callable[[str], None]
) -> list[WorkerInfo]:
    """Return the cluster's checked workers. If it has none, ask for enough for `tasks`, and wait.

    `warn` must show each text only once.
    """
    while not (workers := checked_workers(cluster, layout, warn)):
        warn(WAITING)
        cluster.demand.request_threads(tasks)
        sleep(_POLL_SECONDS)
    return workers


def _require_suitable(workers: Sequence[WorkerInfo], layout: Layout | None) -> None:
    """Raise `InputError` if the workers' training libraries differ, or a needed GPU is missing."""
    for worker in workers:
        problem = worker_info.other_training_library(worker, workers[0])
        if problem:
            raise InputError(
                f"--scheduler: the worker at {worker.address} {problem}, so their models "
                "would differ; install the same on all"
            )
    if layout and layout.gpus and not any(worker.card for worker in workers):
        why = workers[0].machine.gpus.problem
        raise InputError(f"{layout} needs a GPU, and no worker has one ({why})")
