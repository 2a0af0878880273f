"""The run folder: `manifest.json`, written once, and `trials.jsonl`, which is only appended to."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, reduce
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
_UNFINISHED, _LOCK = f"{MANIFEST}.part", ".lock"

AnyManifest = Manifest | ImportedManifest | SweepManifest | ClusterManifest
M = TypeVar("M", bound=AnyManifest)
_RECORDS: dict[type, Any] = {
    Manifest: Trial,
    ImportedManifest: Reported,
    SweepManifest: SweepRecord,
    ClusterManifest: ClusterWarning,
}


class _Versioned(msgspec.Struct):
    format: int


def read_run(folder: Path) -> tuple[Manifest, list[Trial]]:
    """Read a run that this program measured."""
    return _of_kind(folder, Manifest)


def _of_kind(folder: Path, kind: type[M]) -> tuple[M, list[Any]]:
    manifest, records = read_any_run(folder)
    if isinstance(manifest, kind):
        return manifest, records
    if isinstance(manifest, ClusterManifest) and kind is Manifest:
        raise InputError(f"{folder}: this run is of a cluster; give its --scheduler")
    made: dict[type, str] = {
        Manifest: "was not made by `grid`",
        SweepManifest: "was not made by `sweep`",
    }
    problem = made.get(kind, "is not of a cluster")
    raise InputError(f"{folder}: this run {problem}; choose another --out")


def read_any_run(folder: Path) -> tuple[AnyManifest, list[Any]]:
    """Read a run's manifest and records. A last line that a crash cut off never finished."""
    where = MANIFEST
    try:
        content = (folder / MANIFEST).read_bytes()
        where = TRIALS
        *lines, _torn = (folder / TRIALS).read_bytes().split(b"\n")
    except OSError as error:
        raise InputError(
            f"{folder}: not a run ({where}: {error.strerror}); give a run's or a sweep's folder"
        ) from None
    where = MANIFEST
    try:
        if (found := msgspec.json.decode(content, type=_Versioned).format) > FORMAT:
            raise InputError(
                f"{folder}: this run has format {found}, and this version reads up to {FORMAT}; "
                "upgrade model-throughput"
            )
        manifest: AnyManifest = msgspec.json.decode(content, type=AnyManifest)
        is_grid = isinstance(manifest, Manifest) and not manifest.budget_seconds
        cells = set(manifest.experiment.cells) if isinstance(manifest, Manifest) else set()
        decoder, trials = msgspec.json.Decoder(_RECORDS[type(manifest)]), []
        for number, line in enumerate(lines, start=1):
            where = f"{TRIALS}, line {number}"
            trials.append(record := decoder.decode(line))
            if is_grid and record.cell not in cells:
                raise msgspec.DecodeError("a trial of some other experiment")
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{folder}: the run is damaged ({where}: {error})") from None
    trials = upgrade_records(manifest, trials)
    if isinstance(manifest, SweepManifest):
        manifest = reduce(changed_by, (own for own in trials if isinstance(own, Changed)), manifest)
    return manifest, trials


def changed_by(manifest: SweepManifest, change: Changed) -> SweepManifest:
    """Return a sweep's manifest as a resume has left it."""
    experiment = manifest.about.experiment
    if experiment.sweep and experiment.sweep != change.sweep:
        narrower = (*experiment.narrower_sweeps, experiment.sweep)
        experiment = replace(experiment, sweep=change.sweep, narrower_sweeps=narrower)
    fingerprint = change.workload_fingerprint
    about = replace(manifest.about, experiment=experiment, workload_fingerprint=fingerprint)
    return replace(manifest, about=about)


class RunWriter:
    """The one process that may write a run. Every trial is on disk when `append` returns."""

    def __init__(self, folder: Path, trials_file: BinaryIO) -> None:
        self.folder = folder
        self._file = trials_file

    @property
    def begun(self) -> bool:
        return (self.folder / MANIFEST).exists()

    def begin(self, manifest: AnyManifest) -> None:
        with self.writing(), replacing(self.folder / MANIFEST) as file:
            file.write(msgspec.json.format(msgspec.json.encode(manifest), indent=1) + b"\n")
            file.flush()
            os.fsync(file.fileno())

    def resume(self, kind: type[M]) -> tuple[M, list[Any]] | None:
        """Return what the run already holds, if it has begun, and cut off a half-written line."""
        if not self.begun:
            return None
        stored = _of_kind(self.folder, kind)
        with self.writing():
            self._file.truncate((self.folder / TRIALS).read_bytes().rfind(b"\n") + 1)
        return stored

    def append(self, *records: msgspec.Struct) -> None:
        line = msgspec.json.Encoder().encode_lines(records)
        with self.writing():
            while line:  # A disk that is filling up takes part of a write before it refuses.
                line = line[self._file.write(line) :]
            os.fsync(self._file.fileno())

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turn a failure to write any of the run's files into a message."""
        try:
            yield
        except OSError as error:
            raise MeasurementError(f"can't write to {self.folder}: {error.strerror}") from None


