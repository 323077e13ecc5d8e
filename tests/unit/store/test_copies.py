import asyncio
import errno
import os
import shutil
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from elastic_mpi.store.folder import StateFolder
from elastic_mpi.store.results import copies, files, spares, values
from elastic_mpi.store.results.copies import RETRY_AFTER, CopyStore
from elastic_mpi.store.results.kept import KeptStore, Label
from elastic_mpi.store.results.spares import Tier

SIZE = 10_000


class Folder:
    def __init__(self, path, limit=10**6):
        folder = StateFolder.open(path)
        self.warnings, self.lost = [], []
        store = KeptStore(folder, folder.new_run("pool"))
        self.store = CopyStore(store, limit, lambda topic, _: self.warnings.append(topic))
        self.store.on_lost = self.lost.append

    def add(self, key, **options):
        return self.store.add(
            Label("result", key, "print", {}), [key.encode() * SIZE], SIZE, **options
        )

    def write(self, key):
        """Write a large result to a file of its own, as a worker does."""
        label = Label("result", key, "print", {})
        space = self.store.reserve(values.file_size(key, SIZE))
        path = self.store.path_of(space)
        values.write(path, key, lambda sink: sink.write(key.encode() * SIZE) or ())
        assert self.store.path_of(space).stat().st_size <= space.size
        return label, space

    async def value(self, copy):
        return bytes((await self.store.read([copy], 10))[copy][0][:1])


@pytest.fixture
def play(tmp_path):
    return lambda story: asyncio.run(story(lambda **options: Folder(tmp_path / "state", **options)))


def test_a_copy_reads_the_same_before_and_after_it_is_written_and_in_the_next_run(play):
    async def story(open_folder):
        folder = open_folder()
        kept, brief = folder.add("a"), folder.add("b")
        assert await folder.value(kept) == b"a"
        writing = asyncio.create_task(folder.store.flush())
        await asyncio.sleep(0)
        folder.store.drop(brief)  # It is being written.
        await writing
        assert kept.frames is None and await folder.value(kept) == b"a"
        await folder.store.close()
        later = open_folder()
        assert [await later.value(copy) for copy in later.store.earlier] == [b"a"]

    play(story)


def test_what_is_set_aside_makes_room_oldest_first_with_a_warning(play):
    async def story(open_folder):
        folder = open_folder(limit=int(3.5 * SIZE))
        old = [folder.add(key) for key in "abc"]
        assert folder.store.room < SIZE
        for copy in old:
            folder.store.mark_spare(copy)
        folder.store.unmark_spare(old[0])
        folder.add("d")
        assert (folder.lost, folder.warnings) == ([old[1]], ["evict"])

    play(story)


def test_the_least_useful_spares_make_room_first_and_silently(play):
    async def story(open_folder):
        folder = open_folder(limit=int(4.5 * SIZE))
        old = {tier: folder.add("a") for tier in reversed(Tier)}
        for tier, copy in old.items():
            folder.store.mark_spare(copy, tier)
        for key in "bcd":
            folder.add(key)
        assert folder.lost == [old[Tier.OUTDATED], old[Tier.INNER], old[Tier.DROPPED]]
        assert folder.warnings == []

    play(story)


@pytest.mark.parametrize(("bound", "value"), [("MAX_DROPPED", 2), ("MAX_DROPPED_BYTES", 25_000)])
def test_dropped_results_have_bounds_of_their_own(play, monkeypatch, bound, value):
    async def story(open_folder):
        folder = open_folder()
        wanted, *dropped = (folder.add(key) for key in "abcde")
        folder.store.mark_spare(wanted)
        for copy in dropped:
            folder.store.mark_spare(copy, Tier.DROPPED)
        assert folder.lost == dropped[:2]

    monkeypatch.setattr(spares, bound, value)
    play(story)


def test_a_failed_write_loses_only_what_can_be_recomputed(play, tmp_path):
    async def story(open_folder):
        folder = open_folder()
        result, scattered = folder.add("a"), folder.add("b", pinned=True)
        shutil.rmtree(tmp_path / "state")
        await folder.store.flush()
        assert (folder.lost, folder.warnings) == ([result], ["disk"])
        assert folder.store.room < 0 and await folder.value(scattered) == b"b"

    play(story)


def test_a_workers_file_counts_from_its_grant_and_only_an_accepted_one_is_found_again(
    play, tmp_path
):
    async def story(open_folder):
        killed = open_folder(limit=int(2.5 * SIZE))
        killed.store.add_file(*killed.write("a"))
        killed.write("b")
        assert killed.store.reserve(SIZE) is None
        await killed.store.flush()
        later = open_folder()
        assert [await later.value(copy) for copy in later.store.earlier] == [b"a"]
        assert SIZE < later.store.used < 2 * SIZE and len(list(tmp_path.rglob("*.dat"))) == 1
        later.store.drop(*later.store.earlier)
        await later.store.close()
        assert not list(tmp_path.rglob("kept"))

    play(story)


def test_what_a_thawed_worker_writes_is_collected(play, tmp_path, monkeypatch):
    async def story(open_folder):
        folder = open_folder()
        (_, void), (_, granted) = folder.write("a"), folder.write("b")
        folder.store.release_space(void)
        await folder.store.flush()
        folder.store.path_of(void).touch()
        monkeypatch.setattr(copies, "SYNC_EVERY", 0)
        writing = asyncio.ensure_future(folder.store.keep_writing())
        await asyncio.sleep(0)
        await folder.store.flush()
        writing.cancel()
        assert list(tmp_path.rglob("*.dat")) == [folder.store.path_of(granted)]

    play(story)


