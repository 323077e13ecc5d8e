"""What becomes of a copy that is no longer needed, which depends on how its script ends.

With --resume it is held until then: deleted if the script succeeds, and else offered to the next.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from distributed.scheduler import TaskState

from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.resume import dependencies, file_histories
from elastic_mpi.engine.scheduler.resume.index import CopyIndex, graph_id_on, key_on
from elastic_mpi.engine.scheduler.resume.offers import Offers
from elastic_mpi.engine.scheduler.resume.origins import Origins
from elastic_mpi.engine.scheduler.resume.reports import ReuseReports
from elastic_mpi.engine.scheduler.state.graph_ids import GraphIds
from elastic_mpi.engine.scheduler.state.scripts import Fate, ScriptRecord, Scripts
from elastic_mpi.store.journal.pool_log import PoolLog
from elastic_mpi.store.results import discarding
from elastic_mpi.store.results.copies import Copy, CopyStore

# A file that is edited as soon as its script has ended must not pass for one that the script wrote.
DEATH_IS_NOTICED_WITHIN = 0.5
END_IS_NOTICED_WITHIN = 0.05


class Retention:
    def __init__(
        self,
        store: CopyStore,
        graph_ids: GraphIds,
        heritage: CopyIndex,
        log: PoolLog,
        *,
        enabled: bool,
    ) -> None:
        self._store, self._log, self.enabled = store, log, enabled
        self.graph_ids, self._heritage = graph_ids, heritage
        self._returned: dict[str, ScriptRecord] = {}  # from the last coordinator, by process
        earlier = defaultdict(list)
        for copy in store.earlier:
            earlier[copy.label.kind].append(copy)
        store.earlier.clear()
        store.on_lost = self.withdraw  # until there are results in use
        self.scripts = Scripts()
        self._bases = dependencies.DependencyStore(store, earlier.pop(dependencies.KIND, []))
        self.histories = file_histories.FileHistories(store, earlier.pop(file_histories.KIND, []))
        self.origins = Origins(self._bases, self.histories, self.scripts, graph_ids)
        self.offers = Offers(self.origins, self._bases)
        self.reports = ReuseReports(self.offers, log)
        self.is_told_the_end = False  # by `elastic-mpi run`, which has the exit code
        self._holders: dict[Copy, ScriptRecord] = {}
        self._coordinator_ends = self._was_shut_down = self._run_succeeded = False
        for copies in earlier.values():
            for copy in copies:
                self._offer(copy)
        self._collect()

    def announce(self) -> None:
        if self.offers.values() and (self.enabled or not self._heritage):
            found = _amount(self.offers, " of earlier runs")
            self._log.note(
                f"Offering {found} to tasks that have not changed."
                if self.enabled
                else f"Found {found}. Only --resume reuses them; they go when the room is needed."
            )

    def tick(self, now: float) -> None:
        self.reports.tick(now)
        for script in self.scripts.open:
            if script.clients:
                alive_at = time.time() - DEATH_IS_NOTICED_WITHIN
                self.histories.ran_until(script.name, alive_at, at_once=False)

    # Copies

    def release(self, ts: TaskState, copy: Copy, *, client_died: bool) -> None:
        self._release_for(self.scripts.owner_of(ts), copy, client_died=client_died)

    def _release_for(self, script: ScriptRecord, copy: Copy, *, client_died: bool) -> None:
        if self.enabled and script.fate is Fate.SUCCEEDED:
            self._store.drop(copy)
        elif self.enabled and script.fate is Fate.OPEN and not client_died:
            self._hold(copy, script)
        elif self.enabled or client_died or self._coordinator_ends:
            if self._offer(copy) and self.enabled and script.fate is Fate.OPEN:
                script.orphaned.add(copy)  # the script may yet succeed, with another client
        else:
            self._store.drop(copy)

    def take(self, copy: Copy, ts: TaskState) -> None:
        self.withdraw(copy)
        self._store.take_back(copy)
        graph_id, key = self.graph_ids.of(ts), repr(ts.key)
        if graph_id and (graph_id_on(copy), key_on(copy)) != (graph_id, key):
            self._store.relabel(copy, **{"mark": graph_id, "for": key})  # for a successor to find

    def withdraw(self, copy: Copy) -> None:
        """It is held or offered no longer, if it was."""
        self.offers.withdraw(copy)
        if script := self._holders.pop(copy, None):
            script.held.pop(copy, None)
            script.lent.discard(copy)

    def lend_to(self, asker: ScriptRecord) -> None:
        """A script that has closed its clients may have been killed since, and never say so."""
        for script in self.scripts.open:
            if script is not asker and not script.clients:
                self._lend(script)

    def _hold(self, copy: Copy, script: ScriptRecord) -> None:
        if self._set_aside(copy):
            script.held[copy] = None
            self._holders[copy] = script

    def _lend(self, script: ScriptRecord) -> None:
        for copy in script.held:
            self.offers.add(copy)
        script.lent.update(script.held)
        script.held.clear()

    def _offer(self, copy: Copy) -> bool:
        if is_kept := self._set_aside(copy):
            self.offers.add(copy)
        return is_kept

    def _set_aside(self, copy: Copy) -> bool:
        if not ((is_of_use := self._can_be_reused(copy)) or copy in self._heritage):
            self._store.drop(copy)
        self._store.set_aside(copy, goes_first="inner" in copy.label.meta)
        return is_of_use and copy in self._store.copies

    def _can_be_reused(self, copy: Copy) -> bool:
        return copy.label.fingerprint is not None and self._bases.backs(copy.label)

    def _drop(self, copies: Iterable[Copy]) -> None:
        for copy in list(copies):
            self.withdraw(copy)
            self._store.drop(copy)

    def _collect(self) -> None:
        labels = [copy.label for copy in self._store.copies if copy.label.fingerprint]
        running = {script.name for script in self.scripts.open}
        self.histories.keep_only(self._bases.collect(labels) | running)

    # A change of coordinator

    def client_returned(self, client: str, process: str) -> None:
        """What its script has computed is on offer to nobody, as before the change."""
        if (script := self.scripts.of_client(client)) and process not in self._returned:
            self._returned[process] = script
            for copy in self._heritage.of_process(process):
                self.withdraw(copy)

    def give_up_heritage(self) -> None:
        """What no task has claimed was released, or is of a script that has died."""
        for copy in self._heritage.give_up():
            script = self._returned.get(wire.process_of(graph_id_on(copy)))
            if script:
                self._release_for(script, copy, client_died=script.fate is Fate.FAILED)
            elif not self._can_be_reused(copy):
                self._drop([copy])
        self._returned.clear()
        self._collect()

    # Scripts end

    def client_left(self, client: str, *, died: bool) -> None:
        """After its keys have been released."""
        script = self.scripts.left(client)
        if script and script.fate is Fate.SUCCEEDED:
            self._collect()  # it has held some results to the last
        if script is None or script.fate is not Fate.OPEN:
            return
        margin = DEATH_IS_NOTICED_WITHIN if died else END_IS_NOTICED_WITHIN
        self.histories.ran_until(script.name, time.time() - margin, at_once=True)
        if self._coordinator_ends or (self.enabled and self.is_told_the_end):
            return
        if died:
            self._fail(script, "A script's client has died")
        elif not (self.enabled and script.process):  # it will not say more
            self._succeed(script)

    def script_ended(
        self, process: str, succeeded: bool, in_use: Mapping[TaskState, Copy]
    ) -> str | None:
        """Returns what the script should tell its user."""
        script = self.scripts.of_process(process)
        if script is None or self._coordinator_ends or self.is_told_the_end:
            return None
        if succeeded:
            self._succeed(script)
            return None
        self.histories.ran_until(script.name, time.time() - END_IS_NOTICED_WITHIN, at_once=True)
        own = (copy for ts, copy in in_use.items() if self.scripts.owner_of(ts) is script)
        return self._fail(script, "A script has failed", filter(self._can_be_reused, own))

    def run_ended(self, *, succeeded: bool) -> None:
        """All scripts under `elastic-mpi run` share its exit code."""
        self._run_succeeded = succeeded and self.enabled
        for script in list(self.scripts.open) if self._run_succeeded else ():
            self._succeed(script)

    def _succeed(self, script: ScriptRecord) -> None:
        self.scripts.ended(script, Fate.SUCCEEDED)
        self.reports.conclude(script)
        if (spent := self._spent_by(script)) or script.name in self.histories:
            self._drop(spent)
            self._collect()
        _clear(script)

    def _fail(self, script: ScriptRecord, what: str, in_use: Iterable[Copy] = ()) -> str | None:
        self.scripts.ended(script, Fate.FAILED)
        self.reports.conclude(script)
        self._lend(script)
        usable = (script.matched - script.objections.keys()) | script.orphaned
        left = script.lent | {copy for copy in usable if copy in self.offers} | set(in_use)
        left = {copy for copy in left if copy.label.kind in discarding.VALUES}
        for copy in script.lent:
            del self._holders[copy]
        _clear(script)
        if not (self.enabled and left):
            return None
        self._log.note(f"{what}. {(text := _left_behind(left))}")
        return text

    def _spent_by(self, script: ScriptRecord) -> set[Copy]:
        """What its success makes needless."""
        offers = script.lent | script.orphaned | script.matched | self.reports.never_for(script)
        return {*script.held, *(copy for copy in offers if copy in self.offers)}

    # The coordinator ends

    def shut_down(self) -> None:
        """By a client, whose script has yet to end."""
        self._was_shut_down = True

    def coordinator_ends(self) -> None:
        """What is released from now on was not given up by its client, and is for the next run."""
        self._coordinator_ends = True

    def close(self, *, clients_go_on: bool) -> None:
        for script in self.scripts.open:
            self.reports.conclude(script)
        if not clients_go_on:
            self.give_up_heritage()
        for copy in list(self._store.copies):
            is_in_use = not self._store.is_spare(copy)
            is_useless = not self._can_be_reused(copy) or (self._run_succeeded and is_in_use)
            is_awaited = clients_go_on and graph_id_on(copy)
            if copy.label.kind in (*discarding.VALUES, "shards") and is_useless and not is_awaited:
                self._store.drop(copy)
        self._collect()
        for script in self.scripts.open:
            may_succeed = not script.clients or self._was_shut_down
            if script.process and may_succeed and not self.is_told_the_end:
                discarding.claim(self._store, script.process, self._spent_by(script))
        left = [copy for copy in self._store.copies if copy.label.kind in discarding.VALUES]
        if (
            left
            and not clients_go_on
            and self._store.has_disk
            and (self.enabled or any(c not in self.offers for c in left))
        ):
            self._log.note(_left_behind(left))

    def discard(self) -> dict[str, Any]:
        """What is in use stays until it is released, but is never offered."""
        values = [copy for copy in self._store.copies if copy.label.kind in discarding.VALUES]
        spare = list(filter(self._store.is_spare, values))
        self._drop(spare)
        self._bases.void_all()
        self._collect()
        self._store.write_soon()
        self._log.note(f"Discarded {_amount(spare)} (elastic-mpi discard).")
        return discarding.tally(spare) | {"in_use": len(values) - len(spare)}


def _clear(script: ScriptRecord) -> None:
    for collection in (
        script.held,
        script.lent,
        script.orphaned,
        script.matched,
        script.objections,
    ):
        collection.clear()


def _amount(copies: Iterable[Copy], of_what: str = "") -> str:
    return discarding.in_words(discarding.tally(copies), of_what)


def _left_behind(copies: Iterable[Copy]) -> str:
    return discarding.left_behind(discarding.tally(copies))
