"""Stamps what all rows have in common: their folders, the start folder, and the variables."""

from __future__ import annotations

import contextlib
import functools
import glob
import hashlib
import itertools
import os
import re
import shutil
import stat
from collections.abc import Collection, Iterable, Iterator, Sequence

from elastic_mpi.core.sweeps.surroundings import NOT_STAMPED, Stamps, SweepSnapshot
from elastic_mpi.site.inputs import commands, stamps
from elastic_mpi.site.processes.environment import is_job_variable
from elastic_mpi.sweep.folder import OutFolder
from elastic_mpi.sweep.names import RowNames
from elastic_mpi.sweep.watching import busy_folders, is_too_wide

# These bound the look at the start folder. The files that scripts name come on top.
MAX_ENTRIES = 10_000
MAX_ENTRIES_OF_A_SUBFOLDER = 1000
MAX_BYTES_READ = 2**26

_NO_INPUT = re.compile(
    r"""
    __pycache__ | \.git | \.elastic-mpi | \.ipynb_checkpoints | dask-(scratch|worker)-space
    | slurm-.*\.out | nohup\.out | \.nfs\w+ | .*~ | \..*\.sw.? | \#.*\# | \.DS_Store
    | \..*(history|hst|viminfo|authority)
    """,
    re.VERBOSE,
)
_LOG = re.compile(r"(^|/)logs?/|(^|[/._-])log(\.txt)?$")
_GLOB = re.compile(r"\w.*\*|\*.*\w")
_OF_A_NODE = re.compile(r"/(tmp|var|dev|run|usr|s?bin|lib(64)?|etc)/")


def is_like_a_log(path: str) -> bool:
    return commands.is_named_like_a_log(path) or _LOG.search(path) is not None


