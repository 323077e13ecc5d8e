"""Carries out `elastic-mpi map`: checks the input, finds the rows that must run, and runs them."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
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

from elastic_mpi.cli.map_progress import SweepProgress, listed, plan, question, say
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
from elastic_mpi.sweep.names import RowNames
from elastic_mpi.sweep.placeholders import CHECKPOINTS, DIR, ROW
from elastic_mpi.sweep.review import Answer, Review
from elastic_mpi.sweep.survey import Survey
from elastic_mpi.sweep.table import write_table

ROWS_SEARCHED_FOR_SCRIPTS = 100


@dataclasses.dataclass(frozen=True)
class SweepOptions:
    """The arguments of `map` that are not settings of the pool."""

    program: Sequence[str]
    path: Path | None  # This is the file of rows. Without it they come from `axes` or stdin.
    axes: Sequence[str]
    out: Path
    format: str | None
    templates: Sequence[Path]
    in_row_dir: bool
    dry_run: bool
    keep_finished: bool
    redo: bool
    retries: int
    warning_signal: int | None
    shield: bool
    task_ranks: int | None
    mpi: bool
    launcher: str | None
    task_resources: dict[str, float] | None

    @property
    def answer(self) -> Answer | None:
        return Answer.REDO if self.redo else Answer.KEEP if self.keep_finished else None


@dataclasses.dataclass(frozen=True)
class _Sweep:
    index: Index
    out: OutFolder
    command: Command
    names: RowNames
    job: RowJob


class _Signalled(BaseException):
    """A signal has ended the sweep. The argument is its number."""


def run_sweep(settings: Settings, options: SweepOptions) -> int:
    """Run the rows that have no result yet, and return the exit code."""
    out = OutFolder(options.out)
    launch = (options.task_ranks, options.mpi)
    command = Command(options.program, options.templates, launch, in_row_dir=options.in_row_dir)
    try:
        with contextlib.closing(Index()) as index:
            out.check()
            _read_rows(options, command, index)
            job = _row_job(settings, options, command, out)
            names = RowNames(command, job.start_folder, str(out.running))
            with contextlib.nullcontext() if options.dry_run else out.opened():
                survey = _survey(settings, options, index, out, command, names)
                review = Review(index, out, command, names, survey)
                _plan(review, options.answer, index, out)
                if options.dry_run:
                    return _print_commands(index, command, job, out)
                job = dataclasses.replace(job, orders=review.begin(job.token))
                index.arrange(out)
                sweep = _Sweep(index, out, command, names, job)
                return _run_rows(settings, options, sweep, review)
    except sqlite3.OperationalError as error:
        raise ElasticMPIError(f"The rows cannot be indexed: {error}. Check $TMPDIR.") from None
    except OSError as error:
        if isinstance(error, BrokenPipeError):
            raise
        raise ElasticMPIError(f"{error.filename or out.path}: {error.strerror or error}.") from None


def _read_rows(options: SweepOptions, command: Command, index: Index) -> None:
    if options.axes:
        return index.fill(rows.grid(options.axes), command, "--grid")
    if options.path is None and sys.stdin.isatty():
        raise ElasticMPIError("Give a file of rows or --grid, or pipe the rows in.")
    name = str(options.path or "Standard input")
    with open(options.path or 0, encoding="utf-8-sig", errors="surrogateescape") as text:
        found = rows.read(text, name, options.format, names_columns=command.names_columns)
        index.fill(found, command, name)


def _row_job(settings: Settings, options: SweepOptions, command: Command, out: OutFolder) -> RowJob:
    return RowJob(
        command.words,
        command.templates,
        frozenset(command.names),
        start_folder=None if options.in_row_dir else os.getcwd(),
        own_folder=str(out.own),
        checkpoints_folder=str(out.checkpoints),
        token=secrets.token_hex(4),
        timeout=settings.task_timeout,
        mpi=options.mpi,
        launcher=options.launcher,
        warning_signal=options.warning_signal,
        shield=options.shield,
    )


def _survey(
    settings: Settings,
    options: SweepOptions,
    index: Index,
    out: OutFolder,
    command: Command,
    names: RowNames,
) -> Survey:
    first = itertools.islice(index.entries(), ROWS_SEARCHED_FOR_SCRIPTS)
    samples = [
        name for row in first for name in names.of_row(row.number, command.values_of(row.cells))
    ]
    of_the_pool = (settings.scheduler_file, settings.state_folder, settings.local_directory)
    known = (options.path, *options.templates, *command.binaries)
    return Survey(names, samples, out, filter(None, of_the_pool), filter(None, known))


def _plan(review: Review, answer: Answer | None, index: Index, out: OutFolder) -> None:
    """Say which rows will run and why, or stop if that is for the user to decide."""
    if doubts := review.judge(answer):
        raise ElasticMPIError(question(doubts))
    say(plan(index.count, index.reasons(), index.outdated(), out))
    if review.changed:
        say(f"Changed: {listed(review.changed)}.")
    if review.too_large:
        say(f"Not compared, as they have too many files: {listed(review.too_large)}.")


def _print_commands(index: Index, command: Command, job: RowJob, out: OutFolder) -> int:
    for number, cells, *_ in index.entries(only_to_run=True):
        own = {ROW: str(number), DIR: out.of_row(number), CHECKPOINTS: str(out.checkpoints)}
        line = shlex.join(job.argv({**command.values_of(cells), **own}))
        sys.stdout.buffer.write(os.fsencode(f"{line}\n"))
    return 0


def _run_rows(settings: Settings, options: SweepOptions, sweep: _Sweep, review: Review) -> int:
    index, out = sweep.index, sweep.out
    to_run = index.count - index.done()
    line = StatusLine()
    progress = SweepProgress(index.count, to_run, out, line)
    try:
        with line, _interruptible():
            write_table(out, index)
            if to_run:
                _feed_pool(settings, options, sweep, to_run, progress)
        code = int(not progress.all_succeeded)
    except _Signalled as signalled:
        code = 128 + signalled.args[0]
    finally:
        unclear = review.end(was_cut_short=not progress.all_ended)
    if unclear:
        say(f"Changed while the rows ran: {listed(unclear)}. Run again to bring them up to date.")
    out.tidy(is_complete=progress.all_succeeded)
    say(progress.summary())
    return code


def _feed_pool(
    settings: Settings, options: SweepOptions, sweep: _Sweep, rows: int, progress: SweepProgress
) -> None:
    from elastic_mpi.startup.process import prepare_process

    prepare_process()
    from elastic_mpi.sweep.feeding import Feeder
    from elastic_mpi.sweep.pools import pool_for

    annotations = _annotations(settings, options)
    feeder = Feeder(sweep.index, sweep.out, sweep.command, sweep.names, sweep.job, annotations)
    with pool_for(dataclasses.replace(settings, task_timeout=None), options.task_ranks) as pool:
        feeder.run(pool, rows, progress.report)


def _annotations(settings: Settings, options: SweepOptions) -> dict[str, Any]:
    """Make the Dask annotations of a task that runs one row."""
    own_gpus = {gpus.RESOURCE: settings.gpus_per_worker} if settings.gpus_per_worker else None
    wanted = {
        "retries": options.retries,
        "resources": options.task_resources or own_gpus,
        "ranks": options.task_ranks,
        "same_node": not options.mpi,
    }
    # An attempt enforces its own time limit, so that the files of a row that times out are kept.
    no_limit = {"timeout": 0} if settings.task_timeout else {}
    return {name: value for name, value in wanted.items() if value} | no_limit


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Raise `_Signalled` at the first signal. Ignore later ones, so that jobs are cancelled."""

    def interrupt(number: int, _: FrameType | None) -> None:
        for each in ENDINGS:
            signal.signal(each, signal.SIG_IGN)
        raise _Signalled(number)

    # Under nohup, SIGHUP stays ignored.
    handled = [number for number in ENDINGS if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, interrupt) for number in handled}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
