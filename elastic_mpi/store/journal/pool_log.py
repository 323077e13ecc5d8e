"""Writes the coordinator's notes and warnings both to its log and to the journal."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable

from elastic_mpi.core.text import plain
from elastic_mpi.store.journal.events import Journal

logger = logging.getLogger(__name__)

# Nothing clears a warning about an event, such as a result that cannot be pickled.
CLEARED_BY_SILENCE = 3600.0


class PoolLog:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._seen_at: dict[str, float] = {}  # Each warning's cause was last seen then.
        self._listeners: list[Callable[[str], None]] = []

    def also_warn(self, listener: Callable[[str], None]) -> None:
        """Pass the text of each new warning to a listener too."""
        self._listeners.append(listener)

    def note(self, text: str) -> None:
        logger.info("%s", plain(text))
        self._journal.record("note", level="info", text=text)

    def warn(self, topic: str, text: str) -> None:
        """Give a warning, unless its topic has come up in the last hour and was not cleared."""
        if self._record_once(topic, text):
            for listener in self._listeners:
                listener(text)

    def stalled(self, topic: str, text: str) -> None:
        """Record a warning that holds only while its cause lasts. The caller tells the clients."""
        self._record_once(topic, text, stall=True)

    def cleared(self, topic: str) -> None:
        """Note that a warning's cause has gone, so that it is given again if the cause returns."""
        self._seen_at.pop(topic, None)

    def _record_once(self, topic: str, text: str, **details: bool) -> bool:
        now = time.monotonic()
        seen_at = self._seen_at.get(topic)
        self._seen_at[topic] = now
        if seen_at is not None and now - seen_at < CLEARED_BY_SILENCE:
            return False
        logger.warning("%s", plain(text))
        self._journal.record("note", level="warning", text=text, **details)
        return True
