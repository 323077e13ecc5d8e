"""Each task is an MPI program of two ranks.

elastic-mpi run mpi_tasks.py
"""

import sys

import dask
from distributed import Client

import elastic_mpi

# STEPS: integrates to find pi. It stands in for your own solver.
SOLVER = """
import sys
from mpi4py import MPI

world, steps = MPI.COMM_WORLD, int(sys.argv[1])
share = range(world.rank, steps, world.size)
pi = world.reduce(sum(4 / (1 + ((step + 0.5) / steps) ** 2) for step in share) / steps)
if world.rank == 0:
    print(f"{pi:.6f} from {steps} steps on {world.size} ranks")
"""


def solve(steps):
    argv = [sys.executable, "-c", SOLVER, str(steps)]
    return elastic_mpi.run_program(argv, capture_output=True, text=True, check=True).stdout


if __name__ == "__main__":
    with Client() as client:
        with dask.annotate(ranks=2):
            futures = client.map(solve, [10, 100, 1000])
        print(*client.gather(futures), sep="", end="")
