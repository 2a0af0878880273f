"""Reads a user's text file, compressed or not, in pieces that each end with a line."""

import io
import json
import lzma
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import BadZipFile, ZipFile

from fsspec.compression import compr
from fsspec.utils import infer_compression

from throughput.data.dataset import require_memory
from throughput.data.remedies import Setting, UnclearData
from throughput.errors import InputError
from throughput.records.experiment import DataSpec

SAMPLE_REMEDY = "use a sample of its rows"
# The typed columns, the matrix and its shuffled copy are all held for a moment.
PEAK_BYTES_PER_CELL = 20
MAX_LINE_CHARACTERS = 2**21
_PIECE_CHARACTERS = 2**18
_COUNTED_CHARACTERS = 2**13


def read_text(path: Path, spec: DataSpec, available_bytes: float) -> Iterator[str]:
    """Yield a file's text after `spec.skip_rows` lines, in pieces that each end with a line.

    The file is refused as soon as the part read shows that its table won't fit `available_bytes`.
    `spec` is the user's `[data]` settings.
    """
    try:
        with path.open("rb") as stored, _unpacked(stored, path.name) as content:
            # This gives the encoding of a byte-order mark, and otherwise UTF-8.
            encoding = spec.encoding or json.detect_encoding(content.peek(4))
            text = io.TextIOWrapper(content, encoding)
            for _ in range(spec.skip_rows):
                text.readline(MAX_LINE_CHARACTERS)

            needed_so_far = 0.0
            while piece := text.read(_PIECE_CHARACTERS):
                last_line_start = piece.rfind("\n") + 1
                piece += text.readline(MAX_LINE_CHARACTERS)
                if "\0" in piece:
                    raise UnicodeError("it holds NUL characters")
                if len(piece) - last_line_start > MAX_LINE_CHARACTERS:
                    raise InputError("a line is longer than 2 MB; check that this is a table")

                needed_so_far += len(piece) + PEAK_BYTES_PER_CELL * _likely_cells(piece)
                # Scale by the share of the stored file that has been read, which allows for
                # compression.
                needed_in_all = needed_so_far * path.stat().st_size / stored.tell()
                require_memory("the file", needed_in_all, available_bytes, SAMPLE_REMEDY)
                yield piece.removeprefix("\ufeff")
    except UnicodeError as error:
        western = Setting("encoding", "cp1252")
        raise UnclearData(
            f"this is not text in {spec.encoding or 'UTF-8'} ({error}); save it as CSV in UTF-8, "
            f"or name its encoding, as in {western} for Western European Windows; if it is "
            "compressed, its name must end in .gz, .bz2, .xz or .zip",
            [western],
        ) from None
    except LookupError:
        raise InputError(f'encoding: "{spec.encoding}" is not known; try "cp1252"') from None
    except (OSError, EOFError, RuntimeError, lzma.LZMAError, zlib.error, BadZipFile) as error:
        raise InputError(
            f"the file can't be read to its end ({error}); check that it is whole, and that its "
            "name says how it is compressed"
        ) from None


def _likely_cells(piece: str) -> float:
    """Estimate how many cells a piece of text has, from the commonest separator at its start."""
    start = piece[:_COUNTED_CHARACTERS]
    separators = max(start.count(separator) for separator in ",;\t|\n")
    return separators * len(piece) / len(start)


def _unpacked(stored: BinaryIO, name: str) -> Any:
    """Return a binary stream of an open file's content, decompressed as the file's name says."""
    compression = infer_compression(name)
    if compression != "zip":
        return compr[compression](stored, mode="rb")

    # fsspec would take an archive's first member in silence. macOS adds hidden ones.
    folder_or_hidden = r"/$|(^|/)\."
    entries = ZipFile(stored).namelist()
    members = [entry for entry in entries if not re.search(folder_or_hidden, entry)]
    if len(members) != 1:
        raise InputError(f"the archive holds {len(members)} files; unpack it, and name one of them")
    return compr["zip"](stored, mode="rb", filename=members[0])
