"""Defines `elastic-mpi report`, which writes a pool's history as an HTML page."""

from __future__ import annotations

import stat
import sys
from pathlib import Path

import click

from elastic_mpi.cli.history_options import all_runs_option, history_options
from elastic_mpi.config.settings import Settings
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.runtime.atomic import drafted
from elastic_mpi.views.overview import find_overview
from elastic_mpi.views.report import report_page


@click.command(epilog="Example:  elastic-mpi report --output sweep.html")
@click.option(
    "-o",
    "--output",
    metavar="PATH",
    default="elastic-mpi-report.html",
    show_default=True,
    help="Where to write the page, or - for the standard output.",
)
@all_runs_option
@history_options
def command(settings: Settings, previous: int, output: str, all_runs: bool) -> None:
    """Write the pool's history as one HTML page that needs no network.

    It holds the arguments and the stderr of failed tasks, so read it before you share it.
    """
    page = report_page(find_overview(settings, previous, all_runs=all_runs))
    if output == "-":
        sys.stdout.buffer.write(page.encode())
        return
    path = Path(output).expanduser()
    try:
        _write(path, page)
    except OSError as error:
        raise ElasticMPIError(
            f"Cannot write the report to {path}: {error.strerror}. "
            "Give --output a file name in a writable folder."
        ) from None
    click.echo(f"Wrote {path.absolute()}")


def _write(path: Path, page: str) -> None:
    """Replace an earlier report in one step, and keep it as private as the user has made it."""
    if not path.is_file():  # It is new, or it is a pipe or a device.
        path.write_bytes(page.encode())
        return
    target = path.resolve()
    with drafted(target, page, stat.S_IMODE(target.stat().st_mode)) as draft:
        draft.replace(target)
