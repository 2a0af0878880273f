"""Reads from a function's bytecode which values it takes from outside itself."""

import builtins
import dis
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from types import CodeType, FunctionType, ModuleType
from typing import Any

from throughput.errors import Unkeyable
from throughput.search.cache.allowed import LIBRARIES, is_library
from throughput.state.references import code_objects

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


def values_used(function: FunctionType) -> Iterator[Any]:
    """Yield its globals, the values of its closure, and what it imports, each time it loads one.

    Of a module, it yields the member that is named, as `log` for `np.log`.
    """
    namespace = vars(builtins) | function.__globals__
    outer = closure_of(function)
    for code in code_objects(function.__code__):
        instructions = [own for own in dis.get_instructions(code) if own.opname != "EXTENDED_ARG"]
        outer |= _imports(instructions, function.__qualname__)
        for place, instruction in enumerate(instructions):
            is_global = instruction.opname in _GLOBAL_LOADS
            variables = namespace if is_global else outer
            for name in _names_loaded(instruction, code):
                if name in variables:
                    yield _named_member(variables[name], instructions[place + 1 :])


def closure_of(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It is empty.
            values[name] = cell.cell_contents
    return values


def attributes_in(function: FunctionType) -> set[str]:
    return {
        instruction.argval
        for code in code_objects(function.__code__)
        for instruction in dis.get_instructions(code)
        if instruction.opname in _ATTRIBUTE_LOADS
    }


def constants_in(function: FunctionType) -> Iterator[Any]:
    """These include the keywords of its calls, which Python keeps in a tuple for each call."""
    for code in code_objects(function.__code__):
        for constant in code.co_consts:
            yield from constant if isinstance(constant, tuple) else (constant,)


def _names_loaded(instruction: dis.Instruction, code: CodeType) -> list[str]:
    operation = instruction.opname
    if operation in _GLOBAL_LOADS or (operation.startswith("LOAD_") and "DEREF" in operation):
        return [instruction.argval]
    if "LOAD_FAST" not in operation:
        return []
    # From Python 3.13 one instruction may have two names, and may load a cell for a new closure.
    names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
    loaded = names[1:] if operation.startswith("STORE") else names
    return [name for name in loaded if name not in (*code.co_cellvars, *code.co_freevars)]


def _named_member(value: Any, following: list[dis.Instruction]) -> Any:
    for instruction in following:
        if not isinstance(value, ModuleType) or instruction.opname not in _ATTRIBUTE_LOADS:
            break
        value = getattr(value, instruction.argval, None)
    return value


def _imports(instructions: list[dis.Instruction], function: str) -> dict[str, Any]:
    """Return the variables that some code's import statements set."""
    variables = {}
    module = imported = None
    for place, instruction in enumerate(instructions):
        name = instruction.argval
        if instruction.opname == "IMPORT_NAME":
            is_relative = bool(instructions[place - 2].argval)
            # Importing any other module would run it, and a worker might find another file.
            if is_relative or not (name.partition(".")[0] in LIBRARIES or is_library(name)):
                raise Unkeyable(f"{function} imports {name or 'its own package'} as it runs")
            import_module(name)
            module = imported = __import__(name, fromlist=instructions[place - 1].argval)
        elif instruction.opname == "IMPORT_FROM":
            # `import a.b.c as d` goes down from one to the next, and `from a import b, c` does not.
            imported = getattr(imported or module, name)
        elif instruction.opname.startswith("STORE_") and imported is not None:
            variables[name[0] if isinstance(name, tuple) else name] = imported
            imported = None
    return variables
