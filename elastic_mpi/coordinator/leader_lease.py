"""A coordinator's time in charge of its scheduler file, and the fence that ends it."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import logging
import math
import os
import secrets
import socket
import threading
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
from elastic_mpi.runtime.disk_threads import DiskThreads, ends_within
from elastic_mpi.transport import scheduler_file
from elastic_mpi.transport.epochs import EpochClaim, Epochs
from elastic_mpi.transport.lock import hold_lock, is_taken
from elastic_mpi.transport.scheduler_file import Contact, find_contact, read_stop_marker

logger = logging.getLogger(__name__)

CLOSE_WITHIN = 5.0
_OF_ONE_HOST = {"scheduler_file", "scheduler_port", "control_port", "dashboard_address"}


class Outrun(ElasticMPIError):
    """Another has taken over first."""


class TakeoverRequest(NamedTuple):
    """A standby's decision."""

    after: int  # the epoch that it has found vacant
    why: str


class LeaderLease:
    """Without a scheduler file it has no rival, no predecessor and no successor."""

    def __init__(self, settings: Settings, pool: str) -> None:
        self._settings, self._path = settings, settings.scheduler_file
        self._epochs = Epochs(self._path) if self._path else None
        self.claim = EpochClaim(0, pool, host=socket.gethostname(), pid=os.getpid())
        self.predecessor: EpochClaim | None = None  # in the same campaign
        self.predecessor_seen_at = 0.0
        self.predecessor_contact: Contact | None = None  # if it has served, and left its file
        self.deposed_by: EpochClaim | None = None
        self._lease = Lease(listened=0.0)
        self.listened_on_disk = 0.0 if self._path else math.inf
        self._published: tuple[Contact, dict[str, Any]] | None = None
        self._ending = threading.Event()

    @contextlib.contextmanager
    def held(self, takeover: TakeoverRequest | None) -> Iterator[None]:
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
            renewing = threading.Thread(target=self._keep_renewing, name="lease", daemon=True)
            renewing.start()
            try:
                if takeover:
                    stack.enter_context(hold_lock(self._path, by_force=True))
                scheduler_file.clear_stop_marker(self._path)
                yield
            finally:
                self._published = None
                self.note(ended=self._lease.ended or "left")
                self._ending.set()
                renewing.join(CLOSE_WITHIN)
                if self.deposed_by is None:
                    scheduler_file.remove_contact(self._path, self.claim.pool)

    def publish(self, contact: Contact, identity: dict[str, Any]) -> None:
        if self._path and self.holds():
            scheduler_file.write_contact(self._path, contact, identity)
            self._published = contact, identity

    def note(self, **news: Any) -> None:
        """For the next renewal of the lease."""
        self._lease = msgspec.structs.replace(self._lease, **news)

    def note_bounds(self, bounds: list[tuple[int, int]]) -> None:
        self.note(sections=bounds[0] if bounds else None, later_sections=tuple(bounds[1:]))

    def holds(self) -> bool:
        """Asks the disk. Call it just before any step that a successor could not undo."""
        if self._epochs and not self.deposed_by:
            try:
                highest = self._epochs.highest()
            except OSError:  # then nobody could say that they have taken over, either
                return True
            if highest > self.claim.epoch:
                self.deposed_by = self._epochs.read(highest)
        return self.deposed_by is None

    async def still_holds(self) -> bool:
        """`holds`, off the event loop. A disk that hangs has let nobody take over."""
        disk = DiskThreads(1)
        asking = asyncio.wrap_future(disk.submit(self.holds, CLOSE_WITHIN))
        disk.close()
        return not await ends_within(asking, CLOSE_WITHIN) or asking.result()

    def _take(self, path: Path, epochs: Epochs, takeover: TakeoverRequest | None) -> None:
        last = epochs.read(takeover.after if takeover else epochs.highest())
        contact = find_contact(path)
        published = _epoch_of(contact)
        if takeover is None and published != last.epoch and _is_renewed(epochs, last.epoch):
            raise is_taken(path)
        seen_at = epochs.renewed_at(last.epoch)
        patience = bequeathed(Settings(), last, Lease()).death_timeout
        is_awaited = self._settings.standby or time.time() - seen_at < patience
        is_over = epochs.lease(last.epoch).ended == "stopped" or read_stop_marker(path)
        if last.campaign and is_awaited and not is_over:
            self.predecessor, self.predecessor_seen_at = last, seen_at
            self.predecessor_contact = contact if published == last.epoch else None
        self.claim = msgspec.structs.replace(
            self.claim,
            epoch=(last.epoch or published) + 1,
            campaign=last.campaign if self.predecessor else secrets.token_hex(6),
            generation=last.generation + 1 if self.predecessor else 0,
            **_bequest(self._settings),
        )
        if not epochs.take(self.claim):
            raise Outrun(str(is_taken(path)))
        epochs.renew(self.claim.epoch, self._lease)
        epochs.forget_before(last.epoch)

    def _keep_renewing(self) -> None:
        assert self._epochs and self._path
        beat, has_warned = 0, False
        while self.holds():
            is_the_last, beat = self._ending.is_set(), beat + 1
            ended = self._lease.ended if is_the_last else None
            lease = msgspec.structs.replace(self._lease, beat=beat, ended=ended)
            try:
                self._epochs.renew(self.claim.epoch, lease)
                # A predecessor that froze as it started may have written the file since.
                if self._published and 0 < _epoch_of(find_contact(self._path)) < self.claim.epoch:
                    self.publish(*self._published)
            except (OSError, ElasticMPIError) as error:
                if not has_warned and self._epochs.folder.exists():
                    has_warned = True
                    logger.warning("Standbys may take this coordinator for dead: %s", error)
            self.listened_on_disk = lease.listened or 0.0  # No rank relies on a failing disk.
            if is_the_last:
                return
            self._ending.wait(RENEW_EVERY)


def bequeathed(settings: Settings, claim: EpochClaim, lease: Lease) -> Settings:
    """Those that a standby was not given, it takes from the coordinator that it follows."""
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


def _bequest(settings: Settings) -> dict[str, Any]:
    """The fields of a claim. Earlier releases read only `settings`, and only texts in it."""
    own = _written(
        settings, {*settings_for(For.COORDINATOR | For.FLEET), "protocol"} - _OF_ONE_HOST
    )
    return {
        "settings": {name: raw if isinstance(raw, str) else raw[0] for name, raw in own.items()},
        "several": {name: raw for name, raw in own.items() if isinstance(raw, list)},
        "worker_settings": _written(settings, FOR_WORKERS_ALONE) if settings.sbatch else {},
    }


def _written(settings: Settings, names: Iterable[str]) -> dict[str, str | list[str]]:
    values = {name: getattr(settings, name) for name in sorted(names)}
    return {
        name: as_text(DEFINITIONS[name].kind, value)
        for name, value in values.items()
        if value != DEFINITIONS[name].default
    }


def _epoch_of(contact: Contact | None) -> int:
    return contact.epoch if contact else 0


def _is_renewed(epochs: Epochs, epoch: int) -> bool:
    """Where locks do not work, this is all that shows of a coordinator that is starting."""
    lease = epochs.lease(epoch)
    deadline = time.monotonic() + DEAD_AFTER * bool(epoch and not lease.ended)
    while time.monotonic() < deadline:
        time.sleep(0.05)
        if (later := epochs.lease(epoch)) != lease:
            return not later.ended
    return False
