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
