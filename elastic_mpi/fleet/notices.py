"""Words the fleet's messages to the user. Fifty jobs with one fault make one message."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence

from elastic_mpi.core.fleet.jobs import FleetJob
from elastic_mpi.core.fleet.policy import FAILED_ROUNDS_TO_PAUSE, REFUSAL_RETRY
from elastic_mpi.core.text import counted, plain, shorten
from elastic_mpi.site.jobs.log_files import last_bytes

logger = logging.getLogger(__name__)

TAIL_LINES = 12
TAIL_BYTES = 4000


class Notices:
    def __init__(self, script: str | None = None) -> None:
        """`script` is named in messages, where a fleet has several."""
        self._of = f" of {script}" if script else ""
        self.last_failure: str | None = None
        # This has the last warning on each topic, without its numbers.
        self._said: dict[str, str] = {}
        # A trouble lasts until its cause has gone, and the pool announces it as a stall.
        self._troubles: dict[str, str] = {}

    @property
    def trouble(self) -> str | None:
        return next(iter(self._troubles.values()), None)

    def forget(self) -> None:
        """Let every warning come again."""
        self._said.clear()

    def start_failed(self, job: FleetJob, reason: str, quote: str, *, paused: bool) -> None:
        """Report a failed start, with a `quote` from its log."""
        subject = "A job" if job.id in (None, job.ticket) else f"Job {job.id}"
        self.last_failure = f"{subject}{self._of} {reason.rstrip('.')}.{quote}"
        self._warn("start", self.last_failure)
        if paused:
            self._warn(
                "pause",
                f"The fleet{self._of} has paused after {FAILED_ROUNDS_TO_PAUSE} failed starts in a "
                "row. Fix the cause, then run 'elastic-mpi scale --resume'.",
            )
        else:
            self._said.pop("pause", None)

    def variables_missing(self, job: FleetJob) -> None:
        self._warn(
            "variables",
            f"Job {job.id}{self._of} has joined without the fleet's variables, so flags such as "
            "--nthreads do not reach it. Something drops DASK_ELASTIC_MPI__* and ELASTIC_MPI_*: "
            "let the script pass them on, or put the flags in it.",
        )

    def deferred(self, error: Exception) -> None:
        self._warn("submit", f"Slurm takes no more jobs{self._of} for now ({error}). {_RETRY}")

    def unanswered(self, error: Exception) -> None:
        self._troubles["submit"] = (
            f"Slurm does not answer a submission ({error}). The queue will show whether it arrived."
        )

    def submitted(self) -> None:
        self._troubles.pop("submit", None)

    def cannot_query(self, error: Exception, *, matters: bool) -> None:
        text = (
            f"Slurm does not answer ({error}). Until it does, no job is taken to have ended, and "
            "none may be submitted. Try squeue on the coordinator's host."
        )
        if matters:
            self._troubles["query"] = text
        else:
            self._warn("query", f"Cannot ask Slurm why jobs end ({error}).")

    def queried(self) -> None:
        self._troubles.clear()
        self._said.pop("query", None)

    def cancelled(self) -> None:
        self._said.pop("cancel", None)

    def cannot_cancel(self, ids: Sequence[str], error: Exception) -> None:
        self._warn("cancel", f"Cannot cancel jobs ({error}). If they stay: scancel {' '.join(ids)}")

    def left_behind(self, ids: Sequence[str]) -> None:
        if ids:
            logger.info(
                "Leaving %s for the next coordinator to adopt. If there will be none: scancel %s",
                counted(len(ids), "job"),
                " ".join(ids),
            )

    def _warn(self, topic: str, text: str) -> None:
        gist = re.sub(r"\d+", "", text)
        if self._said.get(topic) != gist:
            self._said[topic] = gist
            logger.warning("%s", text)


_RETRY = f"The fleet tries again every {REFUSAL_RETRY:g} s."


def evidence(log: str | None) -> str:
    """Quote the end of a job's log, as sentences that follow another. This reads the disk."""
    if log is None:
        return ""
    try:
        tail = plain(last_bytes(log, TAIL_BYTES).decode(errors="replace"))
    except OSError as error:
        return f" Its log {log} cannot be read: {error.strerror}."
    lines = [f"    {shorten(line, 500)}" for line in tail.splitlines() if line.strip()]
    if not lines:
        return f" Its log {log} is empty."
    return "\n".join([f" Its log {log} ends with:", *lines[-TAIL_LINES:]])
