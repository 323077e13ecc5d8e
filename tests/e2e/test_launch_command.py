"""`elastic-mpi launch` outside Slurm. tests/slurm has it inside."""

import signal

import pytest
from harness.pool import ELASTIC_MPI, mpirun
from harness.slurm import JOBS
from harness.waiting import wait_until
from harness.warned_sweep import WarnedSweep

LAUNCH = [ELASTIC_MPI, "launch", "--"]


def launched(pool, *flags):
    section = [ELASTIC_MPI, *pool.flags, "--no-scheduler", "--nthreads", "1", *flags]
    return pool.processes.start("launch", [*LAUNCH, *mpirun(2), *section])


def test_the_pbs_script_drains_on_sigterm_and_knows_its_walltime(pool):
    pool.coordinator()
    (nodes := pool.folder / "nodes").write_text("localhost\nlocalhost\n")
    env = {"PBS_JOBID": "12.server", "PBS_NODEFILE": str(nodes), "PBS_O_WORKDIR": str(pool.folder)}
    env |= {"DASK_ELASTIC_MPI__INTERFACE": "lo", "DASK_ELASTIC_MPI__NTHREADS": "1"}
    env |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    env |= {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,vader", "HYDRA_IFACE": "lo"}
    job = pool.processes.start("pbs", ["bash", JOBS / "section-pbs.sh"], env)
    sweep = WarnedSweep(pool.client(workers=2), pool.folder, workers=2, tasks=2)
    section = pool.history().sections["job12"]
    assert section.ends_at - section.joined_at == pytest.approx(4 * 3600 - 120, abs=90)

    job.signal(signal.SIGTERM)
    sweep.check_each_ran_once()
    assert job.wait() == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_launch(pool, number):
    job = launched(pool)
    job.wait_for_output("does not exist")  # the ranks wait for their scheduler file
    job.signal(number)
    job.wait()
    wait_until(lambda: not job.family(), "the section to end")


@pytest.mark.core
def test_a_ranks_failure_is_the_jobs(pool):
    job = launched(pool, "--memory-limit", "lots")
    assert job.wait() != 0
    assert "--memory-limit 'lots'" in job.output


def test_a_missing_launcher_is_named(processes):
    job = processes.run("launch", [*LAUNCH, "mpirun.nowhere", "-n", "2", "true"])
    assert (job.code, "Cannot run 'mpirun.nowhere'" in job.output) == (2, True)
