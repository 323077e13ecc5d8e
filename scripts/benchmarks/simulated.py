"""Sections without MPI or real workers, so that one machine can hold thousands of ranks.

Each section is one process, and a loss is a real SIGKILL. Each rank has the three connections
of a real one, with their key checks: the control plane, the worker's stream and its heartbeats.
The worker knows one task, `tasks.nap`, which it times rather than runs, and it sends a copy of each
result. It claims to have a mirror when asked for one, and serves no data. Both follow the
scheduler file to a new coordinator.
"""

import asyncio
import contextlib
import logging
import multiprocessing
import os
import pickle
import random
import socket
import time
from dataclasses import dataclass

import msgspec
import zmq
from distributed.comm import connect
from distributed.versions import get_versions

from elastic_mpi.core.pool.messages import Beat, Hello, Orders, SectionSpec, Stale, Welcome
from elastic_mpi.core.pool.slots import Slot
from elastic_mpi.core.supervision.excerpts import label_of
from elastic_mpi.engine import wire
from elastic_mpi.engine.comm.keyed import PREFIX
from elastic_mpi.engine.packing import unpack_task
from elastic_mpi.engine.pickling import frames_or_size
from elastic_mpi.engine.worker.rejoining import dial_until_answered
from elastic_mpi.engine.worker.stream import catch_up_on
from elastic_mpi.transport import keys
from elastic_mpi.transport.control import ControlClient
from elastic_mpi.transport.scheduler_file import NotReady, key_for, read_contact

HELLO_EVERY = 1.5  # as often as a rank of a section of 56 repeats it
LOOK_EVERY = 1.0  # for a new coordinator
VERSIONS = get_versions()
METRICS = {
    "bandwidth": {"total": 10**8, "workers": {}, "types": {}},
    "digests_total_since_heartbeat": {},
    "task_counts": {},
    "managed_bytes": 0,
    "spilled_bytes": {"memory": 0, "disk": 0},
    "memory": 10**8,
    "cpu": 0.0,
}


@dataclass(frozen=True)
class Section:
    name: str
    ranks: int
    result_bytes: int = 0
    walltime: float | None = None
    gpus: int = 0  # of each worker, as a resource
    host: str | None = None  # or else it has one of its own


@contextlib.contextmanager
def simulator(pool):
    """Yields a function that starts a `Section`, and returns its process."""
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload([__name__])
    started = []

    def start(section):
        arguments = pool.scheduler_file, keys.key_path(), section
        started[:] = filter(lambda process: process.is_alive(), started)
        started.append(forks.Process(target=_run_section, args=arguments, daemon=True))
        started[-1].start()
        return started[-1]

    try:
        yield start
    finally:
        for process in started:
            process.kill()
        for process in started:
            process.join()


def _run_section(scheduler_file, key_file, section):
    os.environ[keys.KEY_VARIABLE] = str(key_file)
    if len(cores := sorted(os.sched_getaffinity(0))) > 1:
        os.sched_setaffinity(0, cores[1:])  # real ranks take no time from the coordinator
    logging.disable(logging.WARNING)
    context, spec = zmq.Context(), SectionSpec(section.name, section.name, section.ranks)
    host, began = section.host or f"host-of-{section.name}", time.monotonic()

    async def run_rank(number):
        worker, contact = Worker(section, number, host), None
        while True:
            is_back, contact = contact is not None, await _next_contact(scheduler_file, contact)
            left = section.walltime and section.walltime - (time.monotonic() - began)
            brings = worker.running() if is_back else None
            hello = Hello(spec, number, host, ends_in=left, brings=brings)
            control = ControlClient(contact.control, key_for(contact), context)
            with contextlib.closing(Rank(control, hello)) as rank:
                await rank.join()
                with contextlib.suppress(OSError):
                    await worker.serve(contact.address, control.peer, is_back)

    async def run_all():
        await asyncio.gather(*map(run_rank, range(section.ranks)))

    asyncio.run(run_all())


async def _next_contact(scheduler_file, last):
    while True:
        with contextlib.suppress(NotReady):
            if (contact := read_contact(scheduler_file)) != last:
                return contact
        await asyncio.sleep(LOOK_EVERY * random.uniform(0.5, 1.5))


