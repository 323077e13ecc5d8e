"""The state that all subjects share.

`tasks.py` has one record for each of Dask's tasks, and `workers.py` one for each of its workers.
They are made and dropped with Dask's own objects. Every field is written by one subject, and may be
read by all. A task is kept from running only by a `Hold`, and a worker from getting tasks only by a
`Withhold`, so the reason for any wait can be read off a record.

`assignments.py` follows a task from its sending to its outcome, and `abandoned.py` follows attempts
that outlive their tasks. `pool.py` bundles the tables with the clock, the log, the hooks of
`events.py` and the lists of periodic jobs. The other modules are plain data and small helpers.
"""
