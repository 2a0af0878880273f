"""Takes a value to a fresh process, with the caller's modules as they now are.

The process imports the user's modules from their files. Each variable that then differs from the
caller's is set to the caller's value. Code that differs can't be mended, and is an error.

The caller is the process that the user started. `NeedsCaller` is the error which says that the work
must run there, since a worker would give another result. `References` lists the user's functions,
classes and variables that a value uses. A digest is a summary by which two values, or two pieces of
code, are compared.
"""

import mmap
import os
import pickle
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property
from importlib import import_module
from io import BytesIO
from types import ModuleType
from typing import IO, Any, NamedTuple
from weakref import WeakValueDictionary

from throughput.errors import NeedsCaller, describe
from throughput.state import pickling
from throughput.state.digests import code_digest, value_digest
from throughput.state.libraries import KNOWN_LIBRARIES, is_own_module, package_of
from throughput.state.references import MISSING, References, Variable

_ALIGNMENT = 64
_LENGTH_BYTES = 8
_DESCRIPTORS = (cached_property, classmethod, property, staticmethod)
_SETTING_TYPES = (bool, int, float, str)

# What `dumps_with_state` has pickled in this process, by the hash of its pickle.
_originals: WeakValueDictionary[int, Any] = WeakValueDictionary()


class _Assignment(NamedTuple):
    """The value that a variable has in the caller, to be given to it in a worker.

    `owner` is a class, or the name of a module. `code` is the value's `code_digest`, or None if the
    value does not count as code.
    """

    label: str
    owner: str | type
    name: str
    value: Any
    code: Any


class Snapshot(NamedTuple):
    """A pickle, and the arrays that are kept apart from it so that they need not be copied."""

    pickled: bytes
    buffers: Sequence[Any]

    @classmethod
    def of(cls, value: Any, references: References) -> "Snapshot":
        """Pickle a value with the caller's state that it depends on, as found in its `references`.

        A module's variable that can't be pickled is left out. If the value itself can't be, this
        raises NeedsCaller.
        """
        assignments = list(_assignments(references))
        # Either is set only if something was met that a fresh process can't be given.
        if references.unshareable or references.fork_only_reason:
            assignments = [assignment for assignment in assignments if _can_be_pickled(assignment)]
        # By these tokens, what a worker sends back refers to the caller's classes, and not copies.
        definitions = pickling.give_tokens(references.definitions.values())
        settings = list(_settings_of_packages(references))
        modules = {name: is_own_module(name) for name in references.modules if name != "__main__"}

        file = BytesIO()
        buffers: list[pickle.PickleBuffer] = []
        try:
            contents = (modules, assignments, settings, _library_versions(), definitions, value)
            pickler = pickling.SnapshotPickler(file, buffers.append)
            pickler.by_name = _sentinels(assignments)
            pickler.dump(contents)
        except Exception as error:
            reason = references.unshareable or references.fork_only_reason or describe(error)
            raise NeedsCaller(reason) from error
        return cls(file.getvalue(), [buffer.raw() for buffer in buffers])

    @classmethod
    def mapped(cls, file: IO[bytes], is_writable: bool = False) -> "Snapshot":
        """Map the file that `write` wrote. Processes share the arrays' pages until one writes.

        With `is_writable`, a process may write to the arrays, and changes only its own copy.
        """
        access = mmap.ACCESS_COPY if is_writable else mmap.ACCESS_READ
        content = memoryview(mmap.mmap(file.fileno(), 0, access=access))
        index_start = int.from_bytes(content[-_LENGTH_BYTES:])
        pickled, spans = pickle.loads(content[index_start:-_LENGTH_BYTES])
        return cls(pickled, [content[start : start + length] for start, length in spans])

    def write(self, file: IO[bytes]) -> None:
        """Write the arrays, each aligned, then the pickle with their spans, and last its offset."""
        spans = []
        for buffer in self.buffers:
            start = file.tell()
            length = file.write(buffer)
            spans.append((start, length))
            padding = -file.tell() % _ALIGNMENT
            file.write(bytes(padding))

        index_start = file.tell()
        pickle.dump((self.pickled, spans), file)
        file.write(index_start.to_bytes(_LENGTH_BYTES))
        file.flush()

    def restore(self, checks_versions: bool = False) -> Any:
        """Put the caller's state in place in this process, and return the value.

        Raise NeedsCaller if the code here differs from the caller's or, with `checks_versions`, if
        a library's version does.
        """
        try:
            contents = pickle.loads(self.pickled, buffers=self.buffers)
            modules, assignments, settings, versions, definitions, value = contents
            _import_all(modules)
        except Exception as error:
            raise NeedsCaller(f"a worker can't load the code ({describe(error)})") from None

        pickling.take_tokens(definitions)
        for assignment in assignments:
            _assign(assignment)
        for module, name, setting in settings:
            if module in sys.modules:
                vars(sys.modules[module])[name] = setting

        if checks_versions:
            for library, version in _library_versions().items():
                if versions.get(library, version) != version:
                    raise NeedsCaller(f"{library} {version} was installed after its import")
        return value


