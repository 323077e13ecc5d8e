"""Cuts the inputs of a shuffle or rechunk into shards, and joins shards into the outputs."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

from distributed.shuffle._arrow import _INPUT_PARTITION_ID_COLUMN, convert_shards
from distributed.shuffle._pickle import pickle_bytelist, unpickle_bytestream
from distributed.shuffle._rechunk import ArrayRechunkSpec, convert_chunk, split_axes
from distributed.shuffle._shuffle import DataFrameShuffleSpec

from elastic_mpi.store.results.records import Frame

Shards = Sequence[Sequence[Frame]]  # They are indexed by slot.
Piece = tuple[bytes, bytearray | memoryview]  # A shard is paired with its head.
Pieces = list[Piece]


class Splitter(Protocol):
    """Cuts and joins the data of one shuffle."""

    def split(self, data: Any, input_id: Any) -> tuple[bytes, Shards]:
        """Return a head that all the shards need, and the shards."""

    def sources(self, output_id: Any, input_ids: Iterable[Any]) -> Iterator[tuple[Any, int]]:
        """Yield the input and slot of each of an output's shards, in order."""

    def slots_near(self, output_id: Any, before: int, after: int) -> Callable[[Any], range]:
        """Return a function that gives an input's slots for an output and so many neighbours."""

    def join(self, output_id: Any, pieces: Pieces) -> Any: ...


def splitter_for(spec: object) -> Splitter | None:
    if isinstance(spec, DataFrameShuffleSpec):
        return _FrameSplitter(spec)
    return _ArraySplitter(spec) if isinstance(spec, ArrayRechunkSpec) else None


class _FrameSplitter:
    """Splits dataframes.

    A head and any shards that have it form one Arrow stream, so that a schema is parsed only once.
    """

    def __init__(self, spec: DataFrameShuffleSpec) -> None:
        self._spec = spec
        self._wanted = frozenset(spec.output_partitions)
        self._outputs = sorted(self._wanted)

    def split(self, data: Any, input_id: int) -> tuple[bytes, Shards]:
        import numpy as np
        import pyarrow as pa
        from dask.dataframe.dispatch import to_pyarrow_table_dispatch
        from dask.utils import is_dataframe_like

        spec = self._spec
        slots = max(self._wanted, default=-1) + 1
        if not is_dataframe_like(data):
            raise TypeError(f"A shuffle needs dataframes, and got a {type(data)}.")
        if set(data.columns) != set(spec.meta.columns):
            raise ValueError(f"Expected the columns {spec.meta.columns} to match {data.columns}.")
        if not len(data):
            return b"", [()] * slots
        table = to_pyarrow_table_dispatch(data, preserve_index=True).unify_dictionaries()
        outputs = np.asarray(table[spec.column])
        if spec.drop_column:
            table = table.drop([spec.column])
        # NumPy sorts 16 bits by radix, which is many times as quick.
        small = 0 <= outputs.min() <= outputs.max() < 2**16
        order = np.argsort(outputs.astype(np.uint16) if small else outputs, kind="stable")
        starts = np.searchsorted(outputs[order], np.arange(slots + 1)).tolist()
        table = table.take(order)
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            # An empty batch puts the dictionaries in the head.
            writer.write_batch(table.to_batches()[0].slice(0, 0))
            ends = [sink.tell()]
            for slot, (start, stop) in enumerate(itertools.pairwise(starts)):
                if start < stop and slot in self._wanted:
                    writer.write_table(table.slice(start, stop - start))
                ends.append(sink.tell())
        stream = memoryview(sink.getvalue())
        return bytes(stream[: ends[0]]), [[stream[a:b]] for a, b in itertools.pairwise(ends)]

    def sources(self, output_id: int, input_ids: Iterable[int]) -> Iterator[tuple[int, int]]:
        return ((input_id, output_id) for input_id in sorted(input_ids))

    def slots_near(self, output_id: int, before: int, after: int) -> Callable[[int], range]:
        place = bisect.bisect_left(self._outputs, output_id)
        near = self._outputs[max(0, place - before) : place + after + 1]
        return lambda _: range(near[0], near[-1] + 1)

    def join(self, output_id: int, pieces: Pieces) -> Any:
        import numpy as np
        import pyarrow as pa

        spec = self._spec
        tables = []
        for head, alike in itertools.groupby((p for p in pieces if p[1]), key=lambda p: p[0]):
            table = pa.ipc.open_stream(b"".join([head, *(shard for _, shard in alike)])).read_all()
            # Dask orders the rows by this column, and they are in order already.
            in_order = pa.array(np.zeros(len(table), np.uint8))
            tables.append(
                table.combine_chunks().append_column(_INPUT_PARTITION_ID_COLUMN, in_order)
            )
        pieces.clear()
        if tables:
            return convert_shards(tables, spec.meta, spec.column, spec.drop_column)
        return spec.meta.drop(columns=spec.column) if spec.drop_column else spec.meta.copy()


