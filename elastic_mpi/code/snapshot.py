"""Holds the sources of a script's own modules as they were at one moment."""

from __future__ import annotations

import functools
import hashlib
import pickle
import zlib
from collections.abc import Mapping
from typing import NamedTuple


class Source(NamedTuple):
    """One module's source, or its bytecode if the source that was imported has been lost."""

    path: str
    data: bytes
    digest: str  # This equals the stamp that `stamps.stamp` would give the file.
    is_bytecode: bool = False

    @classmethod
    def of(cls, path: str, data: bytes, *, is_bytecode: bool = False) -> Source:
        return cls(path, data, hashlib.sha256(data).hexdigest(), is_bytecode)


class Snapshot:
    """Sources by module name. `imported` names the modules that the script has imported itself."""

    def __init__(self, sources: Mapping[str, Source], imported: frozenset[str]) -> None:
        self.sources = sources
        self.imported = imported
        listed = sorted((name, source.path, source.digest) for name, source in sources.items())
        self.id = hashlib.sha256(ascii(listed).encode()).hexdigest()[:24]

    @functools.cached_property
    def digests(self) -> dict[str, str]:
        return {name: source.digest for name, source in self.sources.items()}

    @functools.cached_property
    def packed(self) -> bytes:
        return zlib.compress(pickle.dumps((self.sources, self.imported)), level=1)

    @classmethod
    def unpack(cls, packed: bytes) -> Snapshot:
        snapshot = cls(*pickle.loads(zlib.decompress(packed)))
        snapshot.packed = bytes(packed)
        return snapshot
