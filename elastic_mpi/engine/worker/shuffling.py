"""Takes the place of Dask's shuffle plugin, and passes shards through the state folder.

A transfer writes its input's shards and returns a receipt. The barrier returns all receipts, so
exactly one attempt of each transfer counts. An output reads its shards, on any worker.
"""

from __future__ import annotations

import asyncio
import functools
import os
import time
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

from distributed import Reschedule, Worker
from distributed.shuffle._exceptions import ShuffleClosedError

from elastic_mpi.engine.current import current_task
from elastic_mpi.engine.worker.folder import FolderAccess
from elastic_mpi.engine.worker.splitting import Pieces, Splitter, splitter_for
from elastic_mpi.store.results import files, shards
from elastic_mpi.store.results.records import Damaged
from elastic_mpi.store.results.shards import Block, ShardReader

T = TypeVar("T")

FORGET_AFTER = 5.0  # An open file keeps its room on the disk, even when it is deleted.
MIXED = -1  # This is reported in place of a token when the receipts have different ones.
_STALE_RECEIPTS = "it met the remains of its earlier start"

# Receipts are plain tuples, so that a stock worker can load them and then fail cleanly. Each has
# the shuffle's token, the input's id, its `Block` and a checksum.
Receipt = tuple[int, Any, tuple[Any, ...], int]
Receipts = tuple[int, dict[Any, tuple[Any, ...]]]


@dataclass
class _OpenShuffle:
    token: int
    splitter: Splitter
    reader: ShardReader = field(default_factory=ShardReader)


class FileShufflePlugin:
    """The plugin that shuffle tasks call, each on its own thread.

    It hands the shuffles that do not use files to Dask's plugin.
    """

    def __init__(self, worker: Worker, folder: FolderAccess, p2p: Any) -> None:
        self._worker = worker
        self._folder = folder
        self._p2p = p2p
        self._loop = asyncio.get_running_loop()
        self._open: dict[str, _OpenShuffle] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._p2p, name)

    def add_partition(self, data: Any, partition_id: Any, id: str, **kwargs: Any) -> Receipt | int:
        shuffle = self._open_shuffle(id)
        if shuffle is None:
            _checksum_as(data)
            return int(self._p2p.add_partition(data, partition_id, id, **kwargs))
        head, parts = shuffle.splitter.split(data, partition_id)
        pieces, size = shards.encode(head, parts)
        request = {"shuffle_id": id, "token": shuffle.token, "worker": self._worker.address}
        place = self._wait(self._worker.scheduler.reserve_shards(**request, size=size))
        if place is None:
            self._open.pop(id, None)  # The shuffle has started again, or gone to P2P.
            return self.add_partition(data, partition_id, id, **kwargs)
        path, offset = place
        try:
            self._wait(self._folder.call(lambda: files.write_at(path, offset, pieces), size))
        except OSError as error:
            self._give_up(id, shuffle.token, f"a worker cannot write its shards ({error})")
        _keep_result()
        block = Block(path, offset, size, len(head), shards.digest_of(head))
        return shuffle.token, partition_id, tuple(block), shards.checksum_of(pieces)

    def barrier(self, shuffle_id: str, run_ids: Sequence[Any]) -> Receipts | int:
        tokens = {receipt[0] if isinstance(receipt, tuple) else None for receipt in run_ids}
        if tokens <= {None}:
            return int(self._p2p.barrier(shuffle_id, run_ids))
        shuffle = self._open_shuffle(shuffle_id, run_ids[0])
        if shuffle is None or tokens != {shuffle.token}:
            self._report(shuffle_id, MIXED, _STALE_RECEIPTS, lost=True)
            raise Reschedule
        _keep_result()
        _checksum_as({(input_id, checksum) for _, input_id, _, checksum in run_ids})
        return shuffle.token, {input_id: block for _, input_id, block, _ in run_ids}

    def get_output_partition(
        self, shuffle_id: str, run_id: Receipts | int, partition_id: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not isinstance(run_id, tuple):
            return self._p2p.get_output_partition(shuffle_id, run_id, partition_id, *args, **kwargs)
        token, blocks = run_id
        shuffle = self._open_shuffle(shuffle_id, run_id)
        if shuffle is None or shuffle.token != token:
            self._give_up(shuffle_id, MIXED, _STALE_RECEIPTS, lost=True)
        sources = shuffle.splitter.sources(partition_id, blocks)
        wanted = [(Block(*blocks[input_id]), slot) for input_id, slot in sources]
        read = functools.partial(_read_with_retries, shuffle.reader, wanted)
        try:
            # A skewed output can be far larger than the average one.
            pieces = self._wait(self._folder.call(read, max(block.size for block, _ in wanted) * 8))
        except (OSError, Damaged) as error:
            why = f"a worker cannot read its shards ({error})"
            self._give_up(shuffle_id, token, why, lost=isinstance(error, Damaged))
        return shuffle.splitter.join(partition_id, pieces)

    def _open_shuffle(self, shuffle_id: str, known: Any = None) -> _OpenShuffle | None:
        """Return a shuffle's state, or None if it uses P2P.

        `known` is a receipt, which may come from a later start of the shuffle than the cached one.
        """
        shuffle = self._open.get(shuffle_id)
        if shuffle and (not isinstance(known, tuple) or known[0] == shuffle.token):
            return shuffle
        answer = self._wait(self._worker.scheduler.open_shuffle(shuffle_id=shuffle_id))
        splitter = splitter_for(answer["spec"]) if answer else None
        if splitter is None:
            return None
        shuffle = _OpenShuffle(answer["token"], splitter)
        self._open[shuffle_id] = shuffle
        forget = functools.partial(self._open.pop, shuffle_id, None)
        self._loop.call_soon_threadsafe(self._loop.call_later, FORGET_AFTER, forget)
        return shuffle

    def _give_up(self, shuffle_id: str, token: int, why: str, *, lost: bool = False) -> NoReturn:
        self._report(shuffle_id, token, why, lost=lost)
        raise ShuffleClosedError  # Dask then runs the transfer or output again.

    def _report(self, shuffle_id: str, token: int, why: str, *, lost: bool) -> None:
        self._open.pop(shuffle_id, None)
        report = self._worker.scheduler.shards_in_trouble
        self._wait(report(shuffle_id=shuffle_id, token=token, why=why, lost=lost))

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


def _checksum_as(value: object) -> None:
    if task := current_task.get():
        task.result_stands_for(value)


def _keep_result() -> None:
    if task := current_task.get():
        task.wrote_shards()


def _read_with_retries(reader: ShardReader, wanted: list[tuple[Block, int]]) -> Pieces:
    for pause in files.READ_RETRIES:
        try:
            return _read(reader, wanted)
        except OSError:
            time.sleep(pause)
    try:
        return _read(reader, wanted)
    except FileNotFoundError as error:
        if os.path.isdir(os.path.dirname(os.path.dirname(error.filename))):
            raise Damaged(f"{error.filename} is gone") from None
        raise  # This host does not see the folder.


def _read(reader: ShardReader, wanted: list[tuple[Block, int]]) -> Pieces:
    alike = {block.head_digest: block for block, _ in wanted}
    heads = {digest: reader.head(block) for digest, block in alike.items()}
    return [(heads[block.head_digest], reader.shard(block, slot)) for block, slot in wanted]
