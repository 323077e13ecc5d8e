"""Defines what the pool's scheduler, workers and clients exchange beyond Dask's own messages.

Raise `VERSION` with any change here. A coordinator refuses a worker of another version, and a
client of another version works as a stock client.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

from dask.typing import Key
from msgspec import Struct

from elastic_mpi.core.pool.slots import Slot

VERSION = 5

# These are entries of a worker's start-up information, which the scheduler has as
# `WorkerState.extra`.
IDENTITY = "elastic-mpi"
GUEST_OF = "elastic-mpi-guest-of"  # A stock worker under a rank's Nanny gives `guest_of`.

# These are entries of Dask's handshake. A worker gives its `id` on each connection it opens.
CALLER = "elastic-mpi-worker"
# A caller gives the address of its own end.
DIALS_FROM = "elastic-mpi-dials-from"
# The names of the next four have the version in them. A client and a coordinator of different
# releases therefore see none of them, and treat each other as stock Dask.
LINKS_PREFIX = "elastic-mpi-links"
LINKS = f"{LINKS_PREFIX}-{VERSION}"  # A coordinator gives its `LinkOptions`.
SCRIPT = f"elastic-mpi-script-{VERSION}"  # A script gives its name.
CAMPAIGN = f"elastic-mpi-campaign-{VERSION}"  # A script that has been restarted gives the same.
RESUMES = f"elastic-mpi-resumes-{VERSION}"  # A coordinator that reuses says where its files are.

# This names three things about a snapshot of the user's modules: the message that brings one to the
# scheduler or a worker, the field of a graph that names one, and the start-up information that
# lists those that a worker has.
CODE = "elastic-mpi-code"

# Dask gives this prefix to the client that a worker makes for its tasks. A client with another name
# is the user's own, which may share a process with the worker and must outlive it.
WORKER_CLIENT = "Client-worker-"

# A worker that is refused with this text ends quietly, and its rank joins again.
RANK_GIVEN_UP = "its rank was given up"

Message = dict[str, Any]
# A run id tells one value of a task from the next. A value that no attempt has made has None.
RunIds = Mapping[Key, int | None]


class Identity(Struct, frozen=True):
    """Says which rank supervises a worker."""

    peer: str
    serial: int
    # The worker may grow to this size, if its memory limit is only its share of the job's.
    job_memory: int | None
    version: int = VERSION
    slot: Slot | None = None


class Home(Struct, frozen=True):
    """Tells a worker where its coordinator is. Its rank sends this."""

    address: str
    pool: str = ""  # This is empty if the coordinator can have no successor.
    epoch: int = 0
    shared_folders: tuple[str, ...] = ()  # All jobs of the pool see these.
    own_paths: tuple[str, ...] = ()  # These files and folders are the pool's own.


class HeldLocks(TypedDict):
    """The locks that a worker or client claims again from a new coordinator."""

    # Each has its name, its number of leases and their timeout.
    semaphores: Sequence[tuple[Any, int, Any]]
    leases: Sequence[tuple[str, Any]]  # Each has its id and its semaphore's name.
    # Each has its id, the names of its locks, and how many of them it needs.
    multi_locks: Sequence[tuple[str, Sequence[Any], int]]


class RunningAttempt(NamedTuple):
    """An attempt that runs, or whose outcome the last coordinator may not have heard."""

    key: Key
    graph_id: str | None
    run_id: int
    seconds: float
    has_ended: bool


class Holdings(TypedDict):
    """The state that a worker brings to a new coordinator, as `holdings` in its registration."""

    values: Sequence[tuple[Key, str | None, int]]  # Each has its key, graph id and size.
    # Each value is paired with the last task that began with it as an input.
    used: Sequence[tuple[Key, Key]]
    attempts: Sequence[tuple[Any, ...]]  # Each has the fields of a `RunningAttempt`.
    client: str | None
    locks: HeldLocks
    # Each multi-rank task has its key, run id and ranks.
    rank_groups: Sequence[tuple[Key, int, Sequence[int]]]


# The scheduler sends these to a worker.

COMPUTE = "compute-parcel"
RETRACT = "steal-request"
BARRIER = "barrier"  # It has the `number` of a `core.pool.messages.Barrier`.
END_ISOLATION = "end-isolation"
REPORT_END = "report-end"
PEERS_LEFT = "remove-workers"
SAVING = "saving"
GRAPH_ID = "graph_id"
CURRENT_VALUES = "current-values"
# This goes to clients too. What the receiver has brought is in place, and it may call again.
CAUGHT_UP = "caught-up"
REFRESH_NANNY_PLUGINS = "refresh_nanny_plugins"
SAVE_RESULTS = "save_results"
SET_GRAPH_IDS = "set_graph_ids"
VALIDATE = "validate_dependencies"


class RunOptions(NamedTuple):
    """Tells a worker how to run a task."""

    is_coro: bool
    alone: bool
    has_checkpoint: bool
    # These are the fields of its `RecomputeCost`, or None if its result is never kept.
    cost: Sequence[Any] | None
    code: str | None  # This is the id of a snapshot of the user's modules, which was sent ahead.
    was_sent_before: bool
    needs_checksum: bool
    input_run_ids: RunIds
    is_final: bool  # No other task uses its result.
    local_paths: Sequence[bytes]  # Its inputs name these paths in the local folders of any job.
    is_observed: bool  # The worker must report what the task has read and written.
    graph_id: str | None
    # A multi-rank task has the numbers of its `ranks`, and their `slots`.
    rank_group: Mapping[str, Any] | None


def compute(stock: Message, packed: Any, options: RunOptions) -> Message:
    """Turn Dask's `compute-task` into our message, which has the task as bytes."""
    stock.update(op=COMPUTE, run_spec=packed, option_values=tuple(options))
    return stock


