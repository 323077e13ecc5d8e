import os
import shutil
import socket
import time

import pytest
from harness.slurm import JOBS, call, has_namespaces
from harness.waiting import wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

SECTION = JOBS / "section-mpirun.sh"
LIVE = "PENDING,RUNNING"


def in_state(pool, state):
    return [job for job in pool.history().jobs.values() if job.state == state]


def wait_for_jobs(pool, state, number):
    def reached():
        return jobs if len(jobs := in_state(pool, state)) == number else None

    return wait_until(reached, f"{number} jobs to be {state}")


def test_the_fleet_stays_filled_counts_a_requeue_once_and_cancels_only_its_own(slurm, pool):
    bystander = slurm.sbatch("--hold", "--wrap=true")
    coordinator = pool.coordinator("--sbatch", JOBS / "section-requeue.sh", "--sections", "2")
    first, second = wait_for_jobs(pool, "active", 2)
    slurm.scancel(first.job)
    wait_until(lambda: len(slurm.jobs()) == 3, "a replacement")
    wait_for_jobs(pool, "active", 2)

    slurm.wait_for(slurm.preempt_all(), "RUNNING")
    wait_for_jobs(pool, "pending", 2)
    assert slurm.show(second.job)["Restarts"] == "1"
    assert len(slurm.jobs()) == 3

    assert "keeps 3 sections" in pool.cli("scale", "3").output
    wait_until(lambda: sum(bool(job.reason) for job in in_state(pool, "pending")) == 3, "reasons")
    assert pool.cli("stop").code == coordinator.wait() == 0
    assert (len(slurm.jobs()), slurm.jobs(LIVE)) == (4, [])
    assert slurm.show(bystander)["JobState"] == "PENDING"


def test_jobs_that_exit_or_hang_before_joining_are_replaced_and_their_logs_shown(slurm, pool):
    script = pool.folder / "flaky.sh"
    script.write_text(
        "#!/bin/bash\n#SBATCH --job-name=section --output=%x-%j.log --ntasks=2\n"
        "mkdir exited && echo 'module not found: magic' && exit 3\n"
        "echo 'waiting for a mount' && exec sleep 600\n"
    )
    coordinator = pool.coordinator("--sbatch", script, "--sections", "2", "--join-timeout", "1s")
    coordinator.wait_for_output("exited with code 3 before it joined")
    coordinator.wait_for_output("module not found: magic")
    coordinator.wait_for_output("did not join within 1 s (--join-timeout)")
    coordinator.wait_for_output("waiting for a mount")
    for job in slurm.jobs()[:2]:
        slurm.wait_for(job, "FAILED", "CANCELLED")
    wait_until(lambda: len(slurm.jobs()) >= 4, "two replacements")


def test_a_successor_adopts_the_jobs_although_sbatch_and_squeue_misbehave(slurm, pool):
    first = pool.coordinator("--sbatch", SECTION, "--sections", "1")
    [running] = wait_for_jobs(pool, "active", 1)
    first.signal(9)
    first.wait()

    (stand_ins := pool.folder / "bin").mkdir()
    for name, body in {
        "sbatch": '{real} --hold "$@"; echo "Socket timed out on send/recv operation" >&2; exit 1',
        "squeue": "mkdir one && exit 1; [ -e two ] && mkdir three && exit 0; mkdir two; "
        'exec {real} "$@"',
    }.items():
        (stand_ins / name).write_text(f"#!/bin/sh\n{body.format(real=shutil.which(name))}\n")
        (stand_ins / name).chmod(0o755)
    env = {"PATH": f"{stand_ins}{os.pathsep}{os.environ['PATH']}"}
    second = pool.coordinator("--sbatch", SECTION, "--sections", "2", "--resume", env=env)
    # The first may have died before its journal said that its own job is no longer pending.
    wait_until(
        lambda: {job.job for job in in_state(pool, "pending")} - {None, running.job},
        "the new job to be found",
    )
    wait_for_jobs(pool, "active", 1)
    assert len(slurm.jobs()) == 2
    assert "Slurm does not answer (squeue exited with code 1)" in second.output

    assert pool.cli("stop").code == second.wait() == 0
    assert [slurm.wait_for(job, "COMPLETED", "CANCELLED")["JobState"] for job in slurm.jobs()] == [
        "COMPLETED",
        "CANCELLED",
    ]


def test_a_node_that_crashes_every_task_is_excluded_and_fails_none(slurm, pool):
    if not has_namespaces():
        pytest.skip("nodes with host names of their own need root")

    def needs_a_good_node(number):
        if socket.gethostname() == "n1":
            os._exit(1)
        time.sleep(0.1)
        return number

    script = pool.folder / "whole-node.sh"
    script.write_text(SECTION.read_text().replace("--ntasks=2", "--ntasks=2 --exclusive"))
    coordinator = pool.coordinator("--sbatch", script, "--sections", "2")
    client = pool.client(workers=4)
    assert client.gather(client.map(needs_a_good_node, range(60))) == list(range(60))

    wait_until(lambda: len(slurm.jobs()) == 3, "a replacement")
    assert slurm.show(slurm.jobs()[-1])["ExcNodeList"] == "n1"
    wait_until(lambda: not call("squeue", "-h", "--nodelist=n1"), "the bad node to be given back")
    assert "n1" in coordinator.output