@contextmanager
def write_run(out: str | os.PathLike[str] | None, name: str, resume: bool) -> Iterator[RunWriter]:
    """Claim a run folder. If the block ends before the manifest is written, nothing is left."""
    folder = Path(out) if out else None
    if resume:
        folder = folder or latest_run(name)
    with ExitStack() as stack:
        try:
            made = folder is None or not folder.exists()
            folder = folder or new_folder(name)
            folder.mkdir(0o700, parents=True, exist_ok=True)
            _check_contents(folder, resume)
            # A run can hold secrets and the user's data. Some file systems have no modes to set.
            with suppress(PermissionError):
                folder.chmod(0o700)
            stack.enter_context(_locked(folder))
            _check_contents(folder, resume)  # The lock's last holder may just have begun a run.
            file = stack.enter_context(open_private(folder / TRIALS, "ab", buffering=0))
        except OSError as error:
            raise InputError(
                f"{error.filename}: {error.strerror}; choose another folder with --out"
            ) from None
        writer = RunWriter(folder, file)
        try:
            yield writer
        finally:
            if not writer.begun:
                with suppress(OSError):
                    file.close()  # Windows can't remove a file that is open.
                    for own_file in (_UNFINISHED, TRIALS):
                        (folder / own_file).unlink(missing_ok=True)
                    with suppress(PermissionError):  # There, the lock removes its own file.
                        (folder / _LOCK).unlink(missing_ok=True)
                    stack.close()
                    if made:
                        folder.rmdir()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a private file under another name, so that it appears only once it is whole."""
    draft = path.with_name(f"{path.name}.part")
    try:
        with open_private(draft, "wb") as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def open_private(path: Path, mode: str, buffering: int = -1) -> BinaryIO:
    """Open a binary file that, if it is new, only its owner can read."""
    return cast(BinaryIO, open(path, mode, buffering, opener=partial(os.open, mode=0o600)))


def host_folder(cluster: Path, host: str) -> Path:
    return cluster / "hosts" / re.sub(r"[^\w.-]", "_", host)


def host_folders(cluster: Path) -> list[Path]:
    return sorted(path.parent for path in cluster.glob(f"hosts/*/{MANIFEST}"))


def latest_run(name: str) -> Path:
    """Return the default folder that was last given to an experiment of this name."""
    if not (numbers := _numbers(name)):
        raise InputError(f"there is no run of {name} in {REPORTS}/ to resume; name it with --out")
    return REPORTS / f"{_stem(name)}-{max(numbers)}"


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    import filelock  # Reading a run needs no lock, and this is slow to import.

    # Where a file system has no `flock`, as Lustre may not, the file's presence is the lock.
    lock = filelock.FileLock(folder.resolve() / _LOCK, timeout=0, mode=0o600, thread_local=False)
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


def _check_contents(folder: Path, resume: bool) -> None:
    if (folder / MANIFEST).exists():
        if not resume:
            raise InputError(
                f"{folder}: a run is already here; choose another --out, or finish an interrupted "
                "`grid` or `sweep` with --resume"
            )
    elif any(
        path.name not in (_UNFINISHED, _LOCK) and (path.name != TRIALS or path.stat().st_size)
        for path in folder.iterdir()
    ):
        raise InputError(f"{folder}: this folder holds other files; choose a new one with --out")


def new_folder(name: str) -> Path:
    """Make the next of the numbered default folders."""
    REPORTS.mkdir(exist_ok=True)
    numbers = count(max(_numbers(name), default=0) + 1)
    while True:
        with suppress(FileExistsError):  # Another command took the number first.
            (folder := REPORTS / f"{_stem(name)}-{next(numbers)}").mkdir(0o700)
            return folder


def _stem(name: str) -> str:
    return re.sub(r"\W+", "-", name).strip("-")[:50] or "run"


def _numbers(name: str) -> list[int]:
    endings = (
        path.name.removeprefix(f"{_stem(name)}-") for path in REPORTS.glob(f"{_stem(name)}-*")
    )
    return [int(ending) for ending in endings if ending.isdecimal()]
