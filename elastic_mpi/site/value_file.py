"""Values that a rank pickles once, in memory, for each of its workers to load."""

from __future__ import annotations

import hashlib
import io
import math
import os
import pickle
from typing import Any, BinaryIO, NamedTuple

import cloudpickle

from elastic_mpi.site import linux

_SLOT = 16  # bytes in which the first worker to ask leaves a note for the later ones
_GENERATORS = {
    ("random", "Random"),
    ("numpy.random._generator", "Generator"),
    ("numpy.random.mtrand", "RandomState"),
}


class Stored(NamedTuple):
    digest: bytes  # as `digest_of` gives it. Empty if it has a generator, whose state that ignores
    offset: int = 0
    size: int = 0  # zero if it could not be stored


class ValueFile:
    def __init__(self) -> None:
        self.descriptor = linux.memory_file()
        self._end = os.write(self.descriptor, bytes(_SLOT))  # for the first to use a generator
        # By number. In the rank they are found by their id, so that one stays one in a worker.
        self._generators: dict[int, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_generators": {}}

    def store(self, value: object, limit: float) -> Stored:
        with open(self.descriptor, "r+b", closefd=False) as file:
            offset = file.seek(self._end)
            file.write(bytes(_SLOT))
            pickler = _Pickler(sink := _Sink(file, limit), self._generators)
            if not pickler.tries(value):
                file.truncate(offset)
                return Stored(sink.digest(value))
        self._end += _SLOT + sink.size
        return Stored(b"" if pickler.has_generators else sink.digest(value), offset, sink.size)

    def agrees_with_the_first(self, offset: int, note: bytes) -> bool:
        """Whether no earlier worker has left another note at this offset."""
        if (first := os.pread(self.descriptor, _SLOT, offset)) == bytes(_SLOT):
            os.pwrite(self.descriptor, first := note[:_SLOT], offset)
        return first == note[:_SLOT]

    def load(self, stored: Stored) -> Any:
        with open(f"/proc/self/fd/{self.descriptor}", "rb") as file:  # with a position of its own
            file.seek(stored.offset + _SLOT)
            return _Unpickler(file, self).load()

    def generator(self, number: int, pickled: bytes) -> Any:
        """Only one worker goes on with the script's numbers. The others get new ones."""
        if number not in self._generators:
            generator = pickle.loads(pickled)
            if not self.agrees_with_the_first(0, os.getpid().to_bytes(_SLOT)):
                bits = getattr(generator, "bit_generator", None)
                generator = type(generator)(type(bits)() if bits else None)
            self._generators[number] = generator
        return self._generators[number]


def digest_of(value: object, limit: float = math.inf) -> bytes:
    """Of the start of one that is too large, and of the type of one that cannot be pickled."""
    _Pickler(sink := _Sink(None, limit), None).tries(value)
    return sink.digest(value)


class _Sink(io.RawIOBase):
    def __init__(self, file: BinaryIO | None, limit: float) -> None:
        self._file, self._limit, self._hash = file, limit, hashlib.sha256()
        self.size, self.is_unpicklable = 0, False

    def write(self, data: Any) -> int:
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else memoryview(data)
        self._hash.update(view[: int(min(len(view), self._limit - self.size))])
        self.size += len(view)
        if self.size > self._limit:
            raise OverflowError
        return self._file.write(view) if self._file else len(view)

    def digest(self, value: object) -> bytes:
        kind = hashlib.sha256(type(value).__name__.encode())
        return (kind if self.is_unpicklable else self._hash).digest()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, sink: _Sink, generators: dict[int, Any] | None) -> None:
        super().__init__(sink, protocol=5)
        self._sink, self._generators, self.has_generators = sink, generators, False

    def tries(self, value: object) -> bool:
        try:
            self.dump(value)
        except OverflowError:
            return False
        except Exception:  # a lock, a file or a pool of threads, which an import makes again
            self._sink.is_unpicklable = True
            return False
        return True

    def persistent_id(self, value: object) -> object:
        kind = type(value)
        if kind.__module__ == "mpi4py.MPI":  # to unpickle it would start MPI
            raise pickle.PicklingError("it belongs to MPI")
        if (kind.__module__, kind.__name__) not in _GENERATORS:
            return None
        self.has_generators = True
        if self._generators is None:
            return kind.__name__
        self._generators[id(value)] = value
        return id(value), pickle.dumps(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, values: ValueFile) -> None:
        super().__init__(file)
        self._values = values

    def persistent_load(self, mark: tuple[int, bytes]) -> Any:
        return self._values.generator(*mark)
