"""Carries out `elastic-mpi run`: starts the pool, runs the script, and stops the pool."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import signal
import subprocess
import time

import click

from elastic_mpi.cli.run_progress import StatusLine, in_foreground, progress, summary
from elastic_mpi.config.settings import Settings
from elastic_mpi.coordinator import loop
from elastic_mpi.coordinator.service import Coordinator
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.fleet.inheritance import client_variables
from elastic_mpi.runtime.disk_threads import DiskThreads
from elastic_mpi.runtime.periodic import Jobs
from elastic_mpi.site.processes import process_tree
from elastic_mpi.site.processes.signals import ENDINGS
from elastic_mpi.startup.own_fleet import for_own_fleet

POLL_INTERVAL = 0.1
KILL_AFTER = 10.0  # A script that was asked to end has this long to do so.


def run_script(settings: Settings, argv: list[str]) -> int:
    """Run a script on a pool of its own, and return its exit code."""
    return loop.run(_run(for_own_fleet(settings), argv))


async def _run(settings: Settings, argv: list[str]) -> int:
    script = _ScriptProcess()
    for number in ENDINGS:
        if signal.getsignal(number) != signal.SIG_IGN:  # Under nohup, SIGHUP stays ignored.
            asyncio.get_running_loop().add_signal_handler(number, script.on_signal, number)
    coordinator = Coordinator(settings, local_fleet=not settings.sbatch)
    await coordinator.start()
    coordinator.script_ends.await_exit_code()
    try:
        await script.start(argv, client_variables(settings, coordinator.contact.address))
        with StatusLine() as line:
            code = await _wait_for_script(script, coordinator, line)
        if code == 0 and not script.was_signalled:
            await coordinator.script_ends.run_succeeded()
    finally:
        await script.close()
        await coordinator.stop("its script ended")
    with contextlib.suppress(OSError):  # The terminal has gone.
        click.echo(summary(coordinator.journal.history), err=True)
    return code


async def _wait_for_script(
    script: _ScriptProcess, coordinator: Coordinator, line: StatusLine
) -> int:
    history = coordinator.journal.history
    fleet = coordinator.fleet
    display = Jobs(lambda: line.show(progress(history)))
    while (code := script.poll()) is None:
        # Once a worker has joined there is work to lose, so the script then waits for the fleet
        # to be resumed.
        never_worked = not any(section.peak_workers for section in history.sections.values())
        if fleet.paused and never_worked and not fleet.expects_more:
            raise ElasticMPIError(
                f"No section could start, so the script was ended. {fleet.paused}"
            )
        display.run()
        await asyncio.sleep(POLL_INTERVAL)
    return code


class _ScriptProcess:
    """The process of the user's script. No method blocks the coordinator's event loop."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._signal: int | None = None
        self._kill_at = math.inf

    @property
    def was_signalled(self) -> bool:
        return self._signal is not None

    async def start(self, argv: list[str], variables: dict[str, str]) -> None:
        """Start the script, unless a signal has come already."""
        if self.was_signalled:
            return
        # Popen returns only once the interpreter has been read, often from a shared file system.
        with contextlib.closing(DiskThreads(1)) as disk:
            starting = disk.submit(
                lambda: subprocess.Popen(argv, env=os.environ | variables), math.inf
            )
            self._process = await asyncio.wrap_future(starting)
        if self._signal is not None:
            self._ask_to_end(self._signal)

    def poll(self) -> int | None:
        """Return the exit code as a shell would give it, or `None` while the script runs."""
        if self._process is None:
            return 128 + (self._signal or 0)
        if time.monotonic() >= self._kill_at:
            self._kill()
        code = self._process.poll()
        return 128 - code if code is not None and code < 0 else code

    def on_signal(self, number: int) -> None:
        self._signal = number
        # Ctrl-C has reached the script already, which may have its own use for it.
        if number != signal.SIGINT or not in_foreground():
            self._ask_to_end(number)

    async def close(self) -> None:
        """Kill the script if it still runs, and wait until it has gone."""
        self._kill()
        while self._process and self._process.poll() is None:
            await asyncio.sleep(POLL_INTERVAL)

    def _ask_to_end(self, number: int) -> None:
        if self._process:
            self._process.send_signal(number if number == signal.SIGINT else signal.SIGTERM)
            self._kill_at = min(self._kill_at, time.monotonic() + KILL_AFTER)

    def _kill(self) -> None:
        if self._process and self._process.poll() is None:
            for pid in process_tree.with_descendants([self._process.pid]):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
