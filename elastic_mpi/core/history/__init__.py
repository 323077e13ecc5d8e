"""The history of a pool, as a fold of the journal's events.

`fold.History` applies each event to the structs of `records`, and adds compute to the bins of
`timeline`. `departures` and `bill` read the result: which sections were preempted, and what the
runs have cost. The records are stored in the journal, so their field names must not change.
"""
