"""Stamps the folders that a task names, for the reads and writes there that could not be seen."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from elastic_mpi.core.resume import folders as rules
from elastic_mpi.core.resume.folders import Exemption
from elastic_mpi.core.resume.validation import Fact, Subject, unknown
from elastic_mpi.site.inputs import stamps
from elastic_mpi.site.inputs.commands import is_named_like_a_log
from elastic_mpi.site.inputs.stamps import Status

SMALL_FOLDER = 500  # A folder with at most so many files is scanned for each task.
REST_FACTOR = 100  # A larger one is scanned again after so many times as long as the scan took.
MAX_SCANS = 64
MAX_SHAPES = 64
# The start folder also has the script, and the logs of its jobs.
_IN_THE_START_FOLDER = r"\..*|.*\.(?:py|ipynb|sh|log|out|err)"

Files = dict[str, Status]


@dataclass
class Scan:
    files: Files | None  # This is None if the folder has too many.
    # No file was newer than this when the script's tasks first named the folder.
    first_date: int = -1
    good_until: float = 0.0


@dataclass
class Use:
    """What is known of one attempt's use of a folder. Paths are relative to that folder."""

    seen: Collection[str]  # These files are known to be its inputs, outputs or logs.
    arguments: Collection[str]
    is_the_start: bool
    has_written: bool
    has_read_unseen: bool
    has_written_unseen: bool


class Folders:
    """A worker's recent scans. `own` has the paths of the pool's files, which are left out."""

    def __init__(self, own: tuple[str, ...]) -> None:
        self._own = own
        self._scans: dict[tuple[str, str], Scan] = {}

    def before(self, folder: str, script: str) -> Scan:
        """Scan a folder before a task uses it.

        An old scan is safe to use, because a later change makes it differ from the folder.
        """
        key = script, folder
        last = self._scans.pop(key, None)
        began = time.monotonic()
        if last is None or began > last.good_until:
            files = self._scan(folder, fresh=False)
            is_small = files is not None and len(files) <= SMALL_FOLDER
            rest = 0 if is_small else REST_FACTOR * (time.monotonic() - began)
            first_date = last.first_date if last else rules.newest_date(files or {})
            last = Scan(files, first_date, began + rest)
        self._scans[key] = last
        for oldest in list(self._scans)[:-MAX_SCANS]:
            self._scans.pop(oldest, None)
        return last

    def facts(self, folder: str, scan: Scan, use: Use) -> Iterator[Fact]:
        before = scan.files
        if before is None:
            if use.has_read_unseen:
                yield unknown(f"may have read in {folder}, and names too many files to compare")
            return
        shapes = {rules.shape_of(name, use.arguments) for name in use.seen}
        if use.is_the_start:
            shapes.add(_IN_THE_START_FOLDER)
        exemptions = [Exemption(shape) for shape in sorted(shapes)[:MAX_SHAPES]]
        is_large = len(before) > SMALL_FOLDER
        outputs = []
        if use.has_written_unseen:
            changed = rules.inputs_among(self._changed_since(folder, before), exemptions)
            outputs = rules.own_outputs(changed, use.arguments)
        for name in outputs:
            path = os.path.join(folder, name)
            if not is_named_like_a_log(name):
                yield Fact(Subject.OUTPUT, os.fsencode(path), stamps.look_at(path).stamp)
        if use.has_read_unseen or (is_large and use.has_written_unseen):
            shapes = {rules.shape_of(name, use.arguments) for name in outputs}
            exemptions += (Exemption(shape, scan.first_date) for shape in sorted(shapes))
            inputs = rules.inputs_among(before, exemptions)
            if outputs or use.has_written:
                exemptions.append(Exemption(rules.unlike(inputs), rules.newest_date(before)))
            stamp = stamps.digest_of(inputs)
            yield Fact(Subject.FOLDER, os.fsencode(folder), stamp, json.dumps(exemptions))

    def stamp_now(self, folder: str, details: Collection[str]) -> dict[str, str]:
        """Stamp a folder once for each list of exemptions."""
        files = self._scan(folder, fresh=True)
        if files is None:
            return dict.fromkeys(details, stamps.MISSING)
        exempt = {detail: [Exemption(*each) for each in json.loads(detail)] for detail in details}
        return {d: stamps.digest_of(rules.inputs_among(files, exempt[d])) for d in details}

    def _changed_since(self, folder: str, before: Files) -> Files:
        known = before if len(before) > SMALL_FOLDER else ()
        after = self._scan(folder, fresh=False, known=known) or {}
        return {name: status for name, status in after.items() if before.get(name) != status}

    def _scan(self, folder: str, *, fresh: bool, known: Collection[str] = ()) -> Files | None:
        root = os.path.join(os.path.abspath(folder), "")
        own = tuple(path.removeprefix(root) for path in self._own if path.startswith(root))
        try:
            return stamps.scan(
                folder, fresh=fresh, skip=lambda name: name in known or name + os.sep in own
            )
        except stamps.TooManyFiles:
            return None
