"""Connects a rank to its coordinator.

`finder` reads the coordinator's address from the scheduler file. `rank_link` keeps the connection,
and goes back to the finder when a successor takes over. `reporter` sends the coordinator the stacks
and the output of the rank's tasks.
"""
