"""Queues, variables and extensions go with their coordinator. To use one then is an error.

Only their names are handed over. A name is free again once no client of that time is left.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from distributed import Scheduler
from distributed.comm import Comm

from elastic_mpi.engine.scheduler.failover.notes import HandoverNotes
from elastic_mpi.engine.scheduler.state.handlers import Handler, wrap_handler
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.store.handover import Handover

REMEMBERED = 10_000
_SETS, _ADDS, _READS = "sets", "adds", "reads"
_OPS = {
    "queue_put": ("Queue", _ADDS),
    "queue_get": ("Queue", _READS),
    "queue_qsize": ("Queue", _READS),
    "variable_set": ("Variable", _SETS),
    "variable_get": ("Variable", _READS),
    "event_set": ("Event", _SETS),
    "event_clear": ("Event", _SETS),
    "event_wait": ("Event", _READS),
    "event_is_set": ("Event", _READS),
    "publish_put": ("dataset", _SETS),
    "publish_get": ("dataset", _READS),
    "set_metadata": ("metadata", _SETS),
    "get_metadata": ("metadata", _READS),
}
_Name = tuple[str, str]  # the kind, and the `repr` of its name


class _Handlers(dict[str, Callable[..., Any]]):
    """Dask answers None to a call that has no handler, and a library takes that for data."""

    def __init__(self, handlers: dict[str, Callable[..., Any]], testament: HandoverNotes) -> None:
        super().__init__(handlers)
        self._testament = testament

    def __missing__(self, op: str) -> Callable[..., NoReturn]:
        if not self._testament.has_earlier_clients():
            raise KeyError(op)

        def refuse(**_: Any) -> NoReturn:
            raise ElasticMPIError(
                f"The coordinator has no handler {op!r}. What a library adds to the scheduler "
                "without a plugin, as Optuna's DaskStorage does, is lost in a change of "
                "coordinator. Keep that state in your script, or in a file."
            )

        return refuse


class LostState:
    def __init__(self, scheduler: Scheduler, handover: Handover, testament: HandoverNotes) -> None:
        self._handover, self._testament = handover, testament
        self._lost: set[_Name] = set(handover.take("names", list[_Name], []))
        self._used: dict[_Name, None] = {}
        scheduler.handlers = _Handlers(scheduler.handlers, testament)
        for op in _OPS:
            wrap_handler(scheduler, op, self._use)
        wrap_handler(scheduler, "queue_create", self._create_queue)
        wrap_handler(scheduler, "publish_list", self._list_datasets)

    async def _use(self, op: str, dasks: Handler, comm: Comm, **message: Any) -> Any:
        kind, effect = _OPS[op]
        names = [(kind, repr(name)) for name in _names_in(message)]
        if effect == _SETS:
            self._lost.difference_update(names)
        self._refuse(names)
        if effect != _READS:
            await self._note(names)
        return await dasks(comm, **message)

    async def _create_queue(self, _: str, dasks: Handler, comm: Comm, **message: Any) -> Any:
        await self._note([("Queue", repr(message["name"]))])
        return await dasks(comm, **message)

    async def _list_datasets(self, _: str, dasks: Handler, comm: Comm, **message: Any) -> Any:
        self._refuse([name for name in self._lost if name[0] == "dataset"])
        return await dasks(comm, **message)

    def _refuse(self, names: list[_Name]) -> None:
        # The calls of an earlier client, and of its tasks, are held until it is back.
        is_missed = bool(self._lost) and self._testament.has_earlier_clients()
        if self._lost and not (is_missed or self._testament.awaited.clients):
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
        return list(message["keys"][:1])  # of metadata, a path
    return list(message["names"]) if "names" in message else [message["name"]]
