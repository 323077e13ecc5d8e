"""A coordinator outlives a disk that hangs, its own bugs, and peers of another release."""

import asyncio
import contextlib
import errno
import os
import subprocess
import threading

import pytest
from harness.background import in_background
from harness.waiting import TIMEOUT, wait_until

from elastic_mpi.config.settings import Settings
from elastic_mpi.coordinator import service
from elastic_mpi.coordinator.control_plane import ControlPlane
from elastic_mpi.coordinator.leader_lease import LeaderLease
from elastic_mpi.coordinator.service import Coordinator
from elastic_mpi.coordinator.standby import Standby
from elastic_mpi.core.pool.messages import Beat, Reply
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.fleet.slurm import Slurm
from elastic_mpi.runtime import recurring
from elastic_mpi.runtime.periodic import INTERNAL_ERROR
from elastic_mpi.store.journal.events import Journal
from elastic_mpi.transport import codec, keys, scheduler_file
from elastic_mpi.transport.control import ControlClient, ControlServer, request
from elastic_mpi.transport.epochs import Epochs
from elastic_mpi.transport.scheduler_file import Contact


@pytest.fixture
def settings(tmp_path):
    local = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    return Settings.load(scheduler_file=tmp_path / "scheduler.json", **local)


class Hang:
    """Makes a function wait until a coroutine lets it go, which a blocked loop could not do."""

    def __init__(self, monkeypatch, owner, name):
        self.reached, self.released = threading.Event(), threading.Event()
        real = getattr(owner, name)

        def hang(*arguments, **options):
            assert threading.current_thread() is not threading.main_thread(), "it is on the loop"
            self.reached.set()
            self.released.wait(TIMEOUT)
            return real(*arguments, **options)

        monkeypatch.setattr(owner, name, hang)

    async def release_when_reached(self):
        await until(self.reached.is_set)
        self.released.set()


async def until(condition):
    async with asyncio.timeout(TIMEOUT):
        while not condition():
            await asyncio.sleep(0.002)


@pytest.mark.parametrize(
    "call",
    [
        (Epochs, "take"),
        (keys, "ensure_key"),
        (scheduler_file, "write_contact"),
        (scheduler_file, "write_stop_marker"),
        (scheduler_file, "remove_contact"),
        (Journal, "close"),
    ],
    ids=lambda call: call[1],
)
def test_the_loop_runs_while_a_disk_call_hangs(settings, monkeypatch, call):
    async def live():
        coordinator = Coordinator(settings)
        await coordinator.start()
        await coordinator.stop("the test is over")

    async def main():
        await asyncio.gather(live(), Hang(monkeypatch, *call).release_when_reached())

    asyncio.run(main())
    assert scheduler_file.read_stop_marker(settings.scheduler_file)
    assert not settings.scheduler_file.exists()


def test_a_pool_stops_though_its_stop_marker_cannot_be_written(settings, monkeypatch, caplog):
    monkeypatch.setattr(service, "DISK_TIMEOUT", 0.2)
    hang = Hang(monkeypatch, scheduler_file, "write_stop_marker")

    async def main():
        coordinator = Coordinator(settings)
        await coordinator.start()
        await coordinator.stop("the test is over")
        assert not scheduler_file.read_stop_marker(settings.scheduler_file)
        await hang.release_when_reached()
        await until(lambda: scheduler_file.read_stop_marker(settings.scheduler_file))

    asyncio.run(main())
    assert "will not know that the pool has ended: the disk does not answer" in caplog.text


def test_a_coordinator_that_has_hung_up_shows_that_it_lives_while_it_saves(settings, monkeypatch):
    epochs = Epochs(settings.scheduler_file)
    hang = Hang(monkeypatch, Journal, "close")

    async def main():
        coordinator = Coordinator(settings)
        await coordinator.start()
        await until(lambda: epochs.lease(1).rest)
        leaving = asyncio.create_task(coordinator.hand_over("the test is over"))
        await until(hang.reached.is_set)
        beat = epochs.lease(1).beat
        await until(lambda: epochs.lease(1).beat > beat)
        lease = epochs.lease(1)
        hang.released.set()
        await leaving
        assert (lease.rest, lease.ended) == (0, None)

    asyncio.run(main())


