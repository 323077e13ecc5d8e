"""Reviews the finished rows before a run, and records what the run has written after it."""

from __future__ import annotations

import enum
import itertools
import os
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from elastic_mpi.core.sweeps.named_files import MISSING, NameVerdict, Sighting, WriteEvidence
from elastic_mpi.core.sweeps.surroundings import (
    Baseline,
    SweepSnapshot,
    changes_in_folders,
    differing,
    record_run,
    renew,
)
from elastic_mpi.sweep.attempt import SUCCEEDED, RowOutcome
from elastic_mpi.sweep.command import Command, is_program
from elastic_mpi.sweep.folder import OutFolder
from elastic_mpi.sweep.index import Candidate, Index, RowEntry, RunReason
from elastic_mpi.sweep.names import RowNames
from elastic_mpi.sweep.row_checks import RowChecker
from elastic_mpi.sweep.survey import Survey, is_like_a_log
from elastic_mpi.sweep.watching import TOO_LARGE, NamedPath, WatchOrders, is_too_wide

MAX_BASELINES = 8  # The rows of a command that was last used before so many others run again.


class Answer(enum.Enum):
    """What the user has said about the finished rows."""

    KEEP = enum.auto()
    REDO = enum.auto()


@dataclass
class Doubts:
    """What may have made finished rows outdated, or may have nothing to do with them."""

    files: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)
    outputs_or_edits: set[str] = field(default_factory=set)  # These changed while rows named them.
    large_folders: set[str] = field(default_factory=set)

    def __bool__(self) -> bool:
        return any(vars(self).values())


