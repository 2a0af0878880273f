"""Works as a cluster on a Dask cluster that belongs to the user."""
