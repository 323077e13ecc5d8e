"""Decides how much of its disk a pool may fill."""

from __future__ import annotations

import math

UNMEASURED = 2 * 10**9  # This holds if there is no disk, or one that does not tell its size.
SMALLEST = 2**20  # To give back less than this would help nobody.
FIRST_PAUSE = 30.0
LONGEST_PAUSE = 3600.0


class KeepLimit:
    """The limit that the user has given, or else half of the room that the pool could have.

    A disk may refuse a write although it has told of room, as under a quota that it does not show.
    The pool then gives half of its bytes back for a while, so that the user's own output fits.
    """

    def __init__(self, given: int | None, used: int = 0) -> None:
        self.given = given
        self._half_of_disk = used + UNMEASURED
        self._held_to = 0
        self._shrunk_to = 0
        self._held_until = -math.inf
        self._pause = FIRST_PAUSE

    @property
    def bytes(self) -> int:
        return self._half_of_disk if self.given is None else self.given

    def bytes_at(self, now: float) -> int:
        """Return the limit, or less while the pool is giving room back."""
        return min(self.bytes, self._held_to) if now < self._held_until else self.bytes

    def measured(self, free: int, used: int) -> None:
        """Take the disk's free bytes, and those that the pool has there."""
        self._half_of_disk = (free + used) // 2

    def met_full_disk(self, used: int, now: float) -> None:
        if now >= self._held_until:
            # If the pool has grown back and the disk is full again, it is the pool that fills it.
            is_again = now < self._held_until + LONGEST_PAUSE and used > 1.5 * self._shrunk_to
            self._pause = min(2 * self._pause, LONGEST_PAUSE) if is_again else FIRST_PAUSE
            self._held_until = now + self._pause
        self._held_to = max(SMALLEST, used // 2)

    def gave_back(self, used: int) -> None:
        """Note what is left after `met_full_disk`, since not every copy can be given up."""
        self._shrunk_to = max(self._held_to, used)
