"""Runs work on a real pool under random faults, for scripts/chaos.

A *round* starts a pool of three sections, strikes it about once a second, lets the work finish, and
stops the pool. `plan` makes the faults from the round's seed, and `stage` carries them out. Those
of the shared file system are simulated, by `disk`. The `client` runs `workloads`, whose `tasks`
and `effects` mostly sleep, so a core can carry two or three rounds.

Tasks, client and script note what they do in a `ledger`. The `checks` rely on that, and hardly on
what the pool says of itself. `round` runs all this, and `tally` counts it. A fault counts only if
it has reached a live target.

A seed does not fix how the operating system interleaves things, so a race may need a few replays. A
failed round's folder has each process's log, the ledger, and the journals for `elastic-mpi
explain`. After a hang it has stacks too, if py-spy is installed.

These limits of the pool can fail a round. Each is rare, and none changes a result:

- A large result is computed again, if its section holds the coordinator and freezes about a second
  after the client has heard of it.
- Inner tasks of a graph are computed again, if the state folder was full and two sections are then
  lost.
- A task with checkpoints is repeated, if it ends while the state folder is full and all sections
  are then killed.
- An empty scratch folder is left, probably by a worker that was killed before Dask had made that
  folder's lock file.
"""
