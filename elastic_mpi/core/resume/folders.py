"""Decides which files of a folder may be a task's inputs, when its reads could not be seen.

All of them may, but for those that a task's siblings read and write: a task that has been seen to
use `run_3.csv` does not depend on `run_4.csv`.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, Protocol, TypeVar

_NUMBER = r"\d+(?:\.\d+)?"
_SIGNED = rf"-?{_NUMBER}(?:e[-+]\d+)?"
_MAX_PARTS = 4


class Dated(Protocol):
    @property
    def changed(self) -> int: ...


File = TypeVar("File", bound=Dated)


class Exemption(NamedTuple):
    """Files that match this regular expression are no inputs, if they changed after `since`.

    `since` is the date of another file in the folder, so no host's clock plays a part.
    """

    pattern: str
    since: int = -1


def shape_of(name: str, arguments: Collection[str]) -> str:
    """Return a pattern for the names that the same code would make from other arguments."""
    stem, suffix = _split_suffix(name)
    texts = {_split_suffix(text)[0] for text in arguments if not re.fullmatch(_SIGNED, text)}
    own = sorted((text for text in texts if text and text in stem), key=len, reverse=True)
    varying = [rf"(?<![A-Za-z]){re.escape(text)}(?![A-Za-z])" for text in own]
    parts = re.split("|".join(varying) or "(?!)", stem)
    shapes = (_SIGNED.join(map(re.escape, re.split(_SIGNED, part))) for part in parts)
    # Each wildcard can multiply the time that a match takes.
    return ("[^/]*".join(shapes) if len(parts) <= _MAX_PARTS else re.escape(stem)) + re.escape(
        suffix
    )


def own_outputs(changed: Collection[str], arguments: Collection[str]) -> list[str]:
    """Pick a task's outputs from the files that changed while it and its siblings ran.

    A file is left out only if one of the same shape is named after an argument of this task.
    """
    wanted = set().union(*map(_pieces_of, arguments))
    named = {name for name in changed if _pieces_of(_split_suffix(name)[0]) & wanted}
    shapes = _matcher(shape_of(name, arguments) for name in named)
    return [name for name in changed if name in named or not shapes.fullmatch(name)]


def unlike(inputs: Iterable[str]) -> str:
    """Return a pattern for the names whose suffix none of these has.

    In a folder that tasks write to, such a new file is taken for an output, as a plot would be.
    """
    suffixes = sorted({_split_suffix(name)[1] for name in inputs} - {""})
    return rf"(?![\s\S]*(?:{'|'.join(map(re.escape, suffixes)) or '(?!)'})\Z)[\s\S]*"


def inputs_among(files: Mapping[str, File], exemptions: Iterable[Exemption]) -> dict[str, File]:
    by_date: dict[int, list[str]] = {}
    for pattern, since in exemptions:
        by_date.setdefault(since, []).append(pattern)
    left = dict(files)
    for since, patterns in by_date.items():
        matches = _matcher(patterns).fullmatch
        left = {n: file for n, file in left.items() if not (file.changed > since and matches(n))}
    return left


def newest_date(files: Mapping[str, Dated]) -> int:
    return max((file.changed for file in files.values()), default=-1)


def _matcher(patterns: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(sorted(set(patterns))) or "(?!)")


def _split_suffix(name: str) -> tuple[str, str]:
    found = re.search(r"(?<=[^/])\.[A-Za-z]\w*$", name)
    return (name[: found.start()], found[0]) if found else (name, "")


def _pieces_of(text: str) -> set[str]:
    """Split a name into its words, and its numbers without their leading zeros."""
    return {piece.lstrip("0") or "0" for piece in re.findall(rf"{_NUMBER}|[A-Za-z]+", text)}
