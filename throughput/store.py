"""The run folder: `manifest.json`, written once, and `trials.jsonl`, which is only appended to.

A run is what one command measured or trained. Its manifest's type gives its kind: timed layouts
(`grid` or `tune`), an imported table, a sweep of real models, or a cluster with a run for each
host. Each kind has its own type of record, one to a line.
"""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

import msgspec
from msgspec.structs import replace

from throughput.errors import InputError, MeasurementError
from throughput.migrations import upgrade_records
from throughput.records.run import (
    FORMAT,
    Changed,
    ClusterManifest,
    ClusterWarning,
    ImportedManifest,
    Manifest,
    Reported,
    SweepManifest,
    SweepRecord,
)
from throughput.records.trial import Trial

MANIFEST = "manifest.json"
TRIALS = "trials.jsonl"
MODELS = "models.bin"
REPORTS = Path("reports")
_MANIFEST_DRAFT = f"{MANIFEST}.part"
_LOCK = ".lock"
# The modes that keep all but the owner out.
_PRIVATE_FOLDER = 0o700
_PRIVATE_FILE = 0o600
_MAX_STEM_LENGTH = 50

AnyManifest = Manifest | ImportedManifest | SweepManifest | ClusterManifest
SomeManifest = TypeVar("SomeManifest", bound=AnyManifest)
_RECORD_TYPES: dict[type, Any] = {
    Manifest: Trial,
    ImportedManifest: Reported,
    SweepManifest: SweepRecord,
    ClusterManifest: ClusterWarning,
}


class _Versioned(msgspec.Struct):
    """The one field of a manifest that every format has, whatever else it holds."""

    format: int


def read_run(folder: Path) -> tuple[Manifest, list[Trial]]:
    """Return the manifest and the trials of a run that this program measured on one host."""
    return _read_run_of_kind(folder, Manifest)


def _read_run_of_kind(folder: Path, kind: type[SomeManifest]) -> tuple[SomeManifest, list[Any]]:
    """Return a run's manifest and records, or refuse a run that has another kind of manifest."""
    manifest, records = read_any_run(folder)
    if isinstance(manifest, kind):
        return manifest, records
    if isinstance(manifest, ClusterManifest) and kind is Manifest:
        raise InputError(f"{folder}: this run is of a cluster; give its --scheduler")

    problems: dict[type, str] = {
        Manifest: "was not made by `grid`",
        SweepManifest: "was not made by `sweep`",
    }
    problem = problems.get(kind, "is not of a cluster")
    raise InputError(f"{folder}: this run {problem}; choose another --out")


def read_any_run(folder: Path) -> tuple[AnyManifest, list[Any]]:
    """Return the manifest and the records of a run of any kind and any released format.

    A last line that a crash cut off is left out. A sweep's manifest is as its resumes have left it.
    """
    manifest_json = _read_run_file(folder, MANIFEST)
    *lines, _cut_off = _read_run_file(folder, TRIALS).split(b"\n")

    manifest = _decode_manifest(folder, manifest_json)
    records = _decode_records(folder, manifest, lines)
    records = upgrade_records(manifest, records)

    if isinstance(manifest, SweepManifest):
        for record in records:
            if isinstance(record, Changed):
                manifest = manifest_after(manifest, record)
    return manifest, records


def _read_run_file(folder: Path, name: str) -> bytes:
    try:
        return (folder / name).read_bytes()
    except OSError as error:
        raise InputError(
            f"{folder}: not a run ({name}: {error.strerror}); give a run's or a sweep's folder"
        ) from None


def _decode_manifest(folder: Path, content: bytes) -> AnyManifest:
    """Decode a manifest of any kind. One from a newer release is refused."""
    try:
        run_format = msgspec.json.decode(content, type=_Versioned).format
        if run_format > FORMAT:
            raise InputError(
                f"{folder}: this run has format {run_format}, and this version reads up to "
                f"{FORMAT}; upgrade model-throughput"
            )
        manifest: AnyManifest = msgspec.json.decode(content, type=AnyManifest)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _damage_error(folder, MANIFEST, error) from None
    return manifest


