"""`elastic-mpi launch`: the wrapper that runs in the batch shell."""
