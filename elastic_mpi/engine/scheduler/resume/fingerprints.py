"""A fingerprint says what a task computes: its function, its arguments, and which input is which.

It has three parts, so that the log can say what differs: of the function, of the function with
its arguments, and of everything.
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
from elastic_mpi.engine.scheduler.resume import canonical, writers
from elastic_mpi.engine.scheduler.state.barriers import is_barrier

MAX_FUNCTIONS = 1024
FINAL = "finalizecompute-"  # in the key of the task that puts a computed collection together

_PLAIN = frozenset({int, float, bool, str, types.NoneType})
_NODES = (GraphNode, TaskRef)
_PATH = re.compile(rb"/[\w.-]{3}")
_NAMED_BY_DASK = re.compile(r"(\w+)-[0-9a-f]{32}")
_CONTAINERS = ("dict", "list", "tuple", "set", "frozenset")
_VALUE, _INPUT, _LOCAL, _CALL, _FUSED = range(5)

Resolve = Callable[[Key], object]


class _Function(NamedTuple):
    digest: str
    has_sets: bool = False
    writes: bool = False


class Fingerprints:
    def __init__(self) -> None:
        self._mapped: set[str] = set()  # the names that `Client.map` has put before its tokens
        self._functions = weakref.WeakKeyDictionary[types.FunctionType, _Function]()
        self._by_pickle: dict[bytes, _Function] = {}

    def note_mapped(self, keys: Collection[Key]) -> None:
        if len(keys) > 1 and isinstance(key := next(iter(keys)), str) and without_token(key) != key:
            self._mapped.add(without_token(key))

    def of(self, ts: TaskState, known: Callable[[TaskState], str | None]) -> str | None:
        """None for what must never be reused, and so for all that is computed from it."""
        inputs = {dts.key: known(dts) for dts in ts.dependencies}
        # Two runs of a shuffle need not put a row in the same output.
        if ts.run_spec is None or None in inputs.values() or ts.actor or is_barrier(ts):
            return None
        outline = _Outline(self._of_function)
        try:
            shape = outline.of(ts.run_spec, outline.place_of)
            call = (
                ascii(shape).encode()
                if outline.is_plain
                else canonical.bytes_of(shape, MAX_DIGESTED_BYTES)
            )
        except Exception:  # it is nested too deeply, too large, or cannot be pickled
            return None
        if any(f.writes for f in outline.functions) or writers.are_named_in(call):
            return None
        in_order = [inputs.pop(key, None) for key in outline.places]
        if inputs:
            in_order += (inputs[key] for key in sorted(inputs, key=repr))
        name = repr(ts.key)
        if self._token_says_no_more(ts, outline, call):
            name = without_token(name)
        of_call = _hash(call)
        whole = _hash(f"{of_call}{name}{in_order}".encode(errors="backslashreplace"))
        return _of_functions(*outline.functions) + of_call[:PART] + whole[:32]

    def _token_says_no_more(self, ts: TaskState, outline: _Outline, call: bytes) -> bool:
        """Whether Dask made the token in its key of nothing but the call and the inputs.

        Such a token follows the hash seed, and is random if a future went into it.
        """
        key, task = ts.key, ts.run_spec
        if outline.has_own_token:
            return False
        if isinstance(key, str) and FINAL not in key:
            name = without_token(key)
            return name in self._mapped or (isinstance(task, Task) and name == funcname(task.func))
        # A collection that reads files puts their dates or checksums in its token.
        has_sets = canonical.has_sets(call) or any(f.has_sets for f in outline.functions)
        return bool(ts.dependencies or has_sets) and not _PATH.search(call)

    def _of_function(self, function: types.FunctionType) -> _Function:
        """Each `submit` brings a new object, and the canonical bytes are the slow ones."""
        if (known := self._functions.get(function)) is None:
            data, buffers = pickled_function(function)
            name = b"".join(hashlib.sha256(part).digest() for part in (memoryview(data), *buffers))
            if (known := self._by_pickle.get(name)) is None:
                if len(self._by_pickle) >= MAX_FUNCTIONS:
                    self._by_pickle.clear()
                pickled = canonical.bytes_of(function)
                known = _Function(
                    _hash(pickled), canonical.has_sets(pickled), writers.are_named_in(pickled)
                )
            self._functions[function] = self._by_pickle[name] = known
        return known


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@functools.lru_cache(MAX_FUNCTIONS)
def _of_functions(*functions: _Function) -> str:
    return _hash("".join(f.digest for f in functions).encode(errors="replace"))[:PART]


def of_scattered(key: Key, content: str | None) -> str | None:
    """`content` is the hash of its pickle, unless it went straight to the workers.

    Dask names data by its content, if asked to. For a container that is the better guide, as it
    does not depend on the order in a set.
    """
    named = _NAMED_BY_DASK.fullmatch(key) if isinstance(key, str) else None
    if named and (content is None or (named[1] in _CONTAINERS and not may_be_random(named[0]))):
        return _hash(named[0].encode())[:40]
    return content


class _Outline:
    """A task with no key in it: an input is known by the place where it is first used."""

    def __init__(self, of_function: Callable[[types.FunctionType], _Function]) -> None:
        self._of_function = of_function
        self.places: dict[Key, int] = {}
        self.functions: list[_Function] = []
        self.is_plain = True  # it has only values that their repr says all about
        self.has_own_token = False  # which may stand for more than is pickled

    def place_of(self, key: Key) -> object:
        return _INPUT, self.places.setdefault(key, len(self.places))

    def of(self, node: Any, resolve: Resolve) -> object:
        if type(node) is Task:
            return self._of_task(node, resolve)
        if not isinstance(node, _NODES):
            return self._of_value(node)
        if isinstance(node, Alias | TaskRef):
            return resolve(node.target if isinstance(node, Alias) else node.key)
        if isinstance(node, DataNode):
            return self._of_value(node.value)
        if isinstance(node, NestedContainer):
            return _CALL, type(node).__name__, [self.of(value, resolve) for value in node.args]
        return self._of_value(node)

    def _of_task(self, node: Task, resolve: Resolve) -> object:
        if node.func is _execute_subgraph:
            return _FUSED, self._of_fused(resolve, *node.args)
        function = self._of_callable(node.func, resolve)
        named = [(name, self.of(value, resolve)) for name, value in node.kwargs.items()]
        return _CALL, function, [self.of(value, resolve) for value in node.args], named

    def _of_value(self, value: object) -> object:
        if type(value) not in _PLAIN:
            self.is_plain = False
            self.has_own_token |= hasattr(type(value), "__dask_tokenize__")
        return _VALUE, value

    def _of_callable(self, function: Any, resolve: Resolve) -> object:
        if type(function) is types.FunctionType:
            self.functions.append(self._of_function(function))
            return self.functions[-1].digest
        self.functions.append(_Function(funcname(function)))
        self.has_own_token |= hasattr(getattr(function, "__self__", None), "__dask_tokenize__")
        return self.of(function, resolve)

    def _of_fused(
        self, outer: Resolve, inner: Mapping[Key, Any], last: Key, names: Any, *inputs: Any
    ) -> list[object]:
        given, steps, places = dict(zip(names, inputs, strict=True)), [last], {last: 0}

        def resolve(key: Key) -> object:
            if key in given:
                return self.of(given[key], outer)
            if places.setdefault(key, len(steps)) == len(steps):
                steps.append(key)
            return _LOCAL, places[key]

        return [self.of(inner[key], resolve) for key in steps]  # which grows meanwhile
