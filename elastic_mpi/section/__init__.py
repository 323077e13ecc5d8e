"""The code of a rank: it meets the other ranks, joins the pool, and supervises one worker.

`startup` makes a section of the ranks of one launcher. From then on, `supervisor` is the rank's
loop. It talks to the coordinator through `link`, runs its Dask worker through `worker`, and asks
`watch` whether that worker must be ended. `deadlines` says by when the rank must have left.
"""
