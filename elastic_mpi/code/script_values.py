"""Stamps the plain values that a script has set in its own modules before `initialize`.

After `config.SCALE = 3` its tasks see 3, so `--resume` must notice when the next run sets 4.
"""

from __future__ import annotations

import ast
import contextlib
import hashlib
import json
import sys
from collections.abc import Iterator
from dataclasses import is_dataclass
from types import FunctionType, ModuleType
from typing import Any

from elastic_mpi.code.stamps import own_modules

MAX_BYTES = 2**20

Name = tuple[str, ...]  # This names a global, or an attribute of one.


def stamp_values() -> dict[str, str]:
    """Return a stamp for each of the user's modules that this process has imported."""
    stamps = {}
    for name, module, path in own_modules():
        varying = _names_derived_from_imports(path)
        values = {
            where: value
            for where, value in _names_in(module)
            if where[0] not in varying and sys.getsizeof(value, 0) < MAX_BYTES
        }
        stamps[name] = _stamp(values)
    return stamps


def _names_in(module: ModuleType) -> Iterator[tuple[Name, Any]]:
    """Yield a module's globals, and the attributes and default arguments of what it defines."""
    for name, value in list(vars(module).items()):
        if name.startswith("__") or isinstance(value, ModuleType):
            continue
        yield (name,), value
        is_its_own = isinstance(value, type | FunctionType) and value.__module__ == module.__name__
        if not is_its_own:
            continue
        for attribute, inner in list(vars(value).items()):
            if not attribute.startswith("_") and not hasattr(type(inner), "__get__"):
                yield (name, attribute), inner
        for attribute in ("__defaults__", "__kwdefaults__"):
            if isinstance(value, FunctionType) and (defaults := getattr(value, attribute)):
                yield (name, attribute), defaults


def _names_derived_from_imports(path: str) -> set[str]:
    """Find the globals whose values come from an import, and so may differ in each run."""
    found: set[str] = set()
    with contextlib.suppress(OSError, SyntaxError), open(path, "rb") as file:
        for statement in ast.parse(file.read()).body:
            if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
                found.add(statement.name)
            elif not isinstance(statement, ast.ClassDef):
                nodes = list(ast.walk(statement))
                aliases = (node for node in nodes if isinstance(node, ast.alias))
                found |= {(alias.asname or alias.name).split(".")[0] for alias in aliases}
                names = [node for node in nodes if isinstance(node, ast.Name)]
                if any(name.id in found for name in names):
                    found |= {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return found


def _stamp(values: dict[Name, object]) -> str:
    """Stamp the values that JSON can hold, because those come out the same in each run."""

    def fields(value: object) -> object:
        is_record = is_dataclass(value) and not isinstance(value, type)
        return vars(value) if is_record else type(value).__name__

    digest = hashlib.sha256()
    for item in sorted(values.items()):
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            digest.update(json.dumps(item, default=fields).encode())
    return digest.hexdigest()[:16]
