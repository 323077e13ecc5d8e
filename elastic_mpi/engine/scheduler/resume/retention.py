"""Decides what becomes of a copy that its task no longer needs.

It stays as a spare if a later run can reuse it, or if a user has asked for it and may want to load
it. Only `discard` or a lack of room deletes a spare. --cache offers each reusable one at once.
--resume waits until its script has left, and offers it until that is known to have succeeded.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

from elastic_mpi.core.results.cost import SMALL
from elastic_mpi.core.resume.retention import CAMPAIGN, INNER, SCRIPT, is_for_the_user
from elastic_mpi.engine.carried import Carried
from elastic_mpi.engine.scheduler.resume.dependencies import DependencyStore
from elastic_mpi.engine.scheduler.resume.index import CopyIndex, graph_id_on, key_on
from elastic_mpi.engine.scheduler.resume.reports import ReuseReports
from elastic_mpi.engine.scheduler.resume.scripts import Scripts
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import TaskRecord
from elastic_mpi.engine.scheduler.state.scripts import ScriptRecord
from elastic_mpi.store.results import discarding
from elastic_mpi.store.results.copies import Copy
from elastic_mpi.store.results.kept import Label
from elastic_mpi.store.results.spares import Tier

_SWEEP_PACKAGE = "elastic_mpi.sweep."  # `map` keeps its rows in a folder of its own.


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
        self._settings = state.settings
        self._store = state.store
        self._log = state.log
        self._index = index
        self._scripts = scripts
        self._lists = lists
        self._reports = reports
        self.client_closes = Carried(False)  # Dask is releasing what a client has held to its end.
        self._retainers: dict[Copy, ScriptRecord] = {}
        self._leftovers: list[Copy] = []  # These wait for the exit codes to be read.
        self._is_ending = False
        self._store.on_lost = self.withdraw  # `results` takes this over, and passes such copies on.

    # The coordinator begins

    def take_leftovers(self, earlier: Iterable[Copy]) -> None:
        """Take over the copies that the state folder had when this coordinator began."""
        for copy in earlier:
            self._set_aside(copy)
            if self._settings.reuses:
                self._leftovers.append(copy)
        self._lists.collect()

    def offer_leftovers(self) -> None:
        for copy in self._leftovers:
            self._offer(copy)
        self._leftovers.clear()

    def announce(self) -> None:
        if self._settings.reuses:
            if offered := _values_among(self._index.offers()):
                found = _amount(offered, " of earlier runs")
                self._log.note(f"Offering {found} to tasks that have not changed.")
        elif not self._index.has_awaited and (kept := _values_among(self._store.copies)):
            found = _amount(kept, " of earlier runs")
            self._log.note(f"Found {found}. They stay until their room is needed.")

    # Copies that tasks have

    def sign(self, task: TaskRecord, label: Label) -> Label:
        """Add to a new copy's label what will decide its fate."""
        if not _is_the_users(task):
            return dataclasses.replace(label, fingerprint=None, meta={**label.meta, INNER: True})
        if label.fingerprint:
            script = self._scripts.owner_of(task)
            label.meta[SCRIPT] = script.signature
            if script.campaign:
                label.meta[CAMPAIGN] = script.campaign
        return label

    def on_wanted(self, task: TaskRecord) -> None:
        """Note that a client asks for a result, which may have been a mere input."""
        if task.copy:
            self._unmark_inner(task, task.copy)

    def _unmark_inner(self, task: TaskRecord, copy: Copy) -> None:
        if INNER in copy.label.meta and _is_the_users(task):
            self._store.relabel(copy, **{INNER: None})

    def give(self, task: TaskRecord, copy: Copy) -> None:
        """Hand a stored copy to a task, and relabel it so that a successor finds it there."""
        self.withdraw(copy)
        self._index.remove(copy)
        self._store.unmark_spare(copy)
        key = repr(task.key)
        if task.graph_id and (graph_id_on(copy), key_on(copy)) != (task.graph_id, key):
            self._store.relabel(copy, **{"mark": task.graph_id, "for": key})
        if task.ts.who_wants:
            self._unmark_inner(task, copy)
        self._sign_over(copy, self._scripts.owner_of(task))

    def release(self, task: TaskRecord, copy: Copy) -> None:
        """Take over a copy that this task has had."""
        is_left = self._state.client_died.value or self.client_closes.value or self._is_ending
        if not self._is_reusable(copy):
            self._set_aside(copy, was_dropped=not is_left)
            return
        self._set_aside(copy)
        script = self._scripts.owner_of(task)
        if self._settings.cache or self._state.client_died.value:
            self._offer(copy)
        elif not script.connected:
            self._offer(copy, dropped_by=script.process)
        elif self._store.is_spare(copy):
            script.retained[copy] = None
            self._retainers[copy] = script

    # Spare copies

    def on_compared(self, copy: Copy, *, is_outdated: bool) -> None:
        """Move an offer that workers have checked forward or back in the order of eviction."""
        # Without its checksum, the users of a value that has changed would seem to fit.
        if is_outdated and copy.label.kind in discarding.VALUES:
            self._store.mark_spare(copy, Tier.OUTDATED)
        elif not is_outdated:
            self._store.mark_spare(copy, _tier_of(copy))
            if self._settings.cache:
                self._index.renew(copy)

    def inherit(self, script: ScriptRecord, copies: Iterable[Copy]) -> None:
        """Have a script's success finish these copies too, as it has tasks like theirs."""
        for copy in copies:
            if not self._scripts.is_finished(copy):
                self._sign_over(copy, script)

    def _sign_over(self, copy: Copy, script: ScriptRecord) -> None:
        if copy.label.fingerprint and copy.label.meta.get(SCRIPT) != script.signature:
            self._store.relabel(copy, **{SCRIPT: script.signature})

    def _set_aside(self, copy: Copy, *, was_dropped: bool = False) -> None:
        """Keep a copy until its room is needed, or delete it if it can serve nobody."""
        if was_dropped:
            is_kept = copy.whole_size <= SMALL and self._is_of_use(copy)
        else:
            is_kept = self._is_of_use(copy) or self._index.is_awaited(copy)
        if is_kept:
            self._store.mark_spare(copy, Tier.DROPPED if was_dropped else _tier_of(copy))
        else:
            self._store.drop(copy)

    def _offer(self, copy: Copy, dropped_by: str | None = None) -> None:
        is_open = self._settings.cache or not self._scripts.is_finished(copy)
        is_usable = self._store.is_spare(copy) and self._is_reusable(copy)
        if self._settings.reuses and is_open and is_usable:
            self._index.offer(copy, dropped_by)

    def withdraw(self, copy: Copy) -> None:
        """Stop retaining or offering a copy."""
        self._index.withdraw(copy)
        if script := self._retainers.pop(copy, None):
            del script.retained[copy]

    def _is_of_use(self, copy: Copy) -> bool:
        label = copy.label
        is_listed = is_for_the_user(label.kind, label.fingerprint, label.meta)
        return (is_listed and self._store.has_disk) or self._is_reusable(copy)

    def _is_reusable(self, copy: Copy) -> bool:
        return copy.label.fingerprint is not None and self._lists.backs(copy.label)

    def _drop(self, copies: Iterable[Copy]) -> None:
        for copy in list(copies):
            self.withdraw(copy)
            self._store.drop(copy)

    # A change of coordinator

    def on_client_returned(self, process: str) -> None:
        """Withhold what a script has computed for as long as it runs, as before the change."""
        if not self._settings.cache:
            for copy in filter(self._index.is_offered, self._index.awaited_by_process(process)):
                self._index.offer_of(copy).dropped_by = process

    def give_up_awaited(self) -> None:
        """Delete the copies that stayed only for tasks which have not come back."""
        self._drop(copy for copy in self._index.give_up_awaited() if not self._is_of_use(copy))
        self._lists.collect()

    # Scripts end

    def on_client_left(self, client: str, *, died: bool) -> None:
        """Offer what a script has dropped, if this was its last client. Its keys are released."""
        script = self._scripts.remove_client(client)
        if script is None:
            return
        self._reports.report_now(script)
        self._offer_retained(script, dropped_by=None if died else script.process)
        if died and not self._is_ending and (text := self._left_by(script.process)):
            self._log.note(f"A script's client has died. {text}")

    def on_script_failed(self, process: str) -> str | None:
        """Take a script's word that it has failed, and return what it should tell its user."""
        if script := self._scripts.of_process(process):
            self._reports.report_now(script)
            self._offer_retained(script, dropped_by=None)
        text = self._left_by(process)
        if text:
            self._log.note(f"A script has failed. {text}")
        return text

    def on_scripts_succeeded(self, signatures: set[str]) -> None:
        if signatures <= self._scripts.succeeded:
            return
        self._scripts.succeeded |= signatures
        if not self._settings.cache:
            for copy in list(filter(self._scripts.is_finished, self._index.offers())):
                self._index.withdraw(copy)
        self._demote_superseded()

    def _demote_superseded(self) -> None:
        """Let a finished result give way first, if the same call has a newer one."""
        seen = set()
        superseded = []
        for copy in self._store.spares.newest_first():
            label = copy.label
            if label.fingerprint and label.kind == "result":
                if label.fingerprint in seen and self._scripts.is_finished(copy):
                    superseded.append(copy)
                seen.add(label.fingerprint)
        for copy in reversed(superseded):
            self._store.mark_spare(copy, Tier.OUTDATED)

    def signatures_in_use(self) -> set[str | None]:
        signed = {copy.label.meta.get(SCRIPT) for copy in self._store.copies}
        return signed | {script.signature for script in self._scripts.open}

    def _offer_retained(self, script: ScriptRecord, dropped_by: str | None) -> None:
        for copy in list(script.retained):
            self.withdraw(copy)
            self._offer(copy, dropped_by)

    def _left_by(self, signature: str) -> str | None:
        if not self._settings.reuses:
            return None
        own = (copy for copy in self._store.copies if copy.label.meta.get(SCRIPT) == signature)
        return self._left_for_reuse(own)

    def _left_for_reuse(self, copies: Iterable[Copy]) -> str | None:
        left = [
            copy
            for copy in _values_among(copies)
            if self._is_reusable(copy)
            and self._store.spares.tier_of(copy) is not Tier.OUTDATED
            and (self._settings.cache or not self._scripts.is_finished(copy))
        ]
        flag = self._settings.reuse_flag
        return discarding.left_behind(discarding.tally(left), flag) if left else None

    # The coordinator ends

    def coordinator_ends(self) -> None:
        """Count all that is released from now on as held to the end, since no client drops it."""
        self._is_ending = True

    def close(self, *, clients_go_on: bool) -> None:
        for script in self._scripts.open:
            self._reports.report_now(script)
        for copy in list(self._store.copies):
            is_awaited = clients_go_on and graph_id_on(copy)
            is_a_value = copy.label.kind in (*discarding.VALUES, "shards")
            if is_a_value and not (is_awaited or self._is_of_use(copy)):
                self._store.drop(copy)
        self._lists.collect()
        left = _values_among(self._store.copies)
        if left and self._store.has_disk and not clients_go_on:
            text = self._left_for_reuse(left) if self._settings.reuses else None
            self._log.note(text or discarding.left_to_load(discarding.tally(left)))

    def discard(self) -> dict[str, Any]:
        """Delete all spare copies. Those in use stay, but are never offered."""
        values = _values_among(self._store.copies)
        spare = list(filter(self._store.is_spare, values))
        self._drop([*spare, *self._index.offers()])  # Checksums are on offer too.
        self._lists.void_all()
        self._store.write_soon()
        self._log.note(f"Discarded {_amount(spare)} (elastic-mpi discard).")
        return discarding.tally(spare) | {"in_use": len(values) - len(spare)}


def _is_the_users(task: TaskRecord) -> bool:
    """Return whether a task's value is neither scattered data nor a batch of `map`'s rows."""
    spec = task.ts.run_spec
    module = getattr(getattr(spec, "func", None), "__module__", None)
    return spec is not None and not str(module).startswith(_SWEEP_PACKAGE)


def _tier_of(copy: Copy) -> Tier:
    return Tier.INNER if copy.label.meta.get(INNER) else Tier.WANTED


def _values_among(copies: Iterable[Copy]) -> list[Copy]:
    return [copy for copy in copies if copy.label.kind in discarding.VALUES]


def _amount(copies: Iterable[Copy], of_what: str = "") -> str:
    return discarding.in_words(discarding.tally(copies), of_what)
