"""A fingerprint of a function or an estimator that was given in Python, and so has no file."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

from joblib.hashing import NumpyHasher


def fingerprint_of_object(model: Any) -> str:
    """Hash its code and all the values that it holds or refers to.

    File names and line numbers play no part, since a notebook changes those on every run.
    """
    import numpy  # noqa: F401 (the hasher looks for it)

    return str(_Hasher().hash(model)[:16])


class _Hasher(NumpyHasher):  # type: ignore[misc]
    """joblib's hash does not depend on the order of a set, but it takes a function by its name."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[int, Any] = {}

    def save(self, value: Any) -> None:
        if isinstance(value, ModuleType):
            value = value.__name__
        elif isinstance(value, CodeType):
            value = value.co_code, value.co_names, value.co_consts
        elif isinstance(value, FunctionType | type) and not _is_importable(value):
            is_new, self._seen[id(value)] = id(value) not in self._seen, value
            value = value.__name__, list(_contents_of(value)) if is_new else None
        elif hasattr(value, "get_params") and not isinstance(value, type):
            value = type(value), value.get_params(deep=False)
        try:
            super().save(value)
        except Exception:  # Only cloudpickle can take it, as with a lock's or a logger's holder.
            super().save(type(value).__name__)


def _is_importable(value: Any) -> bool:
    module = sys.modules.get(value.__module__ or "") if value.__module__ != "__main__" else None
    return getattr(module, value.__qualname__.partition(".")[0], None) is not None and (
        "<" not in value.__qualname__
    )


def _contents_of(value: FunctionType | type) -> Iterator[Any]:
    if isinstance(value, type):
        yield value.__bases__
        for name, member in sorted(vars(value).items()):
            if not name.startswith(("_abc", "__")) or inspect.isfunction(member):
                yield name, getattr(member, "__func__", None) or getattr(member, "fget", member)
        return
    yield value.__code__, value.__defaults__, value.__kwdefaults__
    for cell in value.__closure__ or ():
        with suppress(ValueError):  # It is empty.
            yield cell.cell_contents
    names = sorted(_global_names(value.__code__) & value.__globals__.keys())
    yield [(name, value.__globals__[name]) for name in names]


def _global_names(code: CodeType) -> set[str]:
    inner = (
        _global_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)
    )
    return set(code.co_names).union(*inner)
