"""The parameters that belong to the layout, under the names that libraries give them.

A layout is how a machine is divided among models: `4x2` is 4 workers with 2 threads each, and it
may give them GPUs. A `Job` has one worker's threads and device. Deep parameters are those of
`get_params()`, which include the nested estimators'.
"""

from collections.abc import Iterator, Mapping, Set
from typing import Any

from throughput.errors import InputError, ParameterError
from throughput.machine.environment import ESTIMATOR_LIBRARIES
from throughput.records.layout import Layout
from throughput.workloads.base import Job

THREAD_PARAMS = ("n_jobs", "nthread", "nthreads", "num_thread", "num_threads", "thread_count")
DEVICE_PARAMS = ("device", "device_type", "gpu_id")
NO_STREAMS = "only xgboost is known to train on one GPU from several threads"


def own_name(key: str) -> str:
    """Strip the steps from a nested parameter such as `forest__n_jobs`."""
    return key.rpartition("__")[2]


def refuse_contradictions(params: Mapping[str, Any], job: Job) -> None:
    """Raise if a parameter asks for other threads or another device than the job's layout gives.

    A result labelled `1x2` must never have trained on four threads, or on another device.
    """
    for key, value in params.items():
        if own_name(key) in THREAD_PARAMS and value != job.threads:
            layouts = f"with threads = {job.threads}"
            axis = "threads"
        elif own_name(key) in DEVICE_PARAMS and value != job.device:
            layouts = f"that train on {job.device}"
            axis = "gpus"
        else:
            continue
        remedy = f"remove it, and set {axis} in [[grid]]"
        raise ParameterError(key, f"{value!r} contradicts the layouts {layouts}; {remedy}")


def devices_in(settings: Mapping[str, Any]) -> Iterator[str]:
    """Yield "cpu" or "gpu" for each device that an estimator's deep parameters name."""
    for key, value in settings.items():
        if own_name(key) not in ("device", "device_type", "task_type"):
            continue
        device = str(value).lower()
        if device.startswith("cpu"):
            yield "cpu"
        elif device.startswith(("cuda", "gpu")):
            yield "gpu"


def device_keys(settings: Mapping[str, Any]) -> list[str]:
    """Return those of an estimator's deep parameters to set to "cuda", for it to train on a GPU.

    One that is "gpu" already is left out: to LightGBM that is OpenCL, which gives another model.
    """
    return [key for key, value in settings.items() if own_name(key) == "device" and value != "gpu"]


def require_layout_for(devices: Set[str], layout: Layout | None) -> None:
    """Refuse a layout that contradicts the `devices`, "cpu" or "gpu", that an estimator names.

    `layout` is None if the user chose none.
    """
    if not layout:
        return
    contrary = "cpu" if layout.gpus else "gpu"
    if contrary in devices:
        raise InputError(
            f"layout: {layout} contradicts the estimator's own device, which is a "
            f"{contrary.upper()}; change one of them, or leave the layout out"
        )


def names_a_card(settings: Mapping[str, Any]) -> bool:
    """Whether an estimator's deep parameters choose one GPU among several, as "cuda:1" does."""
    for key, value in settings.items():
        name = own_name(key)
        if name == "device" and ":" in str(value):
            return True
        if name in ("devices", "gpu_device_id", "gpu_id") and value not in (None, -1):
            return True
    return False


def can_use_streams(model: Any) -> bool:
    """Whether several copies of a model can train on one GPU at once, each on its own thread.

    They can if every part of the model that takes a device is one of xgboost's estimators.
    """
    for part in parts_of(model).values():
        takes_device = part.get_params(deep=False).keys() & {*DEVICE_PARAMS, "task_type"}
        if takes_device and not _is_of_xgboost(part):
            return False
    return True


def _is_of_xgboost(estimator: Any) -> bool:
    """Whether an estimator's class, or one of its bases, is xgboost's."""
    return any(base.__module__.startswith("xgboost.") for base in type(estimator).__mro__)


def library_modules(model: Any) -> list[str]:
    """Name the modules of known libraries that a model's parts are from.

    They can be imported once, before workers are forked, and not by each worker.
    """
    modules = {type(part).__module__ for part in parts_of(model).values()}
    return sorted(name for name in modules if name.partition(".")[0] in ESTIMATOR_LIBRARIES)


def parts_of(model: Any) -> dict[str, Any]:
    """Return an estimator and those inside it, by the prefix of their parameters, as "forest__".

    The estimator's own prefix is "".
    """
    parts = {"": model}
    for key, value in model.get_params().items():
        if hasattr(value, "get_params") and not isinstance(value, type):
            parts[f"{key}__"] = value
    return parts


def thread_settings(model: Any, threads: int) -> dict[str, int]:
    """Return the parameters, such as `n_jobs`, that make a model train on so many threads.

    The outermost estimators that take threads get them all, and those inside them get one.

    In scikit-learn's own, an unset `n_jobs` means one thread, and some warn if it is set. In
    LightGBM and CatBoost it means every core, whatever the environment says.
    """
    parts = parts_of(model)
    settings = model.get_params()
    for prefix, part in parts.items():
        if type(part).__module__.startswith("catboost"):  # It lists only what has been set.
            settings.setdefault(f"{prefix}thread_count", None)

    thread_keys = [key for key in settings if own_name(key) in THREAD_PARAMS]
    prefixes = {key: key.removesuffix(own_name(key)) for key in thread_keys}
    counts = {}
    for key, prefix in prefixes.items():
        is_sklearn = type(parts.get(prefix)).__module__.startswith("sklearn.")
        if threads <= 1 and settings[key] is None and is_sklearn:
            continue
        is_inner = any(prefix != outer and prefix.startswith(outer) for outer in prefixes.values())
        counts[key] = 1 if is_inner else threads
    return counts
