"""Notes the variables of the environment that a task depends on. Only their digests are stored."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Collection, Iterable, Iterator

from elastic_mpi.core.resume.validation import Fact, Subject

_TEMPORARY_FOLDERS = ("TMPDIR", "TEMP", "TMP")
# These say where a task runs. Libraries look them up, so they count only if the task names them.
_PLACEMENT = re.compile(
    r"(SLURMD?|PBS|LSB|SGE|FLUX|PMIX?|OMPI|HYDRA|MPI|I_MPI|ELASTIC_MPI|DASK_ELASTIC_MPI|XDG)_.*"
    r"|.*_(NUM_THREADS|VISIBLE_DEVICES)|HOSTNAME|PATH|PWD|COLUMNS|LINES|TERM|DISPLAY"
)
_NAME = re.compile(r"[A-Z][A-Z0-9_]+")
# Tasks and imports have set these, which a new worker would have with these values.
_originals: dict[str, str | None] = {}


def note_change(name: str, *, by_a_task: bool) -> None:
    """Hear that a variable is about to be set or removed."""
    if not by_a_task:
        _originals.pop(name, None)
    elif name not in _originals:
        _originals[name] = _value_of(name)


def stamp_of(name: str) -> str:
    value = _originals[name] if name in _originals else _value_of(name)
    return "" if value is None else hashlib.sha256(os.fsencode(value)).hexdigest()[:16]


def _value_of(name: str) -> str | None:
    # This goes round the lookup that the hooks have wrapped.
    value = vars(os.environ)["_data"].get(os.fsencode(name))
    return None if value is None else os.fsdecode(value)


class Variables:
    """The variables that one attempt has looked up."""

    def __init__(self) -> None:
        self._stamps: dict[str, str] = {}
        self._being_copied: set[str] = set()
        self._has_copied_all = False

    def look_up(self, name: object) -> None:
        if not isinstance(name, str | bytes):
            return
        name = os.fsdecode(name)
        if name in self._being_copied:
            self._being_copied.discard(name)
        else:
            self.add([name])

    def add(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._stamps and name not in _TEMPORARY_FOLDERS:
                self._stamps[name] = stamp_of(name)

    def copy_all(self) -> None:
        """Hear that all variables are about to be looked up, which says nothing of any one."""
        self._being_copied = set(map(os.fsdecode, vars(os.environ)["_data"]))
        self._has_copied_all = True

    def facts(self, texts: Collection[str], *, is_partly_unseen: bool) -> Iterator[Fact]:
        """Yield the facts. `texts` stand in for lookups in a copy, or by compiled code."""
        if self._has_copied_all or is_partly_unseen:
            named = tuple(filter(_NAME.fullmatch, texts))
            prefixes = tuple(name for name in named if name.endswith("_"))
            self.add(named[:100])
            self.add([name for name in os.environ if name.startswith(prefixes)])
        for name, stamp in self._stamps.copy().items():
            if name in texts or not _PLACEMENT.fullmatch(name):
                yield Fact(Subject.VARIABLE, os.fsencode(name), stamp)
