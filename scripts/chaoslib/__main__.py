"""Run sweeps and graphs on a real pool while its parts are killed, signalled and frozen.

Each round has a seed, which fixes its faults and its work. The exit code is 0 if all rounds pass.
"""

import argparse
import itertools
import multiprocessing
import multiprocessing.connection
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from chaoslib.plan import make_plan
from chaoslib.round import Round
from chaoslib.tally import Score, Tally
from elastic_mpi.config.units import parse_duration


def parse_arguments():
    parser = argparse.ArgumentParser(prog="scripts/chaos", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=random.randrange(10**6), help="of the first round")
    add("--faults", type=int, default=0, help="add rounds until so many have passed in a row")
    add("--duration", type=parse_duration, default=0, help="add rounds until this has passed")
    add("--jobs", type=int, default=1, help="rounds side by side (default: 1)")
    add("--length", type=parse_duration, default=60, help="of each round's faults (default: 60s)")
    add("--folder", type=Path, help="where to keep the logs of failed rounds")
    add("--keep", action="store_true", help="keep the logs of rounds that pass, too")
    add("--plan", action="store_true", help="print the first round's faults and exit")
    arguments = parser.parse_args()
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    return arguments


class Job:
    """A round in a process of its own, since it sets that process's environment."""

    def __init__(self, seed, arguments):
        self.seed, self._arguments, self._began = seed, arguments, time.monotonic()
        self._folder = Path(tempfile.mkdtemp(prefix=f"chaos-{seed}-", dir=arguments.folder))
        self._hears, tells = multiprocessing.Pipe(duplex=False)
        self._process = multiprocessing.get_context("fork").Process(target=self._play, args=[tells])
        self._process.start()
        tells.close()

    def fileno(self):
        return self._hears.fileno()

    def finish(self):
        """Returns its tally, and whether it has passed."""
        try:
            tally, problems = self._hears.recv()
        except EOFError:
            tally, problems = Tally(rounds=1), ["the round's own process failed"]
        self._process.join()
        verdict, seconds = "FAILED" if problems else "ok", time.monotonic() - self._began
        print(f"seed {self.seed}: {verdict} after {seconds:.0f} s: {tally}")
        for problem in problems:
            print(f"  - {problem}")
        if problems:
            replay = f"scripts/chaos --seed {self.seed} --length {self._arguments.length:g}"
            print(f"  Logs: {self._folder}\n  Replay: {replay}")
        elif not self._arguments.keep:
            shutil.rmtree(self._folder)
        return tally, not problems

    def abandon(self):
        self._process.terminate()
        self._process.join()

    def _play(self, tells):
        signal.signal(signal.SIGINT, lambda *_: None)  # the main process ends it, and only once
        plan = make_plan(self.seed, self._arguments.length)
        tells.send(Round(self.seed, plan, self._folder.resolve()).play())


def play_rounds(arguments):
    score, began = Score(arguments.faults, arguments.duration), time.monotonic()
    seeds = itertools.count(arguments.seed)
    jobs = [Job(next(seeds), arguments) for _ in range(arguments.jobs)]
    try:
        while jobs:
            job = multiprocessing.connection.wait(jobs)[0]
            jobs.remove(job)
            score.add(*job.finish())
            print(f"  {score.progress(time.monotonic() - began)}", flush=True)
            if score.wants_more(time.monotonic() - began):
                jobs.append(Job(next(seeds), arguments))
    finally:
        for job in jobs:
            job.abandon()
        print(*score.summary(time.monotonic() - began), sep="\n")
    return score.has_passed


def main():
    arguments = parse_arguments()
    if arguments.plan:
        print(*make_plan(arguments.seed, arguments.length), sep="\n")
        return 0
    if arguments.folder:
        arguments.folder.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the rounds clean up
    return 0 if play_rounds(arguments) else 1


if __name__ == "__main__":
    sys.exit(main())
