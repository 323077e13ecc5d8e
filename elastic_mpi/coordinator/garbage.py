"""Makes garbage collections rare, since each stops the coordinator to walk through its tasks."""

from __future__ import annotations

import gc
import time
from typing import Any

# Python's own 700 has the collector walk through all tasks again and again as a graph arrives.
COLLECT_AFTER_OBJECTS = 20_000
OLDEST_GENERATION = 2
LONG_COLLECTION = 0.2
# This many collections of younger objects come between two full ones. The second number applies
# after a long full collection.
USUAL_GAP = 3
LONG_GAP = 300

_began = 0.0


def collect_garbage_rarely() -> None:
    gc.set_threshold(COLLECT_AFTER_OBJECTS, gc.get_threshold()[1], USUAL_GAP)
    if _space_out_long_collections not in gc.callbacks:
        gc.callbacks.append(_space_out_long_collections)


def _space_out_long_collections(phase: str, info: dict[str, Any]) -> None:
    global _began
    if info["generation"] == OLDEST_GENERATION and phase == "start":
        _began = time.thread_time()
    elif info["generation"] == OLDEST_GENERATION:
        was_long = time.thread_time() - _began > LONG_COLLECTION
        gc.set_threshold(*gc.get_threshold()[:2], LONG_GAP if was_long else USUAL_GAP)
