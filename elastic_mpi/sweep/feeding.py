"""Gives the pool a window of rows at a time, and accepts what comes back."""

from __future__ import annotations

import itertools
import json
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import dask
from distributed import Future, as_completed

from elastic_mpi.sweep.attempt import FAILED, SUCCEEDED, Job, Outcome, RowFailed, run_row
from elastic_mpi.sweep.command import Command
from elastic_mpi.sweep.folder import OutFolder, Record
from elastic_mpi.sweep.index import Entry, Index
from elastic_mpi.sweep.placeholders import CHECKPOINTS
from elastic_mpi.sweep.pools import SweepPool
from elastic_mpi.sweep.table import write_table

STEP = 0.05
SMALLEST_WINDOW = 1000
WINDOW_PER_THREAD = 4  # more than one, so that a fleet sees a backlog to grow for
MEASURE_POOL_EVERY = 2.0
TABLE_EVERY = 1.0
TABLE_REST = 20  # times as long as it took to write


class Feeder:
    def __init__(
        self, index: Index, out: OutFolder, command: Command, job: Job, terms: Mapping[str, Any]
    ) -> None:
        """`terms` are the annotations of each task."""
        self._index, self._out, self._command, self._job = index, out, command, job
        self._terms = dict(terms)
        self._to_run = index.entries(only_to_run=True)
        self._sent: dict[Future[Outcome], Entry] = {}
        self._table_due, self._table_is_stale = 0.0, False

    def run(self, pool: SweepPool, report: Callable[[Sequence[Record]], None]) -> None:
        """`report` is called often, with the rows that have just ended."""
        try:
            self._run(pool, report)
        finally:
            self._write_table()

    def _run(self, pool: SweepPool, report: Callable[[Sequence[Record]], None]) -> None:
        ended: Any = as_completed(loop=pool.client.loop)
        window, measure_at = SMALLEST_WINDOW, 0.0
        while True:
            pool.check()
            if (now := time.monotonic()) >= measure_at:
                window = max(SMALLEST_WINDOW, WINDOW_PER_THREAD * pool.threads())
                measure_at = now + MEASURE_POOL_EVERY
            if (room := window - len(self._sent)) >= window // 4:
                ended.update(self._send(pool, list(itertools.islice(self._to_run, room))))
            if not self._sent:
                return
            time.sleep(STEP)
            report(self._accept(pool, ended.next_batch(block=False)))
            if now >= self._table_due:
                self._write_table()

    def _write_table(self) -> None:
        if self._table_is_stale:
            began = time.monotonic()
            self._out.sync()
            write_table(self._out.table, self._index.columns, self._index.entries())
            now, self._table_is_stale = time.monotonic(), False
            self._table_due = now + max(TABLE_EVERY, TABLE_REST * (now - began))

    def _send(self, pool: SweepPool, entries: list[Entry]) -> list[Future[Outcome]]:
        if not entries:
            return []
        keys = [f"row-{entry.number}-{self._job.token}" for entry in entries]
        arguments = zip(*map(self._arguments_of, entries), strict=True)
        with dask.annotate(**self._terms):
            futures: list[Future[Outcome]] = pool.client.map(
                run_row, *arguments, job=self._job, key=keys, fifo_timeout="0s"
            )
        self._sent.update(zip(futures, entries, strict=True))
        return futures

    def _arguments_of(self, entry: Entry) -> tuple[int, str, str | None, str | None]:
        values = self._command.values_of(entry.cells)
        program = self._command.program_of(entry.number, values)
        return entry.number, json.dumps(values), program, self._checkpoints_of(entry)

    def _checkpoints_of(self, entry: Entry) -> str | None:
        """A row that has changed does not go on from those of its earlier self."""
        if CHECKPOINTS not in self._command.used:
            return None
        return "-".join([str(entry.number), *(part[:8] for part in entry.fingerprint)])

    def _accept(self, pool: SweepPool, futures: list[Future[Outcome]]) -> list[Record]:
        finished = {future.key: future for future in futures if future.status == "finished"}
        results = pool.client.gather(list(finished.values()), errors="skip") if finished else []
        outcomes = {int(outcome.folder.partition("-")[0]): outcome for outcome in results}
        records = []
        for future in futures:
            entry = self._sent.pop(future)
            outcome = outcomes.get(entry.number) or self._failure_of(pool, future, entry)
            records.append(Record(entry.number, entry.fingerprint, outcome))
            if entry.outcome:
                self._out.vacate(entry.number, entry.outcome)
            if outcome.state == SUCCEEDED and (name := self._checkpoints_of(entry)):
                self._out.forget_checkpoints(name)
        self._out.place(records, self._out.running)
        self._index.record(records)
        self._table_is_stale |= bool(records)
        return records

    def _failure_of(self, pool: SweepPool, future: Future[Outcome], entry: Entry) -> Outcome:
        try:
            return future.result()
        except RowFailed as failure:
            return failure.outcome
        except Exception as error:
            pool.check()
            text = "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
            return Outcome(self._out.stand_in(entry.number, text), FAILED)
