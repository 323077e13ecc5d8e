"""Defines `elastic-mpi status`, which shows a pool once or until it ends."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Iterator

import click
from rich.console import Console
from rich.live import Live
from rich.text import Text

from elastic_mpi.cli.history_options import all_runs_option, history_options
from elastic_mpi.config.settings import Settings
from elastic_mpi.views.model import Overview
from elastic_mpi.views.overview import find_overview
from elastic_mpi.views.status import status_lines
from elastic_mpi.views.terminal import open_console, show

WATCH_EVERY = 2.0
PIPED_HEIGHT = 40


@click.command(epilog="Example:  elastic-mpi status --json | jq '.section_counts'")
@click.option("--watch", is_flag=True, help="Follow the pool until it ends.")
@click.option("--all", "everything", is_flag=True, help="List every section, however many.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON; with --watch, a line each time.")
@all_runs_option
@history_options
def command(
    settings: Settings, previous: int, watch: bool, everything: bool, as_json: bool, all_runs: bool
) -> None:
    """Show the sections, the progress of the tasks, and the compute that preemptions have cost.

    This also works after the pool has ended or crashed, from the history in its state folder.
    """
    overviews = _poll_overviews(settings, previous, watch, all_runs)
    if as_json:
        for overview in overviews:
            click.echo(json.dumps(overview.to_data(details=False), indent=None if watch else 2))
        return
    console = open_console()
    if watch and console.is_terminal and not console.is_dumb_terminal and not everything:
        _redraw(console, overviews)
        return
    height = console.height - 1 if console.is_terminal else PIPED_HEIGHT
    for overview in overviews:
        lines = status_lines(overview, None if everything else height)
        show(console, [*lines, Text()] if watch else lines)


def _poll_overviews(
    settings: Settings, previous: int, watch: bool, all_runs: bool
) -> Iterator[Overview]:
    while True:
        overview = find_overview(settings, previous, all_runs=all_runs)
        yield overview
        if not watch or overview.pool.state in ("ended", "crashed"):
            return
        time.sleep(WATCH_EVERY)


def _redraw(console: Console, overviews: Iterable[Overview]) -> None:
    with Live(console=console, auto_refresh=False) as live:
        for overview in overviews:
            screen = Text("\n", no_wrap=True, overflow="ellipsis")
            live.update(screen.join(status_lines(overview, console.height - 1)), refresh=True)
