"""`elastic-mpi coordinator`: a pool's coordinator in a process of its own."""

from __future__ import annotations

import click

from elastic_mpi.cli.options import GroupedCommand, settings_options
from elastic_mpi.config.settings import For, Settings, settings_for
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.site.obstacles import coordinator_problems

EXAMPLES = """\b
Examples:
  elastic-mpi coordinator --scheduler-file scheduler.json --interface ib0 --resume
  elastic-mpi coordinator --sbatch section.sh --sections 2:8
  elastic-mpi coordinator --standby
"""


@click.command(cls=GroupedCommand, epilog=EXAMPLES)
@settings_options(*settings_for(For.COORDINATOR | For.ADDRESS | For.STANDBY | For.FLEET))
def command(settings: Settings) -> int:
    """Run a coordinator alone, with no MPI.

    Sections join it with --no-scheduler. With --sbatch it submits them itself.
    """
    if settings.sections and not settings.sbatch:
        raise ElasticMPIError(
            "--sections needs --sbatch, the job script to submit. "
            "For sections on this machine use 'elastic-mpi run'."
        )
    if found := coordinator_problems(settings):
        raise ElasticMPIError("\n".join(found))
    from elastic_mpi.startup.process import run_coordinator

    return run_coordinator(settings)
