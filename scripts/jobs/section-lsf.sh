#!/bin/bash
# One section under LSF: bsub < section-lsf.sh. It has not run on a real LSF.
#BSUB -J section
#BSUB -n 2
#BSUB -W 04:00
#BSUB -o section-%J.out
#BSUB -wa USR2
#BSUB -wt 2

# LSF ends a job with SIGINT, SIGTERM and SIGKILL, 10 s apart. -wa and -wt add a warning two minutes
# before the limit. Nothing asks LSF when the job ends, so --walltime repeats the limit.
exec elastic-mpi launch -- mpirun -n "$LSB_DJOB_NUMPROC" \
    elastic-mpi --scheduler-file scheduler.json --no-scheduler --name "job$LSB_JOBID" \
    --walltime 03:58:00
