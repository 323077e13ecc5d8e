"""Decides which jobs the fleet submits, drains and cancels, with no I/O and no clock.

`backlog` works out how many sections of each job script the waiting tasks need, and `demand`
steadies that number. Each script's `policy` compares the number with its `jobs`, and gives
instructions. `inquiry` paces the queries to the batch system, and learns from their answers why a
section has ended. `elastic_mpi.fleet` supplies the events and carries out the instructions.
"""
