"""Defines `elastic-mpi coordinator`, which runs a pool's coordinator in a process of its own."""

from __future__ import annotations

import click

from elastic_mpi.cli.options import GroupedCommand, settings_options
from elastic_mpi.config.settings import FOR_WORKERS_ALONE, For, Settings, flag_of, settings_for
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.site.checks.obstacles import coordinator_problems

EXAMPLES = """\b
Examples:
  elastic-mpi coordinator --scheduler-file scheduler.json --interface ib0 --resume
  elastic-mpi coordinator --sbatch section.sh --sections 2:8
  elastic-mpi coordinator --standby
"""


@click.command(cls=GroupedCommand, epilog=EXAMPLES)
@settings_options(*settings_for(~(For.SECTION | For.LOCAL_FLEET)))
def command(settings: Settings) -> int:
    """Run a coordinator alone, with no MPI.

    The coordinator runs Dask's scheduler and no worker. Start sections with --no-scheduler to
    join it. With --sbatch the coordinator submits them itself, and passes flags such as
    --nthreads on to them.
    """
    if settings.sections and not settings.sbatch:
        raise ElasticMPIError(
            "--sections needs --sbatch, the job script to submit. "
            "For sections on this machine use 'elastic-mpi run'."
        )
    if not settings.sbatch and (flags := _flags_for_workers()):
        unused = f"{', '.join(flags)} has no effect without --sbatch. Give it to the sections."
        click.echo(f"elastic-mpi: {unused}", err=True)
    if problems := coordinator_problems(settings):
        raise ElasticMPIError("\n".join(problems))
    from elastic_mpi.startup.process import run_coordinator

    return run_coordinator(settings)


def _flags_for_workers() -> list[str]:
    """List the flags on this command line that only workers use."""
    given = click.get_current_context().params
    return [flag_of(name) for name in FOR_WORKERS_ALONE if given[name] not in (None, ())]
