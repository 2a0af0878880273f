"""Dask inside this package's own processes. The caller's configuration is never touched.

The caller is the process that the user started. The supervisor is its child, which runs a private
scheduler. A trial is a few seconds of timed training. `scratch` is their temporary folder.
"""

import logging
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from throughput.local import dask_internals
from throughput.local.dashboard import LOOPBACK, Dashboard

if TYPE_CHECKING:
    from distributed import LocalCluster, Security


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


def import_distributed() -> None:
    """Import `distributed` on another thread, where Ctrl-C can't interrupt the import.

    A package that is half imported would stay broken.
    """
    with ThreadPoolExecutor(1) as thread:
        thread.submit(import_module, "distributed").result()


def configure_dask(overrides: dict[str, Any] | None = None) -> None:
    """Apply this package's Dask settings to the whole process, with any `overrides`.

    Keys are relative to "distributed.", as in "scheduler.worker-ttl".
    """
    import dask
    import distributed  # noqa: F401 (importing it adds the defaults that are overruled here)

    settings = _SETTINGS | (overrides or {})
    dask.config.set({f"distributed.{key}": value for key, value in settings.items()})


def start_scheduler(
    scratch: Path, dashboard: Dashboard | None, settings: dict[str, Any], is_timed: bool
) -> "LocalCluster":
    """Start the supervisor's private Dask scheduler, with no workers yet.

    `settings` override the usual ones. If it `is_timed`, it is for trials: Dask's charts are then
    loaded now, so that no trial includes their import. With a `dashboard`, its pages are served
    only to requests that carry the token.
    """
    import dask
    from distributed import LocalCluster, SchedulerPlugin

    from throughput.local.live_route import PagesOnDemand, TokenCheck

    routes = _ROUTES if dashboard else []
    configure_dask(settings | {"scheduler.http.routes": routes})
    # The live page's route finds the scratch folder by this setting too.
    dask.config.set(temporary_directory=str(scratch))
    cluster = LocalCluster(
        n_workers=0,
        host=LOOPBACK,
        protocol="tls",
        # Whoever reaches a scheduler can run code, so only holders of these keys are let in.
        security=_write_tls_keys(scratch),
        dashboard_address=f"{LOOPBACK}:0",
        scheduler_kwargs={"dashboard": bool(dashboard) and is_timed},
        silence_logs=logging.ERROR,
    )
    assert cluster.scheduler and cluster.loop
    server = dask_internals.http_server(cluster.scheduler)
    cluster.loop.add_callback(server.stop)  # Dask has opened a port of its own.

    class NoWorkerPages(SchedulerPlugin):
        """Dask's pages would link to each worker's own dashboard, and these have none."""

        def add_worker(self, scheduler: Any, worker: str) -> None:
            dask_internals.forget_services(scheduler, worker)

    if dashboard:
        # Serve on the socket that the caller bound, so that it could print the link at once.
        pages = server.request_callback if is_timed else PagesOnDemand(cluster.scheduler)
        server.request_callback = TokenCheck(pages, dashboard.token)
        cluster.scheduler.add_plugin(NoWorkerPages())
        dashboard.server.setblocking(False)
        cluster.loop.add_callback(server.add_sockets, [dashboard.server])
    return cluster


def _write_tls_keys(scratch: Path) -> "Security":
    """Write new TLS keys to the scratch folder, and return Dask's settings for them.

    Dask would copy keys that are not files to TMPDIR, where a kill would leave them.
    """
    from distributed import Security

    keys: Any = Security.temporary()
    certificate = scratch / "certificate.pem"
    certificate.write_text(keys.tls_ca_file)
    key = scratch / "key.pem"
    key.write_text(keys.tls_client_key)

    files = {"tls_ca_file": str(certificate)}
    for role in ("client", "scheduler", "worker"):
        files |= {f"tls_{role}_cert": str(certificate), f"tls_{role}_key": str(key)}
    return Security(require_encryption=True, **files)
