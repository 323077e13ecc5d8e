"""In a worker: Dask's worker, and what it does around each task."""
