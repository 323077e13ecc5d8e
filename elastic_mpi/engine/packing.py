"""Turns tasks and results into opaque bytes, and back.

Dask unpickles a task as it reads the message. A task that crashes on unpickling would then kill the
worker before its turn had come, and nothing could say which task it was.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import itertools
import logging
import pickle
import socket
import sys
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from dask._task_spec import GraphNode, Task
from dask.typing import Key
from distributed import protocol
from distributed.protocol import Serialized
from distributed.protocol import pickle as dask_pickle
from distributed.protocol.serialize import ToPickle
from distributed.utils import iscoroutinefunction

from elastic_mpi.code import retired
from elastic_mpi.store.results.records import Frame

MAX_DIGESTED_BYTES = 2**23  # Hashing more would stall the scheduler.
_MAX_INLINE_BYTES = 2**16
_MAX_BUNDLED_BYTES = 2**10
_MAX_FUNCTIONS = 32
_MAX_FUNCTION_BYTES = 2**26


class Pickled(NamedTuple):
    """A pickle with the memory of its arrays beside it, so that neither side need copy that."""

    data: bytes
    buffers: Sequence[memoryview] = ()

    @property
    def size(self) -> int:
        return len(self.data) + sum(map(len, self.buffers))


class PackedTask(NamedTuple):
    """A pickled task: either whole, or as a function and its plain arguments."""

    function: Pickled | None
    rest: Pickled

    @property
    def size(self) -> int:
        return self.rest.size + (self.function.size if self.function else 0)

    def for_message(self) -> tuple[Any, ...]:
        """Return the arguments of `unpack_task`, in a form that Dask can send."""
        function, rest = self
        parts = function and _for_message(function.data), _for_message(rest.data)
        buffers = function.buffers if function else (), rest.buffers
        if not any(buffers):
            return parts
        return *parts, *([_for_message(buffer) for buffer in some] for some in buffers)


def _for_message(data: bytes | memoryview) -> Any:
    """Send large bytes as frames, because msgpack copies what it packs and stops at 4 GB."""
    if len(data) > _MAX_INLINE_BYTES:
        return protocol.to_serialize(memoryview(data))
    return bytes(data)


def pack_task(task: GraphNode) -> PackedTask:
    if type(task) is Task and type(task.func) is types.FunctionType:
        try:
            arguments = _pickled(_dump_plainly, (task.args, task.kwargs))
        except Exception:
            arguments = None  # They need cloudpickle.
        # Arguments from the user's script may share its globals, so they travel with it.
        if arguments and b"__main__" not in arguments.data:
            return PackedTask(pickled_function(task.func), arguments)
    return PackedTask(None, _pickled_as_by_dask(task))


_dump_plainly = functools.partial(pickle.dumps, protocol=5)


def _pickled(dumps: Callable[..., bytes], value: object) -> Pickled:
    buffers: list[pickle.PickleBuffer] = []
    data = dumps(value, buffer_callback=buffers.append)
    return Pickled(data, [buffer.raw() for buffer in buffers] if buffers else ())


def _pickled_as_by_dask(value: object) -> Pickled:
    if retired.has_retired_modules():
        with contextlib.suppress(Exception):  # Dask has more ways, and says why they fail.
            return _pickled(retired.dumps, value)
    return _pickled(dask_pickle.dumps, value)


# This cache has the oldest entry first. An entry is dropped with its function, and so with the last
# task that uses it.
_functions: weakref.WeakKeyDictionary[types.FunctionType, Pickled] = weakref.WeakKeyDictionary()


def pickled_function(function: types.FunctionType) -> Pickled:
    """Return a function's pickle from a bounded cache, as many tasks share one function."""
    if (pickled := _functions.get(function)) is None:
        pickled = _pickled_as_by_dask(function)
        for oldest in list(_functions):
            size = sum(len(known.data) for known in (pickled, *_functions.values()))
            if len(_functions) < _MAX_FUNCTIONS and size <= _MAX_FUNCTION_BYTES:
                break
            del _functions[oldest]
        _functions[function] = pickled
    return pickled


def is_coroutine(task: GraphNode) -> bool:
    """Return whether a task is asynchronous, without changing it.

    Dask caches the answer in the task, which would give the task another digest when it is sent
    again.
    """
    if type(task) is Task and type(task.func) is types.FunctionType:
        return _is_coroutine_function(task.func)
    return bool(copy.copy(task).is_coro)


def _is_coroutine_function(function: types.FunctionType) -> bool:
    """Read the code's flag, unless an attribute may mark the function as a coroutine function."""
    if vars(function):
        return bool(iscoroutinefunction(function))
    return bool(function.__code__.co_flags & inspect.CO_COROUTINE)


