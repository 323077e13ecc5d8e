"""No single disk error changes the outcome of a takeover, and no coordinator leads on a guess."""

import asyncio
import contextlib
import errno
import itertools
import os
import shutil
import threading

import pytest
from harness.faulty_host import before_each_call, fail
from harness.waiting import wait_until

from elastic_mpi.config.settings import Settings
from elastic_mpi.coordinator import state
from elastic_mpi.coordinator.leader_lease import LeaderLease, TakeoverRequest
from elastic_mpi.coordinator.service import Coordinator
from elastic_mpi.core.failover.standby import Lease
from elastic_mpi.runtime.retries import DiskFault
from elastic_mpi.store.folder import StateFolder
from elastic_mpi.store.handover import Handover
from elastic_mpi.store.journal.events import Journal
from elastic_mpi.store.results import kept
from elastic_mpi.store.results.kept import KeptStore, Label
from elastic_mpi.transport import keys
from elastic_mpi.transport.epochs import EpochClaim, Epochs
from elastic_mpi.transport.scheduler_file import Contact, read_contact, read_stop_marker


def settings_in(folder):
    local = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    return Settings.load(scheduler_file=folder / "scheduler.json", **local)


def leave_a_campaign(folder):
    """Leave a journal, a note, a deleted result, and a live one that has a worker's file."""
    folder.mkdir()
    settings = settings_in(folder)
    lease = LeaderLease(settings, "first")
    with lease.held(None):
        campaign = lease.claim.campaign
        opened = state.open_state(settings, "first", None)
        journal = Journal(opened.run)
        journal.record("pool-started", pool="first", campaign=campaign)
        journal.close()
        name = opened.kept.files.new_name()
        opened.kept.files.path_of(name).touch()
        labels = Label("result", "live", None, {"file": name}), Label("result", "dead", None, {})
        opened.kept.delete(opened.kept.put([(label, [b"value"]) for label in labels])[1:])
        notes = Handover(opened.run.parent / "handover", campaign, pytest.fail)
        notes.note("names", lambda: ["queue"])
        asyncio.run(notes.close())
    return name


def take_over(folder):
    settings = settings_in(folder)
    lease = LeaderLease(settings, "second")
    with lease.held(TakeoverRequest(1, "it was killed")):
        keys.ensure_key()
        opened = state.open_state(settings, "second", lease.claim.campaign)
        notes = Handover(opened.run.parent / "handover", lease.claim.campaign, pytest.fail)
        notes.load()
        lease.publish(Contact("tcp://127.0.0.1:1", pool="second", epoch=2), {})
        published = (folder / "scheduler.json").exists()
    assert published and not (folder / "scheduler.json").exists()
    assert (lease.claim.epoch, lease.predecessor.pool) == (2, "first")
    assert opened.history.pool.pool == "first"
    assert [entry.label.key for entry in opened.kept.earlier] == ["live"]
    assert notes.take("names", list[str], []) == ["queue"]


def refuse_links(monkeypatch, number):
    monkeypatch.setattr(os, "link", lambda *_: fail(number))


@pytest.mark.parametrize("has_links", [True, False])
def test_whichever_call_of_a_takeover_fails_nothing_is_lost(tmp_path, monkeypatch, has_links):
    def fail_once(_event, path, _arguments):
        is_ours = threading.current_thread() is threading.main_thread() and str(tmp_path) in path
        if is_ours and next(calls) == failing:
            fail(errno.EIO)

    if not has_links:
        refuse_links(monkeypatch, errno.EOPNOTSUPP)
    name = leave_a_campaign(tmp_path / "left")
    for failing in itertools.count():
        calls = itertools.count()
        folder = shutil.copytree(tmp_path / "left", tmp_path / str(failing))
        keys.key_path().unlink(missing_ok=True)
        with before_each_call(fail_once):
            take_over(folder)
        assert (folder / "scheduler.json.state" / "runs" / name).exists()
        if next(calls) <= failing:
            break
    assert failing > 30


