"""The one start-up path that the commands and the Python interface share.

`process` prepares a process and runs its role: a rank, a coordinator or a standby. `script_rank`
leads there from `initialize` and `execute`, whose ranks meet over the script's own MPI. `own_fleet`
checks the settings of a pool that starts its own sections.
"""
