"""Checks that the installed Dask has what `uses.py` lists, with signatures that fit."""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Iterator
from typing import Any, NamedTuple

from elastic_mpi.engine.compat.uses import Uses

_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Call(NamedTuple):
    """A parsed entry of `Used.calls` or `Used.overrides`."""

    name: str
    is_async: bool
    positional: list[str]
    keywords: list[str]

    @classmethod
    def parse(cls, text: str) -> Call:
        name, _, arguments = text.removeprefix("async ").removesuffix(")").partition("(")
        words = arguments.replace(",", " ").split()
        positional = [word for word in words if not word.endswith("=")]
        keywords = [word[:-1] for word in words if word.endswith("=")]
        return cls(name, text.startswith("async "), positional, keywords)


def misfits(uses: Uses) -> list[str]:
    """Describe each use that does not fit, as in "Scheduler._task_to_msg is missing"."""
    return list(dict.fromkeys(_misfits(uses)))


def _misfits(uses: Uses) -> Iterator[str]:
    for path, used in uses.items():
        try:
            owner = pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            yield f"{path.replace(':', '.')} is missing"
            continue
        shown = path.rpartition(":")[2]
        for name in used.attributes.split():
            if not _has_attribute(owner, name):
                yield f"{shown}.{name} is missing"
        for texts, fits in ((used.overrides, _can_override), (used.calls, _can_call)):
            for call in map(Call.parse, texts):
                if not callable(function := getattr(owner, call.name, None)):
                    yield f"{shown}.{call.name} is missing"
                    continue
                signature = inspect.signature(function)
                if inspect.isclass(owner):  # Leave out `self`.
                    signature = signature.replace(parameters=[*signature.parameters.values()][1:])
                is_async = inspect.iscoroutinefunction(inspect.unwrap(function))
                if is_async != call.is_async or not fits(signature, call):
                    yield f"{shown}.{call.name} has another signature"


def _has_attribute(owner: Any, name: str) -> bool:
    """Return whether the owner has the attribute, or a method that names it.

    The second test finds the attributes of instances without making one, which would open ports.
    """
    if hasattr(owner, name):
        return True
    for base in getattr(owner, "__mro__", ()):
        for method in filter(inspect.isfunction, vars(base).values()):
            if name in inspect.unwrap(method).__code__.co_names:
                return True
    return False


def _can_override(signature: inspect.Signature, call: Call) -> bool:
    """Check the name and place of each argument that we read. We pass on the rest unread."""
    leading = [p.name for p in signature.parameters.values() if p.kind in _BY_POSITION]
    in_place = leading[: len(call.positional)] == call.positional
    return in_place and all(keyword in signature.parameters for keyword in call.keywords)


def _can_call(signature: inspect.Signature, call: Call) -> bool:
    try:
        signature.bind(*call.positional, **dict.fromkeys(call.keywords))
    except TypeError:
        return False
    return True
