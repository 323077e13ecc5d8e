"""Writes one large value to a file as it is pickled, and reads it back as it is unpickled.

The file is "EMV1" and a series of parts. Numbers are little-endian.

    1 byte    the kind of part
    8         the size of its data
              the data
    8         the XXH3 of the data, seeded with 256 times the part's number plus its kind

The first part has the task's key, and the last is empty. Between them come the pieces of a pickle,
and its out-of-band buffers, each before the piece that refers to it. A batch is a buffer that is
read only when its turn comes. Header parts have the frames that Dask's wire format puts before the
pickle, so that the coordinator can serve the value unopened.

A part is verified before any of it is handed on, so a damaged file is never unpickled. Format 2 of
the state folder had one of the `records` in such a file, which `read_frames` still reads.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import struct
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from xxhash import xxh3_64, xxh3_64_intdigest

from elastic_mpi.store.results import files, records
from elastic_mpi.store.results.records import Damaged, Frame

# Each piece costs a wait for the GIL, and a smaller one lets a needless write end sooner.
PIECE_BYTES = 2**23
MIN_BUFFER_BYTES = 2**16  # A smaller buffer is not worth a part of its own.

_MAGIC = b"EMV1"
_HEAD = struct.Struct("<BQ")
_CHECK = struct.Struct("<Q")


_Part = tuple[int, Callable[[], bytearray]]  # This has a part's kind, and a call that reads it.


class _Kind(IntEnum):
    KEY = 1
    PICKLE = 2
    BUFFER = 3
    HEADER = 4
    END = 5
    BATCH = 6


class Abandoned(Exception):
    """A write was ended because its file is no longer wanted."""


class Sink(Protocol):
    """Takes a value as it is pickled."""

    def write(self, data: Any) -> None:
        """Take the next bytes of the pickle."""

    def write_buffer(self, size: int, pieces: Iterable[Frame]) -> None: ...

    def write_batch(self, data: bytes) -> None: ...


# This pickles a value into a sink, and returns its header frames.
Dump = Callable[[Sink], Sequence[Frame]]
# This unpickles a value from a file and its buffers. A batch is given as a call that reads it.
Load = Callable[[BinaryIO, Iterator[Any]], Any]
# This unpickles a value from its frames in Dask's wire format.
LoadFrames = Callable[[Sequence[Frame]], Any]


def file_size(key: str, value_size: int) -> int:
    """Return the room to reserve for a value's file."""
    return value_size + value_size // 2**16 + 4 * len(key) + 512


def write(
    path: str,
    key: str,
    dump: Dump,
    *,
    sync: bool = False,
    is_wanted: Callable[[], bool] = lambda: True,
) -> None:
    with files.opened_to_write(path) as file:
        writer = _Writer(file, is_wanted)
        writer.add(_Kind.KEY, _encoded(key))
        writer.finish(dump(writer))
        if sync:
            file.flush()
            os.fsync(file.fileno())


def read(path: str | Path, key: str, load: Load) -> Any:
    with _opened(path, key) as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise Damaged("no value starts there")
        return _load_parts(file, key, load)


def read_any_format(file: BinaryIO, key: str, load: Load, load_frames: LoadFrames) -> Any:
    """Load the value in an open file, which may be of format 2."""
    if file.read(len(_MAGIC)) != _MAGIC:
        return load_frames(_read_record(file, key))
    return _load_parts(file, key, load)


def read_frames(path: str | Path, key: str) -> list[bytearray | memoryview]:
    """Read a whole value in Dask's wire format."""
    with _opened(path, key) as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            return _read_record(file, key)
        pickled = bytearray()
        headers: list[bytearray] = []
        buffers: list[bytearray] = []
        for kind, read_part in _parts(file, key):
            if kind == _Kind.PICKLE:
                pickled += read_part()
            else:
                (headers if kind == _Kind.HEADER else buffers).append(read_part())
        return [*headers, pickled, *buffers]


def in_pieces(data: Any) -> Iterator[memoryview]:
    view = memoryview(data).cast("B")
    return (view[start : start + PIECE_BYTES] for start in range(0, len(view), PIECE_BYTES))


