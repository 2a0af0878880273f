"""The library code that is known only to compute, so that its result follows from its arguments.

Whatever is not listed here might read a file, a clock or a setting, and is never cached.
"""

import sys
from typing import Any

from throughput.machine.environment import ESTIMATOR_LIBRARIES
from throughput.state.libraries import is_own_module, package_of

# A cache key hashes these by their files, and any other package by its bytecode, like the user's.
LIBRARIES = frozenset(
    {"joblib", "numpy", "pandas", "polars", "pyarrow", "scipy", "throughput", *ESTIMATOR_LIBRARIES}
)
# The packages in which pandas keeps time zones.
_TIME_ZONES = ("dateutil", "pytz")

# Packages, modules and names, with all that is inside them but the exceptions below.
_COMPUTING = {
    *("abc", "bisect", "builtins", "calendar", "cmath", "codecs.encode", "collections"),
    *("contextlib", "copy", "copyreg", "dataclasses", "datetime", "decimal", "enum", "fractions"),
    *("functools", "hashlib", "heapq", "itertools", "json", "logging", "math", "numbers"),
    *("operator", "random", "re", "reprlib", "statistics", "string", "textwrap", "types"),
    *("typing", "unicodedata", "uuid.UUID", "warnings", "zlib", "zoneinfo", *_TIME_ZONES),
    *("numpy", "pandas", "sklearn", "imblearn", "joblib.parallel", "pyarrow.lib"),
    *("scipy.cluster", "scipy.fft", "scipy.integrate", "scipy.interpolate", "scipy.linalg"),
    *("scipy.ndimage", "scipy.optimize", "scipy.signal", "scipy.sparse", "scipy.spatial"),
    *("scipy.special", "scipy.stats"),
    *("polars.dataframe", "polars.datatypes", "polars.functions", "polars.selectors"),
    *("polars.series", "xgboost.callback", "xgboost.sklearn"),
    *("lightgbm.callback", "lightgbm.sklearn", "catboost.core.CatBoostClassifier"),
    *("catboost.core.CatBoostRanker", "catboost.core.CatBoostRegressor"),
    *("throughput.api.per_group", "throughput.api.search_cv"),
    *("throughput.models.targets", "throughput.records.layout"),
}
_EXCEPTIONS = {
    *("builtins.__import__", "builtins.breakpoint", "builtins.exec", "builtins.globals"),
    *("builtins.hash", "builtins.id", "builtins.input", "builtins.locals", "builtins.open"),
    *("random.SystemRandom", "numpy._core.memmap", "numpy.ctypeslib", "numpy.f2py"),
    *("numpy.lib._datasource", "numpy.lib._format_impl", "numpy.lib._npyio_impl"),
    *("numpy.lib.format", "numpy.ma.mrecords", "pandas._config", "pandas.io"),
    *("scipy.sparse._matrix_io", "sklearn.datasets", "imblearn.datasets"),
    *("pyarrow.lib.OSFile", "pyarrow.lib.input_stream", "pyarrow.lib.memory_map"),
}
# The classes that are allowed have these methods, which reach outside all the same.
OUTSIDE_METHODS = frozenset(
    {
        *("eval", "query", "sql", "__builtins__", "__globals__", "__subclasses__"),
        *("astimezone", "fromtimestamp", "now", "today", "utcnow"),
        *("deserialize", "fromfile", "load_model"),
    }
)
# So do these arguments: times that pandas and NumPy read, and keywords that take a file's name.
OUTSIDE_TEXTS = frozenset({"now", "today", "init_model", "xgb_model"})
# Such a class may be given a file's name, but an object of it holds all of its own trees.
_WHOLE_MODELS = {("lightgbm.basic", "Booster"), ("xgboost.core", "Booster")}


def is_library(module: str | None) -> bool:
    """Whether a module is Python's or a listed library's, and not one that only has its name."""
    package = package_of(module)
    is_listed = package in LIBRARIES or package in _TIME_ZONES or package in sys.stdlib_module_names
    return is_listed and not is_own_module(module)


def only_computes(module: str, name: str) -> bool:
    """Whether a library's function or class is listed as one that does nothing but compute.

    `module` is the one in which it is written, and `name` is its qualified name.
    """
    # Python's own compiled modules, such as `_functools`, are named after their public ones.
    parts = [*module.removeprefix("_").split("."), *name.split(".")]
    enclosing = {".".join(parts[:end]) for end in range(1, len(parts) + 1)}
    is_allowed = bool(enclosing & _COMPUTING) and not enclosing & _EXCEPTIONS
    return is_allowed and parts[-1] not in OUTSIDE_METHODS


def is_whole_model(value: Any) -> bool:
    """Whether a value is a trained booster, whose state holds all that it depends on."""
    return (type(value).__module__, type(value).__name__) in _WHOLE_MODELS
