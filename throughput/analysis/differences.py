"""What differs between two runs besides their speed."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from throughput.analysis.timings import Timed
from throughput.machine.environment import HARNESS_PACKAGES

# Facts are ordered by the first of these that their name starts with. Libraries go before them all.
_ORDER = (
    *("Python", "BLAS version", "BLAS kernel", "BLAS", "OPENBLAS_", "MKL_"),
    *("OpenMP", "OMP_", "GOMP_", "KMP_", "MALLOC_"),
    *("OS", "CPU model", "cores", "CPUs", "CPU quota", "memory"),
    *("GPU", "CUDA_", *HARNESS_PACKAGES),
)


class Difference(Struct, frozen=True):
    key: str
    a: Any
    b: Any


def differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[Difference]:
    found = (Difference(key, a.get(key), b.get(key)) for key in {**a, **b})
    return [each for each in found if each.a != each.b]


def work_changes(a: Timed, b: Timed) -> list[Difference]:
    return differences(a.work, b.work) if a.work and b.work else []


def setting_changes(a: Timed, b: Timed) -> list[Difference]:
    """The likeliest causes of a slowdown come first."""

    def place(each: Difference) -> int:
        return next((at for at, start in enumerate(_ORDER) if each.key.startswith(start)), -1)

    found = differences(a.setting, b.setting)
    if not (a.work and b.work):  # What an imported table lacks is unknown, and not absent.
        found = [each for each in found if each.a is not None and each.b is not None]
    return sorted(found, key=place)
