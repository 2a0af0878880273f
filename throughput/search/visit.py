"""Works through a backlog on a user's cluster."""

from collections.abc import Callable
from contextlib import closing

from throughput.errors import InputError
from throughput.records.layout import Layout
from throughput.remote.guest import Guest
from throughput.remote.members import (
    by_host,
    members_of,
    other_training_library,
    require_package_on_scheduler,
    unlike_libraries,
)
from throughput.search.backlog import Backlog
from throughput.search.dispatch import Dispatcher
from throughput.search.seating import departures, models_at_once, threads_for
from throughput.search.visiting_crew import VisitingCrew
from throughput.search.work import FitResult, Trainer


class Visit:
    """Making one checks the cluster, so that a wrong one is refused before the data is read."""

    def __init__(self, guest: Guest, layout: Layout | None, warn: Callable[[str], None]) -> None:
        self._guest, self._layout, self._warn = guest, layout, warn
        self._members = members = members_of(guest)
        self.hosts = len(by_host(members))
        require_package_on_scheduler(guest)
        for member in members:
            if problem := other_training_library(member, members[0]):
                raise InputError(
                    f"--scheduler: the worker at {member.address} {problem}, so their models "
                    "would differ; install the same on all"
                )
        if layout and layout.gpus and not any(member.card for member in members):
            why = members[0].machine.gpus.problem
            raise InputError(f"{layout} needs a GPU, and no worker has one ({why})")
        remarks = [*guest.other_work(), *unlike_libraries(members)]
        for remark in [*remarks, *(departures(members, layout) if layout else ())]:
            warn(remark)

    def layout_for(self, backlog: Backlog) -> Layout:
        """Return what the fullest host runs."""
        members, layout = self._members, self._layout
        threads = layout.threads if layout else threads_for(members, backlog.count)
        if layout and layout.gpus:
            return layout
        counts = models_at_once(members, layout, threads)
        hosts = by_host(members).values()
        return Layout(max(sum(counts[each.address] for each in host) for host in hosts), threads)

    def run(
        self, trainer: Trainer, backlog: Backlog, keep: Callable[[list[FitResult]], None]
    ) -> None:
        if backlog.done_count == backlog.count:
            return
        trainer.place(self.layout_for(backlog))
        crew = VisitingCrew(self._guest, self._members, trainer, self._layout, self._warn)
        with closing(crew):
            Dispatcher(crew, backlog, keep).run()
