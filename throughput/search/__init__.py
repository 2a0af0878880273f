"""Trains real models: one engine, `run_search`, for both the search classes and `sweep`.

The engine takes tasks from a source (`sources/`) and runs them on a backend (`backends/`). One
task may answer for several candidates, where a strategy in `sharing/` knows that to be exact.
"""
