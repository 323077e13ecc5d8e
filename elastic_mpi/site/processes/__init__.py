"""Handles Linux processes, so that the pool sees how each one ends and leaves none behind.

`linux` wraps the system calls and /proc, and `process_tree` finds and signals descendants. `fence`
has the kernel kill processes when their guardian cannot. `signals` notes a batch system's warnings,
and `stderr` keeps a stalled log from stopping a process.

`forking`, `interpreter`, `environment` and `hash_seed` prepare the process in which tasks run.
"""
