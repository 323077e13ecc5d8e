"""Why a kept result was on offer and no task of a script has taken it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

PART = 8  # characters of a fingerprint for the function, and as many for its arguments
REASONS_SHOWN = 10

_TOKEN = re.compile(r"-[0-9a-f]{32}\b")
_RANDOM_TOKEN = re.compile(r"-[0-9a-f]{12}4[0-9a-f]{3}[89ab][0-9a-f]{15}\b")
_ANY_TOKEN = re.compile(r"[0-9a-f]{32}")
_RANDOM = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def without_token(key: str) -> str:
    """Of a key or its `repr`."""
    return _TOKEN.sub("", key)


def may_be_random(key: str) -> bool:
    """Whether its token looks like `uuid4().hex`. So does one in 64 of Dask's own."""
    return _RANDOM_TOKEN.search(key) is not None


class Miss(NamedTuple):
    text: str
    is_certain: bool  # else a later graph may yet ask for it
    is_final: bool = False  # no run of this script can take it


NOT_ASKED = Miss("the script has not submitted {name} yet", False)


@dataclass
class Asked:
    """The tasks of one script, as far as offers have been compared with them."""

    names: set[str] = field(default_factory=set)  # as Dask's dashboard has them
    # By key, less its token: the beginnings of the fingerprints.
    prints: dict[str, set[str | None]] = field(default_factory=dict)

    def add(self, stem: str, fingerprint: str | None) -> None:
        parts = (fingerprint[:PART], fingerprint[: 2 * PART]) if fingerprint else (None,)
        self.prints.setdefault(stem, set()).update(parts)

    def miss(self, key: str, name: str, fingerprint: str, *, is_old: bool) -> Miss:
        """For an offer whose fingerprint no task has. `name` is to be put in the text."""
        if name not in self.names:
            return NOT_ASKED
        if (prints := self.prints.get(without_token(key))) is None:
            return _of_another_key(key)
        if prints == {None}:
            why = "it is very large, or follows a shuffle, an actor or a stock worker"
            return Miss(f"{{name}} cannot be compared now: {why}", True)
        if is_old:
            return Miss("{name} has another key, function, arguments or inputs now", True)
        if fingerprint[:PART] not in prints:
            return Miss("the function of {name}, or a global that it uses, has changed", True)
        if fingerprint[: 2 * PART] not in prints:
            return Miss("{name} has not been submitted with the same arguments yet", False)
        return Miss("{name} has not been submitted with the same inputs and key yet", False)


def _of_another_key(key: str) -> Miss:
    if _RANDOM.search(key):
        return Miss(
            "the keys of {name} are random, as pure=False and default delayed() make them (use "
            "pure=True, or give key= or dask_key_name=)",
            True,
            is_final=True,
        )
    if _ANY_TOKEN.search(key):
        return Miss(
            "{name} has not been submitted with the same key yet (Dask makes a key from the "
            "function and its arguments)",
            False,
        )
    return Miss("{name} has not been submitted with the same key yet", False)


def in_words(reasons: Iterable[str]) -> str:
    counts = Counter(reasons)
    shown = [f"{reason} ({count})" for reason, count in counts.most_common(REASONS_SHOWN)]
    others = counts.total() - sum(count for _, count in counts.most_common(REASONS_SHOWN))
    return "; ".join([*shown, f"other reasons ({others})"] if others else shown)