class Survey:
    """Looks at the surroundings of one command. Paths below the start folder are relative.

    `samples` are the words of some rows, whose scripts are searched like the command's.
    `pool_files` are the pool's own, along with those that add a suffix to their names. `known` are
    files that are compared in another way, such as the table of rows.
    """

    def __init__(
        self,
        names: RowNames,
        samples: Sequence[str],
        out: OutFolder,
        pool_files: Iterable[str | os.PathLike[str]],
        known: Iterable[str | os.PathLike[str]],
    ) -> None:
        self._names = names
        self._out = out
        self._start = os.path.join(os.getcwd(), "")
        self.landmarks = (os.getcwd(), os.path.realpath(out.path))
        self._out_keys = {self.key(out.path), self.real_key(out.path)}
        self._pool_keys = {key for path in pool_files for key in self.keys(path)}
        self._pool_prefixes = tuple(key + end for key in self._pool_keys for end in "./")
        logs = map(os.path.expandvars, names.logs)
        streams = (f"/proc/self/fd/{number}" for number in range(3))
        self._known = {key for path in (*known, *logs, *streams) for key in self.keys(path)}
        named = commands.named_by([*names.texts, *samples])
        found = filter(None, map(shutil.which, named.programs - {names.texts[0]}))
        self._in_scripts = set(map(self.key, (*named.in_scripts, *found)))
        self._variables = [
            name for name in named.variables | names.variables if not is_job_variable(name)
        ]
        self._scripts = named.paths | named.in_scripts
        self.too_large: set[str] = set()  # These folders have too many files to be compared.

    def key(self, path: str | os.PathLike[str]) -> str:
        return os.path.abspath(path).removeprefix(self._start)

    def real_key(self, path: str | os.PathLike[str]) -> str:
        return self.key(os.path.realpath(path))

    def key_of_name(self, name: str) -> str:
        named = self._names.named(name, "")
        return self.key(named.local_path) if named else ""

    def is_tracked(self, name: str) -> bool:
        """Return whether a common name is stamped here, since workers see another file there."""
        path = self._names.common[name].local_path
        return os.path.isfile(path) and self.is_of_this_node(path)

    def keys(self, path: str | os.PathLike[str]) -> set[str]:
        return {self.key(path), self.real_key(path)}

    def is_own(self, key: str) -> bool:
        """Return whether a path belongs to `map` or to its pool."""
        if key in self._pool_keys or key.startswith(self._pool_prefixes):
            return True
        for out in self._out_keys:
            prefix = os.path.join(out, "").removeprefix(self._start)
            if key.startswith(prefix):
                name = key.removeprefix(prefix).partition(os.sep)[0]
                if self._out.is_own_name(name) or name == self._out.own.name:
                    return True
        return False

    def is_of_this_node(self, path: str) -> bool:
        """Return whether each node has a file of its own at this path."""
        real = os.path.realpath(path)
        top = _OF_A_NODE.match(real)
        return top is not None and not self.landmarks[1].startswith(top[0])

    def take(self, salt: str, also: Iterable[str], written: Collection[str]) -> SweepSnapshot:
        """Stamp the surroundings, and the files in `also`. The rows have made `written`."""
        refreshed: set[str] = set()
        folders = {}
        roots = [os.curdir]
        of_this_node = []
        for name, named in self._names.common.items():
            path = named.local_path
            stamps.refresh_folders_of(path, refreshed)
            if _GLOB.search(name) and not re.search(r"\s", name):
                folders[name] = self._matches(name, path)
            elif self.is_tracked(name):
                of_this_node.append(self.key(path))
            elif not os.path.isdir(path) or self.is_own(self.key(path)):
                continue
            elif not is_too_wide(path, self.landmarks):
                folders[name] = self._listing(name, path)
            elif not self._holds_a_busy_folder(path):
                roots.append(path)

        nearby = (key for root in set(map(self.real_key, roots)) for key in self._walk(root))
        files = {}
        for key in {*nearby, *self._in_scripts, *of_this_node, *also}:
            if not self.is_no_input(key):
                stamps.refresh_folders_of(key, refreshed)
                is_stamped = key not in written or key in self._in_scripts
                files[key] = stamps.look_at(key).stamp if is_stamped else NOT_STAMPED
        return SweepSnapshot(
            {key: stamp for key, stamp in files.items() if stamp != stamps.MISSING},
            {name: listing for name, listing in folders.items() if name not in self.too_large},
            {name: _digest_of_variable(name, salt) for name in self._variables},
        )

    def _holds_a_busy_folder(self, path: str) -> bool:
        inside = os.path.join(os.path.realpath(path), "")
        return any(f"{busy}{os.sep}".startswith(inside) for busy in busy_folders())

    def is_no_input(self, key: str) -> bool:
        """Return whether a change of this file is never a reason to doubt a row."""
        name = os.path.basename(key)
        return key in self._known or self.is_own(key) or _NO_INPUT.fullmatch(name) is not None

    def _listing(self, name: str, path: str) -> Stamps:
        prefix = os.path.join(self.key(path), "")
        try:
            files = stamps.scan(path, fresh=True, skip=lambda at: self.is_no_input(prefix + at))
        except stamps.TooManyFiles:
            self.too_large.add(name)
            return {}
        return {prefix + at: " ".join(map(str, status)) for at, status in files.items()}

    def _matches(self, name: str, pattern: str) -> Stamps:
        """Stamp what a shell would make of a word such as `data/*.nc`."""
        keys = list(map(self.key, itertools.islice(glob.iglob(pattern), stamps.MAX_FILES + 1)))
        if len(keys) > stamps.MAX_FILES:
            self.too_large.add(name)
            return {}
        return {key: stamps.look_at(key).stamp for key in keys if not self.is_no_input(key)}

    def _walk(self, root: str) -> Iterator[str]:
        """Yield the files below a folder, the nearest first, until a bound is reached."""
        folders = [root]
        entries_left = MAX_ENTRIES
        bytes_left = MAX_BYTES_READ
        for folder in folders:
            most = entries_left if folder == root else min(entries_left, MAX_ENTRIES_OF_A_SUBFOLDER)
            entries = _entries_of(folder, most)
            entries_left -= len(entries)
            if folder != root and self._is_of_another_sweep(folder, entries):
                continue
            for entry in entries:
                key = self.key(entry.path)
                if self.is_no_input(key):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    if not entry.name.startswith(".") and key not in self._out_keys:
                        folders.append(key)
                elif not is_like_a_log(key):
                    bytes_left -= _bytes_to_read(entry)
                    yield key
                if bytes_left < 0:
                    return
            if not entries_left:
                return

    def _is_of_another_sweep(self, folder: str, entries: Iterable[os.DirEntry[str]]) -> bool:
        """Return whether a folder has the results of a sweep that this one does not build on."""
        has_results = any(entry.name == self._out.own.name for entry in entries)
        return has_results and os.path.basename(folder) not in self._folder_names_in_scripts

    @functools.cached_property
    def _folder_names_in_scripts(self) -> set[str]:
        texts = (*self._names.texts, *filter(None, map(commands.text_of_script, self._scripts)))
        words = (word for text in texts for word in commands.words_in(text))
        return {part for word in words for part in word.split(os.sep)[:-1]}


def _entries_of(folder: str, most: int) -> list[os.DirEntry[str]]:
    # What has gone meanwhile, or may not be read, is no input either.
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return sorted(itertools.islice(entries, most), key=lambda entry: entry.name)
    return []


def _bytes_to_read(entry: os.DirEntry[str]) -> int:
    try:
        found = entry.stat()
    except OSError:  # This is a link that leads nowhere.
        return 0
    is_read = stat.S_ISREG(found.st_mode) and found.st_size <= stamps.SMALL_FILE
    return found.st_size if is_read else 0


def _digest_of_variable(name: str, salt: str) -> str:
    return hashlib.sha256(ascii([salt, name, os.environ.get(name)]).encode()).hexdigest()[:20]
