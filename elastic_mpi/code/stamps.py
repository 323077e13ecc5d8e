"""Stamps modules on disk, and finds where an import would load them from.

One of the user's modules is stamped by its content. An installed package is stamped whole, with
its data and compiled parts: by content if it is small, and else by the size and date of each file.
"""

from __future__ import annotations

import functools
import glob
import hashlib
import os
import pkgutil
import sys
from collections.abc import Container, Iterable, Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

UNSURE = "changed while it was in use"  # This stamp matches no other. It is stored with results.
SMALL_PACKAGE = 2**20

_INSTALLED = ("/site-packages/", "/dist-packages/")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_OURS = frozenset({"__main__", "__mp_main__", "elastic_mpi"})
_NO_CODE = frozenset({"__pycache__", "tests"})


class Stamp(NamedTuple):
    text: str
    changed_at: float  # One of its files was last written, or put in its place, at this time.


def is_installed(path: str) -> bool:
    return any(folder in path for folder in _INSTALLED)


def is_compared(name: str, path: str) -> bool:
    """Return whether a module is neither Python's nor ours."""
    is_pythons = path.startswith(_STANDARD_LIBRARY) and not is_installed(path)
    return not is_pythons and name.partition(".")[0] not in _OURS


def is_in_python(path: str) -> bool:
    """Return whether a file is a part of Python or of an installed package, which has a stamp."""
    return path.startswith(_STANDARD_LIBRARY) or is_installed(path)


def is_users(name: str, path: str) -> bool:
    return is_compared(name, path) and not is_installed(path)


def is_own_source(name: str, path: str) -> bool:
    """Return whether a module is the user's Python code, and not Dask or a `pip --target`."""
    is_dask = name.partition(".")[0] in ("dask", "distributed")
    is_candidate = path.endswith(".py") and is_users(name, path) and not is_dask
    return is_candidate and not _has_installed_packages(root_of(name, path))


def root_of(name: str, path: str) -> str:
    """Find the folder on Python's path in which a module with this file is."""
    levels = name.count(".") + (os.path.basename(path) == "__init__.py")
    return os.path.normpath(os.path.join(os.path.dirname(path), *[os.pardir] * levels))


@functools.cache
def _has_installed_packages(folder: str) -> bool:
    return bool(glob.glob("*.dist-info", root_dir=folder))


def own_modules(excluding: Container[str] = ()) -> Iterator[tuple[str, ModuleType, str]]:
    """List the user's modules that this process has imported, with their files."""
    for name, module in sys.modules.copy().items():
        if name not in excluding and (path := file_of(module)) and is_own_source(name, path):
            yield name, module, path


def file_of(module: object) -> str | None:
    # This reads its dictionary, because a lazy module would load itself to answer getattr.
    try:
        path = object.__getattribute__(module, "__dict__").get("__file__")
    except AttributeError:
        return None
    return path if isinstance(path, str) and os.path.isabs(path) else None


def stamp(path: str) -> Stamp:
    """Stamp the module whose `__file__` is `path`."""
    try:
        if is_installed(path) and os.path.isfile(path):
            return _stamp_package(path)
        real = next(place for place in (Path(path), *Path(path).parents) if place.exists())
        with real.open("rb") as file:  # This is the module, or the zip file that it is in.
            text = hashlib.file_digest(file, "sha256").hexdigest()
            return Stamp(text, _changed_at(os.fstat(file.fileno())))
    except OSError:
        return Stamp(UNSURE, 0.0)


def _stamp_package(path: str) -> Stamp:
    root = os.path.dirname(path)
    is_package = os.path.basename(path).startswith("__init__.")
    files = sorted(_files_in(root)) if is_package else [(path, os.stat(path))]
    is_small = sum(found.st_size for _, found in files) <= SMALL_PACKAGE
    digest = hashlib.sha256()
    for name, found in files:
        digest.update(b"%b\0%d\0" % (os.fsencode(name.removeprefix(root)), found.st_size))
        digest.update(Path(name).read_bytes() if is_small else b"%d" % int(found.st_mtime))
    return Stamp(f"tree {digest.hexdigest()[:24]}", max(_changed_at(found) for _, found in files))


def _files_in(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_file():
                yield entry.path, entry.stat()
            elif entry.is_dir(follow_symlinks=False) and entry.name not in _NO_CODE:
                yield from _files_in(entry.path)


def _changed_at(status: os.stat_result) -> float:
    # conda and uv link files into each environment, which alters the ctime that all of them see.
    return status.st_ctime if status.st_nlink == 1 else status.st_mtime


def locate(name: str, finders: Iterable[Any]) -> str | None:
    """Find the file that importing `name` would run, without running even its parent packages."""
    top, *below = name.split(".")
    found = (finder.find_spec(top, None) for finder in finders if hasattr(finder, "find_spec"))
    spec: ModuleSpec | None = next(filter(None, found), None)
    folders = list(spec.submodule_search_locations or ()) if spec else []
    for part in below:
        importers = filter(None, map(pkgutil.get_importer, folders))
        specs = [spec for importer in importers if (spec := importer.find_spec(part))]
        spec = next((spec for spec in specs if spec.loader), None)
        packages = [spec] if spec else specs  # The parts of a namespace package have no loader.
        folders = [f for package in packages for f in package.submodule_search_locations or ()]
    return spec.origin if spec and spec.has_location else None
