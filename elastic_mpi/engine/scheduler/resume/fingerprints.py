"""A fingerprint says what a task computes: its function, its arguments, and which input is which.

It has three parts, so that the log can say what differs. The first is a hash of the function, the
second of the function with its arguments, and the third of everything. Fingerprints are stored with
kept results, so a change in what they hash makes those results useless.
"""

from __future__ import annotations

import functools
import hashlib
import re
import types
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from dask._task_spec import (
    Alias,
    DataNode,
    GraphNode,
    NestedContainer,
    Task,
    TaskRef,
    _execute_subgraph,
)
from dask.typing import Key
from dask.utils import funcname
from distributed.scheduler import TaskState

from elastic_mpi.core.resume.misses import PART, may_be_random, without_token
from elastic_mpi.engine.packing import MAX_DIGESTED_BYTES, pickled_function
from elastic_mpi.engine.scheduler.resume import canonical
from elastic_mpi.engine.scheduler.state.barriers import is_barrier

MAX_FUNCTIONS = 1024
MAX_MAPPED_NAMES = 100_000
# This is in the key of the task that puts a computed collection together.
FINAL = "finalizecompute-"

_PLAIN = frozenset({int, float, bool, str, types.NoneType})
_NODES = (GraphNode, TaskRef)
_PATH = re.compile(rb"/[\w.-]{3}")
_NAMED_BY_DASK = re.compile(r"(\w+)-[0-9a-f]{32}")
_CONTAINERS = ("dict", "list", "tuple", "set", "frozenset")
_VALUE, _INPUT, _LOCAL, _CALL, _FUSED = range(5)

Resolve = Callable[[Key], object]


class _FunctionDigest(NamedTuple):
    digest: str
    has_sets: bool = False
    has_code: bool = False


class Fingerprints:
    """Computes the fingerprints of tasks, and caches the digests of their functions."""

    def __init__(self) -> None:
        self._mapped: set[str] = set()  # `Client.map` has put these names before its tokens.
        self._functions = weakref.WeakKeyDictionary[types.FunctionType, _FunctionDigest]()
        self._by_pickle: dict[bytes, _FunctionDigest] = {}

    def note_mapped(self, keys: Collection[Key]) -> None:
        """Remember the name of these keys, if they look like those of one `Client.map`."""
        if len(keys) > 1 and isinstance(key := next(iter(keys)), str) and without_token(key) != key:
            if len(self._mapped) >= MAX_MAPPED_NAMES:
                self._mapped.clear()
            self._mapped.add(without_token(key))

    def of(
        self,
        ts: TaskState,
        known: Callable[[TaskState], str | None],
        *,
        as_in_format_2: bool = False,
    ) -> str | None:
        """Return a task's fingerprint. `known` gives those of its inputs.

        It is None for a task that must never be reused, and so for all that is computed from it.
        """
        inputs = {dts.key: known(dts) for dts in ts.dependencies}
        # Two runs of a shuffle need not put a row in the same output.
        if ts.run_spec is None or None in inputs.values() or ts.actor or is_barrier(ts):
            return None
        outline = _Outline(self._digest_function)
        try:
            shape = outline.build(ts.run_spec, outline.number_input)
            call = (
                ascii(shape).encode()
                if outline.is_plain
                else canonical.bytes_of(shape, MAX_DIGESTED_BYTES)
            )
        except Exception:  # The call is nested too deeply, is too large, or cannot be pickled.
            return None
        in_order = [inputs.pop(key, None) for key in outline.places]
        if inputs:
            in_order += (inputs[key] for key in sorted(inputs, key=repr))
        name = repr(ts.key)
        if self._is_token_redundant(ts, outline, call, as_in_format_2=as_in_format_2):
            name = without_token(name)
        call_hash = _hash(call)
        whole = _hash(f"{call_hash}{name}{in_order}".encode(errors="backslashreplace"))
        return _hash_functions(*outline.functions) + call_hash[:PART] + whole[:32]

    def _is_token_redundant(
        self, ts: TaskState, outline: _Outline, call: bytes, *, as_in_format_2: bool
    ) -> bool:
        """Return whether Dask made the key's token of nothing but the call and the inputs.

        Such a token follows the hash seed and the script's line numbers, and is random if a future
        went into it. It may also stand for the dates of files, which workers compare themselves.
        """
        key = ts.key
        task = ts.run_spec
        if isinstance(key, str) and FINAL in key and not as_in_format_2:
            return True  # This token is random.
        if outline.own_tokens - (set() if as_in_format_2 else {"dask"}):
            return False
        if isinstance(key, str) and FINAL not in key:
            name = without_token(key)
            return name in self._mapped or (isinstance(task, Task) and name == funcname(task.func))
        has_sets = canonical.has_sets(call) or any(f.has_sets for f in outline.functions)
        has_path = _PATH.search(call) is not None
        if as_in_format_2:
            return bool(ts.dependencies or has_sets) and not has_path
        has_code = canonical.has_code(call) or any(f.has_code for f in outline.functions)
        # The token of a remote file has its checksum, which no worker can compare.
        return bool(ts.dependencies or has_sets or has_code or has_path) and b"://" not in call

    def _digest_function(self, function: types.FunctionType) -> _FunctionDigest:
        """Return a function's digest, from a cache if possible.

        Each `submit` brings a new object, and its canonical bytes are slow to make. So the cache
        also knows a function by its plain pickle.
        """
        known = self._functions.get(function)
        if known is None:
            data, buffers = pickled_function(function)
            name = b"".join(hashlib.sha256(part).digest() for part in (memoryview(data), *buffers))
            known = self._by_pickle.get(name)
            if known is None:
                if len(self._by_pickle) >= MAX_FUNCTIONS:
                    self._by_pickle.clear()
                pickled = canonical.bytes_of(function)
                known = _FunctionDigest(
                    _hash(pickled), canonical.has_sets(pickled), canonical.has_code(pickled)
                )
            self._functions[function] = known
            self._by_pickle[name] = known
        return known


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@functools.lru_cache(MAX_FUNCTIONS)
def _hash_functions(*functions: _FunctionDigest) -> str:
    return _hash("".join(f.digest for f in functions).encode(errors="replace"))[:PART]


