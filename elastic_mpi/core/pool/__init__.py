"""The pool's members: its sections, their ranks, and what they say to the coordinator.

`messages` defines the control messages. `membership` takes them in on the coordinator's side and
keeps the records of `sections` up to date. `worker_lease` is the rank's half of that protocol: it
ensures that a worker is dead before its rank is given up. `slots` divides a node's cores and GPUs
among its workers.

`attempts` records the executions that gave no result. `reasons` lists why a section leaves and how
a worker ends, and `old_reasons` reads the same from the records of earlier releases.
"""