def _decode_records(folder: Path, manifest: AnyManifest, lines: list[bytes]) -> list[Any]:
    """Decode the lines of `trials.jsonl` as the records that go with this kind of manifest."""
    # `tune`, which has a budget, measures layouts that its manifest does not list.
    listed_cells = None
    if isinstance(manifest, Manifest) and not manifest.budget_seconds:
        listed_cells = set(manifest.experiment.cells)

    decoder = msgspec.json.Decoder(_RECORD_TYPES[type(manifest)])
    records = []
    for number, line in enumerate(lines, start=1):
        try:
            record = decoder.decode(line)
            if listed_cells is not None and record.cell not in listed_cells:
                raise msgspec.DecodeError("a trial of some other experiment")
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise _damage_error(folder, f"{TRIALS}, line {number}", error) from None
        records.append(record)
    return records


def _damage_error(folder: Path, where: str, error: Exception) -> InputError:
    return InputError(f"{folder}: the run is damaged ({where}: {error})")


def manifest_after(manifest: SweepManifest, change: Changed) -> SweepManifest:
    """Return a sweep's manifest with the wider `[sweep]` and the code that a resume recorded.

    The manifest's file is never rewritten, so such a change is stored as a record. The earlier
    `[sweep]` is kept in `narrower_sweeps`, since the stored candidates' numbers depend on it.
    """
    experiment = manifest.about.experiment
    if experiment.sweep and experiment.sweep != change.sweep:
        narrower = (*experiment.narrower_sweeps, experiment.sweep)
        experiment = replace(experiment, sweep=change.sweep, narrower_sweeps=narrower)

    fingerprint = change.workload_fingerprint
    about = replace(manifest.about, experiment=experiment, workload_fingerprint=fingerprint)
    return replace(manifest, about=about)


class RunWriter:
    """Writes a run's manifest and records. `write_run` makes one, and holds the folder's lock."""

    def __init__(self, folder: Path, trials_file: BinaryIO) -> None:
        self.folder = folder
        self._file = trials_file

    @property
    def begun(self) -> bool:
        """Whether the manifest has been written, which makes the folder a run."""
        return (self.folder / MANIFEST).exists()

    def begin(self, manifest: AnyManifest) -> None:
        """Write the manifest, and wait until it is on disk."""
        with self.writing(), replacing(self.folder / MANIFEST) as file:
            file.write(msgspec.json.format(msgspec.json.encode(manifest), indent=1) + b"\n")
            file.flush()
            os.fsync(file.fileno())

    def resume(self, kind: type[SomeManifest]) -> tuple[SomeManifest, list[Any]] | None:
        """Return the run's manifest and records so far, or None if it has not begun.

        A half-written last line is cut off, so that the next record starts a line of its own.
        """
        if not self.begun:
            return None
        stored = _read_run_of_kind(self.folder, kind)
        with self.writing():
            last_newline = (self.folder / TRIALS).read_bytes().rfind(b"\n")
            self._file.truncate(last_newline + 1)
        return stored

    def append(self, *records: msgspec.Struct) -> None:
        """Add a line for each record to `trials.jsonl`, and wait until they are on disk."""
        unwritten = msgspec.json.Encoder().encode_lines(records)
        with self.writing():
            while unwritten:  # A disk that is filling up takes part of a write before it refuses.
                written_bytes = self._file.write(unwritten)
                unwritten = unwritten[written_bytes:]
            os.fsync(self._file.fileno())

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turn the block's failure to write any of the run's files into a `MeasurementError`."""
        try:
            yield
        except OSError as error:
            raise MeasurementError(f"can't write to {self.folder}: {error.strerror}") from None


@contextmanager
def write_run(out: str | os.PathLike[str] | None, name: str, resume: bool) -> Iterator[RunWriter]:
    """Lock a run's folder, and yield its writer.

    Without `out`, the folder is the next default one for the experiment's `name` or, to resume, the
    latest. If the block ends before the manifest is written, nothing is left.
    """
    folder = Path(out) if out else None
    if resume and folder is None:
        folder = latest_run(name)

    with ExitStack() as stack:
        try:
            is_new_folder = folder is None or not folder.exists()
            folder = folder or new_folder(name)
            folder.mkdir(_PRIVATE_FOLDER, parents=True, exist_ok=True)
            _require_usable(folder, resume)
            # A run can hold secrets and the user's data. Some file systems have no modes to set.
            with suppress(PermissionError):
                folder.chmod(_PRIVATE_FOLDER)
            stack.enter_context(_locked(folder))
            _require_usable(folder, resume)  # The lock's last holder may just have begun a run.
            trials_file = stack.enter_context(open_private(folder / TRIALS, "ab", buffering=0))
        except OSError as error:
            raise InputError(
                f"{error.filename}: {error.strerror}; choose another folder with --out"
            ) from None

        writer = RunWriter(folder, trials_file)
        try:
            yield writer
        finally:
            if not writer.begun:
                with suppress(OSError):
                    trials_file.close()  # Windows can't remove a file that is open.
                    for file_name in (_MANIFEST_DRAFT, TRIALS):
                        (folder / file_name).unlink(missing_ok=True)
                    with suppress(PermissionError):  # On Windows, the lock removes its own file.
                        (folder / _LOCK).unlink(missing_ok=True)
                    stack.close()
                    if is_new_folder:
                        folder.rmdir()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a private file to write, which takes the place of `path` only once it is whole."""
    draft = path.with_name(f"{path.name}.part")
    try:
        with open_private(draft, "wb") as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def open_private(path: Path, mode: str, buffering: int = -1) -> BinaryIO:
    """Open a binary file that, if it is new, only its owner can read."""
    opener = partial(os.open, mode=_PRIVATE_FILE)
    return cast(BinaryIO, open(path, mode, buffering, opener=opener))


