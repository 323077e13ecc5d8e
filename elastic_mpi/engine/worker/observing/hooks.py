"""Tells the observers of running tasks what Python does for them.

Python's audit events say most of it. A few functions raise none, and are wrapped. All of this is
installed with the first observed task, so a pool that reuses nothing pays nothing.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import multiprocessing.process
import os
import socket
import ssl
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any

from distributed import Client, Queue, Variable

from elastic_mpi.engine.worker.observing import counters, variables
from elastic_mpi.engine.worker.observing.observer import Observer
from elastic_mpi.engine.worker.observing.trace import Site
from elastic_mpi.engine.worker.observing.user_modules import is_own_module, user_modules

# These read sources and list the folders of `sys.path`, which is no input of a task.
_MACHINERY = (
    "importlib",
    "pkgutil",
    "zipimport",
    "linecache",
    "tokenize",
    "inspect",
    "elastic_mpi.",
)
_GLOBBING = ("glob", "pathlib")
_PATH_TOOLS = ("posixpath", "os", "fnmatch", *_GLOBBING)  # They only take paths apart.
_NETWORK = "used the network"
_PROCESSES = "started Python processes, whose reads cannot be seen"
_SHARED = "used a Variable, a Queue or a published dataset"

Handler = Callable[..., None]


class _Import:
    """An import that is under way. Only what the user's own modules do meanwhile is observed."""

    def __init__(self, name: str, site: Site, *, is_shared: bool) -> None:
        self._name = name
        self._site = site
        self.is_shared = is_shared
        self._observer: Observer | None = None

    @property
    def observer(self) -> Observer | None:
        if self._observer is None:
            with Aside():
                self._observer = Observer(self._site) if is_own_module(self._name) else None
        return self._observer

    def finish(self) -> bool:
        """Record the module if it is the user's, and return whether it is."""
        observer = self.observer if self._name in sys.modules else None
        if observer:
            with unobserved():
                facts = functools.partial(observer.facts, is_finished=False)
                user_modules.add(self._name, facts, is_shared=self.is_shared)
        return observer is not None


class _ThisThread(threading.local):
    is_aside = False  # The pool's own code is running.
    imports: tuple[_Import, ...] = ()  # These are under way, with the innermost last.


_is_installed = False
_thread = _ThisThread()
_current: ContextVar[Observer | None] = ContextVar("observer", default=None)
_running: set[Observer] = set()
_threads_of_tasks: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_sockets_of_tasks: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def start(observer: Observer) -> None:
    """Tell an observer of all that the calling context does, until `stop`."""
    _current.set(observer)
    _running.add(observer)


def stop(observer: Observer) -> None:
    _running.discard(observer)


def running() -> set[Observer]:
    return _running.copy()


class Aside:
    """A context for the pool's own work on a task's thread, which no observer hears of."""

    def __enter__(self) -> None:
        self._was_aside = _thread.is_aside
        _thread.is_aside = True

    def __exit__(self, *_: object) -> None:
        _thread.is_aside = self._was_aside


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    with Aside(), counters.uncounted():
        yield


def _listeners() -> Collection[Observer]:
    if _thread.is_aside:
        return ()
    if _thread.imports:
        observer = _thread.imports[-1].observer
        return (observer,) if observer else ()
    observer = _current.get()
    if observer is not None and observer in _running:
        return (observer,) if observer.hears_this_thread() else ()
    # A thread that one task has started may be working for any task.
    return tuple(_running) if _running and threading.current_thread() in _threads_of_tasks else ()


def _tell(handler: Handler, *args: Any) -> None:
    for observer in _listeners():
        with Aside():
            try:
                handler(observer, *args)
            except Exception as error:  # The task itself may get the same, or a better one.
                observer.doubt(f"could not be observed ({error!r})")


# These functions handle events.


def _path(path: Any, folder: int | None = None) -> str | None:
    """Return a path as text, or None if it is a descriptor or no path at all."""
    if not isinstance(path, str | bytes | os.PathLike):
        return None
    text = os.fsdecode(path)
    if folder is None or folder < 0:
        return text
    return os.path.join(os.readlink(f"/proc/self/fd/{folder}"), text)


def _calling_frame() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__") in (__name__, "genericpath"):
        frame = frame.f_back
    return frame


def _caller() -> str:
    """Name the module that has caused the event."""
    return str(_calling_frame().f_globals.get("__name__"))


