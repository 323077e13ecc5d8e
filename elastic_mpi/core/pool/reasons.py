"""Names why a section leaves and how a worker ends. Decisions read the enums, never their words."""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple


class Preemption(StrEnum):
    """A way in which a section is taken from the pool.

    A section's reason for leaving is a string that is only shown. Where it is one of these
    members, the history counts a preemption. The values are the words that people read.
    """

    SIGTERM = "it got SIGTERM"
    SIGUSR1 = "it got SIGUSR1"
    SIGUSR2 = "it got SIGUSR2"
    SIGHUP = "it got SIGHUP"
    SIGALRM = "it got SIGALRM"  # Flux sends it at the time limit.
    SIGINT = "it got SIGINT from LSF"  # Anywhere else, SIGINT is a person's Ctrl-C.
    LAUNCHER_KILLED = "its launcher was killed"
    JOB_PREEMPTED = "its job was preempted"
    JOB_REQUEUED = "its job was requeued"
    JOB_CANCELLED = "its job was cancelled"
    JOB_SUSPENDED = "its job was suspended"
    NODE_FAILURE = "its job lost a node"


class EndReason(StrEnum):
    """The way that a worker ended, as its rank saw it. The values are part of a stored format."""

    CLOSED = "closed"  # It was asked to close, or closed by itself in good order.
    EXPIRED = "expired"  # Its lease ran out.
    EXITED = "exited"  # Its process gave an exit code.
    RAISED = "raised"  # An exception ended it.
    FAULTED = "faulted"  # It died of SIGSEGV, SIGBUS, SIGILL, SIGFPE or SIGABRT.
    KILLED = "killed"  # It died of a SIGKILL that its rank did not send.
    SIGNALLED = "signalled"  # Any other signal ended it.
    MEMORY = "memory"  # Its rank killed it for using too much memory.
    FROZEN = "frozen"  # Its rank killed it because its event loop stood still.
    STOPPED = "stopped"  # Its rank killed it because a signal had stopped it.
    TTL_EXCEEDED = "ttl-exceeded"  # Its rank killed it after Dask's worker-ttl.


IN_GOOD_ORDER = frozenset({EndReason.CLOSED, EndReason.EXPIRED})
BY_EXIT = frozenset({EndReason.EXITED, EndReason.RAISED})
BY_SIGNAL = frozenset({EndReason.KILLED, EndReason.SIGNALLED})


class Death(NamedTuple):
    """A worker's ending, with its cause in words."""

    how: EndReason
    cause: str
