"""Runs attempts at rows on a worker. Each works in a folder of its own, which `map` may accept."""

from __future__ import annotations

import base64
import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import astuple, replace

from elastic_mpi.core.placement.batching import TASK_SECONDS
from elastic_mpi.core.sweeps.named_files import MISSING, Sighting
from elastic_mpi.sweep import layout, placeholders
from elastic_mpi.sweep.syncing import sync_tree
from elastic_mpi.sweep.watching import NamedPath, Watch, WatchOrders, prepare_checkpoints
from elastic_mpi.tasks import draining, run_program

SUCCEEDED = "succeeded"
FAILED = "failed"
TIMEOUT = "timeout"
PENDING = "pending"

STDOUT = "stdout"
STDERR = "stderr"

SYNC_THREADS = 8  # A disk or a server answers calls that wait together with a single commit.


class RowOutcome(Struct, frozen=True, omit_defaults=True):
    """The outcome of one attempt at a row. The field names are part of a stored format."""

    folder: str  # The attempt's folder has this unique name while it is not in a row's place.
    state: str
    exit_code: int | None = None
    signal: str | None = None
    seconds: float | None = None
    attempts: int | None = None  # This includes preempted ones, but none of an earlier `map`.
    host: str | None = None
    baseline: str | None = None  # Earlier releases stored neither this nor `files`.
    files: tuple[Sighting, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        # The pool does not keep a result in whose pickle it finds a path such as /tmp/in.txt.
        return _unpickle_outcome, (base64.b64encode(msgspec.json.encode(self)),)

    def in_words(self) -> str:
        if self.state == TIMEOUT:
            return "it ran for longer than --task-timeout"
        if self.signal:
            return f"it was killed by {self.signal}"
        return "it has no exit code" if self.exit_code is None else f"exit code {self.exit_code}"


def _unpickle_outcome(data: bytes) -> RowOutcome:
    return msgspec.json.decode(base64.b64decode(data), type=RowOutcome)


class RowFailed(Exception):
    """Fails the task of a single row, so that Dask counts and retries the failure."""

    def __init__(self, outcome: RowOutcome) -> None:
        super().__init__(outcome)
        self.outcome = outcome

    def __str__(self) -> str:
        return self.outcome.in_words()


class Template(NamedTuple):
    """A file that is filled in and written into each attempt's folder."""

    name: str
    text: str
    mode: int


@dataclass(frozen=True)
class RowJob:
    """The part of a task that is the same for all rows."""

    command: tuple[str, ...]
    templates: tuple[Template, ...]
    names: frozenset[str]  # These names may stand in braces.
    start_folder: str | None  # With None the program starts in the row's own folder.
    own_folder: str  # The folders of attempts are below this.
    checkpoints_folder: str
    token: str  # This tells one run of `map` from another.
    timeout: float | None = None
    mpi: bool = True
    launcher: str | None = None
    warning_signal: int | None = None
    shield: bool = False
    orders: WatchOrders = WatchOrders()  # noqa: RUF009

    def argv(self, values: Mapping[str, str]) -> list[str]:
        """Fill in the command. A column's value reaches it in UTF-8, whatever the locale."""
        encoded = {
            name: value if name in placeholders.BUILT_IN else os.fsdecode(value.encode())
            for name, value in values.items()
        }
        return [placeholders.fill(word, encoded, self.names) for word in self.command]

    def attempts_of(self, number: int) -> str:
        return os.path.join(self.own_folder, layout.running(number))


class RowRequest(Struct, frozen=True, array_like=True):
    """The part of a task that is specific to one row."""

    row: int
    cells: str  # This is a JSON object of the columns that the command uses.
    program: str | None  # This is None if the program is one of the row's own files.
    checkpoints: str | None  # This names the row's folder of checkpoints, if the command uses one.
    names: tuple[NamedPath, ...]  # These come from the row's values.


def run_rows(requests: Sequence[RowRequest], job: RowJob) -> dict[int, RowOutcome]:
    """Run the first row, and as many more as there is time for. Raise if a lone row fails.

    A success is reported only once its files are on the disk. Only this host can put them there,
    which it does while the next rows run. What all rows name is stamped once for all of them.
    """
    outcomes = {}
    syncs = []
    began = time.monotonic()
    refreshed: set[str] = set()
    common = Watch(job.orders.common, job.orders, refreshed, row=None)
    with ThreadPoolExecutor(SYNC_THREADS) as threads:
        for request in requests:
            outcome = _attempt(request, job, common, refreshed)
            outcomes[request.row] = outcome
            if outcome.state == SUCCEEDED:
                folder = os.path.join(job.attempts_of(request.row), outcome.folder)
                syncs.append(threads.submit(sync_tree, folder))
            if time.monotonic() - began > TASK_SECONDS or draining():
                break
        files = common.end()
    for sync in syncs:
        sync.result()
    outcomes = {row: replace(each, files=(*files, *each.files)) for row, each in outcomes.items()}
    if len(requests) == 1 and outcome.state != SUCCEEDED:
        raise RowFailed(outcomes[request.row])
    return outcomes


def _attempt(request: RowRequest, job: RowJob, common: Watch, refreshed: set[str]) -> RowOutcome:
    number, cells, program, saved_as, names = astuple(request)
    attempts, folder = _new_folder(job, number)
    own = Watch(names, job.orders, refreshed, number)
    # What was missing when the run began has been left by the attempt that was cut short.
    earlier = dict.fromkeys(job.orders.absent, MISSING) if attempts > 1 else {}
    values = {**json.loads(cells), placeholders.ROW: str(number), placeholders.DIR: folder}
    if saved_as:
        values[placeholders.CHECKPOINTS] = os.path.join(job.checkpoints_folder, saved_as)
        now = common.stamps_before() | own.stamps_before()
        earlier = prepare_checkpoints(values[placeholders.CHECKPOINTS], now, job.orders) | earlier
    if earlier:
        common.backdate(earlier)
        own.backdate(earlier)
    for name, text, mode in job.templates:
        descriptor = os.open(os.path.join(folder, name), os.O_WRONLY | os.O_CREAT, mode)
        with open(descriptor, "w", encoding="utf-8", errors="surrogateescape", newline="") as file:
            file.write(placeholders.fill(text, values, job.names))
    typed, *arguments = job.argv(values)
    began = time.monotonic()
    state, code = _run([program or typed, *arguments], folder, job)
    seconds = time.monotonic() - began
    if seconds > TASK_SECONDS:  # Other hosts have had time to make files.
        refreshed.clear()
    return RowOutcome(
        os.path.basename(folder),
        state,
        exit_code=code if code is not None and code >= 0 else None,
        signal=_signal_name(-code) if code is not None and code < 0 else None,
        seconds=round(seconds, 3),
        attempts=attempts,
        host=socket.gethostname(),
        baseline=job.orders.baseline,
        files=tuple(own.end()),
    )


def _new_folder(job: RowJob, number: int) -> tuple[int, str]:
    """Make the next attempt's folder. Earlier ones are still there, which gives its number."""
    for attempt in itertools.count(1):
        folder = os.path.join(job.attempts_of(number), f"{number}-{job.token}-{attempt}")
        try:
            _make_with_parent(folder)
        except FileExistsError:
            continue
        except FileNotFoundError:
            raise FileNotFoundError(
                f"{socket.gethostname()} does not see {job.own_folder}. Give --out a folder "
                "on a file system that all jobs share."
            ) from None
        break
    return attempt, folder


def _make_with_parent(folder: str) -> None:
    """Make a folder and, if need be, the one around it. The rest must be there already."""
    try:
        os.mkdir(folder)
    except FileNotFoundError:
        with contextlib.suppress(FileExistsError):
            os.mkdir(os.path.dirname(folder))
        os.mkdir(folder)


def _run(argv: list[str], folder: str, job: RowJob) -> tuple[str, int | None]:
    """Run the program, and return the row's state and the program's return code."""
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
