"""One attempt at a row, on a worker. It works in a folder of its own, which `map` may accept."""

from __future__ import annotations

import itertools
import json
import os
import signal
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import astuple

from elastic_mpi.core.placement.batching import TASK_SECONDS
from elastic_mpi.sweep import placeholders
from elastic_mpi.tasks import draining, run_program

SUCCEEDED, FAILED, TIMEOUT, PENDING = "succeeded", "failed", "timeout", "pending"
STDOUT, STDERR = "stdout", "stderr"


class RowOutcome(Struct, frozen=True, omit_defaults=True):
    """The field names are part of a stored format."""

    folder: str  # its name while it is not a row's, which no other has
    state: str
    exit_code: int | None = None
    signal: str | None = None
    seconds: float | None = None
    attempts: int | None = None
    host: str | None = None

    def in_words(self) -> str:
        if self.state == TIMEOUT:
            return "it ran for longer than --task-timeout"
        if self.signal:
            return f"it was killed by {self.signal}"
        return "it has no exit code" if self.exit_code is None else f"exit code {self.exit_code}"


class RowFailed(Exception):
    def __init__(self, outcome: RowOutcome) -> None:
        super().__init__(outcome)
        self.outcome = outcome

    def __str__(self) -> str:
        return self.outcome.in_words()


class Template(NamedTuple):
    name: str
    text: str
    mode: int


@dataclass(frozen=True)
class RowJob:
    """What all rows have in common."""

    command: tuple[str, ...]
    templates: tuple[Template, ...]
    names: frozenset[str]  # that may stand in braces
    start_folder: str | None  # None for the row's own
    attempts_folder: str
    checkpoints_folder: str
    token: str  # of this run of `map`
    timeout: float | None = None
    mpi: bool = True
    launcher: str | None = None
    warning_signal: int | None = None
    shield: bool = False

    def argv(self, values: Mapping[str, str]) -> list[str]:
        """A value arrives in UTF-8, whatever the locale."""
        encoded = {
            name: value if name in placeholders.BUILT_IN else os.fsdecode(value.encode())
            for name, value in values.items()
        }
        return [placeholders.fill(word, encoded, self.names) for word in self.command]


class Order(Struct, frozen=True, array_like=True):
    row: int
    cells: str  # a JSON object
    program: str | None  # unless it is one of the row's own files
    checkpoints: str | None  # the name of their folder, if the command uses one


def run_rows(orders: Sequence[Order], job: RowJob) -> dict[int, RowOutcome]:
    """The first, and as many more as there is time for. A row that is alone raises if it fails."""
    outcomes, began = {}, time.monotonic()
    for order in orders:
        outcome = outcomes[order.row] = _attempt(order, job)
        if len(orders) == 1 and outcome.state != SUCCEEDED:
            raise RowFailed(outcome)
        if time.monotonic() - began > TASK_SECONDS or draining():
            break
    return outcomes


def _attempt(order: Order, job: RowJob) -> RowOutcome:
    number, cells, program, saved_as = astuple(order)
    attempts, folder = _new_folder(job, number)
    values = {**json.loads(cells), placeholders.ROW: str(number), placeholders.DIR: folder}
    if saved_as:
        values[placeholders.CHECKPOINTS] = os.path.join(job.checkpoints_folder, saved_as)
        os.makedirs(values[placeholders.CHECKPOINTS], exist_ok=True)
    for name, text, mode in job.templates:
        descriptor = os.open(os.path.join(folder, name), os.O_WRONLY | os.O_CREAT, mode)
        with open(descriptor, "w", encoding="utf-8", errors="surrogateescape", newline="") as file:
            file.write(placeholders.fill(text, values, job.names))
    typed, *arguments = job.argv(values)
    began = time.monotonic()
    state, code = _run([program or typed, *arguments], folder, job)
    return RowOutcome(
        os.path.basename(folder),
        state,
        exit_code=code if code is not None and code >= 0 else None,
        signal=_signal_name(-code) if code is not None and code < 0 else None,
        seconds=round(time.monotonic() - began, 3),
        attempts=attempts,
        host=socket.gethostname(),
    )


def _new_folder(job: RowJob, number: int) -> tuple[int, str]:
    """The earlier attempts' folders are still there, so they count themselves."""
    for attempt in itertools.count(1):
        folder = os.path.join(job.attempts_folder, f"{number}-{job.token}-{attempt}")
        try:
            os.mkdir(folder)
        except FileExistsError:
            continue
        except FileNotFoundError:
            raise FileNotFoundError(
                f"{socket.gethostname()} does not see {job.attempts_folder}. Give --out a folder "
                "on a file system that all jobs share."
            ) from None
        break
    return attempt, folder


def _run(argv: list[str], folder: str, job: RowJob) -> tuple[str, int | None]:
    with (
        open(os.path.join(folder, STDOUT), "ab") as stdout,
        open(os.path.join(folder, STDERR), "ab") as stderr,
    ):
        try:
            code = run_program(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                cwd=job.start_folder or folder,
                timeout=job.timeout,
                mpi=job.mpi,
                launcher=job.launcher,
                warning_signal=job.warning_signal,
                shield=job.shield,
            ).returncode
        except subprocess.TimeoutExpired:
            return TIMEOUT, -signal.SIGKILL
        except OSError as error:
            stderr.write(os.fsencode(f"elastic-mpi: The program cannot start: {error}\n"))
            return FAILED, 127
    return FAILED if code else SUCCEEDED, code


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"
