"""The background writer goes on after any error, and leaves nobody waiting."""

import asyncio
import errno
import queue
import threading

import pytest
from harness.waiting import TIMEOUT

from elastic_mpi.runtime import recurring
from elastic_mpi.runtime.atomic import drafted, remove_drafts, replace_bytes
from elastic_mpi.runtime.recurring import RecurringWarning
from elastic_mpi.runtime.writer import BackgroundWriter, Write


def bug(*_):
    raise ZeroDivisionError


def full_disk():
    raise OSError(errno.ENOSPC, "full")


class Owner:
    def __init__(self, timeout=TIMEOUT):
        self.timeout = timeout
        self.steps = []
        self.written = []
        self.errors = []
        self.writer = BackgroundWriter(lambda: self.collect())

    def add(self, value):
        self.steps.append(lambda: self.written.append(value))

    def collect(self):
        steps = self.steps
        self.steps = []
        return Write(steps, self.finish, self.timeout) if steps else None

    def finish(self, error):
        self.errors.append(error and type(error))


@pytest.fixture
def owner():
    owner = Owner()
    yield owner
    owner.writer.close()


@pytest.mark.parametrize(
    ("failing", "written", "error", "reports"),
    [(bug, [1, 2, 3], ZeroDivisionError, 1), (full_disk, [1, 3], OSError, 0)],
)
def test_a_bug_costs_one_step_and_a_refusal_of_the_disk_one_batch(
    owner, internal_errors, failing, written, error, reports
):
    async def main():
        owner.add(1)
        owner.steps.append(failing)
        owner.add(2)
        assert await owner.writer.flush()
        owner.add(3)
        assert await owner.writer.flush()

    asyncio.run(main())
    assert (owner.written, owner.errors) == (written, [error, None])
    assert len(internal_errors.expected()) == reports


@pytest.mark.parametrize("callback", ["collect", "finish"])
def test_it_outlives_a_bug_in_its_owner(owner, internal_errors, monkeypatch, callback):
    async def main():
        with monkeypatch.context() as patch:
            patch.setattr(owner, callback, bug)
            owner.add(1)
            assert await owner.writer.flush()
        owner.add(2)
        assert await owner.writer.flush()

    asyncio.run(main())
    assert owner.written == [1, 2]
    assert len(internal_errors.expected()) == 1


def test_it_outlives_a_thread_that_cannot_start(owner, internal_errors, monkeypatch):
    def refuse(_thread):
        raise RuntimeError("can't start new thread")

    async def main():
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", refuse)
            owner.add(1)
            assert await owner.writer.flush()
        owner.add(2)
        assert await owner.writer.flush()

    asyncio.run(main())
    assert (owner.written, owner.errors) == ([2], [RuntimeError, None])
    assert len(internal_errors.expected()) == 1


def test_a_flush_includes_what_changed_during_the_write_before_it(owner):
    async def main():
        owner.add(1)
        owner.writer.tick()
        owner.add(2)
        owner.writer.tick()
        assert await owner.writer.flush()

    asyncio.run(main())
    assert (owner.written, owner.errors) == ([1, 2], [None, None])


@pytest.mark.parametrize(("stalls_after", "timeout"), [(0.01, TIMEOUT), (TIMEOUT, 0.01)])
def test_a_flush_gives_up_on_a_hung_disk_and_the_writing_goes_on(owner, stalls_after, timeout):
    async def main():
        answer = threading.Event()
        owner.timeout = stalls_after
        owner.steps.append(lambda: answer.wait(TIMEOUT))
        owner.add(1)
        assert not await owner.writer.flush(timeout)
        answer.set()
        while not owner.errors:
            await asyncio.sleep(0.001)

    asyncio.run(asyncio.wait_for(main(), TIMEOUT))
    assert owner.written == [1]


def test_without_a_loop_it_outlives_bugs_and_writes_once_more_as_it_closes(internal_errors):
    calls, finished = [], queue.SimpleQueue()

    def collect():
        calls.append(writer.closed)
        if len(calls) == 1:
            bug()
        return Write([bug] if len(calls) == 2 else [], finished.put)

    writer = BackgroundWriter(collect)
    writer.run_every(0.001, retry_after=3600)
    assert isinstance(finished.get(timeout=TIMEOUT), ZeroDivisionError)
    assert finished.get(timeout=TIMEOUT) is None
    assert writer.close(TIMEOUT) and calls[-1]
    assert len(internal_errors.expected()) == 2


def test_a_warning_comes_again_only_after_its_cause_has_stayed_away(monkeypatch):
    said = []
    warning = RecurringWarning("disk", lambda _, text: said.append(text), said.append)
    warning.give("first")
    warning.clear()
    warning.give("it has only flickered")
    monkeypatch.setattr(recurring, "CLEAR_AFTER", 0)
    warning.give("it has not gone")
    warning.clear()
    warning.give("second")
    assert said == ["first", "disk", "second"]


def test_a_failed_replacement_leaves_the_old_file_and_no_draft(tmp_path, monkeypatch):
    path = tmp_path / "file"
    replace_bytes(path, b"old")
    monkeypatch.setattr("os.fsync", lambda _: full_disk())
    with pytest.raises(OSError, match="full"):
        replace_bytes(path, b"new")
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")
    assert path.stat().st_mode & 0o077 == 0


def test_only_the_drafts_of_the_named_files_are_removed(tmp_path):
    (tmp_path / ".file.backup").touch()
    with drafted(tmp_path / "file", b"", 0o600), drafted(tmp_path / "other", b"", 0o600) as other:
        remove_drafts(tmp_path, "file")
        assert set(tmp_path.iterdir()) == {other, tmp_path / ".file.backup"}
