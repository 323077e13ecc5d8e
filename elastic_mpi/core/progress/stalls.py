"""Which of the things that are in a run's way have lasted long enough to be said."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

TOO_WIDE = "A task is wider than any section"  # `map` knows that stall by these words
TIMEOUT = 5.0
# How long tasks may wait with none finishing, while none runs and while some do.
IDLE_TIMEOUT = 30.0
BUSY_TIMEOUT = 300.0
BUSY_FACTOR = 3  # times the longest task so far


@dataclass(frozen=True)
class Stall:
    topic: str  # it is announced once for each
    text: str
    patience: float = TIMEOUT


@dataclass
class Stalls:
    standing: list[Stall] = field(default_factory=list)
    _since: dict[str, float] = field(default_factory=dict)

    def found(self, stalls: Iterable[Stall], now: float) -> None:
        """These are all that there are now."""
        by_topic = {stall.topic: stall for stall in stalls}
        self._since = {topic: self._since.get(topic, now) for topic in by_topic}
        self.standing = [s for s in by_topic.values() if now - self._since[s.topic] >= s.patience]


def progress_timeout(*, any_running: bool, longest_task: float) -> float:
    """`longest_task` is of those that have finished, or that run and have declared a duration."""
    return max(BUSY_TIMEOUT, BUSY_FACTOR * longest_task) if any_running else IDLE_TIMEOUT
