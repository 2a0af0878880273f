"""The parameters that belong to the layout, under the names that libraries give them."""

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
    """A row labelled `1x2` must never have trained on four threads, or on another device."""
    for key, value in params.items():
        if own_name(key) in THREAD_PARAMS and value != job.threads:
            layouts, axis = f"with threads = {job.threads}", "threads"
        elif own_name(key) in DEVICE_PARAMS and value != job.device:
            layouts, axis = f"that train on {job.device}", "gpus"
        else:
            continue
        remedy = f"remove it, and set {axis} in [[grid]]"
        raise ParameterError(key, f"{value!r} contradicts the layouts {layouts}; {remedy}")


def devices_in(settings: Mapping[str, Any]) -> Iterator[str]:
    """Yield "cpu" or "gpu" for each device that an estimator's deep parameters name."""
    for key, value in settings.items():
        name = str(value).lower() if own_name(key) in ("device", "device_type", "task_type") else ""
        if name.startswith(("cuda", "gpu", "cpu")):
            yield "cpu" if name.startswith("cpu") else "gpu"


def device_keys(settings: Mapping[str, Any]) -> list[str]:
    """Name the parameters to set to "cuda". LightGBM's "gpu" is OpenCL, which is another model."""
    return [key for key, value in settings.items() if own_name(key) == "device" and value != "gpu"]


def require_layout_for(devices: Set[str], layout: Layout | None) -> None:
    if layout and (contrary := "cpu" if layout.gpus else "gpu") in devices:
        raise InputError(
            f"layout: {layout} contradicts the estimator's own device, which is a "
            f"{contrary.upper()}; change one of them, or leave the layout out"
        )


def names_a_card(settings: Mapping[str, Any]) -> bool:
    """Whether an estimator's deep parameters choose one GPU among several, as "cuda:1" does."""
    return any(
        ":" in str(value) if own_name(key) == "device" else value not in (None, -1)
        for key, value in settings.items()
        if own_name(key) in ("device", "devices", "gpu_device_id", "gpu_id")
    )


def can_use_streams(model: Any) -> bool:
    """Whether every part of a model that takes a device is one of xgboost's estimators."""
    return all(
        any(kind.__module__.startswith("xgboost.") for kind in type(part).__mro__)
        for part in parts_of(model).values()
        if part.get_params(deep=False).keys() & {*DEVICE_PARAMS, "task_type"}
    )


def library_modules(model: Any) -> list[str]:
    """Name the modules of known libraries that a model's parts are from."""
    modules = {type(part).__module__ for part in parts_of(model).values()}
    return sorted(name for name in modules if name.partition(".")[0] in ESTIMATOR_LIBRARIES)


def parts_of(model: Any) -> dict[str, Any]:
    """Return an estimator and those inside it, by the prefix of their parameters."""
    inner = model.get_params().items()
    return {"": model} | {
        f"{key}__": part
        for key, part in inner
        if hasattr(part, "get_params") and not isinstance(part, type)
    }


def thread_settings(model: Any, threads: int) -> dict[str, int]:
    """Give the threads to the outermost estimators that take any, and one to those inside them.

    In scikit-learn's own, an unset `n_jobs` means one thread, and some warn if it is set. In
    LightGBM and CatBoost it means every core, whatever the environment says.
    """
    parts, settings = parts_of(model), model.get_params()
    for prefix, part in parts.items():
        if type(part).__module__.startswith("catboost"):  # It lists only what has been set.
            settings.setdefault(f"{prefix}thread_count", None)
    holders = {k: k.removesuffix(own_name(k)) for k in settings if own_name(k) in THREAD_PARAMS}
    counts = {}
    for key, prefix in holders.items():
        is_inner = any(prefix != outer and prefix.startswith(outer) for outer in holders.values())
        is_sklearn = type(parts.get(prefix)).__module__.startswith("sklearn.")
        if threads > 1 or settings[key] is not None or not is_sklearn:
            counts[key] = 1 if is_inner else threads
    return counts
