"""The benchmarks behind docs/performance.md. `python -m benchmarks` lists them.

A benchmark is a module with a click command named `command`, and a line in `catalog.py`. A file
named `*_child.py` is a script that a benchmark starts and measures. Its imports are part of what is
measured, so a child imports only what its side needs, and no `__init__.py` imports anything.
"""
