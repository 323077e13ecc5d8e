"""Follows a client's stream, so that it can tell a new coordinator all that still matters."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from dask.typing import Key
from distributed import Client
from distributed.core import error_message
from distributed.protocol import Serialized

from elastic_mpi.code.loading import modules
from elastic_mpi.code.snapshot import Snapshot
from elastic_mpi.core.failover.submissions import Submission, Submissions
from elastic_mpi.engine import wire
from elastic_mpi.engine.comm import script_end
from elastic_mpi.engine.comm.lasting import Batch
from elastic_mpi.engine.comm.script_code import ScriptCode

# These estimate the size of the Python objects around a graph's pickle.
_GRAPH_BYTES = 2500
_KEY_BYTES = 250
_numbers = itertools.count()


class Replay:
    """Remembers what one client has submitted and still needs."""

    def __init__(self, code: ScriptCode) -> None:
        self.submissions = Submissions()
        self._code = code
        self._snapshots: dict[str, Snapshot] = {}  # The coordinator has been sent these.
        self._topics: dict[Any, wire.Message] = {}

    def attach_snapshot(self, message: wire.Message) -> list[wire.Message]:
        """Name the snapshot in a graph, and return the message that brings it if it is new."""
        if message["op"] != "update-graph":
            return []
        snapshot = message[wire.CODE] if wire.CODE in message else self._code.take()
        message[wire.CODE] = snapshot and snapshot.id
        if snapshot is None or snapshot.id in self._snapshots:
            return []
        self._snapshots[snapshot.id] = snapshot
        return [wire.code(snapshot.packed)]

    def on_sending(self, message: wire.Message) -> None:
        """Give a graph its graph id, and record what the client submits or leaves unattended."""
        if message["op"] == "update-graph":
            graph_id = wire.make_graph_id(script_end.process_name(), next(_numbers))
            message["stimulus_id"] = graph_id
            # A frame can be the memory of an array that the script goes on to change.
            frames = [bytes(frame) for frame in message["expr_ser"].frames]
            message["expr_ser"] = Serialized(message["expr_ser"].header, frames)
            size = sum(map(len, frames)) + _GRAPH_BYTES + _KEY_BYTES * len(message["keys"])
            self.submissions.sent(graph_id, message, size)
        elif message["op"] == "client-desires-keys" and message.get("client") == wire.UNATTENDED:
            message["op"] = wire.FIRE  # Unlike Dask's message, this one shows who sent it.
            del message["client"]
            self.submissions.fired(message["keys"])

    def on_confirmed(self, message: wire.Message) -> None:
        """Record a message that the coordinator has processed."""
        match message["op"]:
            case "update-graph":
                self.submissions.confirmed(message["stimulus_id"], message["keys"])
            case "client-releases-keys" | "cancel-keys":
                self.submissions.released(message["keys"])
            case "subscribe-topic":
                self._topics[message["topic"]] = message
            case "unsubscribe-topic":
                self._topics.pop(message["topic"], None)

    def intercept(self, message: wire.Message) -> bool:
        """Record a message from the coordinator, and return whether to hide it from Dask."""
        match message["op"]:
            case wire.USES:
                self.submissions.uses(message["graph_id"], message["aliases"])
            case wire.SETTLED:
                self.submissions.settled(message["graph_ids"])
                self.submissions.ended(message["unattended"])
            case wire.OBTAINED:
                self.submissions.obtained(message["keys"])
            case wire.VERSIONS:
                modules.record_versions(message["digests"])
            case op:
                if op == "restart":
                    self.submissions.restarted()
                    self._code.rescan()
                return False
        return True

    def batches_for_successor(
        self, client: Client, unconfirmed: Iterable[Batch], locks: wire.HeldLocks
    ) -> list[Batch]:
        """Return what was confirmed, then the rest as it was sent, then the futures' states."""
        submissions = self.submissions
        settled = [graph_id for graph_id, each in submissions.graphs.items() if each.is_settled]
        submissions.coordinator_changed()
        batches = [[m for m in batch if m["op"] not in wire.REPLAY_OPS] for batch in unconfirmed]
        states: dict[str, list[Key]] = defaultdict(list)
        for key, state in list(client.futures.items()):
            states[state.status].append(key)
        coming = {k for batch in batches for m in batch if "expr_ser" in m for k in m["keys"]}
        submissions.obtained(key for key in states["finished"] if key not in coming)
        known = {*submissions.graphs.values(), *submissions.held.values()}
        beginning = {
            "op": wire.REPLAY,
            "graphs": [each.graph for each in submissions.graphs.values() if each.is_confirmed],
            "settled": settled,
            "aliases": {each.graph_id: each.aliases for each in known if each.aliases},
            "held": _by_graph_id(submissions.held),
            "unattended": list(submissions.unattended),
            "locks": locks,
        }
        end = {
            "op": wire.REPLAYED,
            "finished": states["finished"],
            "cancelled": states["cancelled"],
            "errors": [(key, _error_of(client.futures[key])) for key in states["error"]],
        }
        in_use = {each.graph[wire.CODE] for each in submissions.graphs.values()} - {None}
        self._snapshots = {name: self._snapshots[name] for name in in_use}
        snapshots = [wire.code(each.packed) for each in self._snapshots.values()]
        return [[*self._topics.values(), *snapshots, beginning], *batches, [end]]


def _by_graph_id(keys: Mapping[Any, Submission]) -> dict[str, list[Key]]:
    grouped = defaultdict(list)
    for key, submission in keys.items():
        grouped[submission.graph_id].append(key)
    return dict(grouped)


def _error_of(state: Any) -> dict[str, Any]:
    return dict(error_message(state.exception.with_traceback(state.traceback)))
