"""Takes a workload's own code to a host that may share no file system with this one.

That is the files that the workload names and, from Python files, what they import from beside them.
A workload says what to train. Its `WorkloadLoader` has the user's settings as `spec`, the `folder`
that their paths are relative to, and any model that was given in Python, `pickled`.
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
# As the root to unpack under, this means that the files are used where they are.
_IN_PLACE = Path("/")


class CodeBundle(Struct):
    """A workload with the files of the user's code, to be unpacked on another host.

    `files` has each file's content and permissions, by its path where the bundle was made. `homes`
    are the folders that modules are imported from.
    """

    loader: WorkloadLoader
    max_bytes: float
    files: dict[Path, tuple[bytes, int]] = {}
    homes: list[Path] = []
    # The file that each of a command's arguments names, for those that are code.
    arguments: dict[str, Path] = {}
    # The top-level names that the code imports, each with its file if it is the user's own.
    imports: dict[str, Path | None] = {}

    @classmethod
    def of(cls, loader: WorkloadLoader, max_bytes: float = MAX_BYTES) -> "CodeBundle":
        """Gather the code that a workload needs, and refuse if that is over `max_bytes`."""
        spec = loader.spec
        folder = loader.folder.resolve()
        bundle = cls(replace(loader, folder=folder), max_bytes)
        if isinstance(spec, CommandSpec):
            bundle._add_command_files(spec, folder)
        # A pickled model names no files.
        elif not loader.pickled:
            spec = bundle._add_python_files(spec, folder)
            bundle.loader = replace(bundle.loader, spec=spec)
        return bundle

    @contextmanager
    def unpacked(self, scratch: Path) -> Iterator[WorkloadLoader]:
        """Make the code importable on this host for the block, and yield a loader for it.

        The files are copied under `scratch`, unless they are here already. Afterwards this process
        has forgotten the code, so that a later bundle's is read afresh.
        """
        root = _IN_PLACE if self._is_here() else self._copy_to(scratch)
        homes = [str(_path_under(root, home)) for home in self.homes]
        modules_before = set(sys.modules)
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
                forget_file(_path_under(root, path))
            for name in set(sys.modules) - modules_before:
                is_users_module = self.imports.get(name.partition(".")[0])
                if is_users_module:
                    sys.modules.pop(name, None)

    def _add_command_files(self, spec: CommandSpec, folder: Path) -> None:
        """Add the scripts among a command's arguments, and its program if its path is relative."""
        for index, argument in enumerate(map(str, spec.argv)):
            # `names_a_file` says that the program is a path, and not a name to look for in PATH.
            is_users_program = (
                index == 0 and names_a_file(argument) and not Path(argument).is_absolute()
            )
            is_code = is_users_program or argument.lower().endswith(_SCRIPTS)
            if is_code and os.path.isfile(folder / argument):  # noqa: PTH113 (it takes any length)
                path = _with_resolved_folder(folder / argument)
                self.arguments[argument] = path
                self._add_file(path, path.parent)
        self.imports.clear()  # They are for the command's own interpreter.

    def _add_python_files(self, spec: WorkloadSpec, folder: Path) -> WorkloadSpec:
        """Add the code behind a spec's names, such as "job.py:fit" or "package.module.Name".

        Return the spec with its files named relative to `folder`.
        """
        for key in ("fit", "setup", "estimator"):
            name = getattr(spec, key, None)
            if not name:
                continue

            source = source_file(name, folder)
            if source:
                path = _with_resolved_folder(source)
                self._add_file(path, path.parent)
                self.homes.append(path.parent)
                # On Windows, no relative path leads to another drive.
                file = os.path.relpath(path, folder) if path.drive == folder.drive else path
                attribute = name.rpartition(":")[2]
                spec = replace(spec, **{key: f"{file}:{attribute}"})
            else:
                top_level_module = name.strip().replace(":", ".").partition(".")[0]
                self._add_module(top_level_module, folder)
                self.homes.append(folder)
        return spec

    def _add_file(self, path: Path, home: Path) -> None:
        """Add a file and, if it is Python, the modules that it imports from the folder `home`."""
        if path in self.files or not path.is_file():
            return
        status = path.stat()
        bundled_bytes = sum(len(content) for content, _ in self.files.values())
        if bundled_bytes + status.st_size > self.max_bytes:
            raise InputError(
                f"workload: with {path.name}, its code is over the {size(self.max_bytes)} that "
                "can be sent; install it on the workers"
            )

        content = path.read_bytes()
        permissions = status.st_mode & 0o777
        self.files[path] = (content, permissions)
        if path.suffix == ".py":
            for name in _imported_by(content):
                self._add_module(name, home)

    def _add_module(self, name: str, home: Path) -> None:
        """Record an imported top-level name, and add its module or package if that is in `home`."""
        if name in self.imports or name in sys.stdlib_module_names or name == "throughput":
            return

        main_file = home / f"{name}.py"
        if main_file.is_file():
            paths = [main_file]
        else:
            main_file = home / name / "__init__.py"
            paths = sorted((home / name).rglob("*.py")) if name else []
        self.imports[name] = main_file if paths else None
        for path in paths:
            self._add_file(path, home)

    def _is_here(self) -> bool:
        """Whether this host has the same files at the same paths, as on a shared file system.

        The code is then used where it is, beside whatever else it reads.
        """
        if not os.access(self.loader.folder, os.X_OK):
            return False
        return all(_file_holds(path, content) for path, (content, _) in self.files.items())

    def _copy_to(self, root: Path) -> Path:
        """Write the files under `root`, each at its full original path, and return `root`."""
        _path_under(root, self.loader.folder).mkdir(parents=True, exist_ok=True)
        for path, (content, mode) in self.files.items():
            copy = _path_under(root, path)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
            copy.chmod(mode | 0o600)
        return root

    def _loader_under(self, root: Path) -> WorkloadLoader:
        """Return the workload's loader, with its paths leading to the files under `root`."""
        spec = self.loader.spec
        if root == _IN_PLACE or not isinstance(spec, CommandSpec):
            return replace(self.loader, folder=_path_under(root, self.loader.folder))
        copies = {
            argument: str(_path_under(root, path)) for argument, path in self.arguments.items()
        }
        argv = tuple(copies.get(str(word), word) for word in spec.argv)
        # A command runs in the worker's folder, so that the files it writes outlast the copies.
        return replace(self.loader, spec=replace(spec, argv=argv), folder=Path.cwd())

    def _require_no_name_clash(self) -> None:
        """Refuse if importing one of the user's modules would find other code on this host."""
        for name, path in self.imports.items():
            if path is None or path not in self.files:
                continue
            content, _ = self.files[path]
            installed = importlib.util.find_spec(name)
            if installed and installed.origin and not _file_holds(installed.origin, content):
                raise InputError(
                    f'"import {name}" would find {installed.origin} there, which is not your '
                    f"{path}; make them the same, or rename yours"
                )


def code_fingerprint(loader: WorkloadLoader) -> str | None:
    """Hash the files of the user's code that a workload needs, or return None if it has none.

    A run records the hash, so that a later run can tell whether the code has changed.
    """
    bundle = CodeBundle.of(loader, max_bytes=math.inf)
    return fingerprint_of(content for content, _ in bundle.files.values())


def _imported_by(source: bytes) -> Iterator[str]:
    """Yield the top-level name of each absolute import in some Python source."""
    with suppress(SyntaxError, ValueError):  # Importing it will say what is wrong.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]


def _file_holds(path: Path | str, content: bytes) -> bool:
    """Whether a file can be read, and has just this content."""
    return os.access(path, os.R_OK) and Path(path).read_bytes() == content


def _with_resolved_folder(path: Path) -> Path:
    """Resolve a file's folder but not the file, so that a link keeps its own name."""
    return path.parent.resolve() / path.name


def _path_under(root: Path, path: Path) -> Path:
    """Return where an absolute path lies in a bundle that is unpacked under `root`."""
    return path if root == _IN_PLACE else root / path.relative_to(path.anchor)
