"""Tells how many kept results a script has reused, and why it has not reused the others."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from dask.utils import key_split

from elastic_mpi.core.resume.misses import Miss, in_words
from elastic_mpi.core.resume.retention import SCRIPT
from elastic_mpi.core.text import counted
from elastic_mpi.engine.scheduler.resume.index import CopyIndex
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.scripts import ScriptRecord
from elastic_mpi.store.results.discarding import VALUES

REPORT_AFTER = 1.0  # A report waits so long for another graph, so that a loop of submits gets one.
REST_FACTOR = 50  # Reports are apart by so many times as long as one takes to make.
MAX_EXPLAINED = 100_000  # A report looks at so many of the newest offers.


class ReuseReports:
    def __init__(self, state: PoolState, index: CopyIndex) -> None:
        self._index = index
        self._is_cache = state.settings.cache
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
        misses = list(self._misses(script))
        why = in_words(script.asked.objections + Counter(miss.text for miss in misses))
        is_certain = bool(script.asked.objections) or any(miss.is_certain for miss in misses)
        if script.reused:
            text = f"Reused {counted(script.reused, 'kept result')}."
            text += f" Not reused: {why}." if why else ""
        else:
            text = f"No kept result was reused: {why}." if why else ""
        is_first = not script.last_report
        if text and text != script.last_report:
            script.last_report = text
            if is_first and not script.reused and is_certain:
                self._log.warn(f"resume {script.process}", text)
            else:
                self._log.note(text)

    def _misses(self, script: ScriptRecord) -> Iterator[Miss]:
        """Explain the offers that have matched no task, as far as they concern this script.

        Those are the ones of a run that it resumes. For a task that has found nothing, they are
        also the ones with its name, from the last script to have had such tasks.
        """
        asked = script.asked
        if not (asked.unmatched or asked.predecessors):
            return
        last_to_have: dict[str, str | None] = {}
        for copy, offer in islice(self._index.newest_offers(), MAX_EXPLAINED):
            label = copy.label
            signature = label.meta.get(SCRIPT)
            # What a client held as it died is the next client's to miss, even in the same process.
            is_own = signature == script.signature and (self._is_cache or not script.connected)
            was_seen = script.process in (offer.matched_by, offer.dropped_by)
            if is_own or was_seen or label.kind not in VALUES:
                continue
            name = key_split(label.key.strip("'"))
            is_last = (
                name in asked.unmatched and last_to_have.setdefault(name, signature) == signature
            )
            if is_last or signature in asked.predecessors:
                miss = asked.miss(label.key, name, label.fingerprint or "")
                yield miss._replace(text=miss.text.format(name=repr(name)))
