"""Short summaries of values and of code, which differ if those do."""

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
    """Summarise a value's contents. What can't be pickled counts by its identity."""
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

    A class counts by its bases and the names of its methods, each of which is a variable itself.
    """
    if isinstance(value, type):
        methods = [name for name, member in vars(value).items() if isinstance(member, FunctionType)]
        return [base.__qualname__ for base in value.__mro__], sorted(methods)
    function = value if isinstance(value, FunctionType) else function_in(value)
    if function is None:
        return None
    if function in outer:
        return function.__qualname__
    cells = [Variable("", cell, "cell_contents").value() for cell in function.__closure__ or ()]
    held = [*cells, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    parts = [code_digest(part, (*outer, function)) or _stable_hash(part) for part in held]
    return _bytecode(function.__code__), parts


def _bytecode(code: Any) -> Any:
    """File names and line numbers are left out, since they change no result."""
    if isinstance(code, CodeType):
        return code.co_code, code.co_names, list(map(_bytecode, code.co_consts))
    return sorted(map(repr, code)) if isinstance(code, frozenset) else repr(code)


def _stable_hash(value: Any) -> str:
    import joblib

    with suppress(Exception):
        # A set is sorted for its hash, and a frozenset is not.
        return str(joblib.hash(set(value) if isinstance(value, frozenset) else value))
    return type(value).__qualname__


def _contents_of_library_object(value: Any) -> list[Any] | None:
    """Leave out what a library changes as it only reads, such as the order of a row's values."""
    kind = type(value)
    package = package_of(kind.__module__)
    if package == "pandas" and kind.__name__ == "DataFrame":
        return [value.index, *((name, column.array) for name, column in value.items())]
    if package == "pandas" and kind.__name__ == "Series":
        return [value.index, value.array]
    if package == "pandas" and kind.__name__.startswith(("Datetime", "Timedelta", "Period")):
        return [value.asi8] if hasattr(value, "asi8") else None
    if package == "scipy" and hasattr(value, "has_sorted_indices"):
        return [value.shape, value.indptr, int(value.data.view("u1").sum())]
    if package in ("numpy", "sklearn") and kind.__name__.lower().endswith(_WITH_MEMOS):
        return [item for item in vars(value).items() if item[0] not in _MEMOS]
    return None


class _Digester(cloudpickle.Pickler):  # type: ignore[misc]
    """Takes the checksum of a pickle, without what a library may change as it only reads."""

    def __init__(self) -> None:
        super().__init__(self, 5, self._add_buffer)
        self.checksum = 0

    def write(self, pickled: Any) -> None:
        self.checksum = zlib.crc32(pickled, self.checksum)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if value is tuple:
            return NotImplemented
        if isinstance(value, FunctionType | type | ModuleType) or is_global_generator(value):
            return tuple, (getattr(value, "__name__", ""),)
        if (kind.__module__, kind.__name__) in _BUILT_LAZILY:
            return tuple, (id(value),)
        if (contents := _contents_of_library_object(value)) is not None:
            return tuple, (contents,)
        if kind in self.dispatch_table:
            return NotImplemented
        try:
            return value.__reduce_ex__(5)
        except Exception:
            return tuple, (id(value),)

    def _add_buffer(self, buffer: pickle.PickleBuffer) -> None:
        self.write(buffer.raw())
