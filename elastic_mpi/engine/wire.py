"""What the pool's scheduler and its workers say to each other beyond Dask's own messages.

A section can outlive its coordinator and join one of a later release. Raise `VERSION` with any
change here that an earlier release would misread.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

from dask.typing import Key
from msgspec import Struct

from elastic_mpi.core.pool.slots import Slot

VERSION = 3

# Entries of a worker's start-up information, which the scheduler has as `WorkerState.extra`.
IDENTITY = "elastic-mpi"
TAKES_NANNY_PLUGINS = IDENTITY
GUEST_OF = "elastic-mpi-guest-of"  # a stock worker, below a rank's Nanny: see `guest_of`

# Entries of Dask's handshake. On each connection that a worker opens, this has the worker's `id`.
CALLER = "elastic-mpi-worker"
# A caller gives the address of its own end.
DIALS_FROM = "elastic-mpi-dials-from"
# The names of the next three have the version in them. A client and a coordinator of different
# releases therefore see none of them, and treat each other as stock Dask.
LINKS_PREFIX = "elastic-mpi-links"
LINKS = f"{LINKS_PREFIX}-{VERSION}"  # A coordinator gives its `LinkOptions`.
SCRIPT = f"elastic-mpi-script-{VERSION}"  # A script gives its name.
RESUMES = f"elastic-mpi-resumes-{VERSION}"  # A coordinator with --resume says where its files are.

# A snapshot of the user's modules: the message that brings one to the scheduler or to a worker,
# the field of a graph that names one, and the start-up information that lists a worker's.
CODE = "elastic-mpi-code"

# How Dask names the client that a worker makes for its tasks. With another name it is the user's
# own, which shares a process with the worker and must outlive it.
WORKER_CLIENT = "Client-worker-"

# Why a worker is turned away. It ends quietly, and its rank joins again.
RANK_GIVEN_UP = "its rank was given up"

Message = dict[str, Any]


class Identity(Struct, frozen=True):
    """Which rank supervises a worker."""

    peer: str
    serial: int
    job_memory: int | None  # what it may grow to, where its memory limit is only its share
    version: int = VERSION
    slot: Slot | None = None


class Home(Struct, frozen=True):
    """From a rank to its worker: where its coordinator is."""

    address: str
    pool: str = ""  # empty if it can have no successor
    epoch: int = 0
    shared_folders: tuple[str, ...] = ()  # that all of its jobs see


class HeldLocks(TypedDict):
    semaphores: Sequence[tuple[Any, int, Any]]  # the name, and how many leases for how long
    leases: Sequence[tuple[str, Any]]  # the id, and the semaphore's name
    multi_locks: Sequence[tuple[str, Sequence[Any], int]]  # the id, the names and how many of them


class RunningAttempt(NamedTuple):
    """One that runs, or whose outcome the last coordinator may not have heard."""

    key: Key
    graph_id: str | None
    run_id: int
    seconds: float
    has_ended: bool


class Holdings(TypedDict):
    """What a worker brings to a new coordinator, in a field `holdings` of its registration."""

    values: Sequence[tuple[Key, str | None, int]]  # with the graph_id and the size of each
    used: Sequence[tuple[Key, Key]]  # values, and the last task to have begun with each
    attempts: Sequence[tuple[Any, ...]]
    client: str | None
    locks: HeldLocks
    teams: Sequence[tuple[Key, int, Sequence[int]]]  # key, run id and ranks


# From the scheduler to a worker

COMPUTE = "compute-parcel"
RECALL = "steal-request"
BARRIER = "barrier"  # its `number`. See `core.messages.Barrier`
ALLOW_COMPANY = "allow-company"
TELL_OF_END = "tell-of-end"
PEERS_LEFT = "remove-workers"
SAVING = "saving"
GRAPH_ID = "graph_id"
CAUGHT_UP = "caught-up"  # to a client too: what it has brought is in place, and it may call again
REFRESH_NANNY_PLUGINS = "refresh_nanny_plugins"
SAVE_RESULTS = "save_results"
EXAMINE = "examine_basis"


class RunOptions(NamedTuple):
    """How a worker is to run a task."""

    is_coro: bool
    alone: bool
    has_checkpoint: bool
    stakes: Sequence[Any] | None  # the fields of its `Stakes`, or None if it is never kept
    room: int  # on the disk, for a copy of its result
    code: str | None  # the id of a snapshot of the user's modules, which has been sent ahead
    was_sent_before: bool
    needs_checksum: bool
    is_final: bool  # no other task uses its result
    local_paths: Sequence[bytes]  # that its inputs name, in the local folders of any job
    vouch: bool  # tell which files it read
    graph_id: str | None
    team: Mapping[str, Any] | None  # of a wide task: the numbers of its `ranks`, and `slots`


def compute(stock: Message, packed: Any, terms: RunOptions) -> Message:
    """Dask's `compute-task`, with the task as bytes."""
    stock.update(op=COMPUTE, run_spec=packed, terms=tuple(terms))
    return stock


def code(packed: bytes) -> Message:
    return {"op": CODE, "packed": packed}


