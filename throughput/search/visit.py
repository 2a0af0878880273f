"""Works through a backlog on a user's cluster."""

from collections.abc import Callable
from contextlib import closing

from throughput.errors import InputError
from throughput.records.layout import Layout
from throughput.remote.client import ClusterClient
from throughput.remote.worker_info import (
    by_host,
    other_training_library,
    require_package_on_scheduler,
    unlike_libraries,
    worker_infos,
)
from throughput.search.backlog import Backlog
from throughput.search.dispatch import Dispatcher
from throughput.search.seating import departures, models_at_once, threads_for
from throughput.search.visiting_crew import VisitingCrew
from throughput.search.work import FitResult, Trainer


class Visit:
    """Making one checks the cluster, so that a wrong one is refused before the data is read."""

    def __init__(
        self, cluster: ClusterClient, layout: Layout | None, warn: Callable[[str], None]
    ) -> None:
        self._cluster, self._layout, self._warn = cluster, layout, warn
        self._workers = workers = worker_infos(cluster)
        self.hosts = len(by_host(workers))
        require_package_on_scheduler(cluster)
        for worker in workers:
            if problem := other_training_library(worker, workers[0]):
                raise InputError(
                    f"--scheduler: the worker at {worker.address} {problem}, so their models "
                    "would differ; install the same on all"
                )
        if layout and layout.gpus and not any(worker.card for worker in workers):
            why = workers[0].machine.gpus.problem
            raise InputError(f"{layout} needs a GPU, and no worker has one ({why})")
        remarks = [*cluster.other_work(), *unlike_libraries(workers)]
        for remark in [*remarks, *(departures(workers, layout) if layout else ())]:
            warn(remark)

    def layout_for(self, backlog: Backlog) -> Layout:
        """Return what the fullest host runs."""
        workers, layout = self._workers, self._layout
        threads = layout.threads if layout else threads_for(workers, backlog.count)
        if layout and layout.gpus:
            return layout
        counts = models_at_once(workers, layout, threads)
        hosts = by_host(workers).values()
        return Layout(max(sum(counts[each.address] for each in host) for host in hosts), threads)

    def run(
        self, trainer: Trainer, backlog: Backlog, keep: Callable[[list[FitResult]], None]
    ) -> None:
        if backlog.done_count == backlog.count:
            return
        trainer.place(self.layout_for(backlog))
        crew = VisitingCrew(self._cluster, self._workers, trainer, self._layout, self._warn)
        with closing(crew):
            Dispatcher(crew, backlog, keep).run()
