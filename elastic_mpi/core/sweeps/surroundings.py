"""Follows what all rows have in common, from one run of `map` to the next.

A baseline holds the stamps that the finished rows of one command agree with. It is taken before any
row starts. When a run has ended, what the rows have written goes into it. Whatever else differs at
the next start has been changed by somebody.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from typing import TypeAlias

from msgspec import Struct, field

from elastic_mpi.core.resume.folders import unlike
from elastic_mpi.core.sweeps.named_files import MANY_CHANGES, MISSING

NOT_STAMPED = "listed"  # The rows have written this file, and no script names it.

Stamps: TypeAlias = dict[str, str]
PathTest: TypeAlias = Callable[[str], bool]


class SweepSnapshot(Struct):
    """What `map` sees at one moment. The field names here and below are a stored format."""

    files: Stamps = field(default_factory=dict)  # The program may have opened these by itself.
    folders: dict[str, Stamps] = field(default_factory=dict)  # Every row names these.
    variables: Stamps = field(default_factory=dict)


class Baseline(Struct):
    """What the finished rows of one command agree with."""

    id: str  # Each row notes this. A new one makes all rows that are finished outdated.
    seen: SweepSnapshot
    takes_older_rows: bool = False  # Rows that have no stamps are taken to agree with it.
    rows_done_at_start: int | None = None  # This is set until the end of a run has been recorded.
    was_cut_short: bool = False  # Programs may have written after the last stamps were taken.
    left: Stamps = field(default_factory=dict)  # Several rows have written each of these.
    changed_meanwhile: set[str] = field(default_factory=set)  # It is not known by whom.


class SweepMemory(Struct):
    """All that an output folder remembers beside its rows."""

    salt: str  # This goes into the digests of variables, so that they cannot be looked up.
    baselines: dict[str, Baseline] = field(default_factory=dict)  # The latest command is last.
    written: set[str] = field(default_factory=set)  # The rows have made these files.
    suspects: set[str] = field(default_factory=set)  # These files have changed during a run.
    output_slots: set[str] = field(default_factory=set)  # The user has said that rows write these.
    large_folders: set[str] = field(default_factory=set)  # The user has been asked about these.


def differing(before: Mapping[str, str], now: Mapping[str, str]) -> set[str]:
    """Return what has been edited or deleted. What is new is no difference."""
    return {name for name, stamp in before.items() if now.get(name, MISSING) != stamp}


def record_run(
    memory: SweepMemory,
    baseline: Baseline,
    now: SweepSnapshot,
    rows_run: int,
    *,
    was_killed: bool,
    touched: Collection[str],
    is_output: PathTest,
    is_source: PathTest,
) -> None:
    """Take what the rows of a run have written into the baseline, and leave the rest as it was.

    `is_output` knows some files to be the rows' own, and `is_source` some not to be. A file that
    changes in two runs in a row is taken for the rows' own too. If the run `was_killed`, the
    changes may be from after its end, and so they prove less. Files have come or gone in the
    `touched` folders while a row ran.
    """
    seen = baseline.seen
    unexplained = set()
    in_folders: set[str] = set()
    for name in {*seen.folders, *now.folders}:
        before = seen.folders.setdefault(name, {})
        after = now.folders.get(name, {})
        in_folders.update(before, after)
        new = after.keys() - before.keys()
        enough_outputs = max(2 if name in touched else MANY_CHANGES, rows_run / 2)
        is_for_outputs = (
            not before or not memory.written.isdisjoint(before) or len(new) >= enough_outputs
        )
        for path in new | differing(before, after):
            is_known = path in memory.written or is_output(path)
            is_again = path in memory.suspects and not is_source(path)
            if is_known or is_again or (path in new and is_for_outputs):
                memory.written.add(path)
                _copy_stamp(path, after, before)
            else:
                unexplained.add(path)

    new = now.files.keys() - seen.files.keys() - in_folders
    memory.written.update(path for path in new if not is_source(path))
    changed = differing(seen.files, now.files)
    for path in changed:
        if is_output(path):
            memory.written.add(path)
        if path in memory.written or (path in memory.suspects and not is_source(path)):
            _copy_stamp(path, now.files, seen.files)
        else:
            unexplained.add(path)

    if rows_run:
        memory.suspects &= changed
        # A script names these, and yet its rows have left them alone. So they are inputs by now.
        memory.written -= seen.files.keys() - changed - in_folders
    baseline.changed_meanwhile = set() if was_killed else unexplained
    baseline.rows_done_at_start = None


def renew(memory: SweepMemory, baseline: Baseline, now: SweepSnapshot, *, adds_files: bool) -> None:
    """Make the present the baseline, once every change has been dealt with.

    Without `adds_files` no row is going to run, so none can read a file that is new.
    """
    seen = baseline.seen
    for name, before in seen.folders.items():
        if _has_only_outputs(before, memory.written):
            memory.written.update(now.folders.get(name, ()))
    files = {
        path: stamp
        for path, stamp in now.files.items()
        if stamp != NOT_STAMPED and (adds_files or path in seen.files)
    }
    baseline.seen = SweepSnapshot(files, now.folders, now.variables)
    memory.suspects |= baseline.changed_meanwhile
    baseline.changed_meanwhile = set()
    baseline.was_cut_short = False


def _has_only_outputs(folder: Stamps, written: Collection[str]) -> bool:
    return bool(folder) and all(path in written for path in folder)


def _copy_stamp(path: str, source: Stamps, target: Stamps) -> None:
    if source.get(path, MISSING) == MISSING:
        target.pop(path, None)
    else:
        target[path] = source[path]


def changes_in_folders(
    baseline: Baseline, now: SweepSnapshot, written: Collection[str]
) -> set[str]:
    """Return the files that are new, edited or deleted in the folders that every row names."""
    changes = set()
    for name, before in baseline.seen.folders.items():
        after = now.folders.get(name, {})
        found = differing(before, after)
        new = after.keys() - before.keys()
        inputs = [path for path in before if path not in written]
        if len(inputs) < len(before):
            outputs = re.compile(unlike(inputs))
            new = {path for path in new if not outputs.fullmatch(path)}
        changes |= found | new
    if baseline.was_cut_short:
        return {path for path in changes if path not in written}
    return changes
