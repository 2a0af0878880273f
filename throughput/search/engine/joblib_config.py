"""What the user has told joblib: `n_jobs`, and any `parallel_config` around the call."""

import joblib
from joblib.parallel import LokyBackend, get_active_backend


def joblib_is_configured() -> bool:
    """Whether the user has chosen a backend or a number of jobs, or this is inside a `Parallel`."""
    backend, n_jobs = get_active_backend()
    return type(backend) is not LokyBackend or is_inside_parallel() or n_jobs is not None


def is_inside_parallel() -> bool:
    return bool(get_active_backend()[0].nesting_level)


def configured_jobs(n_jobs: int | None) -> int:
    """Return the jobs that joblib would run, or 0 if it is not configured."""
    return int(joblib.effective_n_jobs(n_jobs)) if joblib_is_configured() else 0


def cpus_for(n_jobs: int | None) -> int | None:
    """Return the CPUs that an `n_jobs` allows, or None for all."""
    return None if n_jobs in (None, -1) else int(joblib.effective_n_jobs(n_jobs))
