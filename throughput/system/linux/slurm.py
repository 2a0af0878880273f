"""What Slurm has allocated to this process. Not every cluster holds its jobs to that."""

import re
import subprocess
from collections.abc import Mapping
from functools import cache

from msgspec.structs import replace

from throughput.records.machine import Machine
from throughput.units import plural

_MEBIBYTES = {"M": 1, "G": 1024, "T": 1024**2}


def within_allocation(machine: Machine, env: Mapping[str, str], used_bytes: int) -> Machine:
    """Cut a machine's CPUs and memory down to this task's share of its Slurm job, if it is in one.

    `env` has Slurm's variables, and `used_bytes` is the memory that this process already holds.
    """
    node_cpus = _number_or_zero(env, "SLURM_CPUS_ON_NODE")
    # The shell of `salloc` has a job's variables too, but is not on the job's node.
    if "SLURMD_NODENAME" not in env or not node_cpus:
        return machine
    # This lists the job's tasks on this node, which share its CPUs and memory.
    tasks = len(env.get("SLURM_GTIDS", "0").split(","))

    # Where Slurm does bind a job, that may be to whole cores, and so to more CPUs than it asked.
    if node_cpus < min(machine.cores, machine.usable_cpus):
        cpus = max(1, node_cpus // tasks)
        note = f"Slurm allocated {plural(cpus, 'CPU')} but named none, so workers were not pinned."
        limitations = (*machine.limitations, note)
        # Nothing enforces this quota, so the package must keep to it by itself.
        machine = replace(machine, quota_cpus=cpus, enforces_quota=False, limitations=limitations)

    # A cgroup's limit is for all the tasks together, so each has its share even then.
    limit_bytes = min(_allocated_bytes(env, node_cpus), machine.memory_bytes) // tasks
    if 0 < limit_bytes < machine.memory_bytes:
        available_bytes = min(machine.available_bytes, max(0, limit_bytes - used_bytes))
        machine = replace(machine, memory_bytes=limit_bytes, available_bytes=available_bytes)
    return machine


def _allocated_bytes(env: Mapping[str, str], node_cpus: int) -> int:
    """Return the memory that the job has on this node, or 0 if that is unknown."""
    has_memory_variable = "SLURM_MEM_PER_NODE" in env or "SLURM_MEM_PER_CPU" in env
    if not has_memory_variable and "SLURM_JOB_ID" in env:
        env = _memory_variables(env["SLURM_JOB_ID"])
    mebibytes = _number_or_zero(env, "SLURM_MEM_PER_NODE")
    if not mebibytes:
        mebibytes = node_cpus * _number_or_zero(env, "SLURM_MEM_PER_CPU")
    return mebibytes * 2**20


@cache
def _memory_variables(job: str) -> dict[str, str]:
    """Ask `scontrol` for a job's memory, and return it as the variables that `sbatch` would export.

    `srun` alone may not export them. Their values are in mebibytes.
    """
    try:
        result = subprocess.run(["scontrol", "show", "job", job], capture_output=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return {}

    description = result.stdout.decode(errors="replace")
    variables = {}
    for scope, amount, unit in re.findall(r"MinMemory(Node|CPU)=([\d.]+)([MGT])", description):
        mebibytes = round(float(amount) * _MEBIBYTES[unit])
        variables[f"SLURM_MEM_PER_{scope.upper()}"] = str(mebibytes)
    return variables


def _number_or_zero(env: Mapping[str, str], name: str) -> int:
    text = env.get(name, "")
    return int(text) if text.isdecimal() else 0
