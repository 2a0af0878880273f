"""Dask inside this package's own processes. The caller's configuration is never touched."""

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

from throughput.local.children import exit_handlers
from throughput.records.machine import Machine

if TYPE_CHECKING:
    from distributed import LocalCluster, Security

LOOPBACK = "127.0.0.1"

_SETTINGS: dict[str, Any] = {
    # A dead worker's task must fail its layout, not run again elsewhere.
    "scheduler.allowed-failures": 0,
    # A model may hold the GIL for hours. Deaths are seen by `waitpid`, and hangs by the timeout.
    "scheduler.worker-ttl": None,
    "scheduler.idle-timeout": None,
    "scheduler.no-workers-timeout": None,
    "worker.lifetime.duration": None,
    "comm.timeouts.connect": "300s",
    "comm.timeouts.tcp": "24h",
    # An idle worker burns 2% of a CPU with these on, and 0.3% with them off.
    "scheduler.work-stealing": False,
    "scheduler.active-memory-manager.start": False,
    "worker.profile.enabled": False,
    "admin.system-monitor.disk": False,
    "admin.system-monitor.gil.enabled": False,
    "admin.system-monitor.interval": "2s",
    "admin.tick.interval": "2s",
    "admin.tick.cycle": "10s",
    "admin.tick.limit": "24h",
    "worker.memory.monitor-interval": "24h",
    # Otherwise every worker would initialise NVML.
    "diagnostics.nvml": False,
    # What the user has configured for their own clusters has no place in this one.
    "scheduler.contact-address": None,
    "scheduler.preload": [],
    "scheduler.preload-argv": [],
    "worker.preload": [],
    "worker.preload-argv": [],
    "client.preload": [],
    "client.preload-argv": [],
    "worker.http.routes": [],
}

# Dask's other routes include a proxy, and anyone who can open the dashboard could use it.
_ROUTES = [
    "throughput.local.live_route",
    "distributed.http.scheduler.info",
    "distributed.http.health",
    "distributed.http.statics",
]


def configure_dask(further: dict[str, Any] | None = None) -> None:
    import dask
    import distributed  # noqa: F401 (importing it adds the defaults that are overruled here)

    settings = _SETTINGS | (further or {})
    dask.config.set({f"distributed.{key}": value for key, value in settings.items()})


class Site(NamedTuple):
    """A host's first message. The host removes `scratch` when it ends."""

    machine: Machine
    scratch: Path
    dashboard_fd: int | None
    dashboard_token: str | None


def settle_in(caller: Connection) -> Site:
    gc.set_threshold(100_000)  # Looking for garbage takes a tenth of the time of large imports.
    site: Site = caller.recv()
    exit_handlers.append(lambda: shutil.rmtree(site.scratch, ignore_errors=True))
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

    from throughput.local.live_route import PagesOnDemand, TokenCheck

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
