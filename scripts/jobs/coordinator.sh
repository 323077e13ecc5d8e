#!/bin/bash
# The coordinator and your client script, in one small job that is not preempted.
#   sbatch coordinator.sh sweep.py --scheduler-file scheduler.json
#SBATCH --job-name=pool
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=2
#SBATCH --time=1-00:00:00
set -euo pipefail

# To have it submit the sections as well, add: --sbatch section-mpirun.sh --sections 0:8
elastic-mpi coordinator --scheduler-file scheduler.json --resume &
coordinator=$!

# The file must name this coordinator. If another pool has it, this one refuses to start.
until grep -qs "\"pid\": $coordinator," scheduler.json; do
    if ! kill -0 $coordinator 2>/dev/null; then
        wait $coordinator # which fails with its exit code
        exit 1
    fi
    sleep 0.2
done

status=0
python "$@" || status=$?
elastic-mpi stop --scheduler-file scheduler.json
wait
exit $status
