"""The environment variables that tasks see."""

from elastic_mpi.site.processes import environment


def test_tasks_see_the_job_but_not_the_launcher():
    names = ["PMI_FD", "PMIX_RANK", "OMPI_COMM_WORLD_SIZE", "SLURM_PROCID", "SLURM_JOB_ID", "PATH"]
    assert environment.launcher_variables(dict.fromkeys(names, "")) == names[:4]


def test_blas_threads_share_the_ranks_cpus_unless_the_user_has_chosen():
    assert set(environment.blas_threads({}, cpus=8, nthreads=2).values()) == {"4"}
    assert set(environment.blas_threads({"OMP_NUM_THREADS": "3"}, cpus=8, nthreads=8).values()) == {
        "3"
    }
