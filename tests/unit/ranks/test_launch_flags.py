import sys

import pytest

from elastic_mpi.launch.flags import adapt
from elastic_mpi.site.mpi.launchers import Launcher


def added(kind, arguments="", **environment):
    command = ["launcher", *arguments.split()]
    argv, _ = adapt(kind, command, environment)
    assert argv[len(argv) - len(command) + 1 :] == command[1:]
    return " ".join(argv[1 : len(argv) - len(command) + 1])


@pytest.mark.parametrize("kind", [Launcher.OPEN_MPI_4, Launcher.OPEN_MPI_5])
def test_open_mpi_is_unbound_unless_the_user_has_chosen_a_binding(kind):
    assert "--bind-to none" in added(kind, "-n 4 --map-by node")
    for choice in ("--bind-to core", "-bind-to numa", "--map-by slot:PE=4", "--rankfile ranks"):
        assert "--bind-to" not in added(kind, choice)
    assert "--bind-to" not in added(kind, OMPI_MCA_hwloc_base_binding_policy="core")


def test_srun_is_unbound_only_for_threads_that_were_given_no_cpus():
    assert added(Launcher.SRUN, "elastic-mpi --nthreads=4") == "--cpu-bind=none"
    assert added(Launcher.SRUN, "elastic-mpi --nthreads 1") == ""
    assert added(Launcher.SRUN, "-c4 elastic-mpi --nthreads 4") == ""
    assert added(Launcher.SRUN, "elastic-mpi --nthreads 4", SLURM_CPUS_PER_TASK="4") == ""


def test_an_unknown_launcher_gets_no_flags():
    assert added(Launcher.UNKNOWN, "-n 4") == ""


def test_the_users_variables_win():
    own = {"SLURM_JOB_ID": "1", "PRTE_MCA_prte_launch_agent": "mine"}
    assert adapt(Launcher.OPEN_MPI_5, ["mpirun"], own)[1].items() >= own.items()


def test_the_daemon_is_shielded_even_if_pythons_path_has_a_space(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/my env/python")
    _, environment = adapt(Launcher.OPEN_MPI_4, ["mpirun"], {"SLURM_JOB_ID": "1"})
    assert environment["OMPI_MCA_orte_launch_agent"] == "env --block-signal=TERM,USR1,USR2 orted"
