"""A periodic job that raises is reported, runs again, and stops no other."""

import asyncio

from harness.waiting import TIMEOUT

from elastic_mpi.runtime import periodic
from elastic_mpi.runtime.periodic import Jobs


class Job:
    def __init__(self, fails=False):
        self.fails = fails
        self.runs = 0

    def __call__(self):
        self.runs += 1
        if self.fails:
            raise ZeroDivisionError


def test_a_job_that_raises_is_reported_once_and_stops_no_other(internal_errors, caplog):
    before, broken, after = Job(), Job(fails=True), Job()
    jobs = Jobs(before, broken)
    jobs.add(after)
    for _ in range(3):
        jobs.run()
    assert (before.runs, broken.runs, after.runs) == (3, 3, 3)
    assert len(internal_errors.expected()) == 1
    assert "ZeroDivisionError" in caplog.text


def test_each_job_has_its_own_report_and_a_relapse_gets_a_new_one(internal_errors):
    first, second = Job(fails=True), Job(fails=True)
    jobs = Jobs(first, second)
    jobs.run()
    assert len(internal_errors.expected()) == 2
    for first.fails in (False, True):
        jobs.run()
    assert len(internal_errors.expected()) == 1


def test_a_job_that_keeps_failing_is_reported_again_later(internal_errors, monkeypatch):
    monkeypatch.setattr(periodic, "REPORT_INTERVAL", 0)
    jobs = Jobs(Job(fails=True))
    jobs.run()
    jobs.run()
    assert len(internal_errors.expected()) == 2


def test_repeating_outlives_a_job_that_raises(internal_errors):
    async def main():
        broken = Job(fails=True)
        repeating = asyncio.create_task(Jobs(broken).repeat(0.001))
        while broken.runs < 3 and not repeating.done():
            await asyncio.sleep(0.001)
        assert repeating.cancel()

    asyncio.run(asyncio.wait_for(main(), TIMEOUT))
    assert len(internal_errors.expected()) == 1


def test_a_wake_up_brings_the_next_run_forward_and_leaves_the_loop_free():
    async def main():
        job, wake = Job(), asyncio.Event()
        repeating = asyncio.create_task(Jobs(job, wake.set).repeat(3600, wake))
        while job.runs < 3:
            await asyncio.sleep(0)
        assert repeating.cancel()

    asyncio.run(asyncio.wait_for(main(), TIMEOUT))
