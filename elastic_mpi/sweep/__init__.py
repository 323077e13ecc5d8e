"""Runs one command for each row of a table, for `elastic-mpi map`.

`rows` reads the input. `command` checks the program and its templates, whose `{column}`s
`placeholders` fills, and gives each row a fingerprint of all that its result depends on. `index`
holds the rows in a temporary database and matches them by fingerprint with the results in the
output `folder`, so that only new, changed and failed rows run.

`pools` connects to the live pool or starts one, and `feeding` submits a window of rows at a time.
On a worker, `attempt` runs the program in a fresh folder. Only the `map` process moves that folder
into the row's place, so an attempt that was preempted can never overwrite a result. `layout` names
those places, and both processes use `syncing` to make each step survive a power cut. `table` writes
`results.csv` from the index.
"""
