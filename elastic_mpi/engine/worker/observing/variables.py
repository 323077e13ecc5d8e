"""Notes the variables and settings that a task depends on. Only their digests are stored."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Collection, Iterable, Iterator

import dask.config

from elastic_mpi.core.resume.validation import Fact, Subject
from elastic_mpi.site.processes.environment import THREAD_COUNTS, is_job_variable

MAX_GUESSES = 100
_KEY = re.compile(r"[\w-]+(\.[\w-]+)*")
# These differ between the workers of one run, so no result can rightly depend on them.
_OF_A_WORKER = re.compile(
    r"TMPDIR|HOSTNAME|SLURMD_NODENAME|SLURM_(JOB_?|PROC|LOCAL|NODE)ID|(PBS_JOB|LSB_JOB|JOB_)ID"
    r"|\w+_VISIBLE_DEVICES|(ELASTIC_MPI|OMPI_COMM_WORLD)_LOCAL_RANK"
)
_NAME = re.compile(r"[A-Z][A-Z0-9_]+")
# Tasks and imports have set these, which a new worker would have with these values.
_originals: dict[str, str | None] = {}


def _is_placement(name: str) -> bool:
    """Libraries look these up to learn where they run, so they count only if a task names them."""
    return is_job_variable(name) or name in ("PATH", "TEMP", *THREAD_COUNTS)


def note_change(name: str, *, by_a_task: bool) -> None:
    """Hear that a variable is about to be set or removed."""
    if not by_a_task:
        _originals.pop(name, None)
    elif name not in _originals:
        _originals[name] = _value_of(name)


def stamp_of(name: str) -> str:
    return _digest(_originals[name] if name in _originals else _value_of(name))


def stamp_setting(key: str) -> str:
    value = dask.config.get(key, None)
    return _digest(None if value is None else repr(value))


def settings_among(texts: Iterable[str]) -> Iterator[Fact]:
    """Stamp each text that may be a key, for a task that uses Dask's configuration."""
    for key in sorted(filter(_KEY.fullmatch, texts))[:MAX_GUESSES]:
        yield Fact(Subject.SETTING, key.encode(), stamp_setting(key))


def _digest(value: str | None) -> str:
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

    def __bool__(self) -> bool:
        return bool(self._stamps) or self._has_copied_all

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
            if name not in self._stamps and not _OF_A_WORKER.fullmatch(name):
                self._stamps[name] = stamp_of(name)

    def copy_all(self) -> None:
        """Hear that all variables are about to be looked up, which says nothing of any one."""
        self._being_copied = set(map(os.fsdecode, vars(os.environ)["_data"]))
        self._has_copied_all = True

    def facts(self, texts: Collection[str], *, has_run_a_program: bool) -> Iterator[Fact]:
        """Yield the facts. `texts` stand in for lookups in a copy, or by compiled code."""
        named = list(filter(_NAME.fullmatch, texts))
        if self._has_copied_all or has_run_a_program:
            prefixes = tuple(name for name in named if name.endswith("_"))
            self.add(named[:MAX_GUESSES])
            self.add([name for name in os.environ if name.startswith(prefixes)])
        self.add(name for name in named if _value_of(name) and not _is_placement(name))
        for name, stamp in self._stamps.copy().items():
            if name in texts or not _is_placement(name):
                yield Fact(Subject.VARIABLE, os.fsencode(name), stamp)
