"""The errors that end a command with a message, and descriptions of why a model failed."""

import errno
import os
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import IO, NamedTuple

_SIGNAL_HINTS = {"SIGKILL": "perhaps for lack of memory"}
# On Windows, a process that crashes exits with the code of its exception. Those begin here.
_FIRST_EXCEPTION_CODE = 0xC0000000
_EXCEPTION_NAMES = {
    0xC0000005: "an access violation",
    0xC0000017: "a lack of memory",
    0xC00000FD: "a stack overflow",
    0xC0000135: "a missing DLL",
    0xC000013A: "Ctrl-C",
    0xC0000409: "an abort",
}


class InputError(ValueError):
    """Something that the user gave is wrong. The message says where, what, and what to do.

    Examples
    --------
    >>> import throughput
    >>> throughput.Layout(workers=0)
    Traceback (most recent call last):
    throughput.errors.InputError: 0x1: workers and threads must each be at least 1
    """


class ParameterError(InputError):
    """One parameter of a model is wrong, and `name` says which."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"params.{name}: {problem}")
        self.name = name

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Another process needs only the message."""
        return InputError, self.args


class NeedsCaller(InputError):
    """Workers would not give what the caller's own process gives. The message names the cause."""


class Unkeyable(Exception):
    """Something that a fit depends on can't be hashed for the cache. The message says what."""


class MeasurementError(RuntimeError):
    """The measurement itself broke down, through no fault of a model. The run can be resumed."""


class Failure(NamedTuple):
    """Why a model or a process failed.

    `reason` is the whole account. `cause` is the part of it that holds no message or output of the
    user's code, and so no secret.
    """

    reason: str
    cause: str

    @classmethod
    def plain(cls, text: str) -> "Failure":
        """Return a failure that is described in this package's own words alone."""
        return cls(text, text)

    @classmethod
    def of(cls, error: BaseException, where: str = "") -> "Failure":
        if isinstance(error, ProcessError):
            return error.failure
        return cls(describe(error) + where, type(error).__name__ + where)

    @classmethod
    def with_output(cls, cause: str, output: str) -> "Failure":
        return cls(f"{cause}; its output ends: {output}" if output else cause, cause)

    def after(self, words: str) -> "Failure":
        """Put some words of this package's own before both texts."""
        return Failure(f"{words} {self.reason}", f"{words} {self.cause}")


class ProcessError(Exception):
    """Another process ended too soon, or did not do its job."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure

    def __str__(self) -> str:
        return self.failure.reason


@contextmanager
def located(where: object, joint: str = ": ") -> Iterator[None]:
    """Put a file's or a key's name before the message of any InputError from the block."""
    try:
        yield
    except InputError as error:
        error.args = (f"{where}{joint}{error}",)
        raise


def is_out_of_space(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def working_folder() -> Path:
    try:
        return Path.cwd()
    except FileNotFoundError:
        raise InputError("the working folder has been deleted; change to another") from None


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return the end of a message about an unknown word: its near matches, or the choices."""
    by_lower = {choice.lower(): choice for choice in choices}
    longer = [name for name in by_lower if len(word) > 2 and name.startswith(word.lower())]
    if near := get_close_matches(word.lower(), by_lower, n=3, cutoff=0.7) or longer[:3]:
        return "did you mean " + " or ".join(f'"{by_lower[name]}"' for name in near) + "?"
    names = list(by_lower.values())
    return "choose from " + ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")


def describe(error: BaseException) -> str:
    """Return an exception as a short text, without the native stack that xgboost appends."""
    message = str(error).split("Stack trace:")[0].strip()[:2000]
    message = message.encode(errors="backslashreplace").decode()  # A file name may not be text.
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def is_abnormal_exit(status: int) -> bool:
    """Whether a signal or a crash ended a process, and not its own choice."""
    return status < 0 or status >= _FIRST_EXCEPTION_CODE


def describe_exit(status: int) -> str:
    """Finish the sentence "The process ...", given a status in the form that `subprocess` uses."""
    if status >= _FIRST_EXCEPTION_CODE:
        return f"was ended by {_EXCEPTION_NAMES.get(status, 'an exception')} (0x{status:X})"
    if status >= 0:
        return f"exited with status {status}"
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    hint = _SIGNAL_HINTS.get(name) or signal.strsignal(-status)
    return f"was killed by {name} ({str(hint).lower()})"


def tail(file: IO[bytes], max_bytes: int = 800) -> str:
    """Return the end of a process's output."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - max_bytes))
    return file.read().decode(errors="replace").strip()
