"""Keeps a rank connected to its coordinator, and to that one's successors."""

from __future__ import annotations

import contextlib
import logging
import math
import random
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from elastic_mpi.config.settings import Settings
from elastic_mpi.config.units import format_duration
from elastic_mpi.core.clock import AwakeClock
from elastic_mpi.core.pool.messages import (
    Beat,
    Goodbye,
    Hello,
    InspectRequest,
    Message,
    Orders,
    Stale,
    Welcome,
)
from elastic_mpi.core.pool.worker_lease import WorkerLease
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.section.link.finder import Finder
from elastic_mpi.section.startup.world import World
from elastic_mpi.transport.control import ControlClient
from elastic_mpi.transport.epochs import Epochs
from elastic_mpi.transport.scheduler_file import (
    Contact,
    Missing,
    NotReady,
    probe_port,
    was_stopped_since,
)

logger = logging.getLogger(__name__)

FIRST_PAUSE = 0.05
# This is the longest pause while a worker has tasks that a successor is to take over.
TAKEOVER_PAUSE = 1.0
QUIET_WAIT = 2.0  # A shorter wait is not worth a line in the log.
REMIND_EVERY = 300.0
CONNECT_TIMEOUT = 0.5
SUSPENDED_AFTER = 2.0  # A longer gap between two steps was this rank's own freeze.


class PoolStopped(Exception):
    """The stop marker says that there is nothing to wait for."""


