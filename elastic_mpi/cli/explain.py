"""`elastic-mpi explain`."""

from __future__ import annotations

import click

from elastic_mpi.cli.history_options import history_options
from elastic_mpi.config.settings import Settings
from elastic_mpi.views.explain import explain_lines
from elastic_mpi.views.overview import overview_of
from elastic_mpi.views.source import find_history
from elastic_mpi.views.terminal import open_console, show


@click.command(epilog="Example:  elastic-mpi explain simulate-3f2a")
@click.argument("subject", metavar="[KEY|SECTION]", required=False)
@history_options
def command(settings: Settings, previous: int, subject: str | None) -> None:
    """Tell the story of a task or a section: attempts, moves, verdicts and their evidence.

    The start of a KEY is enough. A SECTION is a name or a job id. With neither, list what failed.
    """
    show(open_console(), explain_lines(overview_of(find_history(settings, previous)), subject))
