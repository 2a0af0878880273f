"""Finds all that some code and data refer to: functions, classes, variables and packages.

Objects are walked as pickle would walk them. The user's own functions are followed through their
bytecode, to the global variables and the attributes of modules that they name.

The findings decide what a worker must be sent, and whether it can be forked or reused. The user's
own code is any that is not installed. Known libraries are a fixed list, such as NumPy and
scikit-learn, that keep no connection and start no thread that a fork would miss.
"""

import dis
import inspect
import io
import os
import random
import re
import sys
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec, resolve_name
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from throughput.errors import describe
from throughput.state.libraries import (
    STATELESS_PACKAGES,
    is_installed,
    is_known_module,
    is_own_module,
    package_of,
)
from throughput.state.pickling import holds_singleton, is_found_by_name, is_global_generator

# The value of a variable that does not exist.
MISSING: Any = object()
# What a pickler is told to write in the place of an object that it need not go into.
SKIPPED = (int, ())

# These can't be pickled, but are only memory, so a forked process has a sound copy of each.
_NATIVE_DATA = {
    "lightgbm.basic": ("Dataset",),
    "xgboost.core": ("DMatrix", "QuantileDMatrix"),
}
# The attributes that Python, `abc` and `enum` keep on a class.
_INTERNAL = re.compile(r"__.*|_abc_.*|_[a-z]\w*_")
# Code with any of these names may read any variable of a module that it can reach.
_DYNAMIC_NAMES = {"__dict__", "eval", "getattr", "globals", "vars"}
# Of a column of Python objects, this many are looked at.
_SAMPLED_OBJECTS = 100


class Variable(NamedTuple):
    """A name in its `owner`, which is a module's globals, a class, a function or a closure.

    With no name, it is the object that the owner, a cached function, always returns.
    """

    label: str
    owner: Any
    name: str

    def value(self) -> Any:
        """Return the variable's value as it is now, or MISSING if it has none."""
        if not self.name:
            return self.owner()
        if isinstance(self.owner, dict):
            return self.owner.get(self.name, MISSING)
        if isinstance(self.owner, type):
            return vars(self.owner).get(self.name, MISSING)
        with suppress(ValueError):  # A closure's cell may be empty.
            return getattr(self.owner, self.name)
        return MISSING


