"""Defines the flags by which `status`, `explain` and similar commands find a pool's history."""

from __future__ import annotations

import click

from elastic_mpi.cli.options import Callback, Parsed, settings_options
from elastic_mpi.config import values

all_runs_option = click.option(
    "--all-runs", is_flag=True, help="Add up the core-hours of all runs in the state folder."
)


def history_options(callback: Callback) -> Callback:
    """Give a command the flags that select a run, and pass it `settings` and `previous`."""
    previous = click.option(
        "--previous",
        type=Parsed(values.COUNT),
        default=0,
        help="Look at the Nth run before the latest. Each start of a coordinator is one run.",
    )
    return previous(settings_options("scheduler_file", "state_dir")(callback))
