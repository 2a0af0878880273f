"""Processes on this machine: the supervisor with its Dask scheduler, fork servers and workers."""
