"""The life of `elastic-mpi map`: read and check all, find what is to do, and see it through."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import secrets
import shlex
import signal
import sqlite3
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

from elastic_mpi.cli.map_progress import SweepProgress, plan, say
from elastic_mpi.cli.run_progress import StatusLine
from elastic_mpi.config.settings import Settings
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.site.jobs import gpus
from elastic_mpi.site.processes.signals import ENDINGS
from elastic_mpi.sweep import rows
from elastic_mpi.sweep.attempt import RowJob
from elastic_mpi.sweep.command import Command
from elastic_mpi.sweep.folder import OutFolder
from elastic_mpi.sweep.index import Index
from elastic_mpi.sweep.placeholders import CHECKPOINTS, DIR, ROW
from elastic_mpi.sweep.table import write_table


@dataclasses.dataclass(frozen=True)
class Choices:
    program: Sequence[str]
    path: Path | None  # of the rows
    axes: Sequence[str]
    out: Path
    format: str | None
    templates: Sequence[Path]
    in_row_dir: bool
    dry_run: bool
    retries: int
    warning_signal: int | None
    shield: bool
    task_ranks: int | None
    mpi: bool
    launcher: str | None
    task_resources: dict[str, float] | None


class _Signalled(BaseException):
    pass


def run_sweep(settings: Settings, choices: Choices) -> int:
    terms, out = (choices.task_ranks, choices.mpi), OutFolder(choices.out)
    command = Command(choices.program, choices.templates, terms, in_row_dir=choices.in_row_dir)
    try:
        with contextlib.closing(Index()) as index:
            out.check()
            _read_rows(choices, command, index)
            job = _job(settings, choices, command, out)
            with contextlib.nullcontext() if choices.dry_run else out.opened():
                index.match(out)
                reasons = index.reasons()
                say(plan(index.count, reasons, index.outdated(), out))
                if choices.dry_run:
                    return _print_commands(index, command, job, out)
                index.arrange(out)
                return _see_through(settings, choices, index, out, command, job, reasons.total())
    except sqlite3.OperationalError as error:
        raise ElasticMPIError(f"The rows cannot be indexed: {error}. Check $TMPDIR.") from None
    except OSError as error:
        if isinstance(error, BrokenPipeError):
            raise
        raise ElasticMPIError(f"{error.filename or out.path}: {error.strerror or error}.") from None


def _read_rows(choices: Choices, command: Command, index: Index) -> None:
    if choices.axes:
        return index.fill(rows.grid(choices.axes), command, "--grid")
    if choices.path is None and sys.stdin.isatty():
        raise ElasticMPIError("Give a file of rows or --grid, or pipe the rows in.")
    name = str(choices.path or "Standard input")
    with open(choices.path or 0, encoding="utf-8-sig", errors="surrogateescape") as text:
        found = rows.read(text, name, choices.format, names_columns=command.names_columns)
        index.fill(found, command, name)


def _job(settings: Settings, choices: Choices, command: Command, out: OutFolder) -> RowJob:
    return RowJob(
        command.words,
        command.templates,
        frozenset(command.names),
        start_folder=None if choices.in_row_dir else os.getcwd(),
        attempts_folder=str(out.running),
        checkpoints_folder=str(out.checkpoints),
        token=secrets.token_hex(4),
        timeout=settings.task_timeout,
        mpi=choices.mpi,
        launcher=choices.launcher,
        warning_signal=choices.warning_signal,
        shield=choices.shield,
    )


def _print_commands(index: Index, command: Command, job: RowJob, out: OutFolder) -> int:
    for number, cells, *_ in index.entries(only_to_run=True):
        own = {ROW: str(number), DIR: out.of_row(number), CHECKPOINTS: str(out.checkpoints)}
        line = shlex.join(job.argv({**command.values_of(cells), **own}))
        sys.stdout.buffer.write(os.fsencode(f"{line}\n"))
    return 0


def _see_through(
    settings: Settings,
    choices: Choices,
    index: Index,
    out: OutFolder,
    command: Command,
    job: RowJob,
    to_run: int,
) -> int:
    with StatusLine() as line, _interruptible():
        progress = SweepProgress(index.count, to_run, out, line)
        try:
            write_table(out.table, index.columns, index.entries(), draft_folder=out.running)
            if to_run:
                from elastic_mpi.startup.process import prepare_process

                prepare_process()
                from elastic_mpi.sweep.feeding import Feeder
                from elastic_mpi.sweep.pools import pool_for

                feeder = Feeder(index, out, command, job, _annotations(settings, choices))
                for_the_pool = dataclasses.replace(settings, task_timeout=None)
                with pool_for(for_the_pool, choices.task_ranks) as pool:
                    feeder.run(pool, to_run, progress.report)
            code = int(not progress.all_succeeded)
        except _Signalled as signalled:
            code = 128 + signalled.args[0]
    out.tidy(is_complete=progress.all_succeeded)
    say(progress.summary())
    return code


def _annotations(settings: Settings, choices: Choices) -> dict[str, Any]:
    own_gpus = {gpus.RESOURCE: settings.gpus_per_worker} if settings.gpus_per_worker else None
    wanted = {
        "retries": choices.retries,
        "resources": choices.task_resources or own_gpus,
        "ranks": choices.task_ranks,
        "same_node": not choices.mpi,
    }
    # An attempt keeps its own time limit, so that its files can be accepted.
    no_limit = {"timeout": 0} if settings.task_timeout else {}
    return {name: value for name, value in wanted.items() if value} | no_limit


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """The first signal ends the sweep. Later ones must not keep its jobs from being cancelled."""

    def interrupt(number: int, _: FrameType | None) -> None:
        for each in ENDINGS:
            signal.signal(each, signal.SIG_IGN)
        raise _Signalled(number)

    heeded = [number for number in ENDINGS if signal.getsignal(number) != signal.SIG_IGN]  # nohup
    before = {number: signal.signal(number, interrupt) for number in heeded}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
