"""The settings that a program has given to its libraries, and its working folder.

They are read in the caller, which is the process that the user started, so that a fit in a worker
behaves as it would there. A layout is this package's choice of each worker's threads and GPU.
"""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from throughput.state.caught_warnings import CallersFilters
from throughput.state.process_wide import ProcessWide

# The libraries that keep their settings for each thread, behind `get_config` and `config_context`.
_CONFIGURED = ("sklearn", "xgboost")
# Of xgboost's, the threads and the GPU's allocator belong to the layout.
_LAYOUTS_OWN = ("nthread", "use_cuda_async_pool")

_without_autologging = ProcessWide()


class Settings:
    """The settings of the calling thread when this was made, to be put in force in a worker.

    `filters` are its warning filters. `is_seeded` says that the program has called
    `np.random.seed`.
    """

    def __init__(self) -> None:
        self.filters = CallersFilters()
        self._configs = {name: _config_of(name) for name in _CONFIGURED if name in sys.modules}
        self._numpy_errors = sys.modules["numpy"].geterr() if "numpy" in sys.modules else None
        self.is_seeded = "numpy" in sys.modules and _is_numpy_seeded()
        self._recursion_limit = sys.getrecursionlimit()
        self._pandas_options = _pandas_options() if "pandas" in sys.modules else {}
        self._mlflow_run = _mlflow_run() if "mlflow" in sys.modules else None
        self._folder: Path | None = None
        with suppress(OSError):  # It may have been deleted.
            self._folder = Path.cwd()

    def apply_to_process(self) -> None:
        """Apply the settings that belong to a whole process, in a worker that runs nothing else."""
        sys.setrecursionlimit(self._recursion_limit)
        if self._folder and self._folder.is_dir():  # Another host may lack it.
            os.chdir(self._folder)
        if "pandas" in sys.modules:
            for name, value in self._pandas_options.items():
                with suppress(Exception), warnings.catch_warnings(action="ignore"):
                    sys.modules["pandas"].set_option(name, value)

    def join_mlflow_run(self, imports_mlflow: bool) -> None:
        """Make the caller's MLflow run the active one here, so that nested runs have their parent.

        `imports_mlflow` says that the work will use MLflow, even if it is not loaded here yet.
        """
        if self._mlflow_run and (imports_mlflow or "mlflow" in sys.modules):
            tracking_uri, run_id = self._mlflow_run
            mlflow = import_module("mlflow")
            mlflow.set_tracking_uri(tracking_uri)
            if run_id and not mlflow.active_run():
                mlflow.start_run(run_id)

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Apply the settings that libraries keep for each thread, until the block ends."""
        with ExitStack() as stack:
            for name, config in self._configs.items():
                if name in sys.modules and _config_of(name) != config:
                    stack.enter_context(sys.modules[name].config_context(**config))
            if self._numpy_errors:
                stack.enter_context(import_module("numpy").errstate(**self._numpy_errors))
            yield


def without_autologging() -> AbstractContextManager[None]:
    """Return a context in which MLflow logs no run for each fit, as in scikit-learn's searches.

    The switch is the whole process's, so it stays off until the last thread has left the context.
    """
    autologging = sys.modules.get("mlflow.utils.autologging_utils")
    if autologging:
        return _without_autologging.held(autologging.disable_autologging)
    return nullcontext()


def _is_numpy_seeded() -> bool:
    from throughput.state.seeds import is_numpy_seeded  # It imports NumPy.

    return is_numpy_seeded()


def _config_of(library: str) -> dict[str, Any]:
    """Return a loaded library's configuration, without the settings that a layout decides."""
    config = sys.modules[library].get_config()
    return {name: value for name, value in config.items() if name not in _LAYOUTS_OWN}


def _pandas_options() -> dict[str, Any]:
    """Return the options of pandas that can change a result, and not only how a frame is shown."""
    groups = vars(sys.modules["pandas"].options)["d"]  # pandas keeps them in nested dicts.
    return {
        f"{group}.{name}": value
        for group in ("compute", "future", "mode")
        for name, value in groups.get(group, {}).items()
    }


def _mlflow_run() -> tuple[str, str | None]:
    """Return MLflow's tracking URI, and the id of its active run if there is one."""
    mlflow = sys.modules["mlflow"]
    run = mlflow.active_run()
    run_id = run.info.run_id if run else None
    return mlflow.get_tracking_uri(), run_id
