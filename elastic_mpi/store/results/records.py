"""Encodes and decodes kept entries and tombstones.

A segment is a series of records. Numbers are little-endian, and checksums are CRC-32.

    4 bytes   "EMK1"
    4         the checksum of the next four fields and the label
    8         a serial number, which orders records by age
    4         the size of the label
    8         the size of the body
    4         the checksum of the body
              the label, in msgpack: [kind, key, fingerprint, details, sizes of the frames]
              the body: the frames, one after another

These are the kinds of record. Only a result and a checkpoint have a body.

- result: a value in Dask's wire format, which the coordinator never unpickles. Its details have a
  `checksum`. From format 3 on, a task's result also has its `call` in words, the time `at` which it
  finished, and the seconds that it `took`. It is `inner` if no client had asked for it.
- checkpoint: the state that a task has saved last, in the same format. Unless its details say that
  it is `plain`, the value is a pickle of the state.
- checksum: the `checksum` of a result that is in use and may lack a copy.
- shards: a file of a shuffle, with that shuffle's `token`.
- code: `modules`, each with its path and a stamp of its version, and a `basis` that many results
  share.

If a worker has written the value, the segment has a record with no body, whose details give the
`file` below runs/ and its `size`. A record whose label changes is written anew, and its details
then give the number of the `run` that first stored it.

A fingerprint has 48 hexadecimal digits: 8 for the function, 8 for the call, and 32 for the call
with its key and inputs. The detail `basis` lists what the result was made from: code records by
their keys, and facts as [subject, name, stamp, detail] (see `core/resume/validation.py`). `script`
names the script whose success finishes the result, and `campaign` all of its restarts. `mark` is
the id of the task's graph, and `for` is the task's key if it has reused a copy that had another.

In format 2 a basis has files as [name, size, time, and two more], and the kinds script and claim
exist, which are now dropped. Format 1 has no basis, so its results are loaded but never reused.

A tombstone has the offset of a deleted record in 8 bytes, and a checksum of that in 4.

Checksums are verified at each read, so damage costs only a recomputation. A bad body loses its
record, a bad label the rest of its segment, and a bad tombstone the whole segment. A truncated
tombstone file brings deleted records back, which still only a matching task can take.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, BinaryIO, NamedTuple
from zlib import crc32

import msgpack

Frame = bytes | bytearray | memoryview

_MAGIC = b"EMK1"
_HEAD = struct.Struct("<4sIQIQI")
_CHECKED = struct.Struct("<QIQI")  # The first checksum covers these fields and the label.
_TOMBSTONE = struct.Struct("<QI")
_PIECE_UNIT = 2**24  # Dask cuts an array into pieces whose size is a multiple of this.
MAX_LABEL_BYTES = 2**24
SERIAL_BITS = 40  # So many low bits of a serial number count records. The rest is the run's number.


class Damaged(Exception):
    """What is on disk is not what was written. The value must be computed again."""


class Truncated(Damaged):
    """A file ends within a record's head, as it does while that record is being written."""


@dataclass(frozen=True, slots=True)
class Label:
    """The description of an entry, which can be read without its body."""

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
        raise Truncated("the file ends early")
    magic, check, serial, label_size, body_size, body_check = _HEAD.unpack(fixed)
    if magic != _MAGIC or label_size > MAX_LABEL_BYTES:
        raise Damaged("no record starts there")
    packed = file.read(label_size)
    if len(packed) < label_size:
        raise Truncated("the file ends early")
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
    frames = list(_empty_frames(head.frame_sizes))
    check = 0
    for frame in frames:
        if file.readinto(frame) != len(frame):  # type: ignore[attr-defined]
            raise Damaged("the file ends early")
        check = crc32(frame, check)
    if check != head.body_check:
        raise Damaged("its body fails its checksum")
    return frames


def _empty_frames(sizes: Sequence[int]) -> Iterator[bytearray | memoryview]:
    """Give each frame its own buffer, so that arrays are aligned and can be freed singly.

    Only the pieces into which Dask has cut a large array share one, which spares it a copy.
    """
    pieces: list[int] = []
    for number, size in enumerate(sizes, 1):
        pieces.append(size)
        if size and size % _PIECE_UNIT == 0 and number < len(sizes):
            continue
        buffer = bytearray(sum(pieces))
        if len(pieces) == 1:
            yield buffer
        else:
            bounds = pairwise(accumulate(pieces, initial=0))
            yield from (memoryview(buffer)[start:end] for start, end in bounds)
        pieces = []


def scan(file: BinaryIO, file_size: int, offset: int = 0) -> Iterator[tuple[int, Head]]:
    """Yield the offset and head of each whole record, without reading bodies.

    The scan stops at the first bad head, because a search could take a body for a record.
    """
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
