"""Describes how a run is going now, for `status`, `tasks` and the progress line.

`forecast` estimates the speed and the time that is left, and `stalls` picks the obstacles that have
lasted long enough to be reported. `present` defines the answers in which a live coordinator gives
these to a command.
"""
