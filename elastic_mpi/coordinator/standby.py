"""Stands by until the pool needs a coordinator, or this process is of no more use to it."""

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
from elastic_mpi.coordinator.leader_lease import TakeoverRequest, bequeathed
from elastic_mpi.core.failover.standby import REPORT_EVERY, LeaderMonitor, Lease, Port
from elastic_mpi.core.pool.messages import Reply, Request
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.transport.control import ControlClient
from elastic_mpi.transport.epochs import EpochClaim, Epochs
from elastic_mpi.transport.keys import KeyMissing
from elastic_mpi.transport.scheduler_file import (
    Contact,
    NotReady,
    key_for,
    knock,
    read_contact,
    read_stop_marker,
)

logger = logging.getLogger(__name__)

STEP = 0.1
CONNECT_TIMEOUT = 0.5


class Standby:
    def __init__(
        self, settings: Settings, section: str | None, ends_at: float, queued_at: float
    ) -> None:
        """`section` is the id of its section's spec."""
        assert settings.scheduler_file is not None
        self._settings, self._path = settings, settings.scheduler_file
        self._section, self._ends_at, self._queued_at = section, ends_at, queued_at
        self._epochs, self._name = Epochs(self._path), secrets.token_hex(6)
        self._contact: Contact | None = None
        self._client: ControlClient | None = None
        self._claim, self._monitor = EpochClaim(-1), LeaderMonitor(self._name, settings.lost_after)
        self._report_due, self._answered_at = 0.0, -math.inf
        self._has_stood_by = False
        # What the coordinator has had to import for its graphs, and a successor would need too.
        self._to_import: list[str] = []

    def wait(
        self, wake: int, must_leave: Callable[[], bool]
    ) -> tuple[Settings, TakeoverRequest] | None:
        """The settings to take over with, or None if it is to end."""
        try:
            while not must_leave():
                now = time.monotonic()
                if self._is_answered(now):
                    packages.load_some(self._to_import, STEP)
                elif self._pool_was_stopped():
                    if self._section is None:
                        logger.info("This standby ends: its pool was stopped.")
                    return None
                elif why := self._look(now):
                    return self._settings_to_follow(), TakeoverRequest(self._claim.epoch, why)
                select.select([wake], [], [], STEP)
            self._report(leaves=True)
            return None
        finally:
            self._hang_up()

    def _is_answered(self, now: float) -> bool:
        if self._client and (replies := self._client.receive()):  # an earlier release's refusal too
            if isinstance(last := replies[-1], Reply):
                self._to_import = last.result.get("packages", [])
            if not self._has_stood_by and self._contact:
                logger.info("Standing by for the coordinator on %s.", self._contact.host)
            self._answered_at, self._has_stood_by = now, True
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

    def _pool_was_stopped(self) -> bool:
        if (stopped_at := read_stop_marker(self._path)) is None:
            return False
        return self._has_stood_by or stopped_at >= self._queued_at

    def _look(self, now: float) -> str | None:
        try:
            epoch = self._epochs.highest()
        except OSError:  # a shared file system's errors can pass
            return None
        if epoch != self._claim.epoch:
            self._claim = self._epochs.read(epoch)
            lost_after = bequeathed(self._settings, self._claim, Lease()).lost_after
            self._monitor = LeaderMonitor(self._name, lost_after)
        lease, port = self._epochs.lease(epoch), self._knock()
        if (not epoch or lease.ended) and port is Port.OPEN:  # it takes no epoch, or is closing
            return None
        if not epoch and port is not Port.SILENT:
            return "there was none"
        return self._monitor.look(lease, port, now)

    def _knock(self) -> Port:
        try:
            contact = read_contact(self._path)
        except NotReady:
            return Port.UNPUBLISHED
        if 0 < contact.epoch < self._claim.epoch:
            return Port.UNPUBLISHED
        if error := knock(contact.control or contact.address, CONNECT_TIMEOUT):
            return Port.REFUSES if isinstance(error, ConnectionRefusedError) else Port.SILENT
        if contact.control is None:
            raise ElasticMPIError(
                f"{self._path} belongs to a stock Dask scheduler, at {contact.address}. Stop it, "
                "or give this pool another --scheduler-file."
            )
        if contact != self._contact:
            self._hang_up()
            try:
                self._client = ControlClient(contact.control, key_for(contact), watched=True)
                self._contact, self._report_due = contact, 0.0
            except KeyMissing as error:
                logger.debug("The key has not appeared yet: %s", error)
        return Port.OPEN

    def _settings_to_follow(self) -> Settings:
        lease = self._epochs.lease(self._claim.epoch)
        if lease.ended == "stopped" or read_stop_marker(self._path):
            return self._settings
        settings = self._settings
        if self._section:  # its own workers' flags are not meant for the fleet's other jobs
            usual = {name: DEFINITIONS[name].default for name in FOR_WORKERS_ALONE}
            settings = dataclasses.replace(settings, **usual)
        return bequeathed(settings, self._claim, lease)

    def _hang_up(self) -> None:
        if self._client:
            self._client.close(linger=0.1)
        self._client = self._contact = None
