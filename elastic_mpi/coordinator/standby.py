"""Watches the coordinator, and decides when this process should take over from it."""

from __future__ import annotations

import dataclasses
import logging
import math
import secrets
import select
import time
from collections.abc import Callable

from elastic_mpi.config.settings import DEFINITIONS, FOR_WORKERS_ALONE, Settings
from elastic_mpi.coordinator import packages
from elastic_mpi.coordinator.leader_lease import TakeoverRequest, inherit_settings
from elastic_mpi.core.failover.standby import REPORT_EVERY, LeaderMonitor, Lease, Port
from elastic_mpi.core.pool.messages import Reply, Request
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.runtime.recurring import RecurringWarning
from elastic_mpi.runtime.retries import DiskFault
from elastic_mpi.transport.control import ControlClient
from elastic_mpi.transport.epochs import EpochClaim, Epochs
from elastic_mpi.transport.keys import KeyMissing
from elastic_mpi.transport.scheduler_file import (
    Contact,
    find_contact,
    key_for,
    probe_port,
    read_stop_marker,
    was_stopped_since,
)

logger = logging.getLogger(__name__)

POLL_INTERVAL = 0.1
CONNECT_TIMEOUT = 0.5
RETRY_AFTER = 1.0  # After a disk fault, a standby leaves the disk alone for this long.


class _PoolStopped(Exception):
    """There is nothing left to stand by for."""


class Standby:
    def __init__(
        self, settings: Settings, section: str | None, ends_at: float, queued_at: float
    ) -> None:
        """`section` is the id of the spec of the section that this standby is a rank of."""
        assert settings.scheduler_file is not None
        self._settings = settings
        self._path = settings.scheduler_file
        self._section = section
        self._ends_at = ends_at
        self._queued_at = queued_at
        self._epochs = Epochs(self._path)
        self._name = secrets.token_hex(6)
        self._contact: Contact | None = None
        self._client: ControlClient | None = None
        self._claim = EpochClaim(-1)
        self._monitor = LeaderMonitor(self._name, settings.lost_after)
        self._report_due = 0.0
        self._answered_at = -math.inf
        self._heard_at = -math.inf  # Unlike `_answered_at`, this outlasts the connection.
        self._has_stood_by = False
        self._check_due = 0.0
        self._disk_fault = RecurringWarning("takeover")
        # The coordinator has imported these for its graphs, and a successor would need them too.
        self._to_import: list[str] = []

    def wait(
        self, wake: int, must_leave: Callable[[], bool]
    ) -> tuple[Settings, TakeoverRequest] | None:
        """Block until it is time to take over, and return the settings and the reason for that.

        Return None if this process should end instead. `wake` is a descriptor that ends each pause.
        A coordinator of another release makes this raise `ElasticMPIError`.
        """
        try:
            while not must_leave():
                now = time.monotonic()
                if self._is_answered(now):
                    packages.load_some(self._to_import, POLL_INTERVAL)
                elif now >= self._check_due:
                    try:
                        if decision := self._check(now):
                            return decision
                    except (OSError, DiskFault) as error:
                        self.put_off(error)
                select.select([wake], [], [], POLL_INTERVAL)
            self._report(leaves=True)
        except _PoolStopped:
            if self._section is None:
                logger.info("This standby ends: its pool was stopped.")
        finally:
            self._disconnect()
        return None

    def put_off(self, fault: Exception) -> None:
        """Note that the disk has failed a check or a takeover, which `wait` will try again."""
        self._check_due = time.monotonic() + RETRY_AFTER
        self._disk_fault.give(f"This standby cannot take over now, and keeps trying: {fault}")

    def _is_answered(self, now: float) -> bool:
        replies = self._client.receive() if self._client else []
        if replies:
            if isinstance(replies[-1], Reply):
                self._to_import = replies[-1].result.get("packages", [])
            if not self._has_stood_by and self._contact:
                logger.info("Standing by for the coordinator on %s.", self._contact.host)
            self._answered_at = now
            self._heard_at = now
            self._disk_fault.clear()
            self._has_stood_by = True
            self._monitor.answered(now)
        if now >= self._report_due:
            self._report_due = now + REPORT_EVERY
            self._report(leaves=False)
        is_connected = self._client is not None and not self._client.was_cut()
        if not is_connected:
            self._answered_at = -math.inf
        return now - self._answered_at < 2 * REPORT_EVERY

    def _report(self, *, leaves: bool) -> None:
        left = self._ends_at - time.monotonic()
        news = {"name": self._name, "section": self._section, "left": left, "leaves": leaves}
        if self._client:
            self._client.send(Request("standby", news))

    def _check(self, now: float) -> tuple[Settings, TakeoverRequest] | None:
        """Weigh the evidence on a silent coordinator, and return what `wait` does if it is gone."""
        since = -math.inf if self._has_stood_by else self._queued_at
        if was_stopped_since(self._path, since, must_know=True):
            raise _PoolStopped
        epoch = self._epochs.highest()
        if epoch != self._claim.epoch or not self._claim.pool:
            self._follow(self._epochs.read(epoch))
        lease = self._epochs.lease(epoch)
        if lease.ended == "stopped" and self._has_stood_by:  # A full disk takes no stop marker.
            raise _PoolStopped
        port = self._probe()
        if (not epoch or lease.ended) and port is Port.OPEN:
            return None  # The coordinator is closing, or its epochs have been deleted.
        is_first = not epoch and port is not Port.SILENT
        why = "there was none" if is_first else self._monitor.check(lease, port, now)
        if why is None:
            return None
        request = TakeoverRequest(epoch, why, self._heard_at, self._monitor.serves_on_for(lease))
        return self._settings_to_follow(lease), request

    def _follow(self, claim: EpochClaim) -> None:
        if claim != self._claim:
            self._claim = claim
            lost_after = inherit_settings(self._settings, claim, Lease()).lost_after
            self._monitor = LeaderMonitor(self._name, lost_after)

    def _probe(self) -> Port:
        """Try the published port, and connect to a coordinator that is new there."""
        contact = find_contact(self._path, must_know=True)
        if contact is None or 0 < contact.epoch < self._claim.epoch:
            return Port.UNPUBLISHED
        if error := probe_port(contact.control or contact.address, CONNECT_TIMEOUT):
            return Port.REFUSES if isinstance(error, ConnectionRefusedError) else Port.SILENT
        if contact.control is None:
            raise ElasticMPIError(
                f"{self._path} belongs to a stock Dask scheduler, at {contact.address}. Stop it, "
                "or give this pool another --scheduler-file."
            )
        if contact != self._contact:
            self._disconnect()
            try:
                self._client = ControlClient(contact.control, key_for(contact), watched=True)
                self._contact = contact
                self._report_due = 0.0
            except KeyMissing as error:
                logger.debug("The key has not appeared yet: %s", error)
        return Port.OPEN

    def _settings_to_follow(self, lease: Lease) -> Settings:
        if lease.ended == "stopped" or read_stop_marker(self._path, must_know=True):
            return self._settings
        settings = self._settings
        if self._section:  # The flags for its own workers are not meant for the fleet's jobs.
            usual = {name: DEFINITIONS[name].default for name in FOR_WORKERS_ALONE}
            settings = dataclasses.replace(settings, **usual)
        return inherit_settings(settings, self._claim, lease)

    def _disconnect(self) -> None:
        if self._client:
            self._client.close(linger=0.1)
        self._client = None
        self._contact = None
