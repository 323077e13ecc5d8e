"""Has the shards that a worker holds itself, until their shuffle is over.

Those are the blocks that got no room in the state folder, which this worker serves to the others,
and the shards that it has read ahead. Both outlast a change of coordinator.
"""

from __future__ import annotations

import asyncio
import logging
import random
import secrets
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from distributed import Worker
from distributed.comm import Comm
from distributed.core import Status
from distributed.protocol.serialize import ToPickle
from tornado.ioloop import PeriodicCallback

from elastic_mpi.engine.worker.folder import FolderAccess
from elastic_mpi.engine.worker.read_ahead import READERS, ReadAhead, Source, WindowMemory
from elastic_mpi.engine.worker.splitting import Piece, Pieces
from elastic_mpi.store.results import shards
from elastic_mpi.store.results.records import Damaged, Frame
from elastic_mpi.store.results.shards import Block, ShardFile

logger = logging.getLogger(__name__)

T = TypeVar("T")

CHECK_EVERY = 2.0  # A worker with shards asks so often whether their shuffles are over.
ANSWERS_AT_ONCE = 4  # Each answer to another worker is in memory until it has been sent.
_NAME = "local-shards"


@dataclass
class _Holdings:
    """What a worker has of one start of a shuffle."""

    read_ahead: ReadAhead
    blocks: ShardFile | None = None
    # This tells the file from that of an earlier worker with the same address.
    name: str = field(default_factory=lambda: secrets.token_hex(8))


class LocalShards:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._loop = asyncio.get_running_loop()
        self._readers = FolderAccess(READERS)
        self._memory = WindowMemory(worker.memory_manager.memory_limit)
        self._by_token: dict[int, _Holdings] = {}
        self._lock = threading.Lock()
        self._answering = asyncio.Semaphore(ANSWERS_AT_ONCE)
        self._checks = PeriodicCallback(self._drop_ended, CHECK_EVERY * 1000)
        worker.handlers["read_shards"] = self._serve

    @classmethod
    def of(cls, worker: Worker) -> LocalShards:
        """Return the worker's one instance. Dask closes it along with the worker."""
        if _NAME not in worker.extensions:
            worker.extensions[_NAME] = cls(worker)
        local: LocalShards = worker.extensions[_NAME]
        return local

    def close(self) -> None:
        self._checks.stop()
        self._readers.close()
        self._by_token.clear()

    # Tasks call these on their own threads.

    def read_ahead(self, token: int) -> ReadAhead:
        return self._holdings(token).read_ahead

    def hold(self, token: int, pieces: Sequence[Frame], size: int) -> tuple[str, int]:
        """Write a block to the scratch folder, and return its file's name and its offset."""
        holdings = self._holdings(token)
        with self._lock:
            if holdings.blocks is None:
                holdings.blocks = ShardFile.in_scratch(self._worker.local_directory)
        return holdings.name, holdings.blocks.append(shards.coalesce(pieces), size)

    def _holdings(self, token: int) -> _Holdings:
        with self._lock:
            if token not in self._by_token:
                read_ahead = ReadAhead(self._worker.local_directory, self._memory, self._run_all)
                self._by_token[token] = _Holdings(read_ahead)
                self._loop.call_soon_threadsafe(self._start_checks)
            return self._by_token[token]

    def _run_all(self, calls: Sequence[Callable[[], None]], nbytes: int) -> None:
        reading = _a_few_at_a_time(lambda call: self._readers.call(call, nbytes), calls)
        asyncio.run_coroutine_threadsafe(reading, self._loop).result()

    # These run on the event loop.

    async def fetch(
        self, token: int, by_holder: Mapping[str, Sequence[Source]]
    ) -> dict[Block, Piece]:
        """Get shards from the workers that have their blocks, of which this may be one."""
        pieces: dict[Block, Piece] = {}

        async def fetch_from(holder: str) -> None:
            sources = by_holder[holder]
            found = await self._fetch_from(holder, token, sources)
            pieces.update(zip((block for block, _ in sources), found, strict=True))

        # In a random order, so that the workers do not all ask the same one first.
        await _a_few_at_a_time(fetch_from, random.sample(list(by_holder), len(by_holder)))
        return pieces

    async def _fetch_from(self, holder: str, token: int, sources: Sequence[Source]) -> Pieces:
        if holder == self._worker.address:
            return await asyncio.to_thread(self._read, token, sources)
        plain = [(tuple(block), slot) for block, slot in sources]
        answer = await self._worker.rpc(holder).read_shards(token=token, sources=plain)
        if "damage" in answer:
            raise Damaged(answer["damage"])
        pieces: Pieces = answer["pieces"]
        return pieces

    async def _serve(self, comm: Comm, token: int, sources: Sequence[tuple[Any, int]]) -> Status:
        wanted = [(Block(*block), slot) for block, slot in sources]
        async with self._answering:
            answer: dict[str, Any]
            try:
                answer = {"pieces": ToPickle(await asyncio.to_thread(self._read, token, wanted))}
            except (OSError, Damaged) as error:
                answer = {"damage": str(error)}
            try:
                await comm.write(answer)
            except OSError as error:  # If that worker still lives, it asks again.
                logger.debug("Lost a worker while sending it shards: %s", error)
        return Status.dont_reply

    def _read(self, token: int, sources: Sequence[Source]) -> Pieces:
        holdings = self._by_token.get(token)
        file = holdings and holdings.blocks
        if not holdings or not file or any(block.path != holdings.name for block, _ in sources):
            raise Damaged(f"the worker at {self._worker.address} no longer has them")
        alike = {block.head_digest: block for block, _ in sources}
        heads = {digest: file.head(block) for digest, block in alike.items()}
        return [(heads[block.head_digest], file.shard(block.span, slot)) for block, slot in sources]

    def _start_checks(self) -> None:
        if self._by_token and not self._checks.is_running():
            self._checks.start()

    async def _drop_ended(self) -> None:
        try:
            ended = await self._worker.scheduler.ended_shuffles(tokens=list(self._by_token))
        except (OSError, RuntimeError) as error:  # The worker is closing, or the next check asks.
            logger.debug("Could not ask which shuffles are over: %s", error)
            return
        for token in ended:
            self._by_token.pop(token, None)
        if not self._by_token:
            self._checks.stop()


async def _a_few_at_a_time(action: Callable[[T], Awaitable[None]], items: Iterable[T]) -> None:
    """Act on all items, until an action fails."""
    untaken = iter(items)

    async def take_turns() -> None:
        for item in untaken:
            await action(item)

    takers = [asyncio.create_task(take_turns()) for _ in range(READERS)]
    try:
        await asyncio.gather(*takers)
    finally:
        for taker in takers:
            taker.cancel()
