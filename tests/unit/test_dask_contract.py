"""The private parts of Dask that the scheduler and the worker build on.

A method that Dask renames would leave our override uncalled, and nothing else would say so.
"""

import asyncio
import inspect
import pickle
import subprocess
import sys

import numpy as np
import pytest
from dask._task_spec import Task, TaskRef
from distributed import Client, Scheduler, Worker, scheduler, versions, worker_state_machine
from distributed.active_memory_manager import ActiveMemoryManagerExtension
from distributed.batched import BatchedSend
from distributed.comm import connect, listen
from distributed.protocol import dumps, loads, to_serialize
from distributed.shuffle import ShuffleSchedulerPlugin

from elastic_mpi.engine import logs
from elastic_mpi.engine.network import has_unread
from elastic_mpi.engine.parcel import pack_task, pack_value, sealed_value, unpack_task
from elastic_mpi.engine.scheduler import PoolScheduler
from elastic_mpi.engine.worker import PoolWorker

pytestmark = pytest.mark.core

# Each of our overrides, or a private name that we use, and where Dask must use it.
USES = [
    (Scheduler._transition_waiting_processing, "self.is_rootish(ts)"),
    (Scheduler._transition_waiting_processing, "self.decide_worker_non_rootish(ts)"),
    (Scheduler._transition_no_worker_processing, "self.decide_worker_non_rootish(ts)"),
    (Scheduler._transition_queued_processing, "self.decide_worker_rootish_queuing_enabled()"),
    (Scheduler._transition_queued_processing, "self._add_to_processing("),
    (Scheduler._add_to_processing, "self._task_to_msg(ts)"),
    (Scheduler._add_to_processing, "ws.memory_limit"),
    (Scheduler._transition_processing_memory, "self._exit_processing_common(ts)"),
    (Scheduler._transition_processing_released, "self._exit_processing_common(ts)"),
    (Scheduler._transition_processing_erred, "self._exit_processing_common(ts)"),
    (Scheduler._transition_no_worker_erred, "self._propagate_erred("),
    (Scheduler._transition_memory_released, "self.remove_all_replicas(ts)"),
    (Scheduler._propagate_forgotten, "self.remove_all_replicas(ts)"),
    (Scheduler._transition_released_forgotten, "self._remove_key(key)"),
    (Scheduler._add_to_memory, "self.add_replica(ts, ws)"),
    (Scheduler.add_keys, "self.add_replica(ts, ws)"),
    (Scheduler.remove_worker, "self.remove_replica(ts, ws)"),
    (Scheduler.remove_worker, "if not expected:"),
    (Scheduler.update_graph, "self._create_taskstate_from_graph("),
    (Scheduler._create_taskstate_from_graph, "self._generate_taskstates("),
    (Scheduler._create_taskstate_from_graph, "self.client_desires_keys("),
    (Scheduler.scatter, "self.update_data("),
    (Scheduler.restart, "self.restart_workers("),
    (Scheduler.add_client, "self.remove_client("),
    (Scheduler.add_worker, "version_module.error_message("),
    (Scheduler.check_worker_ttl, "ws.last_seen"),
    (Scheduler.finished, "self._event_finished.wait()"),
    (Scheduler._handle_comm, "self._comms[comm] = op"),
    (Scheduler.check_idle, "idle-timeout"),
    (Scheduler.__init__, '"close-client": self.remove_client'),
    (Scheduler.__init__, '"terminate": self.close'),
    (Scheduler.__init__, "deserialize=False"),
    (Scheduler._get_prefix_duration, "duration_average"),
    (scheduler.WorkerState.identity, "**self.extra"),
    (Client._close, '"close-client"'),
    (Client, 'meta["nanny"] is None'),
    (ShuffleSchedulerPlugin._create, "self._calculate_worker_for(spec)"),
    (ShuffleSchedulerPlugin._calculate_worker_for, "barrier.worker_restrictions"),
    (ShuffleSchedulerPlugin.remove_worker, "self._restart_shuffle("),
    (ShuffleSchedulerPlugin.remove_worker, "self._archived_by_stimulus.get(stimulus_id"),
    (ActiveMemoryManagerExtension._run_policies, "self._find_dropper("),
    (Worker.start_unsafe, "self._register_with_scheduler()"),
    (Worker.execute, "ts.run_spec.is_coro"),
    (Worker.execute, "run_in_executor_with_context("),
    (Worker._handle_remove_worker, "self.rpc.remove(worker)"),
    (worker_state_machine.BaseWorker.handle_stimulus, "self.batched_send(inst.to_dict())"),
    (worker_state_machine.BaseWorker.handle_stimulus, "self.execute,"),
    (BatchedSend.send, "self.buffer.extend(msgs)"),
    (BatchedSend.send, "self.waker.set()"),
]


