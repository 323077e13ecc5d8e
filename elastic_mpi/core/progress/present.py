"""What only a live coordinator knows: what runs now, what waits, and what is in the way.

The fields of `TaskRow` are those of `tasks --json`: add fields, but rename and remove none.
"""

from __future__ import annotations

from msgspec import Struct

from elastic_mpi.core.pool.messages import Subprocess


class TaskRow(Struct):
    key: str
    call: str | None
    state: str  # "running", "waiting", "failed", "finished" or "released"
    reason: str | None = None  # what it waits for, or its error
    age: float | None = None  # of its running attempt
    attempt: int | None = None
    section: str | None = None
    rank: int | None = None
    host: str | None = None
    memory: int | None = None  # of its worker, with the subprocesses
    cancelled: bool = False  # nobody wants its result, but it runs on


class TaskList(Struct):
    tasks: list[TaskRow]
    more: bool = False  # the limit left some out


class TaskDetails(Struct):
    row: TaskRow
    timeout: float | None = None
    stack: str = ""
    remark: str = ""
    subprocesses: tuple[Subprocess, ...] = ()
    inputs: list[TaskRow] = []  # some of those that it waits for
    blockers: list[TaskRow] = []  # some of the tasks that must end first


class Matches(Struct):
    """The tasks that a key, or a part of one, may stand for."""

    found: TaskList
    details: list[TaskDetails]  # if all have one key. It can have a cancelled attempt as well


class Present(Struct):
    stalls: list[str] = []
    rate: float | None = None  # tasks a second
    time_left: float | None = None
    oldest: TaskRow | None = None
    cancelled: int = 0
    standbys: int = 0
    bans: dict[str, float] = {}  # the seconds that are left, by host


class Cancellation(Struct):
    key: str
    dependents: int = 0  # that were cancelled with it
    replaced: str | None = None  # the worker that had to go
    ended_before: bool = False
    problem: str | None = None  # it continues a sentence that begins with the key
