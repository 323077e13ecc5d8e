"""Tells how many kept results a script has reused, and why it has not reused the others."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Iterator

from dask.utils import key_split

from elastic_mpi.core.resume.misses import Miss, in_words
from elastic_mpi.core.text import counted
from elastic_mpi.engine.scheduler.resume.index import CopyIndex
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.scripts import ScriptRecord
from elastic_mpi.store.results.copies import Copy

REPORT_AFTER = 1.0  # A report waits so long for another graph, so that a loop of submits gets one.
REST_FACTOR = 50  # Reports are apart by so many times as long as one takes to make.


class ReuseReports:
    def __init__(self, state: PoolState, index: CopyIndex) -> None:
        self._index = index
        self._log = state.log
        self._clock = state.clock
        self._due: dict[ScriptRecord, float] = {}
        self._rest_until = 0.0

    def schedule(self, script: ScriptRecord) -> None:
        self._due[script] = self._clock() + REPORT_AFTER

    def postpone(self, script: ScriptRecord) -> None:
        """Say nothing until workers have answered, since nothing true could be said."""
        self._due[script] = math.inf

    def tick(self) -> None:
        now = self._clock()
        for script, due in list(self._due.items()):
            if now >= max(due, self._rest_until):
                began = time.monotonic()
                self.report_now(script)
                self._rest_until = now + REST_FACTOR * (time.monotonic() - began)

    def report_now(self, script: ScriptRecord) -> None:
        if self._due.pop(script, None) is None:
            return
        misses = [miss for _, miss in self._misses(script, self._index.offered_values())]
        why = in_words(miss.text for miss in misses)
        if script.reused:
            text = f"Reused {counted(script.reused, 'kept result')}."
            text += f" Not reused: {why}." if misses else ""
        else:
            text = f"No kept result was reused: {why}." if misses else ""
        is_first = not script.last_report
        if text and text != script.last_report:
            script.last_report = text
            if is_first and not script.reused and any(miss.is_certain for miss in misses):
                self._log.warn(f"resume {script.name}", text)
            else:
                self._log.note(text)

    def useless_to(self, script: ScriptRecord) -> set[Copy]:
        """Return the offers that are of this script's tasks, and that no run of it can take."""
        if not script.asked.names:
            return set()
        return {copy for copy, miss in self._misses(script, self._index.offers()) if miss.is_final}

    def _misses(self, script: ScriptRecord, offers: Iterable[Copy]) -> Iterator[tuple[Copy, Miss]]:
        own = script.lent if script.connected else script.lent | script.orphaned
        for copy in offers:
            if objection := script.objections.get(copy):
                yield copy, Miss(objection, True)
            elif copy not in script.matched and copy not in own:  # The others were not needed.
                key = copy.label.key
                name = key_split(key.strip("'"))
                fingerprint = copy.label.fingerprint or ""
                miss = script.asked.miss(key, name, fingerprint)
                yield copy, miss._replace(text=miss.text.format(name=repr(name)))