class _ArraySplitter:
    """Splits the chunks of an array for a rechunk."""

    def __init__(self, spec: ArrayRechunkSpec) -> None:
        self._splits = split_axes(spec.old, spec.new)
        # For each axis and new chunk, this lists the old chunks that it has a part of, and which
        # part that is.
        self._parts: list[list[list[tuple[int, int]]]] = [[[] for _ in axis] for axis in spec.new]
        for parts, axis in zip(self._parts, self._splits, strict=True):
            for old, splits in enumerate(axis):
                for place, split in enumerate(splits):
                    parts[split.chunk_index].append((old, place))

    def split(self, data: Any, input_id: tuple[int, ...]) -> tuple[bytes, Shards]:
        slices = (
            [split.slice for split in axis[old]]
            for axis, old in zip(self._splits, input_id, strict=True)
        )
        # Only an array that is in one piece is pickled without a copy of its own.
        shards = (data[where] for where in itertools.product(*slices))
        return b"", [pickle_bytelist(s if s.base is None else s.copy()) for s in shards]

    def sources(
        self, output_id: tuple[int, ...], input_ids: Iterable[Any]
    ) -> Iterator[tuple[tuple[int, ...], int]]:
        for parts in itertools.product(*self._parts_of(output_id)):
            slot = 0
            for axis, (old, place) in zip(self._splits, parts, strict=True):
                slot = slot * len(axis[old]) + place
            yield tuple(old for old, _ in parts), slot

    def slots_near(
        self, output_id: tuple[int, ...], before: int, after: int
    ) -> Callable[[tuple[int, ...]], range]:
        import numpy as np

        shape = [len(parts) for parts in self._parts]
        place = int(np.ravel_multi_index(output_id, shape))
        ends = max(0, place - before), min(math.prod(shape) - 1, place + after)
        first, last = ([int(index) for index in np.unravel_index(end, shape)] for end in ends)
        last[-1] += 1
        return lambda old: range(self._slots_before(old, first), self._slots_before(old, last))

    def _slots_before(self, input_id: tuple[int, ...], output_id: Sequence[int]) -> int:
        """Count the shards of an input that are for outputs earlier than this one."""
        count = 0
        is_level = True  # The input has shards for this output along all axes so far.
        for axis, old, new in zip(self._splits, input_id, output_id, strict=True):
            splits = axis[old]
            count *= len(splits)
            if is_level:
                place = bisect.bisect_left(splits, new, key=lambda split: split.chunk_index)
                count += place
                is_level = place < len(splits) and splits[place].chunk_index == new
        return count

    def join(self, output_id: tuple[int, ...], pieces: Pieces) -> Any:
        places = itertools.product(*(range(len(parts)) for parts in self._parts_of(output_id)))
        shards = (next(unpickle_bytestream(shard)) for _, shard in pieces)
        return convert_chunk([list(zip(places, shards, strict=True))])

    def _parts_of(self, output_id: tuple[int, ...]) -> list[list[tuple[int, int]]]:
        return [parts[new] for parts, new in zip(self._parts, output_id, strict=True)]
