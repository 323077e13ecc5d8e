"""Tests how the backlog is shared out among a fleet's scripts."""

import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elastic_mpi.config.settings import Settings
from elastic_mpi.core.fleet.backlog import (
    Backlog,
    Need,
    SectionSource,
    WorkerGroup,
    places,
    sections_needed,
)
from elastic_mpi.core.fleet.jobs import Listing, Phase
from elastic_mpi.core.fleet.policy import Drain, Submit
from elastic_mpi.core.pool.messages import SectionSpec
from elastic_mpi.core.pool.sections import PoolSection, SectionState
from elastic_mpi.fleet.scripts import follow_backlog, scripts_of
from elastic_mpi.fleet.slurm import Slurm

PLAIN, ON_A_GPU = Need(), Need(frozenset({("GPU", 1)}))
CPUS, GPUS = (WorkerGroup(2, 2),), (WorkerGroup(2, 2, frozenset({("GPU", 1)})),)
CPU, GPU = SectionSource(0, 8, CPUS), SectionSource(0, 8, GPUS)


@pytest.mark.parametrize(
    ("offer", "need", "expected"),
    [
        (GPUS, PLAIN, 4),
        (GPUS, ON_A_GPU, 2),
        (GPUS, Need(frozenset({("GPU", 0.1)})), 4),
        (GPUS, Need(frozenset({("GPU", 2)})), 0),
        (CPUS, ON_A_GPU, 0),
        ((WorkerGroup(1, 8, frozenset({("GPU", 0.3)})),), Need(frozenset({("GPU", 0.1)})), 3),
        ((WorkerGroup(3, 1), WorkerGroup(3, 1)), Need(ranks=2), 2),
        ((WorkerGroup(3, 1), WorkerGroup(3, 1)), Need(ranks=4), 1),
        ((WorkerGroup(3, 1), WorkerGroup(3, 1)), Need(ranks=4, same_node=True), 0),
    ],
)
def test_places(offer, need, expected):
    assert places(offer, need) == expected


@pytest.mark.parametrize(
    ("tasks", "sources", "expected"),
    [
        pytest.param({PLAIN: 10}, [CPU], [3], id="a thread for each task"),
        pytest.param({PLAIN: 10}, [SectionSource(0, 8)], [1], id="one job shows its size"),
        pytest.param({ON_A_GPU: 100}, [CPU], [0], id="no jobs for what they cannot run"),
        pytest.param({ON_A_GPU: 5}, [CPU, GPU], [0, 3], id="GPU tasks"),
        pytest.param({ON_A_GPU: 2, PLAIN: 999}, [CPU, GPU], [8, 1], id="both kinds"),
        pytest.param(
            {PLAIN: 999}, [CPU, SectionSource(0, 8)], [8, 0], id="the first is at its maximum"
        ),
        pytest.param(
            {PLAIN: 9},
            [SectionSource(0, 8), SectionSource(0, 8)],
            [1, 0],
            id="one is tried at a time",
        ),
        pytest.param(
            {ON_A_GPU: 6}, [SectionSource(0, 8), GPU], [1, 3], id="a trial stops no GPU job"
        ),
        pytest.param(
            {PLAIN: 999}, [replace(CPU, working=6, overdue=2), CPU], [8, 2], id="two do not start"
        ),
        pytest.param({PLAIN: 20}, [replace(CPU, overdue=math.inf), CPU], [5, 5], id="paused"),
        pytest.param(
            {PLAIN: 20}, [SectionSource(0, 8, overdue=1), CPU], [1, 5], id="none ever started"
        ),
        pytest.param({PLAIN: 20}, [SectionSource(0, 0, CPUS), CPU], [0, 5], id="scaled to nothing"),
        pytest.param({PLAIN: 8}, [replace(CPU, working=2, overdue=3), CPU], [2, 0], id="needless"),
    ],
)
def test_sharing(tasks, sources, expected):
    assert sections_needed(tasks, [], sources) == expected


