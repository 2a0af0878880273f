"""The Pipeline that a sweep trains and saves, and predictions from it.

Saved models name the classes in `encoder`, `encoding` and `targets`, so those must stay where they
are. Those of format 2 look for the classes of `encoding` in `encoder`, which imports them.
"""
