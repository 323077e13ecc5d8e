"""Connects Dask's servers and clients, in any process of a pool.

`keyed` is the `elastic-mpi://` protocol: Dask's TCP with a check of the user's key. Dask loads it
through an entry point, which is how a stock client comes to run the rest of this package. `network`
says where servers listen, `private_http` guards their HTTP ports, and `gone` fails calls to
departed workers at once. `disk` keeps disk calls off the event loop.

When a client registers, `link` replaces its stream with one that survives broken connections
(`lasting`) and changes of coordinator. `successor` finds the new coordinator, `replay` tells it
what the client had submitted, and `calls` holds calls back meanwhile. `new_clients` does the same
for a client that is still starting. `script_code` sends the user's modules with each graph, and
`script_end` reports how the script has ended.
"""
