"""One launch of ranks: MPI start-up, each rank's supervisor, and its worker process."""
