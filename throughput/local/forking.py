"""Forks the caller, so that a worker has its modules, values and data as they are.

A forked process has only the thread that forked it. It hangs if it waits for any other, or for a
lock that another held. So `fork_hazard` must find nothing before each fork.

The caller is the process that the user started. Known libraries are those whose use of threads is
understood, such as NumPy, scikit-learn and xgboost. `References.packages` are the other installed
packages that some code uses.
"""

import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from types import FrameType
from typing import IO, Any, NoReturn

from throughput.local.children import send_output_to
from throughput.machine.environment import OVERRULED_VARIABLES, THREAD_COUNT_VARIABLES
from throughput.machine.thread_pools import stop_openmp_threads
from throughput.state.libraries import package_of
from throughput.state.references import References
from throughput.system import PROCESSES
from throughput.system.processes import ProcessGroup

# These packages' threads serve a notebook, a progress bar or a test runner, and never a fit.
_HELPER_PACKAGES = {"IPython", "debugpy", "execnet", "ipykernel", "pydevd", "tqdm"}
# A thread whose innermost call is one of these is waiting, and is inside no library.
_WAITING_CALLS = {
    ("concurrent.futures.thread", "_worker"),
    ("selectors", "select"),
    ("threading", "_wait_for_tstate_lock"),
    ("threading", "join"),
    ("threading", "wait"),
}
# Arrow's allocator handles a fork by itself, and ZeroMQ's threads serve only a notebook.
_HARMLESS_NATIVE_THREADS = ("jemalloc_bg_thd", "ZMQbg/")
# Importing polars, as CatBoost does, starts this one. It only deletes the files of large queries.
_POLARS_CLEANER = "polars-ooc-"
# These installed packages keep no connection of their own.
_WITHOUT_CONNECTIONS = {"catboost", "imblearn", "optuna", "polars", "pyarrow", "tqdm"}

# The caller's streams, which a worker must never flush by letting go of them.
_callers_streams: list[Any] = []


def fork_hazard(references: References) -> str | None:
    """Say why a process forked now could hang or do harm, or return None if it is safe.

    `references` are those of the code that it would run. Known libraries use no thread but OpenMP's
    and OpenBLAS's, which are stopped for a fork, and Arrow's, which it starts anew. Any other code
    might use any thread that the caller has.
    """
    if not PROCESSES.can_fork:
        return "this system can't fork"
    # These bind or limit a library's threads as it loads, and so would overrule a worker's CPUs.
    binding_variables = (os.environ.keys() & OVERRULED_VARIABLES) - set(THREAD_COUNT_VARIABLES)
    if binding_variables:
        return f"{min(binding_variables)} is set"

    thread = _python_thread_in_the_way(may_wait=references.is_library_code)
    if thread:
        return f"the thread {thread} is running"
    if any(name.startswith("cuda") for name in PROCESSES.native_threads()):
        return "CUDA is in use"

    has_stopped_openmp = stop_openmp_threads()
    may_use_any_thread = not references.is_library_code or not has_stopped_openmp
    harmless: tuple[str, ...] = _HARMLESS_NATIVE_THREADS
    if "polars" not in references.packages:
        harmless += (_POLARS_CLEANER,)
    if may_use_any_thread:
        thread = PROCESSES.lasting_native_thread(harmless)
        if thread:
            return f"a library has a thread of its own ({thread})"

    # A forked worker is cut off from the caller's sockets, so such a connection would break.
    other_packages = references.packages - _WITHOUT_CONNECTIONS
    if other_packages and PROCESSES.has_connections():
        return f"{min(other_packages)} may have a connection open"
    return None


def fork_worker(
    serve: Callable[[Connection], None], log: IO[bytes], kept: list[IO[bytes]]
) -> tuple[ProcessGroup, Connection]:
    """Fork a process that calls `serve`, and return it with the caller's end of its connection.

    Its output goes to `log`. Of the caller's open files it shares only those in `kept`.
    """
    ends: Any = Pipe()  # On Windows they have another type.
    connection, workers_end = ends

    def run() -> NoReturn:
        gc.freeze()  # Or the collector would write to, and so copy, every object's page.
        sys.settrace(None)  # The caller's debugger or tracer must not follow the worker.
        signal.set_wakeup_fd(-1)  # Or the worker's signals would wake the caller's event loop.
        PROCESSES.detach_files([workers_end.fileno(), *(file.fileno() for file in kept)])
        send_output_to(log, log)
        _open_own_streams()
        try:
            serve(workers_end)
        except (EOFError, ConnectionError):
            pass  # The caller has gone.
        except BaseException:
            sys.__excepthook__(*sys.exc_info())
            os._exit(1)
        os._exit(0)

    PROCESSES.flush_c_output()  # Or each worker would print it again.
    with workers_end:
        return PROCESSES.fork_group(run), connection


def _python_thread_in_the_way(may_wait: bool) -> str | None:
    """Name a Python thread that makes a fork unsafe, or return None if there is none.

    This thread and helpers' threads are harmless. With `may_wait`, so is one that only waits.
    """
    threads = {thread.ident: thread for thread in threading.enumerate()}
    for ident, frame in sys._current_frames().items():
        thread = threads.get(ident)
        if ident == threading.get_ident() or _is_helper(thread, frame):
            continue
        innermost_call = (frame.f_globals.get("__name__"), frame.f_code.co_name)
        if not may_wait or innermost_call not in _WAITING_CALLS:
            return repr(thread.name if thread else ident)
    return None


def _is_helper(thread: threading.Thread | None, frame: FrameType | None) -> bool:
    """Whether a thread serves a notebook, a progress bar or a test runner.

    A thread belongs to the package of its class, or else of the function that it began in. `frame`
    is its innermost one.
    """
    if thread is threading.main_thread():
        return False  # In a notebook it runs the user's cells.
    package = package_of(type(thread).__module__)
    if package not in _HELPER_PACKAGES:
        while frame:
            module = frame.f_globals.get("__name__")
            if module != "threading":
                package = package_of(module)
            frame = frame.f_back
    return package in _HELPER_PACKAGES


def _open_own_streams() -> None:
    """Give a forked worker its own stdout and stderr, in logging's handlers too.

    The caller's streams may lead to a notebook, or hold text that the caller has yet to print.
    """
    old_stdout = sys.stdout
    old_stderr = sys.stderr
    _callers_streams.extend([old_stdout, old_stderr])
    options: dict[str, Any] = {"encoding": "utf-8", "errors": "backslashreplace", "closefd": False}
    sys.stdout = open(1, "w", **options)  # noqa: SIM115
    sys.stderr = open(2, "w", buffering=1, **options)  # noqa: SIM115

    replacements = {id(old_stdout): sys.stdout, id(old_stderr): sys.stderr}
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        for handler in getattr(logger, "handlers", ()):
            old_stream = vars(handler).get("stream")
            if id(old_stream) in replacements:
                handler.stream = replacements[id(old_stream)]
