"""Tells the disk errors that may pass from those that will not, and waits for the first kind."""

from __future__ import annotations

import errno
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from elastic_mpi.errors import ElasticMPIError

P = ParamSpec("P")
T = TypeVar("T")

FIRST_PAUSE = 0.02
LONGEST_PAUSE = 1.0

# These come from a wrong path or wrong permissions, which only the user can mend.
_LASTING = frozenset(
    {
        errno.EACCES,
        errno.EEXIST,
        errno.EISDIR,
        errno.ELOOP,
        errno.ENAMETOOLONG,
        errno.ENOENT,
        errno.ENOTDIR,
        errno.EPERM,
        errno.EROFS,
    }
)


class DiskFault(ElasticMPIError):
    """A disk is full or failing, and the same step may succeed later."""


def may_pass(error: OSError) -> bool:
    return error.errno not in _LASTING


def disk_error(error: OSError, text: str) -> ElasticMPIError:
    """Make the error that a user sees for a failed call, as a `DiskFault` if it may pass."""
    return DiskFault(text) if may_pass(error) else ElasticMPIError(text)


class Retries:
    """Repeats calls whose error may pass. This blocks.

    All its calls share one allowance for pauses, so a dead disk costs that time only once.
    """

    def __init__(self, seconds: float) -> None:
        self._left = seconds

    def call(self, step: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Return the result of a step that is safe to repeat, or raise its last error."""
        pause = FIRST_PAUSE
        while True:
            try:
                return step(*args, **kwargs)
            except (OSError, DiskFault) as error:
                if self._left <= 0 or (isinstance(error, OSError) and not may_pass(error)):
                    raise
            time.sleep(pause)
            self._left -= pause
            pause = min(LONGEST_PAUSE, 2 * pause)
