"""Finds the files and folders that a task names: in its arguments, its inputs and its code."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
import types
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from elastic_mpi.code.loading import modules
from elastic_mpi.code.stamps import file_of, is_users
from elastic_mpi.engine.texts import texts_in
from elastic_mpi.site.inputs import commands

MAX_VALUES = 100_000
# So many values are searched at first. If they name a file, the rest is searched too.
SAMPLE_OF_ARGUMENTS = 5000
SAMPLE_OF_INPUTS = 200
MAX_MISSING = 32
MAX_BASES = 16
MAX_LOOKUPS = 16  # For more names than this, listing their folder is the fewer calls.

_PATH = re.compile(r"[^\n\0]*(?:/|\.[A-Za-z]\w{0,9}$)")
_KEY = re.compile(r"[^/.]*-(?:[0-9a-f]{32}|[0-9a-f-]{36})(?:-\d+)?")
_PATTERN = re.compile(r"[*?{%]")
_SCHEME = re.compile(r"^(?:file:(?://)?|sqlite:///)([^?]*).*")


@dataclass
class Code:
    """What some code and its values hold, as far as they are the user's."""

    texts: set[str] = field(default_factory=set)
    identifiers: set[str] = field(default_factory=set)  # It reads these globals and attributes.
    is_complete: bool = True


@dataclass
class Names:
    files: set[str] = field(default_factory=set)  # Some of these may be missing.
    folders: set[str] = field(default_factory=set)


def survey(values: Iterable[Any], limit: int) -> Code:
    """Search values, and the user's functions and classes that they lead to."""
    code = Code()

    def parts_of(part: Any) -> Iterable[Any]:
        if isinstance(part, types.CodeType):
            code.identifiers.update(name.partition(".")[0] for name in part.co_names)
            return part.co_consts
        is_a_module = isinstance(part, types.ModuleType)
        module = part.__name__ if is_a_module else part.__module__
        code.identifiers.add(str(module).partition(".")[0])
        if is_a_module or not _is_users(module):
            return ()
        if isinstance(part, type):
            return [*vars(part).values(), *part.__bases__]
        return _parts_of_function(part)

    found = texts_in(values, limit, parts_of)
    code.texts = found.texts
    code.is_complete = found.is_complete
    return code


def survey_as_needed(values: Collection[Any], sample: int) -> Code:
    """Search a sample of the values, and all of them if that has the name of a file."""
    code = survey(values, sample)
    if code.is_complete:
        return code
    paths = islice(filter(looks_like_a_path, code.texts), MAX_LOOKUPS)
    return survey(values, MAX_VALUES) if any(map(os.path.exists, paths)) else code


def _is_users(module: object) -> bool:
    return module is None or _is_users_module(str(module), modules.changes)


@functools.lru_cache(1024)
def _is_users_module(name: str, _changes: int) -> bool:
    """A script's functions come from a module that the worker lacks, or from `__main__`."""
    if name == "__main__" or name not in sys.modules:
        return True
    path = file_of(sys.modules[name])
    return path is not None and is_users(name, path)


def _parts_of_function(function: types.FunctionType) -> Iterator[Any]:
    code = function.__code__
    yield from (code, function.__defaults__, function.__kwdefaults__, function.__closure__)
    yield from vars(function).values()
    names = set(_identifiers_in(code))
    spaces = [function.__globals__]
    spaces += (vars(sys.modules[n]) for n in names if n in modules.loaded and n in sys.modules)
    visited = set()
    for space in spaces:  # The list grows with the user's modules that the function leads to.
        for name in names.intersection(space):
            value = space[name]
            yield value
            if type(value) is types.ModuleType and value.__name__ in modules.loaded:
                spaces += [] if value.__name__ in visited else [vars(value)]
                visited.add(value.__name__)


def _identifiers_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _identifiers_in(constant)


def is_url(text: str) -> bool:
    return commands.has_url(text) and not any(map(str.isspace, text))


def without_scheme(text: str) -> str:
    return _SCHEME.sub(r"\1", text) if ":" in text else text


def looks_like_a_path(text: str) -> bool:
    return _PATH.match(text) is not None


def has_suffix(path: str) -> bool:
    return looks_like_a_path(os.path.basename(path))


def paths_among(texts: Collection[str]) -> Names:
    """Find what texts name, from the working folder or from a folder that another one names."""
    candidates = {name for text in texts for name in _candidates_in(text)}
    names = Names()
    _add(names, "", sorted(candidates))
    # A path is often put together, as in f"{folder}/table.nc" or Path(__file__).parent / "data".
    bases = names.folders | {os.path.dirname(file) for file in names.files if file.endswith(".py")}
    bases -= {"", os.sep, os.curdir}
    if bases:
        pieces = sorted({name.lstrip(os.sep) for name in candidates} - {"", os.curdir, os.pardir})
        for base in sorted(bases)[:MAX_BASES]:
            _add(names, base, pieces)
    return names


@functools.lru_cache(4096)
def _candidates_in(text: str) -> tuple[str, ...]:
    # A query may quote the name of a file.
    quoted = tuple(filter(looks_like_a_path, commands.quoted_in(text)))
    if "\n" in text or "\0" in text or _KEY.fullmatch(text):
        return quoted
    return *quoted, without_scheme(os.path.expanduser(text) if text[0] == "~" else text)


def _add(names: Names, base: str, candidates: list[str]) -> None:
    present: Collection[str] | None = None
    if len(candidates) > MAX_LOOKUPS:
        with contextlib.suppress(OSError):
            present = {"", os.curdir, os.pardir, *os.listdir(base or os.curdir)}
    missing = []
    for name in candidates:
        path = os.path.join(base, name)
        may_exist = present is None or name.partition(os.sep)[0] in present
        if may_exist and os.path.exists(path):
            (names.folders if os.path.isdir(path) else names.files).add(path)
        elif looks_like_a_path(name):
            missing.append(path)
            if may_exist and (folder := _folder_of_piece(path)):
                names.folders.add(folder)
    names.files.update(path for path in missing[:MAX_MISSING] if not _PATTERN.search(path))


def _folder_of_piece(path: str) -> str | None:
    """Return the folder that a pattern or the start of a path lies in, as for "data/run_"."""
    pattern = _PATTERN.search(path)
    if pattern is None and os.path.splitext(path)[1]:
        return None
    folder = os.path.dirname(path[: pattern.start()] if pattern else path)
    return folder if os.path.isdir(folder) else None