class References:
    """What the `roots` refer to. Each root has a label, such as "the estimator", for messages.

    `definitions` are the user's own functions and classes, and `variables` those that they use.
    `modules` are those that they name, and `unimported` the user's own that only they import.
    `packages` are the installed ones that are not known libraries. `generators` are the labels of
    the variables or roots that hold a random generator. `unshareable` describes a value that no
    other process can have, and `fork_only_reason` one that only a forked process can.
    """

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.roots = roots
        self.definitions: dict[int, Any] = {}
        self.variables: dict[tuple[int, str], Variable] = {}
        self.packages: set[str] = set()
        self.unimported: set[str] = set()
        self.generators: set[str] = set()
        self.unshareable: str | None = None
        self.fork_only_reason: str | None = None
        self.modules: dict[str, ModuleType] = {}
        # The names and texts in the user's code, and the attributes that it assigns to.
        self._names_used: set[str] = set()
        self._attributes_set: set[str] = set()
        # Pairs of a label and a value.
        self._unvisited = deque(roots.items())
        # Every function and class that was met, by its id.
        self._seen: dict[int, Any] = {}
        # The label of the value that is being visited.
        self._label = ""
        # For each class of object that was met, the label of the first thing that holds one.
        self._holders: dict[type, str] = {}

        # Attributes may lead to more code, which may name more attributes.
        while self._unvisited:
            while self._unvisited:
                self._visit(*self._unvisited.popleft())
            self._add_attributes()

    @property
    def is_library_code(self) -> bool:
        """Whether all the code that the roots refer to belongs to known libraries."""
        return not self.definitions and not self.packages

    @property
    def is_stateless(self) -> bool:
        """Whether a worker that has run this code is as good as new for later work.

        `STATELESS_PACKAGES` are other packages whose fits are known to leave nothing behind.
        """
        return not self.definitions and self.packages <= STATELESS_PACKAGES

    @property
    def shared_generator(self) -> str | None:
        """The label of a variable that holds a random generator, if any does.

        Fits draw from it in turn, so workers with a copy each would repeat one another's draws.
        Roots are left out.
        """
        return min(self.generators - self.roots.keys(), default=None)

    @property
    def may_use_pythons_generator(self) -> bool:
        """Whether the code might draw from Python's `random`, as any unknown package might."""
        if "random" in self.modules or self.holder_of((random.Random,)):
            return True
        return bool(self.packages)

    def holder_of(self, kinds: tuple[type, ...]) -> str | None:
        """Return the label of a variable or a root that holds an object of one of some classes."""
        for kind, label in self._holders.items():
            if issubclass(kind, kinds):
                return label
        return None

    def reduce(self, value: Any) -> Any:
        """Record what an object refers to, as the walking pickler meets it.

        Return NotImplemented if the pickler should go into the object, and SKIPPED if not.
        """
        kind = type(value)
        self._holders.setdefault(kind, self._label)
        if isinstance(value, ModuleType):
            self._add_module(value)
        elif isinstance(value, FunctionType | type):
            self._add_definition(value)
        elif kind.__name__ in _NATIVE_DATA.get(kind.__module__, ()):
            self._need_fork(f"{self._label} holds a {kind.__name__}, which can't be pickled")
        elif _is_generator(value):
            if not is_global_generator(value):  # The global ones are seeded for each fit.
                self.generators.add(self._label)
        elif _is_table(value):
            self._add_package(kind.__module__)
            self._unvisited += ((self._label, cell) for cell in _sample_objects(value))
        elif wrapped := function_in(value):
            self._add_wrapper(value, wrapped)
        elif not _is_harmless(value):
            self._note_object(value)
            return NotImplemented
        return SKIPPED

    def _need_fork(self, reason: str) -> None:
        """Record the first reason why only a forked process can run the code."""
        self.fork_only_reason = self.fork_only_reason or reason

    def _add_wrapper(self, wrapper: Any, wrapped: FunctionType) -> None:
        """Record a property or a decorator's object, and the function inside it."""
        self._add_package(type(wrapper).__module__)
        self._add_definition(wrapped)
        if isinstance(wrapper, property):
            self._unvisited += (
                (self._label, accessor) for accessor in (wrapper.fset, wrapper.fdel)
            )
        if holds_singleton(wrapper):  # The cached result of a function of no arguments.
            self._add_variable(f"{wrapped.__qualname__}()", wrapper, "")

    def _note_object(self, value: Any) -> None:
        """Check an ordinary object: refuse an open text file, and notice output set to polars.

        A transformer with that output imports polars as it runs, though no code names it.
        """
        if isinstance(value, io.TextIOWrapper):  # cloudpickle would take a copy of its text.
            raise TypeError("it holds an open file")
        output_config = _attributes_of(value).get("_sklearn_output_config", {})
        if "polars" in output_config.values():
            self.packages.add("polars")

    def _visit(self, label: str, value: Any) -> None:
        """Walk through one value. If pickle can't, record that it is `unshareable`."""
        self._label = label
        try:
            _Walker(self).dump(value)
        except Exception as error:
            reason = f"{label} can't be shared with another process ({describe(error)})"
            self.unshareable = self.unshareable or reason

    def _add_package(self, module: str | None) -> None:
        """Record a module's package, unless it is a known library or the user's own."""
        if not is_known_module(module) and not is_own_module(module):
            self.packages.add(package_of(module))

    def _add_module(self, module: ModuleType) -> None:
        self.modules[module.__name__] = module
        self._add_package(module.__name__)

    def _add_variable(self, label: str, owner: Any, name: str) -> None:
        """Record a variable if it is new, and queue its value for a visit."""
        if (id(owner), name) not in self.variables:
            variable = Variable(label, owner, name)
            self.variables[id(owner), name] = variable
            self._unvisited.append((label, variable.value()))

    def _add_global(self, namespace: dict[str, Any], name: str) -> None:
        """Record a variable of the module whose globals are `namespace`."""
        module = namespace.get("__name__", "__main__")
        label = name if module == "__main__" else f"{module}.{name}"
        self._add_variable(label, namespace, name)

    def _add_definition(self, definition: FunctionType | type) -> None:
        """Record a function or a class if it is new, and follow what it refers to."""
        if id(definition) in self._seen:
            return
        self._seen[id(definition)] = definition

        is_own = is_own_module(definition.__module__) or _is_own_function(definition)
        if is_own:
            self.definitions[id(definition)] = definition
            self._add_import_location(definition)
        else:
            self._add_package(definition.__module__)

        if isinstance(definition, type):
            self._add_class(definition, is_own)
        elif is_own or not is_found_by_name(definition):  # A library's closure may hold anything.
            self._add_function(definition)

    def _add_import_location(self, definition: FunctionType | type) -> None:
        """Add the variable under which another process would look for a definition."""
        module = sys.modules.get(definition.__module__)
        name = definition.__qualname__.partition(".")[0]
        is_local = "<" in definition.__qualname__  # As in "f.<locals>.g" and "<lambda>".
        if module and module.__name__ != "__main__" and not is_local:
            self._add_global(vars(module), name)

    def _add_class(self, kind: type, is_own: bool) -> None:
        """Queue a class's bases and metaclass, and record the members that the user wrote."""
        self._unvisited += ((kind.__qualname__, base) for base in (*kind.__bases__, type(kind)))
        for name, member in list(vars(kind).items()):
            is_internal = bool(_INTERNAL.fullmatch(name)) and not inspect.isfunction(member)
            # A library's class counts only where the user has patched it.
            if (is_own and not is_internal) or _is_own_function(member):
                self._add_variable(f"{kind.__qualname__}.{name}", kind, name)

    def _add_function(self, function: FunctionType) -> None:
        """Follow a function's closure, defaults and attributes, and its code if the user's."""
        name = function.__qualname__
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        held = [
            *(Variable(free_name, cell, "cell_contents") for free_name, cell in cells),
            Variable(f"a default argument of {name}", function, "__defaults__"),
            Variable(f"a default argument of {name}", function, "__kwdefaults__"),
            Variable(f"an attribute of {name}", function, "__dict__"),
        ]
        if not _is_own_function(function):
            # A library's decorator holds the user's function, and what else it keeps is its own.
            self._unvisited += ((name, variable.value()) for variable in held)
            return

        for variable in held:
            self._add_variable(*variable)
        for code in code_objects(function.__code__):
            self._follow_bytecode(code, function.__globals__)

    def _follow_bytecode(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """Record the globals, attributes and imports that one code object names.

        `namespace` is the globals of the function that it belongs to.
        """
        texts = {constant for constant in code.co_consts if isinstance(constant, str)}
        self._names_used |= {*code.co_names, *texts}
        instructions = instructions_of(code)
        for position, instruction in enumerate(instructions):
            name = instruction.argval
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"):
                self._add_global(namespace, name)
            elif instruction.opname == "STORE_ATTR":
                self._attributes_set.add(name)
            elif instruction.opname == "IMPORT_NAME":
                # The level of a relative import is loaded two instructions earlier.
                level = instructions[position - 2].argval
                dots = "." * level if isinstance(level, int) else ""
                self._add_import(dots + name, namespace)

        # Code may also reach a module by a text that names it, or its own module by `globals()`.
        if {"import_module", "modules"} & set(code.co_names):
            for text in texts & sys.modules.keys():
                self._add_import(text, namespace)
        if "globals" in code.co_names:
            self._add_import(namespace.get("__name__", ""), namespace)

        has_random_hashes = not os.environ.get("PYTHONHASHSEED", "").isdigit()
        if "hash" in _globals_in(instructions) and code.co_name != "__hash__" and has_random_hashes:
            self._need_fork(f"{code.co_qualname} calls hash, which differs in each new process")
        if "polars" in texts:  # As in `set_output`.
            self.packages.add("polars")

    def _add_import(self, name: str, namespace: Mapping[str, Any]) -> None:
        """Record a module that code imports as it runs, and its package. `name` may be relative."""
        with suppress(ImportError):
            name = resolve_name(name, namespace.get("__package__"))

        package = package_of(name)
        if not sys.modules.get(package) and package not in sys.stdlib_module_names:
            self._add_unimported(name)
        for imported in (package, name):
            module = sys.modules.get(imported)
            if module:
                self._add_module(module)

    def _add_unimported(self, name: str) -> None:
        """Record a module that the code would import, but whose package is not loaded yet."""
        with suppress(ImportError, ValueError):
            spec = find_spec(package_of(name))
            if spec and spec.origin and not is_installed(spec.origin):
                self.unimported.add(name)
        self.packages.add(package_of(name))  # There is no telling what it uses.

    def _add_attributes(self) -> None:
        """Add those attributes of the modules and classes that any of the code has named."""
        is_dynamic = bool(self._names_used & _DYNAMIC_NAMES)
        for module in list(self.modules.values()):
            namespace = vars(module)
            names = self._names_used & namespace.keys()
            if not is_own_module(module.__name__):
                for name in names:
                    self._add_if_patched(namespace, name)
                continue
            # Which object an assignment is to can't be told, so it may be to any module or class.
            names |= self._attributes_set
            if is_dynamic:
                names |= {name for name in namespace if not name.startswith("_")}
            for name in sorted(names):
                if not name.startswith("__"):
                    self._add_global(namespace, name)

        for definition in list(self.definitions.values()):
            if isinstance(definition, type):
                for name in sorted(self._attributes_set):
                    self._add_variable(f"{definition.__qualname__}.{name}", definition, name)

    def _add_if_patched(self, namespace: dict[str, Any], name: str) -> None:
        """Record a variable of a library's module if it is a function of the user's, or `sys.argv`.

        If it is another module, that is queued, since it may have been patched too.
        """
        value = namespace[name]
        if _is_own_function(value) or value is sys.argv:
            self._add_global(namespace, name)
        elif isinstance(value, ModuleType) and value.__name__ not in self.modules:
            self._unvisited.append((name, value))


class _Walker(cloudpickle.Pickler):  # type: ignore[misc]
    """Goes through an object as pickle would, and writes nothing."""

    def __init__(self, references: References) -> None:
        super().__init__(self, protocol=5, buffer_callback=lambda buffer: None)
        self._references = references

    def write(self, pickled: bytes) -> None:
        pass

    def reducer_override(self, value: Any) -> Any:
        if value is int:  # SKIPPED names it, so to skip it too would never end.
            return NotImplemented
        return self._references.reduce(value)


def function_in(wrapper: Any) -> FunctionType | None:
    """Return the function inside a property, a static or class method, or a `functools.cache`."""
    if isinstance(wrapper, staticmethod | classmethod):
        inner: Any = wrapper.__func__
    elif isinstance(wrapper, property):
        inner = wrapper.fget
    elif isinstance(wrapper, cached_property):
        inner = wrapper.func
    elif is_own_module(type(wrapper).__module__):
        return None  # The user's own decorator may have a state.
    else:
        inner = _attributes_of(wrapper).get("__wrapped__")
    return inner if isinstance(inner, FunctionType) else None


def _is_own_function(value: Any) -> bool:
    """Whether a value is a function that was written in one of the user's own modules."""
    if not isinstance(value, FunctionType):
        return False
    return is_own_module(value.__globals__.get("__name__", "__main__"))


def _attributes_of(value: Any) -> Mapping[str, Any]:
    """Return an object's `__dict__`, or an empty one, without running its `__getattr__`."""
    with suppress(AttributeError):
        attributes: Mapping[str, Any] = object.__getattribute__(value, "__dict__")
        return attributes
    return {}


def _is_harmless(value: Any) -> bool:
    """Whether a value can't be pickled, but a worker has as good a one of its own."""
    return value is sys.stdout or value is sys.stderr or isinstance(value, weakref.ref)


def _is_generator(value: Any) -> bool:
    """Whether a value is a random generator, of Python's or NumPy's, that has a state."""
    numpy_random = sys.modules.get("numpy.random")
    numpy_kinds = (numpy_random.RandomState, numpy_random.Generator) if numpy_random else ()
    return isinstance(value, (random.Random, *numpy_kinds)) and not isinstance(
        value, random.SystemRandom
    )


def _is_table(value: Any) -> bool:
    """Whether a value is an array, a column or a frame, which may be too large to go through."""
    package = package_of(type(value).__module__)
    return package in ("numpy", "pandas", "polars", "pyarrow") and hasattr(type(value), "shape")


def _sample_objects(table: Any) -> Iterator[list[Any]]:
    """Yield the first cells of an array of Python objects, or of each such column of a frame."""
    if hasattr(table, "iloc") and table.ndim == 2:
        for position, dtype in enumerate(table.dtypes):
            if str(dtype) == "object":
                yield from _sample_objects(table.iloc[:_SAMPLED_OBJECTS, position])
    elif str(getattr(table, "dtype", "")) == "object":
        array = table.to_numpy() if hasattr(table, "to_numpy") else table
        yield list(array.flat[:_SAMPLED_OBJECTS])


def _globals_in(instructions: list[dis.Instruction]) -> set[str]:
    """Return the names of the globals that some instructions load."""
    return {
        instruction.argval for instruction in instructions if instruction.opname == "LOAD_GLOBAL"
    }


def instructions_of(code: CodeType) -> list[dis.Instruction]:
    """Return a code object's instructions, without the prefixes that only widen an argument."""
    return [
        instruction
        for instruction in dis.get_instructions(code)
        if instruction.opname != "EXTENDED_ARG"
    ]


def code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield a function's code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_objects(constant)
