"""What any process needs to know of its machine: Linux, MPI, the batch job and its limits."""
