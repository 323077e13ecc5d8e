"""Tells any process what it needs to know of its machine, and acts on that machine.

`jobs` reads the batch job and its limits, `mpi` finds and starts MPI, and `processes` handles Linux
processes and signals. `inputs` tells whether files have changed. `checks` finds what would stop or
slow a pool here, and `disk_space` how much a folder can still take. Every rank imports this
package, so nothing in it imports Dask until it must.
"""
