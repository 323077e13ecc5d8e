"""Which code computed a result, so that a resumed pool can tell whether it has changed since.

The user's own modules are stamped by their content. An installed package is stamped by the size
and date of its top file, which any reinstallation changes.
"""

from __future__ import annotations

import hashlib
import os
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

Sources = dict[str, tuple[str, str]]  # by module: its file and its stamp

UNSURE = "changed while it was in use"
_INSTALLED = ("/site-packages/", "/dist-packages/")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_OURS = frozenset({"__main__", "__mp_main__", "elastic_mpi", "dask", "distributed"})


def stamp(path: str) -> str:
    try:
        if any(folder in path for folder in _INSTALLED):
            status = os.stat(path)
            return f"{status.st_size} {int(status.st_mtime)}"
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:  # in a zip file, for one
        return UNSURE


def is_users(name: str, path: str) -> bool:
    """Whether a module is neither Python's, nor installed, nor ours."""
    installed = any(folder in path for folder in _INSTALLED)
    top = name.partition(".")[0]
    return not (installed or top in _OURS or path.startswith(_STANDARD_LIBRARY))


def first_changed(sources: Mapping[str, Sequence[str]]) -> str | None:
    """The file of a module that is no longer as it was, if there is one."""
    for name, (recorded, stamped) in sources.items():
        path = file_of(sys.modules.get(name)) or recorded
        if stamped == UNSURE or stamp(path) != stamped:
            return path
    return None


def merge(into: Sources, news: Mapping[str, Sequence[str]]) -> bool:
    """Add what one worker has loaded. Returns whether anything was new."""
    changed = False
    for name, (path, stamped) in news.items():
        known = into.get(name)
        if known is None or known[1] not in (stamped, UNSURE):
            into[name] = (path, UNSURE if known else stamped)
            changed = True
    return changed


class SourceWatcher:
    """In a worker. It sits among the import finders only to note when a module is read."""

    def __init__(self) -> None:
        self._began_at = time.time()
        self._imported_at: dict[str, float] = {}
        # The packages that were there before any task are the pool's own dependencies.
        self._seen = {name for name, module in list(sys.modules.items()) if _is_installed(module)}
        self._sources: Sources = {}
        self._unsent: Sources = {}
        self._count = -1
        sys.meta_path.insert(0, self)

    def close(self) -> None:
        sys.meta_path.remove(self)

    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        self._imported_at[name] = time.time()
        if name in self._sources:  # it is being reloaded
            self._seen.discard(name)
            self._count = -1

    def all(self) -> Sources:
        if len(sys.modules) != self._count:
            self._look()
        return self._sources

    def news(self) -> Sources:
        self.all()
        news, self._unsent = self._unsent, {}
        return news

    def _look(self) -> None:
        modules = sys.modules.copy()
        self._count = len(modules)
        for name in modules.keys() - self._seen:
            self._seen.add(name)
            top, path = name.partition(".")[0], file_of(modules[name])
            if path is None or top in _OURS or top in sys.stdlib_module_names:
                continue
            if path.startswith(_STANDARD_LIBRARY) and not _is_installed(modules[name]):
                continue  # under another name
            if name == top or not _is_installed(modules[name]) or not file_of(modules.get(top)):
                self._sources[name] = self._unsent[name] = (path, self._stamp(name, path))

    def _stamp(self, name: str, path: str) -> str:
        try:
            edited_since = os.stat(path).st_mtime > self._imported_at.get(name, self._began_at)
        except OSError:
            return UNSURE
        return UNSURE if edited_since else stamp(path)


def file_of(module: object) -> str | None:
    # Through its dictionary, because a lazy module would load itself to answer getattr.
    try:
        path = object.__getattribute__(module, "__dict__").get("__file__")
    except AttributeError:
        return None
    return path if isinstance(path, str) and os.path.isabs(path) else None


def _is_installed(module: object) -> bool:
    path = file_of(module) or ""
    return any(folder in path for folder in _INSTALLED)