def test_sections_that_the_fleet_did_not_submit_take_their_part_of_the_backlog():
    assert sections_needed({PLAIN: 20}, [(WorkerGroup(6, 2),)], [CPU]) == [2]
    assert sections_needed({PLAIN: 4, ON_A_GPU: 2}, [GPUS], [CPU, GPU]) == [1, 0]


@given(plain=st.integers(0, 500), on_gpus=st.integers(0, 500), maximum=st.integers(1, 20))
def test_a_later_script_never_serves_what_an_earlier_one_that_delivers_can_run(
    plain, on_gpus, maximum
):
    sources = [SectionSource(0, maximum, CPUS), SectionSource(0, maximum, GPUS)]
    needed = sections_needed({PLAIN: plain, ON_A_GPU: on_gpus}, [], sources)
    assert needed == [min(maximum, math.ceil(plain / 4)), min(maximum, math.ceil(on_gpus / 2))]


class Queues:
    """The scripts' policies, with a batch system that starts a job when it is told to."""

    def __init__(self, *names):
        settings = Settings.load(sbatch=list(names), scheduler_file="pool.json")
        self.scripts = scripts_of(settings, Slurm.tempo, submits=True)
        self.now, self.sections, self.listings, self.drained = 0.0, [], {}, set()
        for script in self.scripts:
            script.policy.demand.bound(0, 2, 0)

    def run(self, seconds, tasks, **backlog):
        for _ in range(seconds):
            self.now += 1
            offers = {section.id: CPUS for section in self.sections}
            follow_backlog(self.scripts, Backlog({PLAIN: tasks}, offers, **backlog), 120, self.now)
            for policy in (script.policy for script in self.scripts):
                policy.observe(self.sections, self.now)
                policy.listed(self.listings.values(), self.now, self.now)
                for todo in policy.decide(self.now):
                    if isinstance(todo, Submit):
                        policy.submitted(todo.ticket, job := str(len(self.listings)))
                        self.listings[job] = Listing(job, Phase.QUEUED, todo.ticket)
                    elif isinstance(todo, Drain):
                        self.drained.add(todo.section.spec.job)
            for section in self.sections:
                section.busy_at = self.now + 1 if tasks else 0

    def start(self, job):
        self.listings[job] = replace(self.listings[job], phase=Phase.RUNNING)
        spec = SectionSpec(job, job, 2, job, "slurm", self.listings[job].ticket)
        self.sections.append(PoolSection(job, spec, self.now + 0.5, state=SectionState.ACTIVE))

    def jobs(self):
        return [[job.id for job in script.policy.jobs.values()] for script in self.scripts]


def test_a_costly_queue_fills_in_while_the_cheap_one_waits_and_then_gives_way():
    queues = Queues("cheap.sh", "costly.sh")
    queues.run(110, tasks=100, work_waits=True)
    assert queues.jobs() == [["0"], []]
    queues.run(30, tasks=100, work_waits=True)
    queues.start("1")
    queues.run(10, tasks=100, work_waits=True)
    assert (queues.jobs(), queues.drained) == ([["0"], ["1", "2"]], set())
    queues.start("0")
    queues.run(10, tasks=100, work_waits=True)
    queues.start("3")
    queues.run(40, tasks=100, work_waits=True)
    assert (queues.jobs()[0], queues.drained) == (["0", "3"], {"1"})


def test_the_last_section_stays_while_it_holds_the_only_copy_of_a_result():
    queues = Queues("only.sh")
    queues.run(5, tasks=1)
    queues.start("0")
    queues.run(100, tasks=0, holds_unkept_results=True)
    assert not queues.drained
    queues.run(40, tasks=0)
    assert queues.drained == {"0"}


def test_a_successor_gives_each_job_to_its_script_and_any_other_to_the_first():
    queues, successor = Queues("a.sh", "b.sh", "gone.sh"), Queues("b.sh", "a.sh")
    for script in queues.scripts:
        script.policy.demand.bound(1, 1, 0)
    queues.run(3, tasks=0)
    successor.listings = queues.listings
    successor.run(1, tasks=0)
    assert successor.jobs() == [["1", "2"], ["0"]]
