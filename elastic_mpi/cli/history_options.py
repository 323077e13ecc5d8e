"""The flags by which `status`, `explain` and `report` find a pool's history."""

from __future__ import annotations

import click

from elastic_mpi.cli.options import Callback, Parsed, settings_options
from elastic_mpi.config import values


def history_options(callback: Callback) -> Callback:
    """Pass the command `settings` and `previous`."""
    previous = click.option(
        "--previous",
        type=Parsed(values.COUNT),
        default=0,
        help="Go back this many runs. Each start of a coordinator is one run.",
    )
    return previous(settings_options("scheduler_file", "state_dir")(callback))
