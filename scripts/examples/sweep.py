"""A parameter sweep that knows nothing about preemption, and checks every result.

    elastic-mpi run --preempt-every 5s sweep.py          # on this machine
    python sweep.py --scheduler-file scheduler.json      # against a pool that is running

It is plain Dask: nothing here imports elastic_mpi, and no task has retries.
"""

import argparse
import math
import sys
import time

from distributed import Client


def distance(angle, speed, seconds):
    """How far a ball flies, by many small steps. The sleep stands in for a real simulation."""
    time.sleep(seconds)
    step, x, y = 1e-4, 0.0, 0.0
    across, up = speed * math.cos(math.radians(angle)), speed * math.sin(math.radians(angle))
    while y >= 0:
        x, y, up = x + across * step, y + up * step, up - 9.81 * step
    return x


def exact_distance(angle, speed):
    return speed**2 * math.sin(math.radians(2 * angle)) / 9.81


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scheduler-file", help="not needed under 'elastic-mpi run'")
    parser.add_argument("--tasks", type=int, default=120)
    parser.add_argument("--seconds", type=float, default=0.5, help="that each task takes")
    options = parser.parse_args()

    speed = 20.0
    angles = [90 * (number + 1) / (options.tasks + 1) for number in range(options.tasks)]
    with Client(scheduler_file=options.scheduler_file) as client:
        futures = client.map(distance, angles, speed=speed, seconds=options.seconds)
        results = dict(zip(angles, client.gather(futures), strict=True))

    wrong = [a for a, found in results.items() if abs(found - exact_distance(a, speed)) > 0.01]
    if wrong:
        sys.exit(f"{len(wrong)} of {len(results)} results are wrong, the first at {wrong[0]:.1f}.")
    best = max(results, key=results.get)
    print(f"All {len(results)} results are right. The best angle is {best:.0f} degrees.")


if __name__ == "__main__":
    main()
