"""Chooses which of a worker's output its rank sends to the coordinator, and when.

The start of an attempt's output goes at once. Of the rest only the end is held, and goes when the
attempt ends or somebody asks. So a task that prints without end cannot push out the others.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass

from elastic_mpi.core.pool.messages import Excerpt
from elastic_mpi.core.text import shorten

# All sizes are in characters.
HEAD = 32_000
TAIL = 32_000
TRICKLE = 10  # Beyond its head, an attempt may send so much for each second.
MESSAGE = 150_000
BACKLOG = 4 * MESSAGE
KEY_LENGTH = 120

Writers = tuple[tuple[int, str], ...]


def label_of(key: object) -> str:
    """Return the label under which the output of the task with this key is filed."""
    return shorten(str(key), KEY_LENGTH)


@dataclass
class _OutputSource:
    """The output of one set of writers: how much was sent, and the end that is held."""

    began_at: float
    sent: int = 0
    held: str = ""
    omitted: int = 0

    def allowance(self, now: float) -> int:
        return HEAD + int(TRICKLE * (now - self.began_at)) - self.sent


class Excerpts:
    """The output that a rank has yet to send, within a bounded size."""

    def __init__(self) -> None:
        self._sources: dict[Writers, _OutputSource] = {}
        self._ready: deque[Excerpt] = deque()
        self._size = 0
        self._dropped = 0

    def __bool__(self) -> bool:
        return bool(self._sources or self._ready)

    def add(self, writers: Writers, text: str, now: float) -> None:
        source = self._sources.get(writers)
        if source is None:
            source = _OutputSource(now)
            self._sources[writers] = source
        head = "" if source.held else text[: max(0, min(HEAD, source.allowance(now)))]
        if head:
            self._put(Excerpt(writers, head))
            source.sent += len(head)
        held = source.held + text[len(head) :]
        source.held = held[-TAIL:]
        source.omitted += max(0, len(held) - TAIL)

    def take(self, running: Collection[int], now: float, *, flush: bool = False) -> list[Excerpt]:
        """Take what fits into one message. `running` are the attempts that have not ended."""
        for writers, source in list(self._sources.items()):
            has_ended = any(run_id not in running for run_id, _ in writers)
            if source.held and (flush or has_ended or source.allowance(now) >= len(source.held)):
                self._put(Excerpt(writers, source.held, source.omitted))
                source.sent += 0 if flush else len(source.held)
                source.held = ""
                source.omitted = 0
            if has_ended:
                del self._sources[writers]
        taken = [Excerpt((), "", self._dropped)] if self._dropped else []
        self._dropped = 0
        room = MESSAGE
        while self._ready and _size_of(self._ready[0]) <= room:
            room -= _size_of(self._ready[0])
            taken.append(self._pop())
        return taken

    def _put(self, excerpt: Excerpt) -> None:
        last = self._ready[-1] if self._ready else None
        follows = last is not None and last.writers == excerpt.writers and not excerpt.omitted
        if last and follows and len(last.text) + len(excerpt.text) <= HEAD:
            self._size -= _size_of(self._ready.pop())
            excerpt = Excerpt(last.writers, last.text + excerpt.text, last.omitted)
        self._ready.append(excerpt)
        self._size += _size_of(excerpt)
        while self._size > BACKLOG:
            self._dropped += len(self._pop().text)

    def _pop(self) -> Excerpt:
        excerpt = self._ready.popleft()
        self._size -= _size_of(excerpt)
        return excerpt


def _size_of(excerpt: Excerpt) -> int:
    return len(excerpt.text) + sum(len(key) + 10 for _, key in excerpt.writers) + 30
