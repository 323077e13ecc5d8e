"""Which code a worker has loaded, and whether it would load the code of an earlier result."""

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

Sources = dict[str, tuple[str, str]]  # by module: its file and its stamp

# Among the modules, with no file.
PYTHON = "the version of Python"
SET_IN = "a value that the script sets in "
OFF_PATH = "@"  # before the stamp of a module that a task has shown Python the way to
PACKAGE_CHECK_LASTS = 5.0


def merge(into: Sources, news: Mapping[str, Sequence[str]]) -> bool:
    """Add what a worker has loaded since. Returns whether anything was new."""
    changed = False
    for name, (path, stamped) in news.items():
        known = into.get(name)
        if known is None or known[1] not in (stamped, UNSURE):
            into[name] = (path, UNSURE if known else stamped)
            changed = True
    return changed


class SourceWatcher:
    """In a worker. It sits among the import finders only to note when a module is read."""

    def __init__(
        self,
        began_at: float,
        set_by_script: Mapping[str, str] | None = None,
        digest_of: Callable[[str], str | None] = lambda _: None,
    ) -> None:
        """What is loaded already was read after `began_at`.

        `set_by_script` has a stamp of the values that each module will get from the script.
        `digest_of` gives that of the source from which a module was executed, where it is known.
        """
        self._known = {SET_IN + name: text for name, text in (set_by_script or {}).items()}
        self._known[PYTHON] = platform.python_version()
        self._began_at, self._digest_of = began_at, digest_of
        self._first_path = tuple(os.path.join(entry, "") for entry in sys.path)
        self._imported_at: dict[str, float] = {}
        self._seen: set[str] = set()
        self._sources: Sources = {PYTHON: ("", self._known[PYTHON])}
        self._unsent = dict(self._sources)
        self._count = -1
        self._looking = threading.Lock()
        self._packages: dict[str, tuple[str, float, Stamp]] = {}
        sys.meta_path.insert(0, self)

    def close(self) -> None:
        sys.meta_path.remove(self)

    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        self._imported_at[name] = time.time()
        self._seen.discard(name)  # it may be being reloaded
        self._count = -1

    def look(self) -> None:
        """Stamp what has been imported. It may take a while, so it is for a task's thread."""
        with self._looking:
            if len(sys.modules) == self._count:
                return
            modules = sys.modules.copy()
            self._count = len(modules)
            for name in modules.keys() - self._seen:
                self._seen.add(name)
                if (path := file_of(modules[name])) and _is_stamped(name, path, modules):
                    self._sources[name] = self._unsent[name] = path, self._stamp(name, path)
                if (values := SET_IN + name) in self._known:
                    self._sources[values] = self._unsent[values] = "", self._known[values]

    def all(self) -> Sources:
        return self._sources.copy()

    def news(self) -> Sources:
        return dict(self._unsent.popitem() for _ in range(len(self._unsent)))

    def _stamp(self, name: str, path: str) -> str:
        digest = self._digest_of(name)
        stamped = Stamp(digest, 0.0) if digest else stamp(path)
        if stamped.text == UNSURE or stamped.changed_at > self._imported_at.get(
            name, self._began_at
        ):
            return UNSURE
        inside = name.replace(".", os.sep)
        on_path = any(path.startswith(folder + inside) for folder in self._first_path)
        return stamped.text if on_path else OFF_PATH + stamped.text

    # Comparing

    def compare(
        self, modules: Iterable[Module], script: str, pinned: Mapping[str, str]
    ) -> list[tuple[Freshness, str]]:
        """Say what this worker makes of each, and the file that it went by.

        `pinned` has the digests of the modules that the script's tasks get from the script.
        """
        self.look()
        importlib.invalidate_caches()
        return [self._compare(module, script, pinned) for module in modules]

    def _compare(
        self, module: Module, script: str, pinned: Mapping[str, str]
    ) -> tuple[Freshness, str]:
        name, recorded_path, recorded, since = module
        loaded_from, loaded = self._sources.get(name, (None, None))
        if name == PYTHON or name.startswith(SET_IN):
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
        if since is not None and (is_installed(path) or not recorded):
            is_same = recorded in ("", _stamp_of_format_1(path)) and now.changed_at <= since
        else:
            is_same = recorded.removeprefix(OFF_PATH) == now.text
        if not is_same or now.text == UNSURE:
            return Freshness.CHANGED, path
        if loaded and loaded.removeprefix(OFF_PATH) != now.text:
            return Freshness.STALE, path
        return Freshness.SAME, path

    def _on_disk(self, path: str, script: str) -> Stamp:
        """A script that asks for one result after another must not walk each package each time."""
        if not is_installed(path):
            return stamp(path)
        known = self._packages.get(path)
        if known is None or known[0] != script or time.monotonic() > known[1]:
            known = script, time.monotonic() + PACKAGE_CHECK_LASTS, stamp(path)
            self._packages[path] = known
        return known[2]


def _is_stamped(name: str, path: str, modules: Mapping[str, object]) -> bool:
    """The stamp of an installed package covers its modules."""
    if not is_compared(name, path):
        return False
    parts = name.split(".")
    parents = (modules.get(".".join(parts[:count])) for count in range(1, len(parts)))
    return not (is_installed(path) and any(map(file_of, parents)))


def _stamp_of_format_1(path: str) -> str:
    try:
        status = os.stat(path)
    except OSError:
        return UNSURE
    return f"{status.st_size} {int(status.st_mtime)}"