def host_folder(cluster: Path, host: str) -> Path:
    """Return the folder of one host's run, within the folder of a cluster's run."""
    return cluster / "hosts" / re.sub(r"[^\w.-]", "_", host)


def host_folders(cluster: Path) -> list[Path]:
    """Return the folder of each host whose run has begun, within a cluster's run."""
    return sorted(path.parent for path in cluster.glob(f"hosts/*/{MANIFEST}"))


def latest_run(name: str) -> Path:
    """Return the default folder that was last given to an experiment of this name."""
    numbers = _used_numbers(name)
    if not numbers:
        raise InputError(f"there is no run of {name} in {REPORTS}/ to resume; name it with --out")
    return REPORTS / f"{_folder_stem(name)}-{max(numbers)}"


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Hold a run folder's lock during the block. If another command has it, refuse at once."""
    import filelock  # Reading a run needs no lock, and this is slow to import.

    # Where a file system has no `flock`, as Lustre may not, the file's presence is the lock.
    lock_file = folder.resolve() / _LOCK
    lock = filelock.FileLock(lock_file, timeout=0, mode=_PRIVATE_FILE, thread_local=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"{folder}: another command is writing this run; wait for it, or choose another --out"
        ) from None
    except OSError as error:
        raise InputError(
            f"{folder}: can't lock the run ({error.strerror}); "
            "choose a folder on a local disk with --out"
        ) from None
    try:
        yield
    finally:
        lock.release()


def _require_usable(folder: Path, resume: bool) -> None:
    """Refuse a folder that holds other files, or a run that is not to be resumed."""
    if (folder / MANIFEST).exists():
        if not resume:
            raise InputError(
                f"{folder}: a run is already here; choose another --out, or finish an interrupted "
                "`grid` or `sweep` with --resume"
            )
    elif not all(_is_leftover(path) for path in folder.iterdir()):
        raise InputError(f"{folder}: this folder holds other files; choose a new one with --out")


def _is_leftover(path: Path) -> bool:
    """Whether a file is one that a command leaves if it is killed before its run begins."""
    if path.name == TRIALS:
        return path.stat().st_size == 0
    return path.name in (_MANIFEST_DRAFT, _LOCK)


def new_folder(name: str) -> Path:
    """Make and return an experiment's next default folder, such as `reports/NAME-3`."""
    REPORTS.mkdir(exist_ok=True)
    numbers = count(max(_used_numbers(name), default=0) + 1)
    while True:
        folder = REPORTS / f"{_folder_stem(name)}-{next(numbers)}"
        with suppress(FileExistsError):  # Another command took the number first.
            folder.mkdir(_PRIVATE_FOLDER)
            return folder


def _folder_stem(name: str) -> str:
    """Return an experiment's name in a form that is safe in a folder's name."""
    return re.sub(r"\W+", "-", name).strip("-")[:_MAX_STEM_LENGTH] or "run"


def _used_numbers(name: str) -> list[int]:
    """Return the numbers of the default folders that an experiment of this name already has."""
    prefix = f"{_folder_stem(name)}-"
    endings = (path.name.removeprefix(prefix) for path in REPORTS.glob(f"{prefix}*"))
    return [int(ending) for ending in endings if ending.isdecimal()]
