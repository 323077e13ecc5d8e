"""What rounds have done, in figures that add up."""

from collections import Counter
from dataclasses import dataclass, field, fields

from chaoslib.checks import troubles
from chaoslib.plan import COORDINATOR, DISK

MAX_FAILED_ROUNDS = 10  # then a goal is given up


@dataclass
class Tally:
    rounds: int = 0
    faults: Counter = field(default_factory=Counter)  # those that reached a live target, by kind
    workloads: Counter = field(default_factory=Counter)
    changes: int = 0  # of coordinator
    tasks: int = 0
    slow_tasks: int = 0
    slow_runs: int = 0  # that got to their end

    @classmethod
    def of_round(cls, entries, refused_drains, changes):
        met = [entry["at"] for entry in entries if entry["event"] == "met"]
        faults = Counter(_kind(fault) for fault in troubles(entries) if _was_felt(fault, met))
        done = (entry["workload"] for entry in entries if entry["event"] == "done")
        ends = [entry for entry in entries if entry["event"] == "end"]
        slow = [end["task"] for end in ends if end["slow"]]
        return cls(
            rounds=1,
            faults=faults - Counter(drain=refused_drains),
            workloads=Counter(name.rstrip("0123456789") for name in done),
            changes=changes,
            tasks=len({end["task"] for end in ends}),
            slow_tasks=len(set(slow)),
            slow_runs=len(slow),
        )

    def __add__(self, other):
        return Tally(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))

    def __str__(self):
        return (
            f"{self.faults.total():,} faults, {self.changes:,} changes of coordinator, "
            f"{self.workloads.total():,} workloads, {self.tasks:,} tasks, "
            f"{self.slow_runs / max(1, self.slow_tasks):.3f} completed runs for each slow task"
        )

    def details(self):
        for title, counts in (("Faults", self.faults), ("Workloads", self.workloads)):
            yield f"{title}: " + ", ".join(f"{name} {n:,}" for name, n in sorted(counts.items()))


class Score:
    """A whole run, and when it is over. Zero stands for no goal, and for no time limit."""

    def __init__(self, goal, duration):
        self._goal, self._duration = goal, duration
        self._total, self._in_a_row, self._failed = Tally(), 0, 0

    def add(self, tally, has_passed):
        self._total += tally
        self._in_a_row = self._in_a_row + tally.faults.total() if has_passed else 0
        self._failed += not has_passed

    @property
    def has_passed(self):
        return not self._failed and self._in_a_row >= self._goal

    def wants_more(self, seconds):
        if not self._goal:
            return seconds < self._duration
        in_time = not self._duration or seconds < self._duration
        return in_time and self._in_a_row < self._goal and self._failed < MAX_FAILED_ROUNDS

    def progress(self, seconds):
        rate = 60 * self._total.faults.total() / seconds
        return (
            f"{self._total.rounds - self._failed} of {self._total.rounds} rounds passed in "
            f"{seconds / 60:.1f} min, at {rate:.0f} faults a minute. "
            f"{self._in_a_row:,} faults have passed in a row."
        )

    def summary(self, seconds):
        return [f"In all: {self._total}", *self._total.details(), self.progress(seconds)]


def _kind(fault):
    is_coordinators = (fault["action"], fault["target"]) == ("freeze", COORDINATOR)
    return "freeze_coordinator" if is_coordinators else fault["action"]


def _was_felt(fault, met):
    """A fault of the disk counts only if some process has run into it."""
    until = fault.get("mended", fault["until"])
    return fault["target"] != DISK or any(fault["began"] <= at <= until for at in met)
