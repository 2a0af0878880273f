"""Whether two runs timed the same work."""

from typing import Any

import msgspec

from throughput.analysis.results import Summary


def work_differences(a: Summary, b: Summary) -> dict[str, tuple[Any, Any]]:
    """Return each fact about the work that differs, with its two values."""
    first, second = _work(a), _work(b)
    pairs = {key: (first.get(key), second.get(key)) for key in first | second}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def _work(summary: Summary) -> dict[str, Any]:
    spec: dict[str, Any] = msgspec.to_builtins(summary.workload) or {}
    params = spec.pop("params", {})
    # The code's fingerprint says what is in a file, so its folder doesn't matter.
    for key in ("fit", "setup", "estimator"):
        if spec.get(key):
            spec[key] = spec[key].rpartition("/")[2]
    return (
        {f"workload.{key}": value for key, value in spec.items()}
        | {f"workload.params.{key}": value for key, value in params.items()}
        | {"workload code": summary.workload_fingerprint}
        | {"data": summary.data and summary.data.fingerprint}
    )
