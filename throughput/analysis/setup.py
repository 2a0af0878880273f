"""What is wrong with a machine's set-up, before anything is measured on it."""

from collections.abc import Iterator

from throughput.machine.environment import OVERRULED_VARIABLES
from throughput.records.machine import Environment, Machine

# OpenBLAS's x86 kernels, by the widest vector instructions that each uses. For its Zen and
# Haswell kernels on a CPU with AVX-512 the loss is far smaller, but they are still older ones.
_KERNELS_WITHIN = {
    "sse4_2": (
        "atom barcelona bobcat core2 dunnington katmai nano nehalem northwood opteron penryn "
        "prescott"
    ),
    "avx": "bulldozer piledriver sandybridge steamroller",
    "avx2": "excavator haswell zen",
}
_WIDER = {"sse4_2": ("avx512f", "avx2", "avx"), "avx": ("avx512f", "avx2"), "avx2": ("avx512f",)}


def setup_cautions(machine: Machine, environment: Environment) -> Iterator[str]:
    yield from machine.blind_spots
    kernels = {pool.kernel for pool in environment.thread_pools if pool.library == "openblas"}
    for kernel in sorted(filter(None, kernels)):
        if unused := _unused_instructions(kernel, machine):
            forced = "OPENBLAS_CORETYPE" in environment.variables
            yield (
                f"OpenBLAS runs its {kernel} kernels, which are for an older CPU than this one and "
                f"leave {unused.upper().removesuffix('F')} unused. "
                + ("Unset OPENBLAS_CORETYPE." if forced else "Upgrade NumPy and SciPy.")
            )
    if overruled := [name for name in environment.variables if name in OVERRULED_VARIABLES]:
        settings = ", ".join(f"{name}={environment.variables[name]}" for name in overruled)
        yield (
            f"Workers ignore the exported {settings}, so that each layout is what it says. "
            "Your own jobs will obey it."
        )


def _unused_instructions(kernel: str, machine: Machine) -> str | None:
    level = next(
        (flag for flag, names in _KERNELS_WITHIN.items() if kernel.lower() in names.split()), ""
    )
    return next((flag for flag in _WIDER.get(level, ()) if flag in machine.vector_flags), None)
