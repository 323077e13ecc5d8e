"""The parts of the engine that only a user's process needs.

`cluster_base` makes a pool look like any Dask cluster object, and holds the patches on Dask for as
long as it is open. `clients` closes the clients that a script has left open. A client's link to its
pool is in `comm/`, because workers have clients too.
"""
