"""Hashes all that a fit's score depends on, or says that it can't.

A library's code counts by its version. The user's own counts by its bytecode, and by every value
and module that it refers to. When in doubt, a key changes or is refused.
"""

import dis
import os
import re
import site
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from logging import Logger
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from joblib.hashing import NumpyHasher
from scipy import sparse

from throughput.errors import describe
from throughput.version import __version__
from throughput.workloads.hashing import contents_of, global_names

# These use no other library that could change a score, beyond the first three.
_KNOWN_LIBRARIES = ("numpy", "scipy", "sklearn", "lightgbm", "pandas", "xgboost")
# With any of these names, the user's code can reach what no hash of it would show.
_REACHES_OUTSIDE = re.compile(
    r"open|environ|getenv|eval|exec|globals|import_module|__import__|memmap|from_?file|genfromtxt"
    r"|load(_.*|txt)?|read(_.*|lines?)?|from_pretrained|connect|urlopen|system|popen|subprocess"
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
        versions.append((name, sys.modules[name].__version__))
    if libraries - {*_KNOWN_LIBRARIES, *sys.stdlib_module_names, "joblib", "throughput"}:
        # There is no telling what another library uses, so every installed version counts.
        for folder in sys.path:
            with suppress(OSError):
                names = os.listdir(folder or ".")  # noqa: PTH208
                versions += sorted(name for name in names if name.endswith("-info"))
    return versions


def _is_installed(module: str | None) -> bool:
    """Whether a module is a library's, and so changes only with its version."""
    top = (module or "__main__").partition(".")[0]
    if top in ("throughput", *_KNOWN_LIBRARIES):
        return True
    if top == "__main__" or not (loaded := sys.modules.get(top)):
        return False
    if not (file := getattr(loaded, "__file__", None)):
        return top in sys.stdlib_module_names
    return _is_installed_file(file)


def _is_installed_file(file: str) -> bool:
    homes = (str(Path(os.__file__).parent), *site.getsitepackages(), site.getusersitepackages())
    return any(Path(file).is_relative_to(home) for home in homes)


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
        home = value if module else sys.modules.get(value.__module__)
        # Workers import the file, which may have been edited since this process did.
        file = getattr(home, "__file__", None) if home is not sys.modules["__main__"] else None
        source = Path(file).read_bytes() if file and os.path.isfile(file) else None  # noqa: PTH113
        if isinstance(value, ModuleType):
            return [source, {k: v for k, v in vars(value).items() if not k.startswith("__")}]
        if isinstance(value, type):
            return [source, *contents_of(value)]
        names = sorted(filter(_REACHES_OUTSIDE.fullmatch, global_names(value.__code__)))
        if names and not _is_installed(value.__module__):
            raise Unkeyable(f"{value.__qualname__} uses {names[0]}, and may read what has changed")
        return [source, vars(value), *contents_of(value), *self._imported_by(value.__code__)]

    def _imported_by(self, code: CodeType) -> Iterator[Any]:
        """Yield the modules that a function imports when it is called."""
        for instruction in dis.get_instructions(code):
            if isinstance(instruction.argval, CodeType):
                yield from self._imported_by(instruction.argval)
            elif instruction.opname == "IMPORT_NAME":
                top = instruction.argval.partition(".")[0]
                spec = find_spec(top) if top else None
                origin = spec and spec.origin
                if not origin or not (top in sys.stdlib_module_names or _is_installed_file(origin)):
                    raise Unkeyable(f"{code.co_qualname} imports a module of yours as it runs")
                # It may not be loaded, so its version is not asked of it.
                self.libraries.add(top if top in sys.stdlib_module_names else "another")
                yield instruction.argval
