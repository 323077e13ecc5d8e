"""Ends a worker that cannot go on, before it takes the whole job down.

On each turn of the rank's loop, `worker_watch` checks whether the worker has frozen or has had a
SIGTERM of its own. It also asks `memory`, which compares the worker's memory with its limit and
with what the job has left.
"""
