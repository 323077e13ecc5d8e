"""Dask's scheduler, with each method that a pool changes handed to the part that knows why.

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

import dask.config
from dask.typing import Key
from distributed import Scheduler
from distributed.comm import Comm
from distributed.core import Status
from distributed.scheduler import DEFAULT_EXTENSIONS, TaskState, WorkerState

from elastic_mpi.engine import carried, wire
from elastic_mpi.engine.comm.private_http import admit_only_the_owner
from elastic_mpi.engine.compat.versions import compare_distinct_versions, shared
from elastic_mpi.engine.packing import sealed_values
from elastic_mpi.engine.scheduler.attempts.dispatch import Unsendable
from elastic_mpi.engine.scheduler.attempts.outcomes import Outcome
from elastic_mpi.engine.scheduler.clients import large_maps
from elastic_mpi.engine.scheduler.clients.fusion import carry_annotations_through_fusion
from elastic_mpi.engine.scheduler.clients.load_errors import LoadErrors
from elastic_mpi.engine.scheduler.parts import Parts, Surroundings
from elastic_mpi.engine.scheduler.results.memory_manager import PoolMemoryManager
from elastic_mpi.engine.scheduler.shuffle.p2p import PoolShuffles, can_keep
from elastic_mpi.engine.scheduler.state.errors import is_lost_for_good
from elastic_mpi.engine.scheduler.workers.arrivals import WorkerRefused
from elastic_mpi.engine.scheduler.workers.traces import forget_traces_of
from elastic_mpi.transport.scheduler_file import Contact

logger = logging.getLogger(__name__)

CLOSE_TIMEOUT = 5.0


class PoolScheduler(Scheduler):
    def __init__(
        self, given: Surroundings, before_closing: Callable[[str], Awaitable[None]], **options: Any
    ) -> None:
        self._before_closing = before_closing
        self._published: dict[str, Any] = {}  # what the scheduler file has beyond Dask's fields
        self._has_hung_up = False
        memory_manager = functools.partial(PoolMemoryManager, needed=self._replica_is_needed)
        extensions = {**DEFAULT_EXTENSIONS, "amm": memory_manager, "shuffle": PoolShuffles}
        # Dask would keep a task and a log for each departed worker for an hour.
        dask.config.update_defaults({"distributed": {"scheduler": {"events-cleanup-delay": "1s"}}})
        super().__init__(extensions=extensions, **options)
        admit_only_the_owner(self)
        # The extension stays for the dashboard's sake. Without its plugin it never runs.
        for name, plugin in list(self.plugins.items()):
            if plugin is self.extensions.get("stealing"):
                self.remove_plugin(name)
        self.parts = parts = Parts(self, self.extensions["shuffle"], given)
        for plugin in (
            parts.arrivals,
            parts.takeover,
            parts.code_versions,
            parts.reach,
            LoadErrors(),
        ):
            self.add_plugin(plugin)
        self.handlers.update(
            get_data=parts.reads.serve,
            read_copies=parts.reads.serve_own,
            copy_is_unusable=parts.reads.unusable,
            reserve_result=parts.intake.reserve,
            reserve_checkpoint=parts.checkpointing.reserve,
            put_checkpoint=parts.checkpointing.put,
            find_checkpoint=parts.checkpointing.find,
            get_checkpoint=parts.checkpointing.get,
            open_shuffle=parts.file_shuffles.open,
            reserve_shards=parts.file_shuffles.reserve,
            shards_in_trouble=parts.file_shuffles.trouble,
            shuffle_get_or_create=parts.file_shuffles.p2p_begins,
            fetch_nanny_plugins=parts.nanny_plugins.fetch,
            fetch_code=parts.snapshots.for_a_new_worker,
            set_resources=self._set_resources,
            terminate=self._shut_down,
            who_has=self._tell_who_has,
        )
        self.stream_handlers.update(
            {
                wire.STARTED: parts.outcomes.started,
                wire.ATTEMPT_ENDED: parts.abandoned.ended,
                wire.RECALL_ANSWER: parts.recalls.answered,
                wire.SOURCES: parts.code_versions.loaded,
                wire.CODE: parts.snapshots.add,
                wire.OUTDATED: parts.outdated.reported,
                "close-client": self._close_client,
            }
        )
        compare_distinct_versions()
        carry_annotations_through_fusion()

    def publish(self, contact: Contact, path: Path | None, patience: float) -> None:
        """Call this just before others can find the pool."""
        self._published, file = contact.to_json(), str(path.absolute()) if path else None
        run = contact.pool or "", contact.campaign, contact.epoch
        self.parts.links.invite(wire.LinkOptions(*run, self.address, file, patience))
        self.parts.takeover.begin()

    def identity(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {**super().identity(*args, **kwargs), "type": "Scheduler", **self._published}

    async def close(self, *args: Any, reason: str = "unknown", **kwargs: Any) -> None:
        await self._before_closing("it was idle (--idle-timeout)" if "idle" in reason else reason)
        self.parts.reuse.close()
        await self.parts.scratch_folders.close(for_good=not self._has_hung_up)
        await self.parts.links.say_stopped()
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
        """To workers and clients it is as if it were killed, so they keep all for a successor."""
        self._has_hung_up = True
        self.stop()
        self.parts.links.hang_up()
        for comm in list(self._comms):
            comm.abort()

    async def _shut_down(self) -> None:
        self.parts.resume.shut_down()
        for cs in self.clients.values():
            self.client_releases_keys([ts.key for ts in cs.wants_what], cs.client_key)
        await self.close(reason="a client shut it down")

    # Workers come and go

    async def add_worker(self, comm: Comm, *args: Any, **worker: Any) -> None:
        holdings = worker.pop("holdings", None)
        try:
            identity = await self.parts.arrivals.admit(worker["extra"])
        except WorkerRefused as refusal:
            await comm.write({"status": "error", "message": str(refusal), "time": time.time()})
            return
        if identity and worker["name"] in self.aliases:
            worker["name"] = f"{worker['name']}@{identity.peer[:6]}"
        self.parts.takeover.registers(worker["address"], comm, holdings)
        await super().add_worker(comm, *args, **{**worker, "versions": shared(worker["versions"])})

    def handle_worker_status_change(
        self, status: str | Status, worker: str | WorkerState, *args: Any, **kwargs: Any
    ) -> None:
        if ws := self.workers.get(worker) if isinstance(worker, str) else worker:
            if ws.status is Status.init:
                self.parts.rebalancing.newcomers.add(ws)
            own = Status[status] if isinstance(status, str) else status
            status = self.parts.roster.status_for(ws, own)
            super().handle_worker_status_change(status, ws, *args, **kwargs)

    async def remove_worker(
        self, address: str, *args: Any, expected: bool = False, close: bool = True, **kwargs: Any
    ) -> Any:
        parts, ws = self.parts, self.workers.get(self.coerce_address(address))
        if ws and self.status is not Status.closed:
            await parts.departures.wait_for_turn(ws)
        if (
            not ws
            or ws.status is Status.closed
            or self.status is Status.closed
            or self._has_hung_up
        ):
            return "already-removed"
        if expected and close:
            parts.departures.dismiss(ws, "a client retired its worker")
        lost_data = parts.scattering.reports_of_loss(ws, parts.roster.place_of(ws).section)
        parts.rebalancing.newcomers.discard(ws)
        parts.reservations.worker_left(ws)
        parts.departures.is_leaving(ws, expected)
        parts.abandoned.worker_left(ws)
        parts.survivors.worker_left(ws)
        parts.placement.worker_left(ws)
        parts.peer_news.add(ws.address)
        # Dask would charge every task on the worker. `Failures` charges those that deserve it.
        result = await super().remove_worker(address, *args, expected=True, close=close, **kwargs)
        for message in lost_data:
            self.report(message)
        parts.consistency.worker_left(ws)
        forget_traces_of(ws, self)
        return result

    def close_worker(self, worker: str, *args: Any, **kwargs: Any) -> None:
        if ws := self.workers.get(worker):
            self.parts.departures.dismiss(ws, "a client closed its worker")
        super().close_worker(worker, *args, **kwargs)

    async def check_worker_ttl(self, *args: Any, **kwargs: Any) -> None:
        for ws in self.parts.roster.supervised:  # their ranks vouch for them, whoever has the GIL
            ws.last_seen = time.time()
        await super().check_worker_ttl(*args, **kwargs)

    async def restart_workers(
        self, workers: list[str] | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        if workers is None:
            workers = list(self.workers)
        supervised = self.parts.roster.supervised
        chosen = [self.workers[address] for address in workers if address in self.workers]
        stock = [ws.address for ws in chosen if ws not in supervised]
        ours = await self.parts.restarts.restart(filter(supervised.get, chosen), **kwargs)
        return {**ours, **await super().restart_workers(stock, *args, **kwargs)}

    async def register_nanny_plugin(
        self, comm: Any, plugin: bytes, name: str, idempotent: bool, *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        if not self.parts.nanny_plugins.add(name, plugin, idempotent):
            return {}
        theirs = await super().register_nanny_plugin(comm, plugin, name, False, *args, **kwargs)
        await self.parts.plugins.note()
        return await self.parts.nanny_plugins.refresh_workers(name, theirs)

    async def unregister_nanny_plugin(
        self, comm: Any, name: str, *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        self.parts.nanny_plugins.remove(name)
        theirs = await super().unregister_nanny_plugin(comm, name, *args, **kwargs)
        await self.parts.plugins.note()
        return await self.parts.nanny_plugins.refresh_workers(name, theirs)

    # Calls to workers

    async def broadcast(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """What is meant for all workers, such as a plugin, does not fail for one that leaves."""
        to_all = kwargs.get("workers") is None and not kwargs.get("nanny")
        if not to_all or kwargs.get("on_error", "raise") != "raise":
            return await super().broadcast(*args, **kwargs)
        answers = await super().broadcast(*args, **{**kwargs, "on_error": "return"})
        return await self.parts.worker_calls.without_the_departed(answers)

    async def replicate(
        self,
        keys: list[Key],
        n: int | None = None,
        workers: Iterable[str] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> dict[str, Any] | None:
        replicate = super().replicate
        return await self.parts.worker_calls.replicate(
            keys, workers, lambda left, targets: replicate(left, n, targets, *args, **kwargs)
        )

    async def gather_on_worker(
        self, worker_address: str, who_has: dict[Key, list[str]], *args: Any, **kwargs: Any
    ) -> set[Key]:
        fetch = functools.partial(
            super().gather_on_worker, worker_address, who_has, *args, **kwargs
        )
        return await self.parts.worker_calls.fetch(who_has, fetch)

    # Placing tasks

    def is_rootish(self, ts: TaskState, *args: Any, **kwargs: Any) -> bool:
        has_no_queue = math.isinf(self.WORKER_SATURATION) or not ts._queueable
        if has_no_queue and (self.parts.roster.withheld or not self.running):
            return False  # Dask would choose among all workers, or leave it in none of our lines
        return not self.parts.placement.is_special(ts) and super().is_rootish(ts, *args, **kwargs)

    def decide_worker_non_rootish(
        self, ts: TaskState, *args: Any, **kwargs: Any
    ) -> WorkerState | None:
        parts = self.parts
        if parts.placement.suits_dask(ts):
            ws = super().decide_worker_non_rootish(ts, *args, **kwargs)
            if ws and not (parts.abandoned.blocks(ws, ts.key) or parts.roster.is_withheld(ws)):
                return ws
        return parts.placement.choose(ts)

    def bulk_schedule_unrunnable_after_adding_worker(
        self, ws: WorkerState, *args: Any, **kwargs: Any
    ) -> Any:
        """Dask goes on to call `stimulus_queue_slots_maybe_opened`, which tries them."""
        self.parts.placement.worker_came(ws)
        return {}

    def decide_worker_rootish_queuing_enabled(
        self, *args: Any, **kwargs: Any
    ) -> WorkerState | None:
        if self.parts.queueing.must_wait:
            return None
        ours = self.parts.queueing.choose()
        return ours or super().decide_worker_rootish_queuing_enabled(*args, **kwargs)

    def check_idle_saturated(self, ws: WorkerState, *args: Any, **kwargs: Any) -> None:
        if ws is self.parts.carried.prefetcher.value:  # it is checked once, after its last task
            return
        super().check_idle_saturated(ws, *args, **kwargs)
        if self.parts.abandoned.fill(ws) or self.parts.roster.is_withheld(ws):
            self.idle_task_count.discard(ws)
        self.parts.placement.worker_changed(ws)

    def stimulus_queue_slots_maybe_opened(
        self, *args: Any, stimulus_id: str, **kwargs: Any
    ) -> None:
        self.parts.placement.unplaced.offer(stimulus_id)

    def _set_resources(self, worker: str, resources: dict[str, float] | None = None) -> str:
        answer = self.add_resources(worker, resources)
        self.parts.placement.worker_came(self.workers[worker])
        return answer

    def _add_to_processing(self, ts: TaskState, ws: WorkerState, *args: Any, **kwargs: Any) -> Any:
        """Dask fails a task whose inputs exceed its worker's limit, but a share is no limit."""
        if ts in self.parts.placement.pinned and ws not in self.running:
            with carried.counted_as_running(self.running, ws):
                return self._add_to_processing(ts, ws, *args, **kwargs)
        if ts.dependencies and ts not in self.parts.placement.pinned:
            self.parts.results.discard_used_inputs(ts)
        entry = self.parts.roster.supervised.get(ws)
        try:
            if ts.dependencies and ws.memory_limit and entry and entry.identity.job_memory:
                with carried.memory_limit(ws, entry.identity.job_memory):
                    return super()._add_to_processing(ts, ws, *args, **kwargs)
            return super()._add_to_processing(ts, ws, *args, **kwargs)
        except Unsendable as error:
            asyncio.get_running_loop().call_soon(
                functools.partial(self.stimulus_queue_slots_maybe_opened, stimulus_id="unsendable")
            )
            failure = error.for_dask(ts)
            return self._transition(ts.key, "erred", "unsendable", worker=ws.address, **failure)

    def _task_to_msg(self, ts: TaskState, *args: Any, **kwargs: Any) -> dict[str, Any]:
        self.parts.turns.spend()
        was_sent_before = ts.run_id is not None
        stock = super()._task_to_msg(ts, *args, **kwargs)
        return self.parts.dispatch.assign(ts, stock, was_sent_before=was_sent_before)

    def _exit_processing_common(
        self, ts: TaskState, *args: Any, **kwargs: Any
    ) -> WorkerState | None:
        if assignment := self.parts.assignments.end(ts):
            self.parts.abandoned.left_dask(assignment)
        self.parts.results.stopped(ts)
        return super()._exit_processing_common(ts, *args, **kwargs)

    # Their outcomes

    def handle_task_finished(self, key: Key, *args: Any, **msg: Any) -> None:
        notes = msg.pop(wire.NOTES, {})
        tell_dask = functools.partial(super().handle_task_finished, key, *args, **msg)
        self._receive(key, Outcome(msg, notes, raised=False, tell_dask=tell_dask))

    def handle_task_erred(self, key: Key, *args: Any, **msg: Any) -> None:
        notes = msg.pop(wire.NOTES, {})
        tell_dask = functools.partial(super().handle_task_erred, key, *args, **msg)
        self._receive(key, Outcome(msg, notes, raised=True, tell_dask=tell_dask))

    def _receive(self, key: Key, outcome: Outcome) -> None:
        assignment = self.parts.assignments.current(key, outcome.message["run_id"])
        if assignment is None or assignment.ws.address != outcome.message["worker"]:
            outcome.tell_dask()  # which knows what to do with stale news
        else:
            if folder := outcome.notes.get("scratch"):
                self.parts.scratch_folders.add(assignment.ts, folder)
            self.parts.rebalancing.newcomers.discard(assignment.ws)
            self.parts.outcomes.receive(assignment, outcome)

    # Results

    def _transition_released_waiting(
        self, key: Key, stimulus_id: str, *args: Any, **kwargs: Any
    ) -> Any:
        if carried_over := self.parts.carrying.instead_of_running(self.tasks[key]):
            return carried_over
        if not self.tasks[key].run_spec:  # scattered data, whose copy has gone since its release
            return {key: "forgotten"}, {}, {}
        if match := self.parts.reuse.accepted.pop(self.tasks[key], None):
            return self.parts.results.inherit(self.tasks[key], match)
        # Client.retry takes failed inputs back one at a time.
        if not stimulus_id.startswith("stimulus-retry") and is_lost_for_good(self.tasks[key]):
            return {key: "erred"}, {}, {}
        self.parts.endings.will_run(self.tasks[key])
        self.parts.taken_items.will_run(self.tasks[key])
        self.parts.results.will_run(self.tasks[key])
        return super()._transition_released_waiting(key, stimulus_id, *args, **kwargs)

    def _transition_memory_released(self, key: Key, *args: Any, **kwargs: Any) -> Any:
        recommendations, *messages = super()._transition_memory_released(key, *args, **kwargs)
        if self.tasks[key].who_wants or self.tasks[key].waiters:
            recommendations.setdefault(key, "waiting")  # Dask does not, if an input has failed.
        return recommendations, *messages

    def _transition_waiting_released(self, key: Key, *args: Any, **kwargs: Any) -> Any:
        """A shuffle's new start has Dask release the inputs of tasks that go on waiting."""
        recommendations, *messages = super()._transition_waiting_released(key, *args, **kwargs)
        if recommendations.get(key) == "waiting":
            for dts in filter(can_keep, self.tasks[key].dependencies):
                recommendations.pop(dts.key, None)
        return recommendations, *messages

    def _transition_waiting_queued(self, *args: Any, **kwargs: Any) -> Any:
        if self.validate and self.parts.turns.is_spent:
            with carried.nobody_has_room(self):
                return super()._transition_waiting_queued(*args, **kwargs)
        return super()._transition_waiting_queued(*args, **kwargs)

    def _transition_released_forgotten(self, key: Key, *args: Any, **kwargs: Any) -> Any:
        if self.parts.irreplaceable.postpones_forgetting(self.tasks[key]):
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

    def add_replica(self, ts: TaskState, ws: WorkerState, *args: Any, **kwargs: Any) -> None:
        super().add_replica(ts, ws, *args, **kwargs)
        self.parts.survivors.make_way(ts.key, is_replaced_on=ws)
        self.parts.results.gained_holder(ts, ws)

    def remove_replica(self, ts: TaskState, ws: WorkerState, *args: Any, **kwargs: Any) -> None:
        remove = functools.partial(super().remove_replica, ts, ws, *args, **kwargs)
        self.parts.results.lose_holder(ts, ws, remove)

    def remove_all_replicas(self, ts: TaskState, *args: Any, **kwargs: Any) -> None:
        super().remove_all_replicas(ts, *args, **kwargs)
        self.parts.results.left_memory(ts)

    def _remove_key(self, key: Key, *args: Any, **kwargs: Any) -> None:
        parts, ts = self.parts, self.tasks[key]
        parts.checkpoints.forget(ts, client_died=parts.carried.client_died.value)
        parts.results.forget(ts)
        parts.checksums.forget(ts, client_died=parts.carried.client_died.value)
        parts.snapshots.forget(ts)
        parts.scratch_folders.forget(ts)
        parts.file_shuffles.forget(ts)
        parts.failures.forget(ts)
        parts.endings.forget(ts)
        parts.taken_items.are_dealt_with(ts)
        parts.resume.scripts.forget(ts)
        parts.resume.origins.task_forgotten(ts)
        parts.survivors.forget(ts)
        parts.replays.forget(ts)
        parts.graph_ids.forget(ts)
        super()._remove_key(key, *args, **kwargs)

    def _replica_is_needed(self, ts: TaskState, ws: WorkerState, dropped: set[WorkerState]) -> bool:
        return self.parts.mirrors.needs(ts, ws, dropped)

    async def gather(
        self, keys: Collection[Key], serializers: list[str] | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        read = functools.partial(self._read_results, keys, serializers, *args, **kwargs)
        return await self.parts.consistency.fetch(keys, read)

    async def _read_results(
        self, keys: Collection[Key], serializers: list[str] | None, *args: Any, **kwargs: Any
    ) -> Any:
        pickle_is_fine = not serializers or "pickle" in serializers
        kept = await self.parts.reads.for_client(keys) if pickle_is_fine else {}
        rest = [key for key in keys if key not in kept]
        reply: Any = await super().gather(rest, serializers, *args, **kwargs)
        if reply["status"] == "OK":
            reply["data"] = sealed_values(kept, along_with=reply["data"])
        return reply

    async def _tell_who_has(self, keys: Collection[Key] | None = None) -> Any:
        """A client that gathers from the workers themselves asks this first."""

        async def read() -> Any:
            return self.get_who_has(keys)

        return await self.parts.consistency.fetch(keys or (), read)

    async def scatter(
        self,
        data: dict[Key, Any],
        workers: Iterable[Any] | None,
        client: str,
        *args: Any,
        **kwargs: Any,
    ) -> list[Key]:
        to_workers = functools.partial(super().scatter, data, workers, client, *args, **kwargs)
        return await self.parts.scattering.scatter(data, client, to_workers, workers is None)

    def update_data(self, *args: Any, who_has: dict[Key, list[str]], **kwargs: Any) -> None:
        who_has = self.parts.scattering.without_the_departed(who_has)
        self.parts.scattering.make_way(who_has)
        super().update_data(*args, who_has=who_has, **kwargs)
        for key, holders in who_has.items():
            scattered = self.parts.carried.scattered.get(key)
            self.parts.scattering.arrived(self.tasks[key], holders, scattered)

    # Clients

    def _find_lost_dependencies(
        self, dsk: dict[Key, Any], keys: set[Key], *args: Any, **kwargs: Any
    ) -> set[Key]:
        self.parts.replays.complete(dsk, keys)
        return super()._find_lost_dependencies(dsk, keys, *args, **kwargs)

    def _create_taskstate_from_graph(self, *args: Any, **kwargs: Any) -> Any:
        return large_maps.load(self, functools.partial(self._create_tasks, *args), kwargs)

    def _create_tasks(self, *args: Any, actors: Any = None, **kwargs: Any) -> Any:
        children, keys = self.parts.children, kwargs["keys"]
        children.before_graph(keys)
        self.parts.irreplaceable.make_way(kwargs["dsk"])
        resume, parent = self.parts.resume, self.tasks.get(kwargs["submitting_task"])
        if {"type": "Future"} in (kwargs["span_metadata"] or {}).get("collections", ()):
            resume.origins.fingerprints.were_mapped(keys)
        graph = carried.Graph(kwargs["client"], parent, has_actors=bool(actors))
        with self.parts.carried.graph.set_to(graph):
            metrics = super()._create_taskstate_from_graph(*args, actors=actors, **kwargs)
        children.after_graph(kwargs["client"], kwargs["submitting_task"], keys)
        return metrics

    def _generate_taskstates(self, keys: set[Key], *args: Any, **kwargs: Any) -> Any:
        generated = super()._generate_taskstates(keys, *args, **kwargs)
        parts, wanted = self.parts, [self.tasks[key] for key in keys]
        parts.replays.were_made(*generated[:2])
        parts.takeover.graph_came()
        is_replayed = (graph := parts.carried.graph.value).client in parts.replays.returns
        parts.reuse.graph_came(graph, wanted, generated[0], is_replayed=is_replayed)
        if snapshot := parts.snapshots.were_made(generated[1]):
            parts.resume.scripts.submitter(graph.client, graph.parent).modules = snapshot.digests
        return generated

    def client_desires_keys(
        self, keys: Collection[Key], client: str, *args: Any, **kwargs: Any
    ) -> None:
        super().client_desires_keys(keys, client, *args, **kwargs)
        if client != self.parts.carried.graph.value.client:
            self.parts.settling.obtained(client, filter(None, map(self.tasks.get, keys)))
        for ts in map(self.tasks.get, keys):
            if ts and ts.state == "memory" and ts.run_spec:  # so far only an intermediate
                self.parts.copier.protect(ts)

    def client_releases_keys(
        self, keys: Collection[Key], client: str, *args: Any, **kwargs: Any
    ) -> None:
        parts, died = self.parts, self.parts.carried.client_died.value
        parts.children.before_release(client, keys, died=died)
        if died or parts.callers.is_leaving(client):
            parts.taken_items.client_is_lost(keys)
        super().client_releases_keys(keys, client, *args, **kwargs)

    def _close_client(self, client: str, **kwargs: Any) -> None:
        super().remove_client(client, **kwargs)
        self.parts.resume.client_left(client, died=False)
        self.parts.snapshots.client_left(client)

    def remove_client(self, client: str, *args: Any, **kwargs: Any) -> None:
        """A client that closes says so first. This one has died, and may be run again."""
        if self._has_hung_up:
            return
        with self.parts.carried.client_died.set_to(True):
            super().remove_client(client, *args, **kwargs)
        self.parts.resume.client_left(client, died=True)
        self.parts.callers.client_left(client)
        self.parts.snapshots.client_left(client)
