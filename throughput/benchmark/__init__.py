"""Timed trials: the policies of `grid`, `tune`, `compare` and `probe`, on one trial loop."""
