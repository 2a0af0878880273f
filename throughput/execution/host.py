"""The host process: it owns the run's Dask scheduler and dashboard, and runs each trial."""

import logging
import os
import pickle
import resource
import shutil
import socket
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path
from time import monotonic, time

import dask
from distributed import Client, LocalCluster, Security
from msgspec.structs import replace

from throughput.execution.assignment import Assignment
from throughput.execution.children import ChildEnded, last_acts
from throughput.execution.dask_settings import LOOPBACK, configure_dask
from throughput.execution.executor import Work
from throughput.execution.launchers import Launchers
from throughput.execution.trial import RunningTrial
from throughput.machine.gpu_meter import gpu_meters
from throughput.records.layout import Variant
from throughput.records.machine import Machine
from throughput.records.trial import Request, Trial

# Dask's other routes include a proxy, and anyone who can open the dashboard could use it.
_ROUTES = ["distributed.http.scheduler.info", "distributed.http.health", "distributed.http.statics"]


def main(connection: Connection) -> None:
    """Take the machine, then the work, then requests. An OSError goes back as the answer."""
    machine, scratch, dashboard_fd = connection.recv()
    last_acts.append(lambda: shutil.rmtree(scratch, ignore_errors=True))
    if machine.can_pin:  # The calling thread's mask may have been narrowed by OpenMP.
        os.sched_setaffinity(0, machine.cpu_ids)
    with suppress(ValueError, OSError):  # Each worker takes a few sockets.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    cluster = _start_scheduler(scratch, dashboard_fd)
    host = _Host(connection, machine, scratch, cluster, connection.recv())
    connection.send(host.prepare())
    while True:
        request = connection.recv()
        try:
            answer: Trial | OSError = host.run(request)
        except OSError as error:
            answer = error
        connection.send(answer)


def _start_scheduler(scratch: Path, dashboard_fd: int | None) -> LocalCluster:
    configure_dask(**{"scheduler.http.routes": _ROUTES if dashboard_fd is not None else []})
    dask.config.set(temporary_directory=str(scratch))
    cluster = LocalCluster(
        n_workers=0,
        host=LOOPBACK,
        protocol="tls",
        # Whoever reaches a scheduler can run code, so only holders of these keys are let in.
        security=Security.temporary(),
        dashboard_address=f"{LOOPBACK}:0",
        scheduler_kwargs={"dashboard": dashboard_fd is not None},
        silence_logs=logging.ERROR,
    )
    assert cluster.scheduler and cluster.loop
    server = cluster.scheduler.http_server
    if dashboard_fd is None:
        cluster.loop.add_callback(server.stop)
    else:  # The caller bound this socket, so that it could print the link at once.
        listener = socket.socket(fileno=dashboard_fd)
        listener.setblocking(False)
        cluster.loop.add_callback(server.add_sockets, [listener])
    return cluster


class _Host:
    def __init__(
        self, caller: Connection, machine: Machine, scratch: Path, cluster: LocalCluster, work: Work
    ) -> None:
        self._caller, self._machine, self._scratch = caller, machine, scratch
        self._cluster, self._work = cluster, work
        self._client = Client(cluster, set_as_default=False)
        self._launchers = Launchers(work.recipe, scratch, work.timeout_seconds)
        self._numbers = count(1)

    def prepare(self) -> float | None:
        return self._launchers.prepare(self._work.layouts)

    def run(self, request: Request) -> Trial:
        start, layout = monotonic(), request.cell.layout
        assignment = self._assign(request)
        assignment.folder.mkdir()
        assert self._cluster.scheduler
        try:
            with gpu_meters(slot.gpu for slot in request.slots) as meters:
                trial = RunningTrial(
                    assignment,
                    self._machine,
                    self._client,
                    self._cluster.scheduler,
                    self._launchers.get(layout),
                    meters,
                    self._check_caller,
                ).run()
        except ChildEnded as ending:
            trial = Trial(request, "failed", f"the workers' parent process {ending}", at=time())
        finally:
            self._launchers.stop_workers(layout)
            shutil.rmtree(assignment.folder, ignore_errors=True)
        return replace(trial, threads=self._threads(trial), wall_seconds=monotonic() - start)

    def _assign(self, request: Request) -> Assignment:
        recipe = self._work.recipe
        variant = self._work.variants[request.cell.variant] if recipe else Variant()
        return Assignment(
            request=request,
            recipe=recipe,
            params=(recipe.spec.params if recipe else {}) | variant.params,
            rows=variant.rows,
            scheduler=self._cluster.scheduler_address,
            security=pickle.dumps(self._cluster.security),
            folder=self._scratch / f"trial {next(self._numbers)}",
        )

    def _threads(self, trial: Trial) -> int | None:
        """Turn the threads seen working into the threads that a model had.

        Code that is given two CPUs and runs on one still had two: wasting one is its loss.
        """
        asked = trial.cell.layout.threads
        if trial.fatal:
            return None
        if trial.threads and (trial.threads > 1 or self._work.uses_all_threads):
            return min(trial.threads, asked)
        return min(asked, len(trial.request.slots[0].cpus))

    def _check_caller(self) -> None:
        if self._caller.poll():  # It sends nothing during a trial, so it has gone.
            raise EOFError
