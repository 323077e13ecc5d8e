"""Submits a window of rows at a time to the pool, and accepts the outcomes."""

from __future__ import annotations

import itertools
import json
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import dask
from distributed import Future, as_completed

from elastic_mpi.core.placement.batching import Batching
from elastic_mpi.sweep.attempt import (
    FAILED,
    SUCCEEDED,
    RowFailed,
    RowJob,
    RowOutcome,
    RowRequest,
    run_rows,
)
from elastic_mpi.sweep.command import Command
from elastic_mpi.sweep.folder import OutFolder, RowRecord
from elastic_mpi.sweep.index import Index, RowEntry
from elastic_mpi.sweep.names import RowNames
from elastic_mpi.sweep.placeholders import CHECKPOINTS
from elastic_mpi.sweep.pools import SweepPool
from elastic_mpi.sweep.table import write_table

POLL_INTERVAL = 0.05
COUNT_THREADS_EVERY = 1.0
TABLE_EVERY = 1.0
TABLE_PAUSE_FACTOR = (
    20  # After writing the table, wait at least this many times as long as that took.
)

Task: TypeAlias = "Future[dict[int, RowOutcome]]"


class Feeder:
    """Keeps the pool supplied with rows, and records each row that has ended.

    Quick rows share a task. Dask retries the task of a single row, and the feeder resubmits a row
    that has failed in a shared one. `annotations` are those of a task with a single row.
    """

    def __init__(
        self,
        index: Index,
        out: OutFolder,
        command: Command,
        names: RowNames,
        job: RowJob,
        annotations: Mapping[str, Any],
    ) -> None:
        self._index = index
        self._out = out
        self._command = command
        self._names = names
        self._job = job
        self._annotations = dict(annotations)
        self._retries = annotations.get("retries", 0)
        self._fresh = index.entries(only_to_run=True)
        self._returned: deque[RowEntry] = deque()  # Their task had no time left to run them.
        self._sent: dict[Task, list[RowEntry]] = {}
        self._batching = Batching()
        self._serials = itertools.count()
        self._table_due = 0.0
        self._table_is_stale = False

    def run(
        self, pool: SweepPool, rows: int, report: Callable[[Sequence[RowRecord]], None]
    ) -> None:
        """Run until `rows` rows have ended. `report` is called often, with the latest to end."""
        self._pool = pool
        self._left = rows
        self._ended: Any = as_completed(loop=pool.client.loop)
        measure_at = 0.0
        try:
            while self._left:
                pool.check()
                now = time.monotonic()
                if now >= measure_at:
                    self._batching.set_threads(pool.threads(), now)
                    measure_at = now + COUNT_THREADS_EVERY
                self._fill(self._batching.window(now))
                time.sleep(POLL_INTERVAL)
                report(self._accept(self._ended.next_batch(block=False)))
                if now >= self._table_due:
                    self._write_table()
        finally:
            self._write_table()

    def _write_table(self) -> None:
        if self._table_is_stale:
            began = time.monotonic()
            write_table(self._out, self._index)
            self._table_is_stale = False
            now = time.monotonic()
            self._table_due = now + max(TABLE_EVERY, TABLE_PAUSE_FACTOR * (now - began))

    # These methods send rows to the pool.

    def _fill(self, window: int) -> None:
        """Top up the tasks in flight to `window`, once a quarter of it is free."""
        room = window - len(self._sent)
        if room < window // 4:
            return
        size = self._batching.rows_per_task(self._left)
        batches: list[list[RowEntry]] = []
        while len(batches) < room and (batch := self._take(size)):
            batches.append(batch)
        self._send([batch for batch in batches if len(batch) > 1], retries=0)
        self._send([batch for batch in batches if len(batch) == 1], self._retries)

    def _take(self, count: int) -> list[RowEntry]:
        """Take up to `count` rows that have yet to be sent, those that came back first."""
        returned = [self._returned.popleft() for _ in range(min(count, len(self._returned)))]
        return [*returned, *itertools.islice(self._fresh, count - len(returned))]

    def _send(self, batches: list[list[RowEntry]], retries: int) -> None:
        if not batches:
            return
        serial = next(self._serials)
        keys = [f"row-{batch[0].number}-{self._job.token}-{serial}" for batch in batches]
        requests = [list(map(self._request_for, batch)) for batch in batches]
        with dask.annotate(**{**self._annotations, "retries": retries}):
            tasks = self._pool.client.map(
                run_rows, requests, job=self._job, key=keys, fifo_timeout="0s"
            )
        self._sent.update(zip(tasks, batches, strict=True))
        self._ended.update(tasks)

    def _request_for(self, entry: RowEntry) -> RowRequest:
        values = self._command.values_of(entry.cells)
        program = self._command.program_of(entry.number, values)
        names = tuple(self._names.of_row(entry.number, values).values())
        checkpoints = self._checkpoints_of(entry)
        return RowRequest(entry.number, json.dumps(values), program, checkpoints, names)

    def _checkpoints_of(self, entry: RowEntry) -> str | None:
        if CHECKPOINTS not in self._command.used:
            return None
        return self._out.checkpoints_of(entry.number, entry.fingerprint)

    # These methods receive their outcomes.

    def _accept(self, tasks: list[Task]) -> list[RowRecord]:
        """Move the folders of the rows that these tasks have ended into place, and record them."""
        finished = [task for task in tasks if task.status == "finished"]
        results = self._pool.client.gather(finished, errors="skip") if finished else []
        outcomes = {number: outcome for result in results for number, outcome in result.items()}
        ended = [pair for task in tasks for pair in self._resolve_task(task, outcomes)]
        for entry, _ in ended:
            if entry.outcome:
                self._out.vacate(entry.number, entry.outcome)
        records = [RowRecord(entry.number, entry.fingerprint, outcome) for entry, outcome in ended]
        self._out.place([(record, self._out.attempts_of(record.row)) for record in records])
        self._index.record(records)
        self._left -= len(records)
        self._table_is_stale |= bool(records)
        for entry, outcome in ended:
            # A program that fails often does so at once, which says nothing of a row's duration.
            if outcome.state == SUCCEEDED:
                self._batching.record_duration(outcome.seconds or 0)
                if name := self._checkpoints_of(entry):
                    self._out.remove_checkpoints(name)
        return records

    def _resolve_task(
        self, task: Task, outcomes: Mapping[int, RowOutcome]
    ) -> list[tuple[RowEntry, RowOutcome]]:
        """Return the rows of a task that have ended for good, and submit the others again."""
        batch = self._sent.pop(task)
        first = batch[0]
        if len(batch) == 1:
            return [(first, outcomes.get(first.number) or self._failure_of(task, first))]
        if first.number not in outcomes:
            # The whole task has failed. Run alone, each row will show whether it was the cause.
            self._pool.check()
            self._send([[entry] for entry in batch], self._retries)
            return []
        self._returned += (entry for entry in batch if entry.number not in outcomes)
        ran = [(entry, outcomes[entry.number]) for entry in batch if entry.number in outcomes]
        if not self._retries:
            return ran
        again = [[entry] for entry, outcome in ran if outcome.state != SUCCEEDED]
        self._send(again, self._retries - 1)
        return [(entry, outcome) for entry, outcome in ran if outcome.state == SUCCEEDED]

    def _failure_of(self, task: Task, entry: RowEntry) -> RowOutcome:
        try:
            return task.result()[entry.number]
        except RowFailed as failure:
            return failure.outcome
        except Exception as error:
            self._pool.check()
            text = "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
            return RowOutcome(self._out.make_error_folder(entry.number, text), FAILED)