def test_a_stop_that_comes_as_the_file_is_published_ends_the_pool_in_order(settings, monkeypatch):
    def write_and_get_stopped(path, contact, identity, write=scheduler_file.write_contact):
        write(path, contact, identity)
        request(contact, "stop", timeout=TIMEOUT)

    async def main():
        coordinator = Coordinator(settings)
        await coordinator.start()
        await asyncio.wait_for(coordinator.finished(), TIMEOUT)

    monkeypatch.setattr(scheduler_file, "write_contact", write_and_get_stopped)
    asyncio.run(main())
    assert scheduler_file.read_stop_marker(settings.scheduler_file)
    assert not settings.scheduler_file.exists()


def test_the_loop_runs_while_a_slurm_command_cannot_start(monkeypatch, stand_in, settings):
    async def main():
        hang = Hang(monkeypatch, subprocess, "Popen")
        await asyncio.gather(Slurm(settings).cancel(["1"]), hang.release_when_reached())

    stand_in("scancel", "exit 0")
    asyncio.run(main())


def test_the_lease_is_renewed_after_a_bug_and_each_outage_gets_a_warning(
    settings, monkeypatch, caplog, internal_errors
):
    errors, renew = [], Epochs.renew

    def renew_or_fail(*arguments):
        if errors:
            raise errors.pop()
        renew(*arguments)

    monkeypatch.setattr(recurring, "CLEAR_AFTER", 0)
    monkeypatch.setattr(Epochs, "renew", renew_or_fail)
    epochs, outage = Epochs(settings.scheduler_file), [OSError(errno.EIO, "broken")] * 2
    with LeaderLease(settings, "pool").held(None):
        for failures in ([ZeroDivisionError()], outage, outage):
            errors.extend(failures)
            wait_until(lambda: not errors, "the failures")
            beat = epochs.lease(1).beat
            wait_until(lambda before=beat: epochs.lease(1).beat > before, "a renewal")
    assert epochs.lease(1).ended == "left"
    assert caplog.text.count("Standbys may take this coordinator for dead") == 2
    assert internal_errors.expected() and caplog.messages.count(INTERNAL_ERROR) == 1


def test_a_message_that_meets_a_bug_costs_no_other(internal_errors, caplog):
    class Listener(list):
        def heard(self, peer, message):
            self.append(1 / message.probe)

    async def main():
        key, plane, listener = keys.ensure_key(), ControlPlane(), Listener()
        address = plane.open(ControlServer("127.0.0.1", key), listener, None)
        with contextlib.closing(plane), contextlib.closing(ControlClient(address, key)) as rank:
            for probe in (0, 1, 0, 2):
                rank.send(Beat(probe))
            await until(lambda: listener == [1, 0.5])

    asyncio.run(main())
    assert internal_errors.expected() and caplog.messages.count(INTERNAL_ERROR) == 1


def stand_by(settings, _contact):
    wake, other_end = os.pipe()
    try:
        Standby(settings, None, ends_at=10**9, queued_at=0).wait(wake, lambda: False)
    finally:
        os.close(wake)
        os.close(other_end)


def command(_settings, contact):
    request(contact, "status", timeout=TIMEOUT)


@pytest.mark.parametrize("peer", [stand_by, command])
def test_a_peer_of_another_release_ends_with_one_refusal(settings, monkeypatch, peer):
    def encode(message, real=codec.encode):
        """Answer as the last release would."""
        data = real(message)
        return b"\x00\x02" + data[2:] if isinstance(message, Reply) else data

    monkeypatch.setattr(codec, "encode", encode)
    lease = LeaderLease(settings, "pool")
    server = ControlServer("127.0.0.1", keys.ensure_key())
    with contextlib.closing(server), lease.held(None):
        lease.publish(contact := Contact(server.address, server.address, "pool", epoch=1), {})
        asking = in_background(lambda: peer(settings, contact))
        sender, _ = wait_until(server.receive, "the peer")[0]
        server.send(sender, Reply(error="refused"))
        with pytest.raises(ElasticMPIError, match=r"protocol 2, .* has 3\. Use the same release"):
            asking.result(TIMEOUT)
        assert lease.holds()
