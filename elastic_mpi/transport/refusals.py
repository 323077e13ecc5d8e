"""Reports peers that were turned away, without letting them fill the log."""

from __future__ import annotations

import logging
import math
import time

logger = logging.getLogger(__name__)

QUIET_SECONDS = 60.0


class Refusals:
    def __init__(self) -> None:
        self._logged_at = -math.inf
        self._unlogged = 0

    def report(self, text: str) -> None:
        now = time.monotonic()
        if now - self._logged_at < QUIET_SECONDS:
            self._unlogged += 1
            logger.debug("%s", text)
            return
        earlier = f" ({self._unlogged} more since the last such line)" if self._unlogged else ""
        logger.warning("%s%s", text, earlier)
        self._logged_at = now
        self._unlogged = 0
