"""Describes what a result was made from, and judges whether that is still the same.

A `Module` or a `Fact` has a stamp of something as a task found or left it. A worker stamps the same
thing again, and the result may be reused if the two stamps are equal.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple


class Module(NamedTuple):
    """A module that was loaded when a result was computed."""

    name: str
    path: str
    stamp: str


class Subject(IntEnum):
    """What a fact is about. The numbers are stored with kept results."""

    INPUT = 0  # The task has read this path, or has looked for it.
    OUTPUT = 1  # The task has written or removed this path.
    ADDITION = 2  # The task has appended to this table. The detail is the size that it left.
    LISTING = 3  # The task has listed the names in this folder.
    MATCHES = 4  # The task has listed the paths that match this pattern.
    FOLDER = 5  # Any file below this folder may have been read. The detail has the exceptions.
    VARIABLE = 6
    PROGRAM = 7  # The task has run the program that the PATH has under this name.
    START_FOLDER = 8  # The task may have made absolute paths out of relative ones.
    GLOBAL = 9  # The task's module had this global before tasks were observed.
    DATED_INPUT = 10  # State folder format 2 has only the size and date of an input.
    UNKNOWN = 11  # The name says why the pool cannot know what the task has read.
    PRESENCE = 12  # Only the existence of this path matters.
    SETTING = 13  # The task names this key of Dask's configuration.


class Fact(NamedTuple):
    """One thing that a result depends on, besides its task and the modules."""

    subject: int
    name: bytes
    stamp: str = ""  # This is empty for what was missing.
    detail: str = ""


class Freshness(IntEnum):
    """One worker's finding about a module or a fact. The highest of several findings counts."""

    ABSENT = 0  # Another section, with other modules or disks, may well have it.
    SAME = 1
    STALE = 2  # The module is the same on disk, but the worker has loaded another version.
    CHANGED = 3


_WORDS: dict[int, str] = {
    Subject.INPUT: "the input {}",
    Subject.OUTPUT: "the output {}",
    Subject.ADDITION: "the output {}",
    Subject.LISTING: "the list of files in {}",
    Subject.MATCHES: "the list of files that match {}",
    Subject.FOLDER: "the folder {}",
    Subject.VARIABLE: "the variable {}",
    Subject.PROGRAM: "the program {}",
    Subject.START_FOLDER: "the workers' start folder",
    Subject.GLOBAL: "the value of {}",
    Subject.DATED_INPUT: "the input {}",
    Subject.PRESENCE: "the file {}",
    Subject.SETTING: "Dask's setting {}",
}


def unknown(why: str) -> Fact:
    """Return a fact that never holds. `why` continues the words "a task"."""
    return Fact(Subject.UNKNOWN, why.encode(errors="backslashreplace"))


def presence(name: bytes, stamp: str) -> Fact:
    return Fact(Subject.PRESENCE, name, stamp and "present")


def of_checkpoint(facts: Iterable[Fact]) -> set[Fact]:
    """Loosen the facts of an attempt that goes on after its checkpoint, and may write again."""
    return {
        presence(fact.name, fact.stamp) if fact.subject == Subject.OUTPUT else fact
        for fact in facts
        if fact.stamp or fact.subject != Subject.OUTPUT
    }


def counts_at_a_restart(item: Module | Fact) -> bool:
    """Return whether something is compared for a script that goes on in a later job.

    One run would not have repeated its tasks for a doubt or for another job's variables, and a
    campaign that did so might never end. Files count, as the script may have emptied its outputs.
    """
    return isinstance(item, Module) or item.subject not in (Subject.UNKNOWN, Subject.VARIABLE)


def judge(fact: Fact, stamp: str) -> Freshness:
    """Compare a fact with the stamp that a worker gives its subject now."""
    if fact.subject == Subject.UNKNOWN:
        return Freshness.CHANGED
    if stamp == fact.stamp:
        return Freshness.SAME
    return Freshness.CHANGED if stamp else Freshness.ABSENT


def objection(item: Module | Fact, findings: Sequence[tuple[Freshness, str]]) -> str | None:
    """Return why the workers' findings forbid reusing what was made from `item`, or None."""
    finding, what = max(findings)
    if finding is Freshness.SAME:
        return None
    if isinstance(item, Fact):
        name = item.name.decode(errors="replace")
        if item.subject == Subject.UNKNOWN:
            return f"a task {name}"
        what = _WORDS[item.subject].format(name)
        if not item.stamp:
            return f"{what} was missing, and is there now"
    if finding is Freshness.ABSENT:
        return f"the workers do not find {what}"
    if finding is Freshness.STALE:
        return f"workers still run another version of {what} (client.restart() renews them)"
    if isinstance(item, Module) and what.startswith("/") and item.path not in ("", what):
        return f"{what} differs from {item.path}"
    return f"{what} has changed since"
