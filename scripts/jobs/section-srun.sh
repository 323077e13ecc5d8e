#!/bin/bash
# One section under srun. Submit it as often as you like, or give it to --sbatch.
#SBATCH --job-name=section
#SBATCH --partition=preempt
#SBATCH --ntasks=2
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --no-requeue

# Open MPI needs pmix, and MPICH needs pmi2.
exec elastic-mpi launch -- srun --mpi="${SLURM_MPI_TYPE:-pmix}" \
    elastic-mpi --scheduler-file scheduler.json --no-scheduler --name "job$SLURM_JOB_ID"
