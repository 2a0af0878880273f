"""A model for each group of rows, for `PerGroup` and for a sweep with `by`.

A task has one group in the place of a candidate, and carries that group's rows.
"""
