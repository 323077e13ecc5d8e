"""The process that is in charge of a pool, and the standbys that wait to replace it.

`service.Coordinator` is the place to start. It takes the `leader_lease`, opens the `state` folder,
starts the `pool` (the membership and the Dask scheduler) and the fleet, runs their periodic jobs,
and ends them in order. The `control_plane` brings it what ranks and commands say. `task_requests`
and `inspections` answer the commands about tasks, and `section_log` records what sections do. All
of this shares one event loop, on which nothing may wait for a disk.

`process` makes a coordinator or a `standby` the whole work of a process, and obeys its signals.
`loop` and `garbage` tune that process for thousands of connections, and `packages` lets a standby
import in advance what it would need.
"""
