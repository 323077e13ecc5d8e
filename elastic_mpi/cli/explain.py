"""Defines `elastic-mpi explain`, which tells the history of one task or section."""

from __future__ import annotations

import click

from elastic_mpi.cli.history_options import history_options
from elastic_mpi.config.settings import Settings
from elastic_mpi.core.progress.present import Matches
from elastic_mpi.views.explain import explain_lines
from elastic_mpi.views.overview import overview_of
from elastic_mpi.views.source import ask, find_history
from elastic_mpi.views.terminal import open_console, show


@click.command(epilog="Example:  elastic-mpi explain simulate-3f2a")
@click.argument("subject", metavar="[KEY|SECTION]", required=False)
@history_options
def command(settings: Settings, previous: int, subject: str | None) -> None:
    """Show what has happened to a task or a section, and why.

    For a task, this lists each attempt and how it ended. For a running task it adds the stack and
    the subprocesses, and for a waiting one what it waits for. The start of a KEY is enough. A
    SECTION is a name or a job id. With neither, it lists what has failed.
    """
    reading = find_history(settings, previous)
    overview = overview_of(reading)
    live = None
    if subject and reading.contact:
        exactly = bool(overview.sections_called(subject))
        live = ask(reading, "explain", Matches, subject=subject, exactly=exactly)
    show(open_console(), explain_lines(overview, subject, live))
