"""Tells the coordinator what a rank's tasks do and print. None of it needs the worker's GIL."""

from __future__ import annotations

from collections.abc import Callable

from elastic_mpi.core.failures.diagnosis import frames_of_thread
from elastic_mpi.core.pool.messages import InspectReply, InspectRequest, Message, Printed, Running
from elastic_mpi.core.supervision.excerpts import Excerpts
from elastic_mpi.core.text import shorten
from elastic_mpi.section.task_processes import describe, subprocesses_of
from elastic_mpi.section.worker_handle import WorkerHandle
from elastic_mpi.site.processes import linux

MAX_STACK = 40_000
AWAITS = "It is a coroutine that awaits something, so it has no stack."


class TaskReporter:
    def __init__(self, send: Callable[[Message], None]) -> None:
        self.excerpts = Excerpts()
        self._send = send
        self._inspections: list[InspectRequest] = []
        self._output_due = 0.0

    def answer(self, looks: list[InspectRequest], worker: WorkerHandle | None, now: float) -> None:
        """Call this at every step, as an answer with a stack takes several."""
        if looks:
            self.flush(worker, now)
        self._inspections += looks
        wants_stack = any(look.run_id is not None for look in self._inspections)
        stacks = worker.stacks(now) if worker and wants_stack else None
        for look in list(self._inspections):
            if worker is None or look.run_id is None or stacks:
                self._inspections.remove(look)
                self._send(_sight(look, worker, stacks) if worker else InspectReply(look.number))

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


def _sight(
    look: InspectRequest, worker: WorkerHandle, stacks: tuple[str, str] | None
) -> InspectReply:
    attempts, family = worker.shared.attempts(), worker.family()
    memory = linux.resident_memory(family[:1])
    if family[1:]:  # which counts only a part of the pages that the worker shares with its rank
        memory = max(memory, linux.charged_memory(family))
    running = tuple(Running(attempt.run_id, attempt.awake_seconds) for attempt in attempts)
    attempt = next((attempt for attempt in attempts if attempt.run_id == look.run_id), None)
    if attempt is None or stacks is None:
        return InspectReply(look.number, memory, running)
    dump, remark = stacks
    stack = shorten(frames_of_thread(dump, attempt.thread), MAX_STACK)
    if dump and not stack and attempt.native_thread == worker.pid:
        remark = AWAITS
    children = describe(subprocesses_of(attempt, worker))
    return InspectReply(look.number, memory, running, stack, remark, children)
