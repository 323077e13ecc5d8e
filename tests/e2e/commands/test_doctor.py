import os
import re

import pytest
from harness.pool import ELASTIC_MPI, mpirun

DOCTOR = [ELASTIC_MPI, "doctor", "--interface", "lo"]
TOO_MANY_THREADS = ["--nthreads", str(len(os.sched_getaffinity(0)) + 1)]
FEW_FILES = ["sh", "-c", 'ulimit -n 1000 && exec "$@"', "sh"]


def findings(doctor):
    rows = re.findall(r"^(ok|skipped|warning|problem) +(.+?)  ", doctor.output, re.M)
    assert len(rows) == len({check for _, check in rows})  # Each check appears once.
    return {check: level for level, check in rows}


def other_cloudpickle(folder):
    """Make an environment in which another version of a package seems to be installed."""
    record = folder / "site" / "cloudpickle-0.1.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Name: cloudpickle\nVersion: 0.1\n")
    return {"PYTHONPATH": str(record.parent)}


@pytest.mark.core
def test_under_mpirun_it_checks_the_launch_and_the_pool_and_speaks_once(pool):
    pool.coordinator()
    argv = [*FEW_FILES, *mpirun(3), *DOCTOR, *TOO_MANY_THREADS]

    doctor = pool.processes.run("doctor", argv, other_cloudpickle(pool.folder))

    assert doctor.code == 0
    assert "3 ranks of" in doctor.output
    found = findings(doctor)
    assert {found[check] for check in ("MPI", "interface", "coordinator", "key")} == {"ok"}
    assert {found[check] for check in ("binding", "versions", "open files")} == {"warning"}
    assert found.keys() >= {"scratch", "imports"}
    for words in ("--bind-to none", "cloudpickle 0.1 here", "ulimit -n"):
        assert doctor.output.count(words) == 1
    assert "\x1b" not in doctor.output


def test_alone_it_names_each_problem_and_its_fix(pool, tmp_path):
    pool.coordinator().kill_all()
    (tmp_path / "bin").mkdir()
    own = "HYDRA" if "-launcher" in mpirun(1) else "Open MPI"
    other = tmp_path / "bin" / "mpirun"
    other.write_text(f"#!/bin/sh\necho '{'Open MPI' if own == 'HYDRA' else 'HYDRA'} 4.1'\n")
    other.chmod(0o755)
    path = f"{other.parent}:{os.environ['PATH']}"
    env = {"PATH": path, "ELASTIC_MPI_KEY_FILE": str(tmp_path / "no-key")}
    flags = ["--interface", "ib9", "--local-directory", "/proc/scratch", "--worker-class", "a.B"]

    doctor = pool.cli("doctor", *flags, env=env)

    assert doctor.code == 1
    broken = {check for check, level in findings(doctor).items() if level == "problem"}
    assert broken == {"MPI", "flags", "interface", "coordinator", "key", "scratch"}
    for fix in ("first on the PATH", "lo (127.0.0.1)", "left its scheduler file", "no-key"):
        assert fix in doctor.output
    assert "Traceback" not in doctor.output


@pytest.mark.core
def test_it_survives_a_launcher_of_another_mpi(processes):
    hydra = {"MPI_LOCALNRANKS": "2", "PMI_RANK": "0", "PMI_SIZE": "2"}
    open_mpi = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}

    doctor = processes.run("doctor", DOCTOR, open_mpi if "-launcher" in mpirun(1) else hydra)

    assert doctor.code == 1
    assert re.search("mpi4py loads .*, but the launcher is", doctor.output)


def test_without_mpi_it_says_how_to_get_one_and_checks_the_rest(processes):
    doctor = processes.run("doctor", DOCTOR, {"MPI4PY_LIBMPI": "/missing/libmpi.so"})

    assert doctor.code == 1
    assert "pip install mpich" in doctor.output
    found = findings(doctor)
    assert (found["MPI"], found["coordinator"], found["interface"]) == ("problem", "skipped", "ok")


def test_the_cheap_checks_warn_once_at_every_start(pool):
    argv = [*FEW_FILES, *mpirun(2), ELASTIC_MPI, *pool.flags, "--no-scheduler", *TOO_MANY_THREADS]
    section = pool.processes.start("section", argv, other_cloudpickle(pool.folder))
    pool.coordinator()

    assert pool.cli("wait", "--workers", "2").code == 0
    assert pool.cli("stop").code == 0

    assert section.wait() == 0
    for words in ("--bind-to none", "cloudpickle 0.1 here", "ulimit -n"):
        assert section.output.count(words) == 1
