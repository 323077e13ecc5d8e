"""Defines `tasks`, `cancel` and `logs`, the commands that deal with single tasks."""

from __future__ import annotations

import json
import sys

import click
import msgspec

from elastic_mpi.cli.history_options import history_options
from elastic_mpi.cli.options import Parsed, settings_options
from elastic_mpi.config import values
from elastic_mpi.config.settings import Settings
from elastic_mpi.core.progress.present import Cancellation
from elastic_mpi.core.text import counted, one_line
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.views.logs import log_lines
from elastic_mpi.views.source import BUSY_SECONDS, ask, find_history
from elastic_mpi.views.tasks import find_tasks, task_table
from elastic_mpi.views.terminal import open_console, show, span

STATES = ("running", "waiting", "failed")
ROWS = 100
JSON_ROWS = 10_000
KEYS_AT_ONCE = 2000


@click.command(epilog="Example:  elastic-mpi tasks --state waiting simulate")
@click.argument("text", default="")
@click.option(
    "--state",
    "states",
    type=click.Choice([*STATES, "all"], case_sensitive=False),
    multiple=True,
    help="Which tasks to list. May be repeated.  [default: running]",
)
@click.option(
    "--limit",
    type=Parsed(values.COUNT),
    help=f"List no more than this. 0 for all.  [default: {ROWS}, with --json {JSON_ROWS}]",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@history_options
def tasks(
    settings: Settings,
    previous: int,
    text: str,
    states: tuple[str, ...],
    limit: int | None,
    as_json: bool,
) -> None:
    """List the running tasks, oldest first, or those that wait or have failed.

    With TEXT, list only the tasks that have it in their key, function name or arguments.
    """
    chosen = [state for state in STATES if {state, "all"} & {*(states or STATES[:1])}]
    if limit is None:
        limit = JSON_ROWS if as_json else ROWS
    reading = find_history(settings, previous, BUSY_SECONDS)
    found = find_tasks(reading, chosen, text, limit or sys.maxsize)
    if as_json:
        click.echo(json.dumps(msgspec.to_builtins(found)))
        return
    lines = task_table(found.tasks) if found.tasks else []
    if not found.tasks:
        matching = f" with {text!r} in its key or call" if text else ""
        over = "" if reading.contact else f" No coordinator answers (pool {reading.state})."
        lines.append(span(f"There is no {' or '.join(chosen)} task{matching}.{over}"))
    if found.more:
        lines.append(span("... and more (--limit 0 shows all)", "dim"))
    show(open_console(), lines)


@click.command(epilog="Example:  elastic-mpi cancel simulate-3f2a")
@click.argument("keys", metavar="KEY...", nargs=-1, required=True)
@settings_options("scheduler_file")
def cancel(settings: Settings, keys: tuple[str, ...]) -> None:
    """End tasks, whatever they are doing, and cancel their futures and all that depend on them.

    A task's subprocesses are ended first, and its worker is replaced if that is not enough. The
    start of a KEY is enough, if no other key starts that way.
    """
    reading = find_history(settings, timeout=BUSY_SECONDS)
    if reading.contact is None:
        raise ElasticMPIError(
            f"Nothing was cancelled: no coordinator answers (pool {reading.state})."
        )
    problems = []
    for start in range(0, len(keys), KEYS_AT_ONCE):
        done = ask(reading, "cancel", list[Cancellation], keys=keys[start : start + KEYS_AT_ONCE])
        if lines := [span(_describe_cancellation(each)) for each in done if not each.problem]:
            show(open_console(), lines)
        problems += [f"{one_line(each.key)!r} {each.problem}." for each in done if each.problem]
    if problems:
        raise ElasticMPIError("\n".join(problems))


def _describe_cancellation(done: Cancellation) -> str:
    if done.ended_before:
        return f"{done.key} had ended already."
    others = f", and {counted(done.dependents, 'task')} that needed it" if done.dependents else ""
    replaced = f" Its worker {done.replaced} had to be replaced." if done.replaced else ""
    return f"Cancelled {done.key}{others}.{replaced}"


@click.command(epilog="Example:  elastic-mpi logs simulate-3f2a")
@click.argument("subject", metavar="KEY|SECTION")
@click.option(
    "--lines",
    type=Parsed(values.COUNT),
    default=2000,
    show_default=True,
    help="Show only the last N lines. 0 for all.",
)
@history_options
def logs(settings: Settings, previous: int, subject: str, lines: int) -> None:
    """Show what a task or a section has printed, with its subprocesses.

    The start of a KEY is enough. A SECTION is a name or a job id.
    """
    show(open_console(), log_lines(find_history(settings, previous), subject, lines))
