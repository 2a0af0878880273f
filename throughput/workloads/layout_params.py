"""The parameters that belong to the layout, under the names that libraries give them."""

from collections.abc import Mapping
from typing import Any

from throughput.errors import InputError
from throughput.workloads.base import Job

THREAD_PARAMS = ("n_jobs", "nthread", "nthreads", "num_thread", "num_threads", "thread_count")
DEVICE_PARAMS = ("device", "device_type", "gpu_id")


def own_name(key: str) -> str:
    """Strip the steps from a nested parameter such as `forest__n_jobs`."""
    return key.rpartition("__")[2]


def refuse_contradictions(params: Mapping[str, Any], job: Job) -> None:
    """A row labelled `1x2` must never have trained on four threads, or on another device."""
    for key, value in params.items():
        if own_name(key) in THREAD_PARAMS and value != job.threads:
            raise InputError(
                f"params.{key}: {value!r} contradicts the layouts with threads = {job.threads}; "
                "remove it, and set threads in [[grid]]"
            )
        if own_name(key) in DEVICE_PARAMS and value != job.device:
            raise InputError(
                f"params.{key}: {value!r} contradicts the layouts that train on {job.device}; "
                "remove it, and set gpus in [[grid]]"
            )


def thread_settings(settings: Mapping[str, Any], threads: int) -> dict[str, int]:
    """Give the threads to the outermost estimators that take any, and one to those inside them.

    `settings` are an estimator's deep parameters. An unset one is left so where it comes to one
    thread anyway, because scikit-learn warns of some that are set.
    """
    holders = {k: k.removesuffix(own_name(k)) for k in settings if own_name(k) in THREAD_PARAMS}
    counts = {}
    for key, path in holders.items():
        inner = any(path != outer and path.startswith(outer) for outer in holders.values())
        if threads > 1 or settings[key] is not None:
            counts[key] = 1 if inner else threads
    return counts
