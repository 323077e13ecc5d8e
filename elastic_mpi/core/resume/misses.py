"""Explains why a kept result was available and no task of a script has reused it."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

PART = 8  # A fingerprint has this many characters for the function, and as many for the call.
REASONS_SHOWN = 10
MAX_REASONS = 1000
MAX_REMEMBERED = (
    200_000  # Beyond this, a script that lives for weeks is explained by its last tasks.
)
OTHER_REASONS = "other reasons"

_TOKEN = re.compile(r"-[0-9a-f]{32}\b")
_RANDOM_TOKEN = re.compile(r"-[0-9a-f]{12}4[0-9a-f]{3}[89ab][0-9a-f]{15}\b")
_ANY_TOKEN = re.compile(r"[0-9a-f]{32}")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def without_token(key: str) -> str:
    """Remove Dask's token from a key, or from the `repr` of one."""
    return _TOKEN.sub("", key)


def may_be_random(key: str) -> bool:
    """Return whether the key's token looks like `uuid4().hex`, as one in 64 of Dask's own do."""
    return _RANDOM_TOKEN.search(key) is not None


def has_random_id(key: str) -> bool:
    """Return whether a key has a UUID, as those of `pure=False` and of a default `delayed` do."""
    return _UUID.search(key) is not None


class Miss(NamedTuple):
    """One reason why a kept result was not reused. Its text has a `{name}` for the task's name."""

    text: str
    is_certain: bool  # Otherwise a later graph may yet ask for the result.


NOT_SUBMITTED = Miss("the script has not submitted {name} yet", is_certain=False)


@dataclass
class Asked:
    """The tasks that one script has submitted, as far as kept results were compared with them."""

    names: set[str] = field(default_factory=set)  # These are the names that Dask's dashboard shows.
    # This maps each key, without its token, to the prefixes of its fingerprints.
    prefixes: dict[str, set[str | None]] = field(default_factory=dict)
    unmatched: set[str] = field(default_factory=set)  # A task of each name has found no copy.
    predecessors: set[str | None] = field(default_factory=set)  # It resumes these scripts.
    objections: Counter[str] = field(default_factory=Counter)  # So many tasks have met each.
    _prefix_count: int = 0

    @property
    def size(self) -> int:
        return len(self.names) + len(self.predecessors) + self._prefix_count

    def add(self, stem: str, fingerprint: str | None) -> None:
        self._make_room()
        parts = (fingerprint[:PART], fingerprint[: 2 * PART]) if fingerprint else (None,)
        known = self.prefixes.setdefault(stem, set())
        self._prefix_count += len(set(parts) - known)
        known.update(parts)

    def add_name(self, name: str, *, is_matched: bool) -> None:
        self._make_room()
        self.names.add(name)
        if not is_matched:
            self.unmatched.add(name)

    def add_predecessor(self, signature: str | None) -> None:
        self._make_room()
        self.predecessors.add(signature)

    def add_objection(self, text: str) -> None:
        has_room = text in self.objections or len(self.objections) < MAX_REASONS
        self.objections[text if has_room else OTHER_REASONS] += 1

    def _make_room(self) -> None:
        if self.size >= MAX_REMEMBERED:
            for table in (self.names, self.prefixes, self.unmatched, self.predecessors):
                table.clear()
            self._prefix_count = 0

    def miss(self, key: str, name: str, fingerprint: str) -> Miss:
        """Explain why no task has the fingerprint of a kept result.

        `name` is the name of the result's task.
        """
        if name not in self.names:
            return NOT_SUBMITTED
        prefixes = self.prefixes.get(without_token(key))
        if prefixes is None:
            return _miss_for_other_key(key)
        if prefixes == {None}:
            why = "it is very large, or follows a shuffle, an actor or a stock worker"
            return Miss(f"{{name}} cannot be compared now: {why}", is_certain=True)
        if fingerprint[:PART] not in prefixes:
            return Miss(
                "the function of {name}, or a global that it uses, has changed", is_certain=True
            )
        if fingerprint[: 2 * PART] not in prefixes:
            return Miss(
                "{name} has not been submitted with the same arguments yet", is_certain=False
            )
        return Miss(
            "{name} has not been submitted with the same inputs and key yet", is_certain=False
        )


def _miss_for_other_key(key: str) -> Miss:
    if has_random_id(key):
        return Miss(
            "the keys of {name} are random, as pure=False and default delayed() make them (use "
            "pure=True, or give key= or dask_key_name=)",
            is_certain=True,
        )
    if _ANY_TOKEN.search(key):
        return Miss(
            "{name} has not been submitted with the same key yet (Dask makes a key from the "
            "function and its arguments)",
            is_certain=False,
        )
    return Miss("{name} has not been submitted with the same key yet", is_certain=False)


def in_words(counts: Counter[str]) -> str:
    """Join the most common reasons into one line, each with its count."""
    named = [pair for pair in counts.most_common() if pair[0] != OTHER_REASONS][:REASONS_SHOWN]
    others = counts.total() - sum(count for _, count in named)
    shown = [*named, (OTHER_REASONS, others)] if others else named
    return "; ".join(f"{reason} ({count})" for reason, count in shown)
