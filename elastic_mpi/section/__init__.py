"""The code of a rank: it meets the other ranks, joins the pool, and supervises one worker.

At the start, `world` makes a section of the ranks of one launcher. That is the only use of MPI. It
gives each rank its cores and GPUs (`slots`), and refuses what could not work (`preflight`).

`supervisor` is then the rank's loop. It reaches the coordinator through `finder` and `link`, sends
it stacks and output through `reporter`, and keeps the times in `deadlines`.

The loop holds its worker by a `worker_handle`. Usually that is a `worker_process`, a fork whose own
side is `worker_child`. The two share `shared_state`, the pipes of `output` and the requests of
`stacks`, so the rank needs nothing of the worker's GIL. `worker_watch`, `memory` and `scratch`
watch the worker, `task_processes` ends the subprocesses of its tasks, and `closing` sees it out.
"""
