"""Keeps a coordinator in charge of its scheduler file, until it leaves or is deposed.

A frozen coordinator may wake after it was replaced. It learns of that when it renews its lease, and
looks for a higher epoch before it deletes a file, submits or cancels a job, or stops the pool.
While the disk cannot say, those steps wait. Control messages need no epoch, since a rank has one
socket and never goes back to a lower one.

Job scripts often begin by deleting the scheduler file, so each renewal puts back what is missing.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import functools
import itertools
import logging
import math
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from elastic_mpi.config.settings import (
    DEFINITIONS,
    FOR_WORKERS_ALONE,
    For,
    Settings,
    flag_of,
    read,
    settings_for,
)
from elastic_mpi.config.values import as_text
from elastic_mpi.core.clock import clock_offset
from elastic_mpi.core.failover.standby import DEAD_AFTER, RENEW_EVERY, Lease, is_renewal_due
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.runtime.disk_threads import ends_within, in_thread
from elastic_mpi.runtime.recurring import RecurringWarning
from elastic_mpi.runtime.retries import Retries
from elastic_mpi.runtime.writer import BackgroundWriter, Step, Write
from elastic_mpi.transport import scheduler_file
from elastic_mpi.transport.epochs import EpochClaim, Epochs
from elastic_mpi.transport.lock import already_taken, hold_lock
from elastic_mpi.transport.scheduler_file import Contact, find_contact, read_stop_marker

logger = logging.getLogger(__name__)

DISK_TIMEOUT = 5.0
_NOT_INHERITED = {"scheduler_file", "scheduler_port", "control_port", "dashboard_address"}


class TakeoverLost(ElasticMPIError):
    """Another process has taken over first."""


class TakeoverRequest(NamedTuple):
    """A standby's decision to take over."""

    after: int  # The standby has found this epoch vacant.
    why: str
    heard_at: float = -math.inf  # The coordinator last answered at this monotonic time.
    serves_on_for: float = 0.0  # It lives, and may take this long to notice that it is deposed.


