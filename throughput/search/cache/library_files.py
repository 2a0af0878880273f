"""Hashes a library's files, since a checkout or an edited package keeps its version.

The hash is part of each cache key. `Unkeyable` means that there can be no key, and so no caching.
"""

import base64
import csv
import hashlib
import os
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

import psutil

from throughput.errors import Unkeyable

_DISTRIBUTIONS = {"imblearn": "imbalanced_learn", "sklearn": "scikit_learn"}
_CODE_SUFFIXES = (".py", ".so", ".pyd", ".dll", ".dylib")
# An installer may write a few files just after its list of them, and the start of a process is
# known only to the second.
_SLACK_SECONDS = 2


def library_digest(package: str) -> str:
    """Hash a library's version as it is loaded, and the content of each of its files of code.

    The installer has listed each file's hash, so only those that are newer than its list are read.
    Raise Unkeyable if one has changed since this process began, as it may not be the code that
    runs.
    """
    module = import_module(package)
    folder = Path(module.__file__ or "").parent
    listed_hashes, installed_at = _listed_hashes(folder)
    started_at = psutil.Process().create_time()

    digest = hashlib.sha256(str(module.__version__).encode())
    for name, file in sorted(_code_files(folder, package), key=lambda pair: pair[0]):
        changed_at = file.stat().st_mtime
        if name in listed_hashes and changed_at <= installed_at + _SLACK_SECONDS:
            file_hash = listed_hashes[name]
        elif changed_at > started_at + _SLACK_SECONDS:
            raise Unkeyable(f"{name} has changed since this process began")
        else:
            file_hash = _hash_as_listed(Path(file))
        digest.update(f"{name} {file_hash}\n".encode())
    return digest.hexdigest()


def _listed_hashes(folder: Path) -> tuple[dict[str, str], float]:
    """Return the hashes in a package's RECORD by their files, and when that was written.

    A package with no RECORD has no hashes, and a time of 0.
    """
    distribution = _DISTRIBUTIONS.get(folder.name, folder.name)
    for record in folder.parent.glob(f"{distribution}-*.dist-info/RECORD"):
        rows = csv.reader(record.read_text(encoding="utf-8").splitlines())
        hashes = {row[0]: row[1] for row in rows if len(row) > 1 and row[1]}
        return hashes, record.stat().st_mtime
    return {}, 0


def _code_files(folder: Path, name: str) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield each file of code under a folder, but for tests, with its path as RECORD has it.

    `name` is the folder's own path in that form.
    """
    for entry in list(os.scandir(folder)):
        if entry.name.endswith(_CODE_SUFFIXES):
            yield f"{name}/{entry.name}", entry
        elif entry.name not in ("__pycache__", "tests") and entry.is_dir():
            yield from _code_files(Path(entry), f"{name}/{entry.name}")


def _hash_as_listed(path: Path) -> str:
    """Hash a file, in the form that RECORD uses."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    return "sha256=" + base64.urlsafe_b64encode(digest).decode().rstrip("=")