def _is_machinery(path: str) -> bool:
    is_code = path.endswith((".py", ".pyc")) or "__pycache__" in path
    return is_code and bool(_thread.imports or _caller().startswith(_MACHINERY))


def _on_open(observer: Observer, file: Any, _mode: object, flags: int) -> None:
    path = _path(file)
    if path is None:
        return
    if not _is_machinery(path):
        observer.opens(path, flags)
    elif not _thread.imports:
        observer.accounts_for(path)
        if _caller() == "importlib._bootstrap_external" and ".pyc." not in path:
            # A module is executed from its file's path, and not by an import.
            is_cached = "__pycache__" in path
            observer.executes(importlib.util.source_from_cache(path) if is_cached else path)


def _on_look(observer: Observer, file: Any = None, *_: object, **options: Any) -> None:
    path = _path(options.get("path", file), options.get("dir_fd"))
    if path and not _caller().startswith(_MACHINERY):
        observer.looks_for(path)


def _on_list(observer: Observer, folder: Any) -> None:
    path = _path(os.curdir if folder is None else folder)
    caller = _caller()
    is_in_a_glob = observer.has_globbed and caller.startswith(_GLOBBING)
    is_plain_listing = caller.startswith("pathlib") and _is_called_by("iterdir", "walk")
    if path and not caller.startswith(_MACHINERY) and (is_plain_listing or not is_in_a_glob):
        observer.lists(path)


def _is_called_by(*functions: str) -> bool:
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith((__name__, *_GLOBBING)):
        if frame.f_code.co_name in functions:
            return True
        frame = frame.f_back
    return False


def _on_glob(observer: Observer, pattern: Any, _: bool, root: Any, folder: int | None) -> None:
    observer.globs(_path(root or "", folder) or "", os.fsdecode(pattern))


def _on_change(method: Handler, place: int, place_of_folder: int | None) -> Handler:
    """Make the handler of an event whose arguments have a path and its folder in these places."""

    def handle(observer: Observer, *args: Any) -> None:
        path = _path(args[place], None if place_of_folder is None else args[place_of_folder])
        if path and "__pycache__" not in path:
            method(observer, path)

    return handle


def _on_move(observer: Observer, source: Any, target: Any, *folders: int | None) -> None:
    paths = _path(source, folders[0]), _path(target, folders[1])
    if paths[0] and paths[1] and "__pycache__" not in paths[1]:
        observer.moves(paths[0], paths[1])


def _on_program(observer: Observer, program: Any, words: Any, folder: Any, environ: Any) -> None:
    observer.runs([os.fsdecode(word) for word in (program, *words[1:])], _path(folder), environ)


def tell_of_program(words: Sequence[str], folder: Any, environ: Any) -> None:
    _tell(_on_program, words[0], words, folder, environ)


def _on_connect(observer: Observer, connection: socket.socket, *_: object) -> None:
    with contextlib.suppress(TypeError):  # A bare `_socket.socket` takes no weak reference.
        _sockets_of_tasks.add(connection)
    observer.doubt(_NETWORK)


def _on_database(observer: Observer, database: Any) -> None:
    if (name := _path(database)) and ":memory:" not in name:
        observer.uses_database(name)


def _on_variable_set(name: bytes, *_: object) -> None:
    variables.note_change(os.fsdecode(name), by_a_task=bool(_thread.imports or _listeners()))


def _doubting(why: str) -> Handler:
    return lambda observer, *_, **__: observer.doubt(why)


_HANDLERS: dict[str, Handler] = {
    "open": _on_open,
    "os.listdir": _on_list,
    "os.scandir": _on_list,
    "glob.glob/2": _on_glob,
    "pathlib.Path.glob": lambda o, folder, pattern: o.globs(str(folder), str(pattern)),
    "pathlib.Path.rglob": lambda o, folder, pattern: o.globs(str(folder), f"**/{pattern}"),
    "os.mkdir": _on_change(Observer.makes_folder, 0, 2),
    "os.remove": _on_change(Observer.removes, 0, 1),
    "os.rmdir": _on_change(Observer.removes, 0, 1),
    "os.truncate": _on_change(Observer.makes, 0, None),
    "os.link": _on_change(Observer.makes, 1, 3),
    "os.symlink": _on_change(Observer.makes, 1, 2),
    "os.rename": _on_move,
    "subprocess.Popen": _on_program,
    "os.posix_spawn": lambda o, path, words, environ: _on_program(o, path, words, None, environ),
    "os.system": lambda o, command: _on_program(o, "/bin/sh", ["sh", "-c", command], None, None),
    "os.fork": _doubting(_PROCESSES),
    "socket.connect": _on_connect,
    "socket.sendto": _on_connect,
    "http.client.send": _doubting(_NETWORK),
    "sqlite3.connect": _on_database,
    "ctypes.dlopen": _on_look,
    "pickle.find_class": Observer.unpickles_from,
}
_EVENTS = frozenset({*_HANDLERS, "os.putenv", "os.unsetenv"})


