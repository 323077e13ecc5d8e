"""Runs a task's external programs, on the ranks that the task has and no longer than it lasts.

`running.run` is the entry, and works like `subprocess.run`. It starts a `process.Program`, whose
thread keeps the timeout and passes on warnings. `shielding` and the script `exec_shielded` keep the
batch system's own signals from the program.

For an MPI program, `launching` builds the launcher's command. The launcher starts the script
`guard` for each rank, and each guard connects back to the task's `rank_connections`. A guard kills
its rank when that connection closes or its lease ends.
"""
