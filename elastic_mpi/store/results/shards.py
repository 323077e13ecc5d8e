"""Encodes and reads the shards of one input of a shuffle.

Each worker writes one file for a shuffle, with a block for each input that it has split. A block
has three parts:

- The head is, for a dataframe, the start of an Arrow stream with the schema and the dictionaries.
- The slots have 20 bytes for each shard: its offset in the block (8), its size (8), and its CRC-32
  (4), which starts from its number plus one.
- The shards are Arrow record batches, or pickled arrays.

The table of slots is in the file, so nothing in the coordinator grows with inputs times outputs.
"""

from __future__ import annotations

import hashlib
import os
import struct
import weakref
from collections.abc import Sequence
from typing import NamedTuple
from zlib import crc32

from elastic_mpi.store.results.records import Damaged, Frame

_SLOT = struct.Struct("<QQI")  # A slot has a shard's offset in the block, size and checksum.
FILES_KEPT_OPEN = 128


class Block(NamedTuple):
    """The place of one input in a file, where a head and a table of slots precede its shards."""

    path: str
    offset: int
    size: int
    head_size: int
    head_digest: bytes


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


class ShardReader:
    """Reads shards on any thread. It keeps files open, because each output reads them all."""

    def __init__(self) -> None:
        self._files: dict[str, _OpenFile] = {}

    def head(self, block: Block) -> bytes:
        head = bytes(self._open(block.path).read(block.offset, block.head_size))
        if digest_of(head) != block.head_digest:
            raise Damaged(f"{block.path} fails its checksum")
        return head

    def shard(self, block: Block, slot: int) -> bytearray:
        file = self._open(block.path)
        slot_at = block.offset + block.head_size + slot * _SLOT.size
        start, size, check = _SLOT.unpack(file.read(slot_at, _SLOT.size))
        if start + size <= block.size:
            shard = file.read(block.offset + start, size)
            if crc32(shard, _seed(slot)) == check:
                return shard
        raise Damaged(f"{block.path} fails its checksum")

    def _open(self, path: str) -> _OpenFile:
        file = self._files.get(path)
        if file is None:
            file = _OpenFile(path)
            if len(self._files) < FILES_KEPT_OPEN:
                self._files[path] = file
        return file


class _OpenFile:
    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def read(self, offset: int, size: int) -> bytearray:
        data = bytearray(size)
        done = 0
        while done < size:
            count = os.preadv(self._descriptor, [memoryview(data)[done:]], offset + done)
            if not count:
                raise Damaged(f"{self._path} ends early")
            done += count
        return data


def _seed(slot: int) -> int:
    """Seed a checksum. With zero, a slot that was wiped would pass for an empty shard."""
    return slot + 1
