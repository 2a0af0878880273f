"""Measure how workers, threads and GPUs share a machine when there are many models to train.

The names in `__all__` are the Python interface. The subpackages are internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from throughput.version import __version__ as __version__

if TYPE_CHECKING:
    from throughput.api.capacity import plan
    from throughput.api.measure import grid, tune
    from throughput.api.run import Run, load
    from throughput.api.search_cv import GridSearchCV, RandomizedSearchCV
    from throughput.api.stored_sweep import Sweep
    from throughput.api.sweep import sweep
    from throughput.api.workers import cluster
    from throughput.errors import InputError
    from throughput.records.layout import Layout

__all__ = [
    "GridSearchCV",
    "InputError",
    "Layout",
    "RandomizedSearchCV",
    "Run",
    "Sweep",
    "cluster",
    "grid",
    "load",
    "plan",
    "sweep",
    "tune",
]

# Imported on first use, so that `--help` and the worker processes pay only for what they need.
_HOMES = {
    "GridSearchCV": "api.search_cv",
    "InputError": "errors",
    "Layout": "records.layout",
    "RandomizedSearchCV": "api.search_cv",
    "Run": "api.run",
    "Sweep": "api.stored_sweep",
    "cluster": "api.workers",
    "grid": "api.measure",
    "load": "api.run",
    "plan": "api.capacity",
    "sweep": "api.sweep",
    "tune": "api.measure",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