class RankLink:
    """A rank's side of the control protocol: it joins, beats, and renews the worker's lease.

    While the coordinator is silent, the link searches for one, at growing intervals.
    """

    def __init__(
        self, settings: Settings, world: World, contact: Contact | None, hello: Callable[[], Hello]
    ) -> None:
        self.contact: Contact | None = None
        self.client: ControlClient | None = None
        self.welcome: Welcome | None = None
        self.orders = Orders()
        self.lease = WorkerLease()
        self.answered = False  # The coordinator has spoken since the last `ask`.
        self.inspect_requests: list[InspectRequest] = []  # These came in the last step.
        self._settings = settings
        self._world = world
        self._hello = hello
        self._finder = Finder(settings, contact)
        self._question: Message | None = None
        self._last_beat: Beat | None = None
        self._beat_due = 0.0
        self._search_due = 0.0
        self._remind_due = 0.0
        # A step may block on the network or the disk.
        self._awake = AwakeClock(SUSPENDED_AFTER, clamps=True)
        self._heard_at = 0.0  # This is on that clock.
        self._is_cut = False
        self._was_unreachable = False
        self._epochs = Epochs(settings.scheduler_file) if settings.scheduler_file else None
        self._pause = FIRST_PAUSE
        self._awaited = ""
        # Every rank reads the file, so a large section reads it less often.
        self._longest_pause = min(5.0, 0.5 + world.size / 50)

    @property
    def _silence(self) -> float:
        return self._awake.seconds - self._heard_at

    def ask(self, question: Message) -> None:
        """Send a message, and send it again until the coordinator speaks."""
        self.answered = False
        self._question = question
        self.tell(question)

    def tell(self, message: Message) -> None:
        """Send a message once, if the rank has been welcomed."""
        if self.welcome:
            self._send(message)

    def step(self, now: float, beat: Beat) -> None:
        """Receive, beat and search, as far as each is due. `beat` is the rank's present state."""
        self.inspect_requests = []
        self._awake.read(now)
        self._receive(now)
        if self.client and self.welcome:
            beat = msgspec.structs.replace(beat, probe=self.orders.probe)
            every = self.welcome.beat_every
            if now >= self._beat_due or beat != self._last_beat:
                self._last_beat = beat
                self._beat_due = now + every
                self._send_beat()
            if self.answered and not self._is_cut and self._silence < 1.2 * every:
                self._search_due = now + min(0.5, every / 4)
        if now >= self._search_due:
            self._search()
            self._search_due = now + self._pause * random.uniform(0.5, 1.5)
            longest = self._longest_pause
            if self.lease.ends_at > now:
                longest = min(longest, TAKEOVER_PAUSE, self.lease.timeout / 10)
            # After a cut a successor is due within a second, and the worker is waiting for it.
            growth = 1.15 if self.welcome and self._is_cut else 1.5
            self._pause = min(longest, self._pause * growth)
            self._check_silence(now)

    def beat(self) -> None:
        """Say that the rank is still there, between the last `step` and `close`."""
        self._receive(time.monotonic())
        self._send_beat()

    def _send_beat(self) -> None:
        self.tell(msgspec.structs.replace(self._last_beat or Beat(), sent_at=time.monotonic()))

    def close(self, goodbye: Goodbye | None = None) -> None:
        if self.client:
            if goodbye:
                self.client.send(goodbye)
            self.client.close(linger=1.0 if goodbye and self.welcome else 0.0)
        self.client = None
        self.contact = None
        self.welcome = None
        self._question = None
        self.orders = Orders()
        self._last_beat = None

    def _send(self, message: Message) -> None:
        if self.client:
            self.client.send(message)

    def _receive(self, now: float) -> None:
        for message in self.client.receive() if self.client else ():
            self._heard_at = self._awake.seconds
            self._pause = FIRST_PAUSE
            self._remind_due = 0.0
            self.answered = True
            self._question = None
            self._is_cut = False
            match message:
                case Welcome():
                    self.welcome = self.welcome or message
                    if message.scheduler_file and not self._epochs:
                        self._epochs = Epochs(Path(message.scheduler_file))
                case Orders():
                    self.orders = message
                    if message.receipt and self.contact:
                        self.lease.confirm(self.contact.epoch, message.receipt)
                        self._was_unreachable = False
                case InspectRequest():
                    self.inspect_requests.append(message)
                case Stale():
                    self._log("was given up by the coordinator, and joins again")
                    self.lease.revoke()
                    self.close()
                    self._search_due = now
                    return
        if self.client and self.client.was_cut():
            self._is_cut = True
            self._search_due = now

    def _search(self) -> None:
        """Search for a coordinator while none is heard, or for word that none will come."""
        self._extend_lease()
        if self._was_stopped_since(self._world.queued_at):
            raise PoolStopped
        try:
            contact, key = self._finder.find()
        except NotReady as error:
            self._awaited = f"{str(error).rstrip('.')} {error.missing.value}"
        else:
            self._awaited = f"the one at {contact.address} does not answer {Missing.ANSWER.value}"
            if contact != self.contact and not (self.contact and self.contact.succeeds(contact)):
                assert contact.control is not None
                self.close()
                self.client = ControlClient(contact.control, key, watched=True)
                self.contact = contact
                self._pause = FIRST_PAUSE
                self._remind_due = max(self._remind_due, time.monotonic() + QUIET_WAIT)
        if self.client:
            question = self._question if self.welcome else self._hello()
            if question:
                self._send(question)

    def _extend_lease(self) -> None:
        """Find out whether the coordinator has been listening, and so will give this rank up."""
        now = time.monotonic()
        if now >= self.lease.ends_at:
            return
        if self._epochs:
            with contextlib.suppress(OSError):  # This host may be cut off from the disk too.
                epoch = self._epochs.highest()
                found = self._epochs.lease(epoch)
                if found.listened is not None:
                    self.lease.observe(
                        epoch, found.listened, now, is_cut=self._is_cut, rest=found.rest
                    )
        elif self.contact and self.contact.control:
            # With no file there is no successor, and beats that have arrived will be heard.
            self._was_unreachable |= probe_port(self.contact.control, CONNECT_TIMEOUT) is not None
            if not self._was_unreachable:
                self.lease.extend(now)

    def _check_silence(self, now: float) -> None:
        """Log a long wait for a coordinator, and give up after --death-timeout."""
        timeout = format_duration(self._settings.death_timeout)
        if self._silence > self._settings.death_timeout:
            if self._was_stopped_since(-math.inf):
                raise PoolStopped
            raise ElasticMPIError(
                f"Gave up waiting for a coordinator after {timeout}: {self._awaited}. Check "
                "--scheduler-file and the coordinator's job, or raise --death-timeout."
            )
        overdue = QUIET_WAIT + (2 * self.welcome.beat_every if self.welcome else 0)
        if self._silence > overdue and now >= self._remind_due:
            self._remind_due = now + REMIND_EVERY
            self._log(f"is waiting up to {timeout} for a coordinator: {self._awaited}")

    def _was_stopped_since(self, since: float) -> bool:
        path = self._settings.scheduler_file
        return path is not None and was_stopped_since(path, since)

    def _log(self, text: str) -> None:
        if self._world.speaks:
            logger.info("Section %s %s.", self._world.spec.name, text)
