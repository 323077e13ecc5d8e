"""Stamps the subjects of facts, both as a task uses them and when its result is to be reused."""

from __future__ import annotations

import functools
import glob
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from xxhash import xxh3_128_hexdigest

from elastic_mpi.core.resume.validation import Fact, Subject, presence
from elastic_mpi.engine.worker.observing import variables
from elastic_mpi.engine.worker.observing.folders import Folders
from elastic_mpi.engine.worker.observing.paths import stamp_of_tail
from elastic_mpi.site.inputs import stamps

THREADS = 16  # Each stamp waits for a file server.
FACTS_PER_THREAD = 64
_NO_PATHS = (Subject.VARIABLE, Subject.SETTING, Subject.GLOBAL, Subject.UNKNOWN)


def stamp_listing(folder: str) -> str:
    try:
        return _digest(name for name in os.listdir(folder) if name != "__pycache__")
    except (OSError, ValueError):
        return stamps.MISSING


def stamp_matches(pattern: str) -> str:
    return _digest(glob.glob(pattern, recursive=True, include_hidden=True))


def stamp_program(name: str) -> str:
    path = shutil.which(name)
    return stamps.look_at(path).stamp if path else stamps.MISSING


def stamp_all(
    facts: Sequence[Fact], folders: Folders, of_global: Callable[[str], str]
) -> list[str]:
    """Return the stamp that the subject of each fact has now."""
    refreshed: set[str] = set()
    details = defaultdict(set)
    for fact in facts:
        if fact.subject not in _NO_PATHS:
            stamps.refresh_folders_of(os.fsdecode(fact.name), refreshed)
        if fact.subject == Subject.FOLDER:
            details[fact.name].add(fact.detail)
    of_folders = {name: folders.stamp_now(os.fsdecode(name), details[name]) for name in details}

    def stamp(fact: Fact) -> str:
        if fact.subject == Subject.FOLDER:
            return of_folders[fact.name][fact.detail]
        name = os.fsdecode(fact.name)
        if fact.subject == Subject.ADDITION:
            return stamp_of_tail(name, int(fact.detail))
        return of_global(name) if fact.subject == Subject.GLOBAL else cached(fact.subject, name)

    cached = functools.cache(_stamp)
    starts = range(0, len(facts), FACTS_PER_THREAD)
    with ThreadPoolExecutor(THREADS) as threads:
        parts = threads.map(lambda at: list(map(stamp, facts[at : at + FACTS_PER_THREAD])), starts)
        return [each for part in parts for each in part]


def _stamp(subject: int, name: str) -> str:
    match subject:
        case Subject.INPUT | Subject.OUTPUT:
            return stamps.look_at(name).stamp
        case Subject.PRESENCE:
            return presence(b"", stamps.look_at(name).stamp).stamp
        case Subject.SETTING:
            return variables.stamp_setting(name)
        case Subject.LISTING:
            return stamp_listing(name)
        case Subject.MATCHES:
            return stamp_matches(name)
        case Subject.VARIABLE:
            return variables.stamp_of(name)
        case Subject.PROGRAM:
            return stamp_program(name)
        case Subject.START_FOLDER:
            return os.getcwd()
        case Subject.DATED_INPUT if status := stamps.look_at(name).status:
            return f"{status.size} {status.modified}"
    return stamps.MISSING


def _digest(names: Iterable[str]) -> str:
    return xxh3_128_hexdigest(ascii(sorted(names)).encode())
