"""Works as a guest on a Dask cluster that belongs to the user."""
