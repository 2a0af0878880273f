"""Takes a workload's own code to a host that may share no file system with this one.

That is the files that the workload names and, from Python files, what they import from beside them.
"""

import ast
import importlib.util
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from throughput.errors import InputError
from throughput.records.experiment import CommandSpec, WorkloadSpec
from throughput.units import size
from throughput.workloads.command import names_a_file
from throughput.workloads.loader import WorkloadLoader
from throughput.workloads.user_code import fingerprint_of, forget_file, source_file

MAX_BYTES = 64_000_000
_SCRIPTS = (".jl", ".js", ".py", ".r", ".sh")
_IN_PLACE = Path("/")


class CodeBundle(Struct):
    """`files` has each one's content and mode, and modules are imported from `homes`."""

    loader: WorkloadLoader
    max_bytes: float
    files: dict[Path, tuple[bytes, int]] = {}
    homes: list[Path] = []
    # A command's arguments that name a file.
    arguments: dict[str, Path] = {}
    # The top-level names that the code imports, and the file of those that are the user's own.
    imports: dict[str, Path | None] = {}

    @classmethod
    def of(cls, loader: WorkloadLoader, max_bytes: float = MAX_BYTES) -> "CodeBundle":
        spec, folder = loader.spec, loader.folder.resolve()
        bundle = cls(replace(loader, folder=folder), max_bytes)
        if isinstance(spec, CommandSpec):
            bundle._take_command(spec, folder)
        elif not loader.pickled:
            spec = bundle._take_python(spec, folder)
            bundle.loader = replace(bundle.loader, spec=spec)
        return bundle

    @contextmanager
    def unpacked(self, scratch: Path) -> Iterator[WorkloadLoader]:
        """Yield a loader that works here. Afterwards this process has forgotten the code."""
        root = _IN_PLACE if self._is_here() else self._copy_to(scratch)
        homes, known = [str(_under(root, home)) for home in self.homes], set(sys.modules)
        self._require_no_name_clash()
        sys.path += homes
        importlib.invalidate_caches()
        try:
            yield self._loader_under(root)
        finally:
            for home in homes:
                with suppress(ValueError):
                    sys.path.remove(home)
            for path in self.files:
                forget_file(_under(root, path))
            for name in set(sys.modules) - known:
                if self.imports.get(name.partition(".")[0]):
                    sys.modules.pop(name, None)

    def _take_command(self, spec: CommandSpec, folder: Path) -> None:
        for index, argument in enumerate(map(str, spec.argv)):
            own_program = index == 0 and names_a_file(argument) and not Path(argument).is_absolute()
            is_code = own_program or argument.lower().endswith(_SCRIPTS)
            if is_code and os.path.isfile(folder / argument):  # noqa: PTH113 (it takes any length)
                self.arguments[argument] = path = _plain(folder / argument)
                self._take(path, path.parent)
        self.imports.clear()  # They are for the command's own interpreter.

    def _take_python(self, spec: WorkloadSpec, folder: Path) -> WorkloadSpec:
        """Return the spec with its files named relative to the folder."""
        for key in ("fit", "setup", "estimator"):
            if not (name := getattr(spec, key, None)):
                continue
            if source := source_file(name, folder):
                self._take(path := _plain(source), path.parent)
                self.homes.append(path.parent)
                # On Windows, no relative path leads to another drive.
                file = os.path.relpath(path, folder) if path.drive == folder.drive else path
                spec = replace(spec, **{key: f"{file}:{name.rpartition(':')[2]}"})
            else:
                self._take_module(name.strip().replace(":", ".").partition(".")[0], folder)
                self.homes.append(folder)
        return spec

    def _take(self, path: Path, home: Path) -> None:
        if path in self.files or not path.is_file():
            return
        if (
            path.stat().st_size + sum(len(content) for content, _ in self.files.values())
            > self.max_bytes
        ):
            raise InputError(
                f"workload: with {path.name}, its code is over the {size(self.max_bytes)} that "
                "can be sent; install it on the workers"
            )
        self.files[path] = path.read_bytes(), path.stat().st_mode & 0o777
        for name in _imported_by(self.files[path][0]) if path.suffix == ".py" else ():
            self._take_module(name, home)

    def _take_module(self, name: str, home: Path) -> None:
        if name in self.imports or name in sys.stdlib_module_names or name == "throughput":
            return
        is_module = (main := home / f"{name}.py").is_file()
        paths = [main] if is_module else sorted((home / name).rglob("*.py")) if name else []
        self.imports[name] = (main if is_module else home / name / "__init__.py") if paths else None
        for path in paths:
            self._take(path, home)

    def _is_here(self) -> bool:
        """On a shared file system the code is used where it is, beside whatever else it reads."""
        same = (_holds(path, content) for path, (content, _) in self.files.items())
        return os.access(self.loader.folder, os.X_OK) and all(same)

    def _copy_to(self, root: Path) -> Path:
        _under(root, self.loader.folder).mkdir(parents=True, exist_ok=True)
        for path, (content, mode) in self.files.items():
            (copy := _under(root, path)).parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
            copy.chmod(mode | 0o600)
        return root

    def _loader_under(self, root: Path) -> WorkloadLoader:
        spec = self.loader.spec
        if root == _IN_PLACE or not isinstance(spec, CommandSpec):
            return replace(self.loader, folder=_under(root, self.loader.folder))
        copies = {argument: str(_under(root, path)) for argument, path in self.arguments.items()}
        argv = tuple(copies.get(str(word), word) for word in spec.argv)
        # It runs in the worker's folder, so that the files that it writes outlast the copies.
        return replace(self.loader, spec=replace(spec, argv=argv), folder=Path.cwd())

    def _require_no_name_clash(self) -> None:
        for name, path in self.imports.items():
            found = importlib.util.find_spec(name) if path in self.files else None
            if path and found and found.origin and not _holds(found.origin, self.files[path][0]):
                raise InputError(
                    f'"import {name}" would find {found.origin} there, which is not your '
                    f"{path}; make them the same, or rename yours"
                )


def code_fingerprint(loader: WorkloadLoader) -> str | None:
    """Hash all the code that would be sent."""
    return fingerprint_of(content for content, _ in CodeBundle.of(loader, math.inf).files.values())


def _imported_by(source: bytes) -> Iterator[str]:
    with suppress(SyntaxError, ValueError):  # Importing it will say what is wrong.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]


def _holds(path: Path | str, content: bytes) -> bool:
    return os.access(path, os.R_OK) and Path(path).read_bytes() == content


def _plain(path: Path) -> Path:
    return path.parent.resolve() / path.name


def _under(root: Path, path: Path) -> Path:
    return path if root == _IN_PLACE else root / path.relative_to(path.anchor)
