"""Works as a client of a Dask cluster that belongs to the user."""
