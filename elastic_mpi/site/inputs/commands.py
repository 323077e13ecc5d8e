"""Finds what a command names: files in its words, and files and variables in its scripts.

What a program opens by itself cannot be seen, so this is all that is known of its inputs.
"""

from __future__ import annotations

import glob
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from elastic_mpi.site.inputs.stamps import SYSTEM

MAX_SCRIPTS = 100
MAX_SCRIPT_BYTES = 2**20
SCRIPT_SUFFIXES = (".py", ".sh", ".bash", ".r", ".jl", ".pl", ".rb", ".m", ".js", ".lua", ".tcl")

_WORD = re.compile(r"""[^\s"'`=,;:|&<>()\0]+""")
_QUOTED = re.compile(r"""(["'])([^"'\n\0]+)\1""")
_URL = re.compile(r"\b(?!file:|sqlite:)[a-z][a-z0-9+]*://[\w\[]")
_VARIABLE = re.compile(
    r"""\$\{?([A-Za-z_]\w*)|["']([A-Z][A-Z0-9_]+)["']|(?:environ|getenv|ENV)(?:\.get)?\W{1,3}(\w+)"""
)
_LEADING_VARIABLE = re.compile(r"^(?:\$\{[^}]*\}|\$\w+)?/")
_PATTERN = re.compile(r"(?!.*\*\*)(?=.*[*?])(?=.*[./]\w|.*\w/)[\w$./{}\[\]*?-]+")
_OUTPUT = re.compile(r"""(?:(?<![>=-])>|(?<!\S)(?:-o|--out[\w-]*)[=\s])\s*["']?([^\s"';|&<>()]+)""")
_APPENDED = re.compile(r"""(?<!>)>>\s*["']?([^\s"';|&<>()]+)""")
_SHELL = re.compile(r"#![^\n]*sh\b|\S*\b(?:ba|da|z|k|t?c)?sh$")
_IMPORT = re.compile(r"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+([\w., \t]+)", re.MULTILINE)
_LOG = re.compile(r"\.(?:log|out|err)$|\.[oe]\d+$")


@dataclass
class Named:
    """What a command names. The paths are those that it would open, and need not exist."""

    paths: set[str] = field(default_factory=set)  # The command's own words have these.
    in_scripts: set[str] = field(default_factory=set)  # Its scripts name these existing files.
    folders_in_scripts: set[str] = field(default_factory=set)
    patterns: set[str] = field(default_factory=set)  # A shell would expand these to paths.
    programs: set[str] = field(default_factory=set)  # These words are looked up on the PATH.
    variables: set[str] = field(default_factory=set)
    outputs: set[str] = field(default_factory=set)  # These follow `>`, `-o` or `--out`.
    logs: set[str] = field(default_factory=set)  # These follow `>>`.
    has_url: bool = False


def named_by(words: Iterable[str], folder: str = "", search_path: str | None = None) -> Named:
    """Survey a command that starts in `folder`, and the scripts that it leads to."""
    words = list(words)
    named = Named(has_url=any(map(has_url, words)))
    # Without a shell, a word with spaces is other code, in which `x > data` names no output.
    has_a_shell = any(_SHELL.match(word) for word in words)
    for_a_shell = [word for word in words if has_a_shell or len(word.split()) == 1]
    _note_text(named, " ".join(words), folder)
    _note_outputs(named, " ".join(for_a_shell), folder)
    parts = {part for word in words for part in (word, *words_in(word))}
    parts |= {os.path.expandvars(part) for part in parts if "$" in part}
    named.paths = {os.path.join(folder, os.path.expanduser(part)) for part in parts if part}
    found = {part: shutil.which(part, path=search_path) for part in parts if os.sep not in part}
    named.programs = {part for part, path in found.items() if path}
    if "-m" in words[:-1]:
        named.in_scripts.update(_module_files(words[words.index("-m") + 1], folder))
    for word in words:  # Code may follow `python -c`.
        named.in_scripts.update(_imported_by(word, folder))

    scripts = sorted({*named.paths, *named.in_scripts, *filter(None, found.values())})
    surveyed = 0
    for script in scripts:  # The list grows meanwhile.
        if surveyed < MAX_SCRIPTS and (text := text_of_script(script)):
            surveyed += 1
            _note_text(named, text, folder)
            if _SHELL.match(script) or _SHELL.match(text):
                _note_outputs(named, text, folder)
            paths = _paths_named_in(text, {folder, os.path.dirname(script)})
            if not script.startswith(SYSTEM):
                named.folders_in_scripts.update(filter(os.path.isdir, paths))
            new = set(filter(os.path.isfile, paths)) - named.in_scripts
            named.in_scripts |= new
            scripts += sorted(new - named.paths)
    named.in_scripts -= named.paths
    return named


def words_in(text: str) -> set[str]:
    """Split a text wherever a shell, a flag or a query may have put a file's name into it."""
    return {*_WORD.findall(text), *quoted_in(text)}


def quoted_in(text: str) -> list[str]:
    return [quoted for _, quoted in _QUOTED.findall(text)]


def variables_in(text: str) -> set[str]:
    """Return the names in a command or a script that may be those of variables."""
    return {"".join(groups) for groups in _VARIABLE.findall(text)}


def has_url(text: str) -> bool:
    return "://" in text and _URL.search(text) is not None


def is_named_like_a_log(path: str) -> bool:
    return _LOG.search(path) is not None


def text_of_script(path: str) -> str | None:
    """Return a file's text, if its name or its first line shows that it is a script."""
    if not os.path.isfile(path):
        return None
    try:
        with open(path, "rb") as file:
            if not path.lower().endswith(SCRIPT_SUFFIXES) and file.peek(2)[:2] != b"#!":
                return None
            return os.fsdecode(file.read(MAX_SCRIPT_BYTES))
    except OSError:  # Then the command cannot read it either.
        return None


def _note_text(named: Named, text: str, folder: str) -> None:
    named.variables |= variables_in(text)
    patterns = filter(_PATTERN.fullmatch, words_in(text))
    named.patterns.update(os.path.join(glob.escape(folder), word) for word in patterns)


def _note_outputs(named: Named, text: str, folder: str) -> None:
    named.outputs.update(os.path.join(folder, name) for name in _OUTPUT.findall(text))
    named.logs.update(os.path.join(folder, name) for name in _APPENDED.findall(text))


def _paths_named_in(text: str, folders: set[str]) -> set[str]:
    # A path may begin with a variable, as in `$HERE/common.sh`, or be put together in a call.
    names = {word for word in words_in(text) if "." in word or os.sep in word}
    names |= {_LEADING_VARIABLE.sub("", name) for name in names}
    names.update(quoted_in(text))
    paths = {os.path.join(folder, name) for folder in folders for name in names}
    modules = {path for folder in folders for path in _imported_by(text, folder)}
    return modules | paths


def _imported_by(text: str, folder: str) -> Iterator[str]:
    for package, names in _IMPORT.findall(text.replace(";", "\n")):
        for name in re.findall(r"[\w.]+", names):
            yield from _module_files(f"{package}.{name}", folder)


def _module_files(module: str, folder: str) -> Iterator[str]:
    """Yield the files in a folder that importing a Python module would run."""
    for part in filter(None, module.split(".")):
        folder = os.path.join(folder, part)
        yield from filter(os.path.isfile, [f"{folder}.py", os.path.join(folder, "__init__.py")])
