"""Closes the Dask clients that a script has left open."""

from __future__ import annotations

from distributed import Client


def close_clients(address: str) -> None:
    """Close this process's blocking clients of that scheduler."""
    for client in list(Client._instances):
        if client.scheduler and client.scheduler.address == address and not client.asynchronous:
            client.close()
