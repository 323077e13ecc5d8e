"""Draws the conclusions of `doctor --sbatch` from what its job did."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from elastic_mpi.config.units import format_size
from elastic_mpi.core.text import counted
from elastic_mpi.doctor.job_probe import WorkerFacts
from elastic_mpi.fleet import notices
from elastic_mpi.site.checks.surroundings import Finding, Level, check_binding
from elastic_mpi.site.jobs import gpus
from elastic_mpi.transport.scheduler_file import Missing

USE_LAUNCH = (
    "End the script with `exec elastic-mpi launch -- mpirun ...`, with the `exec`. A script "
    "between mpirun and elastic-mpi must use `exec` too."
)


def diagnose_failed_join(what: str, log: str | None, folder: Path) -> Iterator[Finding]:
    """Diagnose a job that did not join from its log, where a waiting rank says what it awaits."""
    evidence = notices.evidence(log)
    missing = _last_missing(evidence)
    is_unreadable = log is not None and not os.access(log, os.R_OK)
    fix = (
        "Mend what the log shows. Its last line must start `elastic-mpi` under mpirun or srun, in "
        "an environment that has this package."
    )
    if is_unreadable or missing is Missing.FILE:
        fix = "Run from, or point --scheduler-file at, a file system that all nodes mount."
        yield Finding("state folder", Level.PROBLEM, f"The job does not seem to see {folder}.", fix)
        fix = "See the state folder. Check too that the folder of the script's --output exists."
    elif missing is Missing.ANSWER:
        fix = (
            "Give the doctor and the script an --interface that both hosts share. If a firewall "
            "opens only some ports, name them with --scheduler-port, --control-port and "
            "--worker-port. If compute nodes cannot reach this host, run the coordinator in a job."
        )
        yield Finding("coordinator", Level.PROBLEM, "The job cannot reach the coordinator.", fix)
        fix = "See the coordinator."
    yield Finding("job", Level.PROBLEM, f"{what}.{evidence}", fix)


def _last_missing(log: str) -> Missing | None:
    """Return what the ranks awaited last. A file that was only slow to appear is not the cause."""
    logged = [missing for missing in Missing if missing.value in log]
    return max(logged, key=lambda missing: log.rindex(missing.value), default=None)


def check_scheduler_file(named: str | None, own: Path, trial: Path) -> Iterator[Finding]:
    """Warn if the job script has `named` a scheduler file other than the user's `own`."""
    if named and Path(named).resolve() not in (own.resolve(), trial.resolve()):
        text = f"The script's ranks would look for their pool in {named}, not in {own}."
        fix = "Give the coordinator that file too, or leave --scheduler-file out of the script."
        yield Finding("job", Level.WARNING, text, fix)


def check_shares(workers: Sequence[WorkerFacts], cores: int) -> Iterator[Finding]:
    """Compare the workers' threads with the job's cores, and with the cores they are bound to."""
    first = workers[0]
    threads = sum(worker.threads for worker in workers)
    hosts = counted(len({worker.host for worker in workers}), "node")
    memory = format_size(first.memory) if first.memory else "no memory limit"
    each = f"each with {counted(first.threads, 'thread')} and {memory}"
    text = f"{counted(len(workers), 'worker')} on {hosts}, {each}."
    text += f" The job has {counted(cores, 'core')}."
    if threads > cores:
        yield Finding("shares", Level.WARNING, text, "Lower --nthreads, or ask for more cores.")
    elif 2 * threads <= cores and not first.gpus:
        fix = "Unless tasks use several cores each, start more ranks or raise --nthreads."
        yield Finding("shares", Level.WARNING, text, fix)
    else:
        yield Finding("shares", Level.OK, text)
    tightest = min(workers, key=lambda worker: len(worker.cpus) - worker.threads)
    yield check_binding(tightest.threads, len(tightest.cpus))


def check_gpus(workers: Sequence[WorkerFacts]) -> Finding:
    """Compare the GPUs that the workers see with those that they offer to tasks."""
    host = workers[0].host
    here = [worker for worker in workers if worker.host == host]
    offered = here[0].resources.get(gpus.RESOURCE)
    if not any(worker.gpus for worker in workers):
        if not offered:
            return Finding("GPUs", Level.OK, "The workers see none, and offer none.")
        text = f"The workers offer {gpus.RESOURCE}={offered:g}, but see no GPU."
        return Finding("GPUs", Level.WARNING, text, "Ask for some in the script, as with --gpus.")
    seen = "; ".join(",".join(worker.gpus) or "none" for worker in here[:8])
    text = f"On {host} the workers see: {seen}."
    fix = "Add --gpus-per-worker 1, which gives each its own and offers it to tasks."
    if len(here) > 1 and len(here[0].gpus) > 1 and here[0].gpus == here[1].gpus:
        return Finding("GPUs", Level.WARNING, f"{text} Tasks will crowd onto the first.", fix)
    if not offered:
        return Finding(
            "GPUs", Level.WARNING, f"{text} They offer no {gpus.RESOURCE} resource.", fix
        )
    return Finding("GPUs", Level.OK, f"{text} Each offers {gpus.RESOURCE}={offered:g}.")


def check_warning(*, was_heard: bool, task_finished: bool, has_ended: bool) -> Finding:
    """Judge how the job has reacted to a rehearsed preemption."""
    if not was_heard:
        text = "The ranks do not hear Slurm's warning, so a preemption loses their running tasks."
        return Finding("warning", Level.WARNING, text, USE_LAUNCH)
    if not task_finished:
        text = "Slurm's warning ends the ranks at once, so a preemption loses their running tasks."
        return Finding("warning", Level.WARNING, text, USE_LAUNCH)
    if not has_ended:
        text = "A warning drains the section, but its job goes on, and keeps its nodes."
        return Finding("warning", Level.WARNING, text, USE_LAUNCH)
    return Finding("warning", Level.OK, "A warning drains it: a running task had time to finish.")
