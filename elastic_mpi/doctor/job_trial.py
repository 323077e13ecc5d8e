"""Submits a job script once to a pool of its own and watches the job, for `doctor --sbatch`."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import logging
import math
import os
import re
import secrets
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

from distributed import Client, wait

from elastic_mpi.config.settings import Settings
from elastic_mpi.config.units import format_duration
from elastic_mpi.coordinator.service import Coordinator
from elastic_mpi.core.fleet.jobs import Listing, Phase
from elastic_mpi.core.history.records import SectionRecord
from elastic_mpi.doctor import job_findings, job_probe
from elastic_mpi.doctor.job_probe import off_loop
from elastic_mpi.doctor.speed import MARKER_FILE
from elastic_mpi.engine.comm.network import security_for
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.fleet.backend import BackendError, NoAnswer
from elastic_mpi.fleet.slurm import Slurm
from elastic_mpi.site.checks import surroundings
from elastic_mpi.site.checks.obstacles import coordinator_problems, nearest_existing
from elastic_mpi.site.checks.surroundings import Finding, Level
from elastic_mpi.site.processes.environment import TRIAL_FILE
from elastic_mpi.site.processes.signals import ENDINGS

logger = logging.getLogger(__name__)

RANK_DEATH_TIMEOUT = 70.0  # NFS can hide the scheduler file from the ranks for a minute.
PROBE_TIMEOUT = 120.0
WARNING_TIMEOUT = 10.0
WORK_AFTER_WARNING = 3.0  # No launcher waits this long between its own SIGTERM and SIGKILL.
END_TIMEOUT = 30.0
_PREFIX = "elastic-mpi-doctor-"


def try_job(settings: Settings, script: Path) -> list[Finding]:
    """Try a job script with a temporary scheduler file and state folder, beside the user's own."""
    assert settings.scheduler_file is not None  # The flag has a default.
    state = nearest_existing(settings.state_dir or settings.scheduler_file.parent)
    with contextlib.ExitStack() as stack:
        try:
            folder, state_dir = (
                Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=_PREFIX, dir=at)))
                for at in (settings.scheduler_file.parent, state)
            )
        except OSError as error:
            raise ElasticMPIError(
                f"Cannot make a folder in {os.path.dirname(error.filename)}: {error.strerror}. "
                "Check --scheduler-file and --state-dir."
            ) from None
        own = dataclasses.replace(
            settings,
            scheduler_file=folder / "scheduler.json",
            state_dir=state_dir,
            sbatch=(script,),
            death_timeout=min(RANK_DEATH_TIMEOUT, settings.join_timeout),
            dashboard=False,
            dashboard_address="127.0.0.1:0",
            standby=False,
        )
        if problems := coordinator_problems(own):
            raise ElasticMPIError("\n".join(problems))
        try:
            return asyncio.run(_JobTrial(own, script, settings.scheduler_file).run())
        except asyncio.CancelledError:
            raise KeyboardInterrupt from None


