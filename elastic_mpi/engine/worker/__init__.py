"""Dask's worker as it runs in a pool, and what it does around each task.

`main` builds the worker from the user's `options`, and runs it until its rank closes it. `server`
is the subclass of Dask's worker, and connects the other modules. It begins a task only when it has
caught up on its `stream` and has the right version of the user's modules (`task_code`).

`task_wrapper` runs one attempt. Meanwhile `printing` gives the task its own output pipes,
`subprocesses` notices its children, `writers` and `undo_log` make Dask's file writers safe to
repeat, and `tracebacks` hides these wrappers. `observing` finds what the task reads and writes, and
afterwards `inspecting` describes its result.

`saving` (with `late_inspections`), `restoring`, `checkpoints` and `shuffling` (with `splitting`,
`read_ahead` and `local_shards`) move data through the state `folder`.

`rejoining` takes the worker to a new coordinator, and `gone_peers` and `replicas` deal with peers
and values that are out of date. `health` shows the rank that the worker lives, and `nanny_plugins`
runs the plugins that expect a Nanny.
"""
