"""The shipped scripts for PBS, LSF and Flux, in the environment and with the signals of each."""

import os
import signal
import socket

import psutil
import pytest
from harness.pool import mpirun
from harness.slurm import JOBS
from harness.warned_sweep import WarnedSweep

from elastic_mpi.core.history.departures import departure_of
from elastic_mpi.transport.scheduler_file import read_stop_marker

ON_LOOPBACK = {
    "DASK_ELASTIC_MPI__INTERFACE": "lo",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "HYDRA_IFACE": "lo",
    "HYDRA_LAUNCHER": "fork",
}


def environment_of(system, folder):
    (nodes := folder / "nodes").write_text("localhost\nlocalhost\n")
    return (
        ON_LOOPBACK
        | {
            "pbs": {
                "PBS_JOBID": "12.server",
                "PBS_NODEFILE": str(nodes),
                "PBS_O_WORKDIR": str(folder),
            }
            | {"NCPUS": "2", "OMP_NUM_THREADS": "2"},
            "lsf": {"LSB_JOBID": "12", "LSB_DJOB_NUMPROC": "2"}
            | {"LSB_MCPU_HOSTS": f"{socket.gethostname()} 2"},
            "flux": {"DASK_ELASTIC_MPI__NTHREADS": "1"},
        }[system]
    )


@pytest.mark.parametrize(
    ("system", "job_id", "warning"),
    [
        ("pbs", "12.server", signal.SIGTERM),
        ("lsf", "12", signal.SIGINT),
        ("flux", "f12", signal.SIGALRM),
    ],
)
def test_a_section_knows_its_job_and_drains_on_its_warning(
    pool, gate, stand_in, system, job_id, warning
):
    stand_in("qstat", "exit 1")
    ranks = " ".join(mpirun(2))
    stand_in("flux", f'shift 7; exec {ranks} env FLUX_JOB_ID=f12 "$@"')
    pool.coordinator()
    script = JOBS / f"section-{system}.sh"
    job = pool.processes.start(system, ["bash", script], environment_of(system, pool.folder))
    client = pool.client(workers=2)
    [section] = pool.history().sections.values()
    assert (section.job, set(client.nthreads().values())) == (job_id, {1})
    assert section.ends_at - section.joined_at == pytest.approx(4 * 3600 - 120, abs=90)
    if system != "flux":
        assert set(client.run(os.getenv, "OMP_NUM_THREADS").values()) == {"1"}

    sweep = WarnedSweep(client, pool.folder, workers=2, tasks=2)
    if system == "flux":
        for rank in client.run(os.getppid).values():
            psutil.Process(rank).send_signal(warning)
    else:
        job.signal_all(warning)
    sweep.check_each_ran_once()
    assert job.wait() == 0
    assert departure_of(pool.wait_for_state(section.id, "left")) == "drained"


def test_lsfs_sigint_does_not_stop_the_pool_for_good(pool):
    coordinator = pool.coordinator(env={"LSB_JOBID": "12"})
    coordinator.signal(signal.SIGINT)
    assert coordinator.wait() == 0
    assert read_stop_marker(pool.scheduler_file) is None
