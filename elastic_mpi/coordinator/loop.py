"""An event loop whose timers keep running when thousands of sockets are ready at once."""

from __future__ import annotations

import asyncio
import selectors
from collections import deque
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

SOCKETS_A_TURN = 128


class _FairSelector(selectors.DefaultSelector):
    """Hands out the ready sockets a few at a time, and all of them before it polls again."""

    def __init__(self) -> None:
        super().__init__()
        self._ready: deque[tuple[selectors.SelectorKey, int]] = deque()

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if not self._ready:
            ready = super().select(timeout)
            if len(ready) <= SOCKETS_A_TURN:
                return ready
            self._ready.extend(ready)
        turn = (self._ready.popleft() for _ in range(min(SOCKETS_A_TURN, len(self._ready))))
        # A socket that has been closed or changed meanwhile is left to the next poll.
        return [(key, events) for key, events in turn if self.get_map().get(key.fd) is key]


def run(main: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine as `asyncio.run` does, on such a loop."""
    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(_FairSelector())) as runner:
        asyncio.set_event_loop(runner.get_loop())
        try:
            return runner.run(main)
        finally:
            asyncio.set_event_loop(None)
