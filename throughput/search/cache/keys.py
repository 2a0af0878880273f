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

    def key_for(self, value: Any) -> str:
        """Return the key of a value: a hash of it, of Python's version and of its libraries.

        Raise Unkeyable if it may depend on anything else, such as a file or the clock.
        """
        hasher = _Hasher()
        try:
            digest = hasher.hash(value)
            libraries = sorted((hasher.packages & allowed.LIBRARIES) | set(_ALWAYS_USED))
            library_digests = [self._library_digest(library) for library in libraries]
            whole = digest, sys.version, library_digests
        except Unkeyable:
            raise
        except Exception as error:
            raise Unkeyable(f"a part of it can't be read ({describe(error)})") from None
        return str(NumpyHasher("sha256").hash(whole)[:32])


def key_in_this_process(value: Any) -> str | None:
    """Return a key that holds only in this process, or None if the value can't have one.

    It leaves out the libraries' files, since what has been imported can't change.
    """
    with suppress(Exception):
        return str(_Hasher().hash(value))
    return None


def deciding_seed(code: Any) -> int | None:
    """Return a checksum of NumPy's global generator, if it was seeded and `code` may use it.

    Otherwise return None: if it was never seeded, an earlier search's draw is as good as a new one.
    The checksum goes into a cache key, and `code` is as for `may_draw`.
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
    """Whether a value is an estimator or a splitter that needs a `random_state` and has none."""
    settings = getattr(value, "__dict__", {})
    module = type(value).__module__
    is_seed_unset = settings.get("random_state", 0) is None
    if not is_seed_unset or package_of(module) in _SELF_SEEDED:
        return False
    if hasattr(value, "split"):
        return bool(settings.get("shuffle", True))
    # A linear model with such a solver has a `random_state`, but never draws from it.
    is_exact = settings.get("solver") in _EXACT_SOLVERS or settings.get("selection") == "cyclic"
    return not (module.startswith("sklearn.linear_model") and is_exact)


class _Hasher(NumpyHasher):  # type: ignore[misc]
    """Hashes a value by going through it as pickle does, with a stand-in for each object.

    A stand-in has what matters of the object to a result. Whatever may read something outside
    raises Unkeyable. `packages` are the libraries that were met.
    """

    def __init__(self) -> None:
        super().__init__("sha256")
        self.packages: set[str] = set()
        # Whether anything so far may draw from NumPy's global generator.
        self.may_draw = False
        # The place of each of the user's definitions among those met so far, and the definition.
        self._seen: dict[int, tuple[int, Any]] = {}
        # The user's function that is being hashed, for messages.
        self._user_function = "it"

    def save(self, value: Any) -> None:
        """Hash one object. Pickle calls this for each that it meets."""
        outer_function = self._user_function
        stand_in = value if type(value) in _PLAIN_TYPES else self._stand_in(value)
        super().save(stand_in)
        self._user_function = outer_function

    def save_global(self, value: Any, name: str | None = None, *others: Any) -> None:
        """Hash by its name what pickle can't take apart, such as a compiled function."""
        module = getattr(value, "__module__", None) or type(value).__module__
        if not allowed.is_library(module):
            raise Unkeyable(f"{getattr(value, '__name__', name)} is compiled or wrapped")
        home = _defining_library_module(value) or module
        self.save(self._library_name(home, name or value.__qualname__))

    def _stand_in(self, value: Any) -> Any:
        """Return what to hash in the place of an object, which may be the object itself."""
        if isinstance(value, ModuleType | FunctionType | type):
            return self._definition_stand_in(value)
        if isinstance(value, MethodType | BuiltinFunctionType | np.ufunc):
            return self._callable_stand_in(value)
        if isinstance(value, CodeType):
            names = value.co_names, value.co_varnames, value.co_freevars, value.co_argcount
            return value.co_code, value.co_consts, value.co_exceptiontable, names
        if isinstance(value, dict):  # joblib would sort it, and code may depend on its order.
            self._require_no_file_among(value)
            attributes = list(getattr(value, "__dict__", {}).items())
            default_factory = getattr(value, "default_factory", None)
            return type(value), default_factory, list(value.items()), attributes
        if isinstance(value, set | frozenset):  # Its order differs from process to process.
            return type(value), sorted(value, key=repr)
        if isinstance(value, np.random.RandomState) and is_global_generator(value):
            self.may_draw = True
            return "NumPy's global generator"

        self.may_draw |= _is_unseeded(value)
        if allowed.is_whole_model(value):
            self.packages.add(package_of(type(value).__module__))
            return value.__getstate__()
        if isinstance(value, Logger):
            return value.name
        return _data_stand_in(value)

    def _callable_stand_in(self, value: Any) -> Any:
        """Return the stand-in for a ufunc, a compiled function or a bound method."""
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
        users_function = None if _is_library_function(function) else function
        return name, owner, users_function

    def _definition_stand_in(self, value: Any) -> Any:
        """Return the stand-in for a module, a class or a function. A repeat counts by its place."""
        if id(value) in self._seen:
            position, _ = self._seen[id(value)]
            return "seen", position
        self._seen[id(value)] = len(self._seen), value

        if isinstance(value, ModuleType):
            if allowed.is_library(value.__name__):
                raise Unkeyable(
                    f"{self._user_function} uses the module {value.__name__} as a value"
                )
            return [item for item in vars(value).items() if not item[0].startswith("__")]
        if isinstance(value, type):
            return self._class_stand_in(value)
        return self._function_stand_in(value)

    def _class_stand_in(self, kind: type) -> Any:
        """Return the user's class's members, or a library's class's name and patched methods."""
        if not allowed.is_library(kind.__module__):
            return kind.__name__, kind.__bases__, type(kind), _members_of(kind)
        patched = [
            (name, member)
            for base in kind.__mro__
            for name, member in vars(base).items()
            if isinstance(member, FunctionType) and _is_patch(member)
        ]
        home = _defining_library_module(kind) or kind.__module__
        return self._library_name(home, kind.__qualname__), patched

    def _function_stand_in(self, function: FunctionType) -> Any:
        """Return the name of a library's function, or the user's code and all that it uses."""
        defaults = function.__defaults__, function.__kwdefaults__
        if _is_library_function(function):
            code = getattr(inspect.unwrap(function), "__code__", function.__code__)
            self.may_draw |= "random_state" in code.co_varnames
            if allowed.is_library(function.__module__) and is_found_by_name(function):
                home = _defining_library_module(function) or function.__module__
                return self._library_name(home, function.__qualname__)
            # A library has made it, as a decorator does, of values that may be the user's.
            home = function.__globals__["__name__"]
            name = self._library_name(home, function.__code__.co_qualname)
            return name, defaults, bytecode.closure_of(function)

        self._user_function = function.__qualname__
        self.may_draw = True  # There is no telling what the user's code calls.
        values = list(bytecode.values_used(function))
        values_and_constants = (
            *values,
            *bytecode.constants_in(function),
            *(function.__defaults__ or ()),
        )
        texts = {value for value in values_and_constants if type(value) is str}
        self._refuse_any(bytecode.attributes_in(function) & allowed.OUTSIDE_METHODS)
        file_names = {text for text in texts if _names_a_file(text)}
        self._refuse_any((texts & allowed.OUTSIDE_TEXTS) | file_names)
        if "input" in texts:
            self._refuse_any(texts & _FILE_INPUTS)
        return function.__code__, defaults, values, vars(function)

    def _library_name(self, module: str, name: str) -> str:
        """Return the full name of a library's function or class, and record its package.

        Raise Unkeyable unless it is known only to compute.
        """
        if not allowed.is_library(module) or not allowed.only_computes(module, name):
            raise Unkeyable(
                f"{self._user_function} uses {module}.{name}, which may read something outside"
            )
        self.packages.add(package_of(module))
        return f"{module}.{name}"

    def _refuse_any(self, words: set[str]) -> None:
        """Raise Unkeyable if there are any `words`: signs that code may read something outside."""
        if words:
            raise Unkeyable(
                f'{self._user_function} has "{min(words)}", and so may read something outside'
            )

    def _require_no_file_among(self, params: dict[Any, Any]) -> None:
        """Raise Unkeyable if a dict of parameters names a file, or has a vectorizer read files."""
        if len(params) > _MAX_PARAMETERS:
            return
        for key, value in params.items():
            if isinstance(key, str) and isinstance(value, str):
                # `own_name` drops a Pipeline's prefix, as in `vectorizer__input`.
                reads_files = own_name(key) == "input" and value in _FILE_INPUTS
                if reads_files or _names_a_file(value):
                    raise Unkeyable(f'its {key} is "{value}", and a file may change')


