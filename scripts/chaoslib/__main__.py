"""Run sweeps and graphs on a real pool while its parts are killed, signalled and frozen.

Each round has a seed, which fixes its faults and its work. docs/chaos.md has the details.
"""

import argparse
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from chaoslib.plan import make_plan
from chaoslib.round import Round
from elastic_mpi.config.units import parse_duration


def parse_arguments():
    parser = argparse.ArgumentParser(prog="scripts/chaos", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=random.randrange(10**6), help="of the first round")
    add("--duration", type=parse_duration, default=0, help="add rounds until this has passed")
    add("--length", type=parse_duration, default=40, help="of each round's faults (default: 40s)")
    add("--folder", type=Path, help="where to keep the logs of failed rounds")
    add("--keep", action="store_true", help="keep the logs of rounds that pass, too")
    add("--plan", action="store_true", help="print the first round's faults and exit")
    return parser.parse_args()


def play(seed, arguments):
    length, parent = arguments.length, arguments.folder
    folder = Path(tempfile.mkdtemp(prefix=f"chaos-{seed}-", dir=parent)).resolve()
    summary, problems = Round(seed, make_plan(seed, length), folder).play()
    print(f"seed {seed}: {'FAILED' if problems else 'ok'}: {summary}", flush=True)
    if not problems:
        if not arguments.keep:
            shutil.rmtree(folder)
        return True
    for problem in problems:
        print(f"  - {problem}")
    print(
        f"  Logs: {folder}\n  Replay: scripts/chaos --seed {seed} --length {length:g}", flush=True
    )
    return False


def main():
    arguments = parse_arguments()
    if arguments.plan:
        print(*make_plan(arguments.seed, arguments.length), sep="\n")
        return 0
    if arguments.folder:
        arguments.folder.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the round cleans up
    deadline, passed = time.monotonic() + arguments.duration, []
    while not passed or time.monotonic() < deadline:
        passed.append(play(arguments.seed + len(passed), arguments))
    print(f"{sum(passed)} of {len(passed)} rounds passed.")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
