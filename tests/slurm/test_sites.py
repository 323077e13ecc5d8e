"""Tests on a real Slurm what sites do to jobs."""

import os
import re
import signal
import time

import pytest
from distributed import Client
from harness.pool import ELASTIC_MPI
from harness.slurm import JOBS, call, has_namespaces
from harness.waiting import wait_until
from harness.warned_sweep import WarnedSweep

import elastic_mpi
from elastic_mpi import ElasticCluster
from elastic_mpi.transport.scheduler_file import read_stop_marker

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

SECTION = JOBS / "section-mpirun.sh"


def variant(folder, name, *changes):
    text = SECTION.read_text()
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    (path := folder / name).write_text(text)
    return path


def test_a_fleet_from_a_pmix_step_reaches_jobs_that_export_nothing(slurm, pool):
    """The job sets up its own environment, and has a request that no step can meet."""
    wanted = ("PATH", "PYTHONPATH", "SLURM_CONF", "FI_", "UCX_", "OMPI_", "PRTE_", "TEST_")
    own = "".join(f"export {k}='{v}'\n" for k, v in os.environ.items() if k.startswith(wanted))
    own += "export SLURM_GPUS_PER_NODE=4 HYDRA_LAUNCHER=fork\n"
    bare = variant(pool.folder, "bare.sh", ("\nexec", f"#SBATCH --export=NONE\n{own}exec"))
    step = ["srun", "--mpi=pmix", "--partition=priority", "--ntasks=1", "--nodelist=n1"]
    fleet = [ELASTIC_MPI, "coordinator", *pool.flags, "--nthreads", "3"]
    # The variable stands in for a site's MpiDefault.
    usual = variant(pool.folder, "usual.sh", ("\nexec", "SLURM_MPI_TYPE=pmix exec"))
    pool.processes.start("step", [*step, *fleet, "--sbatch", bare, "--sbatch", usual])
    pool.contact()
    client = pool.client(workers=4)
    assert set(client.nthreads().values()) == {3}

    sweep = WarnedSweep(client, pool.folder, workers=12, tasks=12)
    for job in (jobs := slurm.jobs()):
        slurm.scancel("--signal=TERM", job)
    sweep.check_each_ran_once()
    assert all("Slurm signalled the job's steps" in slurm.log(job) for job in jobs)


def test_a_suspended_job_loses_its_attempts_and_rejoins(slurm, pool, gate):
    pool.coordinator("--lost-after", "2s")
    job = slurm.sbatch("--nodes=2", SECTION)
    client = pool.client(workers=2)
    futures = client.map(gate.hold_by_attempt, range(2))
    gate.wait_for_starts(2)
    call("scontrol", "suspend", job)
    pool.wait_for_state(f"job{job}", "lost", "cancelled")
    gate.open()
    call("scontrol", "resume", job)
    assert client.gather(futures) == [2, 2]


GANG = """
PreemptMode=SUSPEND,GANG
SchedulerTimeSlice=5
PartitionName=gang Nodes=n1 OverSubscribe=FORCE:2 PreemptMode=SUSPEND
"""


@pytest.mark.slow
def test_a_task_outlasts_the_turns_of_a_gang_scheduled_partition(request, pool, gate, monkeypatch):
    monkeypatch.setenv("LOCAL_SLURM_EXTRA", GANG)
    slurm, whole = request.getfixturevalue("slurm"), ["--partition=gang", "--nodes=1", "--ntasks=4"]
    pool.coordinator("--lost-after", "2s")
    job = slurm.sbatch(*whole, SECTION)
    future = pool.client(workers=4).submit(gate.hold, 0)
    gate.wait_for_starts(1)
    slurm.sbatch(*whole, "--wrap=sleep 600")
    for state in ("SUSPENDED", "RUNNING") * 2:
        slurm.wait_for(job, state)
    gate.open()
    assert (future.result(60), len(gate.starts())) == (0, 1)


@pytest.mark.parametrize("ending", ["timeout", "cancel", "crash"])
def test_a_step_that_a_task_has_started_ends_with_the_task(slurm, pool, programs, ending):
    pool.coordinator()
    slurm.sbatch("--nodes=2", SECTION)
    client = pool.client(workers=2)
    argv = ["srun", "--overlap", "--mpi=none", "--nodes=2", "--ntasks=2", *programs.argv("step")]
    timeout = 5 if ending == "timeout" else None
    future = client.submit(
        elastic_mpi.run_program, ["sh", "-c", '"$@"; true', "sh", *argv], timeout=timeout
    )
    starts = programs.wait_for_starts(2)
    if ending == "cancel":
        future.cancel()
    elif ending == "crash":
        assert pool.cli("tasks").code == 0  # By now its rank has seen the srun.
        for pid in client.run(os.getpid).values():
            os.kill(pid, signal.SIGKILL)
    programs.wait_for_end(starts)


def test_a_job_that_is_requeued_after_the_stop_exits_at_once(slurm, pool):
    pool.coordinator()
    job = slurm.sbatch(JOBS / "section-requeue.sh")
    pool.wait_for_state(f"job{job}", "active")
    assert pool.cli("stop").code == 0
    slurm.wait_for(job, "COMPLETED")
    stopped_at = read_stop_marker(pool.scheduler_file)
    wait_until(lambda: time.time() > stopped_at + 1, "a later second")
    call("scontrol", "requeue", job)
    wait_until(lambda: "its pool was stopped" in slurm.log(job), "the job to see the marker")
    assert slurm.wait_for(job, "COMPLETED")["Restarts"] == "1"


