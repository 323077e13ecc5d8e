#!/bin/bash
# One section under Flux: bash section-flux.sh. It has not run on a real Flux.
# It submits the ranks themselves, so that Flux's signals reach them with no launcher in between.
# Without exit-timeout=none, Flux kills the job 30 s after the first rank has drained.
exec flux submit --job-name=section --ntasks=2 --time-limit=4h --signal=USR1@2m \
    --setopt=exit-timeout=none --output='section-{{id}}.out' \
    elastic-mpi --scheduler-file scheduler.json --no-scheduler --name flux --walltime 03:58:00
