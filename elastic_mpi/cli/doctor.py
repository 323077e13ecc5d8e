"""`elastic-mpi doctor`."""

from __future__ import annotations

import click

from elastic_mpi.cli.options import WORKER, GroupedCommand, settings_options
from elastic_mpi.settings import Settings
from elastic_mpi.views.doctor.examination import examine, is_healthy, report_lines
from elastic_mpi.views.terminal import open_console, show

EXAMPLE = """\b
Put it in your section's own line, in a job:
  mpirun -np 56 elastic-mpi doctor --scheduler-file scheduler.json --interface ib0
"""


@click.command(cls=GroupedCommand, epilog=EXAMPLE)
@settings_options("scheduler_file", "scheduler", "name", *WORKER)
def command(settings: Settings) -> int:
    """Check what commonly breaks start-up, and name the fix.

    Run it alone, or under mpirun or srun to check every node. It takes a section's flags, starts
    no worker, and exits with 1 if it finds a problem.
    """
    if reports := examine(settings):
        show(open_console(), report_lines(reports))
    return 0 if is_healthy(reports) else 1
