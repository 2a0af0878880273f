"""Hashes all that a fit depends on, or says that it can't.

A library's code counts by its files, and only if it is known to do nothing but compute. Any other
code counts by its bytecode, and by every value that it uses.
"""

import inspect
import os
import sys
from contextlib import suppress
from functools import cache, cached_property
from logging import Logger
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np
from joblib.hashing import NumpyHasher
from scipy import sparse

from throughput.errors import Unkeyable, describe
from throughput.search.cache import allowed, bytecode
from throughput.search.cache.library_files import library_digest
from throughput.state import seeds
from throughput.state.libraries import package_of
from throughput.state.pickling import is_found_by_name, is_global_generator
from throughput.workloads.layout_params import own_name

# Every fit uses these, whatever its objects show.
_ALWAYS_USED = ("numpy", "scipy", "sklearn", "throughput")
_PLAIN_TYPES = (bool, bytes, float, int, list, str, tuple, type(None))
# These have a fixed seed of their own when they are given none.
_SELF_SEEDED = ("catboost", "lightgbm", "xgboost")
_EXACT_SOLVERS = ("auto", "cholesky", "lbfgs", "lsqr", "newton-cg", "newton-cholesky", "svd")
# With these as its `input`, a text vectorizer reads files.
_FILE_INPUTS = {"file", "filename"}
# A dict with more items than this is data, and not an estimator's parameters.
_MAX_PARAMETERS = 300


class Keys:
    """Makes the keys of one search, and looks at each library's files only once."""

    def __init__(self) -> None:
        self._library_digest = cache(library_digest)

    def of(self, value: Any) -> str:
        hasher = _Hasher()
        try:
            digest = hasher.hash(value)
            libraries = sorted(hasher.packages & allowed.LIBRARIES | {*_ALWAYS_USED})
            whole = digest, sys.version, list(map(self._library_digest, libraries))
        except Unkeyable:
            raise
        except Exception as error:
            raise Unkeyable(f"a part of it can't be read ({describe(error)})") from None
        return str(NumpyHasher("sha256").hash(whole)[:32])


def key_in_this_process(value: Any) -> str | None:
    """Hash some code, whose libraries can't have changed since they were imported.

    Return None if it may depend on anything else.
    """
    with suppress(Exception):
        return str(_Hasher().hash(value))
    return None


def deciding_seed(code: Any) -> int | None:
    """Return the state of NumPy's generator, if the program seeded it and `code` may draw from it.

    If it was never seeded, an earlier search's draw is as good as a new one.
    """
    if seeds.is_numpy_seeded() and may_draw(code):
        return seeds.Seeds.of_global_state().numpy
    return None


def may_draw(code: Any) -> bool:
    """Whether an estimator, a scorer or a list of them may draw from NumPy's global generator."""
    hasher = _Hasher()
    with suppress(Exception):  # Making a key will say why there can be none.
        hasher.hash(code)
    return hasher.may_draw


def _is_unseeded(value: Any) -> bool:
    """Whether it is an estimator or a splitter that has no `random_state`, and has use for one."""
    settings = getattr(value, "__dict__", {})
    module = type(value).__module__
    if settings.get("random_state", 0) is not None or package_of(module) in _SELF_SEEDED:
        return False
    if hasattr(value, "split"):
        return bool(settings.get("shuffle", True))
    is_exact = settings.get("solver") in _EXACT_SOLVERS or settings.get("selection") == "cyclic"
    return not (module.startswith("sklearn.linear_model") and is_exact)


