"""`elastic-mpi doctor`."""

from __future__ import annotations

import click

from elastic_mpi.cli.options import GroupedCommand, settings_options
from elastic_mpi.config.settings import For, Settings, settings_for
from elastic_mpi.doctor.examination import examine, examine_dask, is_healthy, report_lines
from elastic_mpi.views.terminal import open_console, show

EXAMPLE = """\b
Put it in your section's own line, in a job:
  mpirun -np 56 elastic-mpi doctor --scheduler-file scheduler.json --interface ib0
"""


@click.command(cls=GroupedCommand, epilog=EXAMPLE)
@click.option(
    "--dask",
    "only_dask",
    is_flag=True,
    help="Instead, try the installed Dask in a small pool on loopback. It takes a few seconds.",
)
@settings_options("scheduler", "name", *settings_for(For.WORKER | For.ADDRESS))
def command(settings: Settings, only_dask: bool) -> int:
    """Check what commonly breaks start-up, and name the fix.

    Run it alone, or under mpirun or srun to check every node. It takes a section's flags, starts
    no worker, and exits with 1 if it finds a problem.
    """
    if reports := examine_dask() if only_dask else examine(settings):
        show(open_console(), report_lines(reports))
    return 0 if is_healthy(reports) else 1
