"""Reads from a function's bytecode which values it takes from outside itself.

A cache key must cover those values. `Unkeyable` means that no key can, so the fit is not cached.
"""

import builtins
import dis
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from types import CodeType, FunctionType, ModuleType
from typing import Any

from throughput.errors import Unkeyable
from throughput.search.cache.allowed import LIBRARIES, is_library
from throughput.state.references import code_objects, instructions_of

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


def values_used(function: FunctionType) -> Iterator[Any]:
    """Yield a function's globals, its closure's values and its imports, each time it loads one.

    Of a module, it yields the member that is named, as `log` for `np.log`.
    """
    namespace = vars(builtins) | function.__globals__
    closure_and_imports = closure_of(function)
    for code in code_objects(function.__code__):
        instructions = instructions_of(code)
        closure_and_imports |= _imports(instructions, function.__qualname__)
        for position, instruction in enumerate(instructions):
            is_global = instruction.opname in _GLOBAL_LOADS
            variables = namespace if is_global else closure_and_imports
            for name in _names_loaded(instruction, code):
                if name in variables:
                    yield _named_member(variables[name], instructions[position + 1 :])


def closure_of(function: FunctionType) -> dict[str, Any]:
    """Return the values in a function's closure, by their names."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is empty.
            values[name] = cell.cell_contents
    return values


def attributes_in(function: FunctionType) -> set[str]:
    """Return the names of all the attributes and methods that a function's code reads."""
    return {
        instruction.argval
        for code in code_objects(function.__code__)
        for instruction in dis.get_instructions(code)
        if instruction.opname in _ATTRIBUTE_LOADS
    }


def constants_in(function: FunctionType) -> Iterator[Any]:
    """Yield the constants in a function's code, with each tuple's items in its place.

    So they include the keywords of its calls, which Python keeps in a tuple for each call.
    """
    for code in code_objects(function.__code__):
        for constant in code.co_consts:
            if isinstance(constant, tuple):
                yield from constant
            else:
                yield constant


def _names_loaded(instruction: dis.Instruction, code: CodeType) -> list[str]:
    """Return the names of the variables whose values an instruction loads."""
    operation = instruction.opname
    loads_from_closure = operation.startswith("LOAD_") and "DEREF" in operation
    if operation in _GLOBAL_LOADS or loads_from_closure:
        return [instruction.argval]
    if "LOAD_FAST" not in operation:
        return []

    # From Python 3.13 one instruction may have two names, and may load a cell for a new closure.
    names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
    loaded = names[1:] if operation.startswith("STORE") else names
    return [name for name in loaded if name not in (*code.co_cellvars, *code.co_freevars)]


def _named_member(value: Any, following: list[dis.Instruction]) -> Any:
    """Go from a module to the member that the `following` instructions take from it.

    Any other value is returned as it is.
    """
    for instruction in following:
        if not isinstance(value, ModuleType) or instruction.opname not in _ATTRIBUTE_LOADS:
            break
        value = getattr(value, instruction.argval, None)
    return value


def _imports(instructions: list[dis.Instruction], function: str) -> dict[str, Any]:
    """Do the imports among some instructions, and return the variables that they would set.

    Raise Unkeyable for an import of anything but a library. `function` is a name for that message.
    """
    variables = {}
    module = None
    imported = None  # What the next store will put in a variable.
    for position, instruction in enumerate(instructions):
        name = instruction.argval
        if instruction.opname == "IMPORT_NAME":
            # An import follows the two instructions that load its level and its `fromlist`.
            is_relative = bool(instructions[position - 2].argval)
            # Importing any other module would run it, and a worker might find another file.
            if is_relative or not (name.partition(".")[0] in LIBRARIES or is_library(name)):
                raise Unkeyable(f"{function} imports {name or 'its own package'} as it runs")
            import_module(name)
            module = __import__(name, fromlist=instructions[position - 1].argval)
            imported = module
        elif instruction.opname == "IMPORT_FROM":
            # `import a.b.c as d` goes down from one to the next, and `from a import b, c` does not.
            imported = getattr(imported or module, name)
        elif instruction.opname.startswith("STORE_") and imported is not None:
            # From Python 3.13 one instruction may have two names, and stores to the first.
            variable = name[0] if isinstance(name, tuple) else name
            variables[variable] = imported
            imported = None
    return variables
