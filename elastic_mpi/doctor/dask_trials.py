"""Tries the installed Dask in a miniature pool. The doctor runs this in a process of its own."""

from __future__ import annotations

import asyncio
import importlib.util
import pkgutil
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import dask.config
import msgspec
from distributed import Lock, get_client
from distributed.diagnostics.plugin import Environ

from elastic_mpi.doctor.miniature import TIMEOUT, Miniature
from elastic_mpi.engine.compat.fit import Call
from elastic_mpi.engine.compat.probe import FIX, works
from elastic_mpi.engine.compat.uses import ESSENTIAL, PATCHES, Uses
from elastic_mpi.site.checks.surroundings import Finding, Level

_HAS_NUMPY = importlib.util.find_spec("numpy") is not None

_starts: Counter[str] = Counter()
_released = threading.Event()


class TrialFailure(Exception):
    """The pool broke the promise that a trial checks."""


def _count(name: str) -> str:
    _starts[name] += 1
    return name


def _hold() -> None:
    _starts["hold"] += 1
    _released.wait(2 * TIMEOUT)


def _lock() -> bool:
    get_client()
    return bool(Lock("trial").acquire())


async def _try_kept_result(pool: Miniature) -> None:
    [rank] = await pool.section("first")
    future = pool.client.submit(_count, "kept")
    value = await pool.result(future)
    await rank.vanish()
    await pool.until(lambda: not pool.scheduler.workers, "the worker to be removed")
    await pool.section("second")
    if await pool.result(pool.client.submit(str, future)) != value or _starts["kept"] != 1:
        raise TrialFailure("it was computed again")


async def _try_retraction(pool: Miniature) -> None:
    await pool.section("early")
    held = pool.client.submit(_hold)
    await pool.until(lambda: _starts["hold"], "a task to start")
    waiting = pool.client.submit(_count, "retracted")
    await pool.until(lambda: len(pool.scheduler.tasks) == 2, "a task to wait behind it")
    await pool.section("late")
    await pool.result(waiting, "the task to move to the late worker")
    _released.set()
    await pool.result(held)
    await pool.result(pool.client.submit(_count, "after", workers=["early-0"]))
    if _starts["retracted"] != 1:
        raise TrialFailure(f"it ran {_starts['retracted']} times")


async def _try_lock(pool: Miniature) -> None:
    [rank] = await pool.section("holder")
    await pool.result(pool.client.submit(_lock, pure=False))
    await rank.vanish()
    await pool.until(lambda: not pool.scheduler.workers, "the worker to be removed")
    await pool.section("next")
    await pool.result(pool.client.submit(_lock, pure=False), "the lock")


async def _try_takeover(pool: Miniature) -> None:
    await pool.section("lasting")
    _released.clear()
    future = pool.client.submit(_hold, pure=False)
    await pool.until(lambda: _starts["hold"] == 2, "a task to start")
    await pool.end_coordinator()
    await pool.start_successor()
    await pool.result(pool.client.nthreads(), "the client to find the successor")
    _released.set()
    await pool.result(future)
    if _starts["hold"] != 2:
        raise TrialFailure("it was started again")


async def _try_client_calls(pool: Miniature) -> None:
    """Make Dask call the hooks that the other trials do not reach."""
    client = pool.client
    scheduler = pool.scheduler
    [one] = await pool.section("one")
    [two] = await pool.section("two")
    await pool.result(client.gather(client.map(abs, range(20))))
    await pool.result(client.submit(int, "raises").exception())
    waiting = client.submit(abs, client.submit(int, workers=["nobody"]))
    await pool.until(lambda: waiting.key in scheduler.tasks, "a task to wait for its input")
    waiting.release()
    data = await pool.result(client.scatter(b"data", broadcast=True))
    await pool.result(client.amm.run_once())
    if _HAS_NUMPY:
        import dask.array

        for size, on_disk in (2, True), (3, False):  # Without a disk, Dask's own shuffle runs.
            with dask.config.set({"distributed.p2p.storage.disk": on_disk}):
                columns = dask.array.ones((size, size), chunks=(1, size))
                await pool.result(client.compute(columns.rechunk((size, 1), method="p2p")))
    await pool.result(client.register_plugin(Environ({}), name="trial"))
    await pool.result(client.unregister_worker_plugin("trial", nanny=True))
    await pool.result(client.restart_workers([one.worker.address]))
    await pool.until(lambda: len(scheduler.running) == 2, "a restarted worker to join")
    moved = client.submit(abs, -100, workers=[two.worker.address])  # Retiring moves this result.
    await pool.result(moved)
    await pool.result(client.retire_workers([two.worker.address], remove=False))
    await pool.until(lambda: len(scheduler.workers) == 1, "a retired worker to leave")
    if await pool.result(data) != b"data":
        raise TrialFailure("scattered data came back changed")


