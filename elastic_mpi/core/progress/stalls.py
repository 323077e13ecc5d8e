"""Decides which obstacles to a run have lasted long enough to be reported."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

TIMEOUT = 5.0
# Tasks may wait this long with none finishing, while none runs and while some do.
IDLE_TIMEOUT = 30.0
BUSY_TIMEOUT = 300.0
BUSY_FACTOR = 3  # They may also wait so many times as long as the longest task so far.


@dataclass(frozen=True)
class Stall:
    """An obstacle to the run."""

    topic: str  # A stall is announced once for each topic.
    text: str
    delay: float = TIMEOUT  # It is reported when it has lasted this long.
    is_too_wide: bool = False  # A task asks for more ranks than any section has.


@dataclass
class Stalls:
    """Times the obstacles. Those that have lasted long enough are `standing`."""

    standing: list[Stall] = field(default_factory=list)
    _since: dict[str, float] = field(default_factory=dict)

    def found(self, stalls: Iterable[Stall], now: float) -> None:
        """Replace the set of obstacles with those that exist now."""
        by_topic = {stall.topic: stall for stall in stalls}
        self._since = {topic: self._since.get(topic, now) for topic in by_topic}
        self.standing = [s for s in by_topic.values() if now - self._since[s.topic] >= s.delay]


def progress_timeout(*, any_running: bool, longest_task: float) -> float:
    """Return how long tasks may wait with none finishing before that is a stall.

    `longest_task` covers the tasks that have finished, and running ones that declared a duration.
    """
    return max(BUSY_TIMEOUT, BUSY_FACTOR * longest_task) if any_running else IDLE_TIMEOUT
