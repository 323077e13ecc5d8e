"""Which of a worker's output its rank sends to the coordinator, and when.

The start of an attempt's output goes at once. Of the rest only the end is held, and goes when the
attempt ends or somebody asks. So a task that prints without end cannot push out the others.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass

from elastic_mpi.core.pool.messages import Excerpt
from elastic_mpi.core.text import shorten

# In characters.
HEAD = TAIL = 32_000
TRICKLE = 10  # for each second, beyond the head
MESSAGE = 150_000
BACKLOG = 4 * MESSAGE
KEY_LENGTH = 120

Writers = tuple[tuple[int, str], ...]


def label_of(key: object) -> str:
    """A task's key as its output is filed under it."""
    return shorten(str(key), KEY_LENGTH)


@dataclass
class _Source:
    began_at: float
    sent: int = 0
    held: str = ""
    omitted: int = 0

    def allowance(self, now: float) -> int:
        return HEAD + int(TRICKLE * (now - self.began_at)) - self.sent


class Excerpts:
    def __init__(self) -> None:
        self._sources: dict[Writers, _Source] = {}
        self._ready: deque[Excerpt] = deque()
        self._size = self._dropped = 0

    def __bool__(self) -> bool:
        return bool(self._sources or self._ready)

    def add(self, writers: Writers, text: str, now: float) -> None:
        source = self._sources.get(writers) or self._sources.setdefault(writers, _Source(now))
        if not source.held and (head := text[: max(0, min(HEAD, source.allowance(now)))]):
            self._put(Excerpt(writers, head))
            source.sent, text = source.sent + len(head), text[len(head) :]
        held = source.held + text
        source.held, source.omitted = held[-TAIL:], source.omitted + max(0, len(held) - TAIL)

    def take(self, running: Collection[int], now: float, *, flush: bool = False) -> list[Excerpt]:
        """What fits into one message. `running` are the attempts that have not ended."""
        for writers, source in list(self._sources.items()):
            has_ended = any(run_id not in running for run_id, _ in writers)
            if source.held and (flush or has_ended or source.allowance(now) >= len(source.held)):
                self._put(Excerpt(writers, source.held, source.omitted))
                source.sent += 0 if flush else len(source.held)
                source.held, source.omitted = "", 0
            if has_ended:
                del self._sources[writers]
        taken = [Excerpt((), "", self._dropped)] if self._dropped else []
        self._dropped, room = 0, MESSAGE
        while self._ready and (room := room - _size_of(self._ready[0])) >= 0:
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
        self._size -= _size_of(excerpt := self._ready.popleft())
        return excerpt


def _size_of(excerpt: Excerpt) -> int:
    return len(excerpt.text) + sum(len(key) + 10 for _, key in excerpt.writers) + 30
