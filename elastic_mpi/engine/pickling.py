"""Pickles a result or a checkpoint piece by piece, so that memory never holds a second copy.

The outcome is a plain pickle with out-of-band buffers, which any Dask client can load. Pickle
streams most values by itself. The types that would first copy their data are taken apart here.
"""

from __future__ import annotations

import functools
import math
import pickle
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import cloudpickle
from distributed import protocol

from elastic_mpi.engine.packing import pickle_headers
from elastic_mpi.store.results.records import Frame
from elastic_mpi.store.results.values import MIN_BUFFER_BYTES, PIECE_BYTES, Sink, in_pieces

SCALARS = frozenset({int, float, bool, types.NoneType})


def dump(value: object, sink: Sink) -> Sequence[Frame]:
    """Pickle a value into a sink, and return the frames that go before it in Dask's wire format."""
    buffers = _Buffers(sink)
    _Pickler(sink, buffers).dump(value)
    return pickle_headers(buffers.count)


def load(file: BinaryIO, buffers: Iterator[bytearray]) -> Any:
    return pickle.load(file, buffers=buffers)


def frames_or_size(value: object, limit: float = math.inf) -> list[Frame] | int:
    """Return a value in Dask's wire format, or only its size if that is over the limit."""
    if type(value) in SCALARS:
        return [*pickle_headers(0), pickle.dumps(value, protocol=5)]
    sink = _Collector(limit)
    headers = dump(value, sink)
    return sink.size if sink.size > limit else [*headers, b"".join(sink.pickled), *sink.buffers]


def array_pieces(array: Any) -> Iterator[Frame]:
    """Yield the bytes of an array in C order. Only those of one piece are ever copied."""
    if array.flags.c_contiguous:
        yield from in_pieces(array.reshape(-1).view("u1"))
    elif array.nbytes <= PIECE_BYTES:
        yield array.tobytes()
    else:
        rows = PIECE_BYTES * len(array) // array.nbytes
        for start in range(0, len(array), rows or 1):
            yield from array_pieces(array[start : start + rows] if rows else array[start, ...])


def plain_array(value: Any) -> Any:
    """Return a NumPy array, or the view of a plain PyTorch tensor as one, or else None."""
    numpy = sys.modules.get("numpy")
    if numpy and type(value) is numpy.ndarray:
        return value
    torch = sys.modules.get("torch")
    if torch and type(value) is torch.Tensor and not vars(value):
        try:
            return value.numpy()
        except (TypeError, RuntimeError):  # It has a gradient, or is on a GPU, or of a rare type.
            return None
    return None


def is_arrow_column(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.arrays.ArrowExtensionArray)


class _Collector:
    """Keeps a pickle in memory for as long as it is within a limit, and then only counts it."""

    def __init__(self, limit: float) -> None:
        self.size = 0
        self.pickled: list[bytes] = []
        self.buffers: list[bytes] = []
        self._limit = limit

    def write(self, data: Any) -> None:
        self.size += memoryview(data).nbytes
        if self.size <= self._limit:
            self.pickled.append(bytes(data))

    def write_buffer(self, size: int, pieces: Iterable[Frame]) -> None:
        self.size += size
        if self.size <= self._limit:
            self.buffers.append(b"".join(pieces))


class _Buffers:
    """Passes the large buffers of one pickle to its sink."""

    def __init__(self, sink: Sink) -> None:
        self.count = 0
        self._sink = sink
        self._arrays: dict[int, Any] = {}

    def stand_in_for(self, array: Any) -> pickle.PickleBuffer:
        """Return an empty buffer, in whose place the sink gets the bytes of an array."""
        stand_in = pickle.PickleBuffer(bytearray())
        self._arrays[id(stand_in)] = array
        return stand_in

    def take(self, buffer: pickle.PickleBuffer) -> bool:
        """Return whether the buffer is to stay inside the pickle."""
        array = self._arrays.pop(id(buffer), None)
        if array is not None:
            self._sink.write_buffer(array.nbytes, array_pieces(array))
        elif len(buffer.raw()) >= MIN_BUFFER_BYTES:
            self._sink.write_buffer(len(buffer.raw()), in_pieces(buffer.raw()))
        else:
            return True
        self.count += 1
        return False


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, sink: Sink, buffers: _Buffers) -> None:
        super().__init__(sink, protocol=5, buffer_callback=buffers.take)
        self._buffers = buffers
        self._needs_dask: Callable[[type], bool] = functools.cache(_needs_dask)

    def reducer_override(self, value: Any) -> Any:
        package = _package_of(type(value))
        if package in ("numpy", "torch", "pandas") and (reduced := self._reduce_data(value)):
            return reduced
        if self._needs_dask(type(value)):
            header, frames = protocol.serialize(value, serializers=["dask"], on_error="raise")
            return protocol.deserialize, (header, list(map(pickle.PickleBuffer, frames)))
        return super().reducer_override(value)

    def _reduce_data(self, value: Any) -> tuple[Any, ...] | None:
        array = plain_array(value)
        if array is not None:
            if array.nbytes < MIN_BUFFER_BYTES or array.dtype.hasobject:
                return None
            is_tensor = array is not value
            return (sys.modules["torch"].from_numpy, (array,)) if is_tensor else self._reduce(array)
        if type(value).__name__ == "MaskedArray" and value.nbytes >= MIN_BUFFER_BYTES:
            options = {"fill_value": value.fill_value, "hard_mask": value.hardmask}
            masked = functools.partial(sys.modules["numpy"].ma.MaskedArray, **options)
            return masked, (value.data, value.mask)
        if is_arrow_column(value):
            column = value.__arrow_array__()
            # A slice must be copied, or it would take all that it was cut from along.
            if MIN_BUFFER_BYTES <= column.get_total_buffer_size() <= 1.1 * column.nbytes:
                return value.dtype.__from_arrow__, (column,)
        return None

    def _reduce(self, array: Any) -> tuple[Any, ...]:
        numpy = sys.modules["numpy"]
        core = array[tuple(slice(None if stride else 1) for stride in array.strides)]
        if core.shape != array.shape and not array.flags.writeable:
            return numpy.broadcast_to, (core, array.shape)
        order = "F" if array.flags.fnc else "C"
        data = self._buffers.stand_in_for(array.T if order == "F" else array)
        return numpy.ndarray, (array.shape, array.dtype, data, 0, None, order)


def _needs_dask(kind: type) -> bool:
    """Return whether a type has a serializer in Dask's registry that does what pickle cannot."""
    try:
        serializer = protocol.dask_serialize.dispatch(kind)
    except (TypeError, ImportError):
        return False
    is_the_users = _package_of(serializer) != "distributed"
    return is_the_users or _package_of(kind) in ("h5py", "netCDF4") or kind is memoryview


def _package_of(defined: Any) -> str:
    return str(getattr(defined, "__module__", "")).partition(".")[0]