def unpack_task(
    key: Key,
    function: Frame | None,
    rest: Frame,
    buffers_of_function: Sequence[Frame] = (),
    buffers_of_rest: Sequence[Frame] = (),
    *,
    loads: Callable[..., Any] = pickle.loads,
) -> GraphNode:
    if function is None:
        task: GraphNode = loads(rest, buffers=_writable(buffers_of_rest))
        return task
    args, kwargs = loads(rest, buffers=_writable(buffers_of_rest))
    return Task(key, loads(function, buffers=_writable(buffers_of_function)), *args, **kwargs)


def _writable(buffers: Sequence[Frame]) -> Sequence[Frame]:
    """Copy the buffers that are read-only, because a task may write to its arrays."""
    return buffers and [bytearray(each) if type(each) is bytes else each for each in buffers]


def as_bytes(parts: Any) -> Any:
    """Return the arguments of `unpack_task` in a form that can be pickled."""
    if isinstance(parts, list | tuple):
        return tuple(map(as_bytes, parts))
    return parts if parts is None else bytes(parts)


def why_not_loaded(error: BaseException | None, role: str) -> str | None:
    """Explain an error in unpickling a task, if it is of a kind that has a usual cause."""
    where = f"The {role} on {socket.gethostname()} cannot load a task: {error}."
    if isinstance(error, ModuleNotFoundError):
        return (
            f"{where} The coordinator and every section must be able to import {error.name}. Start "
            "them from the folder that has it, put that folder on their PYTHONPATH, or install it "
            f"for {sys.executable}. client.upload_file() sends a single file to a running pool."
        )
    lacks_a_name = isinstance(error, AttributeError) and "module" in str(error)
    if lacks_a_name or isinstance(error, ImportError):
        return (
            f"{where} It may have another version of that module than the script has, or have "
            f"imported it before an edit. Give it the same files, and start the {role} again."
        )
    return None


def pack_value(sealed: Serialized) -> list[Frame]:
    """Return the frames of a value that has come from another process, without opening it."""
    return protocol.dumps(sealed, on_error="raise")


@functools.lru_cache(maxsize=64)
def pickle_headers(buffers: int) -> tuple[Frame, ...]:
    """Return the frames that Dask's wire format has before a pickle with so many buffers."""
    header = {"serializer": "pickle", "writeable": (True,) * buffers}
    frames = [b""] * (1 + buffers)
    return tuple(pack_value(Serialized(header, frames))[: -len(frames)])


def as_one_frame(frames: Sequence[Frame]) -> tuple[Any, list[int]]:
    """Wrap frames so that a worker gets them unopened, and side by side.

    Dask can then use the parts of a large array where they lie, and need not join them in a copy.
    """
    joined = memoryview(bytearray().join(frames))
    return protocol.to_serialize(joined), [size_of([frame]) for frame in frames]


def frames_in(joined: Frame, sizes: Sequence[int]) -> list[memoryview]:
    """Undo `as_one_frame`."""
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [memoryview(joined)[start:end] for start, end in bounds]


def sealed_value(frames: Sequence[Frame]) -> Serialized:
    """Wrap frames so that Dask can send them on, for the receiver to unpickle."""
    sealed: Serialized = protocol.loads(list(frames), deserialize=False)
    return sealed


def opened_value(frames: Sequence[Frame]) -> Any:
    """Unpickle a value from its frames. A failure is raised, and not also logged by Dask."""

    def is_logged(_: logging.LogRecord) -> bool:
        return False

    dasks_log = logging.getLogger("distributed.protocol.core")
    dasks_log.addFilter(is_logged)
    try:
        return protocol.loads(list(frames))
    finally:
        dasks_log.removeFilter(is_logged)


def sealed_values(kept: Mapping[Key, Sequence[Frame]], along_with: dict[Key, Any]) -> Any:
    """Wrap kept copies so that they reach a client in one dict with `along_with`.

    Small plain pickles are bundled into one, which spares a header for each.
    """
    if not along_with and kept and all(map(_is_a_small_pickle, kept.values())):
        return ToPickle({key: _Unopened(bytes(frames[-1])) for key, frames in kept.items()})
    return along_with | {key: sealed_value(frames) for key, frames in kept.items()}


def _is_a_small_pickle(frames: Sequence[Frame]) -> bool:
    *headers, data = frames
    return len(data) <= _MAX_BUNDLED_BYTES and tuple(headers) == pickle_headers(0)


class _Unopened:
    """A pickle that unpickles to its value when it is itself pickled and loaded."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._pickled,)


def size_of(frames: Sequence[Frame]) -> int:
    size = 0
    for frame in frames:
        size += len(frame) if type(frame) is bytes else memoryview(frame).nbytes
    return size