def _data_stand_in(value: Any) -> Any:
    """Return the contents of a NumPy scalar, a masked array or a sparse matrix.

    Any other value is returned as it is.
    """
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        return value.item()
    if isinstance(value, np.ma.MaskedArray):  # joblib would leave its mask out.
        return type(value), value.data, np.ma.getmaskarray(value)
    if sparse.issparse(value):  # Its attributes note what has been worked out about it.
        rows = value.tocsr()
        return type(value), rows.shape, rows.data, rows.indices, rows.indptr
    return value


def _names_a_file(text: str) -> bool:
    """Whether a text is the path of a file that exists.

    A bare word, such as a solver's name, does not count even if a file is called so.
    """
    return ("." in text or os.sep in text) and os.path.isfile(text)  # noqa: PTH113 (it never raises)


def _is_library_function(function: Any) -> bool:
    """Whether a function was written in a library.

    Its `__module__` may have been copied from another function, so its globals decide.
    """
    if not isinstance(function, FunctionType):
        return allowed.is_library(getattr(function, "__module__", None))
    return allowed.is_library(function.__globals__.get("__name__", "__main__"))


def _is_patch(method: FunctionType) -> bool:
    """Whether a method of a library's class was written in a module that is no library's."""
    module = method.__globals__.get("__name__")
    return module in sys.modules and not allowed.is_library(module)


def _defining_library_module(value: Any) -> str | None:
    """Return the library's module in which a function or a class's constructor is written.

    Its `__module__` may be a shorter, public one. Return None if it is not a library's Python code.
    """
    if isinstance(value, type):
        value = vars(value).get("__init__") or vars(value).get("__new__")
    home = getattr(inspect.unwrap(value), "__globals__", {}).get("__name__")
    return str(home) if allowed.is_library(home or "__main__") else None


def _members_of(kind: type) -> list[tuple[str, Any]]:
    """Return the names and values of a user's class's members, with each method unwrapped.

    Python's own attributes are left out. Raise Unkeyable if the class is compiled.
    """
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
