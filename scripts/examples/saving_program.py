"""A task whose program saves its state at the warning, and goes on from there in another job.

    elastic-mpi run saving_program.py

To see that happen, run `elastic-mpi drain local-1` in the same folder meanwhile.
"""

from distributed import Client

import elastic_mpi

# FIRST LAST: counts slowly. At SIGUSR1 it prints how far it is, and stops early.
COUNTER = """
trap 'echo $n; exit 75' USR1
n=$0
while [ $n -lt $1 ]; do sleep 0.1; n=$((n + 1)); done
echo $n
"""


def count_to(last):
    argv = ["sh", "-c", COUNTER, str(elastic_mpi.restore(0)), str(last)]
    # Without the shield, a SIGTERM to the whole job could end the program before it has saved.
    done = elastic_mpi.run_program(
        argv, warning_signal="USR1", shield=True, capture_output=True, text=True
    )
    if done.returncode == 75:
        elastic_mpi.checkpoint(int(done.stdout))
    done.check_returncode()  # after a warning this costs no retry
    return int(done.stdout)


if __name__ == "__main__":
    with Client() as client:
        print("Counted to", client.gather(client.map(count_to, [10, 20, 30])))
