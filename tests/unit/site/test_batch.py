import pytest

from elastic_mpi.site.jobs.batch import (
    Allocation,
    BatchJob,
    current_allocation,
    current_job,
    submitted_at,
)
from elastic_mpi.site.jobs.node_grants import Grant, grant_on, read_grants
from elastic_mpi.site.mpi.launchers import how_to_get_mpi
from elastic_mpi.site.processes import environment

GIB = 2**30


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"JOB_CPUS_PER_NODE": "72(x2),36"}, Allocation("7/0", 180, None)),
        ({"JOB_CPUS_PER_NODE": "4", "RESTART_COUNT": "2"}, Allocation("7/2", 4, None)),
        ({"JOB_START_TIME": "1790000000"}, Allocation("7/0", 0, 1_790_000_000)),
        ({"JOB_START_TIME": "Unknown"}, Allocation("7/0", 0, None)),
    ],
)
def test_an_allocation_is_read_from_the_jobs_environment(monkeypatch, variables, expected):
    assert current_allocation() is None
    for name, value in {"JOB_ID": "7", **variables}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert current_allocation() == expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"PBS_JOBID": "12[3].server"}, BatchJob("12[3].server", "pbs")),
        ({"LSB_JOBID": "12", "LSB_JOBINDEX": "0"}, BatchJob("12", "lsf")),
        ({"LSB_JOBID": "12", "LSB_JOBINDEX": "3"}, BatchJob("12[3]", "lsf")),
        ({"FLUX_JOB_ID": "f2Xk9"}, BatchJob("f2Xk9", "flux")),
        ({"JOB_ID": "12", "NSLOTS": "2", "SGE_TASK_ID": "undefined"}, BatchJob("12", "sge")),
        ({"JOB_ID": "12", "NSLOTS": "2", "SGE_TASK_ID": "3"}, BatchJob("12.3", "sge")),
        ({"JOB_ID": "of-a-build-server"}, None),
    ],
)
def test_the_job_of_each_batch_system(variables, expected):
    assert current_job(variables) == expected


def test_pbs_is_asked_what_each_node_has(stand_in):
    stand_in(
        "qstat",
        r"printf 'Welcome\nJob Id: 1.s\n    exec_vnode = (n1[0]:ncpus=4:mem=4194304kb+n1[1]:ncp"
        r"\n\tus=2:mem=2gb)+(n2:ncpus=8)+(n2:ncpus=8)\n    Hold_Types = n\n'",
    )
    grants = read_grants({"PBS_JOBID": "1.s", "NCPUS": "6"})
    assert grant_on("n1.cluster", grants) == Grant(6, 6 * GIB)
    assert grant_on("N2", grants) == Grant(16, 0)


@pytest.mark.parametrize(
    ("variables", "listed", "expected"),
    [
        ({"PBS_JOBID": "1", "NCPUS": "1"}, "n1.x\nn1.x\nn1.x\nn2.x\n", [3, 1, 1]),
        ({"PBS_JOBID": "1", "NCPUS": "8"}, "n1\nn1\nn2\n", [8, 8, 8]),
        ({"LSB_JOBID": "1", "LSB_MCPU_HOSTS": "n1 1 n2 4 n1 2 "}, "", [3, 4, 0]),
        ({"JOB_ID": "1", "NSLOTS": "6"}, "n1.x 2 a@n1 X\nn2 1 a@n2 X\nn2 3 b@n2 X\n", [2, 4, 0]),
        ({"JOB_ID": "1", "NSLOTS": "2"}, "", [2, 2, 2]),
    ],
)
def test_the_slots_on_each_node(stand_in, tmp_path, variables, listed, expected):
    stand_in("qstat", "exit 1")
    (hosts := tmp_path / "hosts").write_text(listed)
    grants = read_grants({"PBS_NODEFILE": str(hosts), "PE_HOSTFILE": str(hosts), **variables})
    assert [grant_on(host, grants).cpus for host in ("n1", "n2", "n3")] == expected


@pytest.mark.parametrize(("chosen", "expected"), [("128", "1"), ("4", "4")])
def test_the_thread_count_that_pbs_sets_is_not_the_users_wish(chosen, expected):
    job = {"PBS_JOBID": "1", "NCPUS": "128", "OMP_NUM_THREADS": chosen}
    threads = environment.blas_threads(job, cpus=1, nthreads=1)
    assert threads == dict.fromkeys(environment.THREAD_COUNTS, expected)


def test_tasks_keep_what_describes_the_site_and_lose_what_makes_a_rank():
    kept = ["SLURM_CONF_SERVER", "SLURM_GPUS_ON_NODE", "OMPI_CC", "OMPI_CXXFLAGS", "FLUX_URI"]
    kept += ["PALS_LOCAL_RANKID", "FLUX_TASK_LOCAL_ID", "OMPI_COMM_WORLD_LOCAL_RANK"]
    lost = ["PALS_APID", "PALS_RANKID", "FLUX_JOB_ID", "FLUX_TASK_RANK", "FLUX_PMI_LIBRARY_PATH"]
    assert environment.launcher_variables(dict.fromkeys(kept + lost, "")) == lost


@pytest.mark.parametrize(("sacct", "expected"), [("echo 100; echo 900", 100), ("exit 1", 0)])
def test_a_requeued_job_was_submitted_when_it_first_was(stand_in, sacct, expected):
    stand_in("squeue", r"printf '| Notice |\n900\037\n'")
    stand_in("sacct", sacct)
    assert submitted_at(BatchJob("7", "slurm")) == 900
    assert submitted_at(current_job({"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": "1"})) == expected


def test_a_cray_is_not_told_to_install_an_mpi(monkeypatch):
    assert "pip install" in how_to_get_mpi()
    monkeypatch.setenv("CRAYPE_VERSION", "2.7.30")
    assert "cray-mpich-abi" in how_to_get_mpi() and "pip" not in how_to_get_mpi()