def test_a_copy_stays_on_disk_until_the_one_that_replaces_it_is_there(play, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "full")

    async def story(open_folder):
        folder = open_folder()
        copy = folder.add("a", pinned=True)
        await folder.store.flush()
        with monkeypatch.context() as patch:
            patch.setattr(KeptStore, "put", full)
            for key in "bc":
                copy = folder.add(key, pinned=True, replaces=copy)
                await folder.store.flush()
        await folder.store.flush()
        assert await folder.value(copy) == b"c"
        later = open_folder()
        assert [await later.value(copy) for copy in later.store.earlier] == [b"a"]

    play(story)


STEPS = [(KeptStore, "put"), (KeptStore, "delete"), (files.WorkerFiles, "remove")]


@pytest.mark.parametrize("step", STEPS)
def test_a_kill_at_any_step_leaves_a_copy_or_the_one_that_made_it_needless(
    play, monkeypatch, step, internal_errors, caplog
):
    class Killed(Exception):
        pass

    def kill(*_):
        for later_step in STEPS:  # Nothing runs after a kill.
            patch.setattr(*later_step, kill)
        raise Killed

    async def story(open_folder):
        folder = open_folder()
        checkpoint = folder.store.add_file(*folder.write("a"))
        await folder.store.flush()
        folder.store.add_file(*folder.write("b"))
        folder.store.drop(checkpoint)
        patch.setattr(*step, kill)
        await folder.store.flush()
        assert "Killed" in caplog.text
        assert internal_errors.expected()
        patch.undo()
        later = open_folder()
        assert {await later.value(copy) for copy in later.store.earlier} & {b"a", b"b"}

    with monkeypatch.context() as patch:
        play(story)


def test_a_full_disk_gets_its_room_before_the_write(play, monkeypatch, tmp_path):
    def put_if_empty(*arguments, put=KeptStore.put):
        if list(tmp_path.rglob("*.dat")):
            raise OSError(errno.ENOSPC, "full")
        return put(*arguments)

    async def story(open_folder):
        folder = open_folder()
        folder.store.release_space(folder.write("a")[1])
        monkeypatch.setattr(KeptStore, "put", put_if_empty)
        copy = folder.add("b")
        await folder.store.flush()
        assert folder.store.is_on_disk(copy) and not folder.warnings

    play(story)


def test_a_run_that_starts_on_a_full_disk_reads_earlier_copies_and_writes_later(play, monkeypatch):
    def no_room(path, *_):
        raise OSError(errno.EEXIST if os.path.exists(path) else errno.ENOSPC, "full")

    async def story(open_folder):
        first = open_folder()
        first.add("a")
        await first.store.close()
        with monkeypatch.context() as patch:
            patch.setattr(os, "mkdir", no_room)
            second = open_folder()
            assert [await second.value(copy) for copy in second.store.earlier] == [b"a"]
            assert second.warnings == ["disk"] and second.store.reserve(SIZE) is None
        later = time.monotonic() + RETRY_AFTER
        monkeypatch.setattr(
            "elastic_mpi.store.results.copies.time", SimpleNamespace(monotonic=lambda: later)
        )
        second.add("b")
        await second.store.close()
        third = open_folder()
        assert [await third.value(copy) for copy in third.store.earlier] == [b"a", b"b"]

    play(story)


def test_an_error_that_passes_is_no_damage(play, monkeypatch):
    errors, read = [OSError(errno.ESTALE, "stale")], KeptStore.read

    def read_at_second_try(*arguments):
        if errors:
            raise errors.pop()
        return read(*arguments)

    async def story(open_folder):
        folder = open_folder()
        copy = folder.add("a")
        await folder.store.flush()
        monkeypatch.setattr(KeptStore, "read", read_at_second_try)
        assert await folder.value(copy) == b"a" and not errors and not folder.lost

    play(story)


def test_changes_wait_while_it_is_not_known_who_is_in_charge(tmp_path, monkeypatch):
    def in_charge():
        if errors:
            raise errors.pop()
        return True

    async def story():
        folder = StateFolder.open(tmp_path)
        store = CopyStore(KeptStore(folder, folder.new_run("a")), 10**6, pytest.fail, in_charge)
        old = store.add(Label("result", "old", None, {}), [b"old"], 3)
        await store.flush()
        errors.append(OSError(errno.EIO, "the epochs cannot be read"))
        new = store.add(Label("result", "new", None, {}), [b"new"], 3)
        store.drop(old)
        await store.flush()
        assert not store.is_on_disk(new) and keys_on_disk(folder) == ["old"]
        await store.flush()
        assert store.is_on_disk(new) and keys_on_disk(folder) == ["new"] and not store.backlog

    def keys_on_disk(folder):
        return [entry.label.key for entry in KeptStore(folder, folder.new_run("b")).earlier]

    errors = []
    monkeypatch.setattr(copies, "ASK_AGAIN_AFTER", 0)
    asyncio.run(story())


def test_segments_and_tombstones_are_spread_over_subfolders(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "FILES_IN_A_FOLDER", 2)
    monkeypatch.setattr("elastic_mpi.store.results.kept.SEGMENT_BYTES", 1)
    folder = StateFolder.open(tmp_path)
    first = KeptStore(folder, folder.new_run("first"))
    for number in range(9):
        pair = [(Label("result", f"{kind}{number}", None, {}), [b"value"]) for kind in "ab"]
        first.delete(first.put(pair)[:1])
    assert max(Counter(path.parent for path in tmp_path.rglob("0*.*")).values()) == 4
    second = KeptStore(folder, folder.new_run("second"))
    assert [entry.label.key for entry in second.earlier] == [f"b{number}" for number in range(9)]
    second.delete(second.earlier)
    second.close()
    assert not list(tmp_path.rglob("kept"))
