"""Starts, observes and ends the one Dask worker of a rank.

The supervisor holds its worker by a `handle`. Usually that is a `process`, a fork whose own side is
`child`. The two share `shared_state`, the pipes of `output` and the requests of `stacks`, so the
rank needs nothing of the worker's GIL.

`scratch` looks after the worker's scratch folder, `task_processes` ends the subprocesses of its
tasks, and `closing` gives a worker that must close the time that is left. The Dask worker itself is
in `elastic_mpi.engine.worker`.
"""
