"""Finds the user behind a TCP connection that comes from this machine."""

from __future__ import annotations

import socket
import struct

# See sock_diag(7). /proc/net/tcp has the same facts, but only as a walk over all connections.
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_ANY_STATE = 2**32 - 1
_NO_COOKIE = b"\xff" * 8
_HEADER = struct.Struct("=IHHII")
_REQUEST = struct.Struct("=BBxxI")
_ENDS = struct.Struct("!HH16s16s4x8s")
_ANSWER = struct.Struct("=4x4s44x12xII")  # This picks the two ports, the user and the inode.


def user_of_peer(connection: socket.socket) -> int | None:
    """Return the uid that owns the other end, or None if no process on this machine has it open."""
    family = connection.family
    host, port, *_ = connection.getpeername()
    own_host, own_port, *_ = connection.getsockname()
    hosts = socket.inet_pton(family, host), socket.inet_pton(family, own_host)
    ends = _ENDS.pack(port, own_port, *hosts, _NO_COOKIE)
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, _ANY_STATE) + ends
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(header + request)
        answer = kernel.recv(4096)
    if _HEADER.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    ports, user, inode = _ANSWER.unpack_from(answer, _HEADER.size)
    # A closed socket shows as root's, and for a missing one the kernel may offer a listener.
    return user if inode and ports == ends[:4] else None
