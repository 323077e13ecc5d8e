"""Judges failures: whose fault each one was, and what to do and say about it.

`verdicts` holds the central rule, which tells a task's crash from the cancellation of its job.
`blame` applies those verdicts to tasks and their budgets of failures, and feeds `bad_hosts`, which
bans hosts where tasks fail unusually often. `healing` says when a worker that still answers must be
replaced. `diagnosis` writes the explanation that a user reads.
"""
