"""The `elastic-mpi` command line.

`main` looks the verb up in `verbs`, imports only that verb's module, and turns any error into one
message. With no verb it runs `section`, which is what mpirun or srun starts. `options` makes flags
from the settings in `config`, so each command gets one checked `Settings`, and `history_options`
adds the flags of the commands that read a pool's history.

Most files hold one thin command, whose work is done in a package below this one. `run` and `map`
have three files each: the flags, the work (`run_script`, `map_sweep`) and the progress that is
shown (`run_progress`, `map_progress`). Commands import Dask and MPI late, so that `--help` is
instant. A command's docstring is its `--help`.
"""
