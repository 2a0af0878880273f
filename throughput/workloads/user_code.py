"""Finds the object that "job.py:fit" or "package.module.Name" stands for, and fingerprints code."""

import hashlib
import importlib.util
import pkgutil
import sys
import threading
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

from throughput.errors import InputError, describe, suggest

_imported: dict[Path, ModuleType] = {}
_pickling = threading.Lock()  # cloudpickle has one list of such modules for the whole process.


def find(name: str, folder: Path) -> Any:
    """Import a name. Modules beside the experiment, or beside the named file, can be imported."""
    module_name, _, attribute = name.strip().rpartition(":" if ":" in name else ".")
    if not module_name or name.endswith(".py"):
        raise InputError(f'"{name}" names no object; write "job.py:fit" or "package.module.Name"')
    path = source_file(name, folder)
    if path and not path.is_file():
        raise InputError(f"there is no file {path}; paths are relative to the experiment")
    if (home := str((path.parent if path else folder).resolve())) not in sys.path:
        sys.path.append(home)
    try:
        module = _import_file(path) if path else pkgutil.resolve_name(module_name)
    except (Exception, SystemExit) as error:
        raise InputError(f"importing {module_name} failed with {describe(error)}") from None
    if not hasattr(module, attribute):
        names = [other for other in dir(module) if not other.startswith("_")]
        raise InputError(f'{module_name} has no "{attribute}"; {suggest(attribute, names)}')
    return getattr(module, attribute)


def source_file(name: str, folder: Path) -> Path | None:
    file = name.strip().rpartition(":")[0]
    return folder / Path(file).expanduser() if file.endswith(".py") else None


def fingerprint_of(contents: Iterable[bytes]) -> str | None:
    parts = list(contents)
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16] if parts else None


def pickled_with_code(value: Any, files: Collection[Path] = ()) -> bytes:
    """Pickle a value with the user's classes in it, since a later process could not import those.

    They are those of the files that an experiment names, and of the further `files`.
    """
    import cloudpickle

    names = _loaded_from(frozenset(files), tuple(sys.modules)) if files else []
    own = [sys.modules[name] for name in names]
    own += (module for module in _imported.values() if module.__name__ in sys.modules)
    modules = {module.__name__: module for module in own}.values()  # It goes by their names.
    with _pickling:
        try:
            for module in modules:
                cloudpickle.register_pickle_by_value(module)
            with suppress(Exception):  # A class may hold something such as an open file.
                return bytes(cloudpickle.dumps(value))
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)
    return bytes(cloudpickle.dumps(value))


@lru_cache(maxsize=1)
def _loaded_from(files: frozenset[Path], modules: tuple[str, ...]) -> list[str]:
    """Return the names of the modules of these files. That takes longer than a small model does."""
    paths = {name: getattr(sys.modules.get(name), "__file__", None) for name in modules}
    return [name for name, path in paths.items() if path and Path(path) in files]


def forget_file(path: Path) -> None:
    """Have the next `find` read a file again."""
    if module := _imported.pop(path.resolve(), None):
        sys.modules.pop(module.__name__, None)


def _import_file(path: Path) -> ModuleType:
    if known := _imported.get(path.resolve()):
        return known
    # Under its own name, the file's functions can be pickled for the user's own subprocesses.
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_of_the_experiment"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    _imported[path.resolve()] = module
    return module
