"""Dask's scheduler, with each method that a pool changes handed to the subject that knows why.

Every override passes on the arguments that it does not read, so that a newer Dask may add some.
`engine/compat/uses.py` lists them all.
"""

from __future__ import annotations

import asyncio
import functools
import logging
import math
import time
from collections.abc import Awaitable, Callable, Collection, Iterable
from pathlib import Path
from typing import Any, ClassVar

from dask.typing import Key
from distributed import Scheduler
from distributed.comm import Comm
from distributed.core import Status
from distributed.scheduler import DEFAULT_EXTENSIONS, TaskState, WorkerState

from elastic_mpi.engine import carried, wire
from elastic_mpi.engine.carried import Carried
from elastic_mpi.engine.comm.private_http import restrict_to_owner
from elastic_mpi.engine.compat.patches import clean_up_events_early
from elastic_mpi.engine.compat.versions import compare_distinct_versions, shared
from elastic_mpi.engine.packing import sealed_values
from elastic_mpi.engine.scheduler.attempts.acceptance import Outcome
from elastic_mpi.engine.scheduler.attempts.dispatch import Unsendable
from elastic_mpi.engine.scheduler.clients import large_maps
from elastic_mpi.engine.scheduler.clients.fusion import carry_annotations_through_fusion
from elastic_mpi.engine.scheduler.parts import Parts
from elastic_mpi.engine.scheduler.results import last_copies
from elastic_mpi.engine.scheduler.results.memory_manager import PoolMemoryManager
from elastic_mpi.engine.scheduler.resume.scripts import Graph
from elastic_mpi.engine.scheduler.shuffle.p2p import PoolShuffles
from elastic_mpi.engine.scheduler.state.barriers import can_keep
from elastic_mpi.engine.scheduler.state.errors import is_lost_for_good
from elastic_mpi.engine.scheduler.state.pool import Surroundings
from elastic_mpi.engine.scheduler.state.records import TaskRecord, Withhold
from elastic_mpi.engine.scheduler.workers.arrivals import WorkerRefused
from elastic_mpi.engine.scheduler.workers.peer_news import STOCK_OP
from elastic_mpi.transport.scheduler_file import Contact

logger = logging.getLogger(__name__)
CLOSE_TIMEOUT = 5.0
_REASONS_TO_CLOSE = {"idle-timeout-exceeded": "it was idle (--idle-timeout)"}


