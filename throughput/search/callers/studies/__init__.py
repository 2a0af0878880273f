"""Optuna: `optimize`, whose study stays in the caller, and the race of a cross-validated trial."""
