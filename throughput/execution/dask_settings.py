"""Dask's configuration inside this package's own processes. The caller's is never touched."""

from typing import Any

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


def configure_dask(further: dict[str, Any] | None = None) -> None:
    import dask
    import distributed  # noqa: F401 (importing it adds the defaults that are overruled here)

    settings = _SETTINGS | (further or {})
    dask.config.set({f"distributed.{key}": value for key, value in settings.items()})
