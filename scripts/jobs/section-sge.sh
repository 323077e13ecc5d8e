#!/bin/bash
# One section under Grid Engine: qsub section-sge.sh. `qconf -spl` lists the names for -pe.
#$ -N section
#$ -S /bin/bash
#$ -cwd -V -j y
#$ -pe mpi 2
#$ -l h_rt=04:00:00
#$ -notify

# With -notify, SIGUSR2 comes the queue's `notify` time before SIGKILL. Nothing asks Grid Engine
# when the job ends, so --walltime repeats the limit above.
exec elastic-mpi launch -- mpirun -n "$NSLOTS" \
    elastic-mpi --scheduler-file scheduler.json --no-scheduler --name "job$JOB_ID" \
    --walltime 03:58:00
