"""What clients are told when scattered data is lost."""

from __future__ import annotations

from typing import Any

from distributed.scheduler import TaskState


def report_of_loss(ts: TaskState, how: str) -> dict[str, Any]:
    """Make it before Dask forgets what depends on the data, and send it after."""
    affected, stack = {ts}, [ts]
    while stack:
        unfinished = {dts for dts in stack.pop().dependents if dts.state not in ("memory", "erred")}
        stack += unfinished - affected
        affected |= unfinished
    text = (
        f"The scattered data {ts.key!r} {how}. Scatter it again, and see that keeping is on and "
        "--keep-limit has room for it."
    )
    keys = [other.key for other in affected]
    return {"op": "cancelled-keys", "keys": keys, "reason": "scattered data lost", "msg": text}
