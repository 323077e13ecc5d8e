#!/bin/bash
# One section under PBS Pro or OpenPBS: qsub section-pbs.sh. It has not run on a real PBS.
#PBS -N section
#PBS -l select=1:ncpus=2:mpiprocs=2
#PBS -l walltime=04:00:00
#PBS -j oe

cd "$PBS_O_WORKDIR" || exit

# PBS sends SIGTERM, and SIGKILL after the queue's kill_delay. Nothing asks PBS when the job
# ends, so --walltime repeats the limit above, less a little for what comes before this line.
exec elastic-mpi launch -- mpirun -n "$(wc -l <"$PBS_NODEFILE")" \
    elastic-mpi --scheduler-file scheduler.json --no-scheduler --name "job${PBS_JOBID%%.*}" \
    --walltime 03:58:00
