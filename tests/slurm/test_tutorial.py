"""The tutorial's own scripts and commands work under a real Slurm."""

import csv
import math
import re

import pytest
from harness.manual import Page
from harness.waiting import TIMEOUT, wait_until

from elastic_mpi import read_history

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

TUTORIAL = Page("docs/tutorial.md")
ANGLES = range(1, 90, 4)


def check_results(folder):
    with (folder / "results.csv").open() as file:
        found = {int(angle): float(metres) for angle, metres in csv.reader(file)}
    exact = {angle: 400 * math.sin(math.radians(2 * angle)) / 9.81 for angle in ANGLES}
    assert found == pytest.approx(exact)


def wait_for_work(pool, sections):
    """Return the sections once each has finished a task."""

    def working():
        found = [s for s in pool.history().sections.values() if s.tasks_done]
        return found if len(found) >= sections else None

    pool.contact()
    return wait_until(working, f"{sections} sections at work")


def test_a_sweep_from_the_doctor_through_a_preemption_to_its_results(slurm, pool):
    TUTORIAL.write_files(pool.folder)
    assert pool.processes.run("doctor", TUTORIAL.command("elastic-mpi doctor --sbatch")).code == 0

    job = slurm.sbatch(*TUTORIAL.command("sbatch")[1:])
    on_node = {slurm.show(s.job)["NodeList"]: s for s in wait_for_work(pool, 2)}
    node = next(node for node in on_node if node != slurm.show(job)["NodeList"])
    slurm.sbatch("--partition=priority", "--exclusive", f"--nodelist={node}", "--wrap=sleep 3")
    pool.wait_for_state(on_node[node].name, "left")
    status = pool.processes.run("status", TUTORIAL.command("elastic-mpi status"))
    assert re.search(rf"{on_node[node].name} +left", status.output)

    assert slurm.wait_for(job, "COMPLETED", "FAILED")["JobState"] == "COMPLETED"
    check_results(pool.folder)
    assert re.search(r"preempted; .* drained in time", slurm.log(job))
    tasks = read_history(pool.scheduler_file)["tasks"]
    assert (tasks["finished"], tasks["interrupted"], tasks["repeated"]) == (len(ANGLES), 0, 0)
    slurm.wait_for_no_jobs()


def test_the_same_command_goes_on_after_its_job_was_cancelled(slurm, pool):
    TUTORIAL.write_files(pool.folder)
    job = slurm.sbatch("pool.sh")
    wait_for_work(pool, 1)
    slurm.scancel(job)
    slurm.wait_for(job, "CANCELLED")
    slurm.wait_for_no_jobs()
    finished = read_history(pool.scheduler_file)["tasks"]["finished"]

    command = TUTORIAL.command("elastic-mpi run --sbatch")
    again = pool.processes.run("run", command, timeout=2 * TIMEOUT)
    assert again.code == 0 and f"Reused {finished} kept result" in again.output
    check_results(pool.folder)
