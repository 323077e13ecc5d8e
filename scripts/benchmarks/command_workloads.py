"""A sweep of the program in model.py, as a user of either system would run it.

Both are commands, timed from their start to their exit. dask-mpi's is this file, run as a script.
"""

import functools
import re
import subprocess
import sys
from pathlib import Path

from benchmarks import model


def commands(count, slow, pool):
    """Like a workload of graph_workloads.py. `slow` is a partial of `notes.slow`."""
    rows, results = pool.folder / "rows.txt", pool.folder / "results"
    rows.write_text("".join(f"{number}\n" for number in range(count)))
    program = [sys.executable, "-m", model.__name__, *map(str, slow.keywords.values())]
    if pool.system.name == "elastic-mpi":
        command = ["elastic-mpi", "map", rows, "--scheduler-file", pool.scheduler_file]
        command += ["--out", results, "--", *program, "{}", "{dir}"]
    else:
        command = [sys.executable, "-m", __name__, pool.scheduler_file, rows, results, *program]

    def compute():
        sweep = pool.processes.start("sweep", command)
        if sweep.popen.wait():  # the pool's end bounds this
            raised = re.findall(
                r"^Traceback.*\n(?: .*\n)+[\w.]*?(\w+):", sweep.output, re.MULTILINE
            )
            raise CommandError(raised[-1] if raised else sweep.output.strip().splitlines()[-1])

    def check(_):
        for number in range(count):
            written = (results / str(number + 1) / model.OUTPUT).read_bytes()
            assert written == _expected(number), f"row {number + 1} is wrong"

    return compute, check


class CommandError(Exception):
    """With the name of the command's exception, or else its last line."""


_expected = functools.cache(model.samples)


def _with_stock_dask(scheduler_file, rows, results, *program):
    from distributed import Client

    def run(number, row):
        folder = Path(results, str(row))
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run([*program, number, folder], check=True)

    numbers = Path(rows).read_text().split()
    with Client(scheduler_file=scheduler_file) as client:
        client.gather(client.map(run, numbers, range(1, len(numbers) + 1)))


if __name__ == "__main__":
    _with_stock_dask(*sys.argv[1:])
