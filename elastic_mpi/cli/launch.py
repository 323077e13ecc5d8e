"""Defines `elastic-mpi launch`, which wraps the mpirun or srun of a job script."""

from __future__ import annotations

import click

from elastic_mpi.launch.wrapper import launch

EXAMPLES = """\b
Examples, each as a job script's last line:
  exec elastic-mpi launch -- mpirun elastic-mpi --no-scheduler
  exec elastic-mpi launch -- srun --mpi=pmix elastic-mpi --no-scheduler
"""


@click.command(context_settings={"allow_interspersed_args": False}, epilog=EXAMPLES)
@click.argument("launcher", nargs=-1, required=True, metavar="-- LAUNCHER [ARGS]...")
def command(launcher: tuple[str, ...]) -> int:
    """Wrap mpirun or srun, so that the ranks hear of a preemption in time.

    At a preemption, an scancel or the time limit, running tasks then get all the time that the
    batch system allows. A preempted Slurm job is requeued if it allows that. Put exec before the
    command, or the job's shell takes the signals.
    """
    return launch(launcher)
