"""The boundary to NVML, where any call may fail and most failures only mean "unknown"."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pynvml


@contextmanager
def session() -> Iterator[None]:
    """Initialise NVML for the block. Raises `pynvml.NVMLError` if there is no working driver."""
    pynvml.nvmlInit()
    try:
        yield
    finally:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def ask(function: str, *arguments: object) -> Any:
    """Call an NVML function by name, and return None if it fails or these bindings lack it."""
    try:
        return getattr(pynvml, function)(*arguments)
    # The mismatch, which is no NVMLError, comes of bindings that are newer than the driver.
    except (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError, AttributeError):
        return None


def count_processes(handle: object) -> int | None:
    """Count the processes computing on a card. Their ids are the host's, useless in a container."""
    processes = ask("nvmlDeviceGetComputeRunningProcesses", handle)
    return None if processes is None else len(processes)
