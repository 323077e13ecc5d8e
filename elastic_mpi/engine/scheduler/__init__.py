"""Dask's scheduler, and what a pool adds to it. This runs in the coordinator.

`server.py` subclasses Dask's scheduler and passes each event to the subject that it concerns.
`parts.py` makes the subjects, and `invariants.py` says what must hold among them. Each subject is a
package, and imports only those below it in this list:

- `commands` answers `tasks`, `explain`, `cancel` and `status`.
- `failover` carries a run from one coordinator to the next.
- `attempts` sends a task to its worker, and judges what comes of it.
- `workers` admits, drains, replaces and removes workers.
- `placement` chooses the worker for each task.
- `clients` follows clients, and what they and their tasks hold.
- `shuffle` runs shuffles through files or through Dask's P2P.
- `results` keeps copies of results, and stands in for lost workers.
- `resume` offers stored copies to later runs.
- `state` has one record for each task and for each worker, which all the others share.

A subject calls those below it, and tells those above it through the hooks in `state/events.py`.

A subject's `__init__.py` makes its parts, and registers their handlers and periodic jobs. Each part
is given the `PoolState`, where the scheduler has the type of Dask's own class, so that mypy refuses
a reach through it for another part.
"""
