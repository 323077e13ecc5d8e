"""In any process: how Dask's servers listen and connect."""
