"""The answers that only a live coordinator can give: what runs, what waits, and what blocks it.

The fields of `TaskRow` are those of `tasks --json`: add fields, but rename and remove none.
"""

from __future__ import annotations

from msgspec import Struct

from elastic_mpi.core.pool.messages import Subprocess


class TaskRow(Struct):
    """One task, as `tasks` lists it.

    `key` is its key as text, and `call` its function and arguments. Its `state` is running,
    waiting, failed, finished or released, and `reason` is what it waits for, or its error.

    `attempt` is the number of its running attempt, and `age` how long that has run. `section`,
    `rank` and `host` say where. `memory` is the bytes that its worker uses, with the subprocesses.
    It is `cancelled` if nobody wants its result.
    """

    key: str
    call: str | None
    state: str
    reason: str | None = None
    age: float | None = None
    attempt: int | None = None
    section: str | None = None
    rank: int | None = None
    host: str | None = None
    memory: int | None = None
    cancelled: bool = False


class TaskList(Struct):
    """Some `tasks`. There are `more` if the limit has left some out."""

    tasks: list[TaskRow]
    more: bool = False


class TaskDetails(Struct):
    """One task, as `explain` shows it."""

    row: TaskRow
    timeout: float | None = None
    stack: str = ""
    remark: str = ""
    subprocesses: tuple[Subprocess, ...] = ()
    inputs: list[TaskRow] = []  # These are some of the inputs that it waits for.
    blockers: list[TaskRow] = []  # These are some of the tasks that must end first.


class Matches(Struct):
    """The tasks that a key, or a part of one, may stand for."""

    found: TaskList
    # These are given if all have one key, which can have a cancelled attempt as well.
    details: list[TaskDetails]


class Present(Struct):
    """The part of `status` that is not in the journal."""

    stalls: list[str] = []
    rate: float | None = None  # This is in tasks a second.
    time_left: float | None = None
    oldest: TaskRow | None = None
    cancelled: int = 0
    standbys: int = 0
    bans: dict[str, float] = {}  # These are the seconds that are left, by host.


class Cancellation(Struct):
    """The outcome of cancelling one task."""

    key: str
    dependents: int = 0  # This many were cancelled with it.
    replaced: str | None = None  # This worker had to be replaced to end the task.
    ended_before: bool = False
    problem: str | None = None  # This continues a sentence that begins with the key.
