"""The loads that run beside a model in a control, and in the bandwidth probe.

A control times one model beside such a load, to find what its neighbours cost it. The probe runs
memory loads alone, to measure the machine's memory bandwidth. A load takes the place of a model, so
it is called with a model's index, and returns an empty `Outcome`.
"""

import hashlib
import math

from throughput.workloads.base import Fit, Outcome

_PAGE_BYTES = 4096
_FLOAT_BYTES = 8
_FLOATS_PER_PAGE = _PAGE_BYTES // _FLOAT_BYTES
_ARRAYS = 3


def cpu_load() -> Fit:
    """Return a stand-in for a model's fit that keeps a core busy from its own cache.

    It uses no memory bandwidth, so it costs a neighbour only clock speed and a shared core.
    """
    buffer = bytes(32 * 1024)

    def fit(index: int) -> Outcome:
        for _ in range(100):
            hashlib.blake2b(buffer).digest()
        return Outcome()

    return fit


def memory_load(total_bytes: int, passes: int) -> Fit:
    """Return a stand-in for a model's fit that uses up memory bandwidth.

    Each call adds two arrays into a third, `passes` times. The three take `total_bytes` together
    and, as in the STREAM benchmark, a pass counts each array's bytes once.
    """
    import numpy as np

    length = total_bytes // (_ARRAYS * _FLOAT_BYTES)
    # Each array starts on a page, so that no vector load straddles two cache lines.
    stride = math.ceil(length / _FLOATS_PER_PAGE) * _FLOATS_PER_PAGE
    block = np.ones(_ARRAYS * stride + _FLOATS_PER_PAGE)
    bytes_to_next_page = -block.ctypes.data % _PAGE_BYTES
    first_start = bytes_to_next_page // _FLOAT_BYTES
    starts = [first_start + index * stride for index in range(_ARRAYS)]
    left, right, total = (block[start : start + length] for start in starts)

    def fit(index: int) -> Outcome:
        for _ in range(passes):
            np.add(left, right, out=total)
        return Outcome()

    return fit