class LeaderLease:
    """Claims an epoch, and renews its lease on a thread so that a busy loop is not taken for dead.

    Without a scheduler file a coordinator has no rival, no predecessor and no successor. The
    constructor, `held`, `publish` and `holds` use the disk, so an event loop must not call them.
    """

    def __init__(self, settings: Settings, pool: str) -> None:
        self._settings = settings
        self._path = settings.scheduler_file
        self._epochs = Epochs(self._path) if self._path else None
        self.claim = EpochClaim(0, pool, host=socket.gethostname(), pid=os.getpid())
        self.predecessor: EpochClaim | None = None  # Only one of the same campaign counts.
        # A campaign keeps the clock of its first host, which is this far ahead of this host's.
        self.clock_offset = 0.0
        self.predecessor_seen_at = 0.0  # This is on the campaign's clock.
        self.predecessor_contact: Contact | None = None  # It has served, and left this file.
        self.deposed_by: EpochClaim | None = None
        self._listened_on_disk = 0.0 if self._path else math.inf
        self._lease = Lease(listened=0.0)
        self._written: Lease | None = None  # This is None after a failed renewal.
        self._written_at = 0.0
        self._beats = itertools.count(1)
        self._published: tuple[Contact, dict[str, Any]] | None = None
        self._cannot_renew = RecurringWarning("lease")
        self._cannot_restore = RecurringWarning("scheduler file")
        self._writer = BackgroundWriter(self._collect)

    @property
    def may_listen_until(self) -> float:
        """Return the listening time that the lease on disk allows, and the next one will too."""
        noted = self._lease.listened_at_most if self._path else math.inf
        return min(self._listened_on_disk, noted)

    @contextlib.contextmanager
    def held(self, takeover: TakeoverRequest | None) -> Iterator[None]:
        """Take charge for the length of the block, or raise if another coordinator has it.

        Raise `DiskFault` if the disk stays full or keeps failing.
        """
        path = self._path
        if path is None or self._epochs is None:
            yield
            return
        retries = Retries(DISK_TIMEOUT)
        with contextlib.ExitStack() as stack:

            def lock() -> None:
                stack.enter_context(hold_lock(path, by_force=takeover is not None))

            if takeover is None:
                retries.call(lock)
            with _explained(path):
                self._take(path, self._epochs, takeover, retries)
            self._writer.run_every(RENEW_EVERY, retry_after=RENEW_EVERY)
            try:
                if takeover:
                    retries.call(lock)
                    time.sleep(takeover.serves_on_for)
                with _explained(path):
                    retries.call(scheduler_file.clear_stop_marker, path)
                yield
            finally:
                self._published = None
                self.note(ended=self._lease.ended or "left")
                self._writer.close(DISK_TIMEOUT)
                if self.deposed_by is None:
                    Retries(DISK_TIMEOUT).call(scheduler_file.remove_contact, path, self.claim.pool)

    def publish(self, contact: Contact, identity: dict[str, Any]) -> None:
        if self._path:
            with _explained(self._path):
                self.if_in_charge(scheduler_file.write_contact, self._path, contact, identity)
            self._published = contact, identity

    def if_in_charge(self, step: Callable[..., object], *arguments: object) -> None:
        """Take a step on disk unless this coordinator is deposed, and repeat it if it fails."""
        Retries(DISK_TIMEOUT).call(lambda: self.holds() and step(*arguments))

    def note(self, **news: Any) -> None:
        """Set fields of the lease, which its next renewal writes."""
        self._lease = msgspec.structs.replace(self._lease, **news)

    def note_bounds(self, bounds: list[tuple[int, int]]) -> None:
        self.note(sections=bounds[0] if bounds else None, later_sections=tuple(bounds[1:]))

    def holds(self) -> bool:
        """Ask the disk whether this coordinator is still in charge.

        Call this just before any step that a successor could not undo. If it raises `OSError`,
        nobody knows, and the step must wait.
        """
        if self._epochs and not self.deposed_by:
            highest = self._epochs.highest()
            if highest > self.claim.epoch:
                self.deposed_by = self._epochs.read(highest)
        return self.deposed_by is None

    async def still_holds(self, timeout: float = DISK_TIMEOUT) -> bool:
        """Call `holds` off the event loop. Raise `OSError` if the disk gives no answer in time."""
        asking = in_thread(lambda: Retries(timeout - 1).call(self.holds))
        if not await ends_within(asking, timeout):
            asking.cancel()
            raise OSError(errno.ETIMEDOUT, "The disk does not answer")
        return asking.result()

    def _take(
        self, path: Path, epochs: Epochs, takeover: TakeoverRequest | None, retries: Retries
    ) -> None:
        last = retries.call(lambda: epochs.read(takeover.after if takeover else epochs.highest()))
        contact = retries.call(find_contact, path, must_know=True)
        published = contact.epoch if contact else 0
        may_be_unseen = takeover is None and published != last.epoch
        if may_be_unseen and retries.call(_is_renewed, epochs, last.epoch):
            raise already_taken(path)
        lease, age = retries.call(epochs.last_renewal)
        now = time.time()
        death_timeout = inherit_settings(Settings(), last, Lease()).death_timeout
        is_awaited = self._settings.standby or age < death_timeout
        is_over = lease.ended == "stopped" or retries.call(read_stop_marker, path, must_know=True)
        if last.campaign and is_awaited and not is_over:
            self.predecessor = last
            self.note(keep_limit=lease.keep_limit if takeover else None)
            self.clock_offset = clock_offset(lease.at, age, now) if lease.at else 0.0
            silence = min(age, time.monotonic() - takeover.heard_at) if takeover else age
            self.predecessor_seen_at = max(0.0, now + self.clock_offset - silence)
            self.predecessor_contact = contact if published == last.epoch else None
        self.claim = msgspec.structs.replace(
            self.claim,
            epoch=(last.epoch or published) + 1,
            campaign=last.campaign if self.predecessor else secrets.token_hex(6),
            generation=last.generation + 1 if self.predecessor else 0,
            **_settings_to_pass_on(self._settings),
        )
        if not retries.call(epochs.take, self.claim):
            raise TakeoverLost(str(already_taken(path)))
        retries.call(lambda: epochs.begin_lease(self.claim.epoch, self._stamped(self._lease)))
        if last.pool:  # An unfinished claim still needs the one before it.
            retries.call(epochs.forget_before, last.epoch)

    def _stamped(self, lease: Lease) -> Lease:
        now = round(time.time() + self.clock_offset, 3)
        return msgspec.structs.replace(lease, beat=next(self._beats), at=now)

    def _collect(self) -> Write | None:
        # Standbys take over as soon as a lease has ended, so only the last renewal may say so.
        ended = self._lease.ended if self._writer.closed else None
        lease = msgspec.structs.replace(self._lease, ended=ended)
        now = time.monotonic()
        is_due = not self._written or is_renewal_due(self._written, lease, now - self._written_at)
        if self.deposed_by or not is_due:
            return None
        self._written_at = now
        self._listened_on_disk = min(self._listened_on_disk, lease.listened_at_most)
        steps: list[Step] = [functools.partial(self._renew, lease), self._restore_contact]
        return Write(steps, functools.partial(self._on_renewed, lease))

    def _renew(self, lease: Lease) -> None:
        assert self._epochs is not None
        try:
            self._epochs.renew(self.claim.epoch, self._stamped(lease))
        except FileNotFoundError:
            if self.holds() and not lease.ended and self._restore_claim():
                self._epochs.begin_lease(self.claim.epoch, self._stamped(lease))

    def _restore_claim(self) -> bool:
        """Claim this epoch again. If the epochs were deleted, another pool may have begun since."""
        assert self._epochs is not None
        is_there = self._epochs.read(self.claim.epoch) == self.claim
        if not (is_there or self._epochs.take(self.claim)):
            self.deposed_by = self._epochs.read(self._epochs.highest())
        return self.deposed_by is None

    def _restore_contact(self) -> None:
        """Publish again if the file is gone, or a predecessor has written it after a freeze."""
        path = self._path
        published = self._published
        if not (path and published) or self.deposed_by:
            return
        try:
            if not scheduler_file.is_as_written(path, *published):
                found = find_contact(path, must_know=True)
                is_stale = found is None or (found.epoch > 0 and found.pool != self.claim.pool)
                if is_stale and self.holds() and self._restore_claim():
                    scheduler_file.write_contact(path, *published)
                    logger.info("%s was deleted or replaced, and is written again.", path)
        except (OSError, ElasticMPIError) as error:
            self._cannot_restore.give(f"New sections and clients may not find this pool: {error}")
        else:
            self._cannot_restore.clear()

    def _on_renewed(self, lease: Lease, error: Exception | None) -> None:
        self._listened_on_disk = lease.listened_at_most  # No rank relies on a failing disk.
        self._written = None if error else lease
        if error is None:
            self._cannot_renew.clear()
        elif isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
            self._cannot_renew.give(f"Standbys may take this coordinator for dead: {error}")


