"""The Pipeline that a sweep trains and saves, and predictions from it.

Saved models name the classes in `encoder`, `encoding` and `targets`, so those must stay where they
are. `throughput.migrations` lists the paths that older ones name.
"""
