"""What a script has set in its own modules before it started the pool, for a fresh worker.

After `config.SCALE = 3`, dask-mpi's worker sees 3, and so must ours. It imports `config` again,
and then takes the script's value for each name that came out otherwise.

A name that comes out otherwise on every import, such as an unseeded generator, was not set by the
script. Two workers of a rank find that out by comparing their imports, and the later keeps its own.
"""

from __future__ import annotations

import ast
import contextlib
import hashlib
import importlib.util
import io
import logging
import os
import pickle
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import FunctionType, ModuleType
from typing import Any, BinaryIO, NamedTuple

import cloudpickle

from elastic_mpi.site import linux
from elastic_mpi.store.stamps import file_of, is_users

logger = logging.getLogger(__name__)

MAX_BYTES = 64 * 2**20  # a larger value is copied only if an import cannot have made it
_DIGEST_BYTES = 16
_UNKNOWN = bytes(_DIGEST_BYTES)
_GENERATORS = {
    ("random", "Random"),
    ("numpy.random._generator", "Generator"),
    ("numpy.random.mtrand", "RandomState"),
}

Name = tuple[str, ...]  # a global, or an attribute of one


class _Value(NamedTuple):
    """In the file: room for the digest of a first import's value, then the script's pickle."""

    kind: str
    offset: int = 0
    size: int = 0  # zero if it could not be copied
    digest: bytes = b""


class ScriptGlobals:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._paths: dict[str, str] = {}
        self._values: dict[str, dict[Name, _Value]] = {}

    @classmethod
    def of_this_process(cls) -> ScriptGlobals:
        self = cls(linux.memory_file())
        with open(self._descriptor, "wb", closefd=False) as file:
            for name, module in list(sys.modules.items()):
                path = file_of(module) or ""
                if name == "__main__" or (path.endswith(".py") and is_users(name, path)):
                    computed = _computed_names(path)
                    self._paths[name] = path
                    self._values[name] = {
                        where: _store(value, file, bounded=name == "__main__" or where in computed)
                        for where, value in _names_in(module)
                    }
        return self

    @property
    def descriptors(self) -> list[int]:
        return [self._descriptor]

    def close(self) -> None:
        os.close(self._descriptor)

    # The worker's side

    def restore_on_import(self) -> None:
        os.set_inheritable(self._descriptor, False)
        main = self._values.pop("__main__")

        def from_the_script(name: str) -> Any:
            if not (value := main.pop((name,), None)) or not value.size:
                raise AttributeError(f"module '__main__' has no attribute {name!r}")
            return vars(sys.modules["__main__"]).setdefault(name, self._load(value))

        vars(sys.modules["__main__"])["__getattr__"] = from_the_script
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name not in self._values:
            return None
        loader = _Loader(name, self._paths[name], self)
        return importlib.util.spec_from_file_location(name, loader.path, loader=loader)

    def restore(self, module: ModuleType) -> None:
        own = dict(_names_in(module))
        for where, value in self._values.pop(module.__name__, {}).items():
            try:
                self._restore(module, where, value, own)
            except Exception as error:
                logger.warning(
                    "Workers do not have the script's value of %s: %s. Set it when the module is "
                    "imported, in a task or in a preload, or use nanny=False.",
                    ".".join([module.__name__, *where]),
                    error,
                )

    def _restore(
        self, module: ModuleType, where: Name, value: _Value, own: dict[Name, Any]
    ) -> None:
        if not value.size:
            if where not in own or _kind_of(own[where]) != value.kind:
                raise pickle.PicklingError(f"a {value.kind} cannot be copied")
            return
        digest = _digest_of(own[where]) if where in own else b"absent".ljust(_DIGEST_BYTES)
        if digest == value.digest:
            return
        if os.pread(self._descriptor, _DIGEST_BYTES, value.offset) in (_UNKNOWN, digest):
            loaded = self._load(value, digest)
            setattr(getattr(module, where[0]) if where[1:] else module, where[-1], loaded)

    def _load(self, value: _Value, digest: bytes = b"loaded".ljust(_DIGEST_BYTES)) -> Any:
        with open(f"/proc/self/fd/{self._descriptor}", "rb") as file:  # with a position of its own
            file.seek(value.offset)
            is_first = file.read(_DIGEST_BYTES) == _UNKNOWN
            os.pwrite(self._descriptor, digest, value.offset)
            return _Unpickler(file, reseeds=not is_first).load()


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, script: ScriptGlobals) -> None:
        super().__init__(name, path)
        self._script = script

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        self._script.restore(module)


