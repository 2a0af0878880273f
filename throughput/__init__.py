"""Measure how workers, threads and GPUs share a machine when there are many models to train.

The names in `__all__` are the Python interface. The subpackages are internal.
"""

import lazy_loader

from throughput.version import __version__ as __version__

# The names are in __init__.pyi. Each is imported on first use, so that `--help` and the worker
# processes load only what they need.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
