"""Finds the models that a sweep's records call saved, but that are no longer whole on the disk.

A sweep saves what each function call returned in a file of its own. A sweep by groups puts all its
models in the one file `store.MODELS`, after a header.
"""

import pickletools
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from throughput import store
from throughput.errors import InputError
from throughput.records.run import (
    Fitted,
    GroupFitted,
    Invocation,
    SweepManifest,
    SweepRecord,
    groups_in,
    latest_fits,
    trained_fits,
)

_LOST = "its saved model was missing or damaged"


def lost_models(folder: Path, records: Sequence[SweepRecord]) -> Iterator[Fitted | GroupFitted]:
    """Yield a record of failure for each missing or damaged model, so that it is trained again."""
    for fit in trained_fits(records):
        if fit.result_file and not _is_whole(folder / fit.result_file, fit.result_checksum):
            yield replace(fit, results={}, result_file=None, error=_LOST, cause=_LOST)

    groups = groups_in(records)
    if not groups:
        return
    from throughput.models.model_file import ModelFile  # It is slow to import.

    file = ModelFile(folder / store.MODELS)
    # No model is of use without the encoder that is in the header.
    has_header = file.is_whole(groups.header)
    for group, fit_of_group in latest_fits(records).items():
        if fit_of_group.model and not (has_header and file.is_whole(fit_of_group.model)):
            yield GroupFitted(group, error=_LOST, cause=_LOST)


def has_best_model(folder: Path, manifest: SweepManifest, last: Invocation) -> bool:
    """Whether the files of the refitted model are as the last command left them.

    `last` is that command's record. With no such model, or with the groups' file, which
    `lost_models` checks, there is nothing to refit, and the answer is true.
    """
    if not last.model_file or last.model_file == store.MODELS:
        return True
    if last.checksums:
        return all(_is_whole(folder / name, checksum) for name, checksum in last.checksums.items())
    # Run folders of format 1, and the first of format 2, have no checksums.
    from throughput.models.saved import SavedModel

    try:
        SavedModel.open(folder, manifest, last.model_file)
    except InputError:
        return False
    return (folder / last.model_file).is_file()


def _is_whole(path: Path, checksum: int | None) -> bool:
    """Whether a file can be read, and has its checksum.

    With no checksum, it must be a pickle that can be parsed to its end. It is not run.
    """
    try:
        content = path.read_bytes()
        if checksum is None:
            return bool(list(pickletools.genops(content)))
    except (OSError, ValueError):
        return False
    return zlib.crc32(content) == checksum
