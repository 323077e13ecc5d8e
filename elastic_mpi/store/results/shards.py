"""Encodes and reads the shards of one input of a shuffle.

Each worker writes one file for a shuffle, with a block for each input that it has split. A block
has three parts:

- The head is, for a dataframe, the start of an Arrow stream with the schema and the dictionaries.
- The slots have 20 bytes for each shard: its offset in the block (8), its size (8), and its CRC-32
  (4), which starts from its number plus one.
- The shards are Arrow record batches, or pickled arrays.

The table of slots is in the file, so nothing in the coordinator grows with inputs times outputs.
The shards are in the order of their outputs, so one read gets those of many neighbouring outputs.
"""

from __future__ import annotations

import hashlib
import os
import struct
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple
from zlib import crc32

from elastic_mpi.store.results.records import Damaged, Frame

_SLOT = struct.Struct("<QQI")  # A slot has a shard's offset in the block, size and checksum.
_LARGE_WRITE = 2**16


class Block(NamedTuple):
    """The place of one input in a file, where a head and a table of slots precede its shards."""

    path: str
    offset: int
    size: int
    head_size: int
    head_digest: bytes
    # A block that got no room is in a scratch file of the worker with this address. `path` is then
    # only a name, and the task with the key `maker` has to run again if that worker goes.
    holder: str = ""
    maker: Any = None

    @property
    def span(self) -> Span:
        return Span(self.offset + self.head_size, self.offset, range(self.size))


class Span(NamedTuple):
    """The place of some shards of a block in a file, which need not have the rest of it."""

    table_at: int  # Slot zero is here, or would be.
    block_at: int
    extent: range  # The file has the shards with these offsets in the block.


def encode(head: bytes, shards: Sequence[Sequence[Frame]]) -> tuple[list[Frame], int]:
    """Return the pieces of a block and their size. `head` is what all shards have in common."""
    position = len(head) + _SLOT.size * len(shards)
    table = []
    body = []
    for slot, frames in enumerate(shards):
        size = 0
        check = _seed(slot)
        for frame in frames:
            size += memoryview(frame).nbytes
            check = crc32(frame, check)
            body.append(frame)
        table.append(_SLOT.pack(position, size, check))
        position += size
    return [head, b"".join(table), *body], position


def checksum_of(pieces: Sequence[Frame]) -> int:
    """Compute a block's checksum from its table, which has the checksums of its shards."""
    return crc32(pieces[1])


def digest_of(head: bytes) -> bytes:
    return hashlib.blake2b(head, digest_size=12).digest()


def coalesce(pieces: Iterable[Frame]) -> Iterator[Frame]:
    """Join small pieces, since each write has a cost of its own."""
    batch = bytearray()
    for piece in pieces:
        is_large = memoryview(piece).nbytes >= _LARGE_WRITE
        if batch and (is_large or len(batch) >= _LARGE_WRITE):
            yield batch
            batch = bytearray()
        if is_large:
            yield piece
        else:
            batch += piece
    if batch:
        yield batch


class ShardFile:
    """An open file with shards, which any thread may use. It is closed with its last reference.

    A scratch file has no name on the disk, so even a killed worker leaves none behind.
    """

    def __init__(self, descriptor: int, title: str) -> None:
        self.title = title
        self.appended = 0
        self._descriptor = descriptor
        self._lock = threading.Lock()
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def at(cls, path: str) -> ShardFile:
        file = cls(os.open(path, os.O_RDONLY), path)
        if hasattr(os, "posix_fadvise"):  # The kernel would read on into other workers' shards.
            os.posix_fadvise(file._descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        return file

    @classmethod
    def in_scratch(cls, folder: str) -> ShardFile:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            return cls(os.dup(file.fileno()), f"a scratch file in {folder}")

    def append(self, pieces: Iterable[Frame], size: int) -> int:
        """Write pieces that have `size` bytes in all, and return where they begin."""
        with self._lock:
            offset = self.appended
            self.appended += size
        position = offset
        for piece in pieces:
            rest = memoryview(piece)
            while rest:
                count = os.pwrite(self._descriptor, rest, position)
                position += count
                rest = rest[count:]
        return offset

    def read(self, offset: int, size: int) -> bytearray:
        data = bytearray(size)
        done = 0
        while done < size:
            count = os.preadv(self._descriptor, [memoryview(data)[done:]], offset + done)
            if not count:
                raise Damaged(f"{self.title} ends early")
            done += count
        return data

    def head(self, block: Block) -> bytes:
        head = bytes(self.read(block.offset, block.head_size))
        if digest_of(head) != block.head_digest:
            raise self._damaged()
        return head

    def shard(self, span: Span, slot: int) -> bytearray:
        start, size, check = _SLOT.unpack(self.read(span.table_at + slot * _SLOT.size, _SLOT.size))
        if span.extent.start <= start and start + size <= span.extent.stop:
            shard = self.read(span.block_at + start, size)
            if crc32(shard, _seed(slot)) == check:
                return shard
        raise self._damaged()

    def excerpt(self, block: Block, slot: int, slots: range, limit: int) -> ShardRange:
        """Read a slot with as many of `slots` around it as fit in `limit` bytes, in two calls."""
        table_at = block.offset + block.head_size + slots.start * _SLOT.size
        table = self.read(table_at, len(slots) * _SLOT.size)
        entries = list(_SLOT.iter_unpack(table))
        sizes = [size + _SLOT.size for _, size, _ in entries]
        first, last = _widest_around(slot - slots.start, sizes, limit)
        extent = range(entries[first][0], entries[last][0] + entries[last][1])
        if not extent.start <= extent.stop <= block.size:
            raise self._damaged()
        data = self.read(block.offset + extent.start, len(extent))
        table = table[first * _SLOT.size : (last + 1) * _SLOT.size]
        return ShardRange(slots[first : last + 1], extent, table, data, self.title)

    def _damaged(self) -> Damaged:
        return Damaged(f"{self.title} fails its checksum")


class ShardRange(NamedTuple):
    """Neighbouring shards of one block in memory, with their part of its table."""

    slots: range
    extent: range  # The shards have these offsets in their block.
    table: bytearray
    data: bytearray
    source: str

    @property
    def nbytes(self) -> int:
        return len(self.table) + len(self.data)

    def shard(self, slot: int) -> memoryview:
        start, size, check = _SLOT.unpack_from(self.table, self.slots.index(slot) * _SLOT.size)
        start -= self.extent.start
        shard = memoryview(self.data)[start : start + size]
        if crc32(shard, _seed(slot)) != check:
            raise Damaged(f"{self.source} fails its checksum")
        return shard

    def copy_to(self, file: ShardFile) -> Span:
        offset = file.append([self.table, self.data], self.nbytes)
        table_at = offset - self.slots.start * _SLOT.size
        return Span(table_at, offset + len(self.table) - self.extent.start, self.extent)


def _widest_around(middle: int, sizes: Sequence[int], limit: int) -> tuple[int, int]:
    """Return the first and last of the neighbours of `middle` whose sizes are within `limit`."""
    first = 0
    last = len(sizes) - 1
    total = sum(sizes)
    while total > limit and first < last:
        if last - middle > middle - first:
            total -= sizes[last]
            last -= 1
        else:
            total -= sizes[first]
            first += 1
    return first, last


def _seed(slot: int) -> int:
    """Seed a checksum. With zero, a slot that was wiped would pass for an empty shard."""
    return slot + 1