class _Writer:
    def __init__(self, file: BinaryIO, is_wanted: Callable[[], bool]) -> None:
        self._file = file
        self._is_wanted = is_wanted
        self._numbers = count()
        self._pickled = bytearray()
        file.write(_MAGIC)

    def write(self, data: Any) -> None:
        # Parts of one size let a reader use the same memory for each.
        view = memoryview(data).cast("B")
        while len(view) >= (missing := PIECE_BYTES - len(self._pickled)):
            self._pickled += view[:missing]
            view = view[missing:]
            self._flush()
        self._pickled += view

    def write_buffer(self, size: int, pieces: Iterable[Frame]) -> None:
        self._add_pieces(_Kind.BUFFER, size, pieces)

    def write_batch(self, data: bytes) -> None:
        self.add(_Kind.BATCH, data)

    def finish(self, headers: Sequence[Frame]) -> None:
        self._flush()
        for header in headers:
            self.add(_Kind.HEADER, header)
        self.add(_Kind.END, b"")

    def add(self, kind: _Kind, data: Frame) -> None:
        self._add_pieces(kind, len(data), [data])

    def _flush(self) -> None:
        self.add(_Kind.PICKLE, self._pickled)
        self._pickled = bytearray()

    def _add_pieces(self, kind: _Kind, size: int, pieces: Iterable[Frame]) -> None:
        check = xxh3_64(seed=_seed(next(self._numbers), kind))
        self._file.write(_HEAD.pack(kind, size))
        for piece in pieces:
            if not self._is_wanted():
                raise Abandoned
            check.update(piece)
            self._file.write(piece)
        self._file.write(_CHECK.pack(check.intdigest()))


class _PickleStream(io.RawIOBase):
    """The pickle in a file's parts. The buffers that it passes on the way wait in `buffers`."""

    def __init__(self, parts: Iterator[_Part]) -> None:
        self.buffers: deque[Any] = deque()
        self._parts = parts
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        while not self._unread and (part := next(self._parts, None)):
            kind, read_part = part
            self._unread = memoryview(b"")  # This frees the last piece before the next is read.
            if kind == _Kind.PICKLE:
                self._unread = memoryview(read_part())
            elif kind == _Kind.BATCH:
                self.buffers.append(read_part)
            elif kind == _Kind.BUFFER:
                self.buffers.append(read_part())
            else:
                read_part()
        size = min(len(target), len(self._unread))
        target[:size] = self._unread[:size]
        self._unread = self._unread[size:]
        return size


def _load_parts(file: BinaryIO, key: str, load: Load) -> Any:
    stream = _PickleStream(_parts(file, key))
    pickled = io.BufferedReader(stream)
    value = load(pickled, iter(stream.buffers.popleft, None))
    if pickled.read():
        raise Damaged("it has more than one value")
    return value


def _parts(file: BinaryIO, key: str) -> Iterator[_Part]:
    """Yield the parts between the first and the last."""
    file_end = os.fstat(file.fileno()).st_size
    offset = len(_MAGIC)
    for number in count():
        file.seek(offset)
        kind, size = _HEAD.unpack(_read_exactly(file, _HEAD.size))
        read_part = functools.partial(_read_part, file, file.tell(), size, _seed(number, kind))
        offset += _HEAD.size + size + _CHECK.size
        if offset > file_end:
            raise Damaged("the file ends early")
        if kind == _Kind.END:
            read_part()
            return
        if number:
            yield kind, read_part
        elif read_part() != _encoded(key):
            raise Damaged("another value is in its place")


def _read_part(file: BinaryIO, offset: int, size: int, seed: int) -> bytearray:
    file.seek(offset)
    data = _read_exactly(file, size)
    if _CHECK.unpack(_read_exactly(file, _CHECK.size)) != (xxh3_64_intdigest(data, seed),):
        raise Damaged("a part fails its checksum")
    return data


def _read_exactly(file: BinaryIO, size: int) -> bytearray:
    data = bytearray(size)
    if file.readinto(data) != size:  # type: ignore[attr-defined]
        raise Damaged("the file ends early")
    return data


def _read_record(file: BinaryIO, key: str) -> list[bytearray | memoryview]:
    file.seek(0)
    head = records.read_head(file)
    if head.label.key != key:
        raise Damaged("another record is in its place")
    return records.read_body(file, head)


@contextlib.contextmanager
def _opened(path: str | Path, key: str) -> Iterator[BinaryIO]:
    with open(path, "rb") as file:
        try:
            yield file
        except Damaged as error:
            raise Damaged(f"{key} in {path} is damaged: {error}") from None


def _seed(number: int, kind: int) -> int:
    return 256 * number + kind


def _encoded(key: str) -> bytes:
    return key.encode(errors="surrogatepass")
