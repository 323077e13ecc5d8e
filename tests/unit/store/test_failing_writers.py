"""Each writer of the store survives a bug, and warns again when a disk's fault returns."""

import asyncio
import contextlib
import errno
import threading
from types import SimpleNamespace

import pytest
from harness.waiting import TIMEOUT, wait_until

from elastic_mpi.core.pool.attempts import Place
from elastic_mpi.core.pool.messages import Excerpt, Printed
from elastic_mpi.runtime import recurring
from elastic_mpi.store import handover
from elastic_mpi.store.folder import StateFolder
from elastic_mpi.store.handover import Handover
from elastic_mpi.store.journal import events, pool_log
from elastic_mpi.store.journal.events import FILE_NAME, Journal, read_journal
from elastic_mpi.store.journal.output_log import OutputLog, read_output
from elastic_mpi.store.journal.pool_log import PoolLog
from elastic_mpi.store.results import copies, kept
from elastic_mpi.store.results.copies import CopyStore
from elastic_mpi.store.results.kept import KeptStore, Label


def bug(*_, **__):
    raise ZeroDivisionError


def full_disk(*_, **__):
    raise OSError(errno.ENOSPC, "full")


def run(main):
    asyncio.run(asyncio.wait_for(main, TIMEOUT))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def log(warnings, monkeypatch):
    monkeypatch.setattr(recurring, "CLEAR_AFTER", 0)
    log = PoolLog(Journal(None))
    log.also_warn(warnings.append)
    return log


