"""The rules by which a rank supervises its worker. `elastic_mpi.section` carries them out.

`vitals` says when a live worker counts as frozen, and `restarts` when a dead one is replaced.
`excerpts` chooses the parts of a worker's output that go to the coordinator.
"""