Trial = Callable[[Miniature], Awaitable[None]]

# Each trial comes with the promise that it checks. They share `_starts`, so their order matters.
TRIALS: dict[Trial, str] = {
    _try_kept_result: "A kept result survives its worker",
    _try_retraction: "A recalled task runs once",
    _try_lock: "A lock is released with its worker",
    _try_takeover: "A running task outlives its coordinator",
    _try_client_calls: "A client can use the pool as it would Dask",
}


def _run(trial: Trial, folder: Path) -> Finding:
    async def run() -> None:
        async with asyncio.timeout(2 * TIMEOUT), Miniature(folder) as pool:
            await trial(pool)

    promise = TRIALS[trial]
    try:
        asyncio.run(run())
    except Exception as error:
        why = error if isinstance(error, TrialFailure | TimeoutError) else repr(error)
        return Finding(
            "behaviour", Level.PROBLEM, f"Failed: '{promise}': {str(why) or 'it hangs'}.", FIX
        )
    return Finding("behaviour", Level.OK, f"{promise}.")


def _hooks(uses: Uses) -> Iterator[tuple[str, CodeType]]:
    """Yield the name of each of Dask's methods that we override, with our code for it."""
    for path, used in uses.items():
        owner = pkgutil.resolve_name(path)
        holders = owner.__subclasses__() if isinstance(owner, type) else [owner]
        for name in (Call.parse(text).name for text in used.overrides):
            for ours in (vars(holder)[name] for holder in holders if name in vars(holder)):
                if ours.__module__.startswith("elastic_mpi."):
                    yield f"{path.rpartition(':')[2]}.{name}", ours.__code__


def _check_hooks(fired: set[CodeType]) -> Iterator[Finding]:
    """Report the overrides that Dask never called during the trials."""
    essential = dict(_hooks(ESSENTIAL))
    if not _HAS_NUMPY:  # Without NumPy the trials make no shuffle.
        del essential["ShuffleSchedulerPlugin._calculate_worker_for"]
    if silent := [name for name, code in essential.items() if code not in fired]:
        yield Finding("hooks", Level.PROBLEM, f"Dask never called {', '.join(silent)}.", FIX)
    else:
        yield Finding("hooks", Level.OK, f"Dask calls all {len(essential)} of the pool's hooks.")
    for patch in filter(works, PATCHES):
        for name, code in _hooks(PATCHES[patch]):
            if code not in fired:
                text = f"Dask never called {name}, so the optimisation {patch} has no effect."
                yield Finding("hooks", Level.WARNING, text, "The pool works, but may be slower.")


def main() -> None:
    """Run the trials, and write a line of JSON for each finding as soon as it is made."""
    fired: set[CodeType] = set()

    def record_hook_call(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and _is_ours(frame) and not _is_ours(frame.f_back):
            fired.add(frame.f_code)

    def write(finding: Finding) -> None:
        print(msgspec.json.encode(finding).decode(), flush=True)

    if _HAS_NUMPY:
        importlib.import_module("dask.array")  # It would be slow under the profile function.
    dask.config.set({"distributed.scheduler.worker-ttl": "50ms"})  # This makes its check run.
    threading.setprofile(record_hook_call)  # Dask unpacks graphs on a thread.
    with tempfile.TemporaryDirectory() as folder:
        for trial in TRIALS:
            sys.setprofile(record_hook_call)
            finding = _run(trial, Path(folder, trial.__name__))
            sys.setprofile(None)
            write(finding)
            if finding.level is not Level.OK:
                return  # The hooks that it did not reach would seem to be at fault too.
    for finding in _check_hooks(fired):
        write(finding)


def _is_ours(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_globals.get("__name__", "").startswith("elastic_mpi.")
