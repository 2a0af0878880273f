"""What a run timed and what it ran on, as named facts that two runs can be compared by."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec import Struct

from throughput.machine.environment import OVERRULED_VARIABLES
from throughput.records.experiment import WorkloadSpec
from throughput.records.machine import Environment, Machine
from throughput.records.run import DataSummary
from throughput.units import size

CODE = "workload code"


class Difference(Struct, frozen=True):
    key: str
    a: Any
    b: Any


def differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[Difference]:
    found = (Difference(key, a.get(key), b.get(key)) for key in {**a, **b})
    return [each for each in found if each.a != each.b]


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


def environment_of(machine: Machine, environment: Environment) -> dict[str, Any]:
    blas = [pool for pool in environment.thread_pools if pool.api == "blas"]
    openmp = [pool for pool in environment.thread_pools if pool.api == "openmp"]
    cards = machine.gpus.cards
    variables = environment.variables.items()
    return (
        environment.packages
        | {name: value for name, value in variables if name not in OVERRULED_VARIABLES}
        | {
            "Python": environment.python,
            "BLAS version": _joined(f"{pool.library} {pool.version}" for pool in blas),
            "BLAS kernel": _joined(pool.kernel for pool in blas),
            "BLAS threading": _joined(pool.threading for pool in blas),
            "OpenMP runtime": _joined(pool.file for pool in openmp),
            "OS": environment.os,
            "CPU model": machine.model,
            "cores": machine.cores,
            "CPUs": len(machine.cpus),
            "CPU quota": machine.quota_cpus,
            "memory": size(machine.memory_bytes),
            "GPUs": ", ".join(card.name or "GPU" for card in cards) or None,
            "GPU driver": machine.gpus.driver,
            "GPU MPS": machine.gpus.mps if cards else None,
        }
    )


def _joined(names: Iterable[str | None]) -> str | None:
    return ", ".join(sorted(set(filter(None, names)))) or None
