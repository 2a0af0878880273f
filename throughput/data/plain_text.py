"""Rewrites a user's text file, compressed or not, as plain UTF-8 that any reader can take."""

import io
import lzma
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, BinaryIO
from zipfile import BadZipFile, ZipFile

from fsspec.compression import compr
from fsspec.utils import infer_compression

from throughput.data.dataset import require_memory
from throughput.errors import InputError
from throughput.records.experiment import DataSpec
from throughput.text import encoding_of

SAMPLE_REMEDY = "measure on a sample of its rows"
_CHUNK_BYTES = 2**20


def copy_as_utf8(source: Path, copy: Path, spec: DataSpec, available_bytes: int) -> None:
    """Write the text after `skip_rows` lines, with \\n at the end of each line."""
    try:
        encoding = spec.encoding or _detect_encoding(source, available_bytes)
        with _decompressed(source) as (_, content), copy.open("w", encoding="utf-8") as out:
            text = io.TextIOWrapper(content, encoding)
            for _line in islice(text, spec.skip_rows):
                pass
            head = text.read(_CHUNK_BYTES).removeprefix("\ufeff")
            if "\0" in head:
                raise UnicodeError("it holds NUL characters")
            out.write(head)
            shutil.copyfileobj(text, out, _CHUNK_BYTES)
    except UnicodeError as error:
        raise InputError(
            f"this is not text in the expected encoding ({error}); save it as CSV in UTF-8, "
            'or set its encoding, as in encoding = "utf-16-le"; if it is compressed, '
            "its name must end in .gz, .bz2, .xz or .zip"
        ) from None
    except LookupError:
        raise InputError(f'encoding: "{spec.encoding}" is not known; try "cp1252"') from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error, BadZipFile) as error:
        raise InputError(
            f"the file can't be read to its end ({error}); check that it is whole, and that its "
            "name says how it is compressed"
        ) from None


@contextmanager
def _decompressed(path: Path) -> Iterator[tuple[BinaryIO, IO[bytes]]]:
    compression = infer_compression(path.name)
    with path.open("rb") as raw:
        unpack = _only_member if compression == "zip" else compr[compression]
        with unpack(raw, mode="rb") as content:
            yield raw, content


def _only_member(raw: BinaryIO, mode: str) -> IO[bytes]:
    archive = ZipFile(raw)
    names = [name for name in archive.namelist() if not re.search(r"/$|(^|/)\.", name)]
    if len(names) != 1:
        raise InputError(f"the archive holds {len(names)} files; unpack it, and name one of them")
    try:
        return archive.open(names[0])
    except RuntimeError as error:  # It has a password, or an unusual compression.
        raise InputError(f"{error}; unpack the archive, and name the file") from None


def _detect_encoding(path: Path, available_bytes: int) -> str:
    """Judge by the first chunk that is not ASCII. Stop early if the file unpacks too big."""
    stored_bytes, unpacked_bytes = path.stat().st_size, 0
    with _decompressed(path) as (raw, content):
        while chunk := content.read(_CHUNK_BYTES):
            unpacked_bytes += len(chunk)
            projected_bytes = unpacked_bytes * stored_bytes / max(raw.tell(), 1)
            require_memory("the file", projected_bytes, available_bytes, SAMPLE_REMEDY)
            if not chunk.isascii():
                rest_of_line = b"" if b"\0" in chunk else content.readline(_CHUNK_BYTES)
                if encoding := encoding_of(chunk + rest_of_line):
                    return encoding
                raise UnicodeError("it is not UTF-8, UTF-16 or cp1252")
    return "utf-8"
