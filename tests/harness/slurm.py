"""A real Slurm for one test, as like a site's as this machine allows."""

import contextlib
import ctypes
import functools
import os
import re
import subprocess
from pathlib import Path

from harness.waiting import TIMEOUT, wait_until

SCRIPTS = Path(__file__).parents[2] / "scripts"
JOBS = SCRIPTS / "jobs"
LOCAL_SLURM = SCRIPTS / "local-slurm"
GRACE = 30  # seconds from the notice of preemption to the kill

_CLONE_NEWNET = 0x40000000


def call(*argv, env=None):
    done = subprocess.run(
        list(map(str, argv)),
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=2 * TIMEOUT,
    )
    assert done.returncode == 0, f"{argv}: {done.stdout}{done.stderr}"
    return done.stdout.strip()


@functools.cache
def why_no_slurm():
    return subprocess.run([LOCAL_SLURM, "check"], capture_output=True, text=True).stderr.strip()


@functools.cache
def has_namespaces():
    probe = ["sh", "-c", "unshare --net --uts --mount ip link add one type veth peer name two"]
    return subprocess.run(probe, capture_output=True).returncode == 0


def tracks_by_cgroup():
    """By default Slurm signals every descendant, which hides what a launcher swallows."""
    return os.access("/sys/fs/cgroup/freezer/tasks", os.W_OK)


@functools.cache
def is_open_mpi():
    return "HYDRA" not in call("mpirun", "--version")


@contextlib.contextmanager
def own_network():
    """Move this thread, and so all that it starts, to a network with nothing but loopback."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as home:
        assert libc.unshare(_CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        try:
            for command in (
                "link set lo up",
                "link add lo1 type veth peer name lo2",  # in a job, Open MPI 5 will not use lo
                "address add 127.1.0.1/24 dev lo1",
                "link set lo1 up",
                "link set lo2 up",
            ):
                call("ip", *command.split())
            yield
        finally:
            assert libc.setns(home.fileno(), _CLONE_NEWNET) == 0


class Slurm:
    """Two nodes of four CPUs. Jobs start in the test's folder."""

    def __init__(self, processes):
        self._processes = processes

    def sbatch(self, *arguments, env=None):
        done = self._processes.run("sbatch", ["sbatch", "--parsable", *arguments], env)
        assert done.code == 0, done.output
        return done.output.split()[-1]

    def preempt_all(self):
        """Returns the job that then holds both nodes."""
        return self.sbatch("--partition=priority", "--nodes=2", "--exclusive", "--wrap=sleep 600")

    def scancel(self, *arguments):
        call("scancel", *arguments)

    def show(self, job):
        return dict(re.findall(r"(\w+)=(\S*)", call("scontrol", "show", "job", job)))

    def jobs(self, states="all"):
        """The ids of the sections' jobs, oldest first."""
        listed = call("squeue", "-h", "--name=section", f"--states={states}", "-o", "%A")
        return sorted(listed.split(), key=int)

    def wait_for(self, job, *states):
        def reached():
            return shown if (shown := self.show(job))["JobState"] in states else None

        return wait_until(reached, f"job {job} to be {' or '.join(states)}")

    def wait_for_no_jobs(self):
        wait_until(lambda: not self.jobs("PENDING,RUNNING,COMPLETING"), "the sections' jobs to end")

    def log(self, job):
        return (self._processes.folder / f"slurm-{job}.out").read_text()
