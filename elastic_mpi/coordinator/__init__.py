"""Wires the scheduler, membership, keeper and fleet into one process."""
