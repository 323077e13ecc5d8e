"""Encodes a control message as a protocol version and then msgpack. Nothing is ever unpickled."""

from __future__ import annotations

import os
import typing

import msgpack
import msgspec

from elastic_mpi.core.pool.messages import Message

# Raise this in each release that changes a message, a request or a reply in any way. Nothing falls
# back on an earlier form. The version must stay in the first two bytes, for all releases to read.
VERSION = 3

_KINDS: dict[str, type[Message]] = {kind.__name__: kind for kind in typing.get_args(Message)}


class Malformed(ValueError):
    """Data from outside does not have the expected shape."""


class WrongVersion(Malformed):
    """The message comes from another release."""

    def __init__(self, version: int) -> None:
        super().__init__(f"control protocol {version}, where this release has {VERSION}")


def encode(message: Message) -> bytes:
    fields = msgspec.to_builtins(message, builtin_types=[bytes], enc_hook=os.fspath)
    # File names and stderr need not be valid UTF-8, which msgspec's own encoder refuses.
    body: bytes = msgpack.packb([type(message).__name__, fields], unicode_errors="backslashreplace")
    return VERSION.to_bytes(2, "big") + body


def decode(data: bytes) -> Message:
    """Decode a message, or raise `Malformed` whatever is wrong with the bytes."""
    if len(data) < 2:
        raise Malformed("too short for a message")
    version = int.from_bytes(data[:2], "big")
    if version != VERSION:
        raise WrongVersion(version)
    try:
        name, fields = msgspec.msgpack.decode(data[2:], type=tuple[str, msgspec.Raw])
        return msgspec.msgpack.decode(fields, type=_KINDS[name])
    except (msgspec.DecodeError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise Malformed(f"not a known message ({error!r:.200})") from None
