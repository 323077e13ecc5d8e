"""The pool's decisions, as pure code: events and the time go in, and instructions come out.

Nothing here does I/O, reads a clock or imports Dask, so every rule can be tested with a made-up
time. The only dependency is msgspec. `pool` knows the sections and ranks, `failures` judges what
went wrong, and `failover` covers a change of coordinator. `placement` paces tasks, `results`
decides which results get copies, and `resume` which may be reused. `fleet` decides which jobs to
submit, and `supervision` how a rank treats its worker. `progress` describes the present, and
`history` the past. `sweeps` decides which rows of `map` still hold. `clock` and `text` serve them
all.
"""
