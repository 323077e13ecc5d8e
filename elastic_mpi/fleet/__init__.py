"""Keeps the wanted number of sections submitted, on Slurm or on this machine.

`service.FleetService` runs on the coordinator's event loop. It feeds the pure policies of
`core.fleet`, one for each of the user's job `scripts`, and carries out what they decide. `notices`
tells the user what went wrong.

A `backend` submits, lists and cancels the jobs. `slurm` does so with Slurm's commands, with the
help of `squeue` and `job_script`, which parse the queue and the `#SBATCH` lines. `local` starts an
mpirun on this machine for each job. `inheritance` says which variables a new job gets.
"""
