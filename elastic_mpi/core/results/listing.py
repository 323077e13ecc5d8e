"""Chooses which of the stored results a user is shown, and recovers their keys and calls."""

from __future__ import annotations

import ast
import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

UNKNOWN_CALL = "<call not recorded>"

_PLAIN_TEXT = re.compile(r"'[^'\\]*'")
# Dask makes a key of a function's name and a token, and may put that first in a tuple.
_NAME_AND_TOKEN = re.compile(r"\(?'([^'\\]+?)-[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}\b")


class ValueId(NamedTuple):
    """Tells a stored value from all others, wherever its record is moved or relabelled."""

    first_key: str  # This is the `repr` of the key that it was stored under.
    finished_at: float | None
    size: int
    checksum: int  # This covers the record's body.
    file: str | None  # A worker has written the value there, and the record has no body.


class StoredResult(NamedTuple):
    """What the label of a task's result says. Formats 1 and 2 have no `call` and no `seconds`."""

    serial: int  # The last run that has stored or reused it has given it this number.
    value: ValueId
    key: str  # This is the `repr` of the key of the last task that had it.
    call: str | None
    time: float
    seconds: float | None
    run: int  # This run has computed it.
    inner: bool


@dataclass
class Selection:
    """The results to show, oldest first, and how many were left out for each reason."""

    results: list[StoredResult] = field(default_factory=list)
    superseded: int = 0
    inner: int = 0


def select(
    stored: Iterable[StoredResult],
    *,
    last_run: int | None,
    superseded: bool,
    inner: bool,
    text: str,
) -> Selection:
    """Choose among the results of the runs up to `last_run` that have `text` in key or call.

    A result is superseded once another with its key and call has been stored or reused. If the
    older one was asked for, the newer one stands in for it even if that is an inner result.
    """
    candidates = [
        result
        for result in sorted(stored, key=lambda result: result.serial, reverse=True)
        if last_run is None or result.run <= last_run
        if not text or text in result.key or text in call_of(result)
    ]
    asked_for = {_slot(result) for result in candidates if not result.inner}
    selection = Selection()
    later: set[tuple[str, str | None]] = set()
    for result in candidates:
        slot = _slot(result)
        if result.inner and not inner and slot not in asked_for:
            selection.inner += 1
        elif slot in later and not superseded:
            selection.superseded += 1
        else:
            selection.results.append(result)
        later.add(slot)
        later.add((result.key, None))  # An older result without a call has only its key to go by.
    selection.results.sort(key=lambda result: (result.time, result.serial))
    return selection


def _slot(result: StoredResult) -> tuple[str, str | None]:
    return result.key, result.call


def call_of(result: StoredResult) -> str:
    """Return the call. If none was stored, the key may at least have the function's name."""
    if result.call is not None:
        return result.call
    named = _NAME_AND_TOKEN.match(result.key)
    return f"{named[1]}(...)" if named else UNKNOWN_CALL


def key_of(result: StoredResult) -> Hashable:
    """Return the task's key, or the stored text if that is not a literal."""
    if _PLAIN_TEXT.fullmatch(result.key):  # This is the usual case, and far quicker to read.
        return result.key[1:-1]
    try:
        key: Hashable = ast.literal_eval(result.key)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return result.key
    return key
