"""Keeps other users of the node out of the HTTP servers of Dask, which check no key.

The owner's `ssh -L` passes, because sshd makes that connection as the user who has logged in.
"""

from __future__ import annotations

import ipaddress
import os
from typing import Any

from tornado.iostream import IOStream

from elastic_mpi.transport.local_peers import user_of_peer
from elastic_mpi.transport.refusals import Refusals


def restrict_to_owner(server: Any) -> None:
    """Guard the HTTP server of a scheduler or worker, unless it was opened to the network."""
    http = server.http_server
    refusals = Refusals()
    serve = http.handle_stream

    def serve_owner(stream: IOStream, address: Any) -> None:
        try:
            # The server may have further addresses, which the user has opened to the network.
            is_open = not ipaddress.ip_address(stream.socket.getsockname()[0]).is_loopback
            user = None if is_open else user_of_peer(stream.socket)
            if is_open or user == os.geteuid():
                serve(stream, address)
                return
            caller = "an unknown user" if user is None else f"user {user}"
        except OSError as error:
            caller = f"a user who cannot be identified ({error})"
        refusals.report(f"Refused {caller} on HTTP port {http.port}, which is for its owner only")
        stream.close()

    if ipaddress.ip_address(http.address).is_loopback:
        http.handle_stream = serve_owner


# A worker that a Nanny starts has this module as a preload.
dask_setup = restrict_to_owner