class _Hasher(NumpyHasher):  # type: ignore[misc]
    """Goes through a value as pickle does, but puts what matters of each object in its place."""

    def __init__(self) -> None:
        super().__init__("sha256")
        self.packages: set[str] = set()
        # Whether anything so far may draw from NumPy's global generator.
        self.may_draw = False
        # The place of each of the user's definitions among those met so far, and the definition.
        self._seen: dict[int, tuple[int, Any]] = {}
        # The user's function that is being hashed, for messages.
        self._user = "it"

    def save(self, value: Any) -> None:
        user = self._user
        super().save(value if type(value) in _PLAIN_TYPES else self._contents(value))
        self._user = user

    def save_global(self, value: Any, name: str | None = None, *others: Any) -> None:
        """Pickle names what it can't take apart, such as a compiled function."""
        module = getattr(value, "__module__", None) or type(value).__module__
        if not allowed.is_library(module):
            raise Unkeyable(f"{getattr(value, '__name__', name)} is compiled or wrapped")
        self.save(self._library_name(_home_of(value) or module, name or value.__qualname__))

    def _contents(self, value: Any) -> Any:
        if isinstance(value, ModuleType | FunctionType | type):
            return self._definition(value)
        if isinstance(value, MethodType | BuiltinFunctionType | np.ufunc):
            return self._method_or_compiled(value)
        if isinstance(value, CodeType):
            names = value.co_names, value.co_varnames, value.co_freevars, value.co_argcount
            return value.co_code, value.co_consts, value.co_exceptiontable, names
        if isinstance(value, dict):  # joblib would sort it, and code may depend on its order.
            self._require_no_file_among(value)
            attributes = list(getattr(value, "__dict__", {}).items())
            return (
                type(value),
                getattr(value, "default_factory", None),
                [*value.items()],
                attributes,
            )
        if isinstance(value, set | frozenset):  # Its order differs from process to process.
            return type(value), sorted(value, key=repr)
        if isinstance(value, np.random.RandomState) and is_global_generator(value):
            self.may_draw = True
            return "NumPy's global generator"
        self.may_draw |= _is_unseeded(value)
        if allowed.is_whole_model(value):
            self.packages.add(package_of(type(value).__module__))
            return value.__getstate__()
        return value.name if isinstance(value, Logger) else _data_in(value)

    def _method_or_compiled(self, value: Any) -> Any:
        name = getattr(value, "__name__", "")
        if isinstance(value, np.ufunc):
            homes = (sys.modules.get(module) for module in ("numpy", "scipy.special"))
            if not any(getattr(home, name, None) is value for home in homes):
                raise Unkeyable(f"{name} is compiled or wrapped")
            return "ufunc", name
        owner = value.__self__
        if owner is None or isinstance(owner, ModuleType):
            module = value.__module__ or getattr(owner, "__name__", "builtins")
            return self._library_name(module, name)
        self._refuse_any({name} & allowed.OUTSIDE_METHODS)
        # The object's class has the method, unless the user has bound another function to it.
        function: Any = getattr(value, "__func__", None)
        return name, owner, None if _is_librarys(function) else function

    def _definition(self, value: Any) -> Any:
        if id(value) in self._seen:
            return "seen", self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        if isinstance(value, ModuleType):
            if allowed.is_library(value.__name__):
                raise Unkeyable(f"{self._user} uses the module {value.__name__} as a value")
            return [item for item in vars(value).items() if not item[0].startswith("__")]
        if isinstance(value, type):
            return self._class(value)
        return self._function(value)

    def _class(self, kind: type) -> Any:
        if not allowed.is_library(kind.__module__):
            return kind.__name__, kind.__bases__, type(kind), _members_of(kind)
        patched = [
            (name, member)
            for base in kind.__mro__
            for name, member in vars(base).items()
            if isinstance(member, FunctionType) and _is_patch(member)
        ]
        return self._library_name(_home_of(kind) or kind.__module__, kind.__qualname__), patched

    def _function(self, function: FunctionType) -> Any:
        defaults = function.__defaults__, function.__kwdefaults__
        if _is_librarys(function):
            code = getattr(inspect.unwrap(function), "__code__", function.__code__)
            self.may_draw |= "random_state" in code.co_varnames
            if allowed.is_library(function.__module__) and is_found_by_name(function):
                home = _home_of(function) or function.__module__
                return self._library_name(home, function.__qualname__)
            # A library has made it, as a decorator does, of values that may be the user's.
            home = function.__globals__["__name__"]
            name = self._library_name(home, function.__code__.co_qualname)
            return name, defaults, bytecode.closure_of(function)
        self._user = function.__qualname__
        self.may_draw = True
        values = list(bytecode.values_used(function))
        given = (*values, *bytecode.constants_in(function), *(function.__defaults__ or ()))
        texts = {value for value in given if type(value) is str}
        self._refuse_any(bytecode.attributes_in(function) & allowed.OUTSIDE_METHODS)
        self._refuse_any(texts & allowed.OUTSIDE_TEXTS | set(filter(_names_a_file, texts)))
        if "input" in texts:
            self._refuse_any(texts & _FILE_INPUTS)
        return function.__code__, defaults, values, vars(function)

    def _library_name(self, module: str, name: str) -> str:
        if not allowed.is_library(module) or not allowed.only_computes(module, name):
            raise Unkeyable(f"{self._user} uses {module}.{name}, which may read something outside")
        self.packages.add(package_of(module))
        return f"{module}.{name}"

    def _refuse_any(self, words: set[str]) -> None:
        if words:
            raise Unkeyable(f'{self._user} has "{min(words)}", and so may read something outside')

    def _require_no_file_among(self, params: dict[Any, Any]) -> None:
        for key, value in params.items() if len(params) <= _MAX_PARAMETERS else ():
            if isinstance(key, str) and isinstance(value, str):
                reads_files = own_name(key) == "input" and value in _FILE_INPUTS
                if reads_files or _names_a_file(value):
                    raise Unkeyable(f'its {key} is "{value}", and a file may change')


