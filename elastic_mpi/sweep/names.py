"""Finds the names in a row's command and templates that may be those of files or folders."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping

from elastic_mpi.site.inputs.commands import SCRIPT_SUFFIXES, named_by, variables_in, words_in
from elastic_mpi.site.processes.environment import is_job_variable
from elastic_mpi.sweep import placeholders
from elastic_mpi.sweep.command import Command
from elastic_mpi.sweep.placeholders import CHECKPOINTS, DIR, ROW
from elastic_mpi.sweep.watching import NamedPath

MAX_MISSING_IN_TEMPLATES = 500
MAX_PATH = 4096

# While a text is split into words, one character of a private plane stands for each placeholder.
_FIRST_MARK = 0xF0000
_MARK = re.compile("[\U000f0000-\U000fffff]")
_ONE_WORD = re.compile(r"\w[\w./+-]*")
_LIKE_A_PATH = re.compile(r"[./$]")
_NUMBER = re.compile(r"[-+]?[\d.]+([eEdD][-+]?\d+)?")
_NO_FILES = re.compile(r"/(proc|sys|dev(?!/shm))/")


class RowNames:
    """The names that all rows have in `common`, and a way to find each row's own.

    The texts are split once, before they are filled in, so their length costs a row nothing.
    `folder` is where the program starts. With None that is the row's own folder.
    """

    def __init__(self, command: Command, folder: str | None, running: str) -> None:
        self._folder = folder
        self._running = running
        self._marks = {name: _FIRST_MARK + at for at, name in enumerate(sorted(command.used))}
        marks = {name: chr(mark) for name, mark in self._marks.items()}
        self._to_slot = {mark: f"{{{name}}}" for name, mark in self._marks.items()}
        words = [placeholders.fill(word, marks, command.names) for word in command.words]
        texts = {
            name: placeholders.fill(text, marks, command.names)
            for name, text, _ in command.templates
        }
        scripts = [text for name, text in texts.items() if _is_script_text(name, text)]
        self.texts = [*words, *scripts]  # These lead to the scripts, and to what those name.
        self.variables = {name for text in texts.values() for name in variables_in(text)}

        named = named_by(self.texts)
        self.outputs = {name.translate(self._to_slot) for name in named.outputs | named.logs}
        self.logs = {name for name in named.logs if not _MARK.search(name)}
        typed_text = " ".join(self.texts)
        appended = {name for name in self.logs if _follows(">>", name, typed_text)}

        typed = {part for word in words for part in _parts_of(word)} - command.binaries - appended
        in_templates = {part for text in texts.values() for part in words_in(text)} - appended
        own_folders = {marks[name] for name in (DIR, CHECKPOINTS) if name in marks}
        self._varying = [
            (part, _storable(part.translate(self._to_slot)), words_in(part) == {part})
            for part in sorted(typed | in_templates)
            if _MARK.search(part) and own_folders.isdisjoint(part)
        ]
        self.common = {
            found.name: found
            for part in sorted(typed | in_templates)
            if not _MARK.search(part) and (found := self.named(part, _storable(part)))
        }
        self._typed = set(map(_storable, typed))

    def to_watch(self) -> tuple[NamedPath, ...]:
        """Choose the common names that workers stamp. Most words of a template name nothing."""
        chosen = []
        missing = []
        for name, found in self.common.items():
            if name in self._typed or os.path.lexists(found.local_path):
                chosen.append(found)
            elif not _NUMBER.fullmatch(name):
                missing.append(found)
        missing.sort(key=lambda found: not _LIKE_A_PATH.search(found.name))
        return (*chosen, *missing[:MAX_MISSING_IN_TEMPLATES])

    def of_row(self, number: int, values: Mapping[str, str]) -> dict[str, NamedPath]:
        """Return the names that come from a row's values."""
        table = {self._marks[name]: value for name, value in values.items()}
        if ROW in self._marks:
            table[self._marks[ROW]] = str(number)
        own = {}
        for part, slot, is_one_word in self._varying:
            text = part.translate(table)
            # A value may bring several words. Those of a longer part have slots of their own.
            has_more_words = is_one_word and not _ONE_WORD.fullmatch(text)
            for each in _parts_of(text) if has_more_words else (text,):
                found = self.named(each, slot)
                if found and found.name not in self.common:
                    own[found.name] = found
        return own

    def named(self, text: str, slot: str) -> NamedPath | None:
        """Find the path that a name stands for, unless it is one that cannot be compared."""
        path = text
        if "$" in text or text.startswith("~"):
            if any(map(is_job_variable, variables_in(text))):
                return None
            path = os.path.expanduser(os.path.expandvars(text))
        if not 0 < len(path) < MAX_PATH or _NO_FILES.match(path):
            return None
        if not path.startswith(os.sep):
            if self._folder is not None:
                path = f"{self._folder}{os.sep}{path}"
            elif path.startswith(os.pardir):
                path = os.path.normpath(os.path.join(self._running, "row", path))
            else:
                return None
        return NamedPath(_storable(text), slot, path)


def _parts_of(word: str) -> Iterator[str]:
    """Yield each part of an argument that may be a path, as in `--in=a`, `-ia`, `@a` or `cat a`."""
    yield word.partition("=")[2] if word.startswith("-") else word
    for part in words_in(word):
        if part.startswith("@"):
            yield part[1:]
        elif not part.startswith("-"):
            yield part
        elif part[1:2].isalpha():
            yield part[2:]


def _follows(pattern: str, name: str, text: str) -> bool:
    return re.search(rf"""({pattern})\s*["']?{re.escape(name)}""", text) is not None


def _is_script_text(name: str, text: str) -> bool:
    return text.startswith("#!") or name.lower().endswith(SCRIPT_SUFFIXES)


def _storable(text: str) -> str:
    """Escape the bytes of a file's name that JSON cannot hold."""
    if text.isascii():
        return text
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")
