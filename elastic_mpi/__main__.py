"""`python -m elastic_mpi` is the `elastic-mpi` command."""

from elastic_mpi.cli.main import main

if __name__ == "__main__":
    main()
