"""Decides which results get a copy outside their section, so that a preemption spares them.

`cost` weighs the time that a copy takes against the time to compute the result again. `ledger`
applies that to every result in the pool, and tracks the copies. `repeats` measures how much work is
being redone, which shows when more copies would pay. `listing` chooses which stored results
a user is shown.
"""
