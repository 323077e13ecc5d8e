"""Runs a rank: it joins the pool, keeps one worker alive, reports deaths and leaves in time."""

from __future__ import annotations

import functools
import itertools
import logging
import math
import os
import time

import msgspec
import zmq

from elastic_mpi.code.script_values import stamp_values
from elastic_mpi.config.settings import Settings
from elastic_mpi.config.units import format_duration, format_size
from elastic_mpi.core.clock import AwakeClock
from elastic_mpi.core.failures.diagnosis import task_frames
from elastic_mpi.core.pool.messages import (
    Barred,
    Beat,
    Goodbye,
    Hello,
    Orders,
    Welcome,
    WorkerEnded,
)
from elastic_mpi.core.pool.reasons import IN_GOOD_ORDER, EndReason, Preemption
from elastic_mpi.core.pool.worker_lease import Suspensions
from elastic_mpi.core.supervision.restarts import RestartPolicy
from elastic_mpi.core.text import counted
from elastic_mpi.engine.wire import Home, Identity
from elastic_mpi.engine.worker import main as worker_main
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.section.deadlines import drain_deadline, job_ends_at
from elastic_mpi.section.link.rank_link import PoolStopped, RankLink
from elastic_mpi.section.link.reporter import TaskReporter
from elastic_mpi.section.startup.world import World
from elastic_mpi.section.watch.memory import MemoryWatch
from elastic_mpi.section.watch.worker_watch import WorkerWatch
from elastic_mpi.section.worker.closing import Closing
from elastic_mpi.section.worker.handle import WorkerHandle, WorkerThread
from elastic_mpi.section.worker.process import WorkerProcess
from elastic_mpi.section.worker.scratch import ScratchWatch
from elastic_mpi.section.worker.task_processes import Terminations
from elastic_mpi.site.checks import surroundings
from elastic_mpi.site.processes import linux
from elastic_mpi.site.processes.forking import Inheritance
from elastic_mpi.site.processes.signals import Signals
from elastic_mpi.transport.scheduler_file import Contact

logger = logging.getLogger(__name__)

STEP = 0.1
WATCH_EVERY = 0.09
# Without this pause, a task that prints in a loop would wake its rank for each line.
GATHER_OUTPUT = 0.002
# After SIGINT or the launcher's death, there is time to save but not to finish.
SHORT_GRACE = 1.5
LAST_BEATS_EVERY = 0.5
JUST_WOKE = 60.0  # A rank that joins this soon after a suspension says that it was suspended.


