"""The errors that end a command with a message instead of a traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class InputError(ValueError):
    """Something that the user gave is wrong. The message says where, what, and what to do."""


class MeasurementError(RuntimeError):
    """The measurement itself broke down, through no fault of a model. The run can be resumed."""


@contextmanager
def located(where: object) -> Iterator[None]:
    """Put a file's or a key's name before the message of any InputError from the block."""
    try:
        yield
    except InputError as error:
        error.args = (f"{where}: {error}",)
        raise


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