def code(packed: bytes) -> Message:
    return {"op": CODE, "packed": packed}


def retract(key: Key, stimulus_id: str) -> Message:
    """Ask for a task back, unless it has begun. A stock worker understands this too."""
    return {"op": RETRACT, "key": key, "stimulus_id": stimulus_id}


def end_isolation(key: Key) -> Message:
    """Say that a task need no longer run alone."""
    return {"op": END_ISOLATION, "key": key}


def report_end(key: Key, run_id: int) -> Message:
    """Ask to hear when an attempt has left its thread. Dask reports nothing of a released task."""
    return {"op": REPORT_END, "key": key, "run_id": run_id}


def saving(key: Key, seconds: float) -> Message:
    """Hold back the tasks that use a result for so long, or until this comes again with zero."""
    return {"op": SAVING, "key": key, "seconds": seconds}


def graph_id(key: Key, graph_id: str) -> Message:
    """Give the graph id of a value that the worker has not computed itself."""
    return {"op": GRAPH_ID, "key": key, "graph_id": graph_id}


def acquire_replicas(
    who_has: Mapping[Key, Sequence[str]],
    nbytes: Mapping[Key, int],
    run_ids: RunIds,
    stimulus_id: str,
) -> Message:
    """Make Dask's order to fetch results, with their run ids. The worker's `add-keys` has those."""
    order = {"op": "acquire-replicas", "who_has": who_has, "nbytes": nbytes}
    return {**order, "run_ids": run_ids, "stimulus_id": stimulus_id}


def current_values(run_ids: RunIds, stimulus_id: str) -> Message:
    """Have a worker drop any other values that it has under these keys."""
    return {"op": CURRENT_VALUES, "run_ids": run_ids, "stimulus_id": stimulus_id}


def peers_left(addresses: list[str], stimulus_id: str) -> Message:
    return {"op": PEERS_LEFT, "workers": addresses, "stimulus_id": stimulus_id}


# A worker sends these to the scheduler.

STARTED = "task-started"
ATTEMPT_ENDED = "attempt-ended"
RETRACT_REPLY = "steal-response"
SOURCES = "sources"
OUTDATED = "outdated"
REACH = "elastic-mpi-reach"  # This topic of Dask's events says whether a `peer` was `reached`.
REPORT = "report"  # This field of Dask's `task-finished` and `task-erred` has a `TaskReport`.


