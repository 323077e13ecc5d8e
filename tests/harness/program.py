"""An external program for tasks to run: FOLDER NAME HOW.

It notes its start, and waits until the test opens NAME. With "mpi" in HOW it is an MPI program.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

LONGEST = 150
NOTED = ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "FLAVOUR", "SLURM_JOB_ID")


def main(folder, name, *how):
    folder, rank, size = Path(folder), 0, 1
    if "mpi" in how:
        from mpi4py import MPI

        rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.allreduce(1)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(78))  # as Intel's Fortran does
    if "saves" in how:
        signal.signal(signal.SIGUSR1, lambda *_: (folder / f"saved-{name}-{rank}").touch())
    daemon = ["sleep", str(LONGEST)]
    pids = [os.getpid()]
    if "daemon" in how:
        pids.append(subprocess.Popen(daemon, start_new_session=True).pid)
    start = {"name": name, "rank": rank, "size": size, "host": socket.gethostname(), "pids": pids}
    start |= {"cpus": sorted(os.sched_getaffinity(0)), **{n: os.environ.get(n) for n in NOTED}}
    was_saved = (folder / f"saved-{name}-{rank}").exists()
    with (folder / "programs").open("a") as log:
        log.write(f"{json.dumps(start)}\n")
    if "mpi" in how:
        MPI.COMM_WORLD.Barrier()  # or one rank could fail before another has noted its start

    deadline = time.monotonic() + LONGEST
    while not ((folder / f"open-{name}").exists() or (folder / "open-all").exists()):
        if time.monotonic() > deadline:
            sys.exit("nobody has opened the gate")
        if not was_saved and len(list(folder.glob(f"saved-{name}-*"))) == size:
            os._exit(75)
        time.sleep(0.05)
    if "aborts" in how and rank == size - 1:
        MPI.COMM_WORLD.Abort(7)
    if "exits" in how and rank == size - 1:
        os._exit(3)
    if "mpi" in how:
        MPI.COMM_WORLD.Barrier()
    elif "exits" in how:
        time.sleep(LONGEST)
    if rank == 0:
        print(f"{name} on {size}")


if __name__ == "__main__":
    main(*sys.argv[1:])
