"""Hashes all that a fit's score depends on, or says that it can't.

A library's code counts by its version. The user's own counts by its bytecode, and by every value
and module that it refers to. When in doubt, a key changes or is refused.
"""

import dis
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from logging import Logger
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from joblib.hashing import NumpyHasher
from scipy import sparse
from sklearn.base import BaseEstimator

from throughput.errors import describe
from throughput.machine.environment import ESTIMATOR_LIBRARIES
from throughput.state.libraries import is_own_module
from throughput.version import __version__
from throughput.workloads.hashing import contents_of, global_names

# These use no other library that could change a score, beyond the first three.
_KNOWN_LIBRARIES = ("numpy", "scipy", "sklearn", "pandas", *ESTIMATOR_LIBRARIES)
# The user's code may use these, which only compute. Any other library might read a file or a clock.
_ONLY_COMPUTE = {
    *_KNOWN_LIBRARIES,
    *("abc", "bisect", "builtins", "collections", "copy", "dataclasses", "datetime"),
    *("enum", "functools", "heapq", "itertools", "joblib", "logging", "math"),
    *("numbers", "operator", "polars", "random", "re", "statistics", "string", "throughput"),
    *("typing", "unicodedata", "warnings"),
}
# Even through those, these names reach what no hash would show.
_REACHES_OUTSIDE = re.compile(
    r"open|eval|exec|globals|__import__|memmap|from_?file|genfromtxt|mmread|now|today"
    r"|(fetch|load|read|scan)(_.*|lines?|mat|txt)?"
)


class Unkeyable(Exception):
    """Something can't be hashed safely. The message says what."""


def key_of(value: Any) -> str:
    """Hash a value, with the versions of the libraries whose objects it holds."""
    hasher = _Hasher()
    try:
        digest = hasher.hash(value)
    except Unkeyable:
        raise
    except Exception as error:
        raise Unkeyable(f"a part of it can't be read ({describe(error)})") from None
    return str(NumpyHasher("sha256").hash((digest, _versions(hasher.libraries)))[:32])


def _versions(libraries: set[str]) -> list[object]:
    versions: list[object] = [sys.version, __version__]
    for name in sorted(libraries.intersection(_KNOWN_LIBRARIES).union(_KNOWN_LIBRARIES[:3])):
        versions.append((name, import_module(name).__version__))
    if libraries - {*_KNOWN_LIBRARIES, *sys.stdlib_module_names, "joblib", "throughput"}:
        # There is no telling what another library uses, so every installed version counts.
        for folder in sys.path:
            with suppress(OSError):
                names = os.listdir(folder or ".")  # noqa: PTH208
                versions += sorted(name for name in names if name.endswith("-info"))
    return versions


def _is_installed(module: str | None) -> bool:
    """Whether a module is a library's, and so changes only with its version."""
    return not is_own_module(module or "__main__")


class _Hasher(NumpyHasher):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("sha256")
        self.libraries: set[str] = set()
        self._seen: dict[int, Any] = {}

    def save(self, value: Any) -> None:
        if isinstance(value, np.generic):
            value = value.item()
        elif sparse.issparse(value):  # Its attributes note what has been worked out about it.
            rows = value.tocsr()
            value = type(value), rows.shape, rows.data, rows.indices, rows.indptr
        elif isinstance(value, dict):  # joblib would sort it, and code may depend on its order.
            value = type(value), getattr(value, "default_factory", None), list(value.items())
        elif isinstance(value, frozenset):  # Its order differs from process to process.
            value = frozenset, set(value)
        elif isinstance(value, BaseEstimator) and vars(value).get("input") in ("file", "filename"):
            raise Unkeyable(f"{type(value).__name__} reads files")
        elif isinstance(value, Logger):
            value = value.name
        elif isinstance(value, CodeType):
            value = value.co_code, value.co_names, value.co_consts, value.co_varnames
        elif isinstance(value, ModuleType):
            value = value.__name__, self._unless_installed(value, value.__name__)
        elif isinstance(value, FunctionType | type) and not self._is_named_in_a_library(value):
            value = value.__name__, self._unless_installed(value, None)
        super().save(value)

    def save_global(self, value: Any, name: str | None = None, *others: Any) -> None:
        """Pickle names what it can't take apart, such as a compiled function."""
        module = getattr(value, "__module__", None) or type(value).__module__
        if not _is_installed(module):
            raise Unkeyable(f"{getattr(value, '__name__', name)} is compiled or wrapped")
        self.libraries.add(module.partition(".")[0])
        super().save_global(value, name)

    def _is_named_in_a_library(self, value: FunctionType | type) -> bool:
        if is_named := _is_installed(value.__module__) and "<" not in value.__qualname__:
            self.libraries.add(value.__module__.partition(".")[0])
        return is_named

    def _unless_installed(self, value: Any, module: str | None) -> list[Any] | None:
        """Return what a module, a class or a function is made of, the first time that it is met."""
        if module and _is_installed(module):
            self.libraries.add(module.partition(".")[0])
            return None
        if id(value) in self._seen:
            return [list(self._seen).index(id(value))]
        self._seen[id(value)] = value
        if isinstance(value, ModuleType):
            return [{k: v for k, v in vars(value).items() if not k.startswith("__")}]
        if isinstance(value, type):
            return [*contents_of(value)]
        if not _is_installed(value.__module__):
            self._require_only_computing(value)
        return [vars(value), *contents_of(value)]

    def _require_only_computing(self, function: FunctionType) -> None:
        names = sorted(global_names(function.__code__))
        doubtful = list(filter(_REACHES_OUTSIDE.fullmatch, names))
        for used in (function.__globals__[name] for name in names if name in function.__globals__):
            module = (
                used.__name__ if isinstance(used, ModuleType) else getattr(used, "__module__", "")
            )
            if _is_installed(module) and module.partition(".")[0] not in _ONLY_COMPUTE:
                doubtful.append(module)
        # What it imports only as it runs is not there to be hashed, so it must be a library.
        imported = set(_imported_by(function.__code__))
        self.libraries |= imported
        if doubtful := doubtful + sorted(imported - _ONLY_COMPUTE):
            raise Unkeyable(f"{function.__qualname__} uses {doubtful[0]}, which may have changed")


def _imported_by(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, CodeType):
            yield from _imported_by(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            yield instruction.argval.partition(".")[0] or "its own package"
