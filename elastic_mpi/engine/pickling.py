"""Pickles a result or a checkpoint piece by piece, so that memory never holds a second copy.

Pickle streams most values by itself. The types that would first copy their data are taken apart
here. The outcome is a plain pickle with out-of-band buffers, unless it has `batches`. Stored values
of that kind name `load_frames`, so it stays where it is.
"""

from __future__ import annotations

import functools
import io
import math
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import cloudpickle
from distributed import protocol
from distributed.sizeof import safe_sizeof

from elastic_mpi.engine import batches
from elastic_mpi.engine.packing import pickle_headers
from elastic_mpi.store.results.records import Frame
from elastic_mpi.store.results.values import MIN_BUFFER_BYTES, PIECE_BYTES, Sink, in_pieces

UNCUT_BYTES = 2**25  # Containers are cut into batches once a value has had so much of them.
_OBJECT_BYTES = 64
_BUFFER_OVERHEAD = 32  # Each buffer takes up to so many more bytes in a file.
_CUT_CONTAINERS = frozenset({list, dict, set})


def dump(value: object, sink: Sink) -> Sequence[Frame]:
    """Pickle a value into a sink, and return the frames that go before it in Dask's wire format."""
    buffers = _Buffers(sink)
    pickler = _ValuePickler(sink, buffers)
    cutter = _Cutter(buffers)
    pickler.persistent_id = cutter.stand_in_for
    pickler.dump(value)
    if not cutter.has_cut:
        return pickle_headers(buffers.count)
    # Dask would load this pickle without a `persistent_load`, so it gets one that calls ours.
    frames = [pickle.PickleBuffer(bytearray()) for _ in range(1 + buffers.count)]
    call = pickle.dumps(_Reduced(load_frames, (frames,)), 5, buffer_callback=lambda _: False)
    return [*pickle_headers(len(frames)), call]


def load(file: BinaryIO, buffers: Iterable[Any]) -> Any:
    return _Unpickler(file, buffers=buffers).load()


def load_frames(frames: Sequence[Frame]) -> Any:
    return load(io.BytesIO(frames[0]), frames[1:])


def frames_or_size(value: object, limit: float = math.inf) -> list[Frame] | int:
    """Return a value in Dask's wire format, or only its size if that is over the limit."""
    if type(value) in batches.SCALARS:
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
        self.size += size + _BUFFER_OVERHEAD
        if self.size <= self._limit:
            self.buffers.append(b"".join(pieces))

    def write_batch(self, data: bytes) -> None:
        self.write_buffer(len(data), [data])


class _Buffers:
    """Passes the large buffers of one pickle to its sink."""

    def __init__(self, sink: Sink) -> None:
        self.count = 0
        self._sink = sink
        self._contents: dict[int, Any] = {}

    def stand_in_for(self, content: Any) -> pickle.PickleBuffer:
        """Return an empty buffer, in whose place the sink gets an array or a pickled batch.

        A pickler holds on to all that it has been given, but does not see the content.
        """
        stand_in = pickle.PickleBuffer(bytearray())
        self._contents[id(stand_in)] = content
        return stand_in

    def take(self, buffer: pickle.PickleBuffer) -> bool:
        """Return whether the buffer is to stay inside the pickle."""
        content = self._contents.pop(id(buffer), None)
        if type(content) is bytes:
            self._sink.write_batch(content)
        elif content is not None:
            self._sink.write_buffer(content.nbytes, array_pieces(content))
        elif len(buffer.raw()) >= MIN_BUFFER_BYTES:
            self._sink.write_buffer(len(buffer.raw()), in_pieces(buffer.raw()))
        else:
            return True
        self.count += 1
        return False


class _Reduced:
    """Pickles as the value of `__reduce__` that it was given."""

    def __init__(self, *reduced: Any) -> None:
        self._reduced = reduced

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class _Cutter:
    """Puts batches in the place of long texts and containers, which no reducer gets to see."""

    def __init__(self, buffers: _Buffers) -> None:
        self.has_cut = False
        self._buffers = buffers
        self._bytes_met = 0
        self._met: dict[int, tuple[object, _Reduced | None]] = {}

    def stand_in_for(self, value: Any) -> _Reduced | None:
        kind = type(value)
        if kind is str:
            if len(value) <= batches.TEXT_AT_ONCE:
                return None
        elif kind in _CUT_CONTAINERS:
            if len(value) < batches.FIRST_BATCH:
                return None
        elif kind.__name__ != "ndarray" or value.dtype != object:
            return None
        if id(value) not in self._met:
            stand_in = self._cut_text(value) if kind is str else self._cut_container(value)
            self._met[id(value)] = value, stand_in
            self.has_cut |= stand_in is not None
        return self._met[id(value)][1]

    def _cut_text(self, text: str) -> _Reduced:
        pieces = map(self._pickled_apart, batches.pieces_of(text))
        return _Reduced(batches.join, (_Reduced(list, (), None, pieces),))

    def _cut_container(self, container: Any) -> _Reduced | None:
        is_array = type(container) not in _CUT_CONTAINERS
        self._bytes_met += _OBJECT_BYTES * container.size if is_array else safe_sizeof(container)
        if self._bytes_met < UNCUT_BYTES or not next(batches.batches_of(container), (0, 0))[1]:
            return None
        parts = (
            self._pickled_apart(batch) if is_apart else tuple(batch)
            for batch, is_apart in batches.batches_of(container)
        )
        empty: Any = type(container), ()
        if is_array:
            empty = sys.modules["numpy"].empty, (container.shape, container.dtype)
        return _Reduced(*empty, _Reduced(list, (), None, parts), None, None, batches.fill)

    def _pickled_apart(self, batch: object) -> pickle.PickleBuffer:
        return self._buffers.stand_in_for(cloudpickle.dumps(batch, protocol=5))


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, value: Any) -> Any:
        return value


class _ValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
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
