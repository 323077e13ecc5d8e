"""Changes what a Dask worker does in a pool. `PoolWorker` is mixed into the user's worker class."""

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
from elastic_mpi.engine.comm.calls import MAX_TRIES, RetryingCalls
from elastic_mpi.engine.comm.disk import disk_call
from elastic_mpi.engine.comm.private_http import restrict_to_owner
from elastic_mpi.engine.compat.probe import works
from elastic_mpi.engine.compat.uses import Patch
from elastic_mpi.engine.current import current_task
from elastic_mpi.engine.worker import subprocesses
from elastic_mpi.engine.worker.checkpoints import Checkpointer
from elastic_mpi.engine.worker.folder import FolderAccess
from elastic_mpi.engine.worker.gone_peers import GonePeers
from elastic_mpi.engine.worker.health import count_calls
from elastic_mpi.engine.worker.nanny_plugins import StandInNanny
from elastic_mpi.engine.worker.observing.service import Observing
from elastic_mpi.engine.worker.rejoining import Rejoining
from elastic_mpi.engine.worker.replicas import HeldReplicas
from elastic_mpi.engine.worker.restoring import restore
from elastic_mpi.engine.worker.saving import Saver
from elastic_mpi.engine.worker.stream import SchedulerStream
from elastic_mpi.engine.worker.task_code import TaskCode
from elastic_mpi.engine.worker.task_wrapper import RankMemory, TaskServices, TaskWrapper
from elastic_mpi.site.jobs.local_folders import LocalFolders

logger = logging.getLogger(__name__)

POLL_INTERVAL = 0.01


