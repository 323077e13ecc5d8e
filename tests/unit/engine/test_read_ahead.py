"""A worker reads the shards of neighbouring outputs at once, within bounds, and trusts none."""

import errno
import itertools
import os
import random
import shutil
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from distributed.shuffle._rechunk import ArrayRechunkSpec

from elastic_mpi.engine.worker import read_ahead
from elastic_mpi.engine.worker.read_ahead import LARGEST_READ, Neighbours, ReadAhead, WindowMemory
from elastic_mpi.engine.worker.splitting import splitter_for
from elastic_mpi.store.results import files, shards
from elastic_mpi.store.results.records import Damaged


class Shuffle:
    """Each input has its own file and its own head, and one worker runs all the outputs."""

    def __init__(self, folder, inputs, outputs, size_of, memory_limit=1):
        self.outputs = outputs
        self.size_of = size_of
        self.blocks = []
        for number in range(inputs):
            head = b"head %d" % number
            parts = [[self.shard(number, slot)] for slot in range(outputs)]
            pieces, size = shards.encode(head, parts)
            path = str(folder / f"{number}.dat")
            files.write_at(path, 7, shards.coalesce(pieces))
            self.blocks.append(shards.Block(path, 7, size, len(head), shards.digest_of(head)))
        self.memory = WindowMemory(memory_limit)
        self.reader = ReadAhead(
            str(folder), self.memory, lambda calls, _: [call() for call in calls]
        )

    def shard(self, number, slot):
        return random.Random(number * self.outputs + slot).randbytes(self.size_of(number, slot))

    def check(self, order=None):
        left = set(range(self.outputs))
        for slot in order or range(self.outputs):
            near = Neighbours(len(left) - 1, lambda _: range(min(left), max(left) + 1))
            found = self.reader.read([(block, slot) for block in self.blocks], lambda n=near: n)
            assert len(found) == len(self.blocks)
            for number, piece in enumerate(found):
                assert piece == (b"head %d" % number, self.shard(number, slot))
            left.remove(slot)


@pytest.fixture(autouse=True)
def scratch_is_a_disk(monkeypatch):
    monkeypatch.setattr(read_ahead, "file_system_of", lambda _: "ext4")


@pytest.fixture
def calls(monkeypatch):
    """It counts the calls on the state folder, and the bytes that they read."""
    counts = Counter()
    open_file = os.open
    preadv = os.preadv

    def counted_open(path, flags, *arguments, **options):
        counts["open"] += str(path).endswith(".dat") and flags == os.O_RDONLY
        return open_file(path, flags, *arguments, **options)

    def counted_read(descriptor, *arguments):
        size = preadv(descriptor, *arguments)
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith(".dat"):
            counts.update(read=1, bytes=size)
        return size

    monkeypatch.setattr(os, "open", counted_open)
    monkeypatch.setattr(os, "preadv", counted_read)
    return counts


def test_each_of_many_files_is_opened_once_and_none_stays_open(tmp_path, calls):
    shuffle = Shuffle(tmp_path, 500, 20, lambda number, slot: (number + slot) % 3 * 50, 10**7)
    descriptors = len(os.listdir("/proc/self/fd"))
    shuffle.check()
    assert (calls["open"], calls["read"]) == (500, 3 * 500)  # a head, a table and the shards
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    assert shuffle.memory.lend(shuffle, 10**7 // 20)  # the window has given all of it back


@pytest.mark.parametrize("order", [range(100), range(99, -1, -1)], ids=["up", "down"])
def test_a_large_or_skewed_shuffle_is_read_once_in_little_memory(tmp_path, calls, order):
    def size_of(number, slot):
        return LARGEST_READ + 1 if (number, slot) == (0, 50) else 200_000 if number < 4 else 10_000

    shuffle = Shuffle(tmp_path, 20, 100, size_of, memory_limit=10**8)
    total = sum(block.size for block in shuffle.blocks)
    tracemalloc.start()
    try:
        shuffle.check(order)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < total / 6
    assert calls["bytes"] < 1.05 * total and calls["read"] < 250


@pytest.mark.parametrize(("kind", "free"), [("ext4", 8_000_000), ("tmpfs", 10**12)])
def test_windows_take_only_a_share_of_scarce_scratch_space(tmp_path, monkeypatch, kind, free):
    shuffle = Shuffle(tmp_path, 10, 100, lambda *_: 10_000, memory_limit=8_000_000)
    usage = shutil.disk_usage(tmp_path)._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr(read_ahead, "file_system_of", lambda _: kind)
    ends = []
    pwrite = os.pwrite

    def noted(descriptor, data, offset):
        ends.append(offset + len(data))
        return pwrite(descriptor, data, offset)

    monkeypatch.setattr(os, "pwrite", noted)
    shuffle.check()
    assert 0 < max(ends) < 1_000_000


def test_a_full_scratch_folder_costs_only_time_and_one_warning(tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    shuffle = Shuffle(tmp_path, 5, 10, lambda *_: 100)
    monkeypatch.setattr(os, "pwrite", refuse)
    shuffle.check()
    [warning] = caplog.messages
    assert "--local-directory" in warning


@pytest.mark.parametrize("memory_limit", [1, None], ids=["in scratch", "in memory"])
def test_damage_to_any_byte_is_noticed(tmp_path, memory_limit):
    shuffle = Shuffle(tmp_path, 1, 3, lambda *_: 5)
    path = tmp_path / "0.dat"
    whole = path.read_bytes()
    for place in range(shuffle.blocks[0].offset, len(whole)):
        shuffle = Shuffle(tmp_path, 1, 3, lambda *_: 5, memory_limit)
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x81]) + whole[place + 1 :])
        with pytest.raises(Damaged):
            shuffle.check()


def test_the_slots_near_an_output_of_a_rechunk_are_exactly_those_of_its_neighbours():
    old = (2, 0, 3), (4, 2), (3, 3, 1)
    new = (1, 3, 1), (1, 0, 2, 3), (1, 6)
    splitter = splitter_for(ArrayRechunkSpec(id="id", disk=True, old=old, new=new))
    outputs = list(np.ndindex(*map(len, new)))
    for place, before, after in itertools.product(range(len(outputs)), (0, 1, 9), (0, 3, 30)):
        slots_of = splitter.slots_near(outputs[place], before, after)
        near = outputs[max(0, place - before) : place + after + 1]
        sources = [source for output in near for source in splitter.sources(output, ())]
        for input_id, _ in splitter.sources(outputs[place], ()):
            assert list(slots_of(input_id)) == [slot for each, slot in sources if each == input_id]
