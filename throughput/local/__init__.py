"""Real processes: the host with its Dask scheduler, the fork_servers, and the placed workers."""
