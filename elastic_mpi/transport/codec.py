"""Control messages as bytes: a protocol version, then msgpack. Nothing is ever unpickled."""

from __future__ import annotations

import dataclasses
import os
import typing
from typing import Any

import msgpack

from elastic_mpi.core.messages import Message
from elastic_mpi.transport.schema import Malformed, build

# Raise this with any change to core/messages.py that an earlier release would misread.
VERSION = 1

_KINDS: dict[str, type[Message]] = {kind.__name__: kind for kind in typing.get_args(Message)}


class WrongVersion(Malformed):
    def __init__(self, version: int) -> None:
        super().__init__(f"control protocol {version}, where this release has {VERSION}")


def encode(message: Message) -> bytes:
    body: bytes = msgpack.packb(
        [type(message).__name__, message],
        default=_plain,
        unicode_errors="backslashreplace",  # file names and stderr need not be valid UTF-8
    )
    return VERSION.to_bytes(2, "big") + body


def decode(data: bytes) -> Message:
    """Raises `Malformed`, whatever is wrong with the bytes."""
    if len(data) < 2:
        raise Malformed("too short for a message")
    if (version := int.from_bytes(data[:2], "big")) != VERSION:
        raise WrongVersion(version)
    try:
        name, fields = msgpack.unpackb(data[2:], strict_map_key=False)
        kind = _KINDS[name]
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise Malformed(f"not a known message ({type(error).__name__})") from None
    return build(kind, fields)


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return vars(value)
    if isinstance(value, set | frozenset):
        return list(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"a control message cannot carry a {type(value).__name__}")
