"""What the user has told joblib: `n_jobs`, and any `parallel_config` around the call."""

import joblib
from joblib.parallel import LokyBackend, get_active_backend


def joblib_is_configured() -> bool:
    """Whether the user has chosen a backend or a number of jobs, or this is inside a `Parallel`."""
    backend, n_jobs = get_active_backend()
    return type(backend) is not LokyBackend or is_inside_parallel() or n_jobs is not None


def is_inside_parallel() -> bool:
    """Whether this code was called by a job of a `joblib.Parallel`."""
    backend, _ = get_active_backend()
    return bool(backend.nesting_level)


def configured_jobs(n_jobs: int | None) -> int:
    """Return how many jobs joblib would run at once, or 0 if the user has not configured it."""
    if not joblib_is_configured():
        return 0
    return int(joblib.effective_n_jobs(n_jobs))


def cpus_for(n_jobs: int | None) -> int | None:
    """Return the number of CPUs that an `n_jobs` allows, or None for all of them."""
    if n_jobs in (None, -1):
        return None
    return int(joblib.effective_n_jobs(n_jobs))
