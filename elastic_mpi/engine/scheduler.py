"""Dask's scheduler, with each method that a pool changes handed to the part that knows why."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Callable, Collection, Iterable
from typing import Any

import dask.config
from dask.typing import Key
from distributed import Scheduler
from distributed.comm import Comm
from distributed.core import Status
from distributed.scheduler import DEFAULT_EXTENSIONS, TaskState, WorkerState

from elastic_mpi.engine import nanny
from elastic_mpi.engine.admission import Admission
from elastic_mpi.engine.checkpoints import Checkpoints
from elastic_mpi.engine.copier import Copier, PoolMemoryManager
from elastic_mpi.engine.departures import Departures
from elastic_mpi.engine.host import Host
from elastic_mpi.engine.keeper import Keeper
from elastic_mpi.engine.parcel import pack_task
from elastic_mpi.engine.placement import Placement
from elastic_mpi.engine.progress import Progress
from elastic_mpi.engine.referee import Referee
from elastic_mpi.engine.resume import Resume
from elastic_mpi.engine.roster import Roster
from elastic_mpi.engine.runs import Run, Runs
from elastic_mpi.engine.scattering import Scattering
from elastic_mpi.engine.shuffles import PoolShuffles
from elastic_mpi.engine.versions import compare_distinct_versions, shared
from elastic_mpi.store.vault import Vault

logger = logging.getLogger(__name__)

CLOSE_PATIENCE = 5.0


class PoolScheduler(Scheduler):
    def __init__(self, pool: Host, vault: Vault, **options: Any) -> None:
        self.pool = pool
        self.published: dict[str, Any] = {}  # what the scheduler file has beyond Dask's fields
        extensions = {**DEFAULT_EXTENSIONS, "amm": PoolMemoryManager, "shuffle": PoolShuffles}
        # Dask would keep a task and a log for each departed worker for an hour.
        dask.config.update_defaults({"distributed": {"scheduler": {"events-cleanup-delay": "1s"}}})
        super().__init__(extensions=extensions, **options)
        # The extension stays for the dashboard's sake. Without its plugin it never runs.
        for name, plugin in list(self.plugins.items()):
            if plugin is self.extensions["stealing"]:
                self.remove_plugin(name)
        self.runs = Runs()
        self.roster = Roster(self)
        self.placement = Placement(self)
        self.admission = Admission(self)
        self.referee = Referee(self)
        self.keeper = Keeper(self, vault)
        self.copier = Copier(self)
        self.scattering = Scattering(self)
        self.resume = Resume(self, vault)
        self.checkpoints = Checkpoints(self, vault)
        self.progress = Progress(self)
        self._departures = Departures(self)
        self.add_plugin(self.roster)
        self.handlers.update(
            get_data=self.keeper.serve,
            get_checkpoint=self.checkpoints.get,
            put_checkpoint=self.checkpoints.put,
            terminate=self._shut_down,
        )
        self.stream_handlers.update(
            {
                "task-started": self._task_started,
                "steal-response": self.admission.answered,
                "sources": lambda sources, worker: self.resume.loaded(sources),
                "close-client": super().remove_client,
            }
        )
        nanny.attach(self)
        compare_distinct_versions()

    def tick(self, now: float) -> None:
        self.referee.tick(now)
        self.copier.tick(now)
        self.roster.tick()
        self.resume.tick(now)
        self._departures.tick()

    def tick_slowly(self) -> None:
        self.admission.recall_the_too_long()
        self.placement.offer_parked("tick")
        self.progress.record()

    def identity(self, n_workers: int = -1) -> dict[str, Any]:
        return {**super().identity(n_workers), "type": "Scheduler", **self.published}

    async def close(self, timeout: float | None = None, reason: str = "unknown") -> None:
        await self.pool.wind_up("it was idle (--idle-timeout)" if "idle" in reason else reason)
        # Dask waits without end for a frozen peer, and can stop half way if one is dialling.
        try:
            async with asyncio.timeout(CLOSE_PATIENCE):
                await super().close(timeout, reason)
        except Exception:
            logger.debug("The scheduler did not close in good order, and hangs up.", exc_info=True)
            for comm in list(self._comms):
                comm.abort()
            self.status = Status.closed
            self.stop()
            self._event_finished.set()

    async def _shut_down(self) -> None:
        for cs in self.clients.values():
            self.client_releases_keys([ts.key for ts in cs.wants_what], cs.client_key)
        await self.close(reason="a client shut it down")

    # Workers come and go

    async def add_worker(self, comm: Comm, **worker: Any) -> None:
        if nanny.SUPERVISED in worker["extra"]:
            rank = self.roster.rank_of(worker["extra"])
            if rank and (predecessor := self.roster.worker_of(rank)):
                await self._remove(predecessor)
            if rank is None or rank.gone:
                refusal = {"status": "error", "message": "its rank was given up"}
                await comm.write({**refusal, "time": time.time()})
                return
            if worker["name"] in self.aliases:
                worker["name"] = f"{worker['name']}@{rank.peer[:6]}"
        await super().add_worker(comm, **{**worker, "versions": shared(worker["versions"])})

    def handle_worker_status_change(
        self, status: str | Status, worker: str | WorkerState, stimulus_id: str
    ) -> None:
        if ws := self.workers.get(worker) if isinstance(worker, str) else worker:
            if ws.status is Status.init:
                self.admission.newcomers.add(ws)
            own = Status[status] if isinstance(status, str) else status
            super().handle_worker_status_change(self.roster.status_for(ws, own), ws, stimulus_id)

    def apply_status(self, ws: WorkerState) -> None:
        super().handle_worker_status_change(self.roster.status_for(ws), ws, "section-changed")

    def remove_soon(self, ws: WorkerState) -> None:
        if self.status is Status.running:
            self._ongoing_background_tasks.call_soon(self._remove, ws)

    async def _remove(self, ws: WorkerState) -> None:
        """And hang up, so that nothing is heard from it if it thaws."""
        if self.workers.get(ws.address) is ws:
            stream = self.stream_comms[ws.address]
            await self.remove_worker(ws.address, stimulus_id=f"rank-gone-{time.time()}")
            stream.abort()

    async def remove_worker(
        self, address: str, *, stimulus_id: str, expected: bool = False, close: bool = True
    ) -> Any:
        ws = self.workers.get(self.coerce_address(address))
        if ws is None or self.status is Status.closed:
            return "already-removed"
        if expected and close:
            self.roster.dismiss(ws, "a client retired its worker")
        obituaries = self.scattering.last_words(ws)
        seat = self.roster.unseat(ws)
        self.running.discard(ws)
        self.admission.newcomers.discard(ws)
        self.referee.worker_left(ws, seat, expected)
        self._departures.add(ws.address)
        if seat:
            now = time.monotonic()
            self.pool.carry_out(self.pool.membership.worker_left(seat.rank, seat.serial, now))
        # Dask would charge every task on the worker. The referee charges those that deserve it.
        result = await super().remove_worker(
            address, stimulus_id=stimulus_id, expected=True, close=close
        )
        for message in obituaries:
            self.report(message)
        self._broker._topics.pop(ws.address, None)  # Dask only empties it
        return result

    def worker_send(self, worker: str, msg: dict[str, Any]) -> None:
        if msg["op"] != "remove-worker":  # `Departures` sends these in batches
            super().worker_send(worker, msg)

    def close_worker(self, worker: str) -> None:
        if ws := self.workers.get(worker):
            self.roster.dismiss(ws, "a client closed its worker")
        super().close_worker(worker)

    async def check_worker_ttl(self) -> None:
        for ws in self.roster.seats:  # their ranks vouch for them, whoever holds the GIL
            ws.last_seen = time.time()
        await super().check_worker_ttl()

    async def restart_workers(self, workers: list[str] | None = None, **options: Any) -> Any:
        if workers is None:
            self.resume.workers_restarted()
            workers = list(self.workers)
        chosen = [self.workers[address] for address in workers if address in self.workers]
        others = [ws.address for ws in chosen if ws not in self.roster.seats]
        timeout, wait = options.get("timeout", 30), options.get("wait_for_workers", True)
        ours = [ws for ws in chosen if ws in self.roster.seats]
        outcomes = await self.roster.replace(ours, timeout=timeout, wait=wait)
        if "timed out" in outcomes.values() and options.get("on_error", "raise") == "raise":
            late = [address for address, outcome in outcomes.items() if outcome == "timed out"]
            raise TimeoutError(f"These workers were not replaced within {timeout} s: {late}")
        return {**outcomes, **await super().restart_workers(others, **options)}

    # Placing tasks

    def is_rootish(self, ts: TaskState) -> bool:
        return not self.placement.is_special(ts) and super().is_rootish(ts)

    def decide_worker_non_rootish(self, ts: TaskState) -> WorkerState | None:
        if self.placement.is_special(ts):
            return self.placement.choose(ts)
        return super().decide_worker_non_rootish(ts)

    def decide_worker_rootish_queuing_enabled(self) -> WorkerState | None:
        return self.placement.next_for_queue()

    def stimulus_queue_slots_maybe_opened(self, *, stimulus_id: str) -> None:
        if self.idle_task_count:
            self.placement.offer_parked(stimulus_id)
            super().stimulus_queue_slots_maybe_opened(stimulus_id=stimulus_id)

    def _add_to_processing(self, ts: TaskState, ws: WorkerState, stimulus_id: str) -> Any:
        """Dask fails a task whose inputs exceed its worker's limit, but a share is no limit."""
        seat, share = self.roster.seats.get(ws), ws.memory_limit
        if seat and seat.job_memory and share:
            ws.memory_limit = seat.job_memory
        try:
            return super()._add_to_processing(ts, ws, stimulus_id)
        finally:
            ws.memory_limit = share

    def _task_to_msg(self, ts: TaskState) -> dict[str, Any]:
        msg, ws = super()._task_to_msg(ts), ts.processing_on
        assert ws is not None and ts.run_spec is not None
        run = self.runs.add(ts, ws, self.placement.kind_of(ts))
        if ws not in self.roster.seats:
            return msg
        parcel = pack_task(ts.run_spec)
        run.fingerprint = self.resume.fingerprint(ts, parcel.digest())
        steering = self.placement.steering.get(ts.key)
        terms = ts.run_spec.is_coro, self.keeper.cost_so_far(ts), bool(steering and steering.alone)
        msg.update(
            op="compute-parcel",
            run_spec=parcel.for_message(),
            terms=(*terms, self.checkpoints.exists_for(run)),
        )
        return msg

    def _exit_processing_common(self, ts: TaskState) -> WorkerState | None:
        self.runs.end(ts)
        return super()._exit_processing_common(ts)

    # Their outcomes

    def _task_started(self, key: Key, run_id: int, worker: str) -> None:
        if run := self.runs.current(key, worker, run_id):
            self.runs.start(run)

    def handle_task_finished(self, key: Key, worker: str, stimulus_id: str, **msg: Any) -> None:
        notes = msg.pop("notes", None) or {}
        deliver = functools.partial(super().handle_task_finished, key, worker, stimulus_id, **msg)
        self._receive(self._accept_result, deliver, key, worker, msg, notes)

    def handle_task_erred(self, key: Key, stimulus_id: str, **msg: Any) -> None:
        notes = msg.pop("notes", None) or {}
        deliver = functools.partial(super().handle_task_erred, key, stimulus_id, **msg)
        self._receive(self._accept_error, deliver, key, msg["worker"], msg, notes)

    def _receive(
        self,
        accept: Callable[..., None],
        deliver: Callable[[], None],
        key: Key,
        worker: str,
        msg: dict[str, Any],
        notes: dict[str, Any],
    ) -> None:
        if (run := self.runs.current(key, worker, msg["run_id"])) is None:
            deliver()  # Dask knows what to do with stale news
            return
        spans = msg["startstops"]
        seconds = next((s["stop"] - s["start"] for s in spans[::-1] if s["action"] == "compute"), 0)
        self.admission.newcomers.discard(run.ws)
        if "signalled" in notes:
            believe = functools.partial(accept, run, max(0, seconds), msg, notes, deliver)
            self.referee.doubt(run, notes["signalled"], believe)
        else:
            accept(run, max(0, seconds), msg, notes, deliver)

    def _accept_result(
        self, run: Run, seconds: float, msg: Any, notes: Any, deliver: Callable[[], None]
    ) -> None:
        ts, place = run.ts, self.roster.place_of(run.ws)
        self.resume.fingerprints[ts] = run.fingerprint
        self.keeper.finished(run, msg["nbytes"], seconds, notes)
        self.checkpoints.forget(ts)
        self.progress.add(place.section, seconds)
        deliver()
        self.referee.succeeded(run, place, seconds)
        if self.queued:
            self.placement.top_up(run.ws, ts, seconds, "prefetch")

    def _accept_error(
        self, run: Run, seconds: float, msg: Any, notes: Any, deliver: Callable[[], None]
    ) -> None:
        self.extensions["shuffle"].restart_if_excused(run.ts, msg["exception_text"])
        if not self.runs.is_current(run):
            return
        place = self.roster.place_of(run.ws)
        self.referee.raised(run, place, seconds, msg["exception_text"], msg["traceback_text"])
        deliver()

    # Results

    def add_replica(self, ts: TaskState, ws: WorkerState) -> None:
        super().add_replica(ts, ws)
        if len(ts.who_has or ()) > 1:
            self.keeper.hand_over(ts)
            self.copier.gained_holder(ts, ws)

    def remove_replica(self, ts: TaskState, ws: WorkerState) -> None:
        if stepping_in := ts.who_has == {ws} and ts in self.keeper.copies:
            self.keeper.take_over(ts)
        super().remove_replica(ts, ws)
        self.copier.lost_holder(ts)
        if stepping_in:  # or a worker that waits for it would ask only a second later
            for waiting in {dts.processing_on for dts in ts.waiters or ()}:
                if waiting and waiting.address in self.stream_comms:
                    with contextlib.suppress(OSError):
                        self.handle_request_refresh_who_has([ts.key], waiting.address, "kept")

    def remove_all_replicas(self, ts: TaskState) -> None:
        super().remove_all_replicas(ts)
        self.forget_result(ts)

    def forget_result(self, ts: TaskState) -> None:
        self.keeper.forget(ts)
        self.copier.forget(ts)
        self.resume.fingerprints.pop(ts, None)

    def _remove_key(self, key: Key) -> None:
        ts = self.tasks[key]
        self.checkpoints.forget(ts)
        self.referee.forget(ts)
        super()._remove_key(key)

    async def gather(self, keys: Collection[Key], serializers: list[str] | None = None) -> Any:
        pickle_is_fine = not serializers or "pickle" in serializers
        kept = await self.keeper.read(self.keeper.serves_best(keys)) if pickle_is_fine else {}
        reply: Any = await super().gather([key for key in keys if key not in kept], serializers)
        if reply["status"] == "OK":
            reply["data"].update(kept)
        return reply

    async def scatter(
        self,
        data: dict[Key, Any],
        workers: Iterable[Any] | None,
        client: str,
        broadcast: bool = False,
        timeout: float = 2,
    ) -> list[Key]:
        to_workers = functools.partial(super().scatter, data, workers, client, broadcast, timeout)
        return await self.scattering.scatter(data, client, to_workers, anywhere=workers is None)

    def update_data(self, *, who_has: dict[Key, list[str]], **details: Any) -> None:
        super().update_data(who_has=who_has, **details)
        for key, holders in who_has.items():
            self.scattering.announced(self.tasks[key], [self.coerce_address(h) for h in holders])

    # Clients

    def _generate_taskstates(self, keys: set[Key], *args: Any, **kwargs: Any) -> Any:
        generated = super()._generate_taskstates(keys, *args, **kwargs)
        if not self._graph_has_actors:
            self.resume.adopt(self.tasks[key] for key in keys)
        return generated

    def _create_taskstate_from_graph(self, **graph: Any) -> Any:
        self._graph_has_actors = bool(graph.get("actors"))
        return super()._create_taskstate_from_graph(**graph)

    def client_desires_keys(self, keys: Collection[Key], client: str) -> None:
        super().client_desires_keys(keys, client)
        for ts in map(self.tasks.get, keys):
            if ts and ts.state == "memory" and ts.run_spec:  # so far only an intermediate
                self.copier.protect(ts)

    def remove_client(self, client: str, stimulus_id: str | None = None) -> None:
        """A client that closes says so first. This one has died, and may be run again."""
        with self.resume.spare_released():
            super().remove_client(client, stimulus_id)
