"""Python's collector stops the coordinator while it walks through its tasks and connections."""

from __future__ import annotations

import gc
import time
from typing import Any

# Python's own 700 has the collector walk through all tasks again and again as a graph arrives.
COLLECT_AFTER_OBJECTS = 20_000
OLDEST, LONG = 2, 0.2
USUAL_GAP, LONG_GAP = 3, 300  # collections of younger objects between two of all

_began = 0.0


def collect_garbage_rarely() -> None:
    gc.set_threshold(COLLECT_AFTER_OBJECTS, gc.get_threshold()[1], USUAL_GAP)
    if _space_out_long_collections not in gc.callbacks:
        gc.callbacks.append(_space_out_long_collections)


def _space_out_long_collections(phase: str, about: dict[str, Any]) -> None:
    global _began
    if about["generation"] == OLDEST and phase == "start":
        _began = time.thread_time()
    elif about["generation"] == OLDEST:
        was_long = time.thread_time() - _began > LONG
        gc.set_threshold(*gc.get_threshold()[:2], LONG_GAP if was_long else USUAL_GAP)
