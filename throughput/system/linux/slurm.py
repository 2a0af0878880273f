"""What Slurm has allocated to this process. Not every cluster holds its jobs to that."""

import re
import subprocess
from collections.abc import Mapping
from functools import cache

from msgspec.structs import replace

from throughput.records.machine import Machine
from throughput.units import plural


def within_allocation(machine: Machine, env: Mapping[str, str], used_bytes: int) -> Machine:
    """Cut a machine down to this task's share of its job. It already holds `used_bytes`."""
    # The shell of `salloc` has a job's variables too, but is not on the job's node.
    if "SLURMD_NODENAME" not in env or not (node_cpus := _number(env, "SLURM_CPUS_ON_NODE")):
        return machine
    tasks = len(env.get("SLURM_GTIDS", "0").split(","))
    # Where Slurm does bind a job, that may be to whole cores, and so to more CPUs than it asked.
    if node_cpus < min(machine.cores, machine.usable_cpus):
        cpus = max(1, node_cpus // tasks)
        note = f"Slurm allocated {plural(cpus, 'CPU')} but named none, so workers were not pinned."
        limitations = (*machine.limitations, note)
        machine = replace(machine, quota_cpus=cpus, enforces_quota=False, limitations=limitations)

    if not env.keys() & {"SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU"} and "SLURM_JOB_ID" in env:
        env = _memory_variables(env["SLURM_JOB_ID"])
    mebibytes = _number(env, "SLURM_MEM_PER_NODE") or node_cpus * _number(env, "SLURM_MEM_PER_CPU")
    # A cgroup's limit is for all the tasks together, so each has its share even then.
    limit_bytes = min(mebibytes * 2**20, machine.memory_bytes) // tasks
    if 0 < limit_bytes < machine.memory_bytes:
        available_bytes = min(machine.available_bytes, max(0, limit_bytes - used_bytes))
        machine = replace(machine, memory_bytes=limit_bytes, available_bytes=available_bytes)
    return machine


@cache
def _memory_variables(job: str) -> dict[str, str]:
    """Ask for what `sbatch` would have exported, since `srun` alone may not."""
    try:
        shown = subprocess.run(["scontrol", "show", "job", job], capture_output=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return {}
    found = re.findall(
        r"MinMemory(Node|CPU)=([\d.]+)([MGT])", shown.stdout.decode(errors="replace")
    )
    return {
        f"SLURM_MEM_PER_{per.upper()}": str(round(float(number) * 1024 ** "MGT".index(unit)))
        for per, number, unit in found
    }


def _number(env: Mapping[str, str], name: str) -> int:
    text = env.get(name, "")
    return int(text) if text.isdecimal() else 0
