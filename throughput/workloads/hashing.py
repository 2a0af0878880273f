"""A fingerprint of a function or an estimator that was given in Python, and so has no file.

A run records it, so that a resumed run never mixes the results of two models.
"""

import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

from joblib.hashing import NumpyHasher


def fingerprint_of_object(model: Any) -> str:
    """Hash a function or an estimator: its code, and all the values that it holds or refers to.

    File names and line numbers play no part, since a notebook changes those on every run.
    """
    import numpy  # noqa: F401 (the hasher looks for it)

    return str(_Hasher().hash(model)[:16])


class _Hasher(NumpyHasher):  # type: ignore[misc]
    """joblib's hasher, extended to hash the code of functions and classes that can't be imported.

    joblib's hash does not depend on the order of a set, but it takes a function by its name.
    """

    def __init__(self) -> None:
        super().__init__()
        # The functions and classes so far, by id. Holding them keeps those ids from being reused.
        self._seen: dict[int, Any] = {}

    def save(self, value: Any) -> None:
        """Add a value to the hash. Modules, code and estimators count by what defines them."""
        if isinstance(value, ModuleType):
            value = value.__name__
        elif isinstance(value, CodeType):
            value = value.co_code, value.co_names, value.co_consts
        elif isinstance(value, FunctionType | type) and not _is_importable(value):
            is_new = id(value) not in self._seen  # A function may refer to itself.
            self._seen[id(value)] = value
            contents = list(_contents_of(value)) if is_new else None
            value = value.__name__, contents
        elif hasattr(value, "get_params") and not isinstance(value, type):
            value = type(value), value.get_params(deep=False)
        try:
            super().save(value)
        except Exception:  # Only cloudpickle can take it, as with a lock's or a logger's holder.
            super().save(type(value).__name__)


def _is_importable(value: Any) -> bool:
    """Whether a function or a class is found by name in a module other than the main script."""
    if value.__module__ == "__main__":
        return False
    module = sys.modules.get(value.__module__ or "")
    outermost_name = value.__qualname__.partition(".")[0]
    is_in_module = getattr(module, outermost_name, None) is not None
    return is_in_module and "<" not in value.__qualname__  # As in <lambda> and <locals>.


def _contents_of(value: FunctionType | type) -> Iterator[Any]:
    """Yield what defines a class or a function, for its hash.

    That is a class's bases and members, or a function's code, defaults, closure and globals.
    """
    if isinstance(value, type):
        yield value.__bases__
        for name, member in sorted(vars(value).items()):
            # Python's own bookkeeping is left out, but not a method such as `__init__`.
            if not name.startswith(("_abc", "__")) or inspect.isfunction(member):
                # A class method, a static method or a property stands for the function inside it.
                yield name, getattr(member, "__func__", None) or getattr(member, "fget", member)
        return

    yield value.__code__, value.__defaults__, value.__kwdefaults__
    for cell in value.__closure__ or ():
        with suppress(ValueError):  # It is empty.
            yield cell.cell_contents
    names = sorted(_global_names(value.__code__) & value.__globals__.keys())
    yield [(name, value.__globals__[name]) for name in names]


def _global_names(code: CodeType) -> set[str]:
    """Return the names that some code, or a function nested in it, may look up as globals."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _global_names(constant)
    return names
