"""The loads that run beside a model in a control, and in the bandwidth probe."""

import hashlib

from throughput.workloads.base import Fit, Outcome

_PAGE_BYTES = 4096


def cpu_load() -> Fit:
    """Keep a core busy from its own cache: this costs a neighbour clock speed and a shared core."""
    buffer = bytes(32 * 1024)

    def fit(index: int) -> Outcome:
        for _ in range(100):
            hashlib.blake2b(buffer).digest()
        return Outcome()

    return fit


def memory_load(total_bytes: int, passes: int) -> Fit:
    """Add two arrays into a third. As in STREAM, a pass counts each array's bytes once."""
    import numpy as np

    length = total_bytes // 24
    # Each array starts on a page, so that no vector load straddles two cache lines.
    stride = -(-length * 8 // _PAGE_BYTES) * _PAGE_BYTES // 8
    block = np.ones(3 * stride + _PAGE_BYTES // 8)
    first = -block.ctypes.data % _PAGE_BYTES // 8
    a, b, c = (block[first + index * stride :][:length] for index in range(3))

    def fit(index: int) -> Outcome:
        for _ in range(passes):
            np.add(a, b, out=c)
        return Outcome()

    return fit
