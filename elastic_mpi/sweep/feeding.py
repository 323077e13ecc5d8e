"""Gives the pool a window of rows at a time, and accepts what comes back."""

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
    Order,
    RowFailed,
    RowJob,
    RowOutcome,
    run_rows,
)
from elastic_mpi.sweep.command import Command
from elastic_mpi.sweep.folder import OutFolder, RowRecord
from elastic_mpi.sweep.index import Index, RowEntry
from elastic_mpi.sweep.placeholders import CHECKPOINTS
from elastic_mpi.sweep.pools import SweepPool
from elastic_mpi.sweep.table import write_table

STEP = 0.05
MEASURE_POOL_EVERY = 1.0
TABLE_EVERY = 1.0
TABLE_REST = 20  # times as long as it took to write

Task: TypeAlias = "Future[dict[int, RowOutcome]]"


class Feeder:
    def __init__(
        self, index: Index, out: OutFolder, command: Command, job: RowJob, terms: Mapping[str, Any]
    ) -> None:
        """`terms` are the annotations of a task that has one row."""
        self._index, self._out, self._command, self._job = index, out, command, job
        self._terms, self._retries = dict(terms), terms.get("retries", 0)
        self._fresh, self._returned = index.entries(only_to_run=True), deque[RowEntry]()
        self._sent: dict[Task, list[RowEntry]] = {}
        self._batching, self._serials = Batching(), itertools.count()
        self._table_due, self._table_is_stale = 0.0, False

    def run(
        self, pool: SweepPool, rows: int, report: Callable[[Sequence[RowRecord]], None]
    ) -> None:
        """`report` is called often, with the rows that have just ended."""
        self._pool, self._left = pool, rows
        self._ended: Any = as_completed(loop=pool.client.loop)
        measure_at = 0.0
        try:
            while self._left:
                pool.check()
                if (now := time.monotonic()) >= measure_at:
                    self._batching.pool_has(pool.threads(), now)
                    measure_at = now + MEASURE_POOL_EVERY
                self._fill(self._batching.window(now))
                time.sleep(STEP)
                report(self._accept(self._ended.next_batch(block=False)))
                if now >= self._table_due:
                    self._write_table()
        finally:
            self._write_table()

    def _write_table(self) -> None:
        if self._table_is_stale:
            began = time.monotonic()
            self._out.sync()
            index, out = self._index, self._out
            write_table(out.table, index.columns, index.entries(), draft_folder=out.running)
            now, self._table_is_stale = time.monotonic(), False
            self._table_due = now + max(TABLE_EVERY, TABLE_REST * (now - began))

    # Sending

    def _fill(self, window: int) -> None:
        if (room := window - len(self._sent)) >= window // 4:
            size = self._batching.rows_per_task(self._left)
            batches = iter(lambda: list(itertools.islice(iter(self._next, None), size)), [])
            chosen = list(itertools.islice(batches, room))
            self._send([batch for batch in chosen if batch[1:]], retries=0)
            self._send([batch for batch in chosen if not batch[1:]], self._retries)

    def _next(self) -> RowEntry | None:
        return self._returned.popleft() if self._returned else next(self._fresh, None)

    def _send(self, batches: list[list[RowEntry]], retries: int) -> None:
        if not batches:
            return
        token, serial = self._job.token, next(self._serials)
        keys = [f"row-{batch[0].number}-{token}-{serial}" for batch in batches]
        orders = [list(map(self._order_for, batch)) for batch in batches]
        with dask.annotate(**{**self._terms, "retries": retries}):
            tasks = self._pool.client.map(
                run_rows, orders, job=self._job, key=keys, fifo_timeout="0s"
            )
        self._sent.update(zip(tasks, batches, strict=True))
        self._ended.update(tasks)

    def _order_for(self, entry: RowEntry) -> Order:
        values = self._command.values_of(entry.cells)
        program = self._command.program_of(entry.number, values)
        return Order(entry.number, json.dumps(values), program, self._checkpoints_of(entry))

    def _checkpoints_of(self, entry: RowEntry) -> str | None:
        """A row that has changed does not go on from those of its earlier self."""
        if CHECKPOINTS not in self._command.used:
            return None
        return "-".join([str(entry.number), *(part[:8] for part in entry.fingerprint)])

    # Receiving

    def _accept(self, tasks: list[Task]) -> list[RowRecord]:
        finished = [task for task in tasks if task.status == "finished"]
        results = self._pool.client.gather(finished, errors="skip") if finished else []
        outcomes = {number: outcome for result in results for number, outcome in result.items()}
        ended = [pair for task in tasks for pair in self._settle(task, outcomes)]
        for entry, _ in ended:
            if entry.outcome:
                self._out.vacate(entry.number, entry.outcome)
        records = [RowRecord(entry.number, entry.fingerprint, outcome) for entry, outcome in ended]
        self._out.place(records, self._out.running)
        self._index.record(records)
        self._left -= len(records)
        self._table_is_stale |= bool(records)
        for entry, outcome in ended:
            if outcome.state == SUCCEEDED:  # a program that fails often does so at once
                self._batching.row_took(outcome.seconds or 0)
                if name := self._checkpoints_of(entry):
                    self._out.forget_checkpoints(name)
        return records

    def _settle(
        self, task: Task, outcomes: Mapping[int, RowOutcome]
    ) -> list[tuple[RowEntry, RowOutcome]]:
        """Returns the rows that have ended for good, and sees to the others."""
        first, *others = batch = self._sent.pop(task)
        if not others:
            return [(first, outcomes.get(first.number) or self._failure_of(task, first))]
        if first.number not in outcomes:  # alone, each will show whether it was the cause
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
            return RowOutcome(self._out.stand_in(entry.number, text), FAILED)
