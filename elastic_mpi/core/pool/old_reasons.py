"""Translates the reasons that earlier releases stored as words alone.

This is the only place that reads the words of a reason. They are the words of those releases, so
they must not follow any change to today's messages.
"""

from __future__ import annotations

from elastic_mpi.core.pool.reasons import EndReason

_CTRL_C = "it got SIGINT"
_PREEMPTIONS = (
    "it got SIG",
    "its launcher was killed",
    "its job was preempted",
    "its job was requeued",
    "its job was cancelled",
    "its job was suspended",
    "its job lost a node",
)

# The first entry with a word that occurs in the cause decides.
_ENDINGS = {
    EndReason.TTL_EXCEEDED: ("worker-ttl",),
    EndReason.STOPPED: ("was stopped",),
    EndReason.FAULTED: ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT"),
    EndReason.KILLED: ("SIGKILL",),
    EndReason.MEMORY: ("memory",),
    EndReason.EXITED: ("exit code",),
}


def is_preemption(reason: str) -> bool:
    """Return whether a section in an old journal left because it was preempted."""
    return reason != _CTRL_C and reason.startswith(_PREEMPTIONS)


def ending_in(cause: str) -> EndReason | None:
    """Return how the worker of an attempt in an old handover ended, if its cause says so."""
    for ending, words in _ENDINGS.items():
        if any(word in cause for word in words):
            return ending
    return None
