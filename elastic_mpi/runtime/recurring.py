"""Gives a warning once each time that its cause appears."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable

logger = logging.getLogger(__name__)

# A disk that is nearly full takes one write and refuses the next, which is all one problem.
CLEAR_AFTER = 30.0

Warn = Callable[[str, str], None]  # It takes a topic and a text, as `PoolLog.warn` does.
Cleared = Callable[[str], None]  # It takes a topic, as `PoolLog.cleared` does.


class RecurringWarning:
    """A warning that comes again only after its cause has been gone for `CLEAR_AFTER` seconds."""

    def __init__(
        self, topic: str, warn: Warn | None = None, cleared: Cleared | None = None
    ) -> None:
        """Without `warn`, the warning goes only to this process's log."""
        self._topic = topic
        self._warn = warn
        self._cleared = cleared
        self._is_given = False
        self._gone_since: float | None = None

    def give(self, text: str) -> None:
        """Note that the cause is present, and warn if that is news."""
        if self._gone_since is not None and time.monotonic() - self._gone_since >= CLEAR_AFTER:
            self._is_given = False
            if self._cleared:
                self._cleared(self._topic)
        self._gone_since = None
        if self._is_given:
            return
        self._is_given = True
        if self._warn:
            self._warn(self._topic, text)
        else:
            logger.warning("%s", text)

    def clear(self) -> None:
        """Note that the cause is absent."""
        if self._is_given and self._gone_since is None:
            self._gone_since = time.monotonic()
