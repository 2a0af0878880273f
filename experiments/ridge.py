"""A `function` workload: ridge regression on a bootstrap sample, seeded by the model's index."""

import numpy as np


def setup(job):
    """Run once in each worker, off the clock. What it returns is `job.state` in every fit."""
    return job.params["penalty"] * np.eye(job.X.shape[1])


def fit(job):
    """Train one model, and return its R² on the rows that it didn't see."""
    rows = np.random.default_rng(job.index).integers(len(job.y), size=len(job.y))
    X, y = job.X[rows], job.y[rows]
    weights = np.linalg.solve(X.T @ X + job.state, X.T @ y)
    unseen = np.setdiff1d(np.arange(len(job.y)), rows)
    errors = job.X[unseen] @ weights - job.y[unseen]
    return 1 - errors.var() / job.y[unseen].var()
