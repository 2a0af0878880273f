"""What every host process does first: settle in, and start a private Dask scheduler."""

import gc
import logging
import os
import resource
import shutil
import socket
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from throughput.execution.children import last_acts
from throughput.execution.dask_settings import LOOPBACK, configure_dask
from throughput.records.machine import Machine

if TYPE_CHECKING:
    from distributed import LocalCluster, Security

# Dask's other routes include a proxy, and anyone who can open the dashboard could use it.
_ROUTES = [
    "throughput.execution.live_route",
    "distributed.http.scheduler.info",
    "distributed.http.health",
    "distributed.http.statics",
]


class Site(NamedTuple):
    """A host's first message. The host removes `scratch` when it ends."""

    machine: Machine
    scratch: Path
    dashboard_fd: int | None
    dashboard_token: str | None


def settle_in(caller: Connection) -> Site:
    gc.set_threshold(100_000)  # Looking for garbage takes a tenth of the time of large imports.
    site: Site = caller.recv()
    last_acts.append(lambda: shutil.rmtree(site.scratch, ignore_errors=True))
    if site.machine.can_pin:  # The calling thread's mask may have been narrowed by OpenMP.
        os.sched_setaffinity(0, site.machine.cpu_ids)
    with suppress(ValueError, OSError):  # Each worker takes a few sockets.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return site


def start_scheduler(site: Site, settings: dict[str, Any], is_timed: bool = False) -> "LocalCluster":
    """Where trials are timed, Dask's charts are loaded now, so that no trial includes that."""
    import dask
    from distributed import LocalCluster

    from throughput.execution.live_route import PagesOnDemand, TokenCheck

    shown = site.dashboard_fd is not None
    configure_dask(settings | {"scheduler.http.routes": _ROUTES if shown else []})
    dask.config.set(temporary_directory=str(site.scratch))
    cluster = LocalCluster(
        n_workers=0,
        host=LOOPBACK,
        protocol="tls",
        # Whoever reaches a scheduler can run code, so only holders of these keys are let in.
        security=_keys_in(site.scratch),
        dashboard_address=f"{LOOPBACK}:0",
        scheduler_kwargs={"dashboard": shown and is_timed},
        silence_logs=logging.ERROR,
    )
    assert cluster.scheduler and cluster.loop
    server = cluster.scheduler.http_server
    cluster.loop.add_callback(server.stop)  # Dask has opened a port of its own.
    if site.dashboard_token:  # The caller bound this one, so that it could print the link at once.
        pages = server.request_callback if is_timed else PagesOnDemand(cluster.scheduler)
        server.request_callback = TokenCheck(pages, site.dashboard_token)
        listener = socket.socket(fileno=site.dashboard_fd)
        listener.setblocking(False)
        cluster.loop.add_callback(server.add_sockets, [listener])
    return cluster


def _keys_in(scratch: Path) -> "Security":
    """Make TLS keys as files. Dask would copy others to TMPDIR, where a kill leaves them."""
    from distributed import Security

    keys: Any = Security.temporary()
    (certificate := scratch / "certificate.pem").write_text(keys.tls_ca_file)
    (key := scratch / "key.pem").write_text(keys.tls_client_key)
    files = {"tls_ca_file": str(certificate)}
    for role in ("client", "scheduler", "worker"):
        files |= {f"tls_{role}_cert": str(certificate), f"tls_{role}_key": str(key)}
    return Security(require_encryption=True, **files)
