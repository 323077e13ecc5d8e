import asyncio
import shutil

import pytest

from elastic_mpi.store.folder import StateFolder
from elastic_mpi.store.kept import KeptStore, Label
from elastic_mpi.store.vault import Vault

SIZE = 10_000


class Shelf:
    def __init__(self, path, limit=10**6):
        folder = StateFolder.open(path)
        self.warnings, self.lost = [], []
        store = KeptStore(folder, folder.new_run("pool"))
        self.vault = Vault(store, limit, lambda topic, _: self.warnings.append(topic))
        self.vault.on_lost = self.lost.append

    def add(self, key, **options):
        return self.vault.add(
            Label("result", key, "print", {}), [key.encode() * SIZE], SIZE, **options
        )

    async def value(self, copy):
        return bytes((await self.vault.read([copy]))[copy][0][:1])


@pytest.fixture
def play(tmp_path):
    return lambda story: asyncio.run(story(lambda **options: Shelf(tmp_path / "state", **options)))


def test_a_copy_reads_the_same_before_and_after_it_is_written_and_in_the_next_run(play):
    async def story(open_shelf):
        shelf = open_shelf()
        kept, brief = shelf.add("a"), shelf.add("b")
        assert await shelf.value(kept) == b"a"
        writing = asyncio.create_task(shelf.vault.flush())
        await asyncio.sleep(0)
        shelf.vault.drop(brief)  # while it is being written
        await writing
        assert kept.frames is None and await shelf.value(kept) == b"a"
        await shelf.vault.close()
        later = open_shelf()
        assert [await later.value(copy) for copy in later.vault.earlier] == [b"a"]

    play(story)


def test_what_is_set_aside_makes_room_oldest_first_with_a_warning(play):
    async def story(open_shelf):
        shelf = open_shelf(limit=int(3.5 * SIZE))
        old = [shelf.add(key) for key in "abc"]
        assert shelf.vault.room < SIZE
        for copy in old:
            shelf.vault.set_aside(copy)
        shelf.vault.claim(old[0])
        shelf.add("d")
        assert (shelf.lost, shelf.warnings) == ([old[1]], ["evict"])

    play(story)


def test_a_failed_write_loses_only_what_can_be_recomputed(play, tmp_path):
    async def story(open_shelf):
        shelf = open_shelf()
        result, scattered = shelf.add("a"), shelf.add("b", pinned=True)
        shutil.rmtree(tmp_path / "state")
        await shelf.vault.flush()
        assert (shelf.lost, shelf.warnings) == ([result], ["disk"])
        assert shelf.vault.room < 0 and await shelf.value(scattered) == b"b"

    play(story)
