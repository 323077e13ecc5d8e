"""`elastic-mpi launch`, which runs an MPI launcher from the batch shell and passes warnings on.

`wrapper` is the command's loop. It has `flags` adapt the launcher's command, starts that through
`launcher`, and turns every warning of the batch system into SIGUSR1. Under Slurm, `sentinel` keeps
a job step that hears of a preemption first. `exit_file` carries a rank's exit code past Open MPI 4.
"""
