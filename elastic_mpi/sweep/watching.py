"""Stamps what a row names, on the worker, before and after its program runs."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from elastic_mpi.core.sweeps.named_files import Sighting
from elastic_mpi.runtime.atomic import replace_bytes
from elastic_mpi.site.inputs import stamps
from elastic_mpi.site.inputs.stamps import FOLDER, MISSING, Look, Status

TOO_LARGE = f"{FOLDER} with too many files"
LARGE_FOLDER = 100  # With more files than this, a worker stamps a folder for only one row of a run.


class NamedPath(NamedTuple):
    """A name in a row's command or template, with its slot and the path that it stands for."""

    name: str
    slot: str
    path: str

    @property
    def local_path(self) -> str:
        """Return the path in this process's locale, which need not be that of `map`."""
        if self.path.isascii():
            return self.path
        return os.fsdecode(self.path.encode(errors="surrogateescape"))


class WatchOrders(NamedTuple):
    """What the workers need in order to stamp the rows of one run."""

    run: str = ""
    baseline: str | None = None
    common: tuple[NamedPath, ...] = ()
    landmarks: tuple[str, ...] = ()  # These are the real paths of the start and output folders.
    outputs: frozenset[str] = frozenset()  # The rows are known to write these slots.
    absent: frozenset[str] = frozenset()  # These names were missing when the run began.


def is_too_wide(folder: str, landmarks: Iterable[str]) -> bool:
    """Return whether a folder, such as "." or "/tmp", holds much that is not the rows' input."""
    inside = os.path.join(os.path.realpath(folder), "")
    return any(f"{path}{os.sep}".startswith(inside) for path in (*landmarks, *busy_folders()))


@functools.cache
def busy_folders() -> tuple[str, ...]:
    """Return the folders in which other programs write all the time."""
    folders = ("/tmp", "/var/tmp", "/dev/shm", tempfile.gettempdir(), os.path.expanduser("~"))
    return tuple(map(os.path.realpath, folders))


def look_at_name(
    named: NamedPath, refreshed: set[str], landmarks: Iterable[str] | None
) -> tuple[Look, Mapping[str, Status] | None]:
    """Stamp a name. With `landmarks`, stamp a folder by all the files below it, and return those.

    `refreshed` has the folders in which NFS has lately been made to look for new files.
    """
    path = named.local_path
    stamps.refresh_folders_of(path, refreshed)
    look = stamps.look_at(path)
    if not stamps.is_folder(look.stamp):
        return look, None
    stamp = look.stamp.encode(errors="backslashreplace").decode()
    if landmarks is None:
        # The dates show whether a file has come or gone during a row.
        with contextlib.suppress(FileNotFoundError):
            return Look(stamp, Status.of(os.stat(path))), None
        return Look(MISSING), None
    if is_too_wide(path, landmarks):
        return Look(stamp), None
    try:
        files = stamps.scan(path, fresh=True)
    except stamps.TooManyFiles:
        return Look(TOO_LARGE), None
    return Look(f"{FOLDER} {stamps.digest_of(files)}"), files


@functools.lru_cache(4)
def _large_folders(run: str) -> dict[str, tuple[int, Sighting]]:
    """Return the large folders that this worker has stamped in a run, each with its row."""
    return {}


class Watch:
    """Stamps some names when it is made, and again in `end`.

    The folders of a `row` are stamped by their files. `map` does that for those that all rows name.
    """

    def __init__(
        self, names: Sequence[NamedPath], orders: WatchOrders, refreshed: set[str], row: int | None
    ) -> None:
        self._orders = orders
        self._refreshed = refreshed
        self._row = row
        self._listings: dict[NamedPath, Mapping[str, Status]] = {}
        self._reused: dict[NamedPath, Sighting] = {}
        self._before: dict[NamedPath, Look] = {}
        for named in names:
            # An older stamp is on the safe side: if the folder has changed since, the row reruns.
            first_row, sighting = _large_folders(orders.run).get(named.name, (row, None))
            if sighting and first_row != row:
                self._reused[named] = sighting
            else:
                self._before[named] = self._look(named)

    def stamps_before(self) -> dict[NamedPath, str]:
        reused = {named: sighting.before for named, sighting in self._reused.items()}
        return reused | {named: look.stamp for named, look in self._before.items()}

    def backdate(self, earlier: Mapping[str, str]) -> None:
        """Begin from the stamps of an earlier attempt, whose work this one goes on with."""
        for named, look in self._before.items():
            if earlier.get(named.name, look.stamp) != look.stamp:
                self._before[named] = Look(earlier[named.name])
                self._listings.pop(named, None)

    def end(self) -> list[Sighting]:
        sightings = list(self._reused.values())
        for named, before in self._before.items():
            old_files = self._listings.pop(named, None)
            after = self._look(named)
            files = self._listings.get(named, {})
            if after != before:
                has_only_grown = old_files is not None and old_files.items() < files.items()
                sighting = Sighting(*named[:2], before.stamp, after.stamp, has_only_grown)
            elif before.stamp != MISSING:
                sighting = Sighting(*named[:2], before.stamp)
            else:
                continue
            sightings.append(sighting)
            if self._row and (len(files) > LARGE_FOLDER or after.stamp == TOO_LARGE):
                _large_folders(self._orders.run)[named.name] = (self._row, sighting)
        return sightings

    def _look(self, named: NamedPath) -> Look:
        landmarks = self._orders.landmarks if self._row else None
        look, files = look_at_name(named, self._refreshed, landmarks)
        if files is not None:
            self._listings[named] = files
        return look


def prepare_checkpoints(
    folder: str, now: Mapping[NamedPath, str], orders: WatchOrders
) -> dict[str, str]:
    """Make a row's folder of checkpoints, and return the stamps that the work in it began with.

    The folder is emptied if an input has changed since an earlier run of `map`. Each name does that
    only once, because it may be an output, and the row must be able to finish.
    """
    note = Path(f"{folder}.json")
    first = {each.name: stamp for each, stamp in now.items()}
    blamed = set()
    try:
        noted = json.loads(note.read_bytes())
    except (FileNotFoundError, ValueError):
        noted = None
    if noted:
        blamed = set(noted["blamed"])
        changed = _changed_inputs(noted["stamps"], now, orders.outputs) - blamed
        if noted["baseline"] == orders.baseline and (noted["run"] == orders.run or not changed):
            first.update(noted["stamps"])
        else:
            blamed |= changed
            if os.path.exists(folder):
                shutil.rmtree(folder)
    os.makedirs(folder, exist_ok=True)
    fields = {"run": orders.run, "baseline": orders.baseline, "blamed": sorted(blamed)}
    replace_bytes(note, json.dumps({**fields, "stamps": first}).encode(), mode=0o666, sync=False)
    return first


def _changed_inputs(
    then: Mapping[str, str], now: Mapping[NamedPath, str], outputs: Collection[str]
) -> set[str]:
    inputs = (each for each in now if then.get(each.name) and each.slot not in outputs)
    return {each.name for each in inputs if then[each.name] != now[each]}
