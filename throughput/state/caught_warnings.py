"""Applies the caller's warning filters in a worker, and brings the fits' warnings back.

The caller is the process that the user started. A layout is this package's choice of workers and
threads, by which it sets a model's `n_jobs`.
"""

import pickle
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from throughput.state import pickling
from throughput.state.process_wide import ProcessWide

# scikit-learn warns of some `n_jobs` that the layout has set, and the user has not.
LAYOUT_WARNING = "'n_jobs' has no effect"
# It gives this one when its threads have crossed, and left the process's filters empty.
_EMPTY_FILTERS_WARNING = "`sklearn.utils.parallel.delayed` should be used with"


class CaughtWarning(NamedTuple):
    """A warning. Its category is pickled, since the other side may be unable to import it."""

    message: str
    category_name: str
    category: bytes
    filename: str
    line: int


class CallersFilters:
    """The warning filters as they were when this was made, to be applied in another process.

    A filter that can't be pickled, or loaded there, is left out.
    """

    def __init__(self) -> None:
        self._filters = []
        for entry in warnings.filters:
            with suppress(Exception):
                self._filters.append(pickling.dumps(entry))
        self._loaded: list[Any] | None = None

    @contextmanager
    def in_force(self) -> Iterator[list[CaughtWarning]]:
        """Apply the filters, and yield the list in which this thread's warnings are collected."""
        if self._loaded is None:
            loaded = [_load_or_none(pickled) for pickled in self._filters]
            self._loaded = [entry for entry in loaded if entry]
        with _catching(self._loaded) as caught:
            yield caught


# The state of `warnings` is the whole process's, and a worker may have several threads.
_callers_filters = ProcessWide()
# The warnings of each thread that is catching them, by its identity.
_caught_by_thread: dict[int, list[CaughtWarning]] = {}


@contextmanager
def _catching(filters: list[Any]) -> Iterator[list[CaughtWarning]]:
    """Collect the warnings of this thread that pass the filters. Other threads' are shown."""
    # The first thread to get here installs the filters, and the last to leave removes them.
    with _callers_filters.held(partial(_collecting, filters)):
        caught: list[CaughtWarning] = []
        _caught_by_thread[threading.get_ident()] = caught
        try:
            yield caught
        finally:
            del _caught_by_thread[threading.get_ident()]


@contextmanager
def _collecting(filters: list[Any]) -> Iterator[None]:
    """Give the whole process these filters, and a `showwarning` that collects warnings."""
    with warnings.catch_warnings():
        warnings.filters = list(filters)
        warnings.filterwarnings("ignore", LAYOUT_WARNING)
        warnings.showwarning = _collector(warnings.showwarning)
        yield


def forget_caught() -> None:
    """Drop this thread's warnings so far, since the work that gave them is to be done again."""
    _caught_by_thread.get(threading.get_ident(), []).clear()


def show(caught: Iterable[CaughtWarning]) -> None:
    """Show warnings in the caller. They have passed its filters already."""
    for record in caught:
        category = _load_or_none(record.category) or UserWarning
        try:
            warning = category(record.message)
        except TypeError:  # It takes other arguments.
            warning = record.message
        warnings.showwarning(warning, category, record.filename, record.line)


def _collector(show_others: Any) -> Any:
    """Make a `showwarning` that adds each warning to its thread's list.

    The warnings of a thread that is not catching any go to `show_others`.
    """

    def collect(message: Any, category: type, filename: str, line: int, *rest: Any) -> None:
        caught = _caught_by_thread.get(threading.get_ident())
        if caught is None:
            show_others(message, category, filename, line, *rest)
        elif not str(message).startswith(_EMPTY_FILTERS_WARNING):
            pickled = pickling.dumps(category)
            caught.append(CaughtWarning(str(message), category.__name__, pickled, filename, line))

    return collect


def _load_or_none(pickled: bytes) -> Any:
    """Unpickle a filter or a category, or return None if this process lacks what it needs."""
    with suppress(Exception):
        return pickle.loads(pickled)
    return None


@contextmanager
def guarding_warning_filters() -> Iterator[None]:
    """Guard the warning filters while scikit-learn runs on threads that the user did not ask for.

    Each of its threads empties the process's filters and puts them back. They may cross, and it
    then leaves the filters empty and warns of that.
    """
    caught: list[warnings.WarningMessage] = []
    try:
        with warnings.catch_warnings(record=True) as caught:
            yield
    finally:
        for warning in caught:
            if not str(warning.message).startswith(_EMPTY_FILTERS_WARNING):
                warnings.warn_explicit(
                    warning.message, warning.category, warning.filename, warning.lineno
                )
