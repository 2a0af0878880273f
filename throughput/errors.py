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
_MAX_SUGGESTIONS = 3
_MAX_CHOICES_LISTED = 20
_MAX_MESSAGE_CHARACTERS = 2000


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
        """Pickle as a plain `InputError`, since another process needs only the message."""
        return InputError, self.args


class NeedsCaller(InputError):
    """The work must run in the calling process, as workers would give another result.

    The message names the cause.
    """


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
        """Return the failure that an exception stands for.

        `where` is added to both texts, unless the exception already carries a failure.
        """
        if isinstance(error, ProcessError):
            return error.failure
        return cls(describe(error) + where, type(error).__name__ + where)

    @classmethod
    def with_output(cls, cause: str, output: str) -> "Failure":
        """Return a process's failure, with the end of its `output` quoted in the reason only."""
        reason = f"{cause}; its output ends: {output}" if output else cause
        return cls(reason, cause)

    def prefixed(self, words: str) -> "Failure":
        """Return this failure with `words`, which must hold no secret, before both texts."""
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
    """Whether a write failed on a full disk, a disk quota or a limit on a file's size."""
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def working_folder() -> Path:
    """Return the current folder, or raise `InputError` if it has been deleted."""
    try:
        return Path.cwd()
    except FileNotFoundError:
        raise InputError("the working folder has been deleted; change to another") from None


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return the end of a message about an unknown word: its near matches, or the choices."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    typed = word.lower()

    matches = get_close_matches(typed, by_lower_case, n=_MAX_SUGGESTIONS, cutoff=0.7)
    if not matches and len(word) > 2:
        completions = [name for name in by_lower_case if name.startswith(typed)]
        matches = completions[:_MAX_SUGGESTIONS]
    if matches:
        quoted = [f'"{by_lower_case[name]}"' for name in matches]
        return f"did you mean {' or '.join(quoted)}?"

    names = list(by_lower_case.values())
    ellipsis = ", ..." if len(names) > _MAX_CHOICES_LISTED else ""
    return f"choose from {', '.join(names[:_MAX_CHOICES_LISTED])}{ellipsis}"


def describe(error: BaseException) -> str:
    """Return an exception as a short text, without the native stack that xgboost appends."""
    message = str(error).split("Stack trace:")[0].strip()[:_MAX_MESSAGE_CHARACTERS]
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

    number = -status
    name = next((member.name for member in signal.Signals if member == number), f"signal {number}")
    hint = _SIGNAL_HINTS.get(name) or signal.strsignal(number)
    return f"was killed by {name} ({str(hint).lower()})"


def tail(file: IO[bytes], max_bytes: int = 800) -> str:
    """Return the end of a process's output."""
    length = file.seek(0, os.SEEK_END)
    file.seek(max(0, length - max_bytes))
    return file.read().decode(errors="replace").strip()
