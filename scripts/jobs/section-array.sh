#!/bin/bash
# Many sections from one sbatch. Each gives its nodes back after five minutes without work.
#SBATCH --job-name=section
#SBATCH --partition=preempt
#SBATCH --array=1-8
#SBATCH --ntasks=2
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --no-requeue

exec elastic-mpi launch -- mpirun -n "$SLURM_NTASKS" \
    elastic-mpi --scheduler-file scheduler.json --no-scheduler --idle-exit 5m \
    --name "array$SLURM_ARRAY_TASK_ID"
