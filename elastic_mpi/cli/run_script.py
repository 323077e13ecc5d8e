"""The life of `elastic-mpi run`: start the pool, see the script through, and stop the pool."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import signal
import subprocess
import time
from typing import TYPE_CHECKING

import click

from elastic_mpi.cli.run_progress import StatusLine, in_foreground, progress, summary
from elastic_mpi.config.settings import Settings
from elastic_mpi.coordinator import loop
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.fleet.inheritance import client_variables
from elastic_mpi.site.processes import process_tree
from elastic_mpi.site.processes.signals import ENDINGS
from elastic_mpi.startup.own_fleet import for_own_fleet
from elastic_mpi.startup.process import prepare_process

if TYPE_CHECKING:
    from elastic_mpi.coordinator.service import Coordinator

STEP = 0.1
KILL_AFTER = 10.0  # for a script that was asked to end


def run_script(settings: Settings, argv: list[str]) -> int:
    prepare_process()
    return loop.run(_run(for_own_fleet(settings), argv))


async def _run(settings: Settings, argv: list[str]) -> int:
    from elastic_mpi.coordinator.service import Coordinator

    script = _Script()
    for number in ENDINGS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(number, script.end, number)
    coordinator = Coordinator(settings, local_fleet=not settings.sbatch)
    await coordinator.start()
    resume = coordinator.retention
    resume.is_told_the_end = True
    try:
        script.start(argv, client_variables(settings, coordinator.contact.address))
        with StatusLine() as line:
            code = await _follow(script, coordinator, line)
        resume.run_ended(succeeded=code == 0 and not script.was_signalled)
    finally:
        script.kill()
        await coordinator.stop("its script ended")
    with contextlib.suppress(OSError):  # the terminal has gone
        click.echo(summary(coordinator.journal.history), err=True)
    return code


async def _follow(script: _Script, coordinator: Coordinator, line: StatusLine) -> int:
    history, fleet = coordinator.journal.history, coordinator.fleet
    while (code := script.poll()) is None:
        # Later on there is work to lose, so the script waits for the fleet to be resumed.
        never_worked = not any(section.peak_workers for section in history.sections.values())
        if fleet.paused and never_worked and not fleet.expects_more:
            raise ElasticMPIError(
                f"No section could start, so the script was ended. {fleet.paused}"
            )
        line.show(progress(history))
        await asyncio.sleep(STEP)
    return code


class _Script:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._signalled: int | None = None
        self._kill_at = math.inf

    @property
    def was_signalled(self) -> bool:
        return self._signalled is not None

    def start(self, argv: list[str], variables: dict[str, str]) -> None:
        if self._signalled is None:
            self._process = subprocess.Popen(argv, env=os.environ | variables)

    def poll(self) -> int | None:
        """Its exit code, as a shell would give it."""
        if self._process is None:
            return 128 + (self._signalled or 0)
        if time.monotonic() >= self._kill_at:
            self.kill()
        code = self._process.poll()
        return 128 - code if code is not None and code < 0 else code

    def end(self, number: int) -> None:
        self._signalled = number
        if self._process is None:
            return
        # Ctrl-C has reached the script already, which may have its own use for it.
        if number != signal.SIGINT or not in_foreground():
            self._process.send_signal(number if number == signal.SIGINT else signal.SIGTERM)
            self._kill_at = min(self._kill_at, time.monotonic() + KILL_AFTER)

    def kill(self) -> None:
        if self._process and self._process.poll() is None:
            for pid in process_tree.with_descendants([self._process.pid]):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self._process.wait()
