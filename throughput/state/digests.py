"""Short summaries of values and of code, which differ if those do.

They show whether a fit has changed a variable, and whether a worker's imported code and values are
the same as those of the process that sent it work. `MISSING` is the value of a variable that does
not exist.
"""

import pickle
import zlib
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from throughput.state.libraries import package_of
from throughput.state.pickling import is_global_generator
from throughput.state.references import MISSING, Variable, function_in

# LightGBM fills in a Dataset as it is first used, and that changes no result.
_BUILT_LAZILY = {("lightgbm.basic", "Dataset")}
# The ends of the names of the classes that keep a memo, and the attributes in which they do.
_WITH_MEMOS = ("vectorize", "vectorizer")
_MEMOS = ("_stop_words_id", "_ufunc")


def value_digest(value: Any) -> int:
    """Return a checksum of a value's contents. What can't be pickled counts by its identity."""
    if value is MISSING:
        return 0
    digester = _Digester()
    try:
        digester.dump(value)
    except Exception:
        return id(value)
    return digester.checksum


def code_digest(value: Any, outer: tuple[Any, ...] = ()) -> Any:
    """Summarise a function or a class alike in any process, or return None for another value.

    A class counts by its bases and the names of its methods, whose code is compared separately. A
    function counts by its bytecode, closure and defaults. `outer` are the functions that hold this
    one, so that one which holds itself does not recurse for ever.
    """
    if isinstance(value, type):
        methods = [name for name, member in vars(value).items() if isinstance(member, FunctionType)]
        return [base.__qualname__ for base in value.__mro__], sorted(methods)

    # `function_in` unwraps a property, a static or class method, or a cached function.
    function = value if isinstance(value, FunctionType) else function_in(value)
    if function is None:
        return None
    if function in outer:
        return function.__qualname__

    # `Variable` reads an empty cell as MISSING, where Python would raise.
    cells = [Variable("", cell, "cell_contents").value() for cell in function.__closure__ or ()]
    defaults = function.__defaults__ or ()
    keyword_defaults = function.__kwdefaults__ or {}
    held = [*cells, *defaults, *keyword_defaults.values()]
    parts = [code_digest(part, (*outer, function)) or _stable_hash(part) for part in held]
    return _code_summary(function.__code__), parts


def _code_summary(code: Any) -> Any:
    """Summarise a code object, or one of its constants, in a form that can be compared.

    File names and line numbers are left out, since they change no result.
    """
    if isinstance(code, CodeType):
        constants = [_code_summary(constant) for constant in code.co_consts]
        return code.co_code, code.co_names, constants
    if isinstance(code, frozenset):  # Its order differs from process to process.
        return sorted(repr(member) for member in code)
    return repr(code)


def _stable_hash(value: Any) -> str:
    """Hash a value alike in any process or, if that fails, return the name of its class."""
    import joblib

    with suppress(Exception):
        # A set is sorted for its hash, and a frozenset is not.
        return str(joblib.hash(set(value) if isinstance(value, frozenset) else value))
    return type(value).__qualname__


def _contents_of_library_object(value: Any) -> list[Any] | None:
    """Return the parts of a library's object that count, or None if all of it does.

    They leave out what the library changes as it only reads, such as the order of a sparse row's
    values.
    """
    kind = type(value)
    package = package_of(kind.__module__)
    if package == "pandas" and kind.__name__ == "DataFrame":
        return [value.index, *((name, column.array) for name, column in value.items())]
    if package == "pandas" and kind.__name__ == "Series":
        return [value.index, value.array]
    if package == "pandas" and kind.__name__.startswith(("Datetime", "Timedelta", "Period")):
        return [value.asi8] if hasattr(value, "asi8") else None
    if package == "scipy" and hasattr(value, "has_sorted_indices"):
        # The sum of the values' bytes is the same in any order.
        return [value.shape, value.indptr, int(value.data.view("u1").sum())]
    if package in ("numpy", "sklearn") and kind.__name__.lower().endswith(_WITH_MEMOS):
        return [(name, member) for name, member in vars(value).items() if name not in _MEMOS]
    return None


class _Digester(cloudpickle.Pickler):  # type: ignore[misc]
    """Takes the checksum of a pickle, without what a library may change as it only reads."""

    def __init__(self) -> None:
        # It is its own file, so all that it pickles goes to `write`.
        super().__init__(self, protocol=5, buffer_callback=self._add_buffer)
        self.checksum = 0

    def write(self, pickled: Any) -> None:
        self.checksum = zlib.crc32(pickled, self.checksum)

    def reducer_override(self, value: Any) -> Any:
        """Tell pickle what to write for an object. NotImplemented leaves that to pickle.

        The pickle is never loaded, so `tuple` only serves to wrap what stands for the object. Code
        and the global random generators count only by their names.
        """
        kind = type(value)
        if value is tuple:
            return NotImplemented
        if isinstance(value, FunctionType | type | ModuleType) or is_global_generator(value):
            return tuple, (getattr(value, "__name__", ""),)
        if (kind.__module__, kind.__name__) in _BUILT_LAZILY:
            return tuple, (id(value),)
        contents = _contents_of_library_object(value)
        if contents is not None:
            return tuple, (contents,)
        # cloudpickle has its own way to pickle these.
        if kind in self.dispatch_table:
            return NotImplemented
        try:
            return value.__reduce_ex__(5)
        except Exception:
            return tuple, (id(value),)

    def _add_buffer(self, buffer: pickle.PickleBuffer) -> None:
        """Add an array's memory to the checksum, without copying it into the pickle."""
        self.write(buffer.raw())
