"""A value comes back from its file as it was, and neither way needs a second copy in memory."""

import collections
import dataclasses
import gc
import json
import pickle
import random
import sys
import types
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from distributed import protocol

from elastic_mpi.engine import batches, pickling
from elastic_mpi.engine.worker.folder import file_size, read_value, write_value
from elastic_mpi.engine.worker.inspecting import checksum_of
from elastic_mpi.store.results import values
from elastic_mpi.store.results.records import Damaged

pytestmark = pytest.mark.core

MB = 10**6
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Point:
    x: object
    name: str


def table(rows):
    numbers = np.arange(rows)
    texts = pd.array(numbers, dtype="int64[pyarrow]").astype("string[pyarrow]")
    return pd.DataFrame({"n": numbers, "when": numbers.view("M8[ns]"), "text": texts})


# Each makes a value of about so many bytes.
KINDS = {
    "array": lambda n: np.arange(n // 8),
    "strided": lambda n: np.arange(n // 8).reshape(-1, 10)[:, ::2],
    "columns first": lambda n: np.arange(n // 8).reshape(10, -1).T,
    "masked": lambda n: np.ma.masked_less(np.arange(n // 9), 5),
    "dataframe": lambda n: table(n // 32),
    "objects": lambda n: pd.Series([f"item {i}" for i in range(n // 72)], dtype=object),
    "bytes": lambda n: b"A" * n,
    "text": lambda n: "é" * n,
    "attributes": lambda n: types.SimpleNamespace(
        reads=[bytes([i]) * (n // 100) for i in range(100)]
    ),
    "records": lambda n: [{"id": i, "name": f"item {i}"} for i in range(n // 290)],
    "dict": lambda n: {f"key {i}": [i] for i in range(n // 200)},
    "set": lambda n: {f"key {i}" for i in range(n // 110)},
}


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "value")


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(pickling, "UNCUT_BYTES", 0)
    monkeypatch.setattr(batches, "BATCH_BYTES", 50_000)
    monkeypatch.setattr(batches, "TEXT_AT_ONCE", 50_000)


def loaded_in_each_way(value, path):
    """As a worker reads it, as a client gets it from the file, and as it is sent in a message."""
    write_value({"path": path}, "key", value)
    yield read_value(path, "'key'")
    yield protocol.loads(values.read_frames(path, "'key'"))
    yield protocol.loads(pickling.frames_or_size(value))


@pytest.mark.parametrize("kind", KINDS)
def test_a_value_comes_back_equal_and_fits_in_its_room(kind, path, small_batches):
    value = KINDS[kind](800_000)
    for loaded in loaded_in_each_way(value, path):
        assert type(loaded) is type(value)
        if isinstance(value, np.ndarray):
            assert loaded.tolist() == value.tolist() and loaded.flags.writeable
        else:
            assert loaded.equals(value) if hasattr(value, "equals") else loaded == value
        assert checksum_of(loaded) == checksum_of(value)
    assert Path(path).stat().st_size <= file_size("key", pickling.frames_or_size(value, 0))


def test_a_broadcast_array_and_a_slice_of_a_column_stay_small():
    assert pickling.frames_or_size(np.broadcast_to(np.arange(10), (10**7, 10)), 0) < 1000
    assert pickling.frames_or_size(table(10**6).iloc[:10], 0) < 5000


def shape_of(value):
    """List what a walk meets, with a number for each mutable part that shows where it recurs."""
    numbers, found, stack = {}, [], [value]
    while stack:
        part = stack.pop()
        if isinstance(part, list | dict | Point):
            found.append(numbers.get(id(part), "new"))
            if id(part) in numbers:
                continue
            numbers[id(part)] = len(numbers)
        if isinstance(part, dict | Point):
            stack += (part if isinstance(part, dict) else vars(part)).items()
        elif isinstance(part, list | tuple | np.ndarray):
            stack += list(part)
        else:
            found.append(part)
    return found


def tangle(generator):
    """Make many small records, of which a few share a part or refer to their container."""
    kinds = [lambda p: Point(p, "point"), lambda p: Pair(p, 1), lambda p: {"part": p}]
    parts = [[number] for number in range(3000)]
    for _ in range(4):
        parts[generator.randrange(3000)] = generator.choice(parts)
    records = [generator.choice(kinds)(part) for part in parts]
    records[generator.randrange(200, 3000)] = records
    array = np.fromiter(([number] for number in range(500)), object)
    return {"records": records, "again": records, "one": parts[-1], "views": (array, array[::2])}


@pytest.mark.parametrize("seed", range(10))
def test_a_part_that_appears_twice_is_still_one_part(seed, path, small_batches):
    value = tangle(random.Random(seed))
    apart = [is_apart for _, is_apart in batches.batches_of(value["records"])]
    assert any(apart) and not all(apart)
    for loaded in loaded_in_each_way(value, path):
        assert shape_of(loaded) == shape_of(pickle.loads(pickle.dumps(value)))


def test_texts_that_many_items_share_are_not_loaded_once_for_each_batch(path, small_batches):
    words = [f"word number {number}" for number in range(5000)]
    for loaded in loaded_in_each_way(words * 20, path):
        assert len(set(map(id, loaded))) < 2 * len(words)


class Handle:
    def __reduce__(self):
        raise TypeError("only its serializer can save it")


def test_a_serializer_that_the_user_has_given_dask_is_used(path):
    protocol.dask_serialize.register(Handle)(lambda _: ({}, [b"handle"]))
    protocol.dask_deserialize.register(Handle)(lambda _, frames: bytes(frames[0]))
    assert list(loaded_in_each_way([Handle()], path)) == [[b"handle"]] * 3


def test_no_damaged_byte_reaches_the_unpickler(path, small_batches):
    write_value({"path": path}, "key", [np.arange(10**4), [f"{i}" for i in range(500)]])
    whole = Path(path).read_bytes()
    for place in [*range(60), *range(60, len(whole), 499), *range(len(whole) - 60, len(whole))]:
        flipped = whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
        for damaged in (flipped, whole[:place]):
            Path(path).write_bytes(damaged)
            with pytest.raises(Damaged):
                read_value(path, "'key'")
    Path(path).write_bytes(whole)
    with pytest.raises(Damaged, match="another value"):
        read_value(path, "'other'")


def memory(field):
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def print_extra_memory(step, kind, path):
    value = KINDS[kind](400 * MB) if step == "write" else None
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    held = memory("VmRSS")
    if step == "write":
        checksum_of(value)
        pickling.frames_or_size(value, 0)
        write_value({"path": path}, "key", value)
    else:
        value = read_value(path, "'key'")
        held = memory("VmRSS")
    print(json.dumps([held, memory("VmHWM") - held]))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_neither_writing_nor_reading_400_mb_takes_100_more(kind, path, processes):
    sizes = []
    for step in ("write", "read"):
        held, extra = json.loads(
            processes.run(step, [sys.executable, __file__, step, kind, path]).output
        )
        assert extra < 100 * MB
        sizes.append(held)
    assert sizes[1] < sizes[0] + 100 * MB


if __name__ == "__main__":
    print_extra_memory(*sys.argv[1:])