class Rank:
    def __init__(self, control, hello):
        self._control, self._hello = control, hello
        self._welcome, self._probe = asyncio.Future(), 0
        self._beating = asyncio.create_task(self._keep_beating())
        asyncio.get_running_loop().add_reader(control.socket.fileno(), self._receive)

    async def join(self):
        while not self._welcome.done():
            self._send(self._hello)
            await asyncio.wait([self._welcome], timeout=HELLO_EVERY)

    def close(self):
        self._beating.cancel()
        asyncio.get_running_loop().remove_reader(self._control.socket.fileno())
        self._control.close(linger=0.0)

    async def _keep_beating(self):
        welcome = await self._welcome
        while True:
            self._send(Beat(self._probe))
            await asyncio.sleep(welcome.beat_every)

    def _send(self, message):
        self._control.send(message)
        self._receive()  # a send can swallow the socket's signal that more has come

    def _receive(self):
        for message in self._control.receive():
            match message:
                case Welcome() if not self._welcome.done():
                    self._welcome.set_result(message)
                case Orders(probe=probe) if probe > self._probe:
                    self._probe = probe
                    self._send(Beat(probe))
                case Stale():
                    os._exit(1)  # the experiment counts it as given up


@dataclass
class Attempt:
    key: str
    run_id: int
    options: wire.RunOptions
    began: float
    ended: float | None = None
    is_claimed: bool = True  # by the present coordinator


