"""The temporary folder through which a caller and its workers share data and logs."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from throughput.errors import MeasurementError, working_folder
from throughput.units import size

# Keys and logs need this much, and a process that can't write its log can't say why it ended.
MIN_SCRATCH_BYTES = 1_000_000


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a private folder for the shared data and the logs."""
    with writing_scratch():
        folder = TemporaryDirectory(prefix="throughput-", ignore_cleanup_errors=True)
    with folder as name:
        free_bytes = shutil.disk_usage(name).free
        if free_bytes < MIN_SCRATCH_BYTES:
            raise MeasurementError(
                f"{Path(name).parent} has only {size(free_bytes)} free; point TMPDIR at another"
            )
        yield Path(name)


@contextmanager
def writing_scratch() -> Iterator[None]:
    """Turn an OSError from writing to the scratch folder into an error that suggests a remedy."""
    try:
        yield
    except OSError as error:
        working_folder()  # This raises if the current folder was deleted, the likelier cause.
        raise MeasurementError(f"{error}; if the disk is full, point TMPDIR at another") from None
