"""Tasks that run `program.py`, and what its starts have left."""

import json
import sys
from pathlib import Path

import dask
import psutil

import elastic_mpi
from elastic_mpi.site.processes import linux
from harness.waiting import wait_until


def run(argv, **options):
    done = elastic_mpi.run_program(argv, capture_output=True, text=True, **options)
    sys.stderr.write(done.stderr)
    return done.returncode, done.stdout.strip()


class Programs:
    def __init__(self, gate):
        self._folder = gate.folder

    def argv(self, name, *how):
        program = Path(__file__).with_name("program.py")
        return [sys.executable, str(program), str(self._folder), name, *how]

    def submit(self, client, name, *how, ranks=None, **options):
        with dask.annotate(ranks=ranks):
            return client.submit(run, self.argv(name, *how), **options, key=name)

    def starts(self, name=None):
        log = self._folder / "programs"
        starts = map(json.loads, log.read_text().splitlines() if log.exists() else [])
        return [start for start in starts if name in (None, start["name"])]

    def wait_for_starts(self, count, name=None):
        wait_until(lambda: len(self.starts(name)) >= count, f"{count} starts of a program")
        return self.starts(name)

    def living(self, starts):
        pids = (pid for start in starts for pid in start["pids"])
        return [pid for pid in pids if _lives(pid)]

    def wait_for_end(self, starts):
        wait_until(lambda: not self.living(starts), "the program's processes to end")


def _lives(pid):
    try:
        return not linux.has_ended(psutil.Process(pid))
    except psutil.NoSuchProcess:
        return False
