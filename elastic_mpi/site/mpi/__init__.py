"""Finds and starts the site's MPI.

`launchers` finds a launcher and tells its kind. `child` runs MPI in a child process, so that a rank
never loads it. `shield` is a script that keeps Slurm's warnings from Open MPI's daemons.
"""