class _JobTrial:
    """One job of the script, and the coordinator that it should join."""

    def __init__(self, settings: Settings, script: Path, users_file: Path) -> None:
        self._settings = settings
        self._script = script
        self._users_file = users_file
        self._slurm = Slurm(settings, {TRIAL_FILE: str(settings.scheduler_file)})
        self._slurm.check()
        self._coordinator = Coordinator(dataclasses.replace(settings, sbatch=None, sections=None))
        self._ticket = f"doctor.{secrets.token_hex(4)}"
        self._submission: asyncio.Future[str] | None = None
        self._job = Listing("", Phase.QUEUED)
        self._began_at = time.monotonic()
        self._query_at = 0.0

    async def run(self) -> list[Finding]:
        trial = asyncio.current_task()
        assert trial is not None
        for number in ENDINGS:
            asyncio.get_running_loop().add_signal_handler(number, _cancel_once, trial)
        await self._coordinator.start()
        try:
            findings = [finding async for finding in self._findings()]
        finally:
            await self._coordinator.stop("the doctor has finished")
            await self._cancel_job()
        return findings + await off_loop(lambda: self._remove_or_name_log(findings))

    async def _findings(self) -> AsyncIterator[Finding]:
        self._submission = asyncio.ensure_future(self._slurm.submit(self._script, self._ticket, ()))
        try:
            self._job = Listing(await asyncio.shield(self._submission), Phase.QUEUED)
        except BackendError as error:
            fix = "Mend its #SBATCH lines until `sbatch --test-only` accepts it."
            fix = "Try again when Slurm answers." if isinstance(error, NoAnswer) else fix
            yield Finding("job", Level.PROBLEM, f"sbatch has not taken it: {error}.", fix)
            return
        if trouble := await self._wait_for_workers():
            what = f"Job {self._job.id} {trouble}"
            diagnosis = job_findings.diagnose_failed_join(
                what, self._job.log, self._users_file.parent
            )
            for finding in await off_loop(lambda: list(diagnosis)):
                yield finding
            return
        address = self._coordinator.contact.address
        security = await off_loop(lambda: security_for(self._settings))
        async with Client(address, asynchronous=True, security=security) as client:
            try:
                async with asyncio.timeout(PROBE_TIMEOUT):
                    findings = await self._probe_workers(client)
            except OSError as error:
                text = f"The coordinator cannot reach the workers: {str(error) or 'no answer'}."
                fix = "Give the script the same --interface, and an open --worker-port range."
                yield Finding("coordinator", Level.PROBLEM, text, fix)
                return
            for finding in [*findings, await self._rehearse_warning(client)]:
                yield finding

    @property
    def _section(self) -> SectionRecord | None:
        return next(iter(self._coordinator.journal.history.sections.values()), None)

    async def _wait_for_workers(self) -> str | None:
        """Wait until all workers have joined, or else return what the job did instead."""
        logged = None
        deadline = math.inf
        while not ((section := self._section) and section.workers >= max(1, section.size)):
            await self._poll_job()
            job = self._job
            now = time.monotonic()
            if section and section.state == "failed":
                return f"could not start its workers: {section.reason}"
            if job.phase is Phase.ENDED:
                return f"{job.cause or job.detail or 'ended'} before it joined"
            if job.phase is Phase.STUCK:
                return f"is held in the queue: {job.detail}"
            if now > deadline:
                limit = format_duration(self._settings.join_timeout)
                return f"ran, but did not join within {limit} (--join-timeout)"
            runs = job.phase is not Phase.QUEUED
            deadline = min(deadline, now + self._settings.join_timeout) if runs else math.inf
            waits = f"waits in the queue ({job.detail or 'no reason given yet'})"
            news = "runs, and has yet to join" if runs else waits
            if news != logged:
                logged = news
                logger.info("Job %s %s. Ctrl-C cancels it.", job.id, news)
        return None

    async def _poll_job(self) -> None:
        """Sleep briefly, then ask Slurm about the job if that is due. Queries grow rarer."""
        await asyncio.sleep(0.1)
        now = time.monotonic()
        if now < self._query_at:
            return
        pause = max(1.0, (now - self._began_at) / 20)
        self._query_at = now + min(pause, self._slurm.tempo.query_slowest)
        try:
            listings = await self._slurm.query([self._job.id] if self._job.id else [])
        except BackendError as error:
            logger.warning("Slurm does not answer (%s). The doctor asks again.", error)
            return
        ours = (each for each in listings if self._job.id == each.id or self._ticket == each.ticket)
        if listing := next(ours, None):
            self._job = dataclasses.replace(listing, log=listing.log or self._job.log)

    async def _probe_workers(self, client: Client) -> list[Finding]:
        section = self._section
        settings = self._settings
        assert section and settings.state_dir and settings.scheduler_file
        by_address = await client.run(job_probe.facts)
        workers = list(by_address.values())
        await off_loop((settings.state_dir / MARKER_FILE).touch)
        one_on_each_host = {facts.host: address for address, facts in by_address.items()}
        by_host = await client.run(
            job_probe.host_findings,
            settings.state_dir,
            await off_loop(surroundings.package_versions),
            workers=list(one_on_each_host.values()),
        )
        took = format_duration(section.joined_at - (section.allocated_at or section.joined_at))
        file_check = job_findings.check_scheduler_file(
            workers[0].scheduler_file, self._users_file, settings.scheduler_file
        )
        return [
            Finding("job", Level.OK, f"Job {self._job.id} joined {took} after its ranks began."),
            *await off_loop(lambda: list(file_check)),
            Finding("coordinator", Level.OK, "The job and the coordinator reach each other."),
            *job_findings.check_shares(workers, section.cores),
            job_findings.check_gpus(workers),
            *(finding for findings in by_host.values() for finding in findings),
        ]

    async def _rehearse_warning(self, client: Client) -> Finding:
        """Signal the job as a preemption does: first its steps get SIGTERM, then its shell."""
        section = self._section
        task = client.submit(job_probe.hold)
        assert section is not None

        async def has_begun() -> bool:
            return any((await client.run(job_probe.is_holding, on_error="ignore")).values())

        async def has_heard() -> bool:
            return section.state != "active"

        await _wait_until(has_begun, WARNING_TIMEOUT)
        await self._signal(shell=False)
        was_heard = await _wait_until(has_heard, WARNING_TIMEOUT)
        if was_heard:
            await self._signal(shell=True)
            await asyncio.sleep(WORK_AFTER_WARNING)
            await client.run(job_probe.release, on_error="ignore")
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(wait(task), WORK_AFTER_WARNING)
        finished = task.status == "finished"
        has_ended = finished and await _wait_until(self._has_ended, END_TIMEOUT)
        return job_findings.check_warning(
            was_heard=was_heard, task_finished=finished, has_ended=has_ended
        )

    async def _signal(self, *, shell: bool) -> None:
        try:
            await self._slurm.signal(self._job.id, "TERM", shell=shell)
        except BackendError as error:
            logger.warning("scancel could not signal job %s: %s", self._job.id, error)

    async def _has_ended(self) -> bool:
        if self._job.phase is not Phase.ENDED:
            await self._poll_job()
        return self._job.phase is Phase.ENDED

    async def _cancel_job(self) -> None:
        if self._submission and not self._job.id:  # Submitting was interrupted or unanswered.
            await asyncio.gather(self._submission, return_exceptions=True)
            await self._poll_job()
        if self._job.id and self._job.phase is not Phase.ENDED:
            try:
                await self._slurm.cancel([self._job.id])
            except BackendError as error:
                logger.warning("Cannot cancel the job (%s). Run: scancel %s", error, self._job.id)
            self._began_at = time.monotonic()
            self._query_at = self._began_at
            await _wait_until(self._has_ended, END_TIMEOUT)

    def _remove_or_name_log(self, findings: list[Finding]) -> list[Finding]:
        """Remove the log if only this job wrote it and there is no problem to look up in it."""
        log = self._job.log
        if log is None or not os.path.exists(log):
            return []
        numbers = re.findall(r"\d+", os.path.basename(log))
        is_exclusive = self._job.id in (number.lstrip("0") for number in numbers)
        if is_exclusive and all(finding.level is not Level.PROBLEM for finding in findings):
            os.unlink(log)
            return []
        return [Finding("log", Level.OK, f"The job's log is left in {log}.")]


def _cancel_once(trial: asyncio.Task[object]) -> None:
    """Cancel the trial at the first signal only, so that a second cannot cut the cleanup short."""
    if not trial.cancelling():
        trial.cancel()


async def _wait_until(condition: Callable[[], Awaitable[bool]], timeout: float) -> bool:
    deadline = time.monotonic() + timeout
    while not (holds := await condition()) and time.monotonic() < deadline:
        await asyncio.sleep(0.05)
    return holds