class TaskReport(TypedDict, total=False):
    """A worker's report about an attempt, a result or a checkpoint."""

    copy: Sequence[bytes | bytearray | memoryview]  # A small result is sent along.
    size: int  # This is the size of a larger result's copy.
    file: str  # The coordinator has granted this file name for the copy.
    written: float  # The file is complete, and took this many seconds to write.
    unsaved: bool  # Unless it is `written`, the result still needs a copy from `SAVE_RESULTS`.
    writing: bool  # Its file is still being written.
    cpu: float  # Its copy has taken so many seconds of a processor.
    disk_full: bool  # Its file has met a full disk or quota.
    stalled: bool  # The disk is slow or hangs.
    unwritten: str  # This says why the worker cannot write to the state folder.
    unpicklable: str  # This says why the result has no copy.
    bound: str  # This describes what the result refers to that ends with its worker.
    scratch: str  # This folder is needed for as long as the task may run again.
    shards: bool  # The result says where the shards of a shuffle are.
    local: bytes  # The result names this path, which ends with its job.
    checksum: int  # This is the checksum of the result's value.
    inputs: list[tuple[Key, int]]  # A checkpoint has the checksums of the task's inputs.
    # This is present if a subprocess has ended, and true if a signal is known to have ended one.
    signalled: bool
    shielded: bool  # All subprocesses that ended were shielded from warnings, and succeeded.
    interrupted: bool  # The outcome is void, as when the pool has signalled the task's program.
    program_failed: bool  # A program that `run_program` started has failed.
    # An observed attempt depends on these, each given with the fields of a `Fact`.
    facts: list[tuple[Any, ...]]
    unused: list[str]  # It does not depend on these modules, which its worker has loaded.


class FileGrant(TypedDict):
    """The file that a worker may write."""

    name: str
    path: str


# A file that a worker has written is given by its path, its size and the key in it.
ValueFile = tuple[str, int, str]


class CheckpointReply(TypedDict, total=False):
    """The coordinator's answer to a call about a checkpoint."""

    refused: str  # This says why it is not saved, and what would help.
    for_good: bool  # It would be of no use to try again.
    grant: FileGrant
    file: ValueFile
    state: tuple[Any, Sequence[int]]  # These are its joined frames, and their sizes.
    is_plain: bool  # Otherwise the frames hold a pickle of the state.


def started(key: Key, run_id: int) -> Message:
    return {"op": STARTED, "key": key, "run_id": run_id}


def seceded(key: Key, run_id: int) -> Message:
    """Repeat Dask's own message that a task has seceded, for a new coordinator."""
    news = {"op": "long-running", "compute_duration": None, "stimulus_id": "seceded"}
    return {**news, "key": key, "run_id": run_id}


def outdated(key: Key, run_id: int, module: str) -> Message:
    """Say that a task cannot begin, as the worker has imported another version of a module."""
    return {"op": OUTDATED, "key": key, "run_id": run_id, "module": module}


def attempt_ended(run_id: int) -> Message:
    return {"op": ATTEMPT_ENDED, "run_id": run_id}


def retracted(key: Key, stimulus_id: str) -> Message:
    return {"op": RETRACT_REPLY, "key": key, "state": "ready", "stimulus_id": stimulus_id}


def sources_loaded(sources: Mapping[str, Sequence[str]]) -> Message:
    return {"op": SOURCES, "sources": sources}


# A worker also calls the handlers that `engine/scheduler/server.py` adds to Dask's.

# A client's link and the scheduler exchange these.

LINK = "link"  # This call takes the place of Dask's `register-client`.
REPLAY = "replay"
REPLAYED = "replayed"
REPLAY_OPS = REPLAY, REPLAYED
# It has a `graph_id`, and as `aliases` the graph ids of the earlier tasks that the graph uses.
USES = "uses"
# It has the `graph_ids` of settled graphs, and the keys of `unattended` tasks that have ended.
SETTLED = "settled"
OBTAINED = "obtained"  # It has the `keys` of unfinished futures that came from another client.
VERSIONS = "versions"  # It has the `digests` of modules that any script of the pool has imported.
STOPPED = "stopped"
FIRE = "fire"  # It has the `keys` that the client leaves unattended.
UNATTENDED = "fire-and-forget"  # Dask holds those keys under this client name.


class LinkOptions(Struct, frozen=True):
    """A coordinator's description of itself, by which a client can find it again."""

    pool: str
    campaign: str  # This is empty if the coordinator can have no successor.
    epoch: int
    address: str
    scheduler_file: str | None
    death_timeout: float  # Both ends wait this long for each other (--death-timeout).


def make_graph_id(process: str, number: object) -> str:
    return f"{process}/{number}"


def process_of(graph_id: str | None) -> str:
    return (graph_id or "").partition("/")[0]


# A script sends this to the scheduler.

SCRIPT_FAILED = "script_failed"


def script_failed(process: str) -> Message:
    return {"op": SCRIPT_FAILED, "process": process}


def guest_of(peer: str, serial: int, _worker: object) -> tuple[str, int]:
    """Return a stock worker's entry `GUEST_OF`, which names its rank."""
    return peer, serial
