"""What a script has set in its own modules before it started the pool, for a fresh worker.

After `config.SCALE = 3`, dask-mpi's worker sees 3, and so must ours. It imports `config` again,
and then takes the script's value for each name that came out otherwise.

A name that comes out otherwise on every import, such as a random seed, was not set by the script.
Two workers of a rank find that out by comparing their imports, and the later one keeps its own.
"""

from __future__ import annotations

import ast
import contextlib
import glob
import hashlib
import importlib.util
import json
import logging
import math
import os
import sys
from collections.abc import Iterator
from dataclasses import is_dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import FunctionType, ModuleType
from typing import Any

from elastic_mpi.site.value_file import Stored, ValueFile, digest_of
from elastic_mpi.store.stamps import file_of, is_users

logger = logging.getLogger(__name__)

MAX_BYTES = 64 * 2**20  # a larger value is copied only if an import cannot have made it
SMALL = 2**20  # the limit in `__main__`, whose values tasks bring along as a rule

Name = tuple[str, ...]  # a global, or an attribute of one


class ScriptGlobals:
    def __init__(self) -> None:
        """Takes them from this process."""
        self.file = ValueFile()
        self.stamps: dict[str, str] = {}  # by module: of its plain values, for --resume
        self._paths: dict[str, str] = {}
        self._values: dict[str, dict[Name, Stored]] = {}
        self._replaced: list[tuple[ModuleType, Name, Stored]] = []
        main = _names_in(sys.modules["__main__"])
        self._main = {name: self.file.store(value, SMALL) for (name, *_), value in main}
        for name, path in _own_modules():
            values, text = dict(_names_in(sys.modules[name])), _Assignments(path)
            stored = {
                where: self.file.store(value, MAX_BYTES if where[0] in text.computed else math.inf)
                for where, value in values.items()
            }
            small = (where for where in values if 0 < stored[where].size < SMALL)
            self._paths[name], self._values[name] = path, stored
            self.stamps[name] = _stamp(
                {w: values[w] for w in small if w[0] not in text.from_outside}
            )

    # The worker's side

    def restore_on_import(self) -> None:
        os.set_inheritable(self.file.descriptor, False)
        main = vars(sys.modules["__main__"])

        def from_the_script(name: str) -> Any:
            if not (stored := self._main.pop(name, None)) or not stored.size:
                raise AttributeError(f"module '__main__' has no attribute {name!r}")
            return main.setdefault(name, self.file.load(stored))

        main["__getattr__"] = from_the_script
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name not in self._values:
            return None
        loader = _Loader(name, self._paths[name], self)
        return importlib.util.spec_from_file_location(name, loader.path, loader=loader)

    @contextlib.contextmanager
    def importing(self, module: ModuleType) -> Iterator[None]:
        """The script's values include what this import does to other modules, as to a registry."""
        others = [(entry, digest_of(_get(*entry[:2]))) for entry in self._replaced]
        yield
        for (other, where, stored), before in others:
            if stored.digest and digest_of(_get(other, where)) != before:
                _set(other, where, self.file.load(stored))
        own = dict(_names_in(module))
        for where, stored in self._values.pop(module.__name__, {}).items():
            try:
                problem = self._restore(module, where, stored, own.get(where, ...))
            except Exception as error:
                problem = f"it does not unpickle ({error!r})"
            if problem:
                logger.warning(
                    "A worker has its own %s, and not the script's: %s. If the script has changed "
                    "it, do that in a task or a preload instead, or use nanny=False.",
                    ".".join([module.__name__, *where]),
                    problem,
                )

    def _restore(self, module: ModuleType, where: Name, stored: Stored, own: object) -> str | None:
        """Returns why not, where that may matter."""
        digest = digest_of(own, math.inf if stored.size else MAX_BYTES)
        if digest == stored.digest:
            return None
        if not stored.size:
            return "it is too large to copy, or cannot be pickled"
        if not self.file.agrees_with_the_first(stored.offset, digest):
            is_scalar = isinstance(own, int | float | str | bytes)
            return None if is_scalar else "each import makes another"
        _set(module, where, self.file.load(stored))
        if stored.size < SMALL:
            self._replaced.append((module, where, stored))
        return None