class PoolScheduler(Scheduler):
    def __init__(
        self, given: Surroundings, before_closing: Callable[[str], Awaitable[None]], **options: Any
    ) -> None:
        self._before_closing = before_closing
        self._published: dict[str, Any] = {}  # The scheduler file has these beyond Dask's fields.
        self._has_hung_up = False
        self._graph = Carried(Graph())
        memory_manager = functools.partial(PoolMemoryManager, is_needed=self._is_replica_needed)
        extensions = {**DEFAULT_EXTENSIONS, "amm": memory_manager, "shuffle": PoolShuffles}
        clean_up_events_early()
        compare_distinct_versions()
        carry_annotations_through_fusion()
        super().__init__(extensions=extensions, **options)
        restrict_to_owner(self)
        # The extension stays for the dashboard's sake. Without its plugin it never runs.
        for name, plugin in list(self.plugins.items()):
            if plugin is self.extensions.get("stealing"):
                self.remove_plugin(name)
        self.parts = Parts(self, given)
        self._tasks = self.parts.state.tasks
        self._workers = self.parts.state.workers
        self.handlers.update(
            set_resources=self._set_resources, terminate=self._shut_down, who_has=self._tell_who_has
        )
        self.stream_handlers["close-client"] = self._close_client

    def publish(self, contact: Contact, path: Path | None, link_timeout: float) -> None:
        """Open the pool, just before others can find it."""
        self._published = contact.to_json()
        file = str(path.absolute()) if path else None
        options = wire.LinkOptions(
            contact.pool or "", contact.campaign, contact.epoch, self.address, file, link_timeout
        )
        self.parts.clients.links.invite(options)
        self.parts.failover.recovery.begin()

    def identity(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {**super().identity(*args, **kwargs), "type": "Scheduler", **self._published}

    async def close(self, *args: Any, reason: str = "unknown", **kwargs: Any) -> None:
        await self._before_closing(_REASONS_TO_CLOSE.get(reason, reason))
        self.parts.resume.reuse.close()
        self.parts.resume.script_ends.close()
        await self.parts.attempts.scratch_folders.close(for_good=not self._has_hung_up)
        await self.parts.clients.links.say_stopped()
        # Dask waits without end for a frozen peer, and can stop half way if one is dialling.
        try:
            async with asyncio.timeout(CLOSE_TIMEOUT):
                await super().close(*args, **kwargs, reason=reason)  # type: ignore[misc]
        except Exception:
            logger.debug("The scheduler did not close in good order, and hangs up.", exc_info=True)
            for comm in list(self._comms):
                comm.abort()
            self.status = Status.closed
            self.stop()
            self._event_finished.set()

    def hang_up(self) -> None:
        """Seem killed to workers and clients, so that they keep all they have for a successor."""
        self._has_hung_up = True
        self.stop()
        self.parts.clients.links.hang_up()
        for comm in list(self._comms):
            comm.abort()

    async def _shut_down(self) -> None:
        self.parts.resume.retention.coordinator_ends()
        for cs in [cs for cs in self.clients.values() if cs.client_key != last_copies.HOLDER]:
            self.parts.results.last_copies.before_client_leaves(cs.client_key)
            self.client_releases_keys([ts.key for ts in cs.wants_what], cs.client_key)
        await self.close(reason="a client shut it down")

    # Records are made and dropped

    def new_task(self, *args: Any, **kwargs: Any) -> TaskState:
        ts = super().new_task(*args, **kwargs)
        self._tasks.add(ts)
        return ts

    def _remove_key(self, key: Key, *args: Any, **kwargs: Any) -> None:
        self._tasks.remove(self._task(key))
        super()._remove_key(key, *args, **kwargs)

    def _task(self, key: Key) -> TaskRecord:
        return self._tasks[self.tasks[key]]

    async def add_worker(self, comm: Comm, *args: Any, **registration: Any) -> None:
        try:
            await self.parts.workers.arrivals.admit(comm, registration)
        except WorkerRefused as refusal:
            await comm.write({"status": "error", "message": str(refusal), "time": time.time()})
            return
        registration["versions"] = shared(registration["versions"])
        await super().add_worker(comm, *args, **registration)

    async def remove_worker(
        self, address: str, *args: Any, expected: bool = False, close: bool = True, **kwargs: Any
    ) -> Any:
        departures = self.parts.workers.departures
        worker = self._workers.get(self.coerce_address(address))
        if worker and self.status is not Status.closed:
            await departures.wait_for_turn(worker)
        if not worker or worker.has_left or self.status is Status.closed or self._has_hung_up:
            return "already-removed"
        if expected and close:
            departures.dismiss(worker, "a client retired its worker")
        with departures.removing(worker, expected=expected):
            # Dask would charge every task on the worker. `Failures` charges those that deserve it.
            return await super().remove_worker(address, *args, expected=True, close=close, **kwargs)

    # Workers

    def handle_worker_status_change(
        self, status: str | Status, worker: str | WorkerState, *args: Any, **kwargs: Any
    ) -> None:
        record = self._workers.get(worker) if isinstance(worker, str) else self._workers[worker]
        if record and not record.has_left:
            own = Status[status] if isinstance(status, str) else status
            status = self._workers.status_for(record, own)
            super().handle_worker_status_change(status, record.ws, *args, **kwargs)

    def close_worker(self, worker: str, *args: Any, **kwargs: Any) -> None:
        if record := self._workers.get(worker):
            self.parts.workers.departures.dismiss(record, "a client closed its worker")
        super().close_worker(worker, *args, **kwargs)

    async def check_worker_ttl(self, *args: Any, **kwargs: Any) -> None:
        for worker in self._workers:
            if worker.supervisor:  # Its rank knows whether it lives, whoever has the GIL.
                worker.ws.last_seen = time.time()
        await super().check_worker_ttl(*args, **kwargs)

    async def restart_workers(
        self, workers: list[str] | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        addresses = self.workers if workers is None else workers
        chosen = list(filter(None, map(self._workers.get, addresses)))
        supervised = [worker for worker in chosen if worker.supervisor]
        stock = [worker.address for worker in chosen if not worker.supervisor]
        ours = await self.parts.workers.restarts.restart(supervised, **kwargs)
        return {**ours, **await super().restart_workers(stock, *args, **kwargs)}

    async def register_nanny_plugin(
        self, comm: Any, plugin: bytes, name: str, idempotent: bool, *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        if not self.parts.workers.nanny_plugins.add(name, plugin, idempotent):
            return {}
        answers = await super().register_nanny_plugin(comm, plugin, name, False, *args, **kwargs)
        return await self._spread_nanny_plugin(name, answers)

    async def unregister_nanny_plugin(
        self, comm: Any, name: str, *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        self.parts.workers.nanny_plugins.remove(name)
        answers = await super().unregister_nanny_plugin(comm, name, *args, **kwargs)
        return await self._spread_nanny_plugin(name, answers)

    async def _spread_nanny_plugin(self, name: str, of_nannies: dict[str, Any]) -> dict[str, Any]:
        await self.parts.failover.plugins.store()
        return await self.parts.workers.nanny_plugins.refresh_workers(name, of_nannies)

    # Messages and calls to workers

    def worker_send(self, worker: str, msg: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if msg["op"] != STOCK_OP or not self.parts.workers.peer_news.is_enabled:
            super().worker_send(worker, msg, *args, **kwargs)

    async def broadcast(self, *args: Any, serializers: Any = None, **kwargs: Any) -> dict[str, Any]:
        """Keep a call to all workers, as for a plugin, from failing for one that leaves."""
        # Dask passes a client's serializers only to a handler that names them.
        kwargs["serializers"] = serializers
        is_to_all = kwargs.get("workers") is None and not kwargs.get("nanny")
        if not is_to_all or kwargs.get("on_error", "raise") != "raise":
            return await super().broadcast(*args, **kwargs)
        answers = await super().broadcast(*args, **{**kwargs, "on_error": "return"})
        return await self.parts.workers.calls.without_the_departed(answers)

    async def replicate(
        self,
        keys: list[Key],
        n: int | None = None,
        workers: Iterable[str] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> dict[str, Any] | None:
        replicate = super().replicate
        return await self.parts.workers.calls.replicate(
            keys, workers, lambda left, targets: replicate(left, n, targets, *args, **kwargs)
        )

    async def gather_on_worker(
        self, worker_address: str, who_has: dict[Key, list[str]], *args: Any, **kwargs: Any
    ) -> set[Key]:
        fetch = functools.partial(
            super().gather_on_worker, worker_address, who_has, *args, **kwargs
        )
        return await self.parts.workers.calls.fetch(who_has, fetch)

    # Placing tasks

    def is_rootish(self, ts: TaskState, *args: Any, **kwargs: Any) -> bool:
        has_no_queue = math.isinf(self.WORKER_SATURATION) or not ts._queueable
        if has_no_queue and (self._workers.withheld[Withhold.RESERVED] or not self.running):
            return False  # Dask would choose among all workers, or leave the task in no line.
        is_special = self.parts.placement.choice.is_special(self._tasks[ts])
        return not is_special and super().is_rootish(ts, *args, **kwargs)

    def decide_worker_non_rootish(
        self, ts: TaskState, *args: Any, **kwargs: Any
    ) -> WorkerState | None:
        choice = self.parts.placement.choice
        task = self._tasks[ts]
        if choice.suits_dask(task):
            ws = super().decide_worker_non_rootish(ts, *args, **kwargs)
            if ws and choice.approves(task, ws):
                return ws
        return choice.choose(task)

    def decide_worker_rootish_queuing_enabled(
        self, *args: Any, **kwargs: Any
    ) -> WorkerState | None:
        queueing = self.parts.placement.queueing
        if queueing.must_wait:
            return None
        return queueing.choose() or super().decide_worker_rootish_queuing_enabled(*args, **kwargs)

    def bulk_schedule_unrunnable_after_adding_worker(
        self, ws: WorkerState, *args: Any, **kwargs: Any
    ) -> Any:
        # Dask goes on to call `stimulus_queue_slots_maybe_opened`, which tries the waiting tasks.
        self.parts.placement.choice.on_worker_available(ws)
        return {}

    def stimulus_queue_slots_maybe_opened(
        self, *args: Any, stimulus_id: str, **kwargs: Any
    ) -> None:
        self.parts.placement.lines.place_all(stimulus_id)

    def check_idle_saturated(self, ws: WorkerState, *args: Any, **kwargs: Any) -> None:
        placement = self.parts.placement
        if ws is not placement.queueing.prefetcher:  # That one is checked after its last task.
            super().check_idle_saturated(ws, *args, **kwargs)
            placement.review_load(ws)

    def _set_resources(self, worker: str, resources: dict[str, float] | None = None) -> str:
        answer = self.add_resources(worker, resources)
        self.parts.placement.choice.on_worker_available(self.workers[worker])
        return answer

    # Attempts

    def _add_to_processing(self, ts: TaskState, ws: WorkerState, *args: Any, **kwargs: Any) -> Any:
        task = self._tasks[ts]
        if task.orphan and ws not in self.running:
            with carried.counted_as_running(self.running, ws):
                return self._add_to_processing(ts, ws, *args, **kwargs)
        if ts.dependencies and not task.orphan:
            self.parts.results.used_inputs.discard_for(task)
        identity = self._workers[ws].identity if ts.dependencies else None
        try:
            if identity and identity.job_memory and ws.memory_limit:
                # Dask fails a task whose inputs exceed its worker's limit, but a share is no limit.
                with carried.memory_limit(ws, identity.job_memory):
                    return super()._add_to_processing(ts, ws, *args, **kwargs)
            return super()._add_to_processing(ts, ws, *args, **kwargs)
        except Unsendable as error:
            asyncio.get_running_loop().call_soon(self.parts.state.place_waiting_tasks, "unsendable")
            failure = error.for_dask(ts)
            return self._transition(ts.key, "erred", "unsendable", worker=ws.address, **failure)

    def _task_to_msg(self, ts: TaskState, *args: Any, **kwargs: Any) -> dict[str, Any]:
        self.parts.state.budget.spend()
        was_sent = ts.run_id is not None
        stock = super()._task_to_msg(ts, *args, **kwargs)
        return self.parts.attempts.dispatch.assign(self._tasks[ts], stock, was_sent=was_sent)

    def _exit_processing_common(
        self, ts: TaskState, *args: Any, **kwargs: Any
    ) -> WorkerState | None:
        self.parts.attempts.on_left_worker(self._tasks[ts])
        return super()._exit_processing_common(ts, *args, **kwargs)

    def handle_task_finished(self, key: Key, *args: Any, **msg: Any) -> None:
        report = msg.pop(wire.REPORT, {})
        tell_dask = functools.partial(super().handle_task_finished, key, *args, **msg)
        self.parts.attempts.on_report(key, Outcome(msg, report, raised=False, tell_dask=tell_dask))

    def handle_task_erred(self, key: Key, *args: Any, **msg: Any) -> None:
        report = msg.pop(wire.REPORT, {})
        tell_dask = functools.partial(super().handle_task_erred, key, *args, **msg)
        self.parts.attempts.on_report(key, Outcome(msg, report, raised=True, tell_dask=tell_dask))

    # Transitions

    def _transition_released_waiting(
        self, key: Key, stimulus_id: str, *args: Any, **kwargs: Any
    ) -> Any:
        parts = self.parts
        task = self._task(key)
        if transition := parts.failover.reconciler.instead_of_running(task):
            return transition
        if not task.ts.run_spec:  # It is scattered data, whose copy has gone since its release.
            return {key: "forgotten"}, {}, {}
        if task.match and parts.resume.index.is_offered(task.match.copy):
            return parts.results.adoption.finish_without_running(task, task.match.copy)
        # `Client.retry` takes failed inputs back one at a time.
        if not stimulus_id.startswith("stimulus-retry") and is_lost_for_good(task.ts):
            return {key: "erred"}, {}, {}
        parts.state.events.task_will_run(task)
        return super()._transition_released_waiting(key, stimulus_id, *args, **kwargs)

    def _transition_memory_released(self, key: Key, *args: Any, **kwargs: Any) -> Any:
        recommendations, *messages = super()._transition_memory_released(key, *args, **kwargs)
        if self.tasks[key].who_wants or self.tasks[key].waiters:
            recommendations.setdefault(key, "waiting")  # Dask does not, if an input has failed.
        return recommendations, *messages

    def _transition_waiting_released(self, key: Key, *args: Any, **kwargs: Any) -> Any:
        recommendations, *messages = super()._transition_waiting_released(key, *args, **kwargs)
        # A shuffle's new start would have Dask release the inputs of tasks that go on waiting.
        if recommendations.get(key) == "waiting":
            for dts in filter(can_keep, self.tasks[key].dependencies):
                recommendations.pop(dts.key, None)
        return recommendations, *messages

    def _transition_waiting_queued(self, *args: Any, **kwargs: Any) -> Any:
        if self.validate and self.parts.state.budget.is_spent:
            with carried.nobody_has_room(self):
                return super()._transition_waiting_queued(*args, **kwargs)
        return super()._transition_waiting_queued(*args, **kwargs)

    def _transition_released_forgotten(self, key: Key, *args: Any, **kwargs: Any) -> Any:
        if self.parts.results.irreplaceable.postpone_forgetting(self._task(key)):
            return {}, {}, {}
        return super()._transition_released_forgotten(key, *args, **kwargs)

    # Dask finds its transitions in this table, and not by their names.
    _TRANSITIONS_TABLE: ClassVar = {
        **Scheduler._TRANSITIONS_TABLE,
        ("released", "waiting"): _transition_released_waiting,
        ("memory", "released"): _transition_memory_released,
        ("waiting", "released"): _transition_waiting_released,
        ("waiting", "queued"): _transition_waiting_queued,
        ("released", "forgotten"): _transition_released_forgotten,
    }

    # Results

    def add_replica(self, ts: TaskState, ws: WorkerState, *args: Any, **kwargs: Any) -> None:
        super().add_replica(ts, ws, *args, **kwargs)
        task = self._tasks[ts]
        worker = self._workers[ws]
        self.parts.failover.recovered.on_holder_added(task, worker)
        self.parts.results.tracker.on_holder_added(task, worker)

    def remove_replica(self, ts: TaskState, ws: WorkerState, *args: Any, **kwargs: Any) -> None:
        remove = functools.partial(super().remove_replica, ts, ws, *args, **kwargs)
        self.parts.results.tracker.remove_holder(self._tasks[ts], ws, remove)

    def remove_all_replicas(self, ts: TaskState, *args: Any, **kwargs: Any) -> None:
        super().remove_all_replicas(ts, *args, **kwargs)
        self.parts.results.tracker.on_left_memory(self._tasks[ts])

    def request_acquire_replicas(
        self, addr: str, keys: Iterable[Key], *args: Any, stimulus_id: str, **kwargs: Any
    ) -> None:
        worker = self._workers.get(addr)
        if worker and worker.supervisor:
            self.parts.results.replicas.request(addr, keys, stimulus_id)
        else:
            super().request_acquire_replicas(addr, keys, *args, stimulus_id=stimulus_id, **kwargs)

    def _is_replica_needed(self, ts: TaskState, ws: WorkerState, dropped: set[WorkerState]) -> bool:
        return self.parts.results.mirrors.is_needed(ts, ws, dropped)

    async def gather(
        self, keys: Collection[Key], serializers: list[str] | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        read = functools.partial(self._read_results, keys, serializers, *args, **kwargs)
        return await self.parts.attempts.consistency.fetch(keys, read)

    async def _read_results(
        self, keys: Collection[Key], serializers: list[str] | None, *args: Any, **kwargs: Any
    ) -> Any:
        pickle_is_fine = not serializers or "pickle" in serializers
        kept = await self.parts.results.reads.for_client(keys) if pickle_is_fine else {}
        rest = [key for key in keys if key not in kept]
        reply: Any = await super().gather(rest, serializers, *args, **kwargs)
        if reply["status"] == "OK":
            reply["data"] = sealed_values(kept, along_with=reply["data"])
        return reply

    async def _tell_who_has(self, keys: Collection[Key] | None = None) -> Any:
        """Answer a client that may be about to gather from the workers themselves."""

        async def read() -> Any:
            return self.get_who_has(keys)

        return await self.parts.attempts.consistency.fetch(keys or (), read)

    async def scatter(
        self,
        data: dict[Key, Any],
        workers: Iterable[Any] | None,
        client: str,
        *args: Any,
        **kwargs: Any,
    ) -> list[Key]:
        to_workers = functools.partial(super().scatter, data, workers, client, *args, **kwargs)
        scattering = self.parts.results.scattering
        return await scattering.scatter(data, client, to_workers, anywhere=workers is None)

    def update_data(self, *args: Any, who_has: dict[Key, list[str]], **kwargs: Any) -> None:
        who_has = self.parts.results.scattering.before_update(who_has)
        super().update_data(*args, who_has=who_has, **kwargs)
        self.parts.results.scattering.after_update(who_has)

    # Graphs

    def _find_lost_dependencies(
        self, dsk: dict[Key, Any], keys: set[Key], *args: Any, **kwargs: Any
    ) -> set[Key]:
        self.parts.failover.replays.complete(dsk, keys)
        return super()._find_lost_dependencies(dsk, keys, *args, **kwargs)

    def _create_taskstate_from_graph(self, *args: Any, **kwargs: Any) -> Any:
        return large_maps.load(self, functools.partial(self._create_tasks, *args), kwargs)

    def _create_tasks(self, *args: Any, actors: Any = None, **kwargs: Any) -> Any:
        parts = self.parts
        keys = kwargs["keys"]
        client = kwargs["client"]
        submitter = kwargs["submitting_task"]
        parts.clients.children.before_graph(keys)
        parts.results.last_copies.before_graph(kwargs["dsk"])
        parts.results.irreplaceable.forget_now(kwargs["dsk"])
        if {"type": "Future"} in (kwargs["span_metadata"] or {}).get("collections", ()):
            parts.resume.origins.fingerprints.note_mapped(keys)
        with self._graph.set_to(Graph(client, self._tasks.get(submitter), bool(actors))):
            metrics = super()._create_taskstate_from_graph(*args, actors=actors, **kwargs)
        parts.clients.children.after_graph(client, submitter, keys)
        return metrics

    def _generate_taskstates(self, keys: set[Key], *args: Any, **kwargs: Any) -> Any:
        parts = self.parts
        replays = parts.failover.replays
        graph = self._graph.value
        generated = super()._generate_taskstates(keys, *args, **kwargs)
        generated[1].extend(replays.take_just_defined())
        touched = self._tasks.of(generated[0])
        new = self._tasks.of(generated[1])
        replays.on_tasks_made(touched, new)
        parts.failover.recovery.on_graph()
        is_replayed = graph.client in replays.by_client
        parts.resume.on_graph(graph, self._tasks.find(keys), touched, is_replayed=is_replayed)
        if snapshot := parts.clients.snapshots.assign(new):
            parts.resume.scripts.note_snapshot(graph, snapshot)
        return generated

    # Clients

    def client_desires_keys(
        self, keys: Collection[Key], client: str, *args: Any, **kwargs: Any
    ) -> None:
        super().client_desires_keys(keys, client, *args, **kwargs)
        tasks = self._tasks.find(keys)
        if client != self._graph.value.client:
            self.parts.failover.graph_acks.on_obtained(client, tasks)
        for task in tasks:
            if task.ts.state == "memory" and task.ts.run_spec:  # It may have been a mere input.
                self.parts.results.copier.protect(task)
                self.parts.resume.retention.on_wanted(task)

    def client_releases_keys(
        self, keys: Collection[Key], client: str, *args: Any, **kwargs: Any
    ) -> None:
        self.parts.clients.before_release(client, keys, died=self.parts.state.client_died.value)
        super().client_releases_keys(keys, client, *args, **kwargs)

    def _close_client(self, client: str, **kwargs: Any) -> None:
        self.parts.results.last_copies.before_client_leaves(client)
        with self.parts.resume.retention.client_closes.set_to(True):
            super().remove_client(client, **kwargs)
        self.parts.resume.retention.on_client_left(client, died=False)
        self.parts.clients.snapshots.on_client_left(client)

    def remove_client(self, client: str, *args: Any, **kwargs: Any) -> None:
        """Remove a client that has died, and may be run again. One that closes says so first."""
        if self._has_hung_up:
            return
        self.parts.results.last_copies.before_client_leaves(client)
        with self.parts.state.client_died.set_to(True):
            super().remove_client(client, *args, **kwargs)
        self.parts.resume.retention.on_client_left(client, died=True)
        self.parts.clients.on_client_left(client)
