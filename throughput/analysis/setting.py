"""The software and hardware of a run as named facts."""

from collections.abc import Iterable
from typing import Any

from throughput.machine.environment import OVERRULED_VARIABLES
from throughput.records.machine import Environment, Machine
from throughput.units import size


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


def _joined(names: Iterable[str | None]) -> str | None:
    return ", ".join(sorted(set(filter(None, names)))) or None
