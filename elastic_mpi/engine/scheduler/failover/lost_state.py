"""Makes an error of using a queue, variable or extension that has gone with its coordinator.

Only their names are handed over. A name is free again once no client of that time is left.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NoReturn

from distributed.comm import Comm

from elastic_mpi.engine.scheduler.clients.links import Links
from elastic_mpi.engine.scheduler.failover.predecessor_notes import PredecessorNotes
from elastic_mpi.engine.scheduler.state.handlers import Handler, wrap_handler
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.errors import ElasticMPIError

REMEMBERED = 10_000


class _Effect(Enum):
    SETS = auto()
    ADDS = auto()
    READS = auto()


_OPS = {
    "queue_put": ("Queue", _Effect.ADDS),
    "queue_get": ("Queue", _Effect.READS),
    "queue_qsize": ("Queue", _Effect.READS),
    "variable_set": ("Variable", _Effect.SETS),
    "variable_get": ("Variable", _Effect.READS),
    "event_set": ("Event", _Effect.SETS),
    "event_clear": ("Event", _Effect.SETS),
    "event_wait": ("Event", _Effect.READS),
    "event_is_set": ("Event", _Effect.READS),
    "publish_put": ("dataset", _Effect.SETS),
    "publish_get": ("dataset", _Effect.READS),
    "set_metadata": ("metadata", _Effect.SETS),
    "get_metadata": ("metadata", _Effect.READS),
}
_Name = tuple[str, str]  # It has the kind of the thing, and the `repr` of its name.


class _RefusingHandlers(dict[str, Callable[..., Any]]):
    """Dask answers None to a call that has no handler, and a library takes that for data."""

    def __init__(
        self, handlers: dict[str, Callable[..., Any]], may_be_lost: Callable[[], bool]
    ) -> None:
        super().__init__(handlers)
        self._may_be_lost = may_be_lost

    def __missing__(self, op: str) -> Callable[..., NoReturn]:
        if not self._may_be_lost():
            raise KeyError(op)

        def refuse(**_: Any) -> NoReturn:
            raise ElasticMPIError(
                f"The coordinator has no handler {op!r}. What a library adds to the scheduler "
                "without a plugin, as Optuna's DaskStorage does, is lost in a change of "
                "coordinator. Keep that state in your script, or in a file."
            )

        return refuse


class LostState:
    def __init__(self, state: PoolState, earlier: PredecessorNotes, links: Links) -> None:
        self._handover = state.handover
        self._earlier = earlier
        self._links = links
        self._lost: set[_Name] = set(state.handover.take("names", list[_Name], []))
        self._used: dict[_Name, None] = {}
        scheduler = state.scheduler
        scheduler.handlers = _RefusingHandlers(scheduler.handlers, self._has_earlier_clients)
        for op in _OPS:
            wrap_handler(scheduler, op, self._use)
        wrap_handler(scheduler, "queue_create", self._create_queue)
        wrap_handler(scheduler, "publish_list", self._list_datasets)

    def _has_earlier_clients(self) -> bool:
        return any(each.client in self._earlier.returned_clients for each in self._links.scripts)

    async def _use(self, op: str, stock: Handler, comm: Comm, **message: Any) -> Any:
        kind, effect = _OPS[op]
        names = [(kind, repr(name)) for name in _names_in(message)]
        if effect is _Effect.SETS:
            self._lost.difference_update(names)
        self._refuse_lost(names)
        if effect is not _Effect.READS:
            await self._note(names)
        return await stock(comm, **message)

    async def _create_queue(self, _: str, stock: Handler, comm: Comm, **message: Any) -> Any:
        await self._note([("Queue", repr(message["name"]))])
        return await stock(comm, **message)

    async def _list_datasets(self, _: str, stock: Handler, comm: Comm, **message: Any) -> Any:
        self._refuse_lost([name for name in self._lost if name[0] == "dataset"])
        return await stock(comm, **message)

    def _refuse_lost(self, names: list[_Name]) -> None:
        # The calls of an earlier client, and of its tasks, are held until it is back.
        is_missed = bool(self._lost) and self._has_earlier_clients()
        if self._lost and not (is_missed or self._earlier.awaited.clients):
            self._lost.clear()
            self._handover.note("names", self._describe)
        for kind, name in self._lost.intersection(names) if is_missed else ():
            fix = "Make one with another name" if kind == "Queue" else "Set it again"
            raise ElasticMPIError(
                f"The {kind} {name} was lost in a change of coordinator, which does not carry "
                f"over queues, variables, events, datasets or metadata. {fix}."
            )

    async def _note(self, names: list[_Name]) -> None:
        if not all(name in self._used for name in names):
            self._used.update(dict.fromkeys(names))
            while len(self._used) > REMEMBERED:
                del self._used[next(iter(self._used))]
            self._handover.note("names", self._describe)
            await self._handover.flush()

    def _describe(self) -> list[_Name]:
        return [*self._lost, *self._used][-REMEMBERED:]


def _names_in(message: dict[str, Any]) -> list[Any]:
    if "keys" in message and "names" not in message and "name" not in message:
        return list(message["keys"][:1])  # The keys of metadata are a path.
    return list(message["names"]) if "names" in message else [message["name"]]
