"""Tracks which code a worker has loaded, and whether it would load that of an earlier result."""

from __future__ import annotations

import importlib
import os
import platform
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from elastic_mpi.code.stamps import UNSURE, Stamp, file_of, is_compared, is_installed, locate, stamp
from elastic_mpi.core.resume.validation import Freshness, Module

Sources = dict[str, tuple[str, str]]  # This has the file and the stamp of each module.

# These three are listed among the modules, with no file. They are stored with kept results.
PYTHON = "the version of Python"
NO_RESUME = "the setting --resume"  # A worker has run a task without noting what it depends on.
SET_IN = "a value that the script sets in "
# This goes before the stamp of a module that was not on the worker's original `sys.path`.
OFF_PATH = "@"
PACKAGE_STAMP_LIFETIME = 5.0


def merge(into: Sources, news: Mapping[str, Sequence[str]]) -> bool:
    """Add the modules that a worker has loaded since, and return whether anything has changed."""
    changed = False
    for name, (path, stamped) in news.items():
        known = into.get(name)
        if known is None or known[1] not in (stamped, UNSURE):
            into[name] = (path, UNSURE if known else stamped)
            changed = True
    return changed


class SourceWatcher:
    """Stamps the modules that a worker imports.

    It is among the import finders only to learn when each module is read, and finds none itself.
    """

    def __init__(
        self,
        began_at: float,
        set_by_script: Mapping[str, str] | None = None,
        digest_of: Callable[[str], str | None] = lambda _: None,
    ) -> None:
        """Begin to watch. The modules that are already loaded were read after `began_at`.

        `set_by_script` has a stamp of the values that each module will get from the script.
        `digest_of` gives the digest of the source that a module was executed from, if it is known.
        """
        self._known = {SET_IN + name: text for name, text in (set_by_script or {}).items()}
        self._known[PYTHON] = platform.python_version()
        self._known[NO_RESUME] = "on"
        self._began_at = began_at
        self._digest_of = digest_of
        self._first_path = tuple(os.path.join(entry, "") for entry in sys.path)
        self._imported_at: dict[str, float] = {}
        self._seen: set[str] = set()
        self._sources: Sources = {PYTHON: ("", self._known[PYTHON])}
        self._unsent = dict(self._sources)
        self._count = -1
        self._lock = threading.Lock()
        self._packages: dict[str, tuple[str, float, Stamp]] = {}
        sys.meta_path.insert(0, self)

    def close(self) -> None:
        sys.meta_path.remove(self)

    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        self._imported_at[name] = time.time()
        self._seen.discard(name)  # This may be a reload.
        self._count = -1

    def stamp_new_modules(self, *, for_resume: bool = True) -> None:
        """Stamp the modules that are new. This may read the disk, so call it on a task's thread.

        Without --resume only the digests that imports have left are used, which cost no call. A
        successor may have --resume, so from then on this worker's results are marked as unsure.
        """
        with self._lock:
            if not for_resume and NO_RESUME not in self._sources:
                self._add(NO_RESUME, "", UNSURE)
            if len(sys.modules) == self._count:
                return
            modules = sys.modules.copy()
            self._count = len(modules)
            for name in modules.keys() - self._seen:
                self._seen.add(name)
                path = file_of(modules[name])
                if path and _is_stamped(name, path, modules):
                    can_stamp = for_resume or self._digest_of(name)
                    self._add(name, path, self._stamp(name, path) if can_stamp else UNSURE)
                values = SET_IN + name
                if values in self._known:
                    self._add(values, "", self._known[values])

    def _add(self, name: str, path: str, stamped: str) -> None:
        self._sources[name] = (path, stamped)
        self._unsent[name] = (path, stamped)

    def all(self) -> Sources:
        return self._sources.copy()

    def take_unsent(self) -> Sources:
        """Take the stamps that have been made since the last call."""
        return dict(self._unsent.popitem() for _ in range(len(self._unsent)))

    def _stamp(self, name: str, path: str) -> str:
        digest = self._digest_of(name)
        stamped = Stamp(digest, 0.0) if digest else stamp(path)
        imported_at = self._imported_at.get(name, self._began_at)
        if stamped.text == UNSURE or stamped.changed_at > imported_at:
            return UNSURE
        inside = name.replace(".", os.sep)
        on_path = any(path.startswith(folder + inside) for folder in self._first_path)
        return stamped.text if on_path else OFF_PATH + stamped.text

    # These methods compare recorded stamps with the present ones.

    def compare(
        self, modules: Iterable[Module], script: str, pinned: Mapping[str, str]
    ) -> list[tuple[Freshness, str]]:
        """Return each module's freshness on this worker, and the file that was compared.

        `pinned` has the digests of the modules that the script's tasks get from the script.
        """
        self.stamp_new_modules()
        importlib.invalidate_caches()
        return [self._compare(module, script, pinned) for module in modules]

    def _compare(
        self, module: Module, script: str, pinned: Mapping[str, str]
    ) -> tuple[Freshness, str]:
        name, recorded_path, recorded = module
        loaded_from, loaded = self._sources.get(name, (None, None))
        if name in (PYTHON, NO_RESUME) or name.startswith(SET_IN):
            if name not in self._known:
                return Freshness.ABSENT, name
            return Freshness.SAME if self._known[name] == recorded else Freshness.CHANGED, name
        if name in pinned and recorded_path.endswith(".py") and not is_installed(recorded_path):
            is_same = recorded.removeprefix(OFF_PATH) == pinned[name]
            return Freshness.SAME if is_same else Freshness.CHANGED, recorded_path
        path = loaded_from or locate(name, [f for f in sys.meta_path if f is not self])
        if path is None and recorded.startswith(OFF_PATH) and os.path.exists(recorded_path):
            path = recorded_path
        if path is None:
            return Freshness.ABSENT, f"the module {name}"
        now = self._on_disk(path, script)
        if recorded.removeprefix(OFF_PATH) != now.text or now.text == UNSURE:
            return Freshness.CHANGED, path
        if loaded and loaded.removeprefix(OFF_PATH) != now.text:
            return Freshness.STALE, path
        return Freshness.SAME, path

    def _on_disk(self, path: str, script: str) -> Stamp:
        """Stamp a file. A package's stamp is cached briefly, as scripts ask result by result."""
        if not is_installed(path):
            return stamp(path)
        known = self._packages.get(path)
        if known is None or known[0] != script or time.monotonic() > known[1]:
            known = script, time.monotonic() + PACKAGE_STAMP_LIFETIME, stamp(path)
            self._packages[path] = known
        return known[2]


def _is_stamped(name: str, path: str, modules: Mapping[str, object]) -> bool:
    """Return whether a module needs its own stamp. That of an installed package covers it."""
    if not is_compared(name, path):
        return False
    # Cython enters some modules of a package under a second name, which other packages use too.
    spec = object.__getattribute__(modules[name], "__dict__").get("__spec__")
    if is_installed(path) and getattr(spec, "name", name) != name:
        return False
    parts = name.split(".")
    parents = (modules.get(".".join(parts[:count])) for count in range(1, len(parts)))
    return not (is_installed(path) and any(map(file_of, parents)))