def _data_in(value: Any) -> Any:
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        return value.item()
    if isinstance(value, np.ma.MaskedArray):  # joblib would leave its mask out.
        return type(value), value.data, np.ma.getmaskarray(value)
    if sparse.issparse(value):  # Its attributes note what has been worked out about it.
        rows = value.tocsr()
        return type(value), rows.shape, rows.data, rows.indices, rows.indptr
    return value


def _names_a_file(text: str) -> bool:
    """A bare word, such as a solver's name, is no file's even if one is called so."""
    return ("." in text or os.sep in text) and os.path.isfile(text)  # noqa: PTH113 (it never raises)


def _is_librarys(function: Any) -> bool:
    """A function's `__module__` may have been copied from another, and its globals are its own."""
    if not isinstance(function, FunctionType):
        return allowed.is_library(getattr(function, "__module__", None))
    return allowed.is_library(function.__globals__.get("__name__", "__main__"))


def _is_patch(method: FunctionType) -> bool:
    """Whether a method of a library's class was written in a module that is no library's."""
    module = method.__globals__.get("__name__")
    return module in sys.modules and not allowed.is_library(module)


def _home_of(value: Any) -> str | None:
    """Return the module in which Python code is written. Its `__module__` may be a shorter one."""
    if isinstance(value, type):
        value = vars(value).get("__init__") or vars(value).get("__new__")
    home = getattr(inspect.unwrap(value), "__globals__", {}).get("__name__")
    return str(home) if allowed.is_library(home or "__main__") else None


def _members_of(kind: type) -> list[tuple[str, Any]]:
    members: list[tuple[str, Any]] = []
    # `__hash__` decides no result, and calls `hash`, which no other code may.
    for name in sorted(vars(kind).keys() - {"__hash__"}):
        member = vars(kind)[name]
        is_compiled = isinstance(member, MethodDescriptorType | WrapperDescriptorType)
        if is_compiled and member.__objclass__ is kind:
            raise Unkeyable(f"{kind.__name__} is compiled")
        is_internal = name.startswith(("__", "_abc")) or isinstance(member, MemberDescriptorType)
        if isinstance(member, staticmethod | classmethod):
            members.append((name, member.__func__))
        elif isinstance(member, property):
            members.append((name, (member.fget, member.fset)))
        elif isinstance(member, cached_property):
            members.append((name, member.func))
        elif isinstance(member, FunctionType) or not is_internal:
            members.append((name, member))
    return members
