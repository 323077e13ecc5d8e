"""A round's kind and its faults, as pure functions of its seed."""

import errno
import itertools
import random
import signal
from dataclasses import dataclass

LOST_AFTER = 3.0
SECTIONS = 3  # about how many are alive
COORDINATOR = "coordinator"  # whichever process that is at the time
CLIENT = "client"
DISK = "disk"
FILE = "file"  # the scheduler file
RESET = signal.SIGUSR2  # has the client break all its connections
GAPS = (0.2, 0.8, 1.5, 2.5)  # mostly there is time to recover, but trouble also comes in bursts

# These end their section.
ENDINGS = (
    "kill_at_once",
    "kill_one_by_one",
    "kill_launcher",
    "kill_rank",
    "cancel",
    "terminate_launcher",
    "warn",
    "drain",
    "freeze_for_good",
)
OTHERS = (
    *("freeze_briefly", "freeze_until_lost", "reset_client") * 3,
    *("crash_worker",) * 5,
    "kill_every_section",
    *("kill_coordinator", "stall_coordinator") * 2,
    "terminate_coordinator",
    "depose_coordinator",
    "kill_client_and_coordinator",
    "delete_scheduler_file",
)
DISK_FAULTS = ("slow_disk", "hang_disk") * 2 + ("fill_disk", "fill_whole_disk") + ("fail_disk",) * 2


@dataclass(frozen=True)
class Kind:
    """The periods share no factor, so consecutive seeds go through every combination."""

    seed: int

    @property
    def sections_stand_by(self):
        """Then any fault in a section may be one in the coordinator."""
        return self.seed % 2 == 1

    @property
    def has_disk_faults(self):
        return self.seed % 3 == 0

    @property
    def link_error(self):
        """The errno with which its file system refuses hard links, if it does."""
        errors = (errno.EOPNOTSUPP, None, errno.ENOSYS, None, errno.EPERM, None, None)
        return errors[self.seed % 7] if self.has_disk_faults else None

    @property
    def has_collections(self):
        """Few rounds have, as each new worker must then import pandas."""
        return self.seed % 5 == 0

    @property
    def has_wide_tasks(self):
        return self.seed % 5 == 2


@dataclass(frozen=True)
class Step:
    at: float
    action: str  # a method of `Stage`
    target: str
    incident: int  # shared by a fault and the steps that follow from it, such as a thaw

    def __str__(self):
        return f"{self.at:6.1f} s  {self.action} {self.target}"


def make_plan(seed, length):
    planner = _Planner(random.Random(seed), Kind(seed))
    for _ in range(SECTIONS):
        planner.add(0.0)
    now = 2.0
    for fault in _deal(planner.random, ENDINGS + OTHERS + DISK_FAULTS * Kind(seed).has_disk_faults):
        if now >= length:
            break
        now += planner.random.choice(GAPS) if planner.strike(fault, now) else 0.1
    return sorted(planner.steps, key=lambda step: step.at)


def _deal(random, deck):
    """From a shuffled deck, so that a short round has many kinds and a long one has all."""
    while True:
        yield from random.sample(deck, len(deck))


class _Planner:
    def __init__(self, random, kind):
        self.random, self._kind = random, kind
        self.steps = []
        self._incident = 0
        self._free_from = {}  # when each live section may next be struck
        self._coordinator_free_from = self._disk_free_from = 0.0
        self._names = (f"s{number}" for number in itertools.count(1))

    def add(self, at):
        name = next(self._names)
        self._free_from[name] = at + 0.5  # it may well be starting still
        self._do(at, "add", name)

    def strike(self, fault, at):
        """False if every target is still busy with an earlier fault."""
        self._incident += 1
        before = len(self.steps)
        free = [name for name, since in self._free_from.items() if since <= at]
        if fault == "reset_client":
            self._do(at, fault, CLIENT)
        elif fault == "delete_scheduler_file":
            self._do(at, fault, FILE)
        elif fault in DISK_FAULTS:
            self._strike_disk(fault, at)
        elif fault.endswith("_coordinator"):
            self._strike_coordinator(fault, at)
        elif fault == "kill_every_section":
            for name in free:
                self._end("kill_at_once", name, at)
        elif free:
            self._strike_section(fault, self._choose(free, at), at)
        return len(self.steps) > before

    def _choose(self, free, at):
        """Most faults are for a section that is at work, and the others may hit one that starts."""
        if self.random.random() < 0.15:
            return self.random.choice(free)
        name = self.random.choice(free[:2])
        if at >= max(self._coordinator_free_from, self._disk_free_from):
            self._do(at, "await_workers", name)
        return name

    def _strike_section(self, fault, name, at):
        if fault in ENDINGS:
            self._end(fault, name, at)
        elif fault.startswith("freeze"):
            thaw_at = at + LOST_AFTER * (0.3 if fault == "freeze_briefly" else 1.5)
            self._do(at, "freeze", name)
            self._do(thaw_at, "thaw", name)
            self._free_from[name] = thaw_at + 0.1
        else:
            self._do(at, fault, name)

    def _strike_disk(self, fault, at):
        if fault == "fill_whole_disk" and not self._kind.sections_stand_by:
            fault = "fill_disk"  # a coordinator that is no standby would rightly refuse to start
        if at >= self._disk_free_from:
            mended_at = at + self.random.choice((1.0, 3.0, 7.0))  # a pool's timeout is 5 s
            self._do(at, fault, DISK)
            self._do(mended_at, "mend_disk", DISK)
            self._disk_free_from = mended_at + 0.1
            if fault in ("fill_whole_disk", "fail_disk"):  # these matter most to a successor
                self._strike_coordinator("kill_coordinator", at)

    def _strike_coordinator(self, fault, at):
        if at < self._coordinator_free_from:
            return
        if at >= self._disk_free_from:
            self._do(at, "await_coordinator", COORDINATOR)
        elif fault == "depose_coordinator":  # its standby could outrun a successor that starts
            return
        if fault == "stall_coordinator":
            back_at = at + LOST_AFTER * self.random.choice((0.3, 1.2))
            self._do(at, "freeze", COORDINATOR)
            self._do(back_at, "thaw", COORDINATOR)
        elif fault == "depose_coordinator":
            back_at = at + LOST_AFTER * 2
            self._do(at, "add_standby", COORDINATOR)
            self._do(at, "freeze", COORDINATOR)
            self._do(back_at, "thaw", COORDINATOR)
        else:
            back_at = at + self.random.uniform(0.0, 1.0)
            self._do(at, fault, COORDINATOR)
            self._do(back_at, "resume", COORDINATOR)
        self._coordinator_free_from = back_at + 1.0

    def _end(self, fault, name, at):
        if fault == "freeze_for_good":
            self._do(at, "freeze", name)
            self._do(at + LOST_AFTER * self.random.uniform(0.5, 1.5), "kill_at_once", name)
        elif fault == "cancel":  # as Slurm does it, with a KillWait that may be too short
            self._do(at, "terminate_all", name)
            self._do(at + self.random.choice((0.1, 0.5, 3.0)), "kill_at_once", name)
        else:
            self._do(at, fault, name)
        del self._free_from[name]
        self.add(at + self.random.uniform(0.0, 0.5))

    def _do(self, at, action, target):
        self.steps.append(Step(round(at, 2), action, target, self._incident))
