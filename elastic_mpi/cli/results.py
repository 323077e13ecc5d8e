"""Defines `elastic-mpi results`, which lists the results that a state folder keeps."""

from __future__ import annotations

from itertools import islice

import click

from elastic_mpi.cli.history_options import history_options
from elastic_mpi.cli.options import Parsed
from elastic_mpi.config import values
from elastic_mpi.config.settings import Settings
from elastic_mpi.views.kept_results import find_results
from elastic_mpi.views.results import results_json, results_lines
from elastic_mpi.views.terminal import open_console, show

ROWS = 100
LINES_AT_ONCE = 200


@click.command(epilog="Example:  elastic-mpi results simulate")
@click.argument("text", default="")
@click.option(
    "--limit",
    type=Parsed(values.COUNT),
    help=f"List only the newest N. 0 for all.  [default: {ROWS}, with --json all]",
)
@click.option("--inner", is_flag=True, help="Also list results that no client has asked for.")
@click.option(
    "--all-runs", is_flag=True, help="Also list results whose key and call a later one has."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@history_options
def command(
    settings: Settings,
    previous: int,
    text: str,
    limit: int | None,
    inner: bool,
    all_runs: bool,
    as_json: bool,
) -> None:
    """List the kept results of all runs, oldest first. This needs no pool, and changes nothing.

    With TEXT, list only those that have it in their key or call. --previous N leaves out what the
    last N runs have computed. In Python, elastic_mpi.read_results() loads the values.
    """
    found = find_results(settings, previous, all_runs=all_runs, inner=inner, text=text)
    if as_json:
        click.echo(results_json(found, limit or 0))
        return
    console = open_console()
    lines = results_lines(found, ROWS if limit is None else limit, text)
    while some := list(islice(lines, LINES_AT_ONCE)):
        show(console, some)
