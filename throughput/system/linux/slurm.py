"""What Slurm has allocated to this process. Not every cluster holds its jobs to that."""

from collections.abc import Mapping

from msgspec.structs import replace

from throughput.records.machine import Machine
from throughput.units import plural


def within_allocation(machine: Machine, env: Mapping[str, str], used_bytes: int) -> Machine:
    """Cut a machine down to this task's share of its job. It already holds `used_bytes`."""
    # The shell of `salloc` has a job's variables too, but is not on the job's node.
    if "SLURMD_NODENAME" not in env or not (node_cpus := _number(env, "SLURM_CPUS_ON_NODE")):
        return machine
    tasks = len(env.get("SLURM_GTIDS", "0").split(","))
    # Where Slurm does bind a task, that may be to whole cores, and so to more CPUs than it asked.
    cpus = max(1, node_cpus // tasks)
    if cpus < min(machine.cores, machine.usable_cpus):
        note = f"Slurm allocated {plural(cpus, 'CPU')} but named none, so workers were not pinned."
        limitations = (*machine.limitations, note)
        machine = replace(machine, quota_cpus=cpus, enforces_quota=False, limitations=limitations)

    mebibytes = _number(env, "SLURM_MEM_PER_NODE") or node_cpus * _number(env, "SLURM_MEM_PER_CPU")
    if 0 < (limit_bytes := mebibytes * 2**20 // tasks) < machine.memory_bytes:
        available_bytes = min(machine.available_bytes, max(0, limit_bytes - used_bytes))
        machine = replace(machine, memory_bytes=limit_bytes, available_bytes=available_bytes)
    return machine


def _number(env: Mapping[str, str], name: str) -> int:
    text = env.get(name, "")
    return int(text) if text.isdecimal() else 0
