"""What a run timed, as named facts. Two runs with the same facts timed the same work."""

from typing import Any

import msgspec

from throughput.records.experiment import WorkloadSpec
from throughput.records.manifest import DataSummary

CODE = "workload code"


def work_of(
    workload: WorkloadSpec | None, fingerprint: str | None, data: DataSummary | None
) -> dict[str, Any]:
    spec: dict[str, Any] = msgspec.to_builtins(workload) or {}
    params = spec.pop("params", {})
    # The code's fingerprint says what is in a file, so its folder doesn't matter.
    for key in ("fit", "setup", "estimator"):
        if spec.get(key):
            spec[key] = spec[key].rpartition("/")[2]
    return (
        {f"workload.{key}": value for key, value in spec.items()}
        | {f"workload.params.{key}": value for key, value in params.items()}
        | {CODE: fingerprint, "data": data and data.fingerprint}
    )