def of_scattered(key: Key, content: str | None) -> str | None:
    """Return the fingerprint of scattered data.

    `content` is the hash of its pickle, or None if it went straight to the workers. Dask names data
    by its content, if asked to. For a container that name is the better guide, because it does not
    depend on the order in a set.
    """
    named = _NAMED_BY_DASK.fullmatch(key) if isinstance(key, str) else None
    if named and (content is None or (named[1] in _CONTAINERS and not may_be_random(named[0]))):
        return _hash(named[0].encode())[:40]
    return content


class _Outline:
    """Builds a task's structure without its keys. Inputs are numbered in the order of first use."""

    def __init__(self, digest_function: Callable[[types.FunctionType], _FunctionDigest]) -> None:
        self._digest_function = digest_function
        self.places: dict[Key, int] = {}
        self.functions: list[_FunctionDigest] = []
        self.is_plain = True  # The repr of each value says all about it.
        # Values of these packages make their own tokens, which may stand for more than is pickled.
        self.own_tokens: set[str] = set()

    def number_input(self, key: Key) -> object:
        return _INPUT, self.places.setdefault(key, len(self.places))

    def build(self, node: Any, resolve: Resolve) -> object:
        if type(node) is Task:
            return self._task(node, resolve)
        if not isinstance(node, _NODES):
            return self._value(node)
        if isinstance(node, Alias | TaskRef):
            return resolve(node.target if isinstance(node, Alias) else node.key)
        if isinstance(node, DataNode):
            return self._value(node.value)
        if isinstance(node, NestedContainer):
            return _CALL, type(node).__name__, [self.build(value, resolve) for value in node.args]
        return self._value(node)

    def _task(self, node: Task, resolve: Resolve) -> object:
        if node.func is _execute_subgraph:
            return _FUSED, self._fused(resolve, *node.args)
        function = self._callable(node.func, resolve)
        named = [(name, self.build(value, resolve)) for name, value in node.kwargs.items()]
        return _CALL, function, [self.build(value, resolve) for value in node.args], named

    def _value(self, value: object) -> object:
        if type(value) not in _PLAIN:
            self.is_plain = False
            self._note_own_token(type(value))
        return _VALUE, value

    def _note_own_token(self, kind: type) -> None:
        if hasattr(kind, "__dask_tokenize__"):
            self.own_tokens.add(kind.__module__.partition(".")[0])

    def _callable(self, function: Any, resolve: Resolve) -> object:
        if type(function) is types.FunctionType:
            self.functions.append(self._digest_function(function))
            return self.functions[-1].digest
        self.functions.append(_FunctionDigest(funcname(function)))
        owner = getattr(function, "__self__", None)
        self._note_own_token(owner if isinstance(owner, type) else type(owner))
        return self.build(function, resolve)

    def _fused(
        self, outer: Resolve, inner: Mapping[Key, Any], last: Key, names: Any, *inputs: Any
    ) -> list[object]:
        given = dict(zip(names, inputs, strict=True))
        steps = [last]
        places = {last: 0}

        def resolve(key: Key) -> object:
            if key in given:
                return self.build(given[key], outer)
            if places.setdefault(key, len(steps)) == len(steps):
                steps.append(key)
            return _LOCAL, places[key]

        # `resolve` adds to `steps` meanwhile.
        return [self.build(inner[key], resolve) for key in steps]