class Supervisor:
    """A rank's loop. A single thread takes short steps, and none of them waits for the worker."""

    def __init__(
        self,
        settings: Settings,
        world: World,
        signals: Signals,
        contact: Contact | None,
        worker_name: str | int | None,
        in_script: bool,
    ) -> None:
        self._settings = settings
        self._world = world
        self._signals = signals
        self._worker_name = worker_name
        # A rank that does not fork may have a script's threads, whose files it must leave alone.
        self._inheritance = Inheritance(from_script=in_script) if settings.nanny else None
        self._set_by_script = stamp_values() if in_script else {}
        self._launcher = linux.find_launcher()
        self._link = RankLink(settings, world, contact, self._hello)
        self._joined: Welcome | None = None
        self._home: Contact | None = None  # Its worker was last sent to this coordinator.
        self._obeyed = Orders()
        self._barred: Barred | None = None
        self._worker: WorkerHandle | None = None
        self._watch: WorkerWatch | None = None
        self._terminations: Terminations | None = None
        self._reporter = TaskReporter(self._link.tell)
        self._awake = AwakeClock()
        self._scratch = ScratchWatch(measures=world.first_on_host)
        # This begins while `_worker` is still that worker, and lasts until the process has gone.
        self._closing: Closing | None = None
        self._is_stale = False  # The closing worker's tasks belong to an earlier stay in the pool.
        # If this is set, the closing worker gets no time.
        self._replaced_because: str | None = None
        self._lacks_room: str | None = None
        self._serials = itertools.count()
        self._restarts = RestartPolicy()
        self._start_due = 0.0
        self._watch_due = 0.0
        self._suspensions = Suspensions(world.spec.usual_suspension)
        self._woke_at = -math.inf
        self._ends_at = job_ends_at(settings, world)
        # This says why the rank drains, and may be a `Preemption`.
        self._warning: str | None = None
        self._warned_at = 0.0
        self._hurry_by = math.inf
        self._worker_signalled = False
        self._goodbye: Goodbye | None = None

    def run(self) -> int:
        """Supervise until the rank leaves the pool, and return its exit code."""
        if self._settings.nanny:
            linux.adopt_orphans()
            worker_main.import_for_workers()
        try:
            while True:
                self._step(time.monotonic())
                if self._goodbye:
                    break
                self._sleep()
        except PoolStopped:
            self._goodbye = Goodbye("its pool was stopped")
        except ElasticMPIError as error:
            self._goodbye = Goodbye(str(error), failed=True)
        finally:
            self._end_worker()
            self._say_goodbye(self._goodbye)
            self._scratch.close()
        if self._goodbye.failed:
            self._log_failure(self._goodbye.reason)
            return 1
        if self._world.speaks:  # It speaks for itself only, as its siblings may work on.
            rank = self._world.rank
            reason = self._goodbye.reason
            logger.info("Rank %d of section %s has left: %s.", rank, self._section, reason)
        return 0

    def _step(self, now: float) -> None:
        self._note_suspension(now)
        self._check_warnings(now)
        self._poll(now)
        if self._worker and self._warning:
            self._worker_signalled |= self._may_have_reached_programs(self._worker)
        if self._worker and self._worker.scratch is not None:
            self._lacks_room = None
        trouble = self._lacks_room or self._scratch.trouble(self._worker, now)
        beat = Beat(
            warning=self._warning,
            preemption=self._preemption,
            worker_signalled=self._worker_signalled,
            scratch_trouble=trouble,
            usual_suspension=self._suspensions.usual,
            barred=self._barred,
        )
        self._link.step(now, beat)
        self._follow_lease()
        if self._link.welcome is not self._joined:
            self._rejoin(now)
        self._obey(self._link.orders, now)
        self._supervise_tasks(self._link.orders, now)
        if self._warning:
            self._drain(self._warning, now)
        vacant = not (self._worker or self._closing or self._goodbye) and now >= self._start_due
        lease = self._link.lease
        is_leased = self._link.orders.receipt and lease.ends_at - now > lease.timeout / 2
        if vacant and self._joined and self._link.answered and is_leased:
            self._start_worker(self._joined)

    def _may_have_reached_programs(self, worker: WorkerHandle) -> bool:
        """Return whether a warning may have reached the programs of the worker's tasks.

        Slurm signals the steps that tasks have started, even where it spares the worker.
        """
        is_exposed = bool(worker.sruns) or not self._settings.nanny
        return worker.was_warned or (is_exposed and bool(self._signals.received))

    def _follow_lease(self) -> None:
        worker = self._closing.worker if self._closing else self._worker
        if worker:
            worker.follow(self._link.lease, time.monotonic())

    def _note_suspension(self, now: float) -> None:
        """Put the deadlines off by a suspension, which does not count towards a job's limit."""
        self._awake.read(now)
        if gap := self._awake.gap:
            self._woke_at = now
            self._ends_at += gap
            self._warned_at += gap
            self._suspensions.add(gap)

    def _supervise_tasks(self, orders: Orders, now: float) -> None:
        worker = self._worker
        awake = self._awake.seconds
        if worker and self._terminations:
            worker.shared.awake_ms = int(1000 * awake)
            self._terminations.step(orders.end_runs, now)
            self._barred = worker.shared.bar(orders.barrier, worker.serial)
        if worker and now >= self._watch_due:
            self._watch_due = now + WATCH_EVERY
            family = worker.family()
            worker.guard(family)
            worker.note_sruns(family, now)
            if self._watch:
                warned = bool(self._warning)
                self._watch.step(family, now, awake, warned=warned, work_waits=orders.work_waits)
        self._reporter.answer(self._link.inspect_requests, worker, now)
        if self._link.welcome:  # Until then, the output is held.
            self._reporter.send_output(worker, orders.output_every, now)

    def _say_goodbye(self, goodbye: Goodbye | None) -> None:
        self._reporter.flush(self._worker, time.monotonic())
        self._link.close(goodbye)

    def _poll(self, now: float) -> None:
        """Take in the news of the worker, and of one that is closing."""
        if self._worker and (ended := self._worker.poll()):
            self._worker_ended(self._worker, ended, now)
        elif self._worker and self._worker.closed:  # Its tasks run on until its process ends.
            self._close(self._worker, now)
        closing = self._closing
        if closing:
            is_left_to_it = closing.worker is not self._worker and not closing.worker.is_gone
            if is_left_to_it and (ended := closing.worker.poll()) and not self._is_stale:
                self._link.tell(ended)
            if closing.step(now, self._must_end_by()):
                self._closing = None
                self._worker = None

    def _sleep(self) -> None:
        """Wait for a step's time, or until a signal, the worker or the coordinator has news."""
        poller = zmq.Poller()
        worker = self._closing.worker if self._closing else self._worker
        if worker and worker.trickles:
            time.sleep(GATHER_OUTPUT)
        descriptors = worker.descriptors() if worker else []
        for source in (self._signals.fileno(), *descriptors):
            poller.register(source, zmq.POLLIN)
        if self._link.client:
            poller.register(self._link.client.socket, zmq.POLLIN)
        poller.poll(int(1000 * (STEP if self._worker else STEP / 5)))
        self._signals.clear()

    def _hello(self) -> Hello:
        worker = self._worker if self._may_keep_worker() else None
        if worker and self._link.contact:
            worker.shared.epoch = self._link.contact.epoch
        return Hello(
            self._world.spec,
            self._world.rank,
            self._world.host,
            ends_in=self._ends_at - time.monotonic() if math.isfinite(self._ends_at) else None,
            walltime_given=self._settings.walltime is not None,
            idle_exit=self._settings.idle_exit,
            shares_gil=not self._settings.nanny,
            allocated_for=max(0.0, time.time() - self._world.allocated_at),
            cores_per_thread=self._world.cores_per_thread,
            task_timeout=self._settings.task_timeout,
            brings=tuple(attempt.key for attempt in worker.shared.attempts()) if worker else None,
            was_suspended=time.monotonic() - self._woke_at < JUST_WOKE,
        )

    def _check_warnings(self, now: float) -> None:
        if reason := self._signals.reason:
            self._warn(reason, now)
        if now >= self._ends_at:
            self._warn("its walltime is over", now)
        orphaned = self._launcher is not None and linux.has_ended(self._launcher)
        if orphaned:
            self._warn(Preemption.LAUNCHER_KILLED, now)
        if orphaned or self._signals.interrupted:
            self._hurry_by = min(self._hurry_by, now + SHORT_GRACE)

    def _warn(self, reason: str, now: float) -> None:
        """Begin to drain, unless the rank does so already."""
        if self._warning is None:
            self._warning = reason
            self._warned_at = now
            if self._worker:
                self._worker.shared.draining = True
                left = drain_deadline(self._settings, now, self._ends_at) - now
                self._log(f"drains for up to {format_duration(max(0, left))}: {reason}")

    def _obey(self, orders: Orders, now: float) -> None:
        if orders is self._obeyed:
            return
        self._obeyed = orders
        if orders.ends_in is not None:
            self._ends_at = now + orders.ends_in
        if orders.drain:
            self._warn(orders.drain, now)
        if orders.leave:
            self._goodbye = Goodbye(orders.leave)
        if self._worker and self._worker.serial == orders.replace_worker:
            self._replaced_because = orders.replace_because
            self._close(self._worker, now)

    def _drain(self, reason: str, now: float) -> None:
        """Keep the drain's deadline. Before that, the coordinator says when results are safe."""
        # Even with no grace for running tasks, finished ones get a moment to be saved.
        if now >= max(self._drain_deadline(), self._warned_at + 0.5):
            self._end_worker()
        if self._worker is None:
            self._goodbye = self._goodbye or Goodbye(reason, preemption=self._preemption)

    def _drain_deadline(self) -> float:
        return min(drain_deadline(self._settings, self._warned_at, self._ends_at), self._hurry_by)

    def _must_end_by(self) -> float:
        """Return the time by which a closing worker must be gone."""
        is_unwanted = self._is_stale or self._replaced_because
        if is_unwanted and self._closing and self._closing.worker.shared.running():
            return -math.inf
        # After a signal the grace is all that is known of when the kill comes.
        is_doomed = self._signals.received or math.isfinite(self._hurry_by)
        return self._drain_deadline() if self._warning and is_doomed else self._ends_at

    def _may_keep_worker(self) -> bool:
        """Return whether the worker can go on, as it can under its coordinator's successor."""
        worker = self._worker
        home = self._home
        contact = self._link.contact
        is_working = worker is not None and worker.scratch is not None and not worker.is_dismissed
        return bool(is_working and contact and home and contact.succeeds(home))

    def _rejoin(self, now: float) -> None:
        """Act on a new welcome, or on the loss of one: move the worker, or close it."""
        self._joined = self._link.welcome
        contact = self._link.contact
        client = self._link.client
        if not self._may_keep_worker():
            self._is_stale = True
            if self._worker:
                self._close(self._worker, now)
                self._worker = None
        if not (self._joined and contact and client):
            return
        if self._worker:
            self._home = contact
            self._worker.move_to(_home_at(contact, self._joined), client.peer)
            self._log(f"goes on with the new coordinator at {contact.address}")
        else:
            share = self._world.share
            size = self._world.spec.size
            limit = f" and {format_size(share.memory)}" if share.memory else ""
            self._log(
                f"joins the pool at {contact.address} with {counted(size, 'worker')} "
                f"of {counted(share.nthreads, 'thread')}{limit}"
            )
        if self._world.speaks:
            for warning in surroundings.version_warnings(self._joined.versions):
                logger.warning("%s", warning)

    def _start_worker(self, welcome: Welcome) -> None:
        assert self._link.contact is not None and self._link.client is not None
        serial = next(self._serials)
        world = self._world
        self._home = self._link.contact
        name = self._worker_name
        if name is None or welcome.name_is_taken:
            name = f"{welcome.section if welcome.name_is_taken else world.spec.name}-{world.rank}"
        job_memory = None if world.share.hard_limit else world.share.job_memory
        order = worker_main.WorkerOrder(
            home=_home_at(self._home, welcome),
            name=name,
            nthreads=world.share.nthreads,
            memory=world.share.memory,
            identity=Identity(self._link.client.peer, serial, job_memory, slot=world.slot),
            set_by_script=self._set_by_script,
        )
        main = functools.partial(worker_main.run_worker, self._settings, order)
        if self._inheritance:
            excerpts = self._reporter.excerpts
            terminate = worker_main.terminate_fraction()
            self._worker = WorkerProcess(
                serial, main, self._link.lease, self._inheritance, excerpts
            )
            memory = MemoryWatch(world.share, terminate, world.neighbours, self._worker.shared)
            self._watch = WorkerWatch(self._worker, memory, welcome.worker_ttl)
        else:
            self._worker = WorkerThread(serial, main, self._link.lease)
        self._worker.shared.awake_ms = int(1000 * self._awake.seconds)
        self._terminations = Terminations(self._worker)
        self._worker_signalled = False
        self._is_stale = False
        self._replaced_because = None

    def _worker_ended(self, worker: WorkerHandle, ended: WorkerEnded, now: float) -> None:
        """Report a worker's end, and decide when the next one starts."""
        is_unasked = not (self._warning or worker.serial == self._obeyed.replace_worker)
        closed = ended.how in IN_GOOD_ORDER
        if is_unasked and closed and not self._settings.nanny and worker.shared.running():
            raise ElasticMPIError(
                f"Rank {self._world.rank} ends, because its worker has left the pool with a task "
                "that is to run elsewhere. With --no-nanny nothing else can end that task."
            )
        if self._replaced_because:
            how = EndReason.CLOSED if closed else ended.how
            ended = msgspec.structs.replace(ended, how=how, cause=self._replaced_because)
        self._link.ask(ended)  # This comes before any tidying up, which may be slow.
        self._close(worker, now)
        self._worker = None
        joined = worker.scratch is not None
        if ended.how is not EndReason.CLOSED and joined and not self._warning:
            lines = [f"The worker of rank {self._world.rank} died: {ended.cause}."]
            logger.warning("%s", "\n    ".join([*lines, *task_frames(ended.stack).splitlines()]))
        disk_full = not joined and worker.disk_full
        lived = now - worker.born_at
        worked = worker.shared.used > 0
        delay = self._restarts.delay(
            closed=closed, joined=joined, worked=worked, lived=lived, disk_full=disk_full
        )
        if delay is None:
            what = "keep dying before they run a task" if joined else "cannot start"
            raise ElasticMPIError(f"Workers on {self._world.host} {what}: {ended.cause}")
        waits = disk_full and self._restarts.has_joined
        if waits and not self._lacks_room:
            logger.warning(
                "Rank %d waits for room on the disk, to start a new worker: %s",
                self._world.rank,
                ended.cause,
            )
        self._start_due = now + delay
        self._lacks_room = f"no worker can start: {ended.cause}" if waits else None

    def _close(self, worker: WorkerHandle, now: float) -> None:
        worker.close()
        self._closing = self._closing or Closing(worker, self._world.rank, now)

    def _end_worker(self) -> None:
        """Close the worker and wait until it has gone, beating meanwhile."""
        now = time.monotonic()
        beat_due = now + LAST_BEATS_EVERY
        if self._worker:
            self._close(self._worker, now)
            self._worker = None
        while self._closing:
            time.sleep(0.005)
            now = time.monotonic()
            self._check_warnings(now)
            self._poll(now)
            if now >= beat_due:
                beat_due = now + LAST_BEATS_EVERY
                self._link.beat()
                self._follow_lease()

    def _log_failure(self, problem: str) -> None:
        """Log a failure once. The launcher usually ends the others when the speaking rank fails."""
        if not self._world.speaks:
            time.sleep(2)
        if self._world.first_on_host:
            logger.error("%s", problem)

    def _log(self, text: str) -> None:
        if self._world.speaks:
            logger.info("Section %s %s.", self._section, text)

    @property
    def _preemption(self) -> Preemption | None:
        return self._warning if isinstance(self._warning, Preemption) else None

    @property
    def _section(self) -> str:
        return self._joined.section if self._joined else self._world.spec.name


def _home_at(contact: Contact, welcome: Welcome) -> Home:
    shared = tuple(map(os.path.dirname, filter(None, [welcome.scheduler_file, contact.state_dir])))
    own = [os.path.join(contact.state_dir, "runs")] if contact.state_dir else []
    if file := welcome.scheduler_file:
        own += (file + suffix for suffix in ("", ".lock", ".stopped", ".epochs"))
    pool = (contact.campaign and contact.pool) or ""
    return Home(contact.address, pool, contact.epoch, shared, tuple(own))