@pytest.mark.parametrize(
    ("function", "text"), USES, ids=lambda value: getattr(value, "__name__", "")
)
def test_dask_goes_through_what_we_override(function, text):
    assert text in inspect.getsource(function)


@pytest.mark.parametrize(("ours", "theirs"), [(PoolScheduler, Scheduler), (PoolWorker, Worker)])
def test_overrides_take_the_arguments_that_dask_passes(ours, theirs):
    for name, method in vars(ours).items():
        if inspect.isfunction(method) and hasattr(theirs, name) and name != "__init__":
            mine = inspect.signature(method).parameters
            if not any(p.kind is p.VAR_KEYWORD for p in mine.values()):
                assert set(inspect.signature(getattr(theirs, name)).parameters) <= set(mine), name


def test_a_task_that_was_taken_back_at_the_gate_can_be_dropped():
    table = worker_state_machine.WorkerState._TRANSITIONS_TABLE
    assert {("cancelled", "rescheduled"), ("resumed", "rescheduled")} <= table.keys()


def test_each_log_line_that_we_drop_is_still_one_of_dasks():
    import distributed.shuffle._scheduler_plugin as shuffle

    modules = (scheduler, sys.modules[Worker.__module__], worker_state_machine, shuffle)
    source = "".join(map(inspect.getsource, modules))
    assert [start for start in logs._ROUTINE if f'"{start}' not in source] == []


def test_tasks_survive_packing_and_pack_alike_each_time():
    def local(x, y=0):
        return x + y

    for task in (Task("k", local, TaskRef("a"), y=2), Task("k", sum, Task(None, list, (1, 4)))):
        assert unpack_task("k", *pack_task(task))({"a": 3}) == 5
        copies = (
            [pickle.loads(pickle.dumps(task)) for _ in "ab"] if task.func is sum else [task] * 2
        )
        assert pack_task(copies[0]).digest() == pack_task(copies[1]).digest()


def test_a_value_passes_through_the_keeper_unopened():
    frames = [bytes(frame) for frame in pack_value({"x": np.arange(5)})]
    forwarded = dumps({"data": sealed_value(pack_value(sealed_value(frames)))})
    assert loads(forwarded)["data"]["x"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("value", [7, 2**200, -0.5, True, None])
def test_a_scalar_is_packed_as_dask_would_pack_it(value):
    assert list(map(bytes, pack_value(value))) == list(map(bytes, dumps(to_serialize(value))))


def test_unread_bytes_on_a_comm_can_be_seen():
    async def exchange():
        async def greet(comm):
            await comm.read()
            await comm.write("hello")
            await comm.close()

        async with listen("tcp://127.0.0.1:0", greet) as listener:
            comm = await connect(listener.contact_address)
            assert not has_unread(comm)
            await comm.write("go")
            while not has_unread(comm):
                await asyncio.sleep(0)
            assert await comm.read() == "hello"
            await comm.close()

    asyncio.run(asyncio.wait_for(exchange(), 30))


def test_dask_imports_without_numpy_and_takes_it_up_for_large_buffers():
    program = """
import sys
from elastic_mpi.engine.imports import import_dask
import_dask()
import elastic_mpi.section.supervisor, distributed.comm.tcp as tcp, threading
assert not {"numpy", "pandas", "mpi4py"} & sys.modules.keys() and threading.active_count() == 1
assert type(tcp.host_array(2**24).obj).__name__ == "ndarray"
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


def test_a_version_mismatch_is_still_reported_from_distinct_workers():
    from elastic_mpi.engine.versions import compare_distinct_versions, shared

    compare_distinct_versions()
    same, other = ({"packages": {"dask": version}} for version in ("1", "2"))
    workers = {str(n): shared(dict(same)) for n in range(3)}
    assert not versions.error_message(same, workers, same)["warning"]
    assert (
        "dask" in versions.error_message(same, {**workers, "odd": shared(other)}, same)["warning"]
    )
