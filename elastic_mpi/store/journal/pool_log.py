"""What the coordinator tells people, in its log and in the journal."""

from __future__ import annotations

import logging
from collections.abc import Callable

from elastic_mpi.core.text import plain
from elastic_mpi.store.journal.events import Journal

logger = logging.getLogger(__name__)


class PoolLog:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._warned: set[str] = set()
        self._listeners: list[Callable[[str], None]] = []

    def also_warn(self, listener: Callable[[str], None]) -> None:
        self._listeners.append(listener)

    def note(self, text: str) -> None:
        logger.info("%s", plain(text))
        self._journal.record("note", level="info", text=text)

    def warn(self, topic: str, text: str) -> None:
        """Once for each topic."""
        if self._record_once(topic, text):
            for listener in self._listeners:
                listener(text)

    def stalled(self, topic: str, text: str) -> None:
        """A warning that holds only while its cause lasts. The caller tells the clients."""
        self._record_once(topic, text, stall=True)

    def cleared(self, topic: str) -> None:
        """Note that a warning's cause has gone, so that it is given again if the cause returns."""
        self._warned.discard(topic)

    def _record_once(self, topic: str, text: str, **details: bool) -> bool:
        if is_new := topic not in self._warned:
            self._warned.add(topic)
            logger.warning("%s", plain(text))
            self._journal.record("note", level="warning", text=text, **details)
        return is_new
