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
from elastic_mpi.engine.worker.folder import Folder
from elastic_mpi.engine.worker.splitting import Pieces, Splitter, splitter_for
from elastic_mpi.store.results import files, shards
from elastic_mpi.store.results.records import Damaged
from elastic_mpi.store.results.shards import Block, ShardReader

T = TypeVar("T")

FORGET_AFTER = 5.0  # an open file keeps its room on the disk, even when it is deleted
MIXED = -1  # in place of a token
_REMAINS = "it met the remains of its earlier start"

# Plain tuples, which a stock worker can load and fail on in good order.
Receipt = tuple[int, Any, tuple[Any, ...], int]  # the token, the input, its `Block`, a checksum
Receipts = tuple[int, dict[Any, tuple[Any, ...]]]


@dataclass
class _Shuffle:
    token: int
    splitter: Splitter
    reader: ShardReader = field(default_factory=ShardReader)


class FileShufflePlugin:
    """Tasks call it on their own threads. What is not for files goes to Dask's plugin."""

    def __init__(self, worker: Worker, folder: Folder, p2p: Any) -> None:
        self._worker, self._folder, self._p2p = worker, folder, p2p
        self._loop = asyncio.get_running_loop()
        self._open: dict[str, _Shuffle] = {}
        if hasattr(p2p, "transition"):  # which Dask looks up twice for each step of any task
            self.transition = p2p.transition

    def __getattr__(self, name: str) -> Any:
        return getattr(self._p2p, name)

    def add_partition(self, data: Any, partition_id: Any, id: str, **kwargs: Any) -> Receipt | int:
        if (shuffle := self._shuffle(id)) is None:
            _stands_for(data)
            return int(self._p2p.add_partition(data, partition_id, id, **kwargs))
        head, parts = shuffle.splitter.split(data, partition_id)
        pieces, size = shards.encode(head, parts)
        request = {"shuffle_id": id, "token": shuffle.token, "worker": self._worker.address}
        if (
            place := self._wait(self._worker.scheduler.reserve_shards(**request, size=size))
        ) is None:
            self._open.pop(id, None)  # it has started again, or gone to P2P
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
        if (shuffle := self._shuffle(shuffle_id, run_ids[0])) is None or tokens != {shuffle.token}:
            self._report(shuffle_id, MIXED, _REMAINS, lost=True)
            raise Reschedule
        _keep_result()
        _stands_for({(input_id, checksum) for _, input_id, _, checksum in run_ids})
        return shuffle.token, {input_id: block for _, input_id, block, _ in run_ids}

    def get_output_partition(
        self, shuffle_id: str, run_id: Receipts | int, partition_id: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not isinstance(run_id, tuple):
            return self._p2p.get_output_partition(shuffle_id, run_id, partition_id, *args, **kwargs)
        token, blocks = run_id
        if (shuffle := self._shuffle(shuffle_id, run_id)) is None or shuffle.token != token:
            self._give_up(shuffle_id, MIXED, _REMAINS, lost=True)
        sources = shuffle.splitter.sources(partition_id, blocks)
        wanted = [(Block(*blocks[input_id]), slot) for input_id, slot in sources]
        read = functools.partial(_read_patiently, shuffle.reader, wanted)
        try:
            # A skewed output can be far larger than the average one.
            pieces = self._wait(self._folder.call(read, max(block.size for block, _ in wanted) * 8))
        except (OSError, Damaged) as error:
            why = f"a worker cannot read its shards ({error})"
            self._give_up(shuffle_id, token, why, lost=isinstance(error, Damaged))
        return shuffle.splitter.join(partition_id, pieces)

    def _shuffle(self, shuffle_id: str, known: Any = None) -> _Shuffle | None:
        """None if it is for P2P. `known` is a receipt, which may be of a later start than ours."""
        shuffle = self._open.get(shuffle_id)
        if shuffle and (not isinstance(known, tuple) or known[0] == shuffle.token):
            return shuffle
        answer = self._wait(self._worker.scheduler.open_shuffle(shuffle_id=shuffle_id))
        if answer is None or (splitter := splitter_for(answer["spec"])) is None:
            return None
        shuffle = self._open[shuffle_id] = _Shuffle(answer["token"], splitter)
        forget = functools.partial(self._open.pop, shuffle_id, None)
        self._loop.call_soon_threadsafe(self._loop.call_later, FORGET_AFTER, forget)
        return shuffle

    def _give_up(self, shuffle_id: str, token: int, why: str, *, lost: bool = False) -> NoReturn:
        self._report(shuffle_id, token, why, lost=lost)
        raise ShuffleClosedError  # which has Dask run a transfer or an output again

    def _report(self, shuffle_id: str, token: int, why: str, *, lost: bool) -> None:
        self._open.pop(shuffle_id, None)
        report = self._worker.scheduler.shards_in_trouble
        self._wait(report(shuffle_id=shuffle_id, token=token, why=why, lost=lost))

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


def _stands_for(value: object) -> None:
    if task := current_task.get():
        task.result_stands_for(value)


def _keep_result() -> None:
    if task := current_task.get():
        task.wrote_shards()


def _read_patiently(reader: ShardReader, wanted: list[tuple[Block, int]]) -> Pieces:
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
        raise  # this host does not see the folder


def _read(reader: ShardReader, wanted: list[tuple[Block, int]]) -> Pieces:
    alike = {block.head_digest: block for block, _ in wanted}
    heads = {digest: reader.head(block) for digest, block in alike.items()}
    return [(heads[block.head_digest], reader.shard(block, slot)) for block, slot in wanted]
