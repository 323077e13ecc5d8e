"""`elastic-mpi map`: one command, run for each row of a table."""
