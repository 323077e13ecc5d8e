"""Bounds the placing and removing in one turn of the event loop. The rest waits for the next."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable

STEPS_A_TURN = 250  # A step is about the work of sending one task.


class LoopBudget:
    def __init__(self, go_on: Callable[[], None]) -> None:
        """Make a budget that calls `go_on` in the turn after one that has run out."""
        self._go_on = go_on
        self._steps = 0
        self._is_paused = False
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()

    @property
    def is_spent(self) -> bool:
        return self._is_paused or self._steps >= STEPS_A_TURN

    def pause(self) -> None:
        """Count every turn as spent, until `resume`."""
        self._is_paused = True

    def resume(self) -> None:
        if self._is_paused:
            self._is_paused = False
            self.spend(STEPS_A_TURN)

    def spend(self, steps: int = 1) -> None:
        if not self._steps:
            asyncio.get_running_loop().call_soon(self._begin_next_turn)
        self._steps += steps

    async def wait_for(self, steps: int) -> None:
        if self.is_spent:
            turn = asyncio.get_running_loop().create_future()
            self._waiting.append((steps, turn))
            await turn
        else:
            self.spend(steps)

    def _begin_next_turn(self) -> None:
        was_spent = self.is_spent
        self._steps = 0
        while self._waiting and not self.is_spent:
            steps, turn = self._waiting.popleft()
            if not turn.done():
                self.spend(steps)
                turn.set_result(None)
        if was_spent:
            self._go_on()
