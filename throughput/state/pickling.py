"""Pickles what passes between the caller and its workers, so that the user's classes stay theirs.

cloudpickle sends a script's functions and classes by value. What comes back is then a copy, which
plain `pickle` can't save, and loading it overwrites the methods of the original class. So each
such definition gets a token, under which the caller and each worker know their own.
"""

import pickle
import pkgutil
import random
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache, cached_property, lru_cache, reduce
from inspect import signature
from io import BytesIO
from types import FunctionType
from typing import Any
from uuid import uuid4
from weakref import WeakKeyDictionary, WeakValueDictionary

import cloudpickle

from throughput.errors import describe

_CACHED_FUNCTION: Any = type(cache(int))

_definitions: WeakValueDictionary[str, Any] = WeakValueDictionary()
_tokens: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
# Each definition's pickle by value. It holds module values, so a new search must make it anew.
_copies: WeakKeyDictionary[Any, bytes] = WeakKeyDictionary()


def give_tokens(definitions: Iterable[Any]) -> dict[str, Any]:
    """In the caller, give a token to each function or class that can't be imported by its name."""
    by_token = {
        _tokens.get(definition) or uuid4().hex: definition
        for definition in definitions
        if not is_found_by_name(definition)
    }
    take_tokens(by_token)
    return by_token


def take_tokens(by_token: Mapping[str, Any]) -> None:
    """In a fresh worker, take the copies that it has loaded to be the caller's definitions."""
    for token, definition in by_token.items():
        _definitions[token] = definition
        _tokens[definition] = token
        _copies.pop(definition, None)


def dumps(value: Any) -> bytes:
    """Pickle a message between the caller and a worker."""
    file = BytesIO()
    _TokenPickler(file, with_copies=False).dump(value)
    return file.getvalue()


def dumps_to_keep(value: Any) -> bytes:
    """As `dumps`, with a copy of each definition for a later process, which knows no token."""
    file = BytesIO()
    _TokenPickler(file, with_copies=True).dump(value)
    return file.getvalue()


def dumps_error(error: BaseException) -> bytes:
    """Pickle an exception with its traceback and causes or, failing that, a description of it."""
    from tblib import pickling_support

    with suppress(Exception):
        pickling_support.install(error)
        pickled = dumps(error)
        pickle.loads(pickled)
        return pickled
    return pickle.dumps(RuntimeError(f"a fit failed: {describe(error)}"))


def definition_of(token: str, copy: bytes | None) -> Any:
    """Load a function or a class. Saved models name this function."""
    if copy is None or token in _definitions:
        return _definitions[token]
    return pickle.loads(copy)


def is_found_by_name(definition: Any) -> bool:
    """Whether another process could import a function or a class."""
    module = sys.modules.get(definition.__module__)
    if module is None or module.__name__ == "__main__":
        return False
    with suppress(AttributeError):
        return reduce(getattr, definition.__qualname__.split("."), module) is definition
    return False


def holds_singleton(value: Any) -> bool:
    """Whether it is a cached function of no arguments, which has been called."""
    if type(value) is not _CACHED_FUNCTION or not value.cache_info().currsize:
        return False
    return not signature(value).parameters


def is_global_generator(value: Any) -> bool:
    return any(value is generator for generator in _global_generators())


class ByValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle, but NumPy's and Python's global generators stay those of the process.

    So do the objects in `by_name`, which has each one's module and name by its id. It also takes
    a script's cached functions and properties.
    """

    def __init__(
        self, file: BytesIO, take_buffer: Callable[[pickle.PickleBuffer], None] | None = None
    ) -> None:
        super().__init__(file, 5, take_buffer)
        self.by_name: dict[int, tuple[str, str]] = {}
        self._generators = {id(own): place for place, own in enumerate(_global_generators())}

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._generators:
            return _global_generator, (self._generators[id(value)],)
        if id(value) in self.by_name:
            return pkgutil.resolve_name, (":".join(self.by_name[id(value)]),)
        if type(value) is cached_property:
            return cached_property, (value.func,), {"attrname": value.attrname}
        if type(value) is _CACHED_FUNCTION and not is_found_by_name(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


class SnapshotPickler(ByValuePickler):
    """A cached function's only result goes with it, since the program may have changed that."""

    def reducer_override(self, value: Any) -> Any:
        if holds_singleton(value):
            return _cached_singleton, (value(), value.__qualname__)
        return super().reducer_override(value)


class _TokenPickler(ByValuePickler):
    def __init__(self, file: BytesIO, with_copies: bool) -> None:
        super().__init__(file)
        self._with_copies = with_copies

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, FunctionType | type) or value not in _tokens:
            return super().reducer_override(value)
        if self._with_copies and value not in _copies:
            _copies[value] = cloudpickle.dumps(value)
        return definition_of, (_tokens[value], _copies[value] if self._with_copies else None)


def _cached(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    return lru_cache(**options)(function)


def _cached_singleton(result: Any, name: str) -> Any:
    def singleton() -> Any:
        return result

    singleton.__qualname__ = name  # A message may have to name it.
    cached = cache(singleton)
    cached()
    return cached


def _global_generators() -> list[Any]:
    """Each is the object whose methods are the functions of its module."""
    numpy = sys.modules.get("numpy.random")
    functions = [random.random, numpy.rand] if numpy else [random.random]
    return [getattr(function, "__self__", function) for function in functions]


def _global_generator(place: int) -> Any:
    import numpy.random  # noqa: F401

    return _global_generators()[place]
