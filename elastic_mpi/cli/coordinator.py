"""`elastic-mpi coordinator`: a pool's coordinator in a process of its own."""

from __future__ import annotations

import click

from elastic_mpi.cli.options import COORDINATOR, GroupedCommand, settings_options
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.section import preflight
from elastic_mpi.settings import Settings

EXAMPLES = """\b
Examples:
  elastic-mpi coordinator --scheduler-file scheduler.json --interface ib0 --resume
  elastic-mpi coordinator --sbatch section.sh --sections 2:8
"""


@click.command(cls=GroupedCommand, epilog=EXAMPLES)
@settings_options(*COORDINATOR, "sbatch", "sections", "join_timeout")
def command(settings: Settings) -> int:
    """Run a coordinator alone, with no MPI.

    Sections join it with --no-scheduler. With --sbatch it submits them itself.
    """
    if settings.sections and not settings.sbatch:
        raise ElasticMPIError(
            "--sections needs --sbatch, the job script to submit. "
            "For sections on this machine use 'elastic-mpi run'."
        )
    if found := preflight.coordinator_problems(settings):
        raise ElasticMPIError("\n".join(found))
    from elastic_mpi.startup import run_coordinator

    return run_coordinator(settings)
