"""Applies the patches on Dask that can reach a user's process, and undoes them afterwards.

A coordinator or worker with a process of its own never undoes them. An `ElasticCluster` shares
its process with the user, so it holds the patches only until it closes.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator

import dask.config

Change = Callable[[], contextlib.AbstractContextManager[object]]


class PatchSet:
    """Changes to this process, which last until the last of their holders releases them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Each cluster and client may have a thread of its own.
        self._holders: set[Hashable] = set()
        self._applied: set[Change] = set()
        self._undo = contextlib.ExitStack()

    def apply(self, change: Change) -> None:
        """Enter the context that `change` returns, unless it is in force already.

        A generator should undo it outside `finally`, which would also run as Python shuts down.
        """
        with self._lock:
            if change not in self._applied:
                self._undo.enter_context(change())
                self._applied.add(change)

    def hold(self, holder: Hashable) -> None:
        with self._lock:
            self._holders.add(holder)

    def release(self, holder: Hashable) -> None:
        """Undo every change if this was the last holder."""
        with self._lock:
            if self._holders == {holder}:
                self._applied.clear()
                self._undo.close()
            self._holders.discard(holder)


# Each open cluster holds these.
for_schedulers = PatchSet()
# These are held in the name of each scheduler address that a script has connected to. Only a
# cluster releases one, because any other pool may keep results for the script's next client.
for_clients = PatchSet()


@contextlib.contextmanager
def replaced(owner: object, name: str, replacement: object) -> Iterator[None]:
    """Replace an attribute. If someone else has replaced it again meanwhile, theirs stays."""
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if getattr(owner, name) is replacement:
            setattr(owner, name, original)


def clean_up_events_early() -> None:
    """Keep Dask from holding a task and a log for each departed worker for an hour."""
    for_schedulers.apply(_short_cleanup_delay)


def _short_cleanup_delay() -> contextlib.AbstractContextManager[object]:
    name = "distributed.scheduler.events-cleanup-delay"
    default = dask.config.get(name, config=dask.config.merge(*dask.config.defaults))
    if dask.config.get(name) != default:  # The user's own choice wins.
        return contextlib.nullcontext()
    return dask.config.set({name: "1s"})