def stamps_of_the_script() -> dict[str, str]:
    """In a worker. Empty unless it is a script's."""
    found = (finder.stamps for finder in sys.meta_path if isinstance(finder, ScriptGlobals))
    return next(found, {})


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, script: ScriptGlobals) -> None:
        super().__init__(name, path)
        self._script = script

    def exec_module(self, module: ModuleType) -> None:
        with self._script.importing(module):
            super().exec_module(module)


def _own_modules() -> Iterator[tuple[str, str]]:
    """Not Dask from a checkout, nor what `pip install --target` has put somewhere."""
    folders = (os.path.join(os.path.abspath(entry), "") for entry in sys.path)
    targets = tuple(folder for folder in folders if glob.glob("*.dist-info", root_dir=folder))
    for name, module in list(sys.modules.items()):
        path, top = file_of(module) or "", name.partition(".")[0]
        is_others = top in ("dask", "distributed") or path.startswith(targets)
        if path.endswith(".py") and is_users(name, path) and not is_others:
            yield name, path


def _names_in(module: ModuleType) -> Iterator[tuple[Name, Any]]:
    """Its globals, and the attributes and default arguments of what it defines."""
    for name, value in list(vars(module).items()):
        if name.startswith("__") or isinstance(value, ModuleType):
            continue
        yield (name,), value
        is_its_own = isinstance(value, type | FunctionType) and value.__module__ == module.__name__
        if not is_its_own or module.__name__ == "__main__":
            continue
        for attribute, inner in list(vars(value).items()):
            if not attribute.startswith("_") and not hasattr(type(inner), "__get__"):
                yield (name, attribute), inner
        for attribute in ("__defaults__", "__kwdefaults__"):
            if isinstance(value, FunctionType) and (defaults := getattr(value, attribute)):
                yield (name, attribute), defaults


def _get(module: ModuleType, where: Name) -> object:
    found = getattr(module, where[0], None)
    return getattr(found, where[1], None) if where[1:] else found


def _set(module: ModuleType, where: Name, value: object) -> None:
    setattr(getattr(module, where[0]) if where[1:] else module, where[-1], value)


class _Assignments:
    """How a module's own text gives its globals their values."""

    def __init__(self, path: str) -> None:
        self.computed: set[str] = set()  # from more than a literal such as None
        self.from_outside: set[str] = set()  # which may differ in each run: the time, for one
        with contextlib.suppress(OSError, SyntaxError), open(path, "rb") as file:
            for statement in ast.parse(file.read()).body:
                if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
                    self.from_outside.add(statement.name)
                elif not isinstance(statement, ast.ClassDef):
                    self._read(list(ast.walk(statement)))

    def _read(self, nodes: list[ast.AST]) -> None:
        imported = {(n.asname or n.name).split(".")[0] for n in nodes if isinstance(n, ast.alias)}
        self.computed |= imported
        self.from_outside |= imported
        names = [node for node in nodes if isinstance(node, ast.Name)]
        assigned = {name.id for name in names if isinstance(name.ctx, ast.Store)}
        if any(isinstance(node, ast.Call | ast.BinOp | ast.comprehension) for node in nodes):
            self.computed |= assigned
        if any(name.id in self.from_outside for name in names):
            self.from_outside |= assigned


def _stamp(values: dict[Name, object]) -> str:
    """Of those that JSON can hold, which come out the same in each run."""

    def fields(value: object) -> object:
        is_record = is_dataclass(value) and not isinstance(value, type)
        return vars(value) if is_record else type(value).__name__

    digest = hashlib.sha256()
    for item in sorted(values.items()):
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            digest.update(json.dumps(item, default=fields).encode())
    return digest.hexdigest()[:16]
