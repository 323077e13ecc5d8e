"""No-op tasks a second through mpi4py.futures. Run with `mpirun python -m mpi4py.futures`."""

import sys
import time

from mpi4py.futures import MPIPoolExecutor

from benchmarks.tasks import no_op

if __name__ == "__main__":
    count = int(sys.argv[1])
    with MPIPoolExecutor() as executor:
        list(executor.map(no_op, range(100)))
        start = time.monotonic()
        assert list(executor.map(no_op, range(count))) == list(range(count))
        print(count / (time.monotonic() - start))