def dumps_with_state(value: Any, label: str) -> bytes:
    """Pickle a model so that loading it in another process also restores the caller's state.

    `label` names the model in error messages, as in "the estimator".
    """
    pickled, buffers = Snapshot.of(value, References({label: value}))
    with suppress(TypeError):  # It takes no weak reference.
        _originals[hash(pickled)] = value
    return pickle.dumps(_Restoring(pickled, [bytearray(buffer) for buffer in buffers]))


class _Restoring(NamedTuple):
    """A snapshot that, when it is unpickled, restores itself and becomes its value."""

    pickled: bytes
    buffers: list[bytearray]

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.pickled, self.buffers, os.getpid())


def _restore(pickled: bytes, buffers: list[bytearray], caller: int) -> Any:
    """Restore a snapshot and return its value. `caller` is the id of the process that made it.

    That process gets its original back, since loading a class again there would overwrite its
    methods with copies.
    """
    if os.getpid() == caller and hash(pickled) in _originals:
        return _originals[hash(pickled)]
    return Snapshot(pickled, buffers).restore()


def _import_all(modules: dict[str, bool]) -> None:
    """Import modules now, so that their state is in place.

    `modules` says of each name whether it is the user's own. Only those must load.
    """
    for name, is_own in modules.items():
        with nullcontext() if is_own else suppress(ImportError):
            import_module(name)


def _assignments(references: References) -> Iterator[_Assignment]:
    """Yield the variables that a worker would import. A script's own travel with its code."""
    for variable in references.variables.values():
        owner = _importable_owner(variable)
        value = variable.value()
        if owner is None or value is MISSING:
            continue
        # A cached function of no arguments counts as the result that it holds, and not as code.
        code = None if pickling.holds_singleton(value) else code_digest(value)
        if code and isinstance(value, _DESCRIPTORS):
            value = None  # It is only compared, since pickle can't find its function by name.
        yield _Assignment(variable.label, owner, variable.name, value, code)


def _importable_owner(variable: Variable) -> str | type | None:
    """Return a variable's class, or its module's name, if another process could import that."""
    owner = variable.owner
    if isinstance(owner, type):
        return owner if pickling.is_found_by_name(owner) else None
    if isinstance(owner, dict) and owner.get("__name__") != "__main__":
        module = sys.modules.get(owner.get("__name__", ""))
        return module.__name__ if module and vars(module) is owner else None
    return None


def _sentinels(assignments: Sequence[_Assignment]) -> dict[int, tuple[str, str]]:
    """Find the modules' plain `object()`s, and return each one's module and name by its id.

    They have nothing but their identity, which a copy would lack.
    """
    return {
        id(assignment.value): (assignment.owner, assignment.name)
        for assignment in assignments
        if isinstance(assignment.owner, str) and type(assignment.value) is object
    }


def _can_be_pickled(assignment: _Assignment) -> bool:
    with suppress(Exception):
        pickling.SnapshotPickler(BytesIO(), lambda buffer: None).dump(assignment)
        return True
    return False


def _assign(assignment: _Assignment) -> None:
    """In a worker, give a variable the caller's value if the imported one differs.

    Raise NeedsCaller if it is code that differs and did not travel by value, as when its file has
    been edited since the caller imported it.
    """
    label, class_or_module_name, name, value, code = assignment
    owner = (
        sys.modules.get(class_or_module_name)
        if isinstance(class_or_module_name, str)
        else class_or_module_name
    )
    if owner is None:
        return  # Only a function that came by value uses it, and that has its own copy.

    imported = vars(owner).get(name, MISSING)
    if code is None:
        if value_digest(imported) != value_digest(value):
            setattr(owner, name, value)
    elif code_digest(imported) != code:
        if code_digest(value) != code:
            raise NeedsCaller(
                f"{label} is not as its file has it, so a worker would run other code; if you "
                "have edited the file, reload the module"
            )
        setattr(owner, name, value)


def _settings_of_packages(references: References) -> Iterator[tuple[str, str, Any]]:
    """Yield the module, name and value of each setting in the installed packages that are used.

    A setting is a number or a text whose name is in capitals. The user may have changed one since
    its import. Known libraries, such as NumPy, are not among `references.packages`.
    """
    for name, module in list(sys.modules.items()):
        if package_of(name) in references.packages and type(module) is ModuleType:
            for variable, value in list(vars(module).items()):
                is_setting = variable.isupper() and variable[0] != "_"
                # A path into the installation may be another on another host.
                if is_setting and type(value) in _SETTING_TYPES and sys.prefix not in str(value):
                    yield name, variable, value


def _library_versions() -> dict[str, Any]:
    """Return the version of each loaded library that fits rely on, such as NumPy or xgboost."""
    loaded = KNOWN_LIBRARIES.intersection(sys.modules) - {"throughput"}
    return {name: getattr(sys.modules[name], "__version__", None) for name in loaded}