def recall(key: Key, stimulus_id: str) -> Message:
    """Give this task back, unless it has begun. A stock worker understands it too."""
    return {"op": RECALL, "key": key, "stimulus_id": stimulus_id}


def allow_company(key: Key) -> Message:
    """This task need no longer run alone."""
    return {"op": ALLOW_COMPANY, "key": key}


def tell_of_end(key: Key, run_id: int) -> Message:
    """Say when this attempt has left its thread. Dask says nothing of a task that was released."""
    return {"op": TELL_OF_END, "key": key, "run_id": run_id}


def saving(key: Key, seconds: float) -> Message:
    """Begin no task that uses this result for so long, or until this comes again with zero."""
    return {"op": SAVING, "key": key, "seconds": seconds}


def graph_id(key: Key, graph_id: str) -> Message:
    """Of a value that the worker has not computed itself."""
    return {"op": GRAPH_ID, "key": key, "graph_id": graph_id}


def peers_left(addresses: list[str], stimulus_id: str) -> Message:
    return {"op": PEERS_LEFT, "workers": addresses, "stimulus_id": stimulus_id}


# From a worker to the scheduler

STARTED = "task-started"
ATTEMPT_ENDED = "attempt-ended"
RECALL_ANSWER = "steal-response"
SOURCES = "sources"
OUTDATED = "outdated"
REACH = "elastic-mpi-reach"  # a topic of Dask's events: whether a `peer` was `reached`
NOTES = "notes"  # a field of Dask's `task-finished` and `task-erred`


class TaskReport(TypedDict, total=False):
    copy: Sequence[bytes | bytearray | memoryview]  # of a small result
    size: int  # of a larger one's copy
    file: str  # the name that it was granted
    written: float  # the file is whole, and took so many seconds
    unsaved: bool  # unless it is `written`, it needs a copy, which `SAVE_RESULTS` makes
    stalled: bool  # the disk is slow or hangs
    unwritten: str  # why this worker cannot write there
    unpicklable: str  # why the result has no copy
    bound: str  # what it refers to that goes with its worker
    scratch: str  # a folder that is needed for as long as the task may run again
    shards: bool  # it says where the shards of a shuffle are
    local: bytes  # a path that it names, which goes with its job
    checksum: int  # of its value
    inputs: list[tuple[Key, int]]  # with a checkpoint: the checksums of the task's inputs
    signalled: bool  # present if a subprocess ended: whether a signal is known to have ended one
    shielded: bool  # all that ended were out of a warning's reach, and have succeeded
    interrupted: bool  # its outcome is void: the pool has signalled its program, for one
    program_failed: bool  # one that `run_program` has started
    read: list[tuple[bytes, int, int, int]]  # files that its arguments name, as `File` has them
    altered: list[bytes]  # such files that changed while it ran


def started(key: Key, run_id: int) -> Message:
    return {"op": STARTED, "key": key, "run_id": run_id}


def seceded(key: Key, run_id: int) -> Message:
    """Dask's own message, once more."""
    news = {"op": "long-running", "compute_duration": None, "stimulus_id": "seceded"}
    return {**news, "key": key, "run_id": run_id}


def outdated(key: Key, run_id: int, module: str) -> Message:
    """This task cannot begin, as the worker has imported another version of the module."""
    return {"op": OUTDATED, "key": key, "run_id": run_id, "module": module}


def attempt_ended(run_id: int) -> Message:
    return {"op": ATTEMPT_ENDED, "run_id": run_id}


def given_back(key: Key, stimulus_id: str) -> Message:
    return {"op": RECALL_ANSWER, "key": key, "state": "ready", "stimulus_id": stimulus_id}


def sources_loaded(sources: Mapping[str, Sequence[str]]) -> Message:
    return {"op": SOURCES, "sources": sources}


# A worker also calls the handlers that `engine/scheduler/server.py` adds to Dask's.

# Between a client's link and the scheduler

LINK = "link"  # a call, in place of Dask's `register-client`
REPLAY, REPLAYED = OF_A_REPLAY = "replay", "replayed"
USES = "uses"  # a graph's `graph_id`, and as `aliases` those of the earlier tasks that it uses
SETTLED = "settled"  # the `graph_ids` of graphs, and the keys of `unattended` tasks that have ended
OBTAINED = "obtained"  # the `keys` of unfinished futures that have come from another client
VERSIONS = "versions"  # the `digests` of modules that some script of the pool has imported
STOPPED = "stopped"
FIRE = "fire"  # the `keys` that the client leaves unattended
UNATTENDED = "fire-and-forget"  # a client in name only, of Dask's


class LinkOptions(Struct, frozen=True):
    pool: str
    campaign: str  # empty if the coordinator can have no successor
    epoch: int
    address: str
    scheduler_file: str | None
    patience: float


def make_graph_id(process: str, number: object) -> str:
    return f"{process}/{number}"


def process_of(graph_id: str | None) -> str:
    return (graph_id or "").partition("/")[0]


# From a script to the scheduler

SCRIPT_ENDED = "script_ended"


def script_ended(process: str, succeeded: bool) -> Message:
    return {"op": SCRIPT_ENDED, "process": process, "succeeded": succeeded}


def guest_of(peer: str, serial: int, _worker: object) -> tuple[str, int]:
    return peer, serial
