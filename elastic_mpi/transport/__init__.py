"""Lets the processes of a pool find and trust each other.

A coordinator publishes its addresses in the `scheduler_file`. `lock` and `epochs` ensure that only
one coordinator is in charge of that file, and `shared_files` reads and dates such files.

Every connection rests on the user's secret in `keys`. Ranks, standbys and commands talk to the
coordinator over the `control` plane, in messages that `codec` encodes, and `remote` builds waiting
and stopping on that. Dask's own connections begin with a `handshake`, and `local_peers` finds the
user behind a local HTTP connection. `refusals` logs the peers that were turned away. Both protocols
carry a version, and a peer with another version is refused: a pool runs on one release.
"""