def test_each_script_is_scaled_by_the_tasks_that_it_can_run(slurm, pool, gate, monkeypatch):
    def named(script):
        return call("squeue", "-h", "--states=all", f"--name={script}", "-o", "%A").split()

    def script(name, flags="", line=""):
        changes = [
            ("job-name=section", f"job-name={name}{line}"),
            ("--no-sch", f"{flags} --no-sch"),
        ]
        return variant(pool.folder, f"{name}.sh", *changes)

    monkeypatch.chdir(pool.folder)
    settings = {"interface": "lo", "dashboard_address": "127.0.0.1:0", "fallback_after": 1}
    scripts = [script("stuck", line=" --hold"), script("cpu"), script("gpu", "--resources GPU=1")]
    with (
        ElasticCluster(scripts, [(0, 1), (0, 2), (0, 2)], **settings) as cluster,
        Client(cluster) as client,
    ):
        futures = client.map(gate.hold, range(40), resources={"GPU": 1})
        gate.wait_for_starts(4)
        assert [len(named(name)) for name in ("stuck", "cpu", "gpu")] == [1, 1, 2]
        status = pool.json("status")
        assert [each["wanted"] for each in status["fleet"]["scripts"]][2] == 2
        assert {each["script"] for each in status["sections"]} == {each.name for each in scripts}
        assert "gpu.sh has 2 and wants 2 sections" in pool.cli("status").output

        scaled = pool.cli("scale", "--sbatch", "stuck.sh", "0").output
        assert "stuck.sh keeps 0 sections" in scaled and "gpu.sh keeps between 0 and 2" in scaled
        slurm.wait_for(named("stuck")[0], "CANCELLED")
        assert "It has: stuck.sh, cpu.sh" in pool.cli("scale", "--sbatch", "other.sh", "1").output
        cluster.scale(3, sbatch=scripts[2])
        gate.wait_for_starts(6)
        gate.open()
        assert client.gather(futures) == list(range(40))


def test_a_script_that_keeps_failing_pauses_alone(slurm, pool):
    broken = variant(pool.folder, "broken.sh", ("partition=preempt", "partition=nowhere"))
    coordinator = pool.coordinator("--sbatch", broken, "--sbatch", SECTION, "--sections", "0:1")
    future = pool.client().submit(abs, -1)
    assert future.result(60) == 1
    assert "The fleet of broken.sh has paused" in coordinator.output
    paused = [bool(each["paused"]) for each in pool.json("status")["fleet"]["scripts"]]
    assert paused == [True, False]


def findings(doctor):
    rows = re.findall(r"^(ok|skipped|warning|problem) +(.+?)  ", doctor.output, re.M)
    return {(check, level) for level, check in rows}


def users_files(pool):
    return {path.name for path in pool.folder.iterdir() if path.suffix != ".log"}


@pytest.mark.core
def test_the_doctor_tries_a_script_beside_a_live_pool_and_leaves_nothing(slurm, pool):
    pool.coordinator()
    before = users_files(pool)
    doctor = pool.cli("doctor", "--sbatch", JOBS / "standby.sh")
    assert doctor.code == 0
    checks = ("job", "shares", "GPUs", "coordinator", "state folder", "warning", "versions")
    assert findings(doctor) >= {(check, "ok") for check in checks}
    assert "2 workers on 1 node" in doctor.output
    assert (users_files(pool), len(slurm.jobs()), slurm.jobs("RUNNING")) == (before, 1, [])
    assert not pool.history().sections


def test_the_doctor_names_the_fix_for_each_kind_of_script(slurm, pool):
    if not has_namespaces():
        pytest.skip("hiding a folder or a network from a job needs root")
    hidden = f"mount -t tmpfs none {pool.folder}/pool && exec"
    alone = "unshare --net sh -c 'ip link set lo up && exec elastic-mpi --no-scheduler'"
    cases = {
        "plain": (("exec elastic-mpi launch -- ", ""), "exec elastic-mpi launch"),
        "crashing": (("\nexec", "echo 'no module x'; exit 3\nexec"), "no module x"),
        "refused": (("partition=preempt", "partition=nowhere"), "invalid partition"),
        "unshared": (
            (
                "exec elastic",
                f"HYDRA_LAUNCHER=fork exec unshare --mount sh -c '{hidden} \"$@\"' sh elastic",
            ),
            "all nodes mount",
        ),
        "unreachable": (("\nexec", f"exec {alone}\nexec"), "--control-port"),
    }
    (pool.folder / "pool").mkdir()
    scripts = {name: variant(pool.folder, name, change) for name, (change, _) in cases.items()}
    flags = ["--scheduler-file", "pool/scheduler.json", "--join-timeout", "15s"]
    doctors = {
        name: pool.processes.start(name, [ELASTIC_MPI, "doctor", *flags, "--sbatch", script])
        for name, script in scripts.items()
    }
    for name, doctor in doctors.items():
        assert doctor.wait() == (name != "plain")
        assert cases[name][1] in " ".join(doctor.output.split()), name
    assert (list((pool.folder / "pool").iterdir()), slurm.jobs("PENDING,RUNNING")) == ([], [])


def test_an_interrupted_doctor_cancels_its_job(slurm, pool):
    held = variant(pool.folder, "held.sh", ("--no-requeue", "--hold"))
    before = users_files(pool)
    doctor = pool.processes.start("doctor", [ELASTIC_MPI, "doctor", "--sbatch", held])
    doctor.wait_for_output("waits in the queue (JobHeldUser)")
    doctor.signal(signal.SIGINT)
    assert doctor.wait() == 130
    wait_until(lambda: slurm.jobs("CANCELLED"), "the job to be cancelled")
    assert users_files(pool) - before <= {"config"}