class PoolWorker(Worker):
    """A worker that a rank supervises, and that can outlive its coordinator."""

    def attach(
        self, home: wire.Home, identity: wire.Identity, shared: RankMemory, sources: SourceWatcher
    ) -> None:
        """Connect the worker to its rank. Call this between making the worker and starting it."""
        self._shared = shared
        self._sources = sources
        self._may_rejoin = bool(home.pool)
        self._calls = RetryingCalls(self.scheduler, home.epoch)
        self.scheduler = self._calls
        self._folder = FolderAccess(self.state.nthreads + 1)
        local = LocalFolders(self.local_directory, map(Path, home.shared_folders))
        self._saver = Saver(self, self._calls, self._folder, local, self._is_in_use)
        checkpointer = Checkpointer(self, self._calls, sources)
        self._observing = Observing(self, sources, home.own_paths)
        self._task_services = TaskServices(
            shared, self._saver, checkpointer, sources, self._observing
        )
        self._stream = SchedulerStream(self.batched_stream, super().batched_send)
        self._code = TaskCode()
        self._replicas = HeldReplicas(self)
        modules.uploads = self.local_directory
        self.startup_information[wire.CODE] = lambda _: self._code.ids
        self._stand_in_nanny = StandInNanny(self)
        # Dask counts these tasks as executing, but they have not begun.
        self._held: set[Key] = set()
        self._begun: dict[Key, TaskWrapper] = {}
        # These tasks must run alone, and take turns in this order.
        self._exclusive: dict[Key, TaskWrapper] = {}
        self._reports: dict[Key, wire.TaskReport] = {}
        self._awaited_runs: set[int] = set()  # The scheduler wants to hear when these attempts end.
        self._unreached: set[str] = set()
        self._rejoining = Rejoining(self, home, self._begun, self._calls, shared)
        self._plugins_seen: dict[str, int] = {}  # This has the hash of each plugin's pickle.
        self.close_reason = ""
        self._identity = identity
        self.startup_information[wire.IDENTITY] = lambda _: self._describe_identity()
        # `Client.restart_workers` needs each worker to have a nanny.
        self.startup_information["nanny"] = lambda _: "rank"
        handshake = {"handshake_overrides": {wire.CALLER: self.id}}
        self.rpc.connection_args = {**self.rpc.connection_args, **handshake}
        self._add_handlers()
        self.periodic_callbacks["outcomes"] = PeriodicCallback(
            self._rejoining.forget_heard_outcomes, 1000
        )
        self.periodic_callbacks["copies"] = PeriodicCallback(self._saver.forget_released, 1000)
        if identity.job_memory:
            self._pause_only_when_crowded()
        subprocesses.watch()

    def _add_handlers(self) -> None:
        self.handlers[wire.REFRESH_NANNY_PLUGINS] = self._stand_in_nanny.refresh
        self.handlers[wire.SAVE_RESULTS] = self._saver.save_results
        self.handlers[wire.SET_GRAPH_IDS] = self._set_graph_ids
        self.handlers[wire.VALIDATE] = self._validate_dependencies
        for name in ("run", "plugin-add", "plugin-remove", wire.REFRESH_NANNY_PLUGINS):
            self.handlers[name] = count_calls(self.handlers[name], self._shared)
        self._stock_retract = self.stream_handlers[wire.RETRACT]
        self.stream_handlers.update(
            {
                wire.COMPUTE: self._on_compute,
                wire.CODE: self._code.add,
                wire.RETRACT: self._on_retract,
                wire.BARRIER: self._shared.pass_barrier,
                wire.END_ISOLATION: self._on_end_isolation,
                wire.REPORT_END: self._on_end_request,
                wire.PEERS_LEFT: self._on_peers_left,
                wire.SAVING: self._saver.hold_users,
                wire.GRAPH_ID: self._on_listed,
                wire.CAUGHT_UP: self._on_caught_up,
                "remove-worker": GonePeers(self).remove,
            }
        )

    def _describe_identity(self) -> Any:
        slot = self._identity.slot and msgspec.structs.replace(self._identity.slot, ip=self.ip)
        return msgspec.to_builtins(msgspec.structs.replace(self._identity, slot=slot))

    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        super().start_http_server(*args, **kwargs)  # type: ignore[no-untyped-call]
        restrict_to_owner(self)

    async def _register_with_scheduler(self, *args: Any, **kwargs: Any) -> None:
        await self._stand_in_nanny.refresh()
        await super()._register_with_scheduler(*args, **kwargs)
        self._stream.on_connected()
        self._install_file_shuffles()

    def _install_file_shuffles(self) -> None:
        if works(Patch.FILE_SHUFFLES) and (p2p := self.plugins.get("shuffle")):
            from elastic_mpi.engine.worker.shuffling import FileShufflePlugin

            self.plugins["shuffle"] = cast(Any, FileShufflePlugin(self, self._folder, p2p))

    async def handle_scheduler(self, *args: Any, **kwargs: Any) -> None:
        await self._rejoining.unless_moved(self._refresh_nanny_plugins())
        await super().handle_scheduler(*args, **kwargs)

    async def _refresh_nanny_plugins(self) -> None:
        """Fetch the plugins again, as nobody announces one that comes just before registration."""
        try:
            await self._stand_in_nanny.refresh()
        except OSError as error:  # The stream meets the same error.
            logger.debug("Lost the scheduler while fetching nanny plugins: %s", error)

    async def close(  # type: ignore[override]
        self, timeout: float = 30, executor_wait: bool = True, *args: Any, **kwargs: Any
    ) -> str | None:
        self.close_reason = self.close_reason or kwargs.get("reason", "worker-close")
        self._rejoining.on_closing()
        await self._stand_in_nanny.tear_down_all()
        self._folder.close()
        # It does not wait for its tasks, because they are requeued.
        return await super().close(timeout, False, *args, **kwargs)

    def _pause_only_when_crowded(self) -> None:
        """Let Dask pause the worker only while its job is short of memory.

        The worker's share is not a limit, and pausing there would idle it beside free memory.
        """
        manager = self.memory_manager
        if fraction := manager.memory_pause_fraction:

            def adjust() -> None:
                manager.memory_pause_fraction = fraction if self._shared.crowded else math.inf

            adjust()
            self.periodic_callbacks["crowded"] = PeriodicCallback(adjust, 200)

    # These methods follow a change of coordinator.

    def move_to(self, home: wire.Home, peer: str) -> None:
        """Move to a new coordinator, which knows this worker's rank as `peer`."""
        self._identity = msgspec.structs.replace(self._identity, peer=peer)
        self._rejoining.move_to(home)

    async def handle_stream(self, comm: Comm, *args: Any, **kwargs: Any) -> None:
        """Serve one coordinator after another. Dask closes the worker when this returns."""
        await super().handle_stream(comm, *args, **kwargs)
        while self._may_rejoin and (home := await self._rejoining.wait_for_successor()):
            self._shared.reset_for_new_scheduler()
            if registered := await self._rejoining.register(home):
                comm, plugins = registered
                await self._adopt_scheduler(plugins)
                await super().handle_stream(comm, *args, **kwargs)

    async def _adopt_scheduler(self, plugins: dict[str, bytes]) -> None:
        """Reset what belonged to the last scheduler, and take the new one's plugins."""
        self._stream = SchedulerStream(self.batched_stream, super().batched_send)
        self._stream.on_connected()
        self._saver.on_new_coordinator()
        self._replicas.on_new_coordinator()
        self._awaited_runs.clear()
        self.batched_send(wire.sources_loaded(self._sources.all()))
        # Dask's own shuffles are numbered from one by each scheduler, so their plugin starts anew.
        if p2p := self.plugins.get("shuffle"):
            await _move_runs_aside(getattr(p2p, "_p2p", p2p))
            del self.plugins["shuffle"]
            self._ongoing_background_tasks.call_soon(p2p.teardown, self)  # type: ignore[arg-type]
        for name, pickled in plugins.items():
            if name == "shuffle" or self._plugins_seen.get(name) != hash(pickled):
                await self.plugin_add(plugin=pickled, name=name)
        self._install_file_shuffles()
        self._send_worker_status_change(f"rejoin-{time.time()}")

    def _get_client(self, *args: Any, **kwargs: Any) -> Client:
        client = self._wait_for_client(*args, **kwargs)
        vars(client).setdefault("scatter", functools.partial(_scatter, client))
        return client

    def _wait_for_client(self, *args: Any, **kwargs: Any) -> Client:
        """Return the worker's client. A task that makes the first one waits for a coordinator."""
        failures: Counter[int] = Counter()  # They are counted by epoch.
        while not (self._client or in_async_call(self.loop)):
            # This call waits for a coordinator, even if the worker has not noticed a loss yet.
            sync(self.loop, self._calls.echo)
            epoch = self._calls.epoch
            try:
                return super()._get_client(*args, **kwargs)
            except OSError:
                failures[epoch] += 1
                if failures[epoch] == MAX_TRIES:
                    raise
        return super()._get_client(*args, **kwargs)

    def _on_caught_up(self) -> None:
        self._calls.resume()
        self._ongoing_background_tasks.call_soon(self._refresh_nanny_plugins)

    async def plugin_add(
        self, plugin: Any, name: str | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        if name and isinstance(plugin, bytes):
            self._plugins_seen[name] = hash(plugin)
        return await super().plugin_add(plugin, name, *args, **kwargs)

    # These methods handle messages from the scheduler.

    def _on_compute(self, run_spec: Any, option_values: tuple[Any, ...], **task: Any) -> None:
        options = wire.RunOptions(*option_values)
        if self._rejoining.claim(task["key"], task["run_id"], self.batched_send):
            return
        code = self._code.find(options.code)
        wrapper = TaskWrapper(task["key"], run_spec, options, code, self._task_services)
        self._replicas.before_task(task, options.input_run_ids)
        self.handle_stimulus(ComputeTaskEvent(run_spec=wrapper, **task))  # type: ignore[arg-type]
        self._replicas.note({**options.input_run_ids, task["key"]: task["run_id"]})
        self._rejoining.set_graph_id(task["key"], options.graph_id)

    def _on_listed(self, key: Key, graph_id: str) -> None:
        self._rejoining.set_graph_id(key, graph_id)
        self._replicas.confirm(key)

    def _set_graph_ids(self, graph_ids: Iterable[tuple[Key, str | None]]) -> None:
        for key, graph_id in graph_ids:
            self._rejoining.set_graph_id(key, graph_id)

    def _on_retract(self, key: Key, stimulus_id: str) -> None:
        if key in self._held or self._is_about_to_be_held(key):
            self.handle_stimulus(FreeKeysEvent(keys=[key], stimulus_id=stimulus_id))
            self.batched_send(wire.retracted(key, stimulus_id))
        else:
            self._stock_retract(key=key, stimulus_id=stimulus_id)

    def _is_about_to_be_held(self, key: Key) -> bool:
        """Return whether Dask counts a task as executing, but has yet to call `execute` for it."""
        ts = self.state.tasks.get(key)
        if ts is None or ts.state != "executing" or key in self._begun:
            return False
        return isinstance(ts.run_spec, TaskWrapper) and not ts.run_spec.has_begun

    def _on_end_isolation(self, key: Key) -> None:
        self._exclusive.pop(key, None)
        ts = self.state.tasks.get(key)
        if ts and isinstance(ts.run_spec, TaskWrapper):
            ts.run_spec.alone = False

    def _on_end_request(self, key: Key, run_id: int) -> None:
        wrapper = self._begun.get(key)
        if wrapper and wrapper.run_id == run_id:
            self._awaited_runs.add(run_id)
            wrapper.is_abandoned = True
        else:
            self.batched_send(wire.attempt_ended(run_id))

    def _on_peers_left(self, workers: Iterable[str], stimulus_id: str) -> None:
        for address in workers:
            self._unreached.discard(address)
            self.stream_handlers["remove-worker"](worker=address, stimulus_id=stimulus_id)

    # These methods run a task.

    async def execute(self, key: Key, *args: Any, **kwargs: Any) -> StateMachineEvent:
        ts = self.state.tasks[key]
        try:
            wrapper = await self._wait_to_begin(ts)
            if wrapper is None:
                return RescheduleEvent(key=key, stimulus_id=f"given-back-{time.time()}")
            self._begun[key] = wrapper
            if ts.dependencies:
                self._saver.on_use(dts.key for dts in ts.dependencies)
                self._rejoining.on_task_start(ts)
            # The task may hold the GIL or crash, so all news must be out before it begins.
            await self._stream.send_now(wire.started(key, wrapper.run_id))
            if wrapper.code:
                modules.pin(wrapper.code)
            wrapper.unpack()
            event = await super().execute(key, *args, **kwargs)
            if not wrapper.was_called:  # Its executor has run it in another process.
                stamp = self._sources.stamp_new_modules
                await disk_call(functools.partial(stamp, for_resume=wrapper.options.is_observed))
            if not self._code.fits(wrapper.code):  # A task beside it has imported another version.
                wrapper.void_outcome()
            if wrapper.report and ts.state in ("executing", "long-running"):
                self._reports[key] = wrapper.report
                wrapper.report = {}
            return event
        finally:
            # Closing cancels this coroutine, but not the task's thread.
            if self.status is not Status.closing:
                self._on_attempt_end(key)

    def _on_attempt_end(self, key: Key) -> None:
        ended = self._begun.pop(key, None)
        if ended and ended.run_id in self._awaited_runs:
            self._awaited_runs.remove(ended.run_id)
            self.batched_send(wire.attempt_ended(ended.run_id))
        self._exclusive.pop(key, None)

    async def _wait_to_begin(self, ts: TaskState) -> TaskWrapper | None:
        """Wait until a task may begin. Return None if it has been retracted meanwhile."""
        self._held.add(ts.key)
        try:
            while ts.state == "executing" and self.status is not Status.closing:
                wrapper: TaskWrapper = ts.run_spec  # type: ignore[assignment]
                if wrapper.alone:
                    self._exclusive.setdefault(ts.key, wrapper)
                if self._stream.may_be_behind:
                    await self._stream.catch_up()
                elif self._must_wait(ts):
                    await self._stream.send_now()
                    await asyncio.sleep(POLL_INTERVAL)
                elif wrapper.code and not self._code.fits(wrapper.code):
                    if self._code.is_report_due():
                        module = modules.outdated_by(wrapper.code)[0]
                        await self._stream.send_now(wire.outdated(ts.key, ts.run_id, module))
                    await asyncio.sleep(POLL_INTERVAL)
                elif inputs := self._saver.inspections.due_among(d.key for d in ts.dependencies):
                    await self._stream.send_now()
                    await self._inspect_inputs(inputs)
                elif not self._shared.claim(ts.run_id):
                    await asyncio.sleep(POLL_INTERVAL)
                else:
                    wrapper.run_id = ts.run_id
                    wrapper.began_at = time.monotonic()
                    return wrapper
            return None
        finally:
            self._held.discard(ts.key)

    async def _inspect_inputs(self, keys: Collection[Key]) -> None:
        try:
            await self._saver.inspections.before_use(keys)
        except OSError:  # The worker is about to close.
            await asyncio.sleep(POLL_INTERVAL)

    def _is_in_use(self, key: Key) -> bool:
        ts = self.state.tasks.get(key)
        return ts is not None and any(dts.key in self._begun for dts in ts.dependents)

    def _must_wait(self, ts: TaskState) -> bool:
        if self._shared.draining or self._rejoining.is_expected_elsewhere:
            return True
        if self._exclusive and not self._has_room_for(ts.key):
            return True
        return bool(ts.dependencies) and self._saver.is_awaited(d.key for d in ts.dependencies)

    def _has_room_for(self, key: Key) -> bool:
        """Return whether a task may begin, given that a suspect of a crash must run alone.

        Seceded tasks do not count, because they may be waiting for the suspect.
        """
        seceded = {ts.key for ts in self.state.long_running}
        exclusive = [other for other in self._exclusive if other not in seceded]
        return not exclusive or (exclusive[0] == key and not self._begun.keys() - seceded)

    def batched_send(self, msg: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        op = msg["op"]
        if op in ("task-finished", "task-erred"):
            if report := self._reports.pop(msg["key"], None):
                msg[wire.REPORT] = report
            if self._shared.closing:  # The closing may be what has ended the task.
                return
            if self._may_rejoin and not self._rejoining.record_outcome(msg):
                return
            if sources := self._sources.take_unsent():
                super().batched_send(wire.sources_loaded(sources))
        elif op == "add-keys":
            msg["run_ids"] = self._replicas.run_ids_of(msg["keys"])
        elif op == "reschedule":
            self._reports.pop(msg["key"], None)
        elif op == "long-running":
            wrapper = self._begun.get(msg["key"])
            if wrapper and (slot := wrapper.slot) is not None:
                self._shared.secede(slot)
        super().batched_send(msg, *args, **kwargs)

    # These methods pass results on, and fetch inputs and kept copies.

    async def get_data(
        self, comm: Comm, keys: Collection[Key], *args: Any, serializers: Any = None, **kwargs: Any
    ) -> Any:
        await self._saver.inspections.before_use(keys)
        # Dask passes a caller's serializers only to a handler that names them.
        return await super().get_data(comm, keys, *args, serializers=serializers, **kwargs)

    async def gather_dep(
        self, worker: str, to_gather: Collection[Key], total_nbytes: int, *args: Any, **kwargs: Any
    ) -> StateMachineEvent:
        if worker != self.scheduler.address:
            event = await super().gather_dep(worker, to_gather, total_nbytes, *args, **kwargs)
            self._report_reach(worker, reached=not isinstance(event, GatherDepNetworkFailureEvent))
            return self._replicas.filter_transfer(to_gather, event)
        try:
            data = await restore(self.scheduler, self._folder, to_gather)
        except OSError:  # Dask asks again, unless the worker is about to close.
            data = {}
        event = GatherDepSuccessEvent(
            worker=worker, total_nbytes=total_nbytes, data=data, stimulus_id=f"kept-{time.time()}"
        )
        return self._replicas.filter_transfer(to_gather, event)

    def _report_reach(self, peer: str, *, reached: bool) -> None:
        """Tell the scheduler of a peer that cannot be reached, and when it can be again."""
        if not reached:
            self._unreached.add(peer)
        if peer in self._unreached:
            self.log_event(wire.REACH, {"peer": peer, "reached": reached})
        if reached:
            self._unreached.discard(peer)

    async def _validate_dependencies(self, **question: Any) -> dict[str, Any]:
        return await disk_call(self._observing.validator(**question))


def _scatter(client: Client, *args: Any, **kwargs: Any) -> Any:
    """Give a later attempt's data new keys.

    Tasks that the last attempt submitted may have changed the data under the old keys.
    """
    task = current_task.get()
    if isinstance(task, TaskWrapper) and task.options.was_sent_before:
        kwargs["hash"] = False
    return Client.scatter(client, *args, **kwargs)


async def _move_runs_aside(p2p: Any) -> None:
    """Rename the folders of the last scheduler's P2P shuffles.

    A run deletes its folder as it closes, and by then a new run may have the same name.
    """
    for run in list(p2p.shuffle_runs._runs):
        if folder := getattr(run._disk_buffer, "directory", None):
            aside = folder.with_name(f"{folder.name}-{id(run)}")
            run._disk_buffer.directory = aside
            with contextlib.suppress(FileNotFoundError):  # The run has closed.
                await disk_call(functools.partial(folder.rename, aside))
