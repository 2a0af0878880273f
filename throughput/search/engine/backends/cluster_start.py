"""The start of a search on a user's cluster: checks its workers, or waits for the first."""

from collections.abc import Callable, Sequence
from time import sleep

from throughput.errors import InputError
from throughput.records.layout import Layout
from throughput.remote import worker_info
from throughput.remote.client import ClusterClient
from throughput.remote.worker_info import WorkerInfo
from throughput.search.engine.backends.cluster_layout import shortfalls

WAITING = (
    "With no worker in the cluster, a search asks for some, and waits for as long as their jobs "
    "are queued."
)


def checked_workers(
    cluster: ClusterClient, layout: Layout | None, warn: Callable[[str], None]
) -> list[WorkerInfo]:
    """Return the workers that the cluster has now, or refuse one that can't run a search."""
    workers = worker_info.worker_infos(cluster)
    worker_info.require_package_on_scheduler(cluster)
    if workers:
        _require_fit(workers, layout)
        warnings = [*cluster.other_work(), *worker_info.unlike_libraries(workers)]
        for warning in (*warnings, *(shortfalls(workers, layout) if layout else ())):
            warn(warning)
    return workers


def first_workers(
    cluster: ClusterClient, layout: Layout | None, tasks: int, warn: Callable[[str], None]
) -> list[WorkerInfo]:
    """As `checked_workers`, but if there are none, ask for enough for some tasks, and wait.

    `warn` must pass each text on only once.
    """
    while not (workers := checked_workers(cluster, layout, warn)):
        warn(WAITING)
        cluster.demand.show(tasks)
        sleep(0.5)
    return workers


def _require_fit(workers: Sequence[WorkerInfo], layout: Layout | None) -> None:
    for worker in workers:
        if problem := worker_info.other_training_library(worker, workers[0]):
            raise InputError(
                f"--scheduler: the worker at {worker.address} {problem}, so their models "
                "would differ; install the same on all"
            )
    if layout and layout.gpus and not any(worker.card for worker in workers):
        why = workers[0].machine.gpus.problem
        raise InputError(f"{layout} needs a GPU, and no worker has one ({why})")
