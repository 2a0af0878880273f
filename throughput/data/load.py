"""Loads whatever a `[data]` section names."""

import stat
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import to_builtins

from throughput.data import builtin
from throughput.data.dataset import Dataset, require_memory
from throughput.errors import InputError, located
from throughput.records.experiment import DataSpec

_SOURCES = ("builtin", "path", "synthetic")
_FILE_KEYS = {"path", "format", "target", "task", "categorical"}
# What each source takes. Delimited text takes every key.
_KEYS = {
    "builtin": {"builtin", "target", "task", "drop", "text", "categorical"},
    "synthetic": {"synthetic", "task", "categorical"},
    "libsvm": _FILE_KEYS | {"skip_rows", "encoding"},
    "Parquet": _FILE_KEYS | {"drop", "text", "missing", "decimal", "thousands", "date_format"},
}


def load_data(spec: DataSpec, folder: Path, available_bytes: int) -> Dataset:
    """Read the data, with paths relative to `folder`. With no source named, it is the flights."""
    given = set(to_builtins(spec))
    source, *others = [key for key in _SOURCES if key in given] or ["builtin"]
    if others:
        raise InputError(f"data: {source} and {others[0]} are both set; keep one of them")
    if spec.path is not None:
        with located(spec.path):
            return _load_file(folder / Path(spec.path).expanduser(), spec, available_bytes)
    _check_keys(spec, source)
    with located(f"data.{source}"):
        if spec.synthetic:
            return builtin.synthetic(spec.synthetic, spec.task or "binary", available_bytes)
        return builtin.flights(spec)


def _check_keys(spec: DataSpec, source: str) -> None:
    if stray := sorted(set(to_builtins(spec)) - _KEYS[source]):
        raise InputError(f"data.{stray[0]}: this does not apply to {source} data; remove it")


def _load_file(path: Path, spec: DataSpec, available_bytes: int) -> Dataset:
    from throughput.data import duck, libsvm, plain_text

    try:
        if not stat.S_ISREG((status := path.stat()).st_mode):
            raise InputError("this is not a regular file; name one file")
        with path.open("rb") as file:
            magic = file.read(4)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{reason} (looked for {path.absolute()})") from None
    if path.suffix.lower() in (".xls", ".xlsx", ".ods"):
        raise InputError("spreadsheets are not read; save the sheet as CSV")
    require_memory("the file", status.st_size, available_bytes, plain_text.SAMPLE_REMEDY)

    with TemporaryDirectory(prefix="throughput-") as name:
        scratch = Path(name)
        if spec.format == "parquet" or (spec.format is None and magic == b"PAR1"):
            _check_keys(spec, "Parquet")
            return duck.read_parquet(path, scratch, spec, available_bytes)
        text = scratch / "data.txt"
        plain_text.copy_as_utf8(path, text, spec, available_bytes)
        if spec.format == "libsvm" or (spec.format is None and libsvm.looks_like_libsvm(text)):
            _check_keys(spec, "libsvm")
            return libsvm.read_libsvm(text, spec)
        return duck.read_delimited(text, spec, available_bytes)
