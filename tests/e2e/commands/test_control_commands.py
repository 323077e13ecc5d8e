"""Tests `wait`, `drain` and `stop`, as a job script uses them."""

from harness.pool import ELASTIC_MPI
from harness.slurm import JOBS


def test_a_job_script_waits_drains_and_stops(pool):
    folder = pool.folder / "mes données"
    folder.mkdir()
    pool.scheduler_file = folder / "pool file.json"
    pool.flags[1] = "~/mes données/pool file.json"
    home = {"HOME": str(pool.folder)}
    # An earlier run has left this file behind.
    pool.scheduler_file.write_text('{"address": "tcp://127.0.0.1:1"}')

    argv = [ELASTIC_MPI, "wait", *pool.flags[:2], "--workers", "2"]
    waiting = pool.processes.start("wait", argv, home)
    waiting.wait_for_output("waiting for the pool")
    coordinator = pool.coordinator(env=home)
    # Save the file as an editor on Windows would.
    text = pool.scheduler_file.read_text()
    pool.scheduler_file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    early = pool.section("early", 1, env=home)
    waiting.wait_for_output("waiting for 2 workers: 1 so far")
    late = pool.section("late", 1, env=home)
    assert waiting.wait() == 0

    unknown = pool.cli("drain", "erly")
    assert (unknown.code, "erly" in unknown.output) == (2, True)
    drained = pool.cli("drain", "early")
    assert (drained.code, drained.output) == (0, "Draining early.\n")
    assert early.wait() == 0
    assert late.running

    stopped = pool.cli("stop")
    assert (stopped.code, stopped.output) == (0, "The pool has stopped.\n")
    assert not pool.scheduler_file.exists()
    assert (coordinator.wait(), late.wait()) == (0, 0)


def test_with_no_pool_wait_gives_up_and_stop_releases_those_who_wait(pool):
    gave_up = pool.cli("wait", "--timeout", "0.2s")
    assert gave_up.code == 2
    assert f"{pool.scheduler_file} does not exist" in gave_up.output
    assert "No pool is running" in pool.cli("drain", "any").output

    waiting = pool.processes.start("wait", [ELASTIC_MPI, "wait", *pool.flags[:2]])
    waiting.wait_for_output("waiting for the pool")
    assert pool.cli("stop").code == 0
    assert waiting.wait() == 2
    assert "stopped during the wait" in waiting.output


def test_a_flag_that_is_given_twice_keeps_its_last_value_and_says_so(pool):
    coordinator = pool.coordinator("--nthreads", "4")
    section = pool.section("one", 2, "--nthreads", "3")
    assert set(pool.client(2).nthreads().values()) == {3}
    assert section.output.count("--nthreads is given more than once") == 1
    assert "--nthreads has no effect without --sbatch" in coordinator.output
    assert "No host is banned" in pool.cli("unban").output


def test_the_coordinators_job_script_ends_if_its_coordinator_cannot_start(pool):
    other = pool.coordinator()
    job = pool.processes.run("job", ["bash", JOBS / "coordinator.sh", "-c", "print('it ran')"])
    assert (job.code, "it ran" in job.output, other.running) == (2, False, True)
