"""Thousands of simulated ranks with a long queue, a change of coordinator and a great loss."""

import collections
import contextlib
import random
import sys
import time

import dask
import psutil
from harness.waiting import wait_until

from benchmarks import gauge, tasks
from benchmarks.simulated import Section, simulator
from benchmarks.testbed import OURS, TIMEOUT, Pool, check, megabytes_of, owned_processes

RANKS, RESULT_BYTES = 56, 100_000
WAITING_FOR_EACH_SECTION = 500
KEPT_FOR_EACH_SECTION = 20  # results that fit on disk, so that the later ones need mirrors
TASK_SECONDS = 20, 60
WORKS_FOR, RESTS_FOR = 30, 10  # seconds before the first fault, and after each
HOUR = 3600

# Annotations, and the share of the tasks that has them. Every fifth section is too short for the
# second kind, and every tenth has GPUs.
KINDS = [
    ({}, 0.5),
    ({"duration": 2 * HOUR}, 0.24),
    ({"resources": {"GPU": 1}}, 0.2),
    ({"ranks": 4}, 0.06),
]
PHASES = {
    "submission": "as the tasks arrive",
    "admission": "as the ranks join",
    "work": "while they work",
    "takeover": "in the takeover",
    "recovery": "after the takeover",
    "loss": "in the loss",
    "aftermath": "after the loss",
}


def full_pool(sections):
    count, figures = sections * RANKS, {}
    with _gauged_pool(sections) as (pool, phase), simulator(pool) as start_section:
        starts = pool.folder / "starts"

        def until(what, condition):
            def holds():
                time.sleep(0.2)
                return condition(pool.client.run_on_scheduler(gauge.census))

            wait_until(holds, what, TIMEOUT)

        def until_all_work():
            until("all to be at work", lambda now: now["at work"] == count)

        with phase("submission", figures):
            # Twice as many as there are ranks come first, so that all kinds run from the start.
            futures = _submit(pool.client, 0, 2 * count, starts)
            waiting = sections * WAITING_FOR_EACH_SECTION
            futures += _submit(pool.client, len(futures), waiting, starts)
            until("the tasks to arrive", lambda now: now["waiting"] == len(futures))
        with phase("admission", figures):
            processes = [start_section(_section(number)) for number in range(sections)]
            until_all_work()
        with phase("work", figures):
            coordinator = psutil.Process(pool.scheduler.pid)
            figures["load"] = coordinator.cpu_percent(interval=WORKS_FOR)
            figures |= {"memory": megabytes_of([coordinator]), "open files": coordinator.num_fds()}
        with phase("takeover", figures):
            earlier = _repeated(starts)
            pool.scheduler.kill_all()
            until_all_work()
        with phase("recovery", figures):
            time.sleep(RESTS_FOR)
        figures["waiting"] = pool.client.run_on_scheduler(gauge.census)["waiting"]
        figures["started twice"] = _repeated(starts) - earlier
        figures["started twice before"] = earlier
        with phase("loss", figures):
            for process in (lost := random.Random(0).sample(processes, sections // 2)):
                process.kill()
            count -= len(lost) * RANKS
            until("the requeue", lambda now: now["workers"] <= count and not now["held"])
        with phase("aftermath", figures):
            until_all_work()
            time.sleep(RESTS_FOR)
        figures["given up"] = count - pool.client.run_on_scheduler(gauge.census)["workers"]
        statuses = collections.Counter(future.status for future in futures)
        check(statuses.keys() <= {"pending", "lost", "finished"}, f"the futures are {statuses}")
        return figures | {"finished": statuses["finished"]}


def _repeated(starts):
    numbers = [line.split()[0] for line in starts.read_text().splitlines()]
    return len(numbers) - len(set(numbers))


def _section(number):
    walltime = (1 if number % 5 == 4 else 24) * HOUR
    return Section(f"s{number}", RANKS, RESULT_BYTES, walltime, gpus=int(number % 10 == 0))


def _submit(client, first, count, starts):
    """One `map` for each kind."""
    futures, lengths = [], random.Random(first)
    for annotations, share in KINDS:
        numbers = range(begin := first + len(futures), begin + round(share * count))
        seconds = [lengths.uniform(*TASK_SECONDS) for _ in numbers]
        with dask.annotate(**annotations):
            futures += client.map(tasks.nap, numbers, seconds, starts=str(starts))
    return futures


@contextlib.contextmanager
def _gauged_pool(sections):
    """A coordinator and its standby. `phase` notes how long a step takes, and its worst stall."""
    with owned_processes() as processes:
        log = processes.folder / "stalls"
        env = {"DASK_DISTRIBUTED__SCHEDULER__PRELOAD": repr([gauge.__name__]), gauge.LOG: str(log)}
        flags = "--keep-limit", sections * KEPT_FOR_EACH_SECTION * RESULT_BYTES
        pool = Pool(OURS, processes, flags, env=env)
        where = "--scheduler-file", pool.scheduler_file, "--interface", "lo"
        http = "--dashboard-address", "127.0.0.1:0"
        processes.start("standby", [*OURS.scheduler, *where, *http, *flags, "--standby"], env)

        @contextlib.contextmanager
        def phase(name, figures):
            began = time.monotonic()
            yield
            figures[name] = time.monotonic() - began
            stalls = [tuple(map(float, line.split())) for line in log.read_text().splitlines()]
            own = [(late, cpu) for at, late, cpu in stalls if at + late > began] or [(0, 0)]
            figures[f"{name} stall"], figures[f"{name} cpu"] = map(max, zip(*own, strict=True))
            print(f"{name}: {figures[name]:.1f} s", file=sys.stderr)

        with pool.client:
            yield pool, phase