class Worker:
    def __init__(self, section, number, host):
        self._section, self._name = section, f"{section.name}-{number}"
        self._slot = Slot(host, host, number, (number,), 1)
        self._door = socket.create_server(("127.0.0.1", 0))  # a successor knocks, to see who lives
        self._address = f"{PREFIX}127.0.0.1:{self._door.getsockname()[1]}"
        self._stream = self._working = None
        self._is_behind = False  # with its messages, which may take a task back
        self._waiting = {}  # orders by key, oldest first
        self._attempts = {}  # the one that runs, and those whose end may not have been heard
        self._values = {}  # the graph_id of each

    def running(self):
        return tuple(label_of(key) for key, each in self._attempts.items() if not each.ended)

    async def serve(self, scheduler, peer, is_back):
        """Raises `OSError` when that coordinator has gone."""
        stream = await (dial_until_answered(scheduler) if is_back else connect(scheduler, 600))
        stream.allow_offload = False
        holdings = {"holdings": self._take_stock()} if is_back else {}
        await stream.write(self._registration(peer) | holdings)
        if (reply := await stream.read())["status"] != "OK":
            raise RuntimeError(f"{self._name} was refused: {reply}")
        self._stream, beating = stream, asyncio.create_task(self._keep_beating(scheduler))
        try:
            await self._say("worker-status-change", status="running", stimulus_id="joined")
            while True:
                messages, self._is_behind = await stream.read(), True
                for message in messages:
                    await self._obey(message)
                self._is_behind = False
                if self._waiting and (self._working is None or self._working.done()):
                    self._working = asyncio.create_task(self._work())
        finally:
            self._stream = None
            self._waiting.clear()
            beating.cancel()

    def _registration(self, peer):
        identity = wire.Identity(peer, 1, None, slot=self._slot)
        return {
            "op": "register-worker",
            "reply": False,
            "address": self._address,
            "name": self._name,
            "server_id": self._name,
            "status": "init",
            "nthreads": 1,
            "memory_limit": 2**32,
            "now": time.time(),
            "resources": {"GPU": self._section.gpus} if self._section.gpus else {},
            "services": {},
            "local_directory": "",
            "nanny": None,
            "versions": VERSIONS,
            "metrics": METRICS,
            "extra": {wire.IDENTITY: msgspec.to_builtins(identity), wire.CODE: []},
            "stimulus_id": "joining",
        }

    def _take_stock(self):
        attempts, now = self._attempts.values(), time.time()
        for each in attempts:
            each.is_claimed = False
        return {
            "values": [(key, graph_id, self._nbytes) for key, graph_id in self._values.items()],
            "used": [],
            "attempts": [
                (a.key, a.options.graph_id, a.run_id, (a.ended or now) - a.began, bool(a.ended))
                for a in attempts
            ],
            "rank_groups": [
                (a.key, a.run_id, a.options.rank_group["ranks"])
                for a in attempts
                if a.options.rank_group and not a.ended
            ],
            "client": None,
            "locks": {"semaphores": [], "leases": [], "multi_locks": []},
        }

    @property
    def _nbytes(self):
        return max(28, self._section.result_bytes)

    async def _keep_beating(self, scheduler):
        await asyncio.sleep(0.5)
        with contextlib.suppress(OSError):  # the stream's reader meets the same
            comm = await connect(scheduler, timeout=600)
            while True:
                asked_at = time.time()
                news = {"address": self._address, "now": asked_at, "metrics": METRICS}
                await comm.write({"op": "heartbeat_worker", "executing": {}, **news})
                interval = (await comm.read())["heartbeat-interval"]
                for key, each in list(self._attempts.items()):
                    if each.is_claimed and each.ended and each.ended < asked_at - 1.5:
                        del self._attempts[key]
                await asyncio.sleep(interval)

    async def _obey(self, message):
        match message:
            case {"op": wire.COMPUTE, "key": key, "run_id": run_id}:
                if (attempt := self._attempts.get(key)) and attempt.run_id == run_id:
                    attempt.is_claimed = True
                    await self._tell_of_end(attempt)
                else:
                    self._waiting[key] = message
            case {"op": "free-keys" | "remove-replicas", "keys": released}:
                for key in released:
                    for table in self._waiting, self._attempts, self._values:
                        table.pop(key, None)
            case {"op": wire.RETRACT, "key": key, "stimulus_id": ticket}:
                state = "ready" if self._waiting.pop(key, None) else "executing"
                await self._say(wire.RETRACT_REPLY, key=key, state=state, stimulus_id=ticket)
                await asyncio.sleep(0)  # thousands of these must not silence the section's ranks
            case {"op": "acquire-replicas", "who_has": wanted}:
                self._values |= dict.fromkeys(wanted)
                await self._say("add-keys", keys=list(wanted), stimulus_id="mirrored")
            case {"op": wire.GRAPH_ID, "key": key, "graph_id": graph_id} if key in self._values:
                self._values[key] = graph_id

    async def _work(self):
        while await self._may_begin():
            order = self._waiting.pop(key := next(iter(self._waiting)))
            task, options = (
                unpack_task(key, *order["run_spec"]),
                wire.RunOptions(*order["option_values"]),
            )
            attempt = self._attempts[key] = Attempt(key, order["run_id"], options, time.time())
            await self._say(wire.STARTED, key=key, run_id=attempt.run_id)
            number, seconds = task.args
            with open(task.kwargs["starts"], "a") as log:
                log.write(f"{number} {self._name} {time.monotonic()}\n")
            await asyncio.sleep(seconds)
            attempt.ended = time.time()
            if self._attempts.get(key) is attempt:
                self._values[key] = options.graph_id
                await self._tell_of_end(attempt)

    async def _may_begin(self):
        """Like a real worker, it first reads its messages: a task may have been moved."""
        await catch_up_on(self._stream)
        return self._waiting and not self._is_behind

    async def _tell_of_end(self, attempt):
        if attempt.ended and attempt.is_claimed:
            copy = frames_or_size(bytes(self._section.result_bytes))
            await self._say(
                "task-finished",
                key=attempt.key,
                run_id=attempt.run_id,
                status="OK",
                nbytes=self._nbytes,
                type=pickle.dumps(bytes),
                typename="bytes",
                metadata={},
                thread=1,
                startstops=[{"action": "compute", "start": attempt.began, "stop": attempt.ended}],
                stimulus_id="finished",
                report={"copy": [bytes(frame) for frame in copy]},
            )

    async def _say(self, op, **fields):
        with contextlib.suppress(OSError):  # the reader meets the same
            if self._stream:
                await self._stream.write([{"op": op, **fields}])
