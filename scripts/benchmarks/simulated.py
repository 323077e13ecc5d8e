"""Sections without MPI or real workers, so that one machine can hold thousands of ranks.

Each section is one process, and a loss is a real SIGKILL. Each rank has the three connections
of a real one, with their key checks: the control plane, the worker's stream and its heartbeats.
The worker knows one task, `tasks.nap`, which it times rather than runs. It serves no data.
"""

import asyncio
import contextlib
import logging
import multiprocessing
import os
import pickle
import time

import msgspec
import zmq
from distributed.comm import connect
from distributed.versions import get_versions

from elastic_mpi.core.messages import Beat, Hello, Orders, SectionSpec, Stale, Welcome
from elastic_mpi.engine import wire
from elastic_mpi.engine.packing import pack_value, unpack_task
from elastic_mpi.transport import keys
from elastic_mpi.transport.control import ControlClient
from elastic_mpi.transport.scheduler_file import key_for, read_contact

HELLO_EVERY = 1.5  # as often as a rank of a section of 56 repeats it
METRICS = {
    "bandwidth": {"total": 10**8, "workers": {}, "types": {}},
    "digests_total_since_heartbeat": {},
    "task_counts": {},
    "managed_bytes": 0,
    "spilled_bytes": {"memory": 0, "disk": 0},
    "memory": 10**8,
    "cpu": 0.0,
}


@contextlib.contextmanager
def simulator(pool):
    """Yields a function that starts a section, and returns its process."""
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload([__name__])
    started = []

    def start(name, ranks):
        arguments = pool.scheduler_file, keys.key_path(), name, ranks
        started.append(forks.Process(target=_run_section, args=arguments, name=name, daemon=True))
        started[-1].start()
        return started[-1]

    try:
        yield start
    finally:
        for process in started:
            process.kill()
        for process in started:
            process.join()


def _run_section(scheduler_file, key_file, name, ranks):
    os.environ[keys.KEY_VARIABLE] = str(key_file)
    logging.disable(logging.WARNING)
    contact, context = read_contact(scheduler_file), zmq.Context()
    key, spec = key_for(contact), SectionSpec(name, name, ranks)

    async def run_rank(number):
        control = ControlClient(contact.control, key, context)
        rank = Rank(control, Hello(spec, number, f"host-of-{name}"))
        worker = Worker(contact.address, f"{name}-{number}", control.peer)
        await rank.join()
        await asyncio.gather(rank.keep_beating(), worker.run())

    async def run_all():
        await asyncio.gather(*map(run_rank, range(ranks)))

    asyncio.run(run_all())


class Rank:
    def __init__(self, control, hello):
        self._control, self._hello = control, hello
        self._welcome, self._probe = asyncio.Future(), 0
        asyncio.get_running_loop().add_reader(control.socket.fileno(), self._receive)

    async def join(self):
        while not self._welcome.done():
            self._send(self._hello)
            await asyncio.wait([self._welcome], timeout=HELLO_EVERY)

    async def keep_beating(self):
        while True:
            self._send(Beat(self._probe))
            await asyncio.sleep(self._welcome.result().beat_every)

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


class Worker:
    def __init__(self, scheduler, name, peer):
        self._scheduler, self._name, self._peer = scheduler, name, peer
        self._waiting = {}  # by key, oldest first
        self._napping = None

    async def run(self):
        self._stream = await connect(self._scheduler, timeout=600)
        self._stream.allow_offload = False
        # Unique, on loopback, and refused at once should anyone dial it.
        self._address = self._stream.local_address
        await self._stream.write(self._registration())
        reply = await self._stream.read()
        if reply["status"] != "OK":
            raise RuntimeError(f"{self._name} was refused: {reply}")
        await self._say("worker-status-change", status="running", stimulus_id="joined")
        await asyncio.gather(self._obey(), self._keep_beating())

    def _registration(self):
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
            "resources": {},
            "services": {},
            "local_directory": "",
            "nanny": None,
            "versions": get_versions(),
            "metrics": METRICS,
            "extra": {wire.IDENTITY: msgspec.to_builtins(wire.Identity(self._peer, 1, None))},
            "stimulus_id": "joining",
        }

    async def _keep_beating(self):
        await asyncio.sleep(0.5)
        comm = await connect(self._scheduler, timeout=600)
        while True:
            news = {"address": self._address, "now": time.time(), "metrics": METRICS}
            await comm.write({"op": "heartbeat_worker", "executing": {}, **news})
            await asyncio.sleep((await comm.read())["heartbeat-interval"])

    async def _obey(self):
        while True:
            for message in await self._stream.read():
                match message:
                    case {"op": wire.COMPUTE, "key": key}:
                        self._waiting[key] = message
                    case {"op": "free-keys", "keys": released}:
                        for key in released:
                            self._waiting.pop(key, None)
                    case {"op": wire.RECALL, "key": key, "stimulus_id": ticket}:
                        state = "ready" if self._waiting.pop(key, None) else "executing"
                        await self._say(
                            wire.RECALL_ANSWER, key=key, state=state, stimulus_id=ticket
                        )
            if self._waiting and (self._napping is None or self._napping.done()):
                self._napping = asyncio.create_task(self._work())

    async def _work(self):
        while self._waiting:
            order = self._waiting.pop(next(iter(self._waiting)))
            assignment = {"key": order["key"], "run_id": order["run_id"]}
            task = unpack_task(order["key"], *order["run_spec"])
            [number], began = task.args, time.time()
            await self._say(wire.STARTED, **assignment)
            with open(task.kwargs["starts"], "a") as log:
                log.write(f"{number} {self._name} {time.monotonic()}\n")
            await asyncio.sleep(task.kwargs["seconds"])
            await self._say(
                "task-finished",
                **assignment,
                status="OK",
                nbytes=28,
                type=pickle.dumps(int),
                typename="int",
                metadata={},
                thread=1,
                startstops=[{"action": "compute", "start": began, "stop": time.time()}],
                stimulus_id="finished",
                notes={"copy": [bytes(frame) for frame in pack_value(number)]},
            )

    async def _say(self, op, **fields):
        await self._stream.write([{"op": op, **fields}])
