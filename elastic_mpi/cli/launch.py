"""`elastic-mpi launch`: the last line of a job script."""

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
    """Wrap mpirun or srun so that the ranks get the job's warnings.

    Preemption, scancel and the time limit then drain the section, with all the time that the
    batch system allows, and a preempted Slurm job is requeued if it may be. Start it with exec,
    or the shell takes the signals that are meant for it.
    """
    return launch(launcher)
