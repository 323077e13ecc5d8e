"""A round's faults, as a pure function of its seed."""

import itertools
import random
import signal
from dataclasses import dataclass

LOST_AFTER = 5.0
SECTIONS = 2  # about how many are alive
COORDINATOR = "coordinator"  # whichever process that is at the time
CLIENT = "client"
RESET = signal.SIGUSR2  # has the client break all its connections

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
    "freeze_briefly",
    "freeze_until_lost",
    "crash_worker",
    "crash_worker",
    "kill_every_section",
    "add",
    "kill_coordinator",
    "terminate_coordinator",
    "stall_coordinator",
    "depose_coordinator",
    "kill_client_and_coordinator",
    "reset_client",
)
# One more than this could make an innocent task fail, and rightly: it is Dask's allowed-failures.
MAX_CRASHES = 3


@dataclass(frozen=True)
class Fault:
    at: float
    action: str  # a method of `Stage`
    target: str

    def __str__(self):
        return f"{self.at:6.1f} s  {self.action} {self.target}"


def sections_stand_by(seed):
    """Then any fault in a section may be one in the coordinator."""
    return seed % 2 == 1


def make_plan(seed, length):
    planner = _Planner(random.Random(seed))
    for _ in range(SECTIONS):
        planner.add(0.0)
    now = 4.0
    for kind in _deal(planner.random):
        if now >= length:
            break
        planner.strike(kind, now)
        # Mostly there is time to recover, but trouble also comes in bursts.
        now += planner.random.choice((0.3, 2.0, 3.5, 5.0)) * planner.random.uniform(0.7, 1.3)
    return sorted(planner.faults, key=lambda fault: fault.at)


def _deal(random):
    """From a shuffled deck, so that a short round has many kinds and a long one has all."""
    while True:
        yield from random.sample(ENDINGS + OTHERS, len(ENDINGS + OTHERS))


class _Planner:
    def __init__(self, random):
        self.random = random
        self.faults = []
        self._free_from = {}  # when each live section may next be struck
        self._coordinator_free_from = 0.0
        self._names = (f"s{number}" for number in itertools.count(1))

    def add(self, at):
        name = next(self._names)
        self._free_from[name] = at + 1.0  # it may well be starting still
        self._do(at, "add", name)

    def strike(self, kind, at):
        free = [name for name, since in self._free_from.items() if since <= at]
        if kind == "add":
            self.add(at)
        elif kind == "reset_client":
            self._do(at, kind, CLIENT)
        elif kind.endswith("_coordinator"):
            self._strike_coordinator(kind, max(at, self._coordinator_free_from))
        elif kind == "kill_every_section":
            for name in free:
                self._end("kill_at_once", name, at)
        elif free:
            name = self.random.choice(free)
            # On a slow machine, most faults would otherwise hit a section that is still starting.
            if self.random.random() < 0.8 and at >= self._coordinator_free_from:
                self._do(at, "await_work", name)
            self._strike_section(kind, name, at)

    def _strike_section(self, kind, name, at):
        if kind in ENDINGS:
            self._end(kind, name, at)
        elif kind.startswith("freeze"):
            thaw_at = at + LOST_AFTER * (0.3 if kind == "freeze_briefly" else 1.5)
            self._do(at, "freeze", name)
            self._do(thaw_at, "thaw", name)
            self._free_from[name] = thaw_at
        elif sum(fault.action == kind for fault in self.faults) < MAX_CRASHES:
            self._do(at, kind, name)

    def _strike_coordinator(self, kind, at):
        if kind == "stall_coordinator":
            back_at = at + LOST_AFTER * self.random.choice((0.3, 1.2))
            self._do(at, "freeze", COORDINATOR)
            self._do(back_at, "thaw", COORDINATOR)
        elif kind == "depose_coordinator":
            back_at = at + LOST_AFTER * 1.6
            self._do(at, "add_standby", COORDINATOR)
            self._do(at, "freeze", COORDINATOR)
            self._do(back_at, "thaw", COORDINATOR)
        else:
            back_at = at + self.random.uniform(0.0, 2.0)
            self._do(at, kind, COORDINATOR)
            self._do(back_at, "resume", COORDINATOR)
        self._coordinator_free_from = back_at + 1.0

    def _end(self, kind, name, at):
        if kind == "freeze_for_good":
            self._do(at, "freeze", name)
            self._do(at + LOST_AFTER * self.random.uniform(0.5, 1.5), "kill_at_once", name)
        elif kind == "cancel":  # as Slurm does it, with a KillWait that may be too short
            self._do(at, "terminate_all", name)
            self._do(at + self.random.choice((0.1, 0.5, 3.0)), "kill_at_once", name)
        else:
            self._do(at, kind, name)
        del self._free_from[name]
        if len(self._free_from) < SECTIONS:
            self.add(at + self.random.uniform(0.0, 1.5))

    def _do(self, at, action, target):
        self.faults.append(Fault(round(at, 2), action, target))
