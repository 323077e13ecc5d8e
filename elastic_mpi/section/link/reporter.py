"""Tells the coordinator what a rank's tasks do and print. None of it needs the worker's GIL."""

from __future__ import annotations

from collections.abc import Callable

from elastic_mpi.core.failures.diagnosis import frames_of_thread
from elastic_mpi.core.pool.messages import InspectReply, InspectRequest, Message, Printed, Running
from elastic_mpi.core.supervision.excerpts import Excerpts
from elastic_mpi.core.text import shorten
from elastic_mpi.section.worker.handle import WorkerHandle
from elastic_mpi.section.worker.task_processes import describe, subprocesses_of
from elastic_mpi.site.processes import linux

MAX_STACK = 40_000
AWAITS = "It is a coroutine that awaits something, so it has no stack."


class TaskReporter:
    """Answers the coordinator's inspect requests, and sends it excerpts of the worker's output."""

    def __init__(self, send: Callable[[Message], None]) -> None:
        self.excerpts = Excerpts()
        self._send = send
        self._inspections: list[InspectRequest] = []
        self._output_due = 0.0

    def answer(
        self, requests: list[InspectRequest], worker: WorkerHandle | None, now: float
    ) -> None:
        """Answer new and pending requests. Call this at every step, as a stack takes several."""
        if requests:
            self.flush(worker, now)
        self._inspections += requests
        wants_stack = any(request.run_id is not None for request in self._inspections)
        stacks = worker.stacks(now) if worker and wants_stack else None
        for request in list(self._inspections):
            if worker is None or request.run_id is None or stacks:
                self._inspections.remove(request)
                self._send(
                    _inspect(request, worker, stacks) if worker else InspectReply(request.number)
                )

    def send_output(self, worker: WorkerHandle | None, every: float, now: float) -> None:
        if self.excerpts and now >= self._output_due and self._send_some(worker, now, flush=False):
            self._output_due = now + every

    def flush(self, worker: WorkerHandle | None, now: float) -> None:
        while self._send_some(worker, now, flush=True):
            pass

    def _send_some(self, worker: WorkerHandle | None, now: float, *, flush: bool) -> bool:
        running = {attempt.run_id for attempt in worker.shared.attempts()} if worker else set()
        if excerpts := self.excerpts.take(running, now, flush=flush):
            self._send(Printed(tuple(excerpts)))
        return bool(excerpts)


def _inspect(
    request: InspectRequest, worker: WorkerHandle, stacks: tuple[str, str] | None
) -> InspectReply:
    attempts = worker.shared.attempts()
    family = worker.family()
    memory = linux.resident_memory(family[:1])
    # The charged memory counts only a part of the pages that the worker shares with its rank.
    if family[1:]:
        memory = max(memory, linux.charged_memory(family))
    running = tuple(Running(attempt.run_id, attempt.awake_seconds) for attempt in attempts)
    attempt = next((attempt for attempt in attempts if attempt.run_id == request.run_id), None)
    if attempt is None or stacks is None:
        return InspectReply(request.number, memory, running)
    dump, remark = stacks
    stack = shorten(frames_of_thread(dump, attempt.thread), MAX_STACK)
    if dump and not stack and attempt.native_thread == worker.pid:
        remark = AWAITS
    children = describe(subprocesses_of(attempt, worker))
    return InspectReply(request.number, memory, running, stack, remark, children)
