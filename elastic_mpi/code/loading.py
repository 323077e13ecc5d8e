"""Imports the user's modules, from a snapshot if one is pinned, and records what was executed."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import logging
import marshal
import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from elastic_mpi.code import capturing, retired
from elastic_mpi.code.snapshot import Snapshot, Source
from elastic_mpi.code.stamps import is_own_source, own_modules, root_of

logger = logging.getLogger(__name__)


class UserModules:
    """An import finder that knows which version of each of the user's modules this process has."""

    def __init__(self) -> None:
        self.loaded: dict[str, Source] = {}
        # This has every digest that has been seen of each module.
        self.versions: defaultdict[str, set[str]] = defaultdict(set)
        self.changes = 0  # This counts the changes to `loaded` and `versions`.
        self.pinned: Snapshot | None = None
        self.uploads: str | None = None  # `Client.upload_file` writes to this folder.
        self.is_worker = False
        self.is_script = False  # A script manages its own modules, so nothing is pinned in it.
        self._modules: dict[str, ModuleType] = {}
        self._preexisting: set[str] = set()  # These were imported without this finder.
        self._specs_at_pause: dict[str, ModuleSpec | None] = {}
        self._count = 0  # `sys.modules` had this length when `watch` last went through it.

    def watch(self) -> None:
        """Take over the imports from now on, and find the sources of those that came before."""
        if self not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
            self._forget_reloaded()
        if self._count != len(sys.modules):
            self._count = len(sys.modules)
            for name, module, path in own_modules(excluding=self.loaded):
                if not self._is_uploaded(path) and (source := capturing.source_of(module, path)):
                    self._preexisting.add(name)
                    self.record_execution(module, name, source)

    @contextlib.contextmanager
    def given_back(self) -> Iterator[None]:
        """Leave the imports to Python again when the block ends, until the next `watch`."""
        yield
        if self in sys.meta_path:
            # Another thread may be going through the old list.
            sys.meta_path = [each for each in sys.meta_path if each is not self]
            self._specs_at_pause = {name: m.__spec__ for name, m in self._modules.items()}
            self.pinned = None

    def _forget_reloaded(self) -> None:
        """Forget the modules that were executed again while this finder was away."""
        for name, spec in self._specs_at_pause.items():
            if getattr(sys.modules.get(name), "__spec__", None) is not spec:
                self.loaded.pop(name, None)
                self._modules.pop(name, None)
                self.changes += 1
        self._specs_at_pause = {}
        self._count = 0

    def record_execution(self, module: ModuleType, name: str, source: Source) -> None:
        """Record that a module is executed from this source, and retire its earlier version."""
        if name in self._modules:
            retired.retire(self._modules[name], name)
        self.loaded[name] = source
        self._modules[name] = module
        self.record_versions({name: source.digest})

    def record_versions(self, digests: dict[str, str]) -> None:
        for name, digest in digests.items():
            self.versions[name].add(digest)
        self.changes += 1

    def digest_of(self, name: str) -> str | None:
        source = self.loaded.get(name)
        return source.digest if source else None

    def outdated_by(self, snapshot: Snapshot) -> list[str]:
        """Name the modules of which this process has executed another version."""
        digests = {} if self.is_script else snapshot.digests
        loaded = self.loaded.copy().items()
        return [
            name for name, source in loaded if digests.get(name, source.digest) != source.digest
        ]

    def pin(self, snapshot: Snapshot) -> None:
        """Import from this snapshot from now on. Modules that are already loaded stay."""
        if not self.is_script:
            self.pinned = snapshot

    def switch_to(self, snapshot: Snapshot) -> None:
        """Pin a snapshot and replace the modules that it outdates. No task may be running here."""
        outdated = self.outdated_by(snapshot)
        self.pin(snapshot)
        if not outdated:
            return
        # All of these go, because they may hold parts of each other.
        for name in self.loaded.keys() - self._preexisting:
            self._drop(name)
        # A fork of a script has the script's state in its modules, so it does as the script did.
        for name in filter(self._preexisting.__contains__, outdated):
            try:
                importlib.reload(sys.modules[name])
            except Exception as error:  # The task that needs it imports it afresh, or says why not.
                logger.warning("Could not reload %s: %r", name, error)
                self._drop(name)

    def _drop(self, name: str) -> None:
        module = self._modules.pop(name)
        retired.retire(module, name)
        del self.loaded[name]
        self._preexisting.discard(name)
        self.changes += 1
        sys.modules.pop(name, None)
        parent, _, child = name.rpartition(".")
        if getattr(sys.modules.get(parent), child, None) is module:
            delattr(sys.modules[parent], child)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        finders = sys.meta_path
        later = finders[finders.index(self) + 1 :] if self in finders else finders
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        pinned = self.pinned.sources.get(name) if self.pinned else None
        if spec and (found := spec.origin):
            # A module in a zip file, or one that an import hook loads, has another loader.
            is_plain = type(spec.loader) is SourceFileLoader
            if not is_plain or self._is_uploaded(found) or not is_own_source(name, found):
                self.loaded.pop(name, None)
                return spec
        elif pinned and (path or _is_on_sys_path(root_of(name, pinned.path))):
            found = pinned.path  # It has been deleted or renamed.
        else:
            return spec
        if pinned and os.path.isdir(os.path.dirname(pinned.path)):
            found = pinned.path
        loader = _Loader(name, found, pinned and pinned._replace(path=found))
        return importlib.util.spec_from_file_location(name, found, loader=loader)

    def _is_uploaded(self, path: str) -> bool:
        return self.uploads is not None and path.startswith(os.path.join(self.uploads, ""))


def _is_on_sys_path(folder: str) -> bool:
    return os.path.realpath(folder) in map(os.path.realpath, sys.path)


class _Loader(SourceFileLoader):
    """Executes a module from the given source, or else from its file, and records which."""

    def __init__(self, name: str, path: str, source: Source | None) -> None:
        super().__init__(name, path)
        self._source = source

    def exec_module(self, module: ModuleType) -> None:
        self._source = self._source or Source.of(self.path, Path(self.path).read_bytes())
        modules.record_execution(module, self.name, self._source)
        super().exec_module(module)

    def get_code(self, fullname: str) -> CodeType | None:
        source = self._source
        if source is None or capturing.read(self.path) == source.data:
            return super().get_code(fullname)  # This uses Python's bytecode cache.
        if source.is_bytecode:
            code: CodeType = marshal.loads(source.data)
            return code
        return self.source_to_code(source.data, self.path)

    def get_data(self, path: str) -> bytes:
        if path == self.path and self._source and not self._source.is_bytecode:
            return self._source.data
        return super().get_data(path)


modules = UserModules()
