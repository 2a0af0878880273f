"""Finds the object that "job.py:fit" or "package.module.Name" stands for, and fingerprints code.

An experiment is the user's TOML file, which names that code.
"""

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

# The module of each file that `import_object` has imported.
_imported: dict[Path, ModuleType] = {}
# cloudpickle has one list of the modules to pickle by value, for the whole process.
_pickling = threading.Lock()


def import_object(name: str, folder: Path) -> Any:
    """Import and return the object that "job.py:fit" or "package.module.Name" stands for.

    A file's path is relative to `folder`, the experiment's. The named file's folder, or else
    `folder`, is added to `sys.path`, so that the modules in it can be imported.
    """
    separator = ":" if ":" in name else "."
    module_name, _, attribute = name.strip().rpartition(separator)
    if not module_name or name.endswith(".py"):
        raise InputError(f'"{name}" names no object; write "job.py:fit" or "package.module.Name"')
    path = source_file(name, folder)
    if path and not path.is_file():
        raise InputError(f"there is no file {path}; paths are relative to the experiment")

    import_folder = path.parent if path else folder
    path_entry = str(import_folder.resolve())
    if path_entry not in sys.path:
        sys.path.append(path_entry)
    try:
        module = _import_file(path) if path else pkgutil.resolve_name(module_name)
    except (Exception, SystemExit) as error:
        raise InputError(f"importing {module_name} failed with {describe(error)}") from None

    if not hasattr(module, attribute):
        names = [other for other in dir(module) if not other.startswith("_")]
        raise InputError(f'{module_name} has no "{attribute}"; {suggest(attribute, names)}')
    return getattr(module, attribute)


def source_file(name: str, folder: Path) -> Path | None:
    """Return the file in a name such as "job.py:fit", under `folder`, or None if it names none."""
    file = name.strip().rpartition(":")[0]
    return folder / Path(file).expanduser() if file.endswith(".py") else None


def fingerprint_of(contents: Iterable[bytes]) -> str | None:
    """Return a short hash of some files' contents, or None if there are no files.

    A run records it, so that a later run can tell whether the user's code has changed.
    """
    parts = list(contents)
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16] if parts else None


def pickled_with_code(value: Any, files: Collection[Path] = ()) -> bytes:
    """Pickle a value with the code of the user's classes, which a later process could not import.

    The user's code is that of the files that an experiment names, and of the further `files`. If
    it can't be pickled, the classes go by their names after all.
    """
    import cloudpickle

    names = _loaded_from(frozenset(files), tuple(sys.modules)) if files else []
    users_modules = [sys.modules[name] for name in names]
    users_modules += [module for module in _imported.values() if module.__name__ in sys.modules]
    # cloudpickle goes by their names, and refuses to unregister one twice.
    modules = {module.__name__: module for module in users_modules}.values()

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
    """Return those names among `modules` whose modules were loaded from one of the `files`.

    The answer is cached, since finding it takes longer than a small model does.
    """
    paths = {name: getattr(sys.modules.get(name), "__file__", None) for name in modules}
    return [name for name, path in paths.items() if path and Path(path) in files]


def forget_file(path: Path) -> None:
    """Forget the module that was imported from a file, so that `import_object` reads it again."""
    module = _imported.pop(path.resolve(), None)
    if module:
        sys.modules.pop(module.__name__, None)


def _import_file(path: Path) -> ModuleType:
    """Import a Python file by its path, or return its module if that has been done before."""
    already_imported = _imported.get(path.resolve())
    if already_imported:
        return already_imported

    # Under its own name, the file's functions can be pickled for the user's own subprocesses.
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_of_the_experiment"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    _imported[path.resolve()] = module
    return module
