"""Lists what the engine uses of Dask's internals, and checks that the installed Dask has it.

`uses` lists every private name, as essential or as part of an optional patch. `fit` compares that
list with the installed Dask. `probe` acts on the result at start-up: it refuses the Dask, warns of
a release outside `releases`, or turns a patch off.

`patches` applies the changes that can reach a user's process, such as that in `versions`, and
undoes them when the last cluster closes. `imports` and `logs` change only the pool's own processes.
"""
