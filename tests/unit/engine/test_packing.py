"""Tasks and values come back unchanged from their packed form."""

import pickle

import numpy as np
import pytest
from dask._task_spec import Task, TaskRef
from distributed.protocol import dumps, loads

from elastic_mpi.engine.packing import (
    as_bytes,
    pack_task,
    pack_value,
    sealed_value,
    sealed_values,
    unpack_task,
)
from elastic_mpi.engine.pickling import frames_or_size

pytestmark = pytest.mark.core


def test_tasks_survive_packing_and_pack_alike_each_time():
    def local(x, y=0):
        return x + y

    for task in (Task("k", local, TaskRef("a"), y=2), Task("k", sum, Task(None, list, (1, 4)))):
        assert unpack_task("k", *pack_task(task).for_message())({"a": 3}) == 5
        copies = (
            [pickle.loads(pickle.dumps(task)) for _ in "ab"] if task.func is sum else [task] * 2
        )
        assert pack_task(copies[0]) == pack_task(copies[1])


def test_a_task_with_more_than_one_frame_of_array_can_go_on_to_another_process():
    table = np.ones(10**7)
    task = Task("k", lambda other: table.sum() + other.sum(), np.ones(3))
    packed = pack_task(task)
    assert len(packed.function.data) < 10**4
    received = loads(dumps([{"run_spec": packed.for_message()}]))[0]["run_spec"]
    for parts in (received, pickle.loads(pickle.dumps(as_bytes(received)))):
        assert unpack_task("k", *parts)({}) == 10**7 + 3


def test_a_value_passes_through_the_keeper_unopened():
    frames = [bytes(frame) for frame in frames_or_size({"x": np.arange(5)})]
    forwarded = dumps({"data": sealed_value(pack_value(sealed_value(frames)))})
    assert loads(forwarded)["data"]["x"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("value", [7, 2**200, -0.5, True, None])
def test_dask_loads_a_packed_scalar(value):
    loaded = loads(frames_or_size(value))
    assert (loaded, type(loaded)) == (value, type(value))


@pytest.mark.parametrize("other", ["text", "long" * 1000], ids=["short", "long"])
@pytest.mark.parametrize("from_workers", [{}, {"c": 3}])
def test_kept_values_reach_a_client_with_or_without_the_bundle(other, from_workers):
    values = {"a": 1.5, ("b", 0): other}
    kept = {key: list(map(bytearray, frames_or_size(value))) for key, value in values.items()}
    sealed = sealed_values(kept, along_with=from_workers)
    assert isinstance(sealed, dict) == (other != "text" or bool(from_workers))
    assert loads(dumps({"data": sealed}))["data"] == values | from_workers
