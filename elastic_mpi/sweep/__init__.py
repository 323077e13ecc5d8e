"""Runs one command for each row of a table, for `elastic-mpi map`.

`rows` reads the input. `command` checks the program and its templates, whose `{column}`s
`placeholders` fills, and gives each row a fingerprint of what it is asked to do. `index`
holds the rows in a temporary database and matches them by fingerprint with the results in the
output `folder`, so that only new, changed and failed rows run.

A result that matches may still be out of date. `names` finds the files that a row names, `watching`
stamps them on the worker, and `row_checks` compares them in a later run. `survey` stamps what the
program may have read by itself. `review` puts these together by the rules in `core.sweeps`.

`pools` connects to the live pool or starts one, and `feeding` submits a window of rows at a time.
On a worker, `attempt` runs the program in a fresh folder. Only the `map` process moves that folder
into the row's place, so an attempt that was preempted can never overwrite a result. `layout` names
those places, and both processes use `syncing` to make each step survive a power cut. `table` writes
`results.csv` from the index.
"""
