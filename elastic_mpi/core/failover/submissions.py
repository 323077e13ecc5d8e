"""Remembers what a client has asked of its pool, so that it can tell a new coordinator again.

Each graph has an id, which the pool puts on every attempt and copy of the graph's tasks. A key can
be used again with another meaning, but a key with a graph id cannot.

A graph is remembered until the pool calls it *settled*: all that is still needed of it is on disk.
From then on a future needs only its graph id. A few settled graphs stay as spares, in case a copy
is lost.

The client keeps this log because its survival is what a takeover is for, and a log on disk would
put a write in the way of each `submit`. Results are matched by graph id, since random keys and
shuffles defeat fingerprints.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

SPARE_BYTES = 32 * 10**6
ANY_GRAPH = "*"  # This is the graph id of a future that came with no graph, such as scattered data.


@dataclass(eq=False, slots=True)
class Submission:
    """One graph that the client has sent."""

    graph_id: str
    graph: Any  # This is the message as it was sent, or None once it is forgotten.
    size: int = 0
    aliases: tuple[str, ...] = ()  # These are the graph ids of the earlier tasks that it uses.
    futures: int = 0
    is_confirmed: bool = False
    is_settled: bool = False


class Submissions:
    """The graphs and futures of one client.

    Each method is an event. All but `sent` and `fired` report what the coordinator has confirmed.
    """

    def __init__(self, spare_bytes: int = SPARE_BYTES) -> None:
        self.graphs: dict[str, Submission] = {}  # The oldest comes first.
        self.held: dict[Hashable, Submission] = {}
        # These were given to fire_and_forget, and have not ended.
        self.unattended: set[Hashable] = set()
        self._foreign = Submission(ANY_GRAPH, None)
        self._spares: OrderedDict[Submission, None] = OrderedDict()
        self._spare_bytes = spare_bytes
        self._room = spare_bytes

    def sent(self, graph_id: str, graph: Any, size: int) -> None:
        self.graphs[graph_id] = Submission(graph_id, graph, size)

    def confirmed(self, graph_id: str, keys: Iterable[Hashable]) -> None:
        submission = self.graphs[graph_id]
        submission.is_confirmed = True
        self._hold(keys, submission)
        self._review(submission)

    def obtained(self, keys: Iterable[Hashable]) -> None:
        """Note futures that the client got without sending a graph."""
        self._hold(keys, self._foreign)

    def released(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            if submission := self.held.pop(key, None):
                submission.futures -= 1
                self._review(submission)

    def fired(self, keys: Iterable[Hashable]) -> None:
        """Note that these tasks were given to `fire_and_forget`."""
        self.unattended.update(keys)

    def ended(self, keys: Iterable[Hashable]) -> None:
        self.unattended.difference_update(keys)

    def uses(self, graph_id: str, aliases: Iterable[str]) -> None:
        """Note that a graph uses tasks of the graphs whose ids are `aliases`."""
        if submission := self.graphs.get(graph_id):
            submission.aliases = tuple({*submission.aliases, *aliases})

    def settled(self, graph_ids: Iterable[str]) -> None:
        for submission in filter(None, map(self.graphs.get, graph_ids)):
            submission.is_settled = True
            self._review(submission)

    def restarted(self) -> None:
        """Forget all futures, after `Client.restart`."""
        self.released(list(self.held))
        self.unattended.clear()

    def coordinator_changed(self) -> None:
        """Unsettle all graphs, as the new coordinator may not find what the old one had on disk."""
        self._room = self._spare_bytes
        self._spares.clear()
        for submission in self.graphs.values():
            submission.is_settled = False

    def _hold(self, keys: Iterable[Hashable], submission: Submission) -> None:
        for key in keys:
            if key not in self.held:
                self.held[key] = submission
                submission.futures += 1

    def _review(self, submission: Submission) -> None:
        """Forget a graph that is settled, or keep it as a spare if it is small and has futures."""
        if not (submission.is_confirmed and submission.is_settled) or submission.graph is None:
            return
        if not submission.futures or submission.size > self._spare_bytes:
            self._forget(submission)
        elif submission not in self._spares:
            self._spares[submission] = None
            self._room -= submission.size
            while self._room < 0:
                self._forget(next(iter(self._spares)))

    def _forget(self, submission: Submission) -> None:
        if submission in self._spares:
            del self._spares[submission]
            self._room += submission.size
        submission.graph = None
        del self.graphs[submission.graph_id]
