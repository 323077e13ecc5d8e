"""Tests that bad input under a real launcher gets one message, no traceback and no hung rank."""

import socket
import sys

import pytest
from harness.pool import ELASTIC_MPI, mpirun

from elastic_mpi import __version__


def assert_refused(process, *words):
    assert process.wait() != 0
    lines = process.output.splitlines()
    # A test's flag may repeat one of the harness's, which adds a warning.
    (message,) = [line for line in lines if "elastic-mpi:" in line and "more than once" not in line]
    assert [word for word in words if word not in message] == []
    assert "Traceback" not in process.output


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--worker-options", "{nthreads: 2}"], ["--worker-options", "not JSON"]),
        (["--worker-class", "distributed.Wrker"], ["--worker-class", "Wrker"]),
        pytest.param(["--memory-limit", "lots"], ["'lots'", "4GB"], marks=pytest.mark.core),
        pytest.param(["--interface", "ib7"], ["'ib7'", "lo (127.0.0.1)"], marks=pytest.mark.core),
        (["--scheduler-file", "missing/s.json"], ["--scheduler-file", "does not exist"]),
        (["--nthread", "2"], ["--nthread", "--nthreads"]),
    ],
    ids=lambda words: words[0],
)
def test_a_bad_flag(pool, flags, words):
    assert_refused(pool.section("bad", 3, *flags, leads=True), *words)
    assert not pool.scheduler_file.exists()


def test_a_port_in_use(pool):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        section = pool.section("bad", 3, "--scheduler-port", port, leads=True)
        assert_refused(section, f"--scheduler-port {port} is in use")


def test_too_few_ranks(pool):
    assert_refused(pool.section("bad", 1, leads=True), "needs 2", "--inclusive-workers")


def test_one_rank_alone_has_bad_input(pool):
    command = [ELASTIC_MPI, *pool.flags, "--no-scheduler"]
    argv = [*mpirun(2), *command, ":", "-np", "1", *command, "--grace", "soon"]
    assert_refused(pool.processes.start("mixed", argv), "--grace 'soon'")


def test_a_launcher_that_leaves_every_rank_alone(pool):
    """Imitate `srun --mpi=none`, which numbers its tasks but gives MPI no way to find them."""
    first, second = (
        pool.processes.start(
            f"task-{number}",
            [ELASTIC_MPI, *pool.flags],
            {"SLURM_PROCID": str(number), "SLURM_STEP_NUM_TASKS": "2"},
        )
        for number in range(2)
    )
    assert_refused(first, "started 2 ranks", "--mpi=pmix")
    assert (second.wait(), second.output) == (2, "")


def test_a_job_script_with_crlf_line_ends(pool):
    script = pool.folder / "job.sh"
    launcher = " ".join(mpirun(2))
    script.write_bytes(f"{launcher} elastic-mpi --interface lo --no-scheduler\r\n".encode())
    assert_refused(pool.processes.start("job", ["bash", script]), "CRLF", "dos2unix")


def test_no_mpi_library(pool):
    section = pool.section("bad", 2, env={"MPI4PY_LIBMPI": "missing.so"})
    assert_refused(section, "MPI library", "mpich")


def test_a_misspelt_or_misplaced_command(processes):
    assert_refused(processes.start("typo", [ELASTIC_MPI, "staus"]), "Did you mean 'status'?")
    late = processes.start("late", [ELASTIC_MPI, "--scheduler-file", "s.json", "stop"])
    assert_refused(late, "goes before its flags")


def test_help_and_version_need_no_mpi(processes):
    no_mpi = {"MPI4PY_LIBMPI": "missing.so"}
    version = processes.run("version", [sys.executable, "-m", "elastic_mpi", "--version"], no_mpi)
    assert (version.code, version.output) == (0, f"elastic-mpi {__version__}\n")
    page = processes.run("help", [ELASTIC_MPI, "--help"], no_mpi).output
    assert all(part in page for part in ("Commands:", "Network:", "Workers:", "mpirun -np 56"))
