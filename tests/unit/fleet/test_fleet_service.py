"""The fleet's service outlives its own bugs, and a log that cannot be read."""

import asyncio
import contextlib
import errno
import threading
from types import SimpleNamespace

from harness.waiting import TIMEOUT

from elastic_mpi.config.settings import Settings
from elastic_mpi.core.fleet.backlog import Backlog
from elastic_mpi.core.fleet.jobs import Listing, Phase
from elastic_mpi.fleet import notices, service
from elastic_mpi.fleet.backend import Tempo
from elastic_mpi.fleet.service import FleetService


class FailingJobs:
    """A back end on which every job ends before it has joined."""

    tempo = Tempo(0, 0, 0, 0, 0, 0)

    def __init__(self, log):
        self.log = str(log)
        self.tickets = []

    async def submit(self, script, ticket, excluded_hosts):
        self.tickets.append(ticket)
        return ticket

    async def query(self, expected):
        return [Listing(job, Phase.ENDED, job, log=self.log) for job in expected]


async def in_charge():
    return True


async def why_it_pauses(tmp_path, monkeypatch, backlog=Backlog, in_charge=in_charge):
    backend = FailingJobs(tmp_path / "job.txt")
    monkeypatch.setattr(service, "_choose_backend", lambda *_: backend)
    settings = Settings.load(sbatch="job.sh", sections="1:2", scheduler_file=tmp_path / "pool")
    pool = SimpleNamespace(sections=list, banned_hosts=list, backlog=backlog)
    journal = SimpleNamespace(record=lambda *_, **__: None)
    fleet = FleetService(settings, pool, journal, None, local=False, in_charge=in_charge)
    running = asyncio.create_task(fleet.run())
    async with asyncio.timeout(TIMEOUT):
        while not fleet.paused:
            await asyncio.sleep(0)
    cause = fleet.paused
    running.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await running
    await fleet.close(cancel_jobs=False)
    return cause


def test_a_bug_in_counting_the_backlog_stops_no_submission(tmp_path, monkeypatch, internal_errors):
    (tmp_path / "job.txt").write_text("module not found\n")
    cause = asyncio.run(why_it_pauses(tmp_path, monkeypatch, backlog=lambda: 1 / 0))
    assert cause.endswith("module not found")
    assert len(internal_errors.expected()) == 1


def test_a_submission_is_put_off_while_the_epochs_cannot_be_read(tmp_path, monkeypatch):
    asked = []

    async def unknown_at_first():
        asked.append(True)
        if len(asked) < 10:
            raise OSError(errno.EIO, "Input/output error")
        return True

    (tmp_path / "job.txt").write_text("module not found\n")
    monkeypatch.setattr("elastic_mpi.core.fleet.policy.REFUSAL_RETRY", 0)
    cause = asyncio.run(why_it_pauses(tmp_path, monkeypatch, in_charge=unknown_at_first))
    assert cause.endswith("module not found")


def test_failed_starts_are_reported_while_their_logs_hang(tmp_path, monkeypatch):
    answer = threading.Event()
    monkeypatch.setattr(notices, "last_bytes", lambda *_: answer.wait(TIMEOUT) and b"")
    monkeypatch.setattr(service, "LOG_TIMEOUT", 0.1)
    try:
        cause = asyncio.run(why_it_pauses(tmp_path, monkeypatch))
    finally:
        answer.set()
    assert cause.endswith("job.txt cannot be read: the disk does not answer.")
