"""What the engine uses of Dask's internals, and whether the installed Dask has it."""
