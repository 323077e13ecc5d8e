"""Offers the copies that one run has stored to the tasks of a later run.

Where results are reused, a copy has its origin (`origins.py`): a fingerprint of the task and its
inputs (`fingerprints.py`), and the modules and facts that it depended on (`dependencies.py`). When
a task no longer needs its copy, `retention.py` keeps it, and offers it in `index.py` according to
how its script ends (`scripts.py`, `script_ends.py`). The index also has the copies of the last
coordinator, under their graph ids, for `failover`.

When a graph comes, `reuse.py` asks `matching.py` for copies with the same fingerprints, and holds
their tasks while `validator.py` has workers check the dependencies. `results` adopts those that
pass, and `reports.py` tells the user why the others did not. `migration.py` updates the
fingerprints of an earlier format.
"""

from __future__ import annotations

from collections import defaultdict
from itertools import chain

from elastic_mpi.engine.scheduler.resume import dependencies
from elastic_mpi.engine.scheduler.resume.index import CopyIndex
from elastic_mpi.engine.scheduler.resume.matching import Matcher
from elastic_mpi.engine.scheduler.resume.migration import Migration, is_of_format_2
from elastic_mpi.engine.scheduler.resume.origins import Origins
from elastic_mpi.engine.scheduler.resume.reports import ReuseReports
from elastic_mpi.engine.scheduler.resume.retention import Retention
from elastic_mpi.engine.scheduler.resume.reuse import Reuse
from elastic_mpi.engine.scheduler.resume.script_ends import ScriptEnds
from elastic_mpi.engine.scheduler.resume.scripts import Graph, Scripts
from elastic_mpi.engine.scheduler.resume.validator import CacheValidator
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import TaskRecord


class Resume:
    def __init__(self, state: PoolState, *, clients_may_return: bool) -> None:
        store = state.store
        earlier = defaultdict(list)
        for copy in store.earlier:
            earlier[copy.label.kind].append(copy)
        self.index = CopyIndex(store, awaited=store.earlier if clients_may_return else ())
        store.earlier.clear()

        lists = dependencies.DependencyStore(store, earlier.pop(dependencies.KIND, []))
        self.scripts = Scripts()
        self.origins = Origins(state, lists)
        reports = ReuseReports(state, self.index)
        self.retention = Retention(state, self.index, self.scripts, lists, reports)
        self.retention.take_leftovers(chain.from_iterable(earlier.values()))
        is_old = any(is_of_format_2(copy.label) for copy in earlier["result"])
        migration = Migration(state, self.index, self.origins) if is_old else None
        matcher = Matcher(state, self.index, self.origins, lists, self.scripts, migration)
        validator = CacheValidator(state)
        self.script_ends = ends = ScriptEnds(state, self.scripts, self.retention)
        self.reuse = Reuse(state, self.scripts, ends, self.retention, matcher, validator, reports)

        state.jobs.add(lists.tick)
        state.jobs.add(reports.tick)

    def on_graph(
        self, graph: Graph, wanted: list[TaskRecord], tasks: list[TaskRecord], *, is_replayed: bool
    ) -> None:
        """Take note of a graph before any of its tasks is placed."""
        script = self.scripts.submitter(graph.client, graph.parent)
        self.scripts.own(script, tasks)
        if graph.parent:
            self.origins.on_submitted(graph.parent, tasks)
        # A replayed graph first takes what was its own, and `failover` then asks for the rest.
        if not (graph.has_actors or is_replayed):
            self.reuse.look_for_copies(script, wanted)
