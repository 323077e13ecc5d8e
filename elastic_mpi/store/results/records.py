"""The bytes of kept entries and of tombstones. docs/state.md describes the format."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple
from zlib import crc32

import msgpack

Frame = bytes | bytearray | memoryview

_MAGIC = b"EMK1"
_HEAD = struct.Struct("<4sIQIQI")  # magic, check; then serial, label size, body size, body check
_CHECKED = struct.Struct("<QIQI")  # what the first check covers, with the label
_TOMBSTONE = struct.Struct("<QI")  # a record's offset, and a check of that
MAX_LABEL_BYTES = 2**24


class Damaged(Exception):
    """What is on disk is not what was written. The value must be computed again."""


@dataclass(frozen=True, slots=True)
class Label:
    """What is known of an entry without reading its body."""

    kind: str  # "result" or "checkpoint", or "code", "script" or "claim", which describe those
    key: str
    fingerprint: str | None
    meta: dict[str, Any]  # small msgpack data; tuples come back as lists


class Head(NamedTuple):
    serial: int
    label: Label
    frame_sizes: list[int]
    body_check: int
    size: int  # of the whole record


def encode(serial: int, label: Label, frames: Sequence[Frame]) -> list[Frame]:
    """A record, in pieces so that large frames are not copied."""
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
    """Each frame gets a buffer of its own, so that arrays are aligned and can be freed singly."""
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
    """The offset and head of each whole record, without reading bodies.

    It stops at the first bad head rather than search on: a body may itself look like a record.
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
    """A torn last tombstone is ignored, as the deletion that wrote it never finished."""
    whole = data[: len(data) - len(data) % _TOMBSTONE.size]
    offsets = set()
    for offset, check in _TOMBSTONE.iter_unpack(whole):
        if check != _tombstone_check(offset):
            raise Damaged("a tombstone fails its checksum")
        offsets.add(offset)
    return offsets


def _tombstone_check(offset: int) -> int:
    return crc32(offset.to_bytes(8, "little"))
