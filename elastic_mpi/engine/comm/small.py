"""Writes and reads small messages as Dask's TCP comm does, without its work for large ones.

A worker sends one for each task, and for a quick task that work costs more than the task.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator
from typing import Any

import msgpack
from distributed import protocol
from distributed.comm import Comm, tcp
from tornado.iostream import IOStream

from elastic_mpi.engine.compat.probe import works
from elastic_mpi.engine.compat.uses import Patch

# The bytes that follow the first number, the count of frames, and the size of the only frame.
_HEAD = struct.Struct("QQQ")


def write_at_once(comm: Comm, message: object) -> bool:
    """False, with nothing written, if it takes Dask's own `write`. May raise `OSError`."""
    if (stream := _plain_stream(comm)) is None or stream.closed() or stream.writing():
        return False
    try:
        data = _framed(msgpack.packb(message))
    except (TypeError, ValueError, OverflowError):  # it has more than msgpack's own types
        return False
    try:
        sent = stream.socket.send(data)
    except OSError:  # the socket is full or broken
        return False
    if sent < len(data):
        stream.write(data[sent:])
    return True


def read_arrived(comm: Comm) -> Iterator[Any]:
    """Those that came along with the last `read`, up to one that takes another."""
    if (stream := _plain_stream(comm)) is None:
        return
    while _HEAD.size <= stream._read_buffer_size == len(stream._read_buffer):
        _, frames, size = _HEAD.unpack_from(stream._read_buffer)
        if frames != 1 or _HEAD.size + size > stream._read_buffer_size:
            return
        yield protocol.loads([stream._consume(_HEAD.size + size)[_HEAD.size :]])


def _plain_stream(comm: Comm) -> IOStream | None:
    stream = getattr(comm, "stream", None)
    is_plain = type(stream) is IOStream and works(Patch.SMALL_MESSAGES) and _is_dasks_format()
    return stream if is_plain else None


def _framed(frame: bytes) -> bytes:
    return _HEAD.pack(_HEAD.size - 8 + len(frame), 1, len(frame)) + frame


@functools.cache
def _is_dasks_format() -> bool:
    sample = [{"op": "sample", "key": ("x", 1), "copy": [b"bytes"]}]
    frames, *_ = tcp._add_frames_header(protocol.dumps(sample))
    return b"".join(frames) == _framed(msgpack.packb(sample))
