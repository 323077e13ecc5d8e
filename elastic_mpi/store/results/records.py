"""Encodes and decodes kept entries and tombstones. docs/state.md describes the format."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple
from zlib import crc32

import msgpack

Frame = bytes | bytearray | memoryview

_MAGIC = b"EMK1"
# A head has the magic, a checksum, the serial, the label's size, and the body's size and checksum.
_HEAD = struct.Struct("<4sIQIQI")
_CHECKED = struct.Struct("<QIQI")  # The first checksum covers these fields and the label.
_TOMBSTONE = struct.Struct("<QI")  # A tombstone has a record's offset and a checksum of that.
MAX_LABEL_BYTES = 2**24


class Damaged(Exception):
    """What is on disk is not what was written. The value must be computed again."""


@dataclass(frozen=True, slots=True)
class Label:
    """The description of an entry, which can be read without its body."""

    # A "result" or a "checkpoint" has a value. A "code", "script" or "claim" describes those.
    kind: str
    key: str
    fingerprint: str | None
    meta: dict[str, Any]  # This is small msgpack data, so tuples come back as lists.


class Head(NamedTuple):
    serial: int
    label: Label
    frame_sizes: list[int]
    body_check: int
    size: int  # This is the size of the whole record.


def encode(serial: int, label: Label, frames: Sequence[Frame]) -> list[Frame]:
    """Encode a record in pieces, so that large frames are not copied."""
    body = [frame if type(frame) is bytes else _flat(frame) for frame in frames]
    sizes = [len(frame) for frame in body]
    body_check = 0
    for frame in body:
        body_check = crc32(frame, body_check)
    packed = msgpack.packb(
        (label.kind, label.key, label.fingerprint, label.meta, sizes),
        unicode_errors="surrogatepass",
    )
    if len(packed) > MAX_LABEL_BYTES:
        raise ValueError(f"the label of {label.key[:80]} is over {MAX_LABEL_BYTES} bytes")
    checked = _CHECKED.pack(serial, len(packed), sum(sizes), body_check) + packed
    return [_MAGIC + crc32(checked).to_bytes(4, "little") + checked, *body]


def _flat(frame: Frame) -> Frame:
    view = memoryview(frame)
    return view.cast("B") if view.c_contiguous and view.nbytes else view.tobytes()


def read_head(file: BinaryIO) -> Head:
    fixed = file.read(_HEAD.size)
    if len(fixed) < _HEAD.size:
        raise Damaged("the file ends early")
    magic, check, serial, label_size, body_size, body_check = _HEAD.unpack(fixed)
    if magic != _MAGIC or label_size > MAX_LABEL_BYTES:
        raise Damaged("no record starts there")
    packed = file.read(label_size)
    if crc32(packed, crc32(fixed[-_CHECKED.size :])) != check:
        raise Damaged("its label fails its checksum")
    try:
        fields = msgpack.unpackb(packed, strict_map_key=False, unicode_errors="surrogatepass")
    except (ValueError, TypeError, OverflowError):
        fields = None
    match fields:
        case [str(kind), str(key), str() | None as fingerprint, dict(meta), list(sizes)] if (
            all(type(size) is int and size >= 0 for size in sizes) and sum(sizes) == body_size
        ):
            label = Label(kind, key, fingerprint, meta)
            return Head(serial, label, sizes, body_check, _HEAD.size + label_size + body_size)
    raise Damaged("its label makes no sense")


def read_body(file: BinaryIO, head: Head) -> list[bytearray | memoryview]:
    """Read each frame into its own buffer, so that arrays are aligned and can be freed singly."""
    frames: list[bytearray | memoryview] = []
    check = 0
    for size in head.frame_sizes:
        frame = bytearray(size)
        if file.readinto(frame) != size:  # type: ignore[attr-defined]
            raise Damaged("the file ends early")
        check = crc32(frame, check)
        frames.append(frame)
    if check != head.body_check:
        raise Damaged("its body fails its checksum")
    return frames


def scan(file: BinaryIO, file_size: int) -> Iterator[tuple[int, Head]]:
    """Yield the offset and head of each whole record, without reading bodies.

    The scan stops at the first bad head, because a search could take a body for a record.
    """
    offset = 0
    while offset < file_size:
        file.seek(offset)
        try:
            head = read_head(file)
        except Damaged:
            return
        if offset + head.size > file_size:
            return
        yield offset, head
        offset += head.size


def encode_tombstones(offsets: Iterable[int]) -> bytes:
    return b"".join(_TOMBSTONE.pack(offset, _tombstone_check(offset)) for offset in offsets)


def decode_tombstones(data: bytes) -> set[int]:
    """Return the dead offsets. Ignore a torn last tombstone, whose deletion never finished."""
    whole = data[: len(data) - len(data) % _TOMBSTONE.size]
    offsets = set()
    for offset, check in _TOMBSTONE.iter_unpack(whole):
        if check != _tombstone_check(offset):
            raise Damaged("a tombstone fails its checksum")
        offsets.add(offset)
    return offsets


def _tombstone_check(offset: int) -> int:
    return crc32(offset.to_bytes(8, "little"))
