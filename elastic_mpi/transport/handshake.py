"""Lets the two ends of a Dask connection prove that they have the same key. It does no I/O.

    caller   -> listener   greeting   protocol, challenge
    listener -> caller     answer     protocol, challenge, the listener's own address, its proof
    caller   -> listener   proof
    listener -> caller     ACCEPTED

Every message has a fixed size. A proof is an HMAC of the prover's role and all that was said, so
it is good for one connection and one direction. The address is there because a stranger can
listen on a port that a dead worker has freed, and pass the handshake on to a live one.
"""

from __future__ import annotations

import hmac
import ipaddress
import secrets

from elastic_mpi.transport.keys import derive

VERSION = 1

_NAME = b"elastic-mpi"
_CHALLENGE_BYTES = 32
_ADDRESS_BYTES = 18

PROTOCOL_BYTES = len(_NAME) + 1
PROOF_BYTES = 32
GREETING_BYTES = PROTOCOL_BYTES + _CHALLENGE_BYTES
ANSWER_BYTES = GREETING_BYTES + _ADDRESS_BYTES + PROOF_BYTES
ACCEPTED = b"\x01"

Address = tuple[str, int]


class Refused(Exception):
    """The other end failed the handshake. The text says what it did, without a subject."""


class WrongHandshakeVersion(Refused):
    pass


def protocol() -> bytes:
    """Return the bytes that both ends start with. Every release must keep this form."""
    return _NAME + bytes([VERSION])


def check_protocol(start: bytes) -> None:
    if len(start) != PROTOCOL_BYTES or not start.startswith(_NAME):
        raise Refused("does not speak elastic-mpi://")
    if start[-1] != VERSION:
        raise WrongHandshakeVersion(
            f"speaks version {start[-1]} of elastic-mpi://, where this release has {VERSION}"
        )


def make_greeting() -> bytes:
    return protocol() + secrets.token_bytes(_CHALLENGE_BYTES)


def make_answer(key: bytes, greeting: bytes, listening_at: Address) -> bytes:
    said = make_greeting() + _pack_address(listening_at)
    return said + _sign(key, "listener", greeting + said)


def answer_is_genuine(key: bytes, greeting: bytes, answer: bytes) -> bool:
    said = answer[:-PROOF_BYTES]
    proof = answer[-PROOF_BYTES:]
    return hmac.compare_digest(proof, _sign(key, "listener", greeting + said))


def answer_is_from(answer: bytes, dialled: Address) -> bool:
    return answer[GREETING_BYTES:-PROOF_BYTES] == _pack_address(dialled)


def make_proof(key: bytes, greeting: bytes, answer: bytes) -> bytes:
    return _sign(key, "caller", greeting + answer)


def proof_is_genuine(key: bytes, greeting: bytes, answer: bytes, proof: bytes) -> bool:
    return hmac.compare_digest(proof, make_proof(key, greeting, answer))


def _sign(key: bytes, role: str, transcript: bytes) -> bytes:
    return hmac.digest(derive(key, f"comm {role}"), transcript, "sha256")


def _pack_address(address: Address) -> bytes:
    host, port = address
    ip = ipaddress.ip_address(host).packed
    if len(ip) == 4:  # Map it to IPv6, as a dual-stack socket reports it.
        ip = bytes(10) + b"\xff\xff" + ip
    return ip + port.to_bytes(2, "big")
