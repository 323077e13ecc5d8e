"""Takes the place of Dask's shuffle plugin, and passes shards through the state folder.

A transfer writes its input's shards and returns a receipt. The barrier returns all receipts, so
exactly one attempt of each transfer counts. An output reads its shards, on any worker.

A block that gets no room there stays with its worker, and the barrier's result is then not kept.
The receipts are held instead, so the loss of that worker repeats only the inputs that it had.
"""

from __future__ import annotations

import asyncio
import functools
import itertools
import time
from collections import defaultdict
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from dask.typing import Key
from distributed import Reschedule, Worker
from distributed.shuffle._exceptions import ShuffleClosedError

from elastic_mpi.engine.current import current_task
from elastic_mpi.engine.worker.folder import FolderAccess
from elastic_mpi.engine.worker.local_shards import LocalShards
from elastic_mpi.engine.worker.read_ahead import Neighbours, Source
from elastic_mpi.engine.worker.splitting import Piece, Pieces, Splitter, splitter_for
from elastic_mpi.store.folder import is_lack_of_room
from elastic_mpi.store.results import files, shards
from elastic_mpi.store.results.records import Damaged, Frame
from elastic_mpi.store.results.shards import Block

T = TypeVar("T")

FORGET_AFTER = 5.0  # The coordinator is then asked again, since the shuffle may be over.
MIXED = -1  # This is reported in place of a token when the receipts have different ones.
_STALE_RECEIPTS = "it met the remains of its earlier start"

# Receipts are plain tuples, so that a stock worker can load them and then fail cleanly. Each has
# the shuffle's token, the input's id, its `Block` and a checksum.
Receipt = tuple[int, Any, tuple[Any, ...], int]
Receipts = tuple[int, dict[Any, tuple[Any, ...]]]


@dataclass
class _OpenShuffle:
    id: str
    token: int
    splitter: Splitter


class FileShufflePlugin:
    """The plugin that shuffle tasks call, each on its own thread.

    It hands the shuffles that do not use files to Dask's plugin.
    """

    def __init__(self, worker: Worker, folder: FolderAccess, p2p: Any) -> None:
        self._worker = worker
        self._folder = folder
        self._p2p = p2p
        self._loop = asyncio.get_running_loop()
        self._local = LocalShards.of(worker)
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
        layout = size, len(head), shards.digest_of(head)
        if place and self._write(shuffle, place, pieces, size):
            block = Block(place[0], place[1], *layout)
        else:
            name, offset = self._local.hold(shuffle.token, pieces, size)
            block = Block(name, offset, *layout, self._worker.address, _current_key())
        _keep_result()
        return shuffle.token, partition_id, tuple(block), shards.checksum_of(pieces)

    def barrier(self, shuffle_id: str, run_ids: Sequence[Any]) -> Receipts | int:
        tokens = {receipt[0] if isinstance(receipt, tuple) else None for receipt in run_ids}
        if tokens <= {None}:
            return int(self._p2p.barrier(shuffle_id, run_ids))
        shuffle = self._open_shuffle(shuffle_id, run_ids[0])
        if shuffle is None or tokens != {shuffle.token}:
            self._report(shuffle_id, MIXED, _STALE_RECEIPTS, lost=True)
            raise Reschedule
        if not any(Block(*block).holder for _, _, block, _ in run_ids):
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
        return shuffle.splitter.join(partition_id, self._read(shuffle, partition_id, blocks))

    def _write(
        self, shuffle: _OpenShuffle, place: tuple[str, int], pieces: Sequence[Frame], size: int
    ) -> bool:
        """Write a block to the state folder, and return whether its disk had room."""
        write = functools.partial(files.write_at, *place, shards.coalesce(pieces))
        try:
            self._wait(self._folder.call(write, size))
        except OSError as error:
            if not is_lack_of_room(error):
                why = f"a worker cannot write its shards ({error})"
                self._give_up(shuffle.id, shuffle.token, why)
            report = self._worker.scheduler.shards_met_full_disk
            self._wait(report(shuffle_id=shuffle.id, why=error.strerror))
            return False
        return True

    def _read(self, shuffle: _OpenShuffle, output_id: Any, blocks: dict[Any, Any]) -> Pieces:
        """Return the shards of an output in order, wherever their blocks are."""
        inputs: dict[Block, Any] = {}
        by_holder: dict[str, list[Source]] = defaultdict(list)
        for input_id, slot in shuffle.splitter.sources(output_id, blocks):
            block = Block(*blocks[input_id])
            inputs[block] = input_id
            by_holder[block.holder].append((block, slot))

        def neighbours() -> Neighbours:
            ask = self._worker.scheduler.outputs_near
            before, after = self._wait(ask(key=_current_key(), worker=self._worker.address))
            slots_of = shuffle.splitter.slots_near(output_id, before, after)
            return Neighbours(before + after, lambda block: slots_of(inputs[block]))

        in_folder = by_holder.pop("", [])
        pieces = self._fetch(shuffle, by_holder, blocks) if by_holder else {}
        try:
            found = self._local.read_ahead(shuffle.token).read(in_folder, neighbours)
        except (OSError, Damaged) as error:
            why = f"a worker cannot read its shards ({error})"
            self._give_up(shuffle.id, shuffle.token, why, lost=isinstance(error, Damaged))
        pieces.update(zip((block for block, _ in in_folder), found, strict=True))
        return [pieces[block] for block in inputs]

    def _fetch(
        self, shuffle: _OpenShuffle, by_holder: dict[str, list[Source]], blocks: dict[Any, Any]
    ) -> dict[Block, Piece]:
        """Get the shards whose blocks have stayed with their workers."""
        pauses = iter(files.READ_RETRIES)
        while True:
            self._check_holders(shuffle, blocks)
            try:
                return self._wait(self._local.fetch(shuffle.token, by_holder))
            except (OSError, Damaged) as error:
                if (pause := next(pauses, None)) is None:
                    why = f"a worker cannot get its shards from another ({error})"
                    self._give_up(shuffle.id, shuffle.token, why, lost=True)
            time.sleep(pause)  # The coordinator may be about to hear that a worker has gone.

    def _check_holders(self, shuffle: _OpenShuffle, blocks: dict[Any, Any]) -> None:
        """Give this output up if blocks have gone with their workers, and have them made again."""
        scheduler = self._worker.scheduler
        held = [block for block in itertools.starmap(Block, blocks.values()) if block.holder]
        present = self._wait(scheduler.ncores(workers=list({block.holder for block in held})))
        if makers := [block.maker for block in held if block.holder not in present]:
            self._open.pop(shuffle.id, None)
            reader = {"reader": _current_key(), "worker": self._worker.address}
            start = {"shuffle_id": shuffle.id, "token": shuffle.token}
            self._wait(scheduler.blocks_lost(**start, **reader, makers=makers))
            raise ShuffleClosedError  # Dask then runs the output again.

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
        shuffle = _OpenShuffle(shuffle_id, answer["token"], splitter)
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


def _current_key() -> Key:
    task = current_task.get()
    assert task is not None
    return task.key