def _on_audit_event(event: str, args: tuple[Any, ...]) -> None:
    if event in _EVENTS:
        if event in _HANDLERS:
            _tell(_HANDLERS[event], *args)
        else:
            _on_variable_set(*args)


# These functions wrap what raises no event.


def _announce(owner: Any, name: str, handler: Handler) -> None:
    """Have each call of a function tell the observers first."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def announced(*args: Any, **options: Any) -> Any:
        if _running or _thread.imports:
            _tell(functools.partial(handler, **options) if options else handler, *args)
        return function(*args, **options)

    if owner is os:
        announced.__module__ = "os"  # It is pickled under this name.
        for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            supported.update([announced] if function in supported else [])
        os.supports_effective_ids.update([announced] if name == "access" else [])
    setattr(owner, name, announced)


def _on_path_handed_over(observer: Observer, file: Any = None, **options: Any) -> None:
    """Libraries pass a path through `os.fspath` on its way to their compiled code."""
    path = _path(options.get("path", file))
    if path and not _thread.imports:
        frame = _calling_frame()
        if frame.f_code.co_name == "expanduser":
            observer.hands_over(path)
        elif frame.f_code.co_name == "abspath" or not _caller().startswith(_PATH_TOOLS):
            observer.mentions(path)


def _on_send(observer: Observer, connection: socket.socket, *_: object, **__: object) -> None:
    if connection in _sockets_of_tasks:
        observer.doubt(_NETWORK)


def _mark_threads() -> None:
    start_thread = threading.Thread.start

    @functools.wraps(start_thread)
    def start_marked(thread: threading.Thread) -> None:
        if not _thread.is_aside and (_thread.imports or _listeners()):
            _threads_of_tasks.add(thread)
        start_thread(thread)

    threading.Thread.start = start_marked  # type: ignore[method-assign,assignment]


def _set_imports_apart(site: Site) -> None:
    """Keep the work of an import from the task that happens to cause it."""
    machinery: Any = importlib.import_module("importlib._bootstrap")
    find_and_load = machinery._find_and_load

    def load_apart(name: str, *args: Any, **options: Any) -> Any:
        _tell(Observer.imports, name)
        if name in sys.modules:
            return find_and_load(name, *args, **options)
        outer = _thread.imports
        is_shared = outer[-1].is_shared if outer else not _listeners()
        under_way = _Import(name, site, is_shared=is_shared)
        _thread.imports = (*outer, under_way)
        try:
            with contextlib.nullcontext() if outer else counters.uncounted():
                return find_and_load(name, *args, **options)
        finally:
            _thread.imports = outer
            is_users_module = under_way.finish()
            if not outer:
                with counters.uncounted():
                    _tell(Observer.has_imported, is_users_module)

    machinery._find_and_load = load_apart


def install(site: Site) -> None:
    """Install the hooks for good, since Python cannot remove an audit hook."""
    global _is_installed
    if _is_installed:
        return
    _is_installed = True
    user_modules.add_earlier_imports()
    sys.addaudithook(_on_audit_event)
    for name in ("stat", "lstat", "access", "readlink"):
        _announce(os, name, _on_look)
    _announce(os, "fspath", _on_path_handed_over)
    _announce(type(os.environ), "__getitem__", lambda o, _, name: o.variables.look_up(name))
    _announce(type(os.environ), "__iter__", lambda o, _: o.variables.copy_all())
    for owner, name in ((socket.socket, "send"), (socket.socket, "sendall")):
        _announce(owner, name, _on_send)
    _announce(ssl.SSLSocket, "send", _doubting(_NETWORK))
    _announce(multiprocessing.process.BaseProcess, "start", _doubting(_PROCESSES))
    for shared, names in ((Variable, "get set"), (Queue, "get put"), (Client, "get_dataset")):
        for name in names.split():
            _announce(shared, name, _doubting(_SHARED))
    _announce(Client, "publish_dataset", _doubting(_SHARED))
    _mark_threads()
    _set_imports_apart(site)
    os.register_at_fork(after_in_child=_running.clear)
