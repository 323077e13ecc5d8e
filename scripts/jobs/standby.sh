#!/bin/bash
# A section that can also hold the coordinator. Submit it as often as you like: any may be preempted.
#SBATCH --job-name=section
#SBATCH --partition=preempt
#SBATCH --ntasks=2
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --no-requeue

exec elastic-mpi launch -- mpirun -n "$SLURM_NTASKS" \
    elastic-mpi --scheduler-file scheduler.json --standby --name "job$SLURM_JOB_ID"
