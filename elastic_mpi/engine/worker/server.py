"""What a Dask worker does differently in a pool. It is mixed into the user's worker class."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import math
import time
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, cast

import msgspec
from dask.typing import Key
from distributed import Client, Worker
from distributed.comm import Comm
from distributed.core import Status
from distributed.utils import in_async_call, sync
from distributed.worker_state_machine import (
    ComputeTaskEvent,
    FreeKeysEvent,
    GatherDepNetworkFailureEvent,
    GatherDepSuccessEvent,
    RescheduleEvent,
    StateMachineEvent,
    TaskState,
)
from tornado.ioloop import PeriodicCallback

from elastic_mpi.code.loading import modules
from elastic_mpi.code.sources import SourceWatcher
from elastic_mpi.engine import wire
from elastic_mpi.engine.comm.calls import TRIES, PatientCalls
from elastic_mpi.engine.comm.disk import disk_call
from elastic_mpi.engine.comm.private_http import admit_only_the_owner
from elastic_mpi.engine.compat.probe import works
from elastic_mpi.engine.compat.uses import Patch
from elastic_mpi.engine.current import current_task
from elastic_mpi.engine.worker import subprocesses
from elastic_mpi.engine.worker.checkpoints import Checkpointer
from elastic_mpi.engine.worker.evidence import examine
from elastic_mpi.engine.worker.folder import Folder
from elastic_mpi.engine.worker.gone_peers import GonePeers
from elastic_mpi.engine.worker.health import counted_as_a_call
from elastic_mpi.engine.worker.nanny_plugins import StandInNanny
from elastic_mpi.engine.worker.rejoining import Rejoining
from elastic_mpi.engine.worker.restoring import restore
from elastic_mpi.engine.worker.saving import Saver
from elastic_mpi.engine.worker.stream import SchedulerStream
from elastic_mpi.engine.worker.task_code import TaskCode
from elastic_mpi.engine.worker.task_wrapper import RankMemory, TaskWrapper
from elastic_mpi.engine.worker.transfers import OldTransfers
from elastic_mpi.site.jobs.local_folders import LocalFolders

logger = logging.getLogger(__name__)

POLL = 0.01


class PoolWorker(Worker):
    def attach(
        self, home: wire.Home, identity: wire.Identity, shared: RankMemory, sources: SourceWatcher
    ) -> None:
        """Call this between making the worker and starting it."""
        self._shared, self._sources, self._may_outlive = shared, sources, bool(home.pool)
        self._calls = self.scheduler = PatientCalls(self.scheduler, home.epoch)
        self._folder = Folder(self.state.nthreads + 1)
        local = LocalFolders(self.local_directory, map(Path, home.shared_folders))
        self._saver = Saver(self, self._calls, self._folder, local)
        self._checkpointer = Checkpointer(self, self._calls, self._folder, sources)
        self._stream = SchedulerStream(self.batched_stream, super().batched_send)
        self._code, self._old_transfers = TaskCode(), OldTransfers(self)
        modules.uploads = self.local_directory
        self.startup_information[wire.CODE] = lambda _: self._code.ids
        self._stand_in_nanny = StandInNanny(self)
        self._held: set[Key] = set()  # executing to Dask, but not begun
        self._begun: dict[Key, TaskWrapper] = {}
        self._solos: dict[Key, TaskWrapper] = {}
        self._notes: dict[Key, wire.TaskReport] = {}
        self._awaited: set[int] = set()  # attempts whose end the scheduler wants to hear of
        self._unreached: set[str] = set()
        self._rejoining = Rejoining(self, home, self._begun, self._calls, shared)
        self._plugins_seen: dict[str, int] = {}  # the hash of each one's pickle
        self.close_reason = ""
        self._identity = identity
        self.startup_information[wire.IDENTITY] = lambda _: self._introduction()
        self.startup_information["nanny"] = lambda _: "rank"  # Client.restart_workers asks
        introduction = {"handshake_overrides": {wire.CALLER: self.id}}
        self.rpc.connection_args = {**self.rpc.connection_args, **introduction}
        self.handlers[wire.REFRESH_NANNY_PLUGINS] = self._stand_in_nanny.refresh
        self.handlers[wire.SAVE_RESULTS] = self._saver.save_results
        self.handlers[wire.EXAMINE] = self._examine
        for name in ("run", "plugin-add", "plugin-remove", wire.REFRESH_NANNY_PLUGINS):
            self.handlers[name] = counted_as_a_call(self.handlers[name], shared)
        self._stock_recall = self.stream_handlers[wire.RECALL]
        self.stream_handlers.update(
            {
                wire.COMPUTE: self._take_task,
                wire.CODE: self._code.add,
                wire.RECALL: self._give_back,
                wire.BARRIER: shared.pass_barrier,
                wire.ALLOW_COMPANY: self._allow_company,
                wire.TELL_OF_END: self._tell_of_end,
                wire.PEERS_LEFT: self._peers_left,
                wire.SAVING: self._saver.saving,
                wire.GRAPH_ID: self._rejoining.graph_id,
                wire.CAUGHT_UP: self._caught_up,
                "remove-worker": GonePeers(self).remove,
            }
        )
        self.periodic_callbacks["outcomes"] = PeriodicCallback(self._rejoining.forget_the_old, 1000)
        if identity.job_memory:
            self._pause_only_when_crowded()
        subprocesses.watch()

    def _introduction(self) -> Any:
        slot = self._identity.slot and msgspec.structs.replace(self._identity.slot, ip=self.ip)
        return msgspec.to_builtins(msgspec.structs.replace(self._identity, slot=slot))

    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        super().start_http_server(*args, **kwargs)  # type: ignore[no-untyped-call]
        admit_only_the_owner(self)

    async def _register_with_scheduler(self, *args: Any, **kwargs: Any) -> None:
        await self._stand_in_nanny.refresh()
        await super()._register_with_scheduler(*args, **kwargs)
        self._stream.on_connected()
        self._shuffle_through_files()

    def _shuffle_through_files(self) -> None:
        if works(Patch.FILE_SHUFFLES) and (p2p := self.plugins.get("shuffle")):
            from elastic_mpi.engine.worker.shuffling import FileShufflePlugin

            self.plugins["shuffle"] = cast(Any, FileShufflePlugin(self, self._folder, p2p))

    async def handle_scheduler(self, *args: Any, **kwargs: Any) -> None:
        await self._rejoining.unless_overtaken(self._refresh_nanny_plugins())
        await super().handle_scheduler(*args, **kwargs)

    async def _refresh_nanny_plugins(self) -> None:
        """Nobody tells a worker of one that comes between its last look and its registration."""
        try:
            await self._stand_in_nanny.refresh()
        except OSError as error:  # its stream meets the same
            logger.debug("Lost the scheduler while fetching nanny plugins: %s", error)

    async def close(  # type: ignore[override]
        self, timeout: float = 30, executor_wait: bool = True, *args: Any, **kwargs: Any
    ) -> str | None:
        self.close_reason = self.close_reason or kwargs.get("reason", "worker-close")
        self._rejoining.closes()
        await self._stand_in_nanny.tear_down_all()
        self._folder.close()
        return await super().close(timeout, False, *args, **kwargs)  # its tasks are requeued

    def _pause_only_when_crowded(self) -> None:
        """Its share is not a limit: pausing there would idle a worker beside free memory."""
        manager = self.memory_manager
        if fraction := manager.memory_pause_fraction:

            def adjust() -> None:
                manager.memory_pause_fraction = fraction if self._shared.crowded else math.inf

            adjust()
            self.periodic_callbacks["crowded"] = PeriodicCallback(adjust, 200)

    # A change of coordinator

    def move_to(self, home: wire.Home, peer: str) -> None:
        """`peer` is what its rank is called there."""
        self._identity = msgspec.structs.replace(self._identity, peer=peer)
        self._rejoining.move_to(home)

    async def handle_stream(self, comm: Comm, *args: Any, **kwargs: Any) -> None:
        """Dask closes the worker when this returns."""
        await super().handle_stream(comm, *args, **kwargs)
        while self._may_outlive and (home := await self._rejoining.wait_for_successor()):
            self._shared.forget_the_scheduler()
            if registered := await self._rejoining.register(home):
                comm, plugins = registered
                await self._settle_in(plugins)
                await super().handle_stream(comm, *args, **kwargs)

    async def _settle_in(self, plugins: dict[str, bytes]) -> None:
        self._stream = SchedulerStream(self.batched_stream, super().batched_send)
        self._stream.on_connected()
        self._saver.coordinator_changed()
        self._awaited.clear()
        self.batched_send(wire.sources_loaded(self._sources.all()))
        # Dask's own shuffles are numbered from one by each scheduler, so their plugin starts anew.
        if p2p := self.plugins.get("shuffle"):
            await _move_runs_aside(getattr(p2p, "_p2p", p2p))
            del self.plugins["shuffle"]
            self._ongoing_background_tasks.call_soon(p2p.teardown, self)  # type: ignore[arg-type]
        for name, pickled in plugins.items():
            if name == "shuffle" or self._plugins_seen.get(name) != hash(pickled):
                await self.plugin_add(plugin=pickled, name=name)
        self._shuffle_through_files()
        self._send_worker_status_change(f"rejoin-{time.time()}")

    def _get_client(self, *args: Any, **kwargs: Any) -> Client:
        client = self._wait_for_a_client(*args, **kwargs)
        vars(client).setdefault("scatter", functools.partial(_scatter, client))
        return client

    def _wait_for_a_client(self, *args: Any, **kwargs: Any) -> Client:
        """A task that makes the worker's first client waits for a coordinator to make it with."""
        failures: Counter[int] = Counter()  # by epoch
        while not (self._client or in_async_call(self.loop)):
            sync(self.loop, self._calls.echo)  # a dial can miss a coordinator before the worker has
            epoch = self._calls.epoch
            try:
                return super()._get_client(*args, **kwargs)
            except OSError:
                failures[epoch] += 1
                if failures[epoch] == TRIES:
                    raise
        return super()._get_client(*args, **kwargs)

    def _caught_up(self) -> None:
        self._calls.resume()
        self._ongoing_background_tasks.call_soon(self._refresh_nanny_plugins)

    async def plugin_add(
        self, plugin: Any, name: str | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        if name and isinstance(plugin, bytes):
            self._plugins_seen[name] = hash(plugin)
        return await super().plugin_add(plugin, name, *args, **kwargs)

    # Messages from the scheduler

    def _take_task(self, run_spec: Any, terms: tuple[Any, ...], **task: Any) -> None:
        given = wire.RunOptions(*terms)
        if self._rejoining.is_claimed(task["key"], task["run_id"], self.batched_send):
            return
        wrapper = TaskWrapper(
            task["key"],
            run_spec,
            given,
            self._code.find(given.code),
            self._shared,
            self._saver,
            self._checkpointer,
            self._sources,
        )
        self._old_transfers.task_comes(task)
        self.handle_stimulus(ComputeTaskEvent(run_spec=wrapper, **task))  # type: ignore[arg-type]
        self._rejoining.graph_id(task["key"], given.graph_id)

    def _give_back(self, key: Key, stimulus_id: str) -> None:
        if key in self._held or self._is_about_to_be_held(key):
            self.handle_stimulus(FreeKeysEvent(keys=[key], stimulus_id=stimulus_id))
            self.batched_send(wire.given_back(key, stimulus_id))
        else:
            self._stock_recall(key=key, stimulus_id=stimulus_id)

    def _is_about_to_be_held(self, key: Key) -> bool:
        """Dask calls a task executing a turn of the loop before it calls `execute`."""
        ts = self.state.tasks.get(key)
        if ts is None or ts.state != "executing" or key in self._begun:
            return False
        return isinstance(ts.run_spec, TaskWrapper) and not ts.run_spec.has_begun

    def _allow_company(self, key: Key) -> None:
        self._solos.pop(key, None)
        if (ts := self.state.tasks.get(key)) and isinstance(ts.run_spec, TaskWrapper):
            ts.run_spec.alone = False

    def _tell_of_end(self, key: Key, run_id: int) -> None:
        if (wrapper := self._begun.get(key)) and wrapper.run_id == run_id:
            self._awaited.add(run_id)
            wrapper.is_abandoned = True
        else:
            self.batched_send(wire.attempt_ended(run_id))

    def _peers_left(self, workers: Iterable[str], stimulus_id: str) -> None:
        for address in workers:
            self._unreached.discard(address)
            self.stream_handlers["remove-worker"](worker=address, stimulus_id=stimulus_id)

    # Running a task

    async def execute(self, key: Key, *args: Any, **kwargs: Any) -> StateMachineEvent:
        ts = self.state.tasks[key]
        try:
            wrapper = await self._wait_to_begin(ts)
            if wrapper is None:
                return RescheduleEvent(key=key, stimulus_id=f"given-back-{time.time()}")
            self._begun[key] = wrapper
            if ts.dependencies:
                self._saver.will_be_used(dts.key for dts in ts.dependencies)
                self._rejoining.begins(ts)
            # The task may hold the GIL or crash, so all news must be out before it begins.
            await self._stream.send_now(wire.started(key, wrapper.run_id))
            if wrapper.code:
                modules.pin(wrapper.code)
            wrapper.unpack()
            event = await super().execute(key, *args, **kwargs)
            if not wrapper.was_called:  # its executor runs it in another process
                await disk_call(self._sources.look)
            if not self._code.fits(wrapper.code):  # A task beside it has imported another version.
                wrapper.void_the_outcome()
            if wrapper.notes and ts.state in ("executing", "long-running"):
                self._notes[key], wrapper.notes = wrapper.notes, {}
            return event
        finally:
            if self.status is not Status.closing:  # which cancels this, but not the task's thread
                self._has_ended(key)

    def _has_ended(self, key: Key) -> None:
        if (ended := self._begun.pop(key, None)) and ended.run_id in self._awaited:
            self._awaited.remove(ended.run_id)
            self.batched_send(wire.attempt_ended(ended.run_id))
        self._solos.pop(key, None)

    async def _wait_to_begin(self, ts: TaskState) -> TaskWrapper | None:
        """None if the task has been taken back meanwhile."""
        self._held.add(ts.key)
        try:
            while ts.state == "executing" and self.status is not Status.closing:
                wrapper: TaskWrapper = ts.run_spec  # type: ignore[assignment]
                if wrapper.alone:
                    self._solos.setdefault(ts.key, wrapper)
                if self._stream.may_be_behind:
                    await self._stream.catch_up()
                elif self._must_wait(ts):
                    await self._stream.send_now()
                    await asyncio.sleep(POLL)
                elif wrapper.code and not self._code.fits(wrapper.code):
                    if self._code.is_report_due():
                        module = modules.outdated_by(wrapper.code)[0]
                        await self._stream.send_now(wire.outdated(ts.key, ts.run_id, module))
                    await asyncio.sleep(POLL)
                elif wrapper.awaits_checkpoint:
                    await self._fetch_checkpoint(wrapper)
                elif not self._shared.claim(ts.run_id):
                    await asyncio.sleep(POLL)
                else:
                    wrapper.run_id, wrapper.began_at = ts.run_id, time.monotonic()
                    return wrapper
            return None
        finally:
            self._held.discard(ts.key)

    def _must_wait(self, ts: TaskState) -> bool:
        if self._shared.draining or self._rejoining.is_expected_elsewhere:
            return True
        if self._solos and not self._has_room_for(ts.key):
            return True
        return bool(ts.dependencies) and self._saver.holds_back(d.key for d in ts.dependencies)

    def _has_room_for(self, key: Key) -> bool:
        """A suspect runs alone. Seceded tasks do not count: they may be waiting for it."""
        seceded = {ts.key for ts in self.state.long_running}
        solos = [other for other in self._solos if other not in seceded]
        return not solos or (solos[0] == key and not self._begun.keys() - seceded)

    def batched_send(self, msg: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        op = msg["op"]
        if op in ("task-finished", "task-erred"):
            if notes := self._notes.pop(msg["key"], None):
                msg[wire.NOTES] = notes
            if self._shared.closing:  # The closing may be what has ended the task.
                return
            if self._may_outlive and not self._rejoining.may_tell(msg):
                return
            if sources := self._sources.news():
                super().batched_send(wire.sources_loaded(sources))
        elif op == "reschedule":
            self._notes.pop(msg["key"], None)
        elif op == "long-running":
            wrapper = self._begun.get(msg["key"])
            if wrapper and (slot := wrapper.slot) is not None:
                self._shared.secede(slot)
        super().batched_send(msg, *args, **kwargs)

    # Kept copies and checkpoints

    async def gather_dep(
        self, worker: str, to_gather: Collection[Key], total_nbytes: int, *args: Any, **kwargs: Any
    ) -> StateMachineEvent:
        if worker != self.scheduler.address:
            event = await super().gather_dep(worker, to_gather, total_nbytes, *args, **kwargs)
            self._note_reach(worker, reached=not isinstance(event, GatherDepNetworkFailureEvent))
            return self._old_transfers.ended(to_gather, event)
        try:
            data = await restore(self.scheduler, self._folder, to_gather, total_nbytes)
        except OSError:  # the worker is about to close, or else Dask asks again
            data = {}
        event = GatherDepSuccessEvent(
            worker=worker, total_nbytes=total_nbytes, data=data, stimulus_id=f"kept-{time.time()}"
        )
        return self._old_transfers.ended(to_gather, event)

    def _note_reach(self, peer: str, *, reached: bool) -> None:
        if not reached:
            self._unreached.add(peer)
        if peer in self._unreached:
            self.log_event(wire.REACH, {"peer": peer, "reached": reached})
        if reached:
            self._unreached.discard(peer)

    async def _examine(self, **question: Any) -> dict[str, Any]:
        return await disk_call(functools.partial(examine, self._sources, **question))

    async def _fetch_checkpoint(self, wrapper: TaskWrapper) -> None:
        await self._stream.send_now()
        with contextlib.suppress(OSError):  # the worker is about to close
            wrapper.checkpoint = await self._checkpointer.fetch(wrapper.key)
        wrapper.awaits_checkpoint = False


def _scatter(client: Client, *args: Any, **kwargs: Any) -> Any:
    """Give a later attempt's data new keys. Children of the last may have changed what it had."""
    task = current_task.get()
    if isinstance(task, TaskWrapper) and task.terms.was_sent_before:
        kwargs["hash"] = False
    return Client.scatter(client, *args, **kwargs)


async def _move_runs_aside(p2p: Any) -> None:
    """A run deletes its folder as it closes, and by then a new run may have the same name."""
    for run in list(p2p.shuffle_runs._runs):
        if folder := getattr(run._disk_buffer, "directory", None):
            aside = folder.with_name(f"{folder.name}-{id(run)}")
            run._disk_buffer.directory = aside
            with contextlib.suppress(FileNotFoundError):  # The run has closed.
                await disk_call(functools.partial(folder.rename, aside))
