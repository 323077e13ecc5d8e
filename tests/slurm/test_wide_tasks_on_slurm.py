"""MPI programs run across the two nodes of a job, and survive a real preemption."""

import subprocess
from collections import Counter

import pytest
from harness.pool import ELASTIC_MPI
from harness.slurm import JOBS, has_namespaces, tracks_by_cgroup
from harness.waiting import TIMEOUT, wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.slow]


@pytest.mark.core
@pytest.mark.parametrize("slurm", [2], indirect=True, ids=["soon killed"])
@pytest.mark.parametrize("script", ["section-mpirun.sh", "section-srun.sh"])
def test_a_program_spans_nodes_finishes_in_the_grace_time_or_runs_again(
    slurm, pool, gate, programs, script
):
    if not has_namespaces():
        pytest.skip("the two nodes need names of their own, which needs root")
    pool.coordinator()
    shape = ["--nodes=2", "--ntasks-per-node=3", "--ntasks=6", JOBS / script]
    job = slurm.sbatch(*shape, env={"FLAVOUR": "mint"})
    client = pool.client(workers=6)

    gate.open("one")
    assert programs.submit(client, "one", "mpi", ranks=2).result(TIMEOUT) == (0, "one on 2")
    assert len({start["host"] for start in programs.starts("one")}) == 1
    gate.open("bad")
    bad = programs.submit(client, "bad", "mpi", "aborts", "daemon", ranks=4, check=True)
    error = bad.exception(TIMEOUT)
    codes = (7, 137) if "srun" in script else (7,)  # Slurm may kill the step before it exits.
    assert isinstance(error, subprocess.CalledProcessError) and error.returncode in codes
    assert programs.living(programs.starts()) == []

    graceful = programs.submit(client, "graceful", "mpi", ranks=4, shield=True)
    starts = programs.wait_for_starts(4, "graceful")
    assert sorted(Counter(start["host"] for start in starts).values()) == [1, 3]
    assert {(start["FLAVOUR"], start["SLURM_JOB_ID"]) for start in starts} == {("mint", job)}
    cut_off = programs.submit(client, "cut", "mpi", "daemon", ranks=1, shield=True)
    first_try = programs.wait_for_starts(1, "cut")

    urgent = slurm.preempt_all()
    pool.wait_for_state(f"job{job}", "draining")
    gate.open("graceful")
    if tracks_by_cgroup():  # Otherwise the warning reaches the task's own srun, and ends it.
        assert graceful.result(TIMEOUT) == (0, "graceful on 4")
        assert len(programs.starts("graceful")) == 4 and programs.living(first_try)

    slurm.scancel(job)
    programs.wait_for_end(first_try)
    slurm.scancel(urgent)
    slurm.sbatch(*shape)
    gate.open()
    assert cut_off.result(TIMEOUT) == (0, "cut on 1")
    assert graceful.result(TIMEOUT) == (0, "graceful on 4")
    wait_until(lambda: not programs.living(programs.starts()), "all programs to end")
    attempts = pool.history().totals.attempts
    assert attempts.keys() == {"raised", "cancelled"} and attempts["raised"] == 1


def test_map_submits_a_job_for_each_wide_row_and_gives_up_on_one_too_wide(
    slurm, pool, gate, programs
):
    def start(ranks):
        fleet = ["--sbatch", JOBS / "section-mpirun.sh", "--sections", "0:4", "--task-ranks", ranks]
        argv = [ELASTIC_MPI, "map", "--grid", "n=a,b", *fleet, "--", *programs.argv("{n}", "mpi")]
        return pool.processes.start("map", argv)

    sweep = start(2)
    assert len({start["SLURM_JOB_ID"] for start in programs.wait_for_starts(4)}) == 2
    gate.open()
    assert sweep.wait() == 0 and len(slurm.jobs()) == 2
    hopeless = start(3)
    assert hopeless.wait() == 2 and "the most that any section has is 2" in hopeless.output
    slurm.wait_for_no_jobs()