def inherit_settings(settings: Settings, claim: EpochClaim, lease: Lease) -> Settings:
    """Fill in the settings that a standby was not given, from the coordinator that it follows."""
    of_the_fleet = claim.worker_settings if not settings.sbatch else {}
    written = {**claim.settings, **of_the_fleet, **claim.several}
    taken = {
        name: read(DEFINITIONS[name].kind, f"{flag_of(name)} of the last coordinator", raw)
        for name, raw in written.items()
        if name in DEFINITIONS and getattr(settings, name) == DEFINITIONS[name].default
    }
    is_alike = len(taken.get("sbatch", settings.scripts)) == 1 + len(lease.later_sections)
    if lease.sections and "sbatch" in claim.settings and is_alike:
        taken["sections"] = (lease.sections, *lease.later_sections)
    if lease.keep_limit:  # It is newer than any flag of the standby's.
        taken["keep_limit"] = read(DEFINITIONS["keep_limit"].kind, "The limit", lease.keep_limit)
    return dataclasses.replace(settings, **taken)


def _settings_to_pass_on(settings: Settings) -> dict[str, Any]:
    """Write the settings that a successor inherits, as the fields of an `EpochClaim`."""
    own = _as_texts(
        settings, {*settings_for(For.COORDINATOR | For.FLEET), "protocol"} - _NOT_INHERITED
    )
    return {
        "settings": {name: raw if isinstance(raw, str) else raw[0] for name, raw in own.items()},
        "several": {name: raw for name, raw in own.items() if isinstance(raw, list)},
        "worker_settings": _as_texts(settings, FOR_WORKERS_ALONE) if settings.sbatch else {},
    }


def _as_texts(settings: Settings, names: Iterable[str]) -> dict[str, str | list[str]]:
    values = {name: getattr(settings, name) for name in sorted(names)}
    return {
        name: as_text(DEFINITIONS[name].kind, value)
        for name, value in values.items()
        if value != DEFINITIONS[name].default
    }


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    """Turn a disk error beside the scheduler file into one for the user."""
    try:
        yield
    except OSError as error:
        raise scheduler_file.unwritable(path, error) from None


def _is_renewed(epochs: Epochs, epoch: int) -> bool:
    """Watch a lease for a moment, and return whether a live coordinator renews it.

    Where locks do not work, nothing else shows that a coordinator is starting.
    """
    lease = epochs.lease(epoch)
    deadline = time.monotonic() + (DEAD_AFTER + lease.rest) * bool(epoch and not lease.ended)
    while time.monotonic() < deadline:
        time.sleep(0.05)
        later = epochs.lease(epoch)
        if later != lease:
            return not later.ended
    return False
