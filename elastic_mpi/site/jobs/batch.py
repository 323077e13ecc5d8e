"""Describes the batch job of this process. Every rank imports this, so it stays light."""

from __future__ import annotations

import math
import os
import re
import subprocess
import time
from collections.abc import Mapping
from dataclasses import dataclass

# This separates squeue's fields, as a site's banner may hold any printable character.
_UNIT = "\x1f"


@dataclass(frozen=True)
class BatchJob:
    """A batch job, as its environment describes it."""

    id: str  # This is as squeue, qstat, bjobs or `flux jobs` shows it.
    system: str  # This is "slurm", "pbs", "lsf", "flux" or "sge".
    node: str | None = None
    ends_in: float | None = None
    was_requeued: bool = False


def current_job(environ: Mapping[str, str] = os.environ) -> BatchJob | None:
    """Read the job from the environment, without asking the batch system."""
    if job_id := environ.get("SLURM_JOB_ID"):
        array = environ.get("SLURM_ARRAY_JOB_ID")
        index = environ.get("SLURM_ARRAY_TASK_ID")
        end = environ.get("SLURM_JOB_END_TIME", "")  # Slurm sets it since 23.02.
        ends_in = int(end) - time.time() if end.isdecimal() else 0
        return BatchJob(
            id=f"{array}_{index}" if array and index else job_id,
            system="slurm",
            node=environ.get("SLURMD_NODENAME"),
            # The variable is not updated, so a date in the past means an extended time limit.
            ends_in=ends_in if ends_in > 0 else None,
            was_requeued=environ.get("SLURM_RESTART_COUNT", "0") != "0",
        )
    if job_id := environ.get("PBS_JOBID"):
        return BatchJob(job_id, "pbs")
    if job_id := environ.get("LSB_JOBID"):
        index = environ.get("LSB_JOBINDEX", "0")
        return BatchJob(job_id if index == "0" else f"{job_id}[{index}]", "lsf")
    if job_id := environ.get("FLUX_JOB_ID"):
        return BatchJob(job_id, "flux")
    if (job_id := environ.get("JOB_ID")) and "NSLOTS" in environ:  # Many programs set JOB_ID.
        index = environ.get("SGE_TASK_ID", "")  # It is "undefined" outside an array.
        return BatchJob(f"{job_id}.{index}" if index.isdecimal() else job_id, "sge")
    return None


@dataclass(frozen=True)
class Allocation:
    """One start of a batch job, as the site bills it."""

    id: str
    cores: int  # This is 0 if the job's environment does not say.
    began_at: float | None


def current_allocation() -> Allocation | None:
    environ = os.environ
    job = current_job()
    if job is None:
        return None
    # The variable looks like "72(x2),36".
    nodes = re.findall(r"(\d+)(?:\(x(\d+)\))?", environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
    began = environ.get("SLURM_JOB_START_TIME", "")  # Slurm sets it since 23.02.
    return Allocation(
        id=f"{job.id}/{environ.get('SLURM_RESTART_COUNT', 0)}",
        cores=sum(int(cores) * int(count or 1) for cores, count in nodes),
        began_at=float(began) if began.isdecimal() else None,
    )


def query_environment() -> dict[str, str]:
    """Return an environment for Slurm's commands, with dates in seconds and no user's filters."""
    personal = ("SQUEUE_", "SCANCEL_", "SCONTROL_", "SLURM_JSON", "SLURM_YAML")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(personal)}
    return kept | {"SLURM_TIME_FORMAT": "%s"}


def output_of(*command: str, timeout: float = 10) -> str | None:
    """Return the output of a site's command, or None if it is missing, fails or is too slow."""
    try:
        return subprocess.run(
            command,
            env=query_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
            check=True,
        ).stdout.strip(" \n")
    except (OSError, subprocess.SubprocessError):
        return None


def job_fields(job: BatchJob, *fields: str) -> list[str] | None:
    """Return some of squeue's `--Format` fields for one job, or None if they cannot be had."""
    if job.system != "slurm":
        return None
    columns = ",".join(f"{field}:{_UNIT}" for field in fields)
    answer = output_of("squeue", "--noheader", "--states=all", f"--jobs={job.id}", "-O", columns)
    rows = (line.split(_UNIT)[:-1] for line in (answer or "").split("\n"))
    return next(([value.strip() for value in row] for row in rows if len(row) == len(fields)), None)


def usual_suspension(job: BatchJob) -> float:
    """Find how long the job may wait for its turn, if Slurm runs its partition's jobs in turns."""
    partition = os.environ.get("SLURM_JOB_PARTITION")
    if job.system != "slurm" or not partition:
        return 0.0
    shown = output_of("scontrol", "show", "partition", partition) or ""
    sharing = re.search(r"OverSubscribe=(?:FORCE|YES):(\d+)", shown)
    if sharing is None or int(sharing[1]) < 2:
        return 0.0
    config = output_of("scontrol", "show", "config") or ""
    turn = re.search(r"^SchedulerTimeSlice\s*= (\d+)", config, re.MULTILINE)
    is_gang = re.search(r"^PreemptMode\s*=.*GANG", config, re.MULTILINE)
    return (int(sharing[1]) - 1) * float(turn[1]) if turn and is_gang else 0.0


def time_left(job: BatchJob) -> float:
    """Return the seconds until the job's time limit, or infinity if that is not known."""
    if job.ends_in is not None:
        return job.ends_in
    fields = job_fields(job, "EndTime")
    return float(fields[0]) - time.time() if fields and fields[0].isdecimal() else math.inf


def submitted_at(job: BatchJob) -> float | None:
    """Return when the job first entered the queue, in epoch seconds, if that can be learnt."""
    if job.was_requeued:  # A requeue resets the time. Without accounting, "long ago" is likeliest.
        asked = ("--noheader", "--allocations", "--duplicates", "--parsable2", "--format=Submit")
        lines = (output_of("sacct", f"--jobs={job.id}", *asked) or "").splitlines()
        times = [float(line) for line in lines if line.isdecimal()]
        return min(times) if len(times) > 1 else 0.0
    fields = job_fields(job, "SubmitTime")
    return float(fields[0]) if fields and fields[0].isdecimal() else None
