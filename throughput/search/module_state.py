"""Notices what a program has set in its own modules, which a worker's fresh import would lack.

Without this, a score could depend on whether the caller or a worker happened to train its fit.
"""

import site
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

# By a module's name and then a variable's, a description of the value.
ModuleState = Mapping[str, Mapping[str, object]]

_MAX_DEPTH, _MAX_ITEMS = 3, 1000


def imported_files() -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yield the name, the file and the variables of each imported module that has a file."""
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType):
            # Asking in the usual way would wake a module that is loaded lazily.
            variables = object.__getattribute__(module, "__dict__")
            if isinstance(file := variables.get("__file__"), str):
                yield name, file, variables


def own_modules_state() -> ModuleState:
    """Describe the modules that are not installed. A script's own values travel with its code."""
    installed = (sys.prefix, sys.base_prefix, site.getusersitepackages())
    return {
        name: _described(variables, name, _MAX_DEPTH)
        for name, file, variables in imported_files()
        if not file.startswith(installed)
        and name.partition(".")[0] not in ("__main__", "throughput")
    }


def first_difference(callers: ModuleState) -> str | None:
    """Name a variable that is not as in the caller, in any module that this process has too."""
    for module, own in own_modules_state().items() if callers else ():
        for name, value in callers.get(module, {}).items():
            if own.get(name) != value:
                return f"{module}.{name}"
    return None


def _described(variables: Mapping[str, Any], module: str, depth: int) -> dict[str, object]:
    return {
        name: _describe(value, module, depth)
        for name, value in list(variables.items())
        if not name.startswith("__") and not issubclass(type(value), ModuleType)
    }


def _describe(value: Any, module: str, depth: int) -> object:
    """Go into small containers and the module's own classes and objects. Else give the type."""
    kind = type(value)
    if value is None or issubclass(kind, bool | int | float | str):
        return repr(value)
    if (
        depth
        and issubclass(kind, dict | list | tuple | set | frozenset)
        and len(value) <= _MAX_ITEMS
    ):
        items = value.items() if isinstance(value, dict) else value
        texts = [repr(_describe(item, module, depth - 1)) for item in list(items)]
        return sorted(texts) if isinstance(value, set | frozenset) else texts
    if depth and (value if issubclass(kind, type) else kind).__module__ == module:
        return _described(getattr(value, "__dict__", {}), module, depth - 1)
    return kind.__name__
