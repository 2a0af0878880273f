"""Tells the user's own code from an installed package's, and from the libraries that we know.

That decides how a fit may be sent to a worker. The user's code may depend on any of its variables,
and an unknown package on threads or connections that a fork would break.
"""

import os
import site
import sys
from functools import cache
from pathlib import Path
from typing import Any

# These keep no connection, and start no thread that a forked process would miss.
KNOWN_LIBRARIES = frozenset(
    {
        *("lightgbm", "numpy", "pandas", "scipy", "sklearn", "xgboost"),
        *("cloudpickle", "joblib", "msgspec", "threadpoolctl", "throughput"),
    }
)
# These have threads of their own, but a fit leaves nothing behind that a later fit could see.
STATELESS_PACKAGES = frozenset({"catboost"})


def package_of(module: str | None) -> str:
    """Return the top-level package of a module's name. None counts as "builtins"."""
    return (module or "builtins").partition(".")[0]


def is_own_module(module: str | None) -> bool:
    """Whether a module is the user's own: a script, a notebook, or a file that is not installed."""
    package = package_of(module)
    if package in KNOWN_LIBRARIES:
        return ".tests." in str(module)  # A library's own tests stand for a user's code.
    loaded = sys.modules.get(package)
    if package == "__main__" or loaded is None:
        return True

    variables = getattr(loaded, "__dict__", {})
    location = variables.get("__file__")
    if not location:  # A namespace package has only folders.
        location = next(iter(variables.get("__path__", ())), None)
    if location is None:
        # With no file, it is built into Python, made by Cython as it runs, or made by the user.
        return package not in sys.stdlib_module_names and not package.startswith("_cython")
    return not is_installed(location)


def is_known_module(module: str | None) -> bool:
    """Whether a module belongs to a known library, or to Python's own."""
    package = package_of(module)
    is_listed = package in KNOWN_LIBRARIES or package in sys.stdlib_module_names
    return is_listed and not is_own_module(module)


def is_library_code(value: Any) -> bool:
    """Whether a value is plain data or a known library's code. What it holds is not looked at."""
    if not callable(value) and not hasattr(value, "get_params") and not hasattr(value, "fit"):
        return True
    module = getattr(value, "__module__", None) or type(value).__module__
    # Python's own wrappers, such as a `partial`, may hold any code.
    return package_of(module) in (*KNOWN_LIBRARIES, "builtins") and not is_own_module(module)


@cache
def is_installed(location: str) -> bool:
    """Whether a path is in Python's own library or among its installed packages."""
    path = Path(location)
    homes = (str(Path(os.__file__).parent), *site.getsitepackages(), site.getusersitepackages())
    return "site-packages" in path.parts or any(path.is_relative_to(home) for home in homes)
