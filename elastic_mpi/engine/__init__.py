"""Everything of Dask's that the pool subclasses, patches or reaches into.

`scheduler/`, `worker/` and `client/` each run in one kind of process, and never import each other.
`comm/` connects those processes, and `compat/` lists what they use of Dask and checks that the
installed release has it.

The modules beside them are shared. `wire` defines the messages, and `packing` turns tasks and
results into bytes. `current` names the running task, `texts` finds the texts in a task or a
result, and `import_order` makes concurrent imports safe. `carried` passes arguments through those
calls of Dask's that have no room for them.
"""
