"""In the coordinator: Dask's scheduler, and the parts that change what it does."""
