"""Measure how workers, threads and GPUs share a machine when there are many models to train.

The names in `__all__` are the Python interface. The subpackages are internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from throughput.api.measure import grid
    from throughput.api.run import Run, load
    from throughput.errors import InputError
    from throughput.records.layout import Layout

__version__ = "0.1.0"
__all__ = ["InputError", "Layout", "Run", "grid", "load"]

# Imported on first use, so that `--help` and the worker processes pay only for what they need.
_HOMES = {
    "InputError": "errors",
    "Layout": "records.layout",
    "Run": "api.run",
    "grid": "api.measure",
    "load": "api.run",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
