"""Does `subprocess.run` for a task: alone, on the cores of the task's ranks, or as an MPI job.

An MPI program has succeeded only if the guard of each rank says so, since a launcher whose job is
cancelled may exit with 0. The exit code is that of the first rank to fail, though after MPI_Abort
`srun` may give 137. Where Slurm signals every process of a step (proctrack/linuxproc, or
SignalChildrenProcesses=yes), its warning also reaches an `srun` that is started here. That ends the
program early, and the task runs again.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from typing import Any

from elastic_mpi.core.pool.slots import Slot
from elastic_mpi.engine.current import CurrentTask
from elastic_mpi.engine.worker import subprocesses
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.programs import guard, launching
from elastic_mpi.programs.process import Program
from elastic_mpi.programs.rank_connections import RankConnections
from elastic_mpi.programs.shielding import Shield, script
from elastic_mpi.site.mpi.launchers import Launcher
from elastic_mpi.site.processes import environment
from elastic_mpi.site.processes.signals import JOB_WIDE_SIGNALS


def run(
    task: CurrentTask,
    args: Any,
    *,
    mpi: bool,
    launcher: str | None,
    warning: int | None,
    is_shielded: bool,
    input: Any = None,
    capture_output: bool = False,
    timeout: float | None = None,
    check: bool = False,
    **options: Any,
) -> subprocess.CompletedProcess[Any]:
    """Run a program to its end, and tell the task whether a cancellation may have hit it."""
    _open_pipes(options, has_input=input is not None, captures=capture_output)
    executable, argv = _command(args, options)
    slots = task.slots
    connections = None
    shield = Shield.but_for(warning, *(() if is_shielded else JOB_WIDE_SIGNALS))
    with contextlib.ExitStack() as stack:
        words = [executable, *argv[1:]]
        stack.enter_context(task.running_program(words, options.get("cwd"), options.get("env")))
        stack.enter_context(subprocesses.shielded())
        if slots and mpi:
            alone = len({slot.node for slot in slots}) == 1
            connections = RankConnections("127.0.0.1" if alone else slots[0].ip, len(slots))
            stack.callback(connections.close)
            argv = _mpi_command(executable, argv, options, slots, shield, connections, launcher)
        else:
            argv = shield.around(executable, argv)
            if slots:
                stack.enter_context(_bound_to(slots, options))
        with Program(argv, connections, **options) as program:
            try:
                program.watch(task, timeout, warning, is_shielded=is_shielded)
                stdout, stderr = program.communicate(input)
            except BaseException:
                program.kill()
                raise
    if task.is_abandoned:
        raise CancelledError("The program was ended, as its task is no longer wanted.")
    if program.has_timed_out:
        raise subprocess.TimeoutExpired(args, timeout or 0, stdout, stderr)
    code = connections.exit_code(program.returncode) if connections else program.returncode
    if program.was_warned or (connections and connections.has_expired):
        task.void_outcome()
    elif code:
        # An MPI job's own ranks end each other by signals.
        was_killed = connections is None and code in subprocesses.SIGNALLED
        task.program_failed(signalled=task.draining or was_killed)
    else:
        task.program_succeeded(shielded=is_shielded and program.stayed_shielded)
    done = subprocess.CompletedProcess(args, code, stdout, stderr)
    if check:
        done.check_returncode()
    return done


def _open_pipes(options: dict[str, Any], *, has_input: bool, captures: bool) -> None:
    for name in ["stdin"] * has_input + ["stdout", "stderr"] * captures:
        if options.get(name) is not None:
            other = "input" if name == "stdin" else "capture_output"
            raise ValueError(f"{name} and {other} may not both be used.")
        options[name] = subprocess.PIPE


def _command(args: Any, options: dict[str, Any]) -> tuple[str, list[str]]:
    """Return the executable and the arguments, as `Popen` would understand them."""
    words = [args] if isinstance(args, str | bytes | os.PathLike) else args
    argv = list(map(os.fsdecode, words))
    chosen = options.pop("executable", None)
    if options.pop("shell", False):
        argv = [os.fsdecode(chosen or "/bin/sh"), "-c", *argv]
    executable = os.fsdecode(chosen or argv[0])
    folder = os.fsdecode(options.get("cwd") or ".")
    places = [""] if os.sep in executable else os.get_exec_path(options.get("env"))
    paths = [os.path.join(folder, place, executable) for place in places]
    if not any(map(shutil.which, paths)):
        number = errno.EACCES if any(map(os.path.exists, paths)) else errno.ENOENT
        raise OSError(number, os.strerror(number), executable)
    return executable, argv


def _environment(options: Mapping[str, Any]) -> dict[str, str]:
    given = os.environ if options.get("env") is None else options["env"]
    return {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}


def _variables_for(slots: Sequence[Slot], given: Mapping[str, str]) -> dict[str, str]:
    """Return the variables for one process with all these slots, less any that the user has set."""
    first = slots[0]
    variables = first.gpus.only(id_ for slot in slots for id_ in slot.gpus.ids).variables()
    if first.sets_threads:
        cores = sum(slot.cores for slot in slots)
        variables |= dict.fromkeys(environment.THREAD_COUNTS, str(cores))
    return {
        name: value
        for name, value in variables.items()
        if given.get(name) in (None, os.environ.get(name))
    }


@contextlib.contextmanager
def _bound_to(slots: Sequence[Slot], options: dict[str, Any]) -> Iterator[None]:
    if len({slot.node for slot in slots}) > 1:
        raise ElasticMPIError(
            f"The task's {len(slots)} ranks are on several nodes, and a program without MPI can "
            "use only one. Ask for dask.annotate(ranks=N, same_node=True)."
        )
    given = _environment(options)
    options["env"] = given | _variables_for(slots, given)
    before = os.sched_getaffinity(0)  # This is the thread's affinity, which the program inherits.
    os.sched_setaffinity(0, {cpu for slot in slots for cpu in slot.cpus})
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def _mpi_command(
    executable: str,
    argv: list[str],
    options: dict[str, Any],
    slots: Sequence[Slot],
    shield: Shield,
    connections: RankConnections,
    launcher: str | None,
) -> list[str]:
    """Return the command that starts a guard on each rank, and put its environment in `options`."""
    given = _environment(options)
    program, kind = launching.choose(launcher, started_by_srun=slots[0].srun_mpi is not None)
    ranks = [
        {
            "node": launching.node_of(slot, kind),
            "cpus": slot.cpus,
            "variables": _variables_for([slot], given),
        }
        for slot in slots
    ]
    plan = {
        "task": connections.address,
        "token": connections.token,
        "ranks": ranks,
        "by_srun": kind is Launcher.SRUN,
        "local_ranks": environment.LOCAL_RANKS,
        "shield": shield,
    }
    # A launcher reads every word for its own flags and for ":", so the program's go by the plan.
    given[guard.PLAN] = guard.pack({**plan, "executable": executable, "argv": argv})
    command, options["env"] = launching.launch(program, kind, slots, given)
    return Shield.but_for().around(command[0], [*command, *script("guard")])
