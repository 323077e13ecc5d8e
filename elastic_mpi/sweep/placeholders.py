"""Finds and fills `{column}` in a text. Other braces are the text's own, as in awk or JSON."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Mapping

from elastic_mpi.errors import ElasticMPIError

ROW, DIR, CHECKPOINTS = BUILT_IN = "row", "dir", "checkpoints"

_BRACES = re.compile(r"\{\{([^{}\n]*)\}\}|\{([^{}\n]*)\}")
_NAME = re.compile(r"[^\W\d][\w.-]*")


def written_in(text: str) -> set[str]:
    """All that may be meant as a column, before the columns are known."""
    found = (match for match in _BRACES.finditer(text) if match[2] and not _is_the_shells(match))
    return {match[2] for match in found if re.fullmatch(r"\w[\w .-]*", match[2])}


def used_in(text: str, names: Collection[str], where: str) -> set[str]:
    """Which of these names it has. Raises for one that is misspelt or unknown."""
    used = set()
    for match in _BRACES.finditer(text):
        name = match[2]
        if name in names:
            used.add(name)
        elif name and not _is_the_shells(match) and _is_meant(name, names):
            close = [each for each in names if each.casefold() == name.casefold()]
            close += difflib.get_close_matches(name, names, n=1)
            known = ", ".join(f"{{{each}}}" for each in names if each)
            advice = f"Did you mean {{{close[0]}}}?" if close else f"There are {known}."
            raise ElasticMPIError(
                f"{where} has {match[0]}, which is not a column. {advice} To keep the braces, "
                f"write {{{match[0]}}}."
            )
    return used


def fill(text: str, values: Mapping[str, str], names: Collection[str]) -> str:
    """In one pass, so that braces in a value stay as they are. `values` has the `names` in use."""

    def filled(match: re.Match[str]) -> str:
        if (escaped := match[1]) is not None:
            return f"{{{escaped}}}" if escaped in names or _is_meant(escaped, names) else match[0]
        return values.get(match[2], match[0])

    return _BRACES.sub(filled, text)


def _is_the_shells(match: re.Match[str]) -> bool:
    return match.string.endswith("$", 0, match.start())


def _is_meant(name: str, names: Collection[str]) -> bool:
    """It reads like a name, or is a column's with spaces or a format."""
    is_near = name.partition(":")[0].strip() in names or (
        " " in name.strip() and bool(difflib.get_close_matches(name, names, n=1, cutoff=0.8))
    )
    return bool(name.strip(": ")) and (is_near or bool(_NAME.fullmatch(name)))
