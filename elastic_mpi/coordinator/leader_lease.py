"""Keeps a coordinator in charge of its scheduler file, until it leaves or is deposed.

A frozen coordinator may wake after it was replaced. So it keeps looking for a higher epoch, and
looks again before it deletes a file, submits or cancels a job, or stops the pool. Control messages
need no epoch, since a rank has one socket and never goes back to a lower one.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import os
import secrets
import socket
import time
from collections.abc import Iterable, Iterator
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
from elastic_mpi.core.failover.standby import DEAD_AFTER, RENEW_EVERY, Lease
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.runtime.disk_threads import ends_within, in_thread
from elastic_mpi.runtime.recurring import RecurringWarning
from elastic_mpi.runtime.writer import BackgroundWriter, Step, Write
from elastic_mpi.transport import scheduler_file
from elastic_mpi.transport.epochs import EpochClaim, Epochs
from elastic_mpi.transport.lock import already_taken, hold_lock
from elastic_mpi.transport.scheduler_file import Contact, find_contact, read_stop_marker

DISK_TIMEOUT = 5.0
_NOT_INHERITED = {"scheduler_file", "scheduler_port", "control_port", "dashboard_address"}


class TakeoverLost(ElasticMPIError):
    """Another process has taken over first."""


class TakeoverRequest(NamedTuple):
    """A standby's decision to take over."""

    after: int  # The standby has found this epoch vacant.
    why: str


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
        self.predecessor_seen_at = 0.0
        self.predecessor_contact: Contact | None = None  # It has served, and left this file.
        self.deposed_by: EpochClaim | None = None
        self.listened_on_disk = 0.0 if self._path else math.inf
        self._lease = Lease(listened=0.0)
        self._beats = itertools.count(1)
        self._published: tuple[Contact, dict[str, Any]] | None = None
        self._cannot_renew = RecurringWarning("lease")
        self._writer = BackgroundWriter(self._collect)

    @contextlib.contextmanager
    def held(self, takeover: TakeoverRequest | None) -> Iterator[None]:
        """Take charge for the length of the block, or raise if another coordinator has it."""
        if self._path is None or self._epochs is None:
            yield
            return
        with contextlib.ExitStack() as stack:
            if takeover is None:
                stack.enter_context(hold_lock(self._path))
            try:
                self._take(self._path, self._epochs, takeover)
            except OSError as error:
                raise scheduler_file.unwritable(self._path, error) from None
            self._writer.run_every(RENEW_EVERY, retry_after=RENEW_EVERY)
            try:
                if takeover:
                    stack.enter_context(hold_lock(self._path, by_force=True))
                scheduler_file.clear_stop_marker(self._path)
                yield
            finally:
                self._published = None
                self.note(ended=self._lease.ended or "left")
                self._writer.close(DISK_TIMEOUT)
                if self.deposed_by is None:
                    scheduler_file.remove_contact(self._path, self.claim.pool)

    def publish(self, contact: Contact, identity: dict[str, Any]) -> None:
        if self._path and self.holds():
            scheduler_file.write_contact(self._path, contact, identity)
            self._published = contact, identity

    def note(self, **news: Any) -> None:
        """Set fields of the lease, which its next renewal writes."""
        self._lease = msgspec.structs.replace(self._lease, **news)

    def note_bounds(self, bounds: list[tuple[int, int]]) -> None:
        self.note(sections=bounds[0] if bounds else None, later_sections=tuple(bounds[1:]))

    def holds(self) -> bool:
        """Ask the disk whether this coordinator is still in charge.

        Call this just before any step that a successor could not undo.
        """
        if self._epochs and not self.deposed_by:
            try:
                highest = self._epochs.highest()
            except OSError:  # Then nobody could have claimed a later epoch either.
                return True
            if highest > self.claim.epoch:
                self.deposed_by = self._epochs.read(highest)
        return self.deposed_by is None

    async def still_holds(self) -> bool:
        """Call `holds` off the event loop. A disk that hangs has let nobody take over."""
        asking = in_thread(self.holds)
        return not await ends_within(asking, DISK_TIMEOUT) or asking.result()

    def _take(self, path: Path, epochs: Epochs, takeover: TakeoverRequest | None) -> None:
        last = epochs.read(takeover.after if takeover else epochs.highest())
        contact = find_contact(path)
        published = _epoch_of(contact)
        if takeover is None and published != last.epoch and _is_renewed(epochs, last.epoch):
            raise already_taken(path)
        seen_at = epochs.renewed_at(last.epoch)
        death_timeout = inherit_settings(Settings(), last, Lease()).death_timeout
        is_awaited = self._settings.standby or time.time() - seen_at < death_timeout
        is_over = epochs.lease(last.epoch).ended == "stopped" or read_stop_marker(path)
        if last.campaign and is_awaited and not is_over:
            self.predecessor = last
            self.predecessor_seen_at = seen_at
            self.predecessor_contact = contact if published == last.epoch else None
        self.claim = msgspec.structs.replace(
            self.claim,
            epoch=(last.epoch or published) + 1,
            campaign=last.campaign if self.predecessor else secrets.token_hex(6),
            generation=last.generation + 1 if self.predecessor else 0,
            **_settings_to_pass_on(self._settings),
        )
        if not epochs.take(self.claim):
            raise TakeoverLost(str(already_taken(path)))
        epochs.renew(self.claim.epoch, self._lease)
        epochs.forget_before(last.epoch)

    def _collect(self) -> Write | None:
        if not self.holds():
            return None
        # Standbys take over as soon as a lease has ended, so only the last renewal may say so.
        ended = self._lease.ended if self._writer.closed else None
        lease = msgspec.structs.replace(self._lease, beat=next(self._beats), ended=ended)
        steps: list[Step] = [functools.partial(self._renew, lease), self._restore_contact]
        return Write(steps, functools.partial(self._on_renewed, lease))

    def _renew(self, lease: Lease) -> None:
        assert self._epochs is not None
        self._epochs.renew(self.claim.epoch, lease)

    def _restore_contact(self) -> None:
        """Publish again if a predecessor that froze as it started has since written the file."""
        assert self._path is not None
        published = self._published
        try:
            if published and 0 < _epoch_of(find_contact(self._path)) < self.claim.epoch:
                self.publish(*published)
        except ElasticMPIError as error:  # The file is at fault, which is no bug.
            raise OSError(str(error)) from error

    def _on_renewed(self, lease: Lease, error: Exception | None) -> None:
        assert self._epochs is not None
        self.listened_on_disk = lease.listened or 0.0  # No rank relies on a failing disk.
        if error is None:
            self._cannot_renew.clear()
        elif isinstance(error, OSError) and os.path.exists(self._epochs.folder):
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


def _epoch_of(contact: Contact | None) -> int:
    return contact.epoch if contact else 0


def _is_renewed(epochs: Epochs, epoch: int) -> bool:
    """Watch a lease for a moment, and return whether a live coordinator renews it.

    Where locks do not work, nothing else shows that a coordinator is starting.
    """
    lease = epochs.lease(epoch)
    deadline = time.monotonic() + DEAD_AFTER * bool(epoch and not lease.ended)
    while time.monotonic() < deadline:
        time.sleep(0.05)
        later = epochs.lease(epoch)
        if later != lease:
            return not later.ended
    return False
