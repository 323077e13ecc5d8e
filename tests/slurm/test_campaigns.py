"""A campaign outlives its coordinator's job, under a real Slurm."""

import signal

import pytest
from harness.slurm import JOBS, call
from harness.waiting import TIMEOUT, wait_until

from elastic_mpi import read_history

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

# Tasks are slow in the first job only, which so cannot finish them, however quick the machine is.
SWEEP = """
import os, time
from distributed import Client

def simulate(number):
    with open("starts", "a") as starts:
        print(number, os.environ["SLURM_JOB_ID"], file=starts)
    time.sleep(1 if os.environ.get("JOBS_LEFT") is None else 0)
    return number

with Client(scheduler_file="scheduler.json") as client:
    print("total", sum(client.gather(client.map(simulate, range(200)))))
"""


@pytest.mark.timeout(300)
def test_a_campaign_outlasts_a_time_limit_with_nobody_involved(slurm, pool):
    (pool.folder / "sweep.py").write_text(SWEEP)
    limit = {"SBATCH_TIMELIMIT": "1", "SBATCH_SIGNAL": "B:USR1@1"}
    first = slurm.sbatch(JOBS / "campaign.sh", "sweep.py", env=limit)

    def campaign():
        rows = call("squeue", "-h", "--states=all", "--name=campaign", "-S", "i", "-o", "%A %T")
        jobs = [row.split() for row in rows.splitlines()]
        is_over = not {"PENDING", "RUNNING", "COMPLETING"} & {state for _, state in jobs}
        return jobs if is_over else None

    (_, ended), (second, completed), (_, cancelled) = wait_until(campaign, "its end", 4 * TIMEOUT)
    assert ended in ("COMPLETED", "TIMEOUT")
    assert (completed, cancelled) == ("COMPLETED", "CANCELLED")
    assert "total 19900" in slurm.log(second)
    starts = [line.split() for line in (pool.folder / "starts").read_text().splitlines()]
    assert sorted(int(number) for number, _ in starts) == list(range(200))
    assert {job for _, job in starts} == {first, second}

    history = read_history(pool.scheduler_file)
    [takeover] = history["takeovers"]
    assert (takeover["from_job"], takeover["job"], takeover["lost"]) == (first, second, 0)
    assert history["tasks"]["finished"] == 200
    assert [section["job"] for section in history["sections"]] == [first, second]


def test_the_fleet_moves_with_the_coordinator_and_never_retires_its_job(slurm, pool, gate):
    coordinator = pool.coordinator("--sbatch", JOBS / "standby.sh", "--lost-after", "4s")
    first, client = pool.contact(), pool.client(workers=2)
    assert pool.cli("scale", "2").code == 0
    client.wait_for_workers(4, timeout=TIMEOUT)
    pool.wait_for_standbys(2)
    futures = client.map(gate.hold, range(4))
    gate.wait_for_starts(4)

    coordinator.signal(signal.SIGSTOP)
    pool.contact(after=first)
    coordinator.signal(signal.SIGINT)  # This would have stopped the pool and its jobs.
    coordinator.signal(signal.SIGCONT)
    assert coordinator.wait() == 0
    assert len(slurm.jobs("RUNNING")) == 2
    gate.open()
    assert client.gather(futures) == [0, 1, 2, 3]
    assert len(gate.starts()) == 4
    holder = pool.history().pool.job
    [other] = set(slurm.jobs()) - {holder}

    slurm.scancel(other)
    wait_until(lambda: len(slurm.jobs()) == 3, "a replacement")
    pool.wait_for_state(f"job{slurm.jobs()[-1]}", "active")
    assert pool.cli("scale", "0").code == 0
    wait_until(lambda: slurm.jobs("PENDING,RUNNING") == [holder], "the other job to be retired")
    assert client.submit(abs, -1).result(TIMEOUT) == 1
    assert pool.cli("stop").code == 0
    assert slurm.wait_for(holder, "COMPLETED", "CANCELLED", "FAILED")["JobState"] == "COMPLETED"
