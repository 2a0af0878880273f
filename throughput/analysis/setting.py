"""The software and hardware of a run as named facts, the likeliest causes of a slowdown first."""

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct

from throughput.machine.environment import OVERRULED_VARIABLES
from throughput.records.machine import Environment, Machine
from throughput.units import size

# These run between the models, and not in them.
_HARNESS = ("dask", "distributed", "model-throughput")
# Facts are ordered by the first of these that their name starts with. Libraries go before them all.
_ORDER = (
    *("Python", "BLAS version", "BLAS kernel", "BLAS", "OPENBLAS_", "MKL_"),
    *("OpenMP", "OMP_", "GOMP_", "KMP_", "MALLOC_"),
    *("OS", "CPU model", "cores", "CPUs", "CPU quota", "memory"),
    *("GPU", "CUDA_", *_HARNESS),
)


class Difference(Struct, frozen=True):
    key: str
    a: Any
    b: Any


def setting_of(machine: Machine, environment: Environment) -> dict[str, Any]:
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


def differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[Difference]:
    found = (Difference(key, a.get(key), b.get(key)) for key in {**a, **b})
    return [each for each in found if each.a != each.b]


def likeliest_first(found: Iterable[Difference]) -> list[Difference]:
    def place(each: Difference) -> int:
        return next((at for at, start in enumerate(_ORDER) if each.key.startswith(start)), -1)

    return sorted(found, key=place)


def _joined(names: Iterable[str | None]) -> str | None:
    return ", ".join(sorted(set(filter(None, names)))) or None
