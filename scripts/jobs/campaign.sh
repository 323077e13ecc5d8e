#!/bin/bash
# Runs your script to its end, over as many jobs as that takes. Each job queues the next.
#   sbatch campaign.sh sweep.py --scheduler-file scheduler.json
# To give up, cancel the queued job too: scancel --me --name campaign
#SBATCH --job-name=campaign
#SBATCH --partition=preempt
#SBATCH --ntasks=2
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --no-requeue
set -euo pipefail

# This tells --resume that the scripts of all these jobs are one run.
export ELASTIC_MPI_CAMPAIGN=${ELASTIC_MPI_CAMPAIGN:-job$SLURM_JOB_ID}

# First of all, as a preemption may leave no time for it later.
jobs_left=${JOBS_LEFT:-100}
next=
if ((jobs_left > 1)); then
    next=$(JOBS_LEFT=$((jobs_left - 1)) sbatch --parsable --export=ALL \
        --dependency="afterany:$SLURM_JOB_ID" "$0" "$@")
fi

elastic-mpi launch -- mpirun -n "$SLURM_NTASKS" \
    elastic-mpi --scheduler-file scheduler.json --standby --resume --name "job$SLURM_JOB_ID" &
section=$!
warned=
trap 'warned=yes; kill -USR1 $section 2>/dev/null || true' USR1 TERM
(elastic-mpi wait --scheduler-file scheduler.json && exec python "$@") &
script=$!

runs() { kill -0 "$1" 2>/dev/null; }
end_of() { # a trap cuts `wait` short
    while runs "$1"; do sleep 1 || true; done
    status=0
    wait "$1" || status=$?
}
while runs $section && runs $script; do sleep 1 || true; done

if [[ -e scheduler.json.stopped ]]; then # by the script, or by you
    end_of $script
elif runs $script; then # the section has left, and has saved all that was finished
    kill $script
    end_of $section
    ((status == 2)) || exit 0 # which is a mistake in its flags, and would come again
else
    end_of $script
    if ((status > 128)) || [[ -n $warned && $status != 0 ]]; then
        kill -USR1 $section 2>/dev/null || true
        end_of $section
        exit 0
    fi
fi

[[ -z $next ]] || scancel "${next%%;*}"
elastic-mpi stop --scheduler-file scheduler.json
wait
exit $status
