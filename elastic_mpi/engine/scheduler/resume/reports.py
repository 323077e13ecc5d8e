"""Tells how many kept results a script has reused, and why not the others."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator

from dask.utils import key_split

from elastic_mpi.core.resume.misses import Miss, in_words
from elastic_mpi.core.text import counted
from elastic_mpi.engine.scheduler.resume.offers import Offers, is_old
from elastic_mpi.engine.scheduler.state.scripts import ScriptRecord
from elastic_mpi.store.journal.pool_log import PoolLog
from elastic_mpi.store.results.copies import Copy

REPORT_AFTER = 1.0  # without a new graph, so that a loop of submits gets one line
REST = 50  # times as long as a report took to make, before the next


class ReuseReports:
    def __init__(self, offers: Offers, log: PoolLog) -> None:
        self._offers, self._log = offers, log
        self._due: dict[ScriptRecord, float] = {}
        self._rest_until = 0.0

    def changed(self, script: ScriptRecord, now: float) -> None:
        self._due[script] = now + REPORT_AFTER

    def postpone(self, script: ScriptRecord) -> None:
        """Workers have yet to answer, so there is nothing true to say."""
        self._due[script] = float("inf")

    def overlooked(self, script: ScriptRecord, file: bytes) -> None:
        if not script.has_overlooked:
            script.has_overlooked = True
            self._log.note(
                f"{file.decode(errors='replace')} changed while the earlier run went on. Such a "
                "file counts as a log or an output, and does not keep results from being reused."
            )

    def tick(self, now: float) -> None:
        for script, due in list(self._due.items()):
            if now >= max(due, self._rest_until):
                began = time.monotonic()
                self.conclude(script)
                self._rest_until = now + REST * (time.monotonic() - began)

    def conclude(self, script: ScriptRecord) -> None:
        if self._due.pop(script, None) is None:
            return
        misses = [miss for _, miss in self._misses(script, self._offers.values())]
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

    def never_for(self, script: ScriptRecord) -> set[Copy]:
        """The offers that are of this script's tasks, and that no run of it can take."""
        if not script.asked.names:
            return set()
        return {copy for copy, miss in self._misses(script, self._offers) if miss.is_final}

    def _misses(self, script: ScriptRecord, offers: Iterable[Copy]) -> Iterator[tuple[Copy, Miss]]:
        own = script.lent if script.clients else script.lent | script.orphaned
        for copy in offers:
            if objection := script.objections.get(copy):
                yield copy, Miss(objection, True)
            elif copy not in script.matched and copy not in own:  # else it was not needed
                key, fingerprint = copy.label.key, copy.label.fingerprint or ""
                name = key_split(key.strip("'"))
                miss = script.asked.miss(key, name, fingerprint, is_old=is_old(copy))
                yield copy, Miss(miss.text.format(name=repr(name)), *miss[1:])
