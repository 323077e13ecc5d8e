"""Open MPI starts and ends with Slurm's barrier. One that lets ranks through early crashes them."""

import os
import shlex
import sys

import dask
import pytest
from harness import programs
from harness.slurm import JOBS, has_namespaces, is_open_mpi
from harness.waiting import TIMEOUT

pytestmark = [pytest.mark.slurm, pytest.mark.slow, pytest.mark.core]

# Only at the barrier that ends MPI can a program make a rank late.
ONE_IS_LATE = """
import os, time
from mpi4py import MPI
if late := MPI.COMM_WORLD.rank:
    time.sleep(1)
    os.mkdir("arrived")
MPI.Finalize()
if not late:
    print("waited" if os.path.exists("arrived") else "went on")
"""
PROGRAM = [sys.executable, "-c", ONE_IS_LATE]
SPREAD = ["--nodes=2", "--ntasks-per-node=1"]


@pytest.fixture(autouse=True)
def pmix_on_two_nodes():
    if not (is_open_mpi() and has_namespaces()):
        pytest.skip("this needs Open MPI, and root to give each node a name")


def test_ranks_under_launch_wait_for_those_on_another_node(slurm):
    line = shlex.join(["elastic-mpi", "launch", "--", "srun", *PROGRAM])
    job = slurm.sbatch(*SPREAD, f"--wrap=exec {line}")
    slurm.wait_for(job, "COMPLETED")
    assert "waited" in slurm.log(job).splitlines()


def test_so_do_those_of_a_tasks_program_whatever_started_its_section(slurm, pool):
    pool.coordinator()
    slurm.sbatch(*SPREAD, JOBS / "section-srun.sh")
    client = pool.client(workers=2)
    client.run(lambda: os.environ.pop("SLURM_PMIX_FENCE", None))  # A plain srun does not set it.
    with dask.annotate(ranks=2):
        task = client.submit(programs.run, PROGRAM, cwd=pool.folder)
    assert task.result(TIMEOUT) == (0, "waited")
