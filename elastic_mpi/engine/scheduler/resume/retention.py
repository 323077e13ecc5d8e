"""Decides what becomes of a copy that its task no longer needs.

With --resume it is retained until its script ends. It is then deleted if the script has succeeded,
and otherwise offered to the next.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.resume.dependencies import DependencyStore
from elastic_mpi.engine.scheduler.resume.index import CopyIndex, graph_id_on, key_on
from elastic_mpi.engine.scheduler.resume.reports import ReuseReports
from elastic_mpi.engine.scheduler.resume.scripts import Scripts
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import TaskRecord
from elastic_mpi.engine.scheduler.state.scripts import Fate, ScriptRecord
from elastic_mpi.store.results import discarding
from elastic_mpi.store.results.copies import Copy


class Retention:
    def __init__(
        self,
        state: PoolState,
        index: CopyIndex,
        scripts: Scripts,
        lists: DependencyStore,
        reports: ReuseReports,
    ) -> None:
        self._state = state
        self._store = state.store
        self._log = state.log
        self._index = index
        self._scripts = scripts
        self._lists = lists
        self._reports = reports
        self._enabled = state.settings.resume
        self._retainers: dict[Copy, ScriptRecord] = {}
        self._returned: dict[str, ScriptRecord] = {}  # These processes had the last coordinator.
        self._is_told_the_end = False
        self._is_ending = False
        self._was_shut_down = False
        self._run_succeeded = False
        self._store.on_lost = self.withdraw  # `results` takes this over, and passes such copies on.

    def offer_all(self, earlier: Iterable[Copy]) -> None:
        """Offer the copies that the state folder had when this coordinator began."""
        for copy in earlier:
            self._offer(copy)
        self._collect_garbage()

    def announce(self) -> None:
        if self._index.offered_values() and (self._enabled or not self._index.has_awaited):
            found = _amount(self._index.offers(), " of earlier runs")
            self._log.note(
                f"Offering {found} to tasks that have not changed."
                if self._enabled
                else f"Found {found}. Only --resume reuses them; they go when the room is needed."
            )

    # Copies

    def release(self, task: TaskRecord, copy: Copy) -> None:
        """Take over a copy that this task has had."""
        script = self._scripts.owner_of(task)
        self._release_for(script, copy, client_died=self._state.client_died.value)

    def _release_for(self, script: ScriptRecord, copy: Copy, *, client_died: bool) -> None:
        if self._enabled and script.fate is Fate.SUCCEEDED:
            self._store.drop(copy)
        elif self._enabled and script.fate is Fate.OPEN and not client_died:
            self._retain(copy, script)
        elif self._enabled or client_died or self._is_ending:
            if self._offer(copy) and self._enabled and script.fate is Fate.OPEN:
                script.orphaned.add(copy)  # The script may yet succeed, with another client.
        else:
            self._store.drop(copy)

    def give(self, task: TaskRecord, copy: Copy) -> None:
        """Hand a stored copy to a task, and relabel it so that a successor finds it there."""
        self.withdraw(copy)
        self._index.remove(copy)
        self._store.unmark_spare(copy)
        key = repr(task.key)
        if task.graph_id and (graph_id_on(copy), key_on(copy)) != (task.graph_id, key):
            self._store.relabel(copy, **{"mark": task.graph_id, "for": key})

    def withdraw(self, copy: Copy) -> None:
        """Stop retaining or offering a copy."""
        self._index.withdraw(copy)
        if script := self._retainers.pop(copy, None):
            script.retained.pop(copy, None)
            script.lent.discard(copy)

    def lend_to(self, asker: ScriptRecord) -> None:
        """Offer the copies of scripts without clients, which may have been killed unnoticed."""
        for script in self._scripts.open:
            if script is not asker and not script.connected:
                self._lend(script)

    def _retain(self, copy: Copy, script: ScriptRecord) -> None:
        if self._set_aside(copy):
            script.retained[copy] = None
            self._retainers[copy] = script

    def _lend(self, script: ScriptRecord) -> None:
        for copy in script.retained:
            self._index.offer(copy)
        script.lent.update(script.retained)
        script.retained.clear()

    def _offer(self, copy: Copy) -> bool:
        is_kept = self._set_aside(copy)
        if is_kept:
            self._index.offer(copy)
        return is_kept

    def _set_aside(self, copy: Copy) -> bool:
        """Keep a copy until its room is needed, and return whether it can be offered."""
        is_reusable = self._is_reusable(copy)
        if not (is_reusable or self._index.is_awaited(copy)):
            self._store.drop(copy)
        self._store.mark_spare(copy, goes_first="inner" in copy.label.meta)
        return is_reusable and copy in self._store.copies

    def _is_reusable(self, copy: Copy) -> bool:
        return copy.label.fingerprint is not None and self._lists.backs(copy.label)

    def _drop(self, copies: Iterable[Copy]) -> None:
        for copy in list(copies):
            self.withdraw(copy)
            self._store.drop(copy)

    def _collect_garbage(self) -> None:
        self._lists.collect()

    # A change of coordinator

    def on_client_returned(self, client: str, process: str) -> None:
        """Offer what the client's script has computed to nobody, as before the change."""
        script = self._scripts.of_client(client)
        if script and process not in self._returned:
            self._returned[process] = script
            for copy in self._index.awaited_by_process(process):
                self.withdraw(copy)

    def give_up_awaited(self) -> None:
        """Treat what no task has claimed as released, or as left by a script that has died."""
        for copy in self._index.give_up_awaited():
            script = self._returned.get(wire.process_of(graph_id_on(copy)))
            if script:
                self._release_for(script, copy, client_died=script.fate is Fate.FAILED)
            elif not self._is_reusable(copy):
                self._drop([copy])
        self._returned.clear()
        self._collect_garbage()

    # Scripts end

    def on_client_left(self, client: str, *, died: bool) -> None:
        """End a script with its last client, unless it will tell. Its keys are released by now."""
        script = self._scripts.remove_client(client)
        if script and script.fate is Fate.SUCCEEDED:
            self._collect_garbage()  # It has held some results to the last.
        if script is None or script.fate is not Fate.OPEN:
            return
        if self._is_ending or (self._enabled and self._is_told_the_end):
            return
        if died:
            self._fail(script, "A script's client has died")
        elif not (self._enabled and script.process):
            self._succeed(script)

    def on_script_ended(self, process: str, succeeded: bool) -> str | None:
        """End a script at its own word, and return what it should tell its user."""
        script = self._scripts.of_process(process)
        if script is None or self._is_ending or self._is_told_the_end:
            return None
        if succeeded:
            self._succeed(script)
            return None
        own = (task for task in self._state.tasks if self._scripts.owner_of(task) is script)
        in_use = filter(None, (task.copy or task.checkpoint for task in own))
        return self._fail(script, "A script has failed", filter(self._is_reusable, in_use))

    def await_exit_code(self) -> None:
        """Leave it to `run_ended` to say how scripts have ended."""
        self._is_told_the_end = True

    def run_ended(self, *, succeeded: bool) -> None:
        """End all scripts under `elastic-mpi run`, which share its exit code."""
        self._run_succeeded = succeeded and self._enabled
        if self._run_succeeded:
            for script in list(self._scripts.open):
                self._succeed(script)

    def _succeed(self, script: ScriptRecord) -> None:
        self._scripts.end(script, Fate.SUCCEEDED)
        self._reports.report_now(script)
        needless = self._needless_after(script)
        if needless:
            self._drop(needless)
            self._collect_garbage()
        script.clear_copies()

    def _fail(self, script: ScriptRecord, what: str, in_use: Iterable[Copy] = ()) -> str | None:
        self._scripts.end(script, Fate.FAILED)
        self._reports.report_now(script)
        self._lend(script)
        usable = (script.matched - script.objections.keys()) | script.orphaned
        left = _values_among({*script.lent, *filter(self._index.is_offered, usable), *in_use})
        for copy in script.lent:
            del self._retainers[copy]
        script.clear_copies()
        if not (self._enabled and left):
            return None
        text = _left_behind(left)
        self._log.note(f"{what}. {text}")
        return text

    def _needless_after(self, script: ScriptRecord) -> set[Copy]:
        """Return the copies that a script's success makes needless."""
        offers = script.lent | script.orphaned | script.matched | self._reports.useless_to(script)
        return {*script.retained, *filter(self._index.is_offered, offers)}

    # The coordinator ends

    def on_shutdown(self) -> None:
        """Note that a client has shut the pool down. Its script has yet to end."""
        self._was_shut_down = True

    def coordinator_ends(self) -> None:
        """Keep all that is released from now on for the next run, as no client has given it up."""
        self._is_ending = True

    def close(self, *, clients_go_on: bool) -> None:
        for script in self._scripts.open:
            self._reports.report_now(script)
        if not clients_go_on:
            self.give_up_awaited()
        for copy in list(self._store.copies):
            is_in_use = not self._store.is_spare(copy)
            is_useless = not self._is_reusable(copy) or (self._run_succeeded and is_in_use)
            is_awaited = clients_go_on and graph_id_on(copy)
            if copy.label.kind in (*discarding.VALUES, "shards") and is_useless and not is_awaited:
                self._store.drop(copy)
        self._collect_garbage()
        for script in self._scripts.open:
            may_succeed = not script.connected or self._was_shut_down
            if script.process and may_succeed and not self._is_told_the_end:
                discarding.claim(self._store, script.process, self._needless_after(script))
        left = _values_among(self._store.copies)
        is_news = self._enabled or not all(map(self._index.is_offered, left))
        if left and is_news and self._store.has_disk and not clients_go_on:
            self._log.note(_left_behind(left))

    def discard(self) -> dict[str, Any]:
        """Delete all spare copies. Those in use stay until released, but are never offered."""
        values = _values_among(self._store.copies)
        spare = list(filter(self._store.is_spare, values))
        self._drop(spare)
        self._lists.void_all()
        self._collect_garbage()
        self._store.write_soon()
        self._log.note(f"Discarded {_amount(spare)} (elastic-mpi discard).")
        return discarding.tally(spare) | {"in_use": len(values) - len(spare)}


def _values_among(copies: Iterable[Copy]) -> list[Copy]:
    return [copy for copy in copies if copy.label.kind in discarding.VALUES]


def _amount(copies: Iterable[Copy], of_what: str = "") -> str:
    return discarding.in_words(discarding.tally(copies), of_what)


def _left_behind(copies: Iterable[Copy]) -> str:
    return discarding.left_behind(discarding.tally(copies))
