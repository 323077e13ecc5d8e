"""Gives a closing worker the time that is left, and reports what it could not finish."""

from __future__ import annotations

import logging

from elastic_mpi.config.units import format_duration
from elastic_mpi.core.failures.diagnosis import busy_frames
from elastic_mpi.section.worker.handle import WorkerHandle
from elastic_mpi.section.worker.process import WorkerProcess

logger = logging.getLogger(__name__)

QUIET_WAIT = 2.0  # A shorter wait is not worth a line in the log.
CLOSE_TIMEOUT = 30.0
UNRESPONSIVE_TIMEOUT = 5.0  # This is for a worker that does not even begin to close.
LEAST_TIMEOUT = 1.0
KILLED_TIMEOUT = 30.0


def close_deadline(began_at: float, must_end_by: float, *, responds: bool) -> float:
    """Return when a closing worker is cut off. That leaves a moment to report it in the log."""
    timeout = CLOSE_TIMEOUT if responds else UNRESPONSIVE_TIMEOUT
    return max(began_at + LEAST_TIMEOUT, min(began_at + timeout, must_end_by - 0.5))


class Closing:
    """Follows one worker from the order to close until its process has gone."""

    def __init__(self, worker: WorkerHandle, rank: int, now: float) -> None:
        self.worker = worker
        self._name = f"The worker of rank {rank}"
        self._began_at = now
        self._busy_at = now
        self._has_spoken = False

    def step(self, now: float, must_end_by: float) -> bool:
        """Return whether there is nothing more to wait for. Call this after each `poll`."""
        worker = self.worker
        if worker.is_gone:
            if isinstance(worker, WorkerProcess) and worker.closing_failure:
                logger.warning(
                    "%s died in %s: %s.", self._name, worker.stage, worker.closing_failure
                )
            return True
        unfinished = worker.unfinished
        if unfinished is not None:
            self._busy_at = now
            self._check_deadline(unfinished, now, must_end_by)
        elif now - self._busy_at > KILLED_TIMEOUT:
            logger.warning("%s was killed, but has not ended.", self._name)
            return True
        return False

    def _check_deadline(self, unfinished: str, now: float, must_end_by: float) -> None:
        worker = self.worker
        waited = now - self._began_at
        responds = bool(worker.shared.closing) or worker.closed is not None
        deadline = close_deadline(self._began_at, must_end_by, responds=responds)
        if now >= deadline:
            worker.cut_off()
            stack = worker.stack if isinstance(worker, WorkerProcess) else ""
            what = f"{self._name} was cut off after {format_duration(waited)}, in {unfinished}."
            if worker.stage is None:
                unflushed = "" if responds else ", and its open files were not flushed"
                what += f" Its atexit handlers did not run{unflushed}."
            logger.warning("%s", "\n    ".join([what, *busy_frames(stack)]))
        elif waited > QUIET_WAIT and not self._has_spoken:
            self._has_spoken = True
            left = format_duration(deadline - now)
            logger.info("%s closes, and waits up to %s more for %s.", self._name, left, unfinished)