def test_the_files_of_an_unreadable_segment_stay_for_the_next_coordinator(tmp_path, monkeypatch):
    name = leave_a_campaign(tmp_path / "left")
    folder = StateFolder.open(tmp_path / "left" / "scheduler.json.state")
    monkeypatch.setattr(kept, "OPEN_TIMEOUT", 0)
    with before_each_call(lambda _, path, __: path.endswith(".seg") and fail(errno.EIO)):
        assert KeptStore(folder, folder.new_run("second")).earlier == []
    store = KeptStore(folder, folder.new_run("third"))
    assert [entry.label.key for entry in store.earlier] == ["live"]
    assert store.files.path_of(name).exists()


def test_no_coordinator_starts_without_a_state_folder_that_only_fails_for_now(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(state, "OPEN_TIMEOUT", 0)
    failing = before_each_call(lambda _, path, __: ".state" in path and fail(errno.EIO))
    with failing, pytest.raises(DiskFault, match="Input/output error"):
        state.open_state(settings_in(tmp_path), "pool", None)


@pytest.mark.parametrize("number", [errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL, errno.EMLINK])
def test_a_coordinator_starts_without_hard_links(tmp_path, monkeypatch, number):
    async def live():
        coordinator = Coordinator(settings_in(tmp_path))
        await coordinator.start()
        published = read_contact(tmp_path / "scheduler.json")
        await coordinator.stop("the test is over")
        return published

    refuse_links(monkeypatch, number)
    assert asyncio.run(live()).key_id == keys.key_id(keys.read_key())


def test_a_claim_that_was_cut_short_does_not_end_the_campaign(tmp_path):
    epochs = Epochs(tmp_path / "scheduler.json")
    epochs.take(EpochClaim(1, "first", "campaign", settings={"resume": "true"}))
    epochs.begin_lease(1, Lease(beat=1))
    (epochs.folder / "2").touch()
    lease = LeaderLease(settings_in(tmp_path), "third")
    with lease.held(TakeoverRequest(2, "it did not start")):
        assert (lease.claim.campaign, lease.predecessor.settings) == (
            "campaign",
            {"resume": "true"},
        )


def unreadable_epochs():
    return before_each_call(lambda _, path, __: ".epochs" in path and fail(errno.EIO))


def test_a_coordinator_that_cannot_read_the_epochs_does_not_claim_to_lead(tmp_path):
    lease = LeaderLease(settings_in(tmp_path), "pool")
    with lease.held(None):
        with unreadable_epochs():
            with pytest.raises(OSError, match="Input/output"):
                lease.holds()
            with pytest.raises(OSError, match="Input/output"):
                asyncio.run(lease.still_holds(1))
        assert lease.holds()


def test_a_stop_is_put_off_until_the_epochs_show_who_is_in_charge(tmp_path):
    path = tmp_path / "scheduler.json"

    async def main():
        coordinator = Coordinator(settings_in(tmp_path))
        await coordinator.start()
        with unreadable_epochs():
            stopping = asyncio.create_task(coordinator.stop("the test is over"))
            await asyncio.wait([stopping], timeout=0.5)
            assert not read_stop_marker(path)
        await stopping

    asyncio.run(main())
    assert read_stop_marker(path)


def test_a_resting_coordinator_learns_of_its_successor_by_itself(tmp_path):
    first, second = (LeaderLease(settings_in(tmp_path), name) for name in ("first", "second"))
    with first.held(None):
        first.note(rest=0.5)
        with second.held(TakeoverRequest(1, "it was cut off")):
            assert wait_until(lambda: first.deposed_by, "the news").pool == "second"


def test_of_two_pools_that_got_one_epoch_after_a_deletion_the_earlier_ends(tmp_path):
    path = tmp_path / "scheduler.json"
    first, second = (LeaderLease(settings_in(tmp_path), name) for name in ("first", "second"))

    def others_fail(*_):
        if threading.current_thread() is not threading.main_thread():
            fail(errno.EIO)

    with first.held(None), contextlib.ExitStack() as stack:
        first.publish(Contact("tcp://127.0.0.1:1", pool="first", epoch=1), {})
        with before_each_call(others_fail):
            shutil.rmtree(Epochs(path).folder)
            path.unlink()
            stack.enter_context(second.held(TakeoverRequest(0, "there was none")))
            second.publish(Contact("tcp://127.0.0.1:2", pool="second", epoch=1), {})
        assert wait_until(lambda: first.deposed_by, "the news").pool == "second"
        assert read_contact(path).pool == "second"