@pytest.fixture
def replacing(monkeypatch):
    """Replace an attribute for the length of a block."""

    @contextlib.contextmanager
    def replace(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(*arguments)
            yield

    return replace


def test_a_warning_comes_again_only_after_an_hour_without_its_cause(log, warnings, monkeypatch):
    for minute in (0, 40, 80, 120, 181, 182):
        monkeypatch.setattr(pool_log, "time", SimpleNamespace(monotonic=lambda m=minute: 60 * m))
        log.warn("unpicklable", f"at {minute}")
    assert warnings == ["at 0", "at 181"]


def test_a_cleared_warning_comes_again_and_no_other_does(log, warnings):
    for text in ("first", "repeated"):
        log.warn("disk", text)
        log.warn("other", text)
    log.cleared("disk")
    log.cleared("never given")
    for text in ("second", "repeated"):
        log.warn("disk", text)
        log.warn("other", text)
    assert warnings == ["first", "first", "second"]


# Results


@pytest.fixture
def open_store(tmp_path, log):
    def open_store():
        folder = StateFolder.open(tmp_path)
        on_disk = KeptStore(folder, folder.new_run("pool"))
        return CopyStore(on_disk, 10**8, log.warn, cleared=log.cleared)

    return open_store


def add(store, key, size=1000, **meta):
    return store.add(Label("result", key, None, meta), [bytes(size)], size)


def keys_of(store):
    return [copy.label.key for copy in store.earlier]


def test_a_result_that_cannot_be_written_costs_no_other_change(open_store, internal_errors):
    async def main():
        store, lost = open_store(), []
        store.on_lost = lost.append
        writing = asyncio.create_task(store.keep_writing())
        old, relabelled = add(store, "old"), add(store, "relabelled")
        await until(lambda: store.is_on_disk(relabelled))
        store.drop(old)
        store.relabel(relabelled, note=1)
        add(store, "before")
        unwritable = add(store, "unwritable", value=object())
        add(store, "after")
        await until(lambda: lost)
        later = add(store, "later")
        await until(lambda: store.is_on_disk(later))
        assert (lost, store.backlog, store.broken) == ([unwritable], 0, False)
        assert store.is_on_disk(relabelled) and writing.cancel()
        assert keys_of(open_store()) == ["before", "after", "relabelled", "later"]

    run(main())
    assert len(internal_errors.expected()) == 1


def test_a_bug_half_way_through_a_batch_stores_no_result_twice(
    open_store, internal_errors, replacing
):
    calls = []

    def fail_once(*arguments, write=kept._write_at, **options):
        calls.append(None)
        return bug() if len(calls) == 2 else write(*arguments, **options)

    async def main():
        store = open_store()
        for key in "ab":
            add(store, key, kept.LARGE_BYTES)
        with replacing(kept, "_write_at", fail_once):
            await store.close()
        assert keys_of(open_store()) == ["a", "b"]

    run(main())
    assert internal_errors.expected()


def test_a_deletion_that_meets_a_bug_is_made_later(open_store, internal_errors, replacing):
    async def main():
        store = open_store()
        copy = add(store, "a")
        await store.flush()
        store.drop(copy)
        with replacing(KeptStore, "delete", bug):
            await store.flush()
        await store.flush()
        assert not open_store().earlier

    run(main())
    assert internal_errors.expected()


def test_each_lost_result_is_announced_though_the_listener_raises(
    open_store, internal_errors, replacing
):
    async def main():
        store, lost = open_store(), []
        store.on_lost = lambda copy: bug(lost.append(copy))
        added = [add(store, key) for key in "ab"]
        with replacing(KeptStore, "put", full_disk):
            await store.flush()
        assert lost == added

    run(main())
    assert internal_errors.expected()


def test_a_full_disk_is_reported_again_once_it_has_taken_a_result(
    open_store, warnings, replacing, monkeypatch
):
    monkeypatch.setattr(copies, "RETRY_AFTER", 0)

    async def main():
        store = open_store()
        for expected in (1, 2):
            for _ in range(2):
                add(store, "refused")
                with replacing(KeptStore, "put", full_disk):
                    await store.flush()
                await store.flush(sync=True)
            assert len(warnings) == expected
            add(store, "taken")
            await store.flush()

    run(main())


def test_a_stalled_disk_is_reported_again_once_it_has_answered(
    open_store, warnings, replacing, monkeypatch
):
    monkeypatch.setattr(copies, "timeout_for", lambda _: 0.2)
    answer = threading.Event()

    def put_late(*arguments, put=KeptStore.put):
        answer.wait(TIMEOUT)
        return put(*arguments)

    async def main():
        store = open_store()
        writing = asyncio.create_task(store.keep_writing())
        for stalls in (1, 2):
            answer.clear()
            with replacing(KeptStore, "put", put_late):
                add(store, "a")
                await until(lambda: len(warnings) == stalls)  # noqa: B023
            answer.set()
            await until(lambda: not store.backlog)
            add(store, "b")
            await until(lambda: not store.backlog)
        assert writing.cancel()

    run(main())
    assert all("does not answer" in warning for warning in warnings)


# The journal


def test_the_journal_catches_up_after_a_bug(tmp_path, internal_errors, caplog, replacing):
    journal = Journal(tmp_path)
    wait_until((tmp_path / FILE_NAME).exists, "the journal")
    with replacing(events, "_append", bug):
        journal.record("note", level="info", text="first")
        wait_until(lambda: "ZeroDivisionError" in caplog.text, "the report")
    journal.record("note", level="info", text="second")
    wait_until(lambda: len(read_journal(tmp_path / FILE_NAME).notes) == 2, "both notes")
    journal.close()
    assert len(internal_errors.expected()) == 1


def test_the_journal_warns_again_when_the_disk_fills_again(
    tmp_path, caplog, replacing, monkeypatch
):
    monkeypatch.setattr(recurring, "CLEAR_AFTER", 0)
    monkeypatch.setattr(events, "RETRY_EVERY", 0.01)
    journal, path = Journal(tmp_path), tmp_path / FILE_NAME
    wait_until(path.exists, "the journal")
    for count in (1, 2):
        with replacing(events, "_append", full_disk):
            journal.record("note", level="info", text=str(count))
            wait_until(lambda n=count: len(caplog.messages) == n, "the warning")
        wait_until(lambda n=count: len(read_journal(path).notes) == n, "the note")
    journal.close()


# The tasks' output


async def print_to(output, text):
    output.add(Place("a", 0, "node"), Printed((Excerpt(((1, "key"),), text),)))
    await output.after_writing(lambda: None)


@pytest.mark.parametrize(("failure", "reports"), [(bug, 2), (full_disk, 0)])
def test_output_is_stored_again_after_each_failure(
    tmp_path, log, warnings, internal_errors, replacing, failure, reports
):
    async def main():
        output = OutputLog(tmp_path, log.warn, log.cleared)
        for text in "ab":
            with replacing(OutputLog, "_append", failure):
                await print_to(output, "lost")
                await print_to(output, "lost")
            await print_to(output, text)
        await output.close()

    run(main())
    assert [entry.excerpt.text for entry in read_output(tmp_path)] == ["a", "b"]
    assert (len(warnings), len(internal_errors.expected())) == (2, reports)


# The notes for a successor


def notes_in(folder, *subjects):
    successor = Handover(folder, "campaign", pytest.fail)
    successor.load()
    return [successor.take(subject, int, None) for subject in subjects]


def test_a_note_that_cannot_be_described_or_written_costs_no_other(
    tmp_path, log, internal_errors, replacing
):
    def replace(path, *arguments, real=handover.replace_bytes, **options):
        return bug() if path.stem == "late" else real(path, *arguments, **options)

    async def main():
        notes = Handover(tmp_path, "campaign", log.warn)
        notes.note("broken", bug)
        notes.note("late", lambda: 1)
        notes.note("sound", lambda: 2)
        with replacing(handover, "replace_bytes", replace):
            await notes.flush()
        assert notes_in(tmp_path, "broken", "late", "sound") == [None, None, 2]
        await notes.close()
        assert notes_in(tmp_path, "broken", "late", "sound") == [None, 1, 2]

    run(main())
    assert len(internal_errors.expected()) == 2


def test_notes_are_written_once_the_disk_has_room_and_each_refusal_is_reported(
    tmp_path, log, warnings, replacing, monkeypatch
):
    monkeypatch.setattr(handover, "RETRY_AFTER", 0)

    async def main():
        notes = Handover(tmp_path, "campaign", log.warn, cleared=log.cleared)
        for count in (1, 2):
            notes.note("count", lambda n=count: n)
            with replacing(handover, "replace_bytes", full_disk):
                await notes.flush()
            notes.tick()
            await until(lambda n=count: notes_in(tmp_path, "count") == [n])
            await notes.flush()
            assert len(warnings) == count
        await notes.close()

    run(main())
