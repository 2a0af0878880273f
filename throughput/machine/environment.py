"""The software that a measurement depends on, and the variables that steer its threads.

A worker is a process that trains models. A layout is how a machine is divided among workers: their
number, their threads, and any further variables. A slot is one worker's CPUs and GPU.
"""

import os
import platform
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path

from throughput.records.layout import Layout, Slot
from throughput.records.machine import Environment, ThreadPool
from throughput.system import SYSTEM
from throughput.version import __version__

# Each of these sets how many threads a library starts. Workers get them from the layout.
THREAD_COUNT_VARIABLES = (
    "BLIS_NUM_THREADS",
    "GOTO_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
# These bind threads when OpenMP is loaded, relative to the mask of that moment.
BINDING_VARIABLES = ("GOMP_CPU_AFFINITY", "KMP_AFFINITY", "OMP_PLACES", "OMP_PROC_BIND")
# Inherited, any of these would silently overrule the layout.
OVERRULED_VARIABLES = (
    *THREAD_COUNT_VARIABLES,
    *BINDING_VARIABLES,
    "KMP_HW_SUBSET",
    "MKL_DOMAIN_NUM_THREADS",
    "OMP_DYNAMIC",
    "OMP_THREAD_LIMIT",
)

# The libraries whose estimators are safe to import before a fork, by their import names.
ESTIMATOR_LIBRARIES = ("catboost", "imblearn", "lightgbm", "sklearn", "xgboost")
# These run between the models, and not in them.
HARNESS_PACKAGES = ("dask", "distributed", "model-throughput")

_RECORDED_PREFIXES = ("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "MALLOC_", "CUDA_VISIBLE")
_PACKAGES = ("dask", "distributed", "numpy", "pandas", "scikit-learn", "scipy", "xgboost")


def worker_variables(inherited: Mapping[str, str]) -> dict[str, str]:
    """Return the environment that workers start from: no thread limits, no binding, no GPU.

    Those are the layout's to set, so the `inherited` ones are taken out.
    """
    env = {name: value for name, value in inherited.items() if name not in OVERRULED_VARIABLES}
    env["CUDA_VISIBLE_DEVICES"] = SYSTEM.no_gpus
    return env


def with_callers_gpus(env: Mapping[str, str]) -> dict[str, str]:
    """Return a worker's environment, but with the cards that this process sees.

    A worker sees no card unless its layout gives it one, but the user's own code may use a GPU by
    itself.
    """
    variables = dict(env)
    variables.pop("CUDA_VISIBLE_DEVICES", None)
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        variables["CUDA_VISIBLE_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"]
    return variables


def read_environment(packages: Iterable[str], pools: Iterable[ThreadPool]) -> Environment:
    """Describe this process's software: the OS, Python, package versions and thread variables.

    `packages` are those that a workload needs beyond the usual ones, and `pools` are the BLAS and
    OpenMP libraries that it loads.
    """
    versions = {"model-throughput": __version__}
    for name in sorted({*_PACKAGES, *packages}):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return Environment(
        os=platform.platform(),
        python=f"{platform.python_implementation()} {platform.python_version()}",
        packages=versions,
        variables=recorded_variables(),
        thread_pools=tuple(pools),
    )


def recorded_variables() -> dict[str, str]:
    """Return this process's variables that steer threads, memory or GPUs.

    They are saved with a measurement, since they can change its speed.
    """
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if (name.startswith(_RECORDED_PREFIXES) or name in OVERRULED_VARIABLES)
        # scikit-learn sets these two on import, so they say nothing of the user's settings.
        and name not in ("KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK")
    }


def loaded_thread_pools() -> list[ThreadPool]:
    """List the BLAS and OpenMP builds in this process.

    They are saved with a measurement, since its speed depends on them.
    """
    from threadpoolctl import threadpool_info

    pools = (
        ThreadPool(
            api=info["user_api"],
            library=info["internal_api"],
            file=Path(info["filepath"]).name,
            version=info.get("version"),
            kernel=info.get("architecture"),
            threading=info.get("threading_layer"),
        )
        for info in threadpool_info()
    )
    return sorted(set(pools), key=lambda pool: (pool.api, pool.file))


@contextmanager
def restoring_environment() -> Iterator[None]:
    """Remove any variables that the block adds to `os.environ`, as importing scikit-learn does.

    This package may run inside the user's own program, whose environment it must leave as it was.
    """
    before = set(os.environ)
    try:
        yield
    finally:
        for name in set(os.environ) - before:
            del os.environ[name]


def thread_variables(threads: int) -> dict[str, str]:
    """Return the variables that limit each BLAS, OpenMP or similar library to so many threads."""
    return dict.fromkeys(THREAD_COUNT_VARIABLES, str(threads))


def layout_variables(layout: Layout, slot: Slot | None = None) -> dict[str, str]:
    """Return the whole environment of a worker in a layout. Its `slot` may give it a GPU."""
    threads = thread_variables(layout.threads)
    gpu = {"CUDA_VISIBLE_DEVICES": slot.gpu} if slot and slot.gpu else {}
    return worker_variables(os.environ) | threads | dict(layout.env) | gpu