class Review:
    """The inputs of one run. Call `judge`, then `begin` before any row starts, and then `end`."""

    def __init__(
        self, index: Index, out: OutFolder, command: Command, names: RowNames, survey: Survey
    ) -> None:
        self._index = index
        self._out = out
        self._command = command
        self._names = names
        self._survey = survey
        self._memory = out.memory()
        self._checker = RowChecker(names, survey)
        stored = self._memory.baselines.get(command.digest)
        self._is_first = stored is None
        self._baseline = stored or Baseline(_new_id(), SweepSnapshot(), takes_older_rows=True)
        self._now = self._look_around()
        self._is_outdated = False  # Nothing that was done on this baseline may be used any more.
        self.changed: set[str] = set()  # Rows run again because of these files.
        self.too_large: set[str] = set()  # Rows are reused although these cannot be compared.

    # These methods change nothing on the disk.

    def judge(self, answer: Answer | None) -> Doubts:
        """Match the rows with the results that hold, and return what the user has to decide."""
        self._doubts = Doubts()
        self._index.load(self._out)
        if answer is Answer.KEEP:
            self._index.keep_results_of_other_programs()
        self._evidence = self._weigh(self._index.attempts())
        if self._baseline.rows_done_at_start is not None:  # The last run was killed.
            self._baseline.was_cut_short = True
            self._record_run(self._evidence.finished, was_killed=True)
        if self._baseline.was_cut_short:
            self._note_shared()
        in_folders = self._changes_in_folders(answer)
        self._is_outdated = answer is Answer.REDO or bool(in_folders)
        for candidate in self._index.candidates():
            if answer is Answer.REDO:
                self._index.object_to(candidate.outcome, RunReason.REDONE)
            elif in_folders:
                self.changed = in_folders
                self._index.object_to(candidate.outcome, RunReason.CHANGED_FILE)
            elif objection := self._objection_to(candidate, answer):
                self._index.object_to(candidate.outcome, objection)
        self._index.match()
        self._find_other_changes()
        return self._settle(answer)

    def _look_around(self) -> SweepSnapshot:
        return self._survey.take(self._memory.salt, self._baseline.seen.files, self._memory.written)

    def _weigh(self, attempts: Iterable[tuple[RowOutcome, bool]]) -> WriteEvidence:
        common = self._names.common
        outputs = self._names.outputs | self._memory.output_slots
        evidence = WriteEvidence(outputs, common, set(filter(is_like_a_log, common)))
        for outcome, is_in_place in attempts:
            evidence.add(
                outcome.files,
                is_in_place=is_in_place and outcome.baseline == self._baseline.id,
                has_succeeded=outcome.state == SUCCEEDED,
            )
        return evidence

    def _all_attempts(self) -> Iterator[RowOutcome]:
        yield from (outcome for outcome, _ in self._index.attempts())
        yield from self._index.outcomes()

    def _own_names(self, row: Candidate | RowEntry) -> dict[str, NamedPath]:
        return self._names.of_row(row.number, self._command.values_of(row.cells))

    def _named_outputs(self) -> set[str]:
        """Return the paths that rows name and have written. Each counts for its own row only."""
        files = (file for each in self._all_attempts() for file in each.files if file.has_changed)
        return {self._survey.key_of_name(f.name) for f in files if self._evidence.is_own_write(f)}

    def _changes_in_folders(self, answer: Answer | None) -> set[str]:
        written = self._memory.written
        for name in self._survey.too_large:
            before = self._baseline.seen.folders.pop(name, None)
            if name in self._names.outputs or (before is not None and written >= before.keys()):
                self._memory.large_folders.add(name)  # The rows have filled it.
        changes = changes_in_folders(self._baseline, self._now, written)
        if changes:
            changes -= self._named_outputs()
        return {
            path
            for path in changes
            if not self._survey.is_no_input(path)
            and not (path in written and is_like_a_log(path))
            and not (answer is Answer.KEEP and is_program(path))
        }

    def _objection_to(self, candidate: Candidate, answer: Answer | None) -> RunReason | None:
        outcome = candidate.outcome
        own = self._own_names(candidate)
        if outcome.baseline is None and self._baseline.takes_older_rows:
            files = self._checker.sightings(own)
            self._index.amend(replace(outcome, baseline=self._baseline.id, files=files))
            return None
        if outcome.baseline != self._baseline.id:
            return RunReason.OTHER_SURROUNDINGS

        problems = dict(self._checker.problems(outcome, own, self._evidence, self._baseline.left))
        if problems and answer is Answer.KEEP and candidate.is_in_place:
            problems = self._keep(outcome, problems)
        if not problems:
            self.too_large.update(file.name for file in outcome.files if file.last == TOO_LARGE)
            return None
        names = {named.name for named in problems}
        if candidate.is_in_place and set(problems.values()) == {NameVerdict.IN_DOUBT}:
            self._doubts.outputs_or_edits |= names
        if candidate.is_in_place:
            self.changed |= names
        has_changed = NameVerdict.CHANGED in problems.values()
        return RunReason.CHANGED_FILE if has_changed else RunReason.EDITED_MEANWHILE

    def _keep(
        self, outcome: RowOutcome, problems: dict[NamedPath, NameVerdict]
    ) -> dict[NamedPath, NameVerdict]:
        """Waive edited scripts and what is in doubt, and return the problems that remain."""
        scripts = {named for named in problems if is_program(named.local_path)}
        in_doubt = {
            named for named in problems if problems[named] is NameVerdict.IN_DOUBT
        } - scripts
        self._memory.output_slots.update(named.slot for named in in_doubt)
        if scripts:
            files = {file.name: file for file in outcome.files}
            for named in scripts:
                files[named.name] = Sighting(named.name, named.slot, self._checker.stamp(named))
            self._index.amend(replace(outcome, files=tuple(files.values())))
        return {named: problems[named] for named in problems.keys() - scripts - in_doubt}

    def _find_other_changes(self) -> None:
        if self._index.done():
            self.too_large |= self._survey.too_large - self._names.outputs
            self._doubts.large_folders = self.too_large - self._memory.large_folders
        seen = self._baseline.seen
        files = differing(seen.files, self._now.files) - self._memory.written
        files = {path for path in files if not self._survey.is_no_input(path)}
        self._doubts.files = files and self._not_named_by_rows(files)
        variables = self._now.variables
        self._doubts.variables = differing(seen.variables, variables) & variables.keys()

    def _not_named_by_rows(self, paths: set[str]) -> set[str]:
        """Leave out the files that have been compared for the rows that name them."""
        names = {name for name in self._names.common if not self._survey.is_tracked(name)}
        for outcome in self._all_attempts():
            if outcome.baseline == self._baseline.id:
                names.update(f.name for f in outcome.files if f.name not in self._names.common)
        written_to: set[str] = set()  # An edit in such a folder hides among the row's own writes.
        for entry in self._index.entries():
            if entry.outcome and entry.outcome.state == SUCCEEDED:
                written_to.update(file.name for file in entry.outcome.files if file.has_changed)
            else:
                names.update(self._own_names(entry))
        named = {self._survey.key_of_name(name) for name in names - self.too_large}
        named.update(list(map(self._survey.real_key, filter(os.path.lexists, named))))
        folders = named - set(map(self._survey.key_of_name, written_to - self._names.common.keys()))

        def is_in_a_named_folder(path: str) -> bool:
            above = (folder for folder in _folders_above(path) if folder in folders)
            return any(not is_too_wide(folder, self._survey.landmarks) for folder in above)

        return {path for path in paths - named if not is_in_a_named_folder(path)}

    def _settle(self, answer: Answer | None) -> Doubts:
        doubts = self._doubts
        self._memory.large_folders |= doubts.large_folders
        is_at_stake = self._index.done() or doubts.outputs_or_edits or self._out.has_checkpoints()
        if answer is None and is_at_stake and not self._is_outdated:
            return doubts
        if answer is not Answer.KEEP and (doubts.files or doubts.variables):
            self._is_outdated = True  # This concerns the results in earlier/.
        return Doubts()

    # These methods keep the output folder's memory.

    def begin(self, run: str) -> WatchOrders:
        """Store the baseline on which the rows will run, and return the workers' part in that."""
        done = self._index.done()
        has_rows_to_run = done < self._index.count
        renew(self._memory, self._baseline, self._now, adds_files=has_rows_to_run or self._is_first)
        if self._is_outdated:
            self._baseline = Baseline(_new_id(), self._baseline.seen)
        self._baseline.rows_done_at_start = done if has_rows_to_run else None
        others = {k: v for k, v in self._memory.baselines.items() if k != self._command.digest}
        latest = [*others.items(), (self._command.digest, self._baseline)]
        self._memory.baselines = dict(latest[-MAX_BASELINES:])
        self._out.remember(self._memory)

        common = self._names.to_watch()
        first = itertools.islice(self._index.entries(only_to_run=True), 1)
        probed = (*common, *(named for row in first for named in self._own_names(row).values()))
        return WatchOrders(
            run,
            self._baseline.id,
            common,
            self._survey.landmarks,
            frozenset(self._evidence.output_slots()),
            frozenset(named.name for named in probed if self._checker.stamp(named) == MISSING),
        )

    def end(self, *, was_cut_short: bool) -> set[str]:
        """Record what the rows have written. Return the files that somebody else may have."""
        if self._baseline.rows_done_at_start is None:
            return set()
        earlier = ((outcome, False) for outcome in self._index.replaced_outcomes())
        latest = ((outcome, True) for outcome in self._index.outcomes())
        self._evidence = self._weigh(itertools.chain(earlier, latest))
        self._checker = RowChecker(self._names, self._survey)
        were_too_large = set(self._survey.too_large)
        self._now = self._look_around()
        self._memory.large_folders |= self._survey.too_large - were_too_large
        for name in self._survey.too_large:
            self._baseline.seen.folders.pop(name, None)
        self._baseline.was_cut_short = was_cut_short
        self._record_run(self._index.done(), was_killed=False)
        self._note_shared()
        self._out.remember(self._memory)
        files = (file for each in self._index.outcomes() for file in each.files if file.has_changed)
        unclear = {file.name for file in files if not self._evidence.is_own_write(file)}
        return unclear | self._baseline.changed_meanwhile

    def _record_run(self, rows_done: int, *, was_killed: bool) -> None:
        declared = set(map(self._survey.key_of_name, self._names.outputs))
        named = self._named_outputs() | declared
        folders = {path for path in declared if not is_too_wide(path, self._survey.landmarks)}

        def is_output(path: str) -> bool:
            is_in_a_folder = not folders.isdisjoint(_folders_above(path))
            return path in named or is_in_a_folder or is_like_a_log(path)

        rows_run = max(0, rows_done - (self._baseline.rows_done_at_start or 0))
        record_run(
            self._memory,
            self._baseline,
            self._now,
            rows_run,
            was_killed=was_killed,
            touched=self._evidence.touched,
            is_output=is_output,
            is_source=is_program,
        )

    def _note_shared(self) -> None:
        """Stamp what several rows have written, since none of them has seen its last state."""
        shared = self._evidence.shared_names(was_cut_short=self._baseline.was_cut_short)
        for name in shared | self._baseline.left.keys():
            named = self._names.common.get(name) or self._names.named(name, "")
            if named and self._checker.stamp(named) != MISSING:
                self._baseline.left[name] = self._checker.stamp(named)


def _folders_above(path: str) -> Iterator[str]:
    while path := path.rpartition(os.sep)[0]:
        yield path


def _new_id() -> str:
    return secrets.token_hex(4)
