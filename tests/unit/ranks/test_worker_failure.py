"""What a rank learns of a worker that cannot start."""

import errno

import pytest
from harness.waiting import wait_until

from elastic_mpi.core.pool.reasons import EndReason
from elastic_mpi.core.pool.worker_lease import WorkerLease
from elastic_mpi.section.worker.handle import WorkerThread


@pytest.mark.parametrize(
    ("error", "disk_full"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), True),
        (OSError(errno.EDQUOT, "Disk quota exceeded"), True),
        (OSError(errno.EACCES, "Permission denied"), False),
        (ValueError(f"a preload has read '[Errno {errno.ENOSPC}]' in a log"), False),
    ],
)
def test_a_full_disk_is_known_by_its_errno(error, disk_full):
    def main(*_):
        raise RuntimeError("Worker failed to start.") from error

    worker = WorkerThread(0, main, WorkerLease())  # With no lease, no fence is set.
    ended = wait_until(worker.poll, "the worker's end")
    assert (ended.how, worker.disk_full) == (EndReason.RAISED, disk_full)
    assert str(error) in ended.cause