def _names_in(module: ModuleType) -> Iterator[tuple[Name, Any]]:
    """Its globals, and the attributes and default arguments of what it defines."""
    for name, value in list(vars(module).items()):
        if name.startswith("__") or isinstance(value, ModuleType):
            continue
        yield (name,), value
        is_its_own = type(value) in (type, FunctionType) and value.__module__ == module.__name__
        if not is_its_own or module.__name__ == "__main__":
            continue
        for attribute, inner in list(vars(value).items()):
            if not attribute.startswith("__") and not hasattr(type(inner), "__get__"):
                yield (name, attribute), inner
        for attribute in ("__defaults__", "__kwdefaults__"):
            if defaults := getattr(value, attribute, None):
                yield (name, attribute), defaults


def _computed_names(path: str) -> set[Name]:
    """The globals to which an import gives more than a literal such as None."""
    names: set[Name] = set()
    with contextlib.suppress(OSError, SyntaxError), open(path, "rb") as file:
        for statement in ast.parse(file.read()).body:
            if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                continue
            nodes = list(ast.walk(statement))
            if any(isinstance(node, ast.Call | ast.BinOp | ast.comprehension) for node in nodes):
                names |= {(node.id,) for node in nodes if isinstance(node, ast.Name)}
            names |= {(n.asname or n.name,) for n in nodes if isinstance(n, ast.alias)}
    return names


def _kind_of(value: object) -> str:
    return type(value).__name__


class _Sink(io.RawIOBase):
    """Digests a pickle on its way to a file."""

    def __init__(self, file: BinaryIO | None, limit: float) -> None:
        self.hash, self.size = hashlib.sha256(), 0
        self._file, self._limit = file, limit

    def write(self, data: Any) -> int:
        data = data.raw() if isinstance(data, pickle.PickleBuffer) else data
        self.size += len(data)
        if self.size > self._limit:
            raise pickle.PicklingError("it is too large")
        self.hash.update(data)
        return self._file.write(data) if self._file else len(data)


def _store(value: object, file: BinaryIO, *, bounded: bool) -> _Value:
    offset, sink = file.tell(), _Sink(file, MAX_BYTES if bounded else float("inf"))
    file.write(_UNKNOWN)
    try:
        _Pickler(sink).dump(value)
    except Exception:  # a lock, a file or a pool of threads, which an import makes again
        file.truncate(file.seek(offset))
        return _Value(_kind_of(value))
    return _Value(_kind_of(value), offset, sink.size, sink.hash.digest()[:_DIGEST_BYTES])


def _digest_of(value: object) -> bytes:
    sink = _Sink(None, float("inf"))
    with contextlib.suppress(Exception):
        _Pickler(sink).dump(value)
    return sink.hash.digest()[:_DIGEST_BYTES]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Marks generators, whose numbers an earlier worker may have used."""

    def __init__(self, file: _Sink) -> None:
        super().__init__(file, protocol=5)
        self._numbers: dict[int, tuple[int, object]] = {}

    def persistent_id(self, value: object) -> tuple[int, bytes] | None:
        kind = type(value)
        if kind.__module__ == "mpi4py.MPI":  # to unpickle it would start MPI
            raise pickle.PicklingError("it belongs to MPI")
        if (kind.__module__, kind.__name__) not in _GENERATORS:
            return None
        number, _ = self._numbers.setdefault(id(value), (len(self._numbers), value))
        return number, pickle.dumps(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, *, reseeds: bool) -> None:
        super().__init__(file)
        self._reseeds = reseeds
        self._generators: dict[int, Any] = {}

    def persistent_load(self, mark: tuple[int, bytes]) -> Any:
        number, pickled = mark
        if number not in self._generators:
            generator = pickle.loads(pickled)
            self._generators[number] = _reseeded(generator) if self._reseeds else generator
        return self._generators[number]


def _reseeded(generator: Any) -> Any:
    if not hasattr(generator, "bit_generator"):
        return type(generator)()
    return type(generator)(type(generator.bit_generator)())
