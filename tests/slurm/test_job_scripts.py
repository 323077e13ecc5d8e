"""The shipped job scripts survive a real preemption, unchanged."""

import time
from datetime import datetime

import pytest
from harness.slurm import GRACE, JOBS, SCRIPTS
from harness.waiting import wait_until
from harness.warned_sweep import WarnedSweep

from elastic_mpi import read_history

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

NO_LAUNCH = "does not use 'elastic-mpi launch'"


def wait_for_reason(pool, section, words):
    def explained():
        record = pool.history().sections[section]
        return record if record.ended_at and words in (record.reason or "") else None

    return wait_until(explained, f"{section} to have ended because {words}")


@pytest.mark.core
@pytest.mark.parametrize("script", ["section-mpirun.sh", "section-srun.sh"])
def test_preemption_and_scancel_give_the_ranks_their_time_on_one_node_and_two(slurm, pool, script):
    pool.coordinator()
    spread = ["--nodes=2", "--ntasks-per-node=1"]
    jobs = [slurm.sbatch(*shape, JOBS / script) for shape in ([], spread) * 2]
    sweep = WarnedSweep(pool.client(workers=8), pool.folder, workers=8, tasks=8)
    for job in jobs[:2]:
        slurm.scancel(job)
    for job in jobs[:2]:
        pool.wait_for_state(f"job{job}", "draining", "left")
    slurm.preempt_all()

    sweep.check_each_ran_once()
    for job, why in zip(jobs, ["cancelled"] * 2 + ["preempted"] * 2, strict=True):
        section = wait_for_reason(pool, f"job{job}", why)
        assert (section.state, section.log) == ("left", f"{pool.folder}/slurm-{job}.out")
        assert "so the section drains" in slurm.log(job) or "it got SIGTERM" in slurm.log(job)
        assert NO_LAUNCH not in slurm.log(job)
    for job in jobs[2:]:  # These have --no-requeue, and did not wait to be killed.
        ended = slurm.wait_for(job, "COMPLETED", "PREEMPTED")  # Releases of Slurm differ.
        began, end = (datetime.fromisoformat(ended[name]) for name in ("PreemptTime", "EndTime"))
        assert ended["ExitCode"] == "0:0" and (end - began).total_seconds() < GRACE
    billed = [(section.allocation, section.cores) for section in pool.history().sections.values()]
    assert sorted(billed) == sorted((f"{job}/0", int(slurm.show(job)["NumCPUs"])) for job in jobs)


def test_a_preempted_job_is_requeued_and_finishes_the_sweep(slurm, pool):
    pool.coordinator()
    job = slurm.sbatch("--nodes=2", JOBS / "section-requeue.sh")
    sweep = WarnedSweep(pool.client(workers=2), pool.folder, workers=2, tasks=10)
    ends_at = wait_until(lambda: pool.history().sections[f"job{job}"].ends_at, "the job's end time")
    assert ends_at == pytest.approx(time.time() + 4 * 3600, abs=180)

    urgent = slurm.preempt_all()
    slurm.wait_for(urgent, "RUNNING")
    assert slurm.wait_for(job, "PENDING")["Restarts"] == "1"
    slurm.scancel(urgent)

    restarts = [restarts for _, restarts in sweep.check_each_ran_once()]
    assert (restarts.count(None), restarts.count("1")) == (2, 8)
    assert "goes back into the queue" in slurm.log(job)


def test_a_plain_mpirun_line_is_warned_once_and_its_death_is_explained(slurm, pool):
    pool.coordinator("--max-losses", "2")
    line = "mpirun -n 2 elastic-mpi --no-scheduler --name plain"
    job = slurm.sbatch("--ntasks=2", f"--wrap={line}")
    sweep = WarnedSweep(pool.client(workers=2), pool.folder, workers=2, tasks=4)
    (pool.folder / "all-clear").touch()
    slurm.scancel("--signal=KILL", job)

    assert wait_for_reason(pool, "plain", "cancelled").state in ("cancelled", "left")
    assert slurm.log(job).count(NO_LAUNCH) == 1
    slurm.sbatch(JOBS / "section-mpirun.sh")
    assert [future.result(timeout=60)[0] for future in sweep.futures] == [0, 1, 2, 3]


def test_a_coordinators_job_runs_the_example_on_an_array_and_ends_it(slurm, pool):
    array = slurm.sbatch("--array=1-3%2", JOBS / "section-array.sh")
    example = [SCRIPTS / "examples" / "sweep.py", "--scheduler-file", "scheduler.json"]
    job = slurm.sbatch(JOBS / "coordinator.sh", *example, "--tasks=40", "--seconds=0.1")

    assert slurm.wait_for(job, "COMPLETED", "FAILED")["JobState"] == "COMPLETED"
    assert "All 40 results are right" in slurm.log(job)
    for index in (1, 2, 3):  # The third was still queued when the pool stopped.
        ended = slurm.wait_for(f"{array}_{index}", "COMPLETED", "FAILED")
        assert ended["JobState"] == "COMPLETED"
    logs = {section["log"] for section in read_history(pool.scheduler_file)["sections"]}
    assert f"{pool.folder}/slurm-{array}_1.out" in logs
