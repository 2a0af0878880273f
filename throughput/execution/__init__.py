"""Real processes: the host with its Dask scheduler, the launchers, and the placed workers."""
