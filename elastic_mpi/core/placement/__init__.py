"""Decides where tasks run, and how much work is handed out at a time.

`pacing` says how many tasks a worker may hold or take over, and which sections have the time to
finish a task. `reservations` plans which ranks each multi-rank task gets. The scheduler's
`placement` package applies both. `batching` does the like for a sweep, on the client's side: it
groups quick rows into tasks, and limits how many are in the pool.
"""
