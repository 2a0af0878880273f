"""Trains real models.

- `engine/` runs tasks. Its driver chooses a backend, and feeds it from a source.
- `training/` is what a task of an estimator does, and the work that tasks can share.
- `cache/` keeps scores and models from one search to the next.
- `callers/` are what users ask for: the search classes, groups, Optuna studies and sweeps.
"""
