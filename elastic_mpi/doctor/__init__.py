"""What `elastic-mpi doctor` checks, beyond the cheap checks of every start."""
