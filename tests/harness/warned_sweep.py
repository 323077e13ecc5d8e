"""A sweep that shows whether its first tasks were given time after a warning."""

import os
import time

import elastic_mpi
from harness.waiting import wait_until

# Longer than any launcher waits between its own SIGTERM and SIGKILL.
WORK_AFTER_WARNING = 3


def outlast_warning(number, folder):
    with open(folder / "starts", "a") as starts:
        starts.write(f"{number}\n")
    if not (folder / "all-clear").exists():
        wait_until(elastic_mpi.draining, "a warning", timeout=120)
        (folder / "all-clear").touch()
        time.sleep(WORK_AFTER_WARNING)
    return number, os.environ.get("SLURM_RESTART_COUNT")


class WarnedSweep:
    """Returns once each worker is in a task that waits for the warning."""

    def __init__(self, client, folder, workers, tasks):
        self._client, self._starts = client, folder / "starts"
        self._starts.touch()
        self.futures = client.map(outlast_warning, range(tasks), folder=folder)
        wait_until(lambda: len(self.starts) == workers, "every worker to start a task")

    @property
    def starts(self):
        return sorted(map(int, self._starts.read_text().split()))

    def check_each_ran_once(self):
        results = [future.result(timeout=120) for future in self.futures]
        assert [number for number, _ in results] == self.starts == list(range(len(results)))
        return results
