"""Finds the sources of a script's modules: those that it has imported, and those that it could."""

from __future__ import annotations

import contextlib
import importlib.util
import marshal
import os
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

from elastic_mpi.code.snapshot import Source
from elastic_mpi.code.stamps import is_own_source
from elastic_mpi.site.processes import linux

# Every worker gets the modules that the script has not imported, so these are bounded. Those that
# it has imported are not.
MAX_UNIMPORTED_FILES = 1000
MAX_UNIMPORTED_BYTES = 2**21

_PYC_HEADER = 16


def read(path: str) -> bytes | None:
    try:
        return Path(path).read_bytes()
    except OSError:
        return None


def source_of(module: ModuleType, path: str) -> Source | None:
    """Find what a module was executed from, though its file may have been edited since."""
    data = read(path)
    if data is None:
        return None
    status = os.stat(path)
    source = Source.of(path, data)
    if sys.platform != "linux" or status.st_ctime < time.time() - linux.process_age():
        return source
    # Python's cache still has the version that was last imported, if that is an earlier one.
    cached = read(importlib.util.cache_from_source(path)) or b""
    stamp = b"".join((int(n) % 2**32).to_bytes(4, "little") for n in (status.st_mtime, len(data)))
    is_earlier = cached[:8] == importlib.util.MAGIC_NUMBER + bytes(4) and cached[8:16] != stamp
    bytecode = cached[_PYC_HEADER:]
    if (
        is_earlier
        and not sys.dont_write_bytecode
        and _functions_match(module, marshal.loads(bytecode))
    ):
        return Source.of(path, bytecode, is_bytecode=True)
    with contextlib.suppress(SyntaxError, ValueError):
        if _functions_match(module, compile(data, path, "exec", dont_inherit=True)):
            return source
    problem = (
        f"{path} was edited after the script had imported it and before it connected, so the pool "
        "cannot have the version that the script has. Reload the module, or run the script again."
    )
    return Source.of(path, f"raise RuntimeError({problem!a})".encode())


def _functions_match(module: ModuleType, code: CodeType) -> bool:
    """Return whether the functions that both have are the same, but for their line numbers."""
    compiled: dict[str, list[object]] = {}
    for inner in _codes_in(code):
        compiled.setdefault(inner.co_qualname, []).append(_comparable_form(inner))
    values = list(vars(module).values())
    values += [each for cls in values if issubclass(type(cls), type) for each in vars(cls).values()]
    live = (each.__code__ for each in values if type(each) is FunctionType)
    own = (each for each in live if each.co_filename == module.__file__)
    return all(
        _comparable_form(c) in compiled[c.co_qualname] for c in own if c.co_qualname in compiled
    )


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _codes_in(constant)


def _comparable_form(code: CodeType) -> object:
    constants = [_comparable_form(c) if isinstance(c, CodeType) else c for c in code.co_consts]
    return code.co_code, code.co_names, constants


def importable(packages: Iterable[ModuleType]) -> dict[str, Source]:
    """Read the modules that tasks may import: first those of these packages, then the path's."""
    folders = [(f"{m.__name__}.", at) for m in packages for at in vars(m).get("__path__", ())]
    folders += [("", os.path.abspath(entry)) for entry in sys.path]
    found: dict[str, Source] = {}
    room = MAX_UNIMPORTED_BYTES
    for name, path in (each for prefix, folder in folders for each in _modules_in(prefix, folder)):
        if len(found) == MAX_UNIMPORTED_FILES:
            break
        if name not in found and name not in sys.modules:
            with contextlib.suppress(OSError):
                size = os.path.getsize(path)
                if size <= room:
                    found[name] = Source.of(path, Path(path).read_bytes())
                    room -= size
    return found


def _modules_in(prefix: str, folder: str) -> Iterator[tuple[str, str]]:
    """Yield the name and the file of each of the user's modules in a folder and its packages."""
    if not is_own_source(f"{prefix}any", os.path.join(folder, "any.py")):
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: (entry.is_dir(), entry.name))
    except OSError:  # It is a zip file, or does not exist.
        return
    for entry in entries:
        stem = entry.name.removesuffix(".py")
        init = os.path.join(entry.path, "__init__.py")
        if (
            not stem.isidentifier()
            or stem.startswith("__")
            or not is_own_source(prefix + stem, init)
        ):
            continue
        if stem != entry.name:
            yield prefix + stem, entry.path
        elif entry.is_dir() and os.path.isfile(init):
            yield prefix + stem, init
            yield from _modules_in(f"{prefix}{stem}.", entry.path)
