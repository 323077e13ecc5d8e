"""Random sequences of events keep the invariants, give the right values, and leave nothing behind.

EXAMPLES=200 SEED=7 tries more of them, and others.
"""

import asyncio
import itertools
import os

import hypothesis
import pytest
from dask import delayed
from harness.miniature import ControlledPool
from harness.tasks import Gate
from hypothesis import strategies
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

pytestmark = pytest.mark.filterwarnings("ignore:elastic-mpi")

INPUTS = {0: (), 1: (), 2: (0,), 3: (0, 1), 4: (2, 3), 5: ()}
NODES = strategies.sampled_from(sorted(INPUTS))
CHOICES = strategies.integers(0, 3)
SETTINGS = hypothesis.settings(
    max_examples=int(os.environ.get("EXAMPLES", "10")),
    stateful_step_count=20,
    deadline=None,
    database=None,
    # Workers run on real threads, so a shorter sequence would not show the same race.
    phases=[hypothesis.Phase.generate],
    suppress_health_check=list(hypothesis.HealthCheck),
)


def compute(gate, node, *inputs):
    return 10 ** gate.hold(node) + sum(inputs)


def value_of(node):
    return 10**node + sum(map(value_of, INPUTS[node]))


def needs(node, other):
    return node == other or any(needs(each, other) for each in INPUTS[node])


class PoolMachine(RuleBasedStateMachine):
    """The pool checks its invariants after each event. A task runs until `finish` lets it end."""

    def __init__(self, folder, settings):
        super().__init__()
        folder.mkdir()
        self.gate = Gate(folder / "gate")
        self.pool = ControlledPool(folder, **settings)
        self.futures = {}
        self.sections = []
        self.takeovers = 0
        self.names = (f"s{number}" for number in itertools.count())
        self.runner = asyncio.Runner()
        self.runner.run(self.pool.__aenter__())

    def run(self, *events):
        """Let events happen, and give the pool a moment, which need not be enough to settle."""

        async def run():
            for event in events:
                await event
            for _ in range(3):
                await asyncio.sleep(0.005)
                await self.pool.advance(0.01)

        self.runner.run(run())

    async def in_time(self, awaitable):
        """Await something while the pool's clock runs, since the pool may wait for the absent."""
        waiting = asyncio.ensure_future(awaitable)
        for _ in range(600):
            if (await asyncio.wait([waiting], timeout=0.02))[0]:
                break
            await self.pool.advance(0.1)
        return await self.pool.result(waiting)

    def graph(self, node):
        inputs = map(self.graph, INPUTS[node])
        return delayed(compute)(self.gate, node, *inputs, dask_key_name=f"node-{node}")

    async def heard_by_the_scheduler(self):
        """Wait until it has read all that the client has sent, and the client its answers."""
        marker = self.pool.client.submit(int, pure=False, workers="nobody")
        await self.pool.until(lambda: marker.key in self.pool.scheduler.tasks, "the marker")
        marker.release()
        await self.pool.until(lambda: marker.key not in self.pool.scheduler.tasks, "its release")

    @initialize(finished=strategies.sets(NODES), wanted=strategies.sets(NODES, min_size=2))
    def begin(self, finished, wanted):
        self.join(2)
        for node in sorted(wanted):
            self.submit(node)
        for node in sorted(finished):
            self.finish(node)

    @rule(node=NODES)
    def submit(self, node):
        async def submit():
            self.futures[node] = self.pool.client.compute(self.graph(node), optimize_graph=False)

        if node not in self.futures:
            self.run(submit())

    @rule(node=NODES)
    def finish(self, node):
        self.gate.open(node)
        self.run()

    @precondition(lambda self: self.futures)
    @rule(choice=CHOICES, again=strategies.booleans())
    def drop(self, choice, again):
        node = pick(self.futures, choice)
        self.futures.pop(node).release()
        self.run(self.heard_by_the_scheduler())
        if again:
            self.submit(node)

    @precondition(lambda self: len(self.futures) > 1)
    @rule(choice=CHOICES, of_an_input=strategies.booleans())
    def cancel(self, choice, of_an_input):
        wanted = pick(self.futures, choice)
        node = pick(INPUTS[wanted], choice) if of_an_input and INPUTS[wanted] else wanted

        async def cancel():
            await self.heard_by_the_scheduler()
            commands = self.pool.scheduler.parts.commands
            await self.in_time(commands.cancelling.cancel([f"node-{node}"]))
            for user in [user for user in self.futures if needs(user, node)]:
                self.futures.pop(user).release()
            await self.heard_by_the_scheduler()

        self.run(cancel())

    @precondition(lambda self: len(self.sections) < 3)
    @rule(ranks=strategies.integers(1, 2))
    def join(self, ranks):
        async def join():
            self.sections.append(await self.pool.section(next(self.names), ranks))

        self.run(join())

    @precondition(lambda self: self.sections)
    @rule(choice=CHOICES)
    def lose(self, choice):
        self.sections.remove(ranks := pick(self.sections, choice))
        self.run(self.pool.kill(*ranks))

    @precondition(lambda self: self.sections)
    @rule(choice=CHOICES)
    def drain(self, choice):
        self.sections.remove(ranks := pick(self.sections, choice))
        for rank in ranks:
            rank.warning = "it got SIGTERM"
        self.run()

    @precondition(lambda self: self.futures and self.takeovers < 3)
    @rule()
    def take_over(self):
        self.takeovers += 1

        async def reconnect():
            await self.in_time(self.pool.client.nthreads())

        self.run(self.pool.end_coordinator(), self.pool.start_successor(), reconnect())

    @precondition(lambda self: self.futures)
    @rule(with_its_jobs=strategies.booleans())
    def run_the_script_again(self, with_its_jobs):
        """Let go of all futures as a client that dies does, and submit them again."""
        self.run(self.heard_by_the_scheduler())
        while with_its_jobs and self.sections:
            self.lose(0)
        scheduler = self.pool.scheduler
        nodes = list(self.futures)

        async def die():
            keys = [future.key for future in self.futures.values()]
            with scheduler.parts.state.client_died.set_to(True):
                scheduler.client_releases_keys(keys, self.pool.client.id)
            while self.futures:
                self.futures.popitem()[1].release()

        self.run(die(), self.heard_by_the_scheduler())
        for node in nodes:
            self.submit(node)

    def teardown(self):
        async def finish():
            await self.pool.section("last")
            values = await self.in_time(self.pool.client.gather(self.futures))
            assert values == {node: value_of(node) for node in self.futures}
            for future in self.futures.values():
                future.release()
            await self.pool.emptied()

        self.gate.open()
        with self.runner:
            try:
                self.run(finish())
            finally:
                self.runner.run(self.pool.__aexit__())


def pick(options, choice):
    return list(options)[choice % len(options)]


@pytest.mark.parametrize("resume", [True, False], ids=["resume", "plain"])
@pytest.mark.usefixtures("pool")  # It configures Dask, and each example makes a pool of its own.
def test_any_sequence_of_events(tmp_path, resume):
    folders = (tmp_path / str(number) for number in itertools.count())

    @hypothesis.seed(int(os.environ.get("SEED", "0")))
    def make():
        return PoolMachine(next(folders), {"resume": resume})

    run_state_machine_as_test(make, settings=SETTINGS)
