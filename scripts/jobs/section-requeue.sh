#!/bin/bash
# A section that goes back into the queue when it is preempted, and joins again when it runs.
#SBATCH --job-name=section
#SBATCH --partition=requeue
#SBATCH --ntasks=2
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

exec elastic-mpi launch -- mpirun -n "$SLURM_NTASKS" \
    elastic-mpi --scheduler-file scheduler.json --no-scheduler --name "job$SLURM_JOB_ID"
