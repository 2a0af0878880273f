"""Pickles what passes between the caller and its workers, so that the user's classes stay theirs.

cloudpickle sends a script's functions and classes by value. What comes back is then a copy, which
plain `pickle` can't save, and loading it overwrites the methods of the original class. So each such
definition gets a token, under which the caller and each worker know their own. The caller is the
process that the user started. A definition is a function or a class, and its token is a random name
for it.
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
    """In the caller, give a token to each function or class that can't be imported by its name.

    Return those definitions by their tokens. One that has a token already keeps it.
    """
    by_token = {
        _tokens.get(definition) or uuid4().hex: definition
        for definition in definitions
        if not is_found_by_name(definition)
    }
    take_tokens(by_token)
    return by_token


def take_tokens(by_token: Mapping[str, Any]) -> None:
    """Register functions and classes under their tokens in this process.

    A fresh worker does so with the copies that it has loaded, which then stand for the caller's.
    """
    for token, definition in by_token.items():
        _definitions[token] = definition
        _tokens[definition] = token
        # The variables that it uses may have changed since its copy was made.
        _copies.pop(definition, None)


def dumps(value: Any) -> bytes:
    """Pickle a message between the caller and a worker."""
    file = BytesIO()
    _TokenPickler(file, with_copies=False).dump(value)
    return file.getvalue()


def dumps_to_keep(value: Any) -> bytes:
    """Pickle a value with a copy of each definition, for a later process that knows no token."""
    file = BytesIO()
    _TokenPickler(file, with_copies=True).dump(value)
    return file.getvalue()


def dumps_error(error: BaseException) -> bytes:
    """Pickle an exception with its traceback and causes or, failing that, a description of it."""
    from tblib import pickling_support

    with suppress(Exception):
        pickling_support.install(error)  # This makes its traceback picklable.
        pickled = dumps(error)
        pickle.loads(pickled)  # Some exceptions can be pickled but not loaded.
        return pickled
    return pickle.dumps(RuntimeError(f"a fit failed: {describe(error)}"))


def definition_of(token: str, copy: bytes | None) -> Any:
    """Return the function or class that has a token here, or else load its pickled `copy`.

    Pickles call this as they load. Saved models name it, so it must not be moved or renamed.
    """
    if copy is None or token in _definitions:
        return _definitions[token]
    return pickle.loads(copy)


def is_found_by_name(definition: Any) -> bool:
    """Whether another process could import a function or a class."""
    module = sys.modules.get(definition.__module__)
    if module is None or module.__name__ == "__main__":
        return False
    with suppress(AttributeError):
        with_that_name = reduce(getattr, definition.__qualname__.split("."), module)
        return with_that_name is definition
    return False


def holds_singleton(value: Any) -> bool:
    """Whether a value is a `functools.cache` function of no arguments that holds its result.

    Such a result acts as a global variable, so a worker needs the caller's own.
    """
    if type(value) is not _CACHED_FUNCTION or not value.cache_info().currsize:
        return False
    return not signature(value).parameters


def is_global_generator(value: Any) -> bool:
    """Whether a value is the generator behind the functions of `random` or `numpy.random`."""
    return any(value is generator for generator in _global_generators())


class ByValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle, except that NumPy's and Python's global generators are not copied.

    They load as the loading process's own. So do the objects in `by_name`, which has each one's
    module and name by its id. It can also pickle a script's cached functions and properties.
    """

    def __init__(
        self, file: BytesIO, take_buffer: Callable[[pickle.PickleBuffer], None] | None = None
    ) -> None:
        super().__init__(file, protocol=5, buffer_callback=take_buffer)
        self.by_name: dict[int, tuple[str, str]] = {}
        self._generators = {
            id(generator): position for position, generator in enumerate(_global_generators())
        }

    def reducer_override(self, value: Any) -> Any:
        """Say how to rebuild each kind of value that the class treats in its own way."""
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
    """A `ByValuePickler` that also sends the result that a cached function of no arguments holds.

    The program may have changed that object since the function made it.
    """

    def reducer_override(self, value: Any) -> Any:
        if holds_singleton(value):
            return _cached_singleton, (value(), value.__qualname__)
        return super().reducer_override(value)


class _TokenPickler(ByValuePickler):
    """Pickles each definition that has a token as that token and, `with_copies`, a copy too."""

    def __init__(self, file: BytesIO, with_copies: bool) -> None:
        super().__init__(file)
        self._with_copies = with_copies

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, FunctionType | type) or value not in _tokens:
            return super().reducer_override(value)
        if not self._with_copies:
            return definition_of, (_tokens[value], None)
        if value not in _copies:
            _copies[value] = cloudpickle.dumps(value)
        return definition_of, (_tokens[value], _copies[value])


def _cached(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    """Rebuild a pickled `lru_cache` function, with an empty cache."""
    return lru_cache(**options)(function)


def _cached_singleton(result: Any, name: str) -> Any:
    """Rebuild a pickled cached function of no arguments, which already holds `result`."""

    def singleton() -> Any:
        return result

    singleton.__qualname__ = name  # A message may have to name it.
    cached = cache(singleton)
    cached()
    return cached


def _global_generators() -> list[Any]:
    """Return Python's global random generator, and then NumPy's if that is loaded.

    Each is the object whose methods are the functions of its module.
    """
    numpy_random = sys.modules.get("numpy.random")
    functions = [random.random, numpy_random.rand] if numpy_random else [random.random]
    return [getattr(function, "__self__", function) for function in functions]


def _global_generator(position: int) -> Any:
    """Return this process's own global generator at a position in `_global_generators`."""
    import numpy.random  # noqa: F401 (the list has NumPy's generator only once this is loaded)

    return _global_generators()[position]
