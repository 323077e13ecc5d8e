"""`elastic-mpi launch` outside Slurm. tests/slurm has it inside."""

import signal
import sys

import psutil
import pytest
from harness.pool import ELASTIC_MPI, mpirun
from harness.waiting import wait_until
from harness.warned_sweep import WarnedSweep

LAUNCH = [ELASTIC_MPI, "launch", "--"]


def launched(pool, *flags, wrapper=()):
    section = [ELASTIC_MPI, *pool.flags, "--no-scheduler", "--nthreads", "1", *flags]
    return pool.processes.start("launch", [*LAUNCH, *wrapper, *mpirun(2), *section])


WRAPPERS = {
    "none": None,
    "sh": ("/bin/sh", '"$@"\nexit $?'),
    "bash with a trap": ("/bin/bash", 'trap true EXIT\n(sh -c \'"$@"; exit $?\' sh "$@")'),
    "python": (sys.executable, "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))"),
}


def wrapper(stand_in, name):
    shell, body = WRAPPERS[name] or (None, None)
    return [stand_in("wrapper", body, shell)] if shell else []


@pytest.mark.core
@pytest.mark.launcher
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_warning_drains_the_section_through_any_wrapper(pool, stand_in, name):
    pool.coordinator()
    job = launched(pool, wrapper=wrapper(stand_in, name))
    sweep = WarnedSweep(pool.client(workers=2), pool.folder, workers=2, tasks=2)
    job.signal(signal.SIGTERM)
    sweep.check_each_ran_once()
    assert job.wait() == 0


def test_a_wrapper_that_dies_of_the_warning_does_not_end_the_job(pool, stand_in):
    pool.coordinator()
    job = launched(pool, wrapper=wrapper(stand_in, "sh"))
    sweep = WarnedSweep(pool.client(workers=2), pool.folder, workers=2, tasks=2)
    [shell] = psutil.Process(job.pid).children()
    shell.send_signal(signal.SIGUSR1)
    job.signal(signal.SIGUSR1)
    sweep.check_each_ran_once()
    assert job.wait() == 0


@pytest.mark.launcher
@pytest.mark.parametrize("name", ["none", "sh"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_launch(pool, stand_in, number, name):
    job = launched(pool, wrapper=wrapper(stand_in, name))
    job.wait_for_output("does not exist")  # The ranks wait for their scheduler file.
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


def test_a_preempted_job_is_requeued_after_a_failed_launch_and_despite_a_banner(
    processes, stand_in
):
    stand_in("srun", "exec cat")
    stand_in("squeue", r"printf '| Notice | a | b | c |\nRUNNING\03717\0371\0372\037\nBye\n'")
    stand_in("scontrol", 'echo "$@" > asked')
    assert processes.run("launch", [*LAUNCH, "true"], {"SLURM_JOB_ID": "7"}).code == 0
    assert (processes.folder / "asked").read_text() == "requeue 7\n"


def test_a_sentinel_that_cannot_start_is_no_warning(processes, stand_in):
    stand_in("srun", "echo 'srun: error: CPU binding outside of job step' >&2; exit 192")
    job = processes.start("launch", [*LAUNCH, "sleep", "60"], {"SLURM_JOB_ID": "7"})
    job.wait_for_output("to listen for preemption (srun: error: CPU binding outside")
    assert job.running and "drains" not in job.output
